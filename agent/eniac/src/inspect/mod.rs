//! The commands that read the pinned maps. They work without the agent, which they ask only about Services and
//! devices.

mod connections;
mod direct;
pub mod explain;
mod explanation;
pub mod flows;
mod follow;
pub mod monitor;
mod outcome;
mod policy;
mod service;
pub mod top;
mod trace;

use std::collections::BTreeMap;
use std::net::IpAddr;

use eniac_common::{Address, AddressUse, Family, Protocol, characters};
use eniac_datapath::live::{Live, Tables};
use eniac_model::Problem;
use eniac_model::veth::{VethOwner, nic_number};
use eniac_output::{End, PodFilter, VERSION};

/// A snapshot of the maps and the links.
struct Node {
    tables: Tables,
    /// The links' names, by ifindex.
    links: BTreeMap<u32, String>,
    /// The pods, with one entry for each of a pod's addresses.
    pods: BTreeMap<IpAddr, Pod>,
}

#[derive(Clone, Debug)]
struct Pod {
    /// The pod's `namespace/name`, or the veth's name if that is unknown.
    name: String,
    address: IpAddr,
    /// The veth's ifindex, or `None` if the veth no longer exists.
    veth: Option<u32>,
    is_first_interface: bool,
    /// Whether the address is used only for egress, where it is translated to the node's address.
    is_egress_only: bool,
}

fn open() -> Result<Live, Problem> {
    Live::open().map_err(Problem::from)
}

impl Node {
    async fn read(live: &Live) -> Result<Self, Problem> {
        let tables = live.tables()?;
        let links = live.links().await?;
        let by_name: BTreeMap<_, _> = links.iter().map(|link| (link.name.as_str(), link)).collect();
        let pods = tables.pods.iter().filter_map(|(address, entry)| {
            let veth = string(&entry.veth);
            let link = by_name.get(veth.as_str());
            let owner =
                link.and_then(|link| VethOwner::from_alias(link.alias.as_deref()?)).unwrap_or_default();
            // The name may be truncated in the alias or in the map, so the longer of the two names is used.
            let name = std::cmp::max_by_key(owner.pod, string(&entry.name), String::len);
            let pod = Pod {
                name: if name.is_empty() { veth } else { name },
                address: (*address).into(),
                is_egress_only: address.is_egress_only()
                    || (IpAddr::from(*address).is_ipv4() && address.ipv4.is_egress_only()),
                veth: link.map(|link| link.id.index),
                is_first_interface: nic_number(&owner.interface) == 0,
            };
            // A pod with IPv6 alone is in the map under an IPv4 address too, even if its interface was not given that
            // address. Such an entry is left out.
            let is_unassigned = pod.address.is_ipv4()
                && link.is_some_and(|link| link.address.is_none() && link.ipv6.is_some());
            if is_unassigned { None } else { Some((pod.address, pod)) }
        });
        let pods = pods.collect();
        Ok(Self { pods, links: links.into_iter().map(|link| (link.id.index, link.name)).collect(), tables })
    }

    fn link(&self, ifindex: u32) -> String {
        self.links.get(&ifindex).cloned().unwrap_or_else(|| format!("ifindex {ifindex}"))
    }

    /// Whether the address is the node's own.
    fn has_address(&self, address: IpAddr) -> bool {
        self.tables.addresses.get(&address.into()).is_some_and(|owned| owned.used_by == AddressUse::Node)
    }

    fn pod_at(&self, address: Address) -> Option<&Pod> {
        self.pods.get(&address.into())
    }

    /// Returns the pod whose host veth has this ifindex.
    fn pod_behind(&self, ifindex: u32) -> Option<&Pod> {
        self.pods.values().find(|pod| pod.veth == Some(ifindex))
    }

    /// Returns the entry of `pods` that has the same pod and interface as `pod`, and an address of the given family.
    fn in_family(&self, pod: &Pod, is_ipv6: bool) -> Option<&Pod> {
        let is_same = |other: &&Pod| other.name == pod.name && other.veth == pod.veth;
        self.pods.values().filter(is_same).find(|other| other.address.is_ipv6() == is_ipv6)
    }

    /// Whether `pod` has its interface's main address: the IPv4 address if the pod can be reached at one, or else the
    /// IPv6 address.
    fn is_main(&self, pod: &Pod) -> bool {
        !pod.is_egress_only
            && (pod.address.is_ipv4() || self.in_family(pod, false).is_none_or(|ipv4| ipv4.is_egress_only))
    }

    /// Narrows `filter` to the pod that a command's argument names, if it names one.
    fn select(&self, mut filter: PodFilter, pod: Option<&str>) -> Result<PodFilter, Problem> {
        let Some(pod) = pod else { return Ok(filter) };
        let is_bare_name = !pod.contains('/') && pod.trim().parse::<IpAddr>().is_err();
        let name =
            filter.namespace.as_ref().filter(|_| is_bare_name).map(|namespace| format!("{namespace}/{pod}"));
        filter.pods.push(self.find(name.as_deref().unwrap_or(pod))?.name.clone());
        Ok(filter)
    }

    /// Finds a pod by its address, by `namespace/name`, or by a name that only one namespace has.
    fn find(&self, given: &str) -> Result<&Pod, Problem> {
        let normalized = given.trim().to_lowercase();
        let is_match = |pod: &&Pod| match normalized.parse::<IpAddr>() {
            Ok(address) => pod.address == address,
            Err(_) => pod.is_first_interface && pod.is_called(&normalized) && self.is_main(pod),
        };
        match self.pods.values().filter(is_match).collect::<Vec<_>>().as_slice() {
            [pod] => Ok(pod),
            [] => Err(Problem::new(
                format!("no pod of this node is {given:?}"),
                "Give its NAMESPACE/NAME or its address, as `eniac status` lists them. eniac does not manage pods with hostNetwork.",
            )),
            several => {
                let choices: Vec<_> =
                    several.iter().map(|pod| format!("{} ({})", pod.name, pod.address)).collect();
                Err(Problem::new(
                    format!("{given:?} matches more than one pod"),
                    format!("Give one of {}.", choices.join(", ")),
                ))
            }
        }
    }
}

impl Pod {
    fn is_called(&self, name: &str) -> bool {
        self.name == name || self.name.split_once('/').is_some_and(|(_, own)| own == name)
    }
}

/// Converts a text field of a map's value.
fn string(text: &[i8]) -> String {
    characters(text).collect()
}

const ICMPV6: u32 = 58;
const PROTOCOLS: [(Protocol, &str); 5] = [
    (Protocol::Icmp, "icmp"),
    (Protocol::Tcp, "tcp"),
    (Protocol::Udp, "udp"),
    (Protocol::Gre, "gre"),
    (Protocol::Sctp, "sctp"),
];

/// Returns the protocol's name, or its IP protocol number if eniac does not translate it.
fn protocol_name(number: u32) -> String {
    let known = PROTOCOLS.iter().find(|(protocol, _)| *protocol as u32 == number);
    match known {
        Some((_, name)) => (*name).into(),
        None if number == ICMPV6 => "icmp".into(),
        None => number.to_string(),
    }
}
