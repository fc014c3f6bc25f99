//! The direct path's part of the scratch memory.

use aya_ebpf::bindings::bpf_fib_lookup;
use eniac_common::{DirectState, End, Flow, FlowAction, FlowKey, Segment, ServiceKey};

use crate::cache::packet_info::PacketInfo;

/// Scratch memory for one packet.
#[repr(C)]
pub struct DirectScratch<A> {
    /// The packet's flow as it came in. Its local end is the sender on a veth, and the receiver on an ENI.
    pub(super) flow: Flow,
    /// The key of the flow's record.
    pub(super) key: Flow,
    /// The flow after the translation of any Service, and before SNAT.
    pub(super) routed: Flow,
    /// What the packet is rewritten to.
    pub(super) action: FlowAction<A>,
    /// The cache key of the flow's other direction.
    pub(super) reply_key: FlowKey<A>,
    pub(super) info: PacketInfo<A>,
    pub(super) segment: Segment,
    /// The direct path's part of the record that is being built or checked.
    pub(super) state: DirectState,
    pub(super) service: ServiceKey,
    pub(super) route: bpf_fib_lookup,
    /// The end of the record that sent the packet.
    pub(super) sender: End,
    /// The result of the search through the exceptions.
    pub(super) has_exception: bool,
    /// Whether the flow that is being opened has taken its pod's next lane.
    pub(super) has_lane: bool,
    /// Whether the flow that is being opened has had a [collision](super::collisions) on the stack path.
    pub(super) has_collided: bool,
}
