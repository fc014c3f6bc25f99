//! A pod's veth, address and routes, as aws-node makes them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use eniac_cni::veth::nic_number;
use futures::{TryStream, TryStreamExt};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::neighbour::NeighbourAttribute;
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteScope};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute};
use rtnetlink::{IpVersion, LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::error::{Code, Doing, Error};
use crate::input::Target;
use crate::netlink::{Link, Netlink};

/// No link has this address. The pod has a permanent neighbour entry that gives it the host veth's MAC.
pub fn gateway(target: &Target) -> Ipv4Addr {
    Ipv4Addr::new(169, 254, 1, target.number().saturating_add(1))
}

/// A further interface has a table of its own, which a rule gives to what is sent from its address.
fn table(target: &Target) -> u32 {
    if target.number() == 0 { RouteHeader::RT_TABLE_MAIN.into() } else { target.number().into() }
}

pub struct Veth {
    pub host: Link,
    pub pod: Link,
}

pub struct Wiring<'a> {
    pub target: &'a Target,
    node: Netlink,
    pod: Netlink,
    pod_namespace: File,
}

impl<'a> Wiring<'a> {
    pub fn open(target: &'a Target) -> Result<Self, Error> {
        let (pod, pod_namespace) = Netlink::inside(&target.netns)?;
        Ok(Self { target, node: Netlink::here()?, pod, pod_namespace })
    }

    /// Removes the veth of the pod's previous sandbox, or of an earlier ADD for this one.
    pub async fn make_way(&self) -> Result<(), Error> {
        let Target { claim, veth, .. } = self.target;
        let old = self.node.link(veth).await?;
        if self.pod.link(&claim.interface).await?.is_some()
            && !old.as_ref().is_some_and(|old| old.belongs_to(claim))
        {
            let cause = format!("the pod's namespace already has an interface {}", claim.interface);
            return Err(Error::new(Code::InterfaceExists, cause, "Remove it, or use a new namespace."));
        }
        let Some(old) = old else { return Ok(()) };
        // A pod's veth is named after the pod, so a second would take the place of the first.
        match &old.claim {
            // The second interface of `web` is named like the first of `web.1`.
            Some(other) if nic_number(&other.interface) != self.target.number() => {
                let cause = format!("{veth} is the name of this veth and of one of the pod {:?}", other.pod);
                Err(Error::new(Code::InterfaceExists, cause, "Rename one of the two pods."))
            }
            Some(first) if first.container_id == claim.container_id && first.interface != claim.interface => {
                let cause = format!("eniac has already given this sandbox {}", first.interface);
                Err(Error::new(Code::InterfaceExists, cause, "Use another plugin for a second interface."))
            }
            _ => self.node.delete(&old).await,
        }
    }

    pub async fn create(&self, mtu: u32) -> Result<(), Error> {
        let Target { claim, veth, .. } = self.target;
        // udev replaces a MAC that the kernel drew, which would orphan the pod's neighbour entry.
        let mut mac: [u8; 6] = std::array::from_fn(|_| fastrand::u8(..));
        mac[0] = mac[0] & 0xfc | 0x02;
        let peer =
            LinkUnspec::new_with_name(&claim.interface).mtu(mtu).setns_by_fd(self.pod_namespace.as_raw_fd());
        let pair = LinkMessageBuilder::<LinkVeth>::new(veth, &claim.interface)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build())))
            .address(mac.to_vec())
            .mtu(mtu);
        self.node.0.link().add(pair.build()).execute().await.doing(&format!("create {veth}"))
    }

    /// Marks the new veth as this sandbox's, secures it and brings it up.
    pub async fn claim(&self) -> Result<Veth, Error> {
        let Target { claim, veth: name, .. } = self.target;
        let veth = self.find().await?.ok_or("it vanished").doing(&format!("find {name}"))?;
        // On a link without an address this is strict whatever `all` says, so no pod can send as another.
        fs::write(format!("/proc/sys/net/ipv4/conf/{name}/rp_filter"), "1").doing("set rp_filter")?;
        // Nor may a pod become the node's IPv6 router.
        match fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), "0") {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            written => written.doing("set accept_ra")?,
        }
        let host_end = LinkUnspec::new_with_index(veth.host.index).alias(claim.alias()).up();
        self.node.0.link().set(host_end.build()).execute().await.doing(&format!("bring {name} up"))?;
        let pod_end = LinkUnspec::new_with_index(veth.pod.index).up();
        self.pod.0.link().set(pod_end.build()).execute().await.doing("bring the pod's interface up")?;
        Ok(veth)
    }

    pub async fn configure(&self, veth: &Veth, address: Ipv4Addr) -> Result<(), Error> {
        let (pod, index) = (&self.pod.0, veth.pod.index);
        pod.address().add(index, address.into(), 32).execute().await.doing("give the pod its address")?;
        let (gateway, table) = (gateway(self.target), table(self.target));
        let neighbour = pod.neighbours().add(index, gateway.into()).link_layer_address(&veth.host.mac);
        neighbour.execute().await.doing("add the pod's neighbour entry")?;
        for route in [link_route(gateway, &veth.pod).table_id(table).build(), self.default_route(&veth.pod)] {
            pod.route().add(route).execute().await.doing("add the pod's routes")?;
        }
        // One from an earlier ADD outlasts its interface.
        if self.target.number() > 0 && !self.has_rule(address).await? {
            let rule = pod.rule().add().v4().action(RuleAction::ToTable).priority(1).table_id(table);
            rule.source_prefix(address, 32).execute().await.doing("add the pod's rule")?;
        }
        // Not a replacement: should another link have this address, failing is better than stealing it.
        let added = self.node.0.route().add(link_route(address, &veth.host).build()).execute().await;
        added.doing(&format!("route {address} to {}", veth.host.name))
    }

    pub async fn remove(&self) -> Result<(), Error> {
        match self.pod.link(&self.target.claim.interface).await? {
            Some(link) => self.pod.delete(&link).await,
            None => Ok(()),
        }
    }

    fn default_route(&self, link: &Link) -> RouteMessage {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway(self.target));
        route.output_interface(link.index).table_id(table(self.target)).build()
    }

    async fn has_rule(&self, address: Ipv4Addr) -> Result<bool, Error> {
        let marks = [RuleAttribute::Source(address.into()), RuleAttribute::Table(table(self.target))];
        let rules = self.pod.0.rule().get(IpVersion::V4).execute();
        any(rules, |rule| marks.iter().all(|mark| rule.attributes.contains(mark))).await
    }

    async fn find(&self) -> Result<Option<Veth>, Error> {
        let ends =
            self.node.link(&self.target.veth).await?.zip(self.pod.link(&self.target.claim.interface).await?);
        Ok(ends.map(|(host, pod)| Veth { host, pod }))
    }

    /// Names the first part of the wiring for `address` that is missing.
    pub async fn fault(&self, address: Ipv4Addr) -> Result<Option<&'static str>, Error> {
        let Some(veth) = self.find().await?.filter(|veth| veth.host.belongs_to(&self.target.claim)) else {
            return Ok(Some("its veth is gone"));
        };
        let addresses = self
            .pod
            .0
            .address()
            .get()
            .set_link_index_filter(veth.pod.index)
            .set_address_filter(address.into());
        let gateway_mac = NeighbourAttribute::LinkLayerAddress(veth.host.mac.clone());
        let checks = [
            (veth.host.is_up && veth.pod.is_up, "its veth is down"),
            (any(addresses.execute(), |_| true).await?, "its interface lacks its address"),
            (has_route(&self.pod, &self.default_route(&veth.pod)).await?, "it has no default route"),
            (self.target.number() == 0 || self.has_rule(address).await?, "it has no rule for this address"),
            (
                any(self.pod.0.neighbours().get().execute(), |entry| entry.attributes.contains(&gateway_mac))
                    .await?,
                "it has no neighbour entry for its gateway",
            ),
            (
                has_route(&self.node, &link_route(address, &veth.host).build()).await?,
                "the node has no route to it",
            ),
        ];
        Ok(checks.into_iter().find(|(holds, _)| !holds).map(|(_, fault)| fault))
    }
}

fn link_route(destination: Ipv4Addr, link: &Link) -> RouteMessageBuilder<Ipv4Addr> {
    let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(destination, 32);
    route.output_interface(link.index).scope(RouteScope::Link)
}

async fn has_route(netlink: &Netlink, wanted: &RouteMessage) -> Result<bool, Error> {
    let is_essential = |attribute: &&RouteAttribute| {
        matches!(
            attribute,
            RouteAttribute::Destination(_) | RouteAttribute::Gateway(_) | RouteAttribute::Oif(_)
        )
    };
    let routes = netlink.0.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
    any(routes, |route| {
        route.header.destination_prefix_length == wanted.header.destination_prefix_length
            && wanted
                .attributes
                .iter()
                .filter(is_essential)
                .all(|attribute| route.attributes.contains(attribute))
    })
    .await
}

/// Reads the dump to its end, since a socket can run only one at a time.
async fn any<T>(
    dump: impl TryStream<Ok = T, Error = rtnetlink::Error>,
    matches: impl FnMut(&T) -> bool,
) -> Result<bool, Error> {
    Ok(dump.try_collect::<Vec<_>>().await.doing("read the pod's wiring")?.iter().any(matches))
}
