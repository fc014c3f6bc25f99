//! Gives the later fragments of a Service's datagram the address that its first fragment got.
//!
//! The fragments are in order and together. A pod has just created them, or the kernel has: conntrack reassembles each
//! datagram on a node with kube-proxy.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, DropReason, FragmentKey};

use crate::nat::fragments::key;
use crate::packet::{Ip, Side};
use crate::scratch::{Part, Scratch};
use crate::version::Version;
use crate::{clock, rewrite};

const MAX_DATAGRAMS: u32 = 256;
/// How long later fragments may follow the first. They can wait this long for ARP.
const TIMEOUT_SECONDS: u32 = 3;

/// The datagrams whose first fragments were translated most recently, indexed by a hash.
#[btf_map(name = "service_datagrams")]
static TRANSLATED: Array<TranslatedDatagram, { MAX_DATAGRAMS as usize }> = Array::new();

/// This CPU's latest such datagram, which another CPU cannot overwrite. `TRANSLATED` serves a sender that moves to
/// another CPU between two fragments.
const LATEST: Scratch<TranslatedDatagram> = Scratch::at(Part::LatestDatagram);

#[repr(C)]
#[derive(Clone, Copy)]
struct TranslatedDatagram {
    key: FragmentKey,
    address: Address,
    expires: u32,
}

/// Returns the two entries that may describe the fragment's datagram.
///
/// # Safety
/// No other reference to an entry may be used while these are in use.
#[inline(always)]
unsafe fn entries_of<A: Version>(ip: &Ip<A>) -> Option<[&'static mut TranslatedDatagram; 2]> {
    let addresses = ip.address(Side::Source).sum() ^ ip.address(Side::Destination).sum().rotate_left(8);
    let hash = ip.id().wrapping_add(addresses.wrapping_mul(0x9e37_79b9) >> 16);
    let (latest, shared) = (LATEST.pointer()?, TRANSLATED.get_ptr_mut(hash % MAX_DATAGRAMS)?);
    // SAFETY: an array's entry is never freed, and any mixture of two CPUs' writes is a valid value.
    Some(unsafe { [&mut *latest, &mut *shared] })
}

/// `first` is the fragment's header before the translation.
#[inline(never)]
pub fn remember<A: Version>(first: &Ip<A>, address: &Address) {
    // SAFETY: the borrows end with this function.
    let Some([latest, shared]) = (unsafe { entries_of(first) }) else { return };
    latest.key = key(first);
    latest.address = *address;
    latest.expires = clock::seconds() + TIMEOUT_SECONDS;
    *shared = *latest;
}

/// Forgets an earlier datagram that had the same id as this first fragment.
#[inline(never)]
pub fn forget<A: Version>(first: &Ip<A>) {
    // SAFETY: the borrows end with this function.
    let Some([latest, shared]) = (unsafe { entries_of(first) }) else { return };
    latest.expires = 0;
    if shared.key.is_same(&key(first)) {
        shared.expires = 0;
    }
}

/// Rewrites the address on the Service's side of a later fragment, if the first fragment was translated.
#[inline(always)]
pub fn translate_later<A: Version>(ctx: &TcContext, ip: &Ip<A>, service: Side) -> Result<(), DropReason> {
    address_of(ip).map_or(Ok(()), |address| rewrite::address(ctx, ip, service, &A::from_address(address)))
}

#[inline(never)]
fn address_of<A: Version>(ip: &Ip<A>) -> Option<&'static Address> {
    // SAFETY: the caller borrows no other entry.
    let [latest, shared] = unsafe { entries_of(ip) }?;
    let now = clock::seconds();
    let key = key(ip);
    if now <= latest.expires && latest.key.is_same(&key) {
        return Some(&latest.address);
    }
    (now <= shared.expires && shared.key.is_same(&key)).then_some(&shared.address)
}
