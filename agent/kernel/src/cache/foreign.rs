//! Finding what others have put on a link, and a cached flow would skip.

use std::collections::HashMap;
use std::io;

use aya::programs::TcAttachType;
use eniac_common::LinkKind;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_DUMP, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::LinkCaching;
use crate::attach::HANDLE;
use crate::raw_netlink::RawNetlink;
use crate::syscall;

const TCA_KIND: u16 = 1;
const INGRESS_FILTERS: u32 = 0xffff_fff2;
const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// The hooks that hits skip. One for an ENI leaves through its egress hook and qdisc like any packet.
fn skipped_hooks(kind: LinkKind) -> &'static [(TcAttachType, u32)] {
    const BOTH: [(TcAttachType, u32); 2] =
        [(TcAttachType::Ingress, INGRESS_FILTERS), (TcAttachType::Egress, EGRESS_FILTERS)];
    if kind == LinkKind::Pod { &BOTH } else { &BOTH[..1] }
}

/// `tcmsg`, and the kind of the qdisc or filter. Parsing its options would fail on kinds that are not known.
struct TcObject {
    index: u32,
    handle: u32,
    priority: u16,
    kind: Vec<u8>,
}

impl TcObject {
    const HEADER_LEN: usize = 20;

    fn parse(body: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        let mut attributes = NlasIterator::new(body.get(Self::HEADER_LEN..)?).map_while(Result::ok);
        let kind = attributes.find(|attribute| attribute.kind() == TCA_KIND);
        let kind = kind.and_then(|kind| Some(kind.value().strip_suffix(&[0])?.to_vec())).unwrap_or_default();
        Some(Self { index: word(4)?, handle: word(8)?, priority: (word(16)? >> 16) as u16, kind })
    }

    fn dump(netlink: &RawNetlink, request: u16, index: u32, parent: u32) -> io::Result<Vec<Self>> {
        let (header, mut objects) = ([0, index, 0, parent, 0].map(u32::to_ne_bytes).concat(), Vec::new());
        netlink.exchange(request, NLM_F_DUMP, &header, |_, body| objects.extend(Self::parse(body)))?;
        Ok(objects)
    }
}

/// What is on one link.
pub struct Findings {
    pub objection: Option<LinkCaching>,
    /// Whether eniac's own filters are on all the hooks that were looked at.
    pub has_our_filters: bool,
    pub has_empty_clsact: bool,
}

/// One look at the node's qdiscs.
pub struct Survey {
    netlink: RawNetlink,
    qdiscs: HashMap<u32, Vec<Vec<u8>>>,
}

impl Survey {
    pub fn take() -> io::Result<Self> {
        let (netlink, mut qdiscs) = (RawNetlink::connect(NETLINK_ROUTE)?, HashMap::<_, Vec<_>>::new());
        for qdisc in TcObject::dump(&netlink, libc::RTM_GETQDISC, 0, 0)? {
            qdiscs.entry(qdisc.index).or_default().push(qdisc.kind);
        }
        Ok(Self { netlink, qdiscs })
    }

    /// `priority` is that of eniac's own filters on such a link.
    pub fn inspect(&self, index: u32, kind: LinkKind, priority: u16) -> io::Result<Findings> {
        let (mut ours, mut foreign) = (0, 0);
        let hooks = skipped_hooks(kind);
        for (_, parent) in hooks {
            // The priority as a whole is listed too, with no handle.
            let filters = TcObject::dump(&self.netlink, libc::RTM_GETTFILTER, index, *parent)?;
            for filter in filters {
                match (filter.priority == priority && filter.kind == b"bpf", filter.handle) {
                    (true, 0) => {}
                    (true, handle) if handle == u32::from(HANDLE) => ours += 1,
                    _ => foreign += 1,
                }
            }
        }
        let is_foreign = |qdisc: &Vec<u8>| qdisc != b"noqueue" && qdisc != b"clsact";
        let has_clsact =
            self.qdiscs.get(&index).is_some_and(|qdiscs| qdiscs.iter().any(|it| it == b"clsact"));
        let objection = match self.qdiscs.get(&index) {
            _ if foreign > 0 => Some(LinkCaching::ForeignFilter),
            // It has never been up, or the dump has passed it over.
            None => Some(LinkCaching::Waiting),
            Some(qdiscs) if kind == LinkKind::Pod && qdiscs.iter().any(is_foreign) => {
                Some(LinkCaching::ForeignQdisc)
            }
            Some(_) => None,
        };
        Ok(Findings {
            objection,
            has_our_filters: ours == hooks.len(),
            has_empty_clsact: has_clsact && ours == 0,
        })
    }
}

/// The most tcx programs on any hook that hits skip. The kernel announces no change of these.
pub fn tcx_programs(index: u32, kind: LinkKind) -> io::Result<u32> {
    skipped_hooks(kind).iter().try_fold(0, |most, (hook, _)| Ok(syscall::count_tcx(index, *hook)?.max(most)))
}
