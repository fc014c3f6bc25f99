//! The map values for the desired cards, ENIs and pods.

use std::net::Ipv4Addr;

use eniac_common::{Address, Branch, Card, Eni, EniKind, Guard, Pod, text};
use eniac_linux::netlink::Link;
use eniac_model as model;
use eniac_model::PoolId;
use eniac_model::datapath::{DesiredCard, DesiredEni, DesiredPod};

pub fn addresses_of(pod: &DesiredPod<'_>) -> impl Iterator<Item = Address> + use<> {
    [pod.address.into()].into_iter().chain(pod.ipv6.map(Address::from))
}

/// Returns a pod's entry. The caller fills in the ENI's ifindex, the slot and the striping fields.
pub fn pod_entry(pod: &DesiredPod<'_>) -> Pod {
    Pod {
        name: text(pod.name),
        veth: text(pod.veth),
        eni: text(pod.eni.map_or("", |eni| &eni.0)),
        eni_ifindex: 0,
        card: 0,
        device: 0,
        striped_netns: -1,
        next_lane: 0,
        branch: branch_entry(pod),
        pool: pod.pool.number(),
        team: text(pod.pool.team().unwrap_or_default()),
    }
}

fn branch_entry(pod: &DesiredPod<'_>) -> Branch {
    pod.branch.map_or_else(Branch::default, |branch| Branch {
        vlan: branch.vlan.0,
        mac: branch.mac.0,
        gateway: branch.gateway.octets(),
        // If the veth no longer exists, use `u32::MAX`, an ifindex that no link has.
        strict_veth: if branch.strict { pod.link.map_or(u32::MAX, |link| link.index) } else { 0 },
    })
}

pub fn eni_entry(desired: &DesiredEni<'_>, link: &Link, guard: Guard) -> Eni {
    let eni = &desired.eni;
    let slot = desired.slot;
    Eni {
        pool: PoolId::of_tags(&desired.eni.tags).number(),
        id: text(&eni.id.0),
        link: text(&link.name),
        card: slot.card.0,
        device: slot.device.0,
        kind: match eni.kind {
            model::EniKind::Interface => EniKind::Interface,
            model::EniKind::Efa => EniKind::Efa,
            model::EniKind::Trunk => EniKind::Trunk,
            model::EniKind::EfaOnly | model::EniKind::Other => EniKind::Other,
        },
        role: desired.role,
        // Without a gateway, a redirected packet would be sent as a broadcast.
        up: link.has_carrier && desired.gateway().is_some(),
        guard,
        address: desired.address.into(),
        gateway: desired.gateway().unwrap_or(Ipv4Addr::UNSPECIFIED).into(),
        mac: eni.mac.0,
        mtu: link.mtu.try_into().unwrap_or(u16::MAX),
    }
}

pub fn card_entry(card: &DesiredCard<'_>, paced: bool) -> Card {
    Card {
        slots: card.limits.slots.into(),
        slots_used: card.slots_used as u32,
        pods: card.pods as u32,
        carries_ip: card.limits.carries_ip,
        has_efa: card.has_efa,
        reserved: card.is_reserved,
        paced,
        efa_device: text(card.efa_device.unwrap_or_default()),
        numa_node: card.location.numa_node.map_or(-1, |node| node.0.into()),
        pcie_root: text(card.location.pcie_root.as_ref().map_or("", |root| &root.0)),
        accelerators: card.accelerators as u32,
        group: card.limits.group.0.into(),
        ip_mbps: card.limits.ip_mbps,
        egress_budget: card.egress_budget.unwrap_or(0),
        ingress_budget: card.ingress_budget.unwrap_or(0),
    }
}
