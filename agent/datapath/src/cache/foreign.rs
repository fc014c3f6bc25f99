//! Finds the filters and qdiscs that other programs have put on a link, and that a cached flow would skip.

use std::collections::HashMap;
use std::io;

use eniac_common::LinkKind;
use eniac_linux::bpf::syscall;
use eniac_linux::tc::{Direction, Tc, TcHandle};

use super::state::LinkCaching;
use crate::programs::{HANDLE, Programs};

/// Returns the hooks that a cache hit skips. A cached packet that leaves by an ENI still passes the ENI's egress hook
/// and qdisc.
fn skipped_hooks(kind: LinkKind) -> &'static [Direction] {
    if kind == LinkKind::Pod { &[Direction::Ingress, Direction::Egress] } else { &[Direction::Ingress] }
}

/// The result of inspecting one link.
pub struct Findings {
    /// Why the link cannot be cached, if it cannot.
    pub obstacle: Option<LinkCaching>,
    /// Whether eniac's own filters are on all the inspected hooks.
    pub has_our_filters: bool,
    /// Whether the link has a clsact qdisc with none of eniac's filters on the inspected hooks.
    pub has_empty_clsact: bool,
}

/// The node's qdiscs at one moment.
pub struct QdiscSnapshot {
    tc: Tc,
    qdiscs: HashMap<u32, Vec<Vec<u8>>>,
}

impl QdiscSnapshot {
    pub fn take() -> io::Result<Self> {
        let tc = Tc::connect()?;
        let mut qdiscs = HashMap::<_, Vec<_>>::new();
        for qdisc in tc.qdiscs()? {
            qdiscs.entry(qdisc.index).or_default().push(qdisc.kind);
        }
        Ok(Self { tc, qdiscs })
    }

    pub fn inspect(&self, index: u32, kind: LinkKind) -> io::Result<Findings> {
        let own_priorities: &[u16] = match kind {
            LinkKind::Pod => &[Programs::FOR_PODS.priority, Programs::REQUIRED_FOR_PODS.priority],
            LinkKind::Eni => &[Programs::FOR_ENIS.priority],
        };
        let mut ours = 0;
        let mut foreign = 0;
        let hooks = skipped_hooks(kind);
        for direction in hooks {
            for filter in self.tc.filters(index, *direction)? {
                match (own_priorities.contains(&filter.priority) && filter.kind == b"bpf", filter.handle) {
                    // The kernel lists one entry without a handle for each priority (`tcf_chain_dump()` in
                    // net/sched/cls_api.c). That entry is not a filter.
                    (true, TcHandle::UNSPEC) => {}
                    (true, HANDLE) => ours += 1,
                    _ => foreign += 1,
                }
            }
        }
        let is_foreign = |qdisc: &Vec<u8>| qdisc != b"noqueue" && qdisc != b"clsact";
        let has_clsact =
            self.qdiscs.get(&index).is_some_and(|qdiscs| qdiscs.iter().any(|qdisc| qdisc == b"clsact"));
        let obstacle = match self.qdiscs.get(&index) {
            _ if foreign > 0 => Some(LinkCaching::ForeignFilter),
            // The link has never been up, or the dump skipped it.
            None => Some(LinkCaching::Waiting),
            Some(qdiscs) if kind == LinkKind::Pod && qdiscs.iter().any(is_foreign) => {
                Some(LinkCaching::ForeignQdisc)
            }
            Some(_) => None,
        };
        Ok(Findings {
            obstacle,
            has_our_filters: ours == hooks.len(),
            has_empty_clsact: has_clsact && ours == 0,
        })
    }
}

/// Returns the largest number of tcx programs on any hook that a cache hit skips. The kernel sends no notification when
/// these programs change.
pub fn tcx_programs(index: u32, kind: LinkKind) -> io::Result<u32> {
    skipped_hooks(kind)
        .iter()
        .try_fold(0, |max, direction| Ok(syscall::count_tcx(index, *direction)?.max(max)))
}
