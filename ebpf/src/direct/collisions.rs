//! Lets a connection to a Service open after a *collision*, even while the agent is down.
//!
//! In a collision, kube-proxy translates a SYN to the addresses and ports of an open direct flow, and the SYN is
//! dropped. The agent then gives the direct flow to conntrack, which picks another port for the retransmission. Without
//! the agent, the retransmission opens a direct flow instead, which also gets another port. Netfilter has
//! accepted the same SYN, and the flow keeps the endpoint that kube-proxy chose. From then on it is like any direct flow
//! that was open when the agent stopped.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use eniac_common::{Flow, Protocol, Segment};

use crate::cache;

const MAX_COLLISIONS: u32 = 64;

/// The latest dropped SYNs, indexed by the remainders of their sequence numbers.
#[btf_map(name = "dropped_syns")]
static DROPPED_SYNS: Array<DroppedSyn, { MAX_COLLISIONS as usize }> = Array::new();

#[repr(C)]
struct DroppedSyn {
    /// The flow after kube-proxy's translation, with the client as its local end. The local port is 0 in an unused
    /// entry.
    flow: Flow,
    sequence: u32,
}

/// # Safety
/// No other reference to an entry may be used while this one is in use.
#[inline(always)]
unsafe fn entry_for(syn: &Segment) -> Option<&'static mut DroppedSyn> {
    // SAFETY: an array's entry is never freed, and any mixture of two CPUs' writes is a valid value.
    DROPPED_SYNS.get_ptr_mut(syn.sequence % MAX_COLLISIONS).map(|entry| unsafe { &mut *entry })
}

/// `flow` has the client as its local end.
#[inline(never)]
pub fn remember(flow: &Flow, syn: &Segment) {
    // SAFETY: the borrow ends with this function.
    if let Some(entry) = unsafe { entry_for(syn) } {
        entry.sequence = syn.sequence;
        core::hint::black_box(entry).flow = *flow;
    }
}

/// Whether a pod's packet repeats a dropped SYN, and no agent is there to resolve the collision.
#[inline(never)]
pub fn is_retransmission(dialled: &Flow, syn: &Segment) -> bool {
    dialled.protocol == Protocol::Tcp
        // SAFETY: the borrow ends with this function.
        && unsafe { entry_for(syn) }.is_some_and(|entry| entry.is_of(dialled, syn))
        && !cache::is_agent_running()
}

/// Replaces the remote end of `flow` with the endpoint of its dropped SYN, and forgets that SYN. Returns false if the
/// entry has been overwritten.
#[inline(never)]
pub fn take_endpoint(flow: &mut Flow, syn: &Segment) -> bool {
    // SAFETY: the borrow ends with this function.
    let Some(entry) = unsafe { entry_for(syn) }.filter(|entry| entry.is_of(flow, syn)) else { return false };
    flow.remote = entry.flow.remote;
    flow.remote_port = entry.flow.remote_port;
    // Another CPU may have written the entry meanwhile.
    let is_unchanged = core::hint::black_box(&*entry).is_of(flow, syn);
    entry.flow.local_port = 0;
    is_unchanged
}

impl DroppedSyn {
    #[inline(always)]
    fn is_of(&self, flow: &Flow, syn: &Segment) -> bool {
        self.sequence == syn.sequence
            && self.flow.local_port == flow.local_port
            && self.flow.local.is(&flow.local)
    }
}
