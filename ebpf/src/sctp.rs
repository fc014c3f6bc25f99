//! Changes a port of an SCTP packet. SCTP's checksum is a CRC32c, which no BPF helper can update.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_RECOMPUTE_CSUM;
use aya_ebpf::helpers::bpf_loop;
use aya_ebpf::programs::TcContext;
use eniac_common::{CrcChange, DropReason, Protocol};

use crate::nat::fragments;
use crate::packet::Ip;
use crate::scratch::{Part, Scratch};
use crate::transport::{PacketKind, Transport};
use crate::version::Version;

const CHECKSUM_OFFSET: u32 = 8;

const CRC_CHANGE: Scratch<CrcChange> = Scratch::at(Part::CrcChange);

/// Whether translation changes the packet's CRC. The new CRC depends on the datagram's total length, which a first
/// fragment does not state.
#[inline(always)]
pub fn needs_length<A: Version>(kind: PacketKind, Transport { flow, translated, .. }: &Transport<A>) -> bool {
    kind == PacketKind::Flow
        && flow.protocol == Protocol::Sctp
        && (flow.local_port != translated.local_port || flow.remote_port != translated.remote_port)
}

/// Replaces the port `old` by `new`, and updates the CRC. `offset` is the port's offset in the SCTP header. `old` and
/// `new` are in network byte order.
#[inline(always)]
pub fn change_port<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    offset: u32,
    old: u16,
    new: u16,
) -> Result<(), DropReason> {
    let mut crc = 0u32;
    let flags = BPF_F_RECOMPUTE_CSUM.into();
    let later_bytes =
        if ip.is_fragment() { fragments::bytes_after(ip).ok_or(DropReason::RewriteFailed)? } else { 0 };
    if !ip.read_payload(ctx, CHECKSUM_OFFSET, &mut crc) {
        return Err(DropReason::RewriteFailed);
    }
    // The CRC is zero while it is offloaded to the device (`sctp_packet_pack()` in net/sctp/output.c), and must then
    // stay zero.
    if crc != 0 {
        let difference = u32::from(old ^ new) << (8 * offset);
        // SAFETY: each borrow lasts for one statement, so none is in use while `step` runs.
        let change = || unsafe { CRC_CHANGE.borrow() }.ok_or(DropReason::RewriteFailed);
        *change()? = CrcChange::new(difference, ip.end - ip.payload + later_bytes);
        // SAFETY: `step` has the signature that the helper calls, and needs no context.
        unsafe { bpf_loop(CrcChange::STEPS, step as *mut c_void, core::ptr::null_mut(), 0) };
        crc ^= change()?.result();
    }
    ctx.store((ip.payload + CHECKSUM_OFFSET) as usize, &crc, flags)
        .and_then(|()| ctx.store((ip.payload + offset) as usize, &new, flags))
        .map_err(|_| DropReason::RewriteFailed)
}

/// The `bpf_loop` callback that runs one step of the CRC's computation.
extern "C" fn step(_index: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    if let Some(change) = unsafe { CRC_CHANGE.borrow() } {
        change.step();
    }
    0
}
