//! Remembers the MACs with which packets leave for an ENI's gateway.
//!
//! A route lookup finds only the gateway of the route's ENI, and a pod's packets leave by its own ENI. So once a
//! second, a packet is left to the kernel's neighbour table, and `to_eni` copies the MACs that the packet gets there.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use eniac_common::FlowAction;

use crate::version::Version;
use crate::{clock, maps, packet};

const ENTRIES: u32 = 128;

#[btf_map(name = "gateway_macs")]
static GATEWAY_MACS: PerCpuArray<GatewayMacs, { ENTRIES as usize }> = PerCpuArray::new();

#[repr(C)]
struct GatewayMacs {
    ifindex: u32,
    /// The second in which the MACs were copied. They are used only within that second.
    second: u32,
    macs: [[u8; 6]; 2],
}

#[inline(always)]
fn entry<A: Version>(ifindex: u32) -> Option<*mut GatewayMacs> {
    GATEWAY_MACS.get_ptr_mut(ifindex.wrapping_mul(2).wrapping_add(A::IS_IPV6.into()) % ENTRIES)
}

/// Gives `action` the MACs of its link's gateway. Returns false if they are not known.
#[inline(always)]
pub fn copy_macs<A: Version>(action: &mut FlowAction<A>, second: u32) -> bool {
    // SAFETY: the memory is this CPU's, and the borrow ends with this function.
    let known = entry::<A>(action.out.ifindex).map(|entry| unsafe { &*entry });
    known
        .filter(|known| known.ifindex == action.out.ifindex && known.second == second)
        .inspect(|known| action.set_macs(&known.macs))
        .is_some()
}

/// Copies the MACs of a packet with the tag `VIA_GATEWAY`.
#[inline(never)]
pub fn note_macs<A: Version>(skb: *mut __sk_buff) {
    let ctx = &TcContext::new(skb);
    let ifindex = packet::skb(ctx).ifindex();
    let second = clock::seconds();
    // A pod whose veth lacks the programs could forge the tag.
    if maps::may_cache_on(packet::skb(ctx).ingress_ifindex())
        && let Some(entry) = entry::<A>(ifindex)
        && let Some(&macs) = packet::in_place(ctx, 0)
    {
        // SAFETY: the memory is this CPU's, and nothing borrows it.
        unsafe { *entry = GatewayMacs { ifindex, second, macs } };
    }
}
