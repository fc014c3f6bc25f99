//! The [scratch memory](crate::scratch) that holds a packet's parsed headers and the flow cache's working data. Each IP
//! version has its own, because the layout depends on the size of an address.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use eniac_common::DropReason;

use crate::cache::{LearnScratch, SnapshotRing};
use crate::direct::DirectScratch;
use crate::packet::{Ip, Side};
use crate::socket_tuple::SocketTuple;
use crate::transport::{PacketKind, Transport};
use crate::verifier::global_function;
use crate::version::{V4, V6, Version};

#[btf_map(name = "ipv4_rooms")]
static IPV4_SCRATCH: PerCpuArray<Scratch<V4>, 1> = PerCpuArray::new();

#[btf_map(name = "ipv6_rooms")]
static IPV6_SCRATCH: PerCpuArray<Scratch<V6>, 1> = PerCpuArray::new();

/// The scratch memory whose layout depends on the IP version. Its parts are in use at the same time, so each part is
/// borrowed by its own function below, and the whole is never borrowed.
#[repr(C)]
struct Scratch<A: Version> {
    ip: Ip<A>,
    transport: Transport<A>,
    /// The memory in which the flow cache learns an entry.
    lesson: LearnScratch<A>,
    /// The flow cache's ingress snapshots.
    notes: SnapshotRing<A>,
    direct: DirectScratch<A>,
    socket_tuple: SocketTuple<A>,
}

/// Returns the scratch map of IP version `A`.
#[inline(always)]
fn map<A: Version>() -> &'static PerCpuArray<Scratch<A>, 1> {
    let map = if A::IS_IPV6 { (&raw const IPV6_SCRATCH).cast() } else { (&raw const IPV4_SCRATCH).cast() };
    // SAFETY: the pointer is to a static. `Version` guarantees that `A` is the type that `IS_IPV6` selects, so the cast
    // does not change the type.
    unsafe { &*map }
}

/// Declares a function that borrows one field of this CPU's [`Scratch`].
macro_rules! borrow_part {
    ($(#[$doc:meta])* $name:ident, $field:ident: $type:ident) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// The caller must follow the [borrowing rule](crate::scratch) for this part.
        #[inline(always)]
        pub unsafe fn $name<A: Version>() -> Option<&'static mut $type<A>> {
            // SAFETY: the memory is this CPU's and is never freed. It starts as zeros, which are valid in every part.
            // The reference covers only this field, and the caller guarantees that it is the only one in use.
            map::<A>().get_ptr_mut(0).map(|scratch| unsafe { &mut (*scratch).$field })
        }
    };
}

borrow_part! {
    /// Borrows the argument of a socket lookup.
    socket_tuple, socket_tuple: SocketTuple
}

borrow_part! {
    /// Borrows the packet's parsed IP header.
    ip_header, ip: Ip
}

borrow_part! {
    /// Borrows the packet's parsed transport header.
    transport, transport: Transport
}

borrow_part! {
    /// Borrows the memory in which the flow cache learns an entry.
    learning, lesson: LearnScratch
}

borrow_part! {
    /// Borrows the flow cache's ingress snapshots.
    snapshots, notes: SnapshotRing
}

borrow_part! {
    /// Borrows the memory in which the direct path handles a packet.
    direct_part, direct: DirectScratch
}

/// Like [`direct_part`], with a reason to drop the packet in place of `None`.
///
/// # Safety
/// As for [`direct_part`].
#[inline(always)]
pub unsafe fn direct<A: Version>() -> Result<&'static mut DirectScratch<A>, DropReason> {
    // SAFETY: the caller follows the borrowing rule.
    unsafe { direct_part() }.ok_or(DropReason::RewriteFailed)
}

/// Parses the packet's transport header into this CPU's scratch memory. `local` is the packet's side on this
/// node.
///
/// # Safety
/// This borrows [`transport`], so the caller must follow the [borrowing rule](crate::scratch).
#[inline(always)]
pub unsafe fn parse_transport<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    local: Side,
) -> Option<(PacketKind, &'static mut Transport<A>)> {
    let kind = match read_transport(ctx.skb.skb, local, ip) {
        kind if kind == PacketKind::Flow as u32 => PacketKind::Flow,
        kind if kind == PacketKind::Error as u32 => PacketKind::Error,
        _ => PacketKind::Opaque,
    };
    // SAFETY: the parser's borrow has ended, and the caller follows the borrowing rule for this reference.
    Some((kind, unsafe { transport() }?))
}

global_function! {
    read_transport(skb: *mut __sk_buff, local: Side; ip: &Ip<A>) -> u32
        = read_into_scratch as read_ipv4_transport, read_ipv6_transport
}

#[inline(always)]
fn read_into_scratch<A: Version>(skb: *mut __sk_buff, local: Side, ip: &Ip<A>) -> PacketKind {
    // SAFETY: `parse` borrows no scratch memory, and the reference is not used after it.
    unsafe { transport() }.map_or(PacketKind::Opaque, |transport| transport.parse(skb, ip, local))
}
