//! What a notification from the kernel may mean for eniac.

use nix::libc;
use rtnetlink::packet_core::NlasIterator;

use super::Part;

const NETCONFA_IFINDEX: u16 = 1;
const ROUTE_HEADER_LEN: usize = 12;
const NETCONF_HEADER_LEN: usize = 4;

/// Something has changed that may have been eniac's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disturbance {
    /// On the link of this ifindex.
    On(u32, Part),
    /// On the link of this ifindex. It may be eniac's own, or hide packets from that.
    NewFilter(u32),
    OfNode,
    /// Notifications were lost.
    Unknown,
}

pub fn read(kind: u16, body: &[u8]) -> Option<Disturbance> {
    let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
    let attribute = |header: usize, wanted| {
        let mut all = NlasIterator::new(body.get(header..)?).map_while(Result::ok);
        Some(u32::from_ne_bytes(*all.find(|it| it.kind() == wanted)?.value().first_chunk()?))
    };
    let (part, link) = match kind {
        // Its flags, and those that have changed. A link that goes down loses its routes unannounced.
        libc::RTM_NEWLINK if !word(8)? & word(12)? & libc::IFF_UP as u32 != 0 => (Part::Link, word(4)),
        libc::RTM_DELADDR => (Part::Address, word(4)),
        libc::RTM_NEWTFILTER => return word(4).map(Disturbance::NewFilter),
        libc::RTM_DELQDISC | libc::RTM_DELTFILTER => (Part::Filter, word(4)),
        libc::RTM_DELROUTE => (Part::Route, attribute(ROUTE_HEADER_LEN, libc::RTA_OIF)),
        libc::RTM_DELRULE => (Part::Rule, None),
        libc::RTM_NEWNETCONF => (Part::Sysctl, attribute(NETCONF_HEADER_LEN, NETCONFA_IFINDEX)),
        _ => return None,
    };
    // `all` and `default` have negative indexes, and IPv6 puts a blackhole on the loopback, whose index is 1.
    Some(
        link.filter(|index| index.cast_signed() > 1)
            .map_or(Disturbance::OfNode, |it| Disturbance::On(it, part)),
    )
}
