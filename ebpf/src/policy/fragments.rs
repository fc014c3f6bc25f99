//! Lets the later fragments of a datagram follow its first fragment, which alone has the ports.
//!
//! Conntrack reassembles each datagram on the stack path, so its fragments leave in order and together.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use eniac_common::{Address, DropReason, FragmentKey, PolicyMode};

use crate::nat::fragments::key;
use crate::packet::{Ip, Side};
use crate::version::Version;
use crate::{clock, maps};

const MAX_DATAGRAMS: usize = 1024;
/// How long later fragments may follow the first. They can wait this long for ARP.
const TIMEOUT_SECONDS: u32 = 3;

/// The datagrams whose first fragments were allowed most recently, indexed by a hash.
#[btf_map(name = "policy_datagrams")]
static ALLOWED: Array<AllowedDatagram, MAX_DATAGRAMS> = Array::new();

#[repr(C)]
struct AllowedDatagram {
    key: FragmentKey,
    expires: u32,
}

#[inline(always)]
fn entry_of<A: Version>(ip: &Ip<A>) -> Option<*mut AllowedDatagram> {
    let hash = ip.id().wrapping_add(ip.address(Side::Source).sum().wrapping_mul(0x9e37_79b9) >> 16);
    ALLOWED.get_ptr_mut(hash % MAX_DATAGRAMS as u32)
}

/// Remembers that a first fragment was allowed.
#[inline(never)]
pub fn allow_rest<A: Version>(first: &Ip<A>) {
    if let Some(entry) = entry_of(first) {
        // SAFETY: an array's entry is never freed, and any mixture of two CPUs' writes is a valid value.
        unsafe {
            (*entry).key = key(first);
            (*entry).expires = clock::seconds() + TIMEOUT_SECONDS;
        }
    }
}

/// Fails if policy is enforced on either end of a later fragment, and the datagram's first fragment was not allowed.
#[inline(always)]
pub fn check_later<A: Version>(ip: &Ip<A>, client: &Address) -> Result<(), DropReason> {
    let is_enforced = maps::policy_control().is_some_and(|control| control.mode == PolicyMode::Enforce)
        && (maps::policy_pod(client).is_some()
            || maps::policy_pod(&ip.address(Side::Destination).to_address()).is_some());
    if !is_enforced || follows_allowed_fragment(ip) { Ok(()) } else { Err(DropReason::OrphanFragment) }
}

#[inline(never)]
fn follows_allowed_fragment<A: Version>(ip: &Ip<A>) -> bool {
    // SAFETY: as in `allow_rest`.
    let entry = entry_of(ip).map(|entry| unsafe { &*entry });
    entry.is_some_and(|entry| clock::seconds() <= entry.expires && entry.key.is_same(&key(ip)))
}
