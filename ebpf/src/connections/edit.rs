//! The changes that the agent makes to a connection record.
//!
//! The agent runs this code with `BPF_PROG_TEST_RUN`, during which a packet's program may interrupt it on the same CPU.
//! So it must not use per-CPU scratch memory.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::bpf_skb_load_bytes;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    CacheStage, Connection, Edit, EditRequest, Flow, FlowPath, Owner, PolicyState, Purpose, State,
};

use crate::ethernet::ETHERNET_LEN;
use crate::maps;

/// Carries out the request that follows the frame's Ethernet header. Returns whether it changed anything.
///
/// # Safety
/// The bytes after the Ethernet header must be a valid [`EditRequest`]. It contains enums, so not all bytes are.
#[inline(always)]
pub unsafe fn apply(ctx: &TcContext) -> bool {
    let mut request = MaybeUninit::<EditRequest>::zeroed();
    // SAFETY: the helper writes exactly the bytes of `request`, and the caller guarantees that they are valid.
    let EditRequest { flow, owner, edit } = unsafe {
        let length = size_of::<EditRequest>() as u32;
        if bpf_skb_load_bytes(ctx.skb.skb.cast(), ETHERNET_LEN, request.as_mut_ptr().cast(), length) != 0 {
            return false;
        }
        request.assume_init_ref()
    };
    // SAFETY: this is the program's only reference to a record.
    let Some(record) = (unsafe { super::get(*owner, flow) }) else { return false };
    let last_seen = record.last_seen;
    if record.adopt_for_policy(*edit) {
        return true;
    }
    record.cache.stage = match (edit, record.cache.stage) {
        (Edit::RemoveIfExpired, _) if super::is_alive(record, flow.protocol) => return false,
        (Edit::RemoveIfFinished, _) if !record.is_finished() => return false,
        (Edit::Remove | Edit::RemoveIfExpired | Edit::RemoveIfFinished, _) => {
            return super::remove_unless_seen_since(*owner, flow, record, last_seen);
        }
        (Edit::MarkOrigin, _) => {
            record.policy.has_origin = true;
            return true;
        }
        (Edit::ReleaseFromPolicy, _) => return release_from_policy(*owner, flow, record),
        (Edit::StartLeavingDirectPath, _) if record.is_direct() => {
            record.direct.path = FlowPath::Leaving;
            return true;
        }
        (Edit::StartMovingToConntrack, _) if record.is_direct() => {
            record.direct.path = FlowPath::Moving;
            return true;
        }
        (Edit::LeaveDirectPath, _) if record.is_direct() => {
            super::leave_direct_path(flow, record);
            // The flow cache has another key for a flow between two pods, and creates its own record.
            return record.purpose != Purpose::CacheOnVeth || super::remove(*owner, flow, record);
        }
        (Edit::AllowCaching, CacheStage::Requested) | (Edit::AdoptCached, _) => CacheStage::Allowed,
        (Edit::RefuseCaching, CacheStage::Requested) => CacheStage::Refused,
        (Edit::ConfirmReset, CacheStage::Allowed) if record.state == State::Reset => {
            CacheStage::ResetConfirmed
        }
        _ => return false,
    };
    true
}

#[inline(always)]
fn release_from_policy(owner: Owner, flow: &Flow, record: &mut Connection) -> bool {
    let _ = maps::POLICY_ORIGINS.remove(flow);
    record.policy = PolicyState::default();
    if !record.purpose.is_for_policy() {
        return true;
    }
    if record.cache.last_packet == 0 && !record.is_direct() {
        return super::remove(owner, flow, record);
    }
    // The purpose tells the agent how to find the conntrack entry. The remote address may be a Service's, so it does
    // not show whether the other end is a pod.
    let is_keyed_on_veth = record.purpose == Purpose::PolicyOnVeth;
    record.purpose = if is_keyed_on_veth { Purpose::CacheOnVeth } else { Purpose::Cache };
    true
}
