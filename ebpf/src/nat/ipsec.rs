//! Checks a translated packet against the node's IPsec policies.
//!
//! Netfilter looks up a packet's IPsec policy again after SNAT. A tc program runs too late to have the packet
//! encrypted, so it drops the packet instead. The check uses the agent's copy of the IPsec policies, which has only the
//! IPsec policies that can match a translated packet. While that copy is out of date, the check reads the kernel's own
//! list.

use core::ffi::c_void;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::bpf_loop;
use aya_ebpf::programs::TcContext;
use eniac_common::IpsecPacket;

use super::xfrm::{self, SearchResult};
use crate::maps::{IPSEC_CONTROL, IPSEC_POLICIES};
use crate::packet::{self, Ip, Side};
use crate::scratch::{Part, Scratch};
use crate::transport::{PacketKind, Transport};
use crate::verifier::global_function;
use crate::version::Version;

const CHECK: Scratch<PolicyCheck> = Scratch::at(Part::IpsecCheck);

/// Scratch memory for the search through the agent's copy of the IPsec policies.
#[repr(C)]
struct PolicyCheck {
    packet: IpsecPacket,
    /// The index in `ipsec_policies` at which the search starts.
    first_policy: u32,
    /// Whether the matching IPsec policy forbids the packet to leave unencrypted.
    is_covered: bool,
}

/// Whether the node has any outbound IPsec policy.
#[inline(always)]
pub fn has_policies(skb: *mut __sk_buff) -> bool {
    if xfrm::is_readable() {
        xfrm::outbound_count(xfrm::namespace_of(skb)) != 0
    } else {
        IPSEC_CONTROL.get(0).is_none_or(|control| control.count != 0)
    }
}

/// Whether an IPsec policy forbids the translated packet to leave unencrypted by the ENI `out_ifindex`.
#[inline(always)]
pub fn covers<A: Version>(
    skb: *mut __sk_buff,
    ip: &Ip<A>,
    transport: &Transport<A>,
    kind: PacketKind,
    out_ifindex: u32,
) -> bool {
    check_packet(skb, kind, out_ifindex, ip, transport) != 0
}

global_function! {
    check_packet(skb: *mut __sk_buff, kind: PacketKind, out_ifindex: u32; ip: &Ip<A>, transport: &Transport<A>) -> u32
        = is_covered as check_ipv4_ipsec, check_ipv6_ipsec
}

#[inline(always)]
fn is_covered<A: Version>(
    skb: *mut __sk_buff,
    kind: PacketKind,
    out_ifindex: u32,
    ip: &Ip<A>,
    transport: &Transport<A>,
) -> bool {
    if !has_policies(skb) {
        return false;
    }
    let Some(control) = IPSEC_CONTROL.get(0) else { return true };
    // SAFETY: only `check_policy` borrows the map too, and this reference is not used once that has run.
    let Some(check) = (unsafe { CHECK.borrow() }) else { return true };
    let flow = &transport.translated;
    let packet = &mut check.packet;
    let is_icmp = ip.protocol() == A::ICMP;
    (packet.source, packet.destination) = (flow.local, ip.address(Side::Destination).to_address());
    (packet.source_port, packet.destination_port) = if is_icmp {
        (transport.icmp_type_and_code[0].into(), transport.icmp_type_and_code[1].into())
    } else {
        (flow.local_port, flow.remote_port)
    };
    packet.has_ports = is_icmp || (kind == PacketKind::Flow && flow.protocol.has_ports());
    packet.mark = packet::skb(&TcContext::new(skb)).mark();
    packet.ifindex = out_ifindex;
    packet.protocol = ip.protocol();
    packet.is_ipv6 = A::IS_IPV6;
    if xfrm::is_readable() {
        match xfrm::check(xfrm::namespace_of(skb), packet, &control.copied) {
            SearchResult::CopyIsCurrent => {}
            result => return result == SearchResult::Covered,
        }
    }
    // SAFETY: the entry is in a map, and its first 32 bits hold `first` and `count`. They are read together because the
    // agent changes them together.
    let [first, count]: [u16; 2] =
        unsafe { core::mem::transmute(core::ptr::from_ref(control).cast::<u32>().read_volatile()) };
    check.first_policy = first.into();
    check.is_covered = false;
    // SAFETY: `check_policy` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(count.into(), check_policy as *mut c_void, core::ptr::null_mut(), 0) };
    // SAFETY: the loop has ended, and the borrow lasts for one read.
    unsafe { CHECK.borrow() }.is_none_or(|check| check.is_covered)
}

/// The `bpf_loop` callback that checks one IPsec policy. Returns 1 on a match, which ends the search.
extern "C" fn check_policy(index: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    let Some(check) = (unsafe { CHECK.borrow() }) else { return 1 };
    // SAFETY: the agent removes an entry only after the packets that could read it have been handled.
    match unsafe { IPSEC_POLICIES.get(check.first_policy.wrapping_add(index)) } {
        Some(policy) if !policy.matches(&check.packet) => 0,
        // A missing IPsec policy might have covered the packet, so the check fails closed.
        policy => {
            check.is_covered = policy.is_none_or(|policy| !policy.is_bypass);
            1
        }
    }
}
