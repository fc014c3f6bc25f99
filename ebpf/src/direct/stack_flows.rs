//! Remembers which flows have begun on the stack path, so that none of their later packets opens a direct flow.
//!
//! A UDP flow has an entry in the map `stack_flows`. For TCP only a retransmitted SYN could open a flow, and it matters
//! only for a Service, where it could get another endpoint than the first SYN.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use eniac_common::{Flow, Segment, StackFlow};

use crate::clock;
use crate::maps::{self, STACK_FLOWS, STACK_FLOWS_INCOMPLETE_UNTIL};

const EEXIST: i32 = 17;
const RECENT_SYNS: u32 = 4096;

/// The sequence numbers of the latest SYNs that went to kube-proxy, indexed by their remainders.
#[btf_map(name = "stack_syns")]
static STACK_SYNS: Array<u32, { RECENT_SYNS as usize }> = Array::new();

#[inline(always)]
fn timeout_excess() -> u16 {
    maps::direct_control().map_or(0, |control| control.udp_timeout_excess)
}

/// Whether the UDP flow takes the stack path. If so, its timeout restarts.
#[inline(never)]
pub fn renew(flow: &Flow) -> bool {
    // SAFETY: the entry's memory is valid until the program returns, and each field is valid whichever write wins.
    let Some(entry) = STACK_FLOWS.get_ptr_mut(flow).map(|entry| unsafe { &mut *entry }) else { return false };
    let now = clock::seconds();
    if !entry.is_alive(now, timeout_excess()) {
        let _ = STACK_FLOWS.remove(flow);
        return false;
    }
    entry.last_seen = now;
    true
}

/// Notes that a datagram of `flow` takes the stack path.
#[inline(never)]
pub fn add(flow: &Flow) {
    if renew(flow) {
        return;
    }
    let now = clock::seconds();
    let inserted =
        STACK_FLOWS.insert(flow, StackFlow { first_seen: now, last_seen: now }, BPF_NOEXIST.into());
    if inserted.is_err_and(|error| error != -EEXIST)
        && let Some(until) = STACK_FLOWS_INCOMPLETE_UNTIL.get_ptr_mut(0)
    {
        // SAFETY: an array's entry is never freed, and CPUs that race write nearly the same time.
        unsafe { *until = now + StackFlow::max_timeout(timeout_excess()) };
    }
}

/// Whether a UDP flow without an entry is certain to be new.
#[inline(always)]
pub fn is_complete() -> bool {
    STACK_FLOWS_INCOMPLETE_UNTIL.get(0).is_some_and(|until| *until == 0 || clock::seconds() > *until)
}

#[inline(always)]
pub fn has_syn(syn: &Segment) -> bool {
    STACK_SYNS.get(syn.sequence % RECENT_SYNS).is_some_and(|sequence| *sequence == syn.sequence)
}

#[inline(always)]
pub fn add_syn(syn: &Segment) {
    if let Some(sequence) = STACK_SYNS.get_ptr_mut(syn.sequence % RECENT_SYNS) {
        // SAFETY: an array's entry is never freed, and it is one aligned word.
        unsafe { *sequence = syn.sequence };
    }
}
