//! Finds the connection record of a packet that has just come in.

use eniac_common::{Connection, End, Flow, FlowPath, LinkKind, NextHop};

use crate::connections;
use crate::maps::{DIRECT_REQUESTS, NAT_INDEX};

/// Returns the record of `flow`, which need not be direct, and the end of it that sent the packet. `key` is set to the
/// record's key.
///
/// # Safety
/// As for [`connections::get`].
#[inline(always)]
pub unsafe fn find(
    from: LinkKind,
    flow: &Flow,
    key: &mut Flow,
    now: u32,
) -> Option<(End, &'static mut Connection)> {
    *key = *flow;
    // SAFETY: the caller rules out other references, and this one is returned or discarded at once.
    let found = unsafe { connections::get_unexpired_at(flow, now) };
    if from == LinkKind::Eni {
        return found.map(|record| (End::Remote, record));
    }
    if let Some(record) = found
        && !record.is_translated(flow)
        && record.direct.client() != Some(End::Local)
    {
        return Some((End::Local, record));
    }
    let entry = connections::index_entry(flow)?;
    let is_of_dialled = entry.is_of_dialled();
    *key = entry.flow(flow);
    // SAFETY: as above.
    match unsafe { connections::get_unexpired_at(key, now) } {
        Some(record) if !is_of_dialled && record.is_seen_as(key, flow) => Some((End::Local, record)),
        Some(record) if is_of_dialled && record.direct.is_dialled_as(key, flow) => {
            Some((record.direct.client()?, record))
        }
        // Any other entry may be the node's, whose address the pod has forged. The stack path removes it if it is stale.
        _ => {
            if is_of_dialled {
                let _ = NAT_INDEX.remove(flow);
            }
            None
        }
    }
}

/// Whether the record is direct, and the packet came in by the link of the end that it claims to be from. This is the
/// source check of a direct flow.
#[inline(always)]
pub fn is_direct_from(record: &Connection, sender: End, from: LinkKind, ifindex: u32) -> bool {
    let back = record.direct.hop_to(sender);
    record.is_direct()
        && if from == LinkKind::Pod { back.ifindex == ifindex } else { back.next != NextHop::Pod }
}

/// Sends the flow's packets through the network stack, and asks the agent to give the flow to conntrack. If the ring
/// buffer is full, the flow asks again after a second.
#[inline(always)]
pub fn ask_to_leave(key: &Flow, record: &mut Connection) {
    // The agent may have released the flow since the caller looked.
    if !core::hint::black_box(&*record).is_direct() {
        return;
    }
    record.direct.path = FlowPath::Leaving;
    request_release(key);
}

#[inline(always)]
pub fn request_release(key: &Flow) {
    if let Some(mut entry) = DIRECT_REQUESTS.reserve(0) {
        entry.write(*key);
        entry.submit(0);
    }
}
