//! A link, as the kernel describes it.

use std::net::IpAddr;

use eniac_model::Mac;
use eniac_model::link::{LinkId, NetnsId, RoutedLink};
use rtnetlink::packet_route::link::{
    InfoKind, InfoPortKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mac: Option<Mac>,
    pub alias: Option<String>,
    pub peer_netns: Option<NetnsId>,
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    pub class: LinkClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkClass {
    Loopback,
    /// A port of a bridge or a bond.
    Port,
    /// An intermediate functional block, through which tc passes another link's packets in order to shape them.
    Ifb,
    /// Any other link with Ethernet headers.
    Ethernet,
    /// Any other link, such as an IP tunnel.
    Other,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            name: String::new(),
            mac: None,
            alias: None,
            peer_netns: None,
            mtu: 0,
            is_up: message.header.flags.contains(LinkFlags::Up),
            has_carrier: message.header.flags.contains(LinkFlags::Running | LinkFlags::LowerUp),
            class: match message.header.link_layer_type {
                LinkLayerType::Loopback => LinkClass::Loopback,
                LinkLayerType::Ether => LinkClass::Ethernet,
                _ => LinkClass::Other,
            },
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok().map(Mac),
                LinkAttribute::IfAlias(alias) => link.alias = Some(alias),
                LinkAttribute::LinkNetNsId(id @ 0..) => link.peer_netns = Some(NetnsId(id)),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::LinkInfo(infos) => {
                    link.class = infos.iter().find_map(class_of_kind).unwrap_or(link.class);
                }
                _ => {}
            }
        }
        link
    }
}

fn class_of_kind(info: &LinkInfo) -> Option<LinkClass> {
    match info {
        LinkInfo::Kind(InfoKind::Ifb) => Some(LinkClass::Ifb),
        LinkInfo::PortKind(InfoPortKind::Bridge | InfoPortKind::Bond) => Some(LinkClass::Port),
        _ => None,
    }
}

impl Link {
    /// `destinations` are the addresses of the host routes over this link.
    pub fn with_routes(self, destinations: &[IpAddr]) -> RoutedLink {
        let id = LinkId { index: self.index, peer_netns: self.peer_netns };
        let mut routed = RoutedLink { name: self.name, alias: self.alias, address: None, ipv6: None, id };
        for destination in destinations {
            match *destination {
                IpAddr::V4(address) => routed.address = routed.address.or(Some(address)),
                IpAddr::V6(address) => routed.ipv6 = routed.ipv6.or(Some(address)),
            }
        }
        routed
    }
}
