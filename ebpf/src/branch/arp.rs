//! ARP on a branch's VLAN, for which the kernel has no device. The agent asks for the router, and this hears it.

use aya_ebpf::helpers::bpf_redirect;
use aya_ebpf::programs::TcContext;
use eniac_common::VlanRouter;

use super::of_this_vlan;
use crate::packet;
use crate::plain::Plain;
use crate::{CONTINUE, Verdict, maps, rewrite};

/// Of IPv4 over Ethernet: the two types, and the lengths of their addresses.
const KINDS: [u16; 3] = [1u16.to_be(), 0x0800u16.to_be(), 0x0604u16.to_be()];
const REQUEST: u16 = 1u16.to_be();
const REPLY: u16 = 2u16.to_be();

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Frame {
    destination: [u8; 6],
    source: [u8; 6],
    ethertype: u16,
    kinds: [u16; 3],
    operation: u16,
    sender: Party,
    target: Party,
}

// SAFETY: it is all integers.
unsafe impl Plain for Frame {}

#[repr(C, align(2))]
#[derive(Clone, Copy, Default)]
struct Party {
    mac: [u8; 6],
    address: [u8; 4],
}

#[inline(always)]
pub fn receive(ctx: &TcContext) -> Verdict {
    let mut frame = Frame::default();
    if !packet::load(ctx, 0, &mut frame) || (0..3).any(|at| frame.kinds[at] != KINDS[at]) {
        return Ok(CONTINUE);
    }
    let Frame { sender, target, .. } = frame;
    let Some(branch) = of_this_vlan(ctx, target.address) else { return Ok(CONTINUE) };
    if u32::from_ne_bytes(sender.address) == u32::from_ne_bytes(branch.gateway)
        && let Some(router) = maps::vlan_router(branch.vlan)
    {
        *router = VlanRouter { mac: sender.mac, branch_mac: branch.mac };
    }
    if frame.operation != REQUEST {
        // During a take-over, aws-node's VLAN device may be the one that asked.
        return Ok(CONTINUE);
    }
    (frame.destination, frame.source, frame.operation) = (sender.mac, branch.mac, REPLY);
    (frame.sender, frame.target) = (Party { mac: branch.mac, ..target }, sender);
    rewrite::store(ctx, 0, &frame)?;
    // SAFETY: the helper takes no pointers. The frame keeps its tag.
    Ok(unsafe { bpf_redirect(packet::skb(ctx).ifindex, 0) } as i32)
}
