//! Predicting the path of a new flow's first packet, for `eniac explain`. The code repeats the decisions of the
//! kernel's routing and of the `to_eni` program, in the same order.
//!
//! A *strict pod* is a branch pod in strict mode. An *egress-only* address is what a single-stack pod gets in the
//! family that it lacks: the pod can open connections from it, but cannot be reached at it.

use std::net::IpAddr;

use eniac_common::{Address, AddressUse, Direct, DropReason, Lanes, PolicyDirection, Protocol};
use eniac_datapath::live::Route;
use eniac_model::PoolId;
use ipnet::IpNet;
use serde::Serialize;

use super::policy::{Action, Verdict};
use super::{Node, Pod, string};
use eniac_output::text::rate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Path {
    Vpc,
    Excluded,
    Translated,
    /// The packet keeps the pod's address, and goes outside the VPC or to any IPv6 destination.
    Untranslated,
    Striped,
    LocalPod,
    Node,
    /// The packet leaves through a link that eniac does not manage.
    OtherLink,
    Service,
    /// The packet comes from the node or from elsewhere, and goes to a pod of this node.
    Inbound,
    Dropped,
}

/// An ENI by which the packet may leave, and the source address that the packet has there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Exit {
    pub eni: String,
    pub card: u16,
    pub device: u16,
    pub link: String,
    pub source: IpAddr,
    pub vlan: Option<u16>,
}

#[derive(Debug, Serialize)]
pub struct Trace {
    pub path: Path,
    /// The ENIs by which the packet may leave. A striped pod's flows use them in rotation.
    pub exits: Vec<Exit>,
    /// The reason under which the programs would count the drop. It is null if the kernel drops the packet first.
    pub drop_reason: Option<&'static str>,
    pub reasons: Vec<String>,
}

pub struct Packet<'a> {
    pub pod: &'a Pod,
    /// The sending pod's entry in the eBPF map `pods`.
    pub entry: &'a eniac_common::Pod,
    pub destination: IpAddr,
    pub protocol: Protocol,
}

impl Packet<'_> {
    pub fn is_strict(&self) -> bool {
        self.entry.branch.strict_veth != 0
    }
}

impl Trace {
    pub fn without_exits(path: Path, reasons: Vec<String>) -> Self {
        Self { path, exits: Vec::new(), drop_reason: None, reasons }
    }

    pub fn apply_verdicts(&mut self, verdicts: &[Verdict]) {
        for verdict in verdicts {
            self.reasons.push(verdict.sentence());
            if verdict.action == Action::Deny {
                let reason = match verdict.direction {
                    PolicyDirection::Ingress => DropReason::PolicyIngress,
                    PolicyDirection::Egress => DropReason::PolicyEgress,
                };
                self.path = Path::Dropped;
                self.exits.clear();
                self.drop_reason = Some(reason.label());
            }
        }
    }
}

struct Tracer<'a> {
    node: &'a Node,
    packet: &'a Packet<'a>,
    exits: Vec<Exit>,
    reasons: Vec<String>,
}

/// The packet's path, or why the programs would drop it. The error is `None` for a drop by the kernel.
type Outcome = Result<Path, Option<DropReason>>;

pub fn follow(node: &Node, packet: &Packet<'_>, route: &Route) -> Trace {
    let mut tracer = Tracer { node, packet, exits: Vec::new(), reasons: Vec::new() };
    let outcome = tracer.route(route);
    let Tracer { exits, reasons, .. } = tracer;
    match outcome {
        Ok(path) => Trace { path, exits, drop_reason: None, reasons },
        Err(reason) => Trace {
            path: Path::Dropped,
            exits: Vec::new(),
            drop_reason: reason.map(DropReason::label),
            reasons,
        },
    }
}

fn is_unicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => (1..224).contains(&address.octets()[0]),
        IpAddr::V6(address) => !Address::from(address).stays_on_link(),
    }
}

fn pool_name(pod: &eniac_common::Pod) -> String {
    PoolId::of_team((pod.pool != 0).then_some(&string(&pod.team))).to_string()
}

impl Tracer<'_> {
    /// Whether the pod's pool gets the node's SNAT towards the destination.
    fn gets_node_snat(&self) -> bool {
        let Packet { entry, destination, .. } = self.packet;
        let mut ranges = self.node.tables.team_snat.iter();
        entry.pool == 0
            || ranges.any(|(pool, range)| *pool == entry.pool && IpNet::V4(*range).contains(destination))
    }

    fn add_reason(&mut self, reason: impl Into<String>) {
        self.reasons.push(reason.into());
    }

    /// Returns what this node uses the destination address for, or `None` if the address is not this node's.
    fn use_of_destination(&self) -> Option<AddressUse> {
        let owned = &self.node.tables.addresses;
        let destination = Address::from(self.packet.destination);
        let by_prefix = || owned.get(&destination.prefix()).filter(|_| self.packet.destination.is_ipv6());
        owned.get(&destination).or_else(by_prefix).map(|owned| owned.used_by)
    }

    fn route(&mut self, route: &Route) -> Outcome {
        let Packet { destination, .. } = *self.packet;
        if self.node.pods.get(&destination).is_some_and(|receiver| receiver.is_egress_only) {
            self.add_reason(format!(
                "{destination} is a pod's egress-only address, which accepts no new connections."
            ));
            return Err(Some(DropReason::EgressOnly));
        }
        if self.packet.is_strict() {
            self.add_reason(
                "The pod has security groups of its own in strict mode, so all its traffic goes through the VPC.",
            );
            match self.use_of_destination() {
                Some(AddressUse::Node) => return self.exit_untranslated(Path::Vpc),
                Some(AddressUse::Pods) | None if is_unicast(destination) => {}
                _ => {
                    self.add_reason("A strict pod may send only unicast.");
                    return Err(Some(DropReason::Fenced));
                }
            }
        }
        if self.packet.entry.pool != 0 {
            self.add_reason(format!("The pod is in {}.", pool_name(self.packet.entry)));
        }
        match route {
            Route::Refused(reason) => {
                self.add_reason(format!("The node does not forward the packet: {reason}."));
                Err(None)
            }
            Route::Local => {
                self.add_reason(format!("The node itself receives packets for {destination}."));
                Ok(Path::Node)
            }
            Route::Link(link) if self.node.tables.enis.contains_key(link) => self.choose_eni(),
            Route::Link(link) => match self.node.pod_behind(*link) {
                Some(receiver) => self.reach_local_pod(receiver),
                None => {
                    self.add_reason(format!(
                        "The node routes it to {}, which is neither an ENI nor a pod's veth.",
                        self.node.link(*link)
                    ));
                    Ok(Path::OtherLink)
                }
            },
        }
    }

    fn reach_local_pod(&mut self, receiver: &Pod) -> Outcome {
        self.add_reason(format!("{} is the pod {}, on this node.", self.packet.destination, receiver.name));
        let receiver = self.node.tables.pods.get(&receiver.address.into());
        if self.packet.is_strict() || receiver.is_some_and(|pod| pod.branch.strict_veth != 0) {
            self.add_reason("Traffic to or from a strict pod goes through the VPC.");
            return self.exit_untranslated(Path::Vpc);
        }
        if self.packet.pod.is_egress_only {
            self.add_reason("The pod has only an egress address in this family, and traffic within the node is not translated.");
            return Err(Some(DropReason::EgressOnly));
        }
        if let Some(receiver) = receiver.filter(|receiver| receiver.pool != self.packet.entry.pool) {
            let [from, to] = [self.packet.entry, receiver].map(pool_name);
            self.add_reason(format!(
                "Traffic from {from} to {to} goes through the VPC, and the security groups of both apply."
            ));
            return self.exit_untranslated(Path::Vpc);
        }
        Ok(Path::LocalPod)
    }

    fn choose_eni(&mut self) -> Outcome {
        let tables = &self.node.tables;
        let destination = self.packet.destination;
        if self.use_of_destination() == Some(AddressUse::Pods)
            && !(self.packet.is_strict() && self.node.pods.contains_key(&destination))
        {
            self.add_reason(format!("{destination} is in this node's pool, but no pod has it."));
            return Err(Some(DropReason::NoPod));
        }
        if self.stripe()? {
            return Ok(Path::Striped);
        }
        if self.packet.pod.is_egress_only {
            let is_outside = tables.config.snat
                && !tables.direct.iter().any(|(range, _)| IpNet::V4(*range).contains(&destination));
            return if self.packet.entry.pool == 0 || (is_outside && self.gets_node_snat()) {
                self.exit_with_node_address()
            } else {
                self.exit_with_eni_address()
            };
        }
        let IpAddr::V4(destination) = destination else {
            self.add_reason("IPv6 is not translated.");
            return self.exit_untranslated(Path::Untranslated);
        };
        let ranges = tables.direct.iter().filter(|(range, _)| range.contains(&destination));
        match ranges.max_by_key(|(range, _)| range.prefix_len()) {
            Some((range, Direct::Vpc)) => {
                self.add_reason(format!(
                    "{destination} is in the VPC's range {range}, so it is not translated."
                ));
                self.exit_untranslated(Path::Vpc)
            }
            Some((range, Direct::Excluded)) => {
                self.add_reason(format!(
                    "{destination} is in {range} of AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS, so it is not translated."
                ));
                self.exit_untranslated(Path::Excluded)
            }
            None => self.reach_outside(),
        }
    }

    fn reach_outside(&mut self) -> Outcome {
        let config = &self.node.tables.config;
        self.add_reason(format!("{} is outside the VPC and the excluded ranges.", self.packet.destination));
        if self.packet.is_strict() || !config.snat || !self.gets_node_snat() {
            let cause = if !config.snat {
                "AWS_VPC_K8S_CNI_EXTERNALSNAT is on"
            } else if self.packet.is_strict() {
                "A strict pod is never translated"
            } else {
                "The annotation eniac.io/snat of the pod's ENIConfig does not cover it"
            };
            self.add_reason(format!(
                "{cause}, so the pod's subnet needs a route there, such as a NAT gateway."
            ));
            return self.exit_untranslated(Path::Untranslated);
        }
        self.add_reason("A flow that the pod opens gets the node's address, which the primary ENI owns.");
        self.add_exit(config.primary_ifindex, config.node_address)?;
        Ok(Path::Translated)
    }

    fn exit_with_node_address(&mut self) -> Outcome {
        let tables = &self.node.tables;
        self.add_reason("The pod has no VPC address in this family, so all its flows are translated to the node's address on the primary ENI.");
        let node = if self.packet.destination.is_ipv4() {
            tables.config.node_address
        } else {
            tables.families.ipv6_egress
        };
        self.add_exit(tables.config.primary_ifindex, node).map(|()| Path::Translated)
    }

    fn exit_with_eni_address(&mut self) -> Outcome {
        self.add_reason("The pod has no VPC address in this family, so its flows are translated to the address of its own ENI.");
        let link = self.packet.entry.eni_ifindex;
        let address = self.node.tables.enis.get(&link).map_or(Address::NONE, |eni| eni.address);
        self.add_exit(link, address).map(|()| Path::Translated)
    }

    /// Returns whether the flow gets a lane.
    fn stripe(&mut self) -> Result<bool, Option<DropReason>> {
        let tables = &self.node.tables;
        let Packet { entry, destination, protocol, .. } = self.packet;
        // `striped_netns` is -1 for a pod that is not striped.
        if entry.striped_netns < 0 || self.packet.is_strict() {
            return Ok(false);
        }
        let own_lanes = tables.lanes.get(&Lanes::key_of_pod(entry.striped_netns));
        let lanes = own_lanes.or(tables.lanes.get(&entry.eni_ifindex));
        let lanes = lanes.into_iter().flat_map(|lanes| lanes.ifindexes.iter().take(lanes.count as usize));
        let lanes: Vec<_> = lanes
            .filter_map(|link| Some((*link, tables.enis.get(link).filter(|eni| eni.up)?.address)))
            .collect();
        let obstacle = match tables.striped.iter().find(|range| IpNet::V4(**range).contains(destination)) {
            None => format!("{destination} is in no striped range"),
            Some(_) if *protocol == Protocol::Icmp => "only TCP and UDP are striped".into(),
            Some(_) if lanes.is_empty() => "it has no lane that is up".into(),
            Some(range) => {
                self.add_reason(format!(
                    "The pod is striped and {destination} is in the striped range {range}, so each new flow takes the \
                     next lane, and that ENI's own address."
                ));
                if *protocol == Protocol::Udp {
                    self.add_reason("UDP is striped only on a connected socket.");
                }
                for (link, address) in lanes {
                    self.add_exit(link, address)?;
                }
                return Ok(true);
            }
        };
        self.add_reason(format!("The pod is striped, but {obstacle}."));
        Ok(false)
    }

    fn exit_untranslated(&mut self, path: Path) -> Outcome {
        let Packet { pod, entry, .. } = *self.packet;
        self.add_reason(match entry.branch.vlan {
            0 => format!("The VPC accepts packets from {} only on the ENI that owns it.", pod.address),
            vlan => format!(
                "The VPC accepts packets from {} only on the pod's branch, which is VLAN {vlan} of the trunk.",
                pod.address
            ),
        });
        self.add_exit(entry.eni_ifindex, pod.address.into())?;
        if self.node.tables.pods_without_gateway.contains(&pod.address.into()) {
            self.add_reason("The branch's gateway has not answered ARP.");
            return Err(Some(DropReason::NoVlanRouter));
        }
        Ok(path)
    }

    fn add_exit(&mut self, link: u32, source: Address) -> Result<(), Option<DropReason>> {
        let tables = &self.node.tables;
        let Packet { pod, entry, .. } = self.packet;
        let Some(eni) = tables.enis.get(&link).filter(|eni| eni.up) else {
            self.add_reason("That ENI is gone or has no carrier.");
            return Err(Some(DropReason::EniDown));
        };
        if let Some(card) = tables.cards.get(&eni.card.into()).filter(|card| card.egress_budget > 0) {
            self.add_reason(format!("Card {} sends at most {}bit/s.", eni.card, rate(card.egress_budget)));
        }
        let source = IpAddr::from(source);
        self.exits.push(Exit {
            eni: string(&eni.id),
            card: eni.card,
            device: eni.device,
            link: string(&eni.link),
            source,
            vlan: if entry.branch.vlan != 0 && source == pod.address {
                Some(entry.branch.vlan)
            } else {
                None
            },
        });
        Ok(())
    }
}
