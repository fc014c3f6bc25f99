//! Translates fragments. Only the first fragment has ports, so later fragments get the address that the first got.
//!
//! A fragment that arrives before the first is *held*: it is copied into the map `held_fragments`. When the first
//! fragment arrives, a copy of it is sent through the same hook again, followed by the held fragments. A first fragment
//! is held too if its SCTP port must change, until the last fragment gives the length on which the new checksum
//! depends.

use core::ffi::c_void;

use aya_ebpf::bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, BPF_NOEXIST};
use aya_ebpf::btf_maps::Array;
use aya_ebpf::helpers::{
    bpf_clone_redirect, bpf_loop, bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_store_bytes,
};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    Address, DropReason, Event, Fragment, FragmentKey, HeldFragment, MAX_FRAGMENT_LEN, MAX_HELD_FRAGMENTS,
};

use crate::ethernet::ETHERNET_LEN;
use crate::maps::{self, FRAGMENTS};
use crate::packet::{self, Ip, Side};
use crate::verifier::global_function;
use crate::version::Version;
use crate::{atomic, clock};

/// How long Linux waits for the rest of a datagram: `IP_FRAG_TIME` in include/net/ip.h.
const TIMEOUT_SECONDS: u32 = 30;

/// A ring of held fragments. It is not pinned, because a fragment waits there only briefly.
#[btf_map(name = "held_fragments")]
static HELD_FRAGMENTS: Array<HeldFragment, MAX_HELD_FRAGMENTS> = Array::new();

/// How many fragments have ever been held, which gives the next position in the ring.
#[btf_map(name = "held_count")]
static HELD_COUNT: Array<u32, 1> = Array::new();

/// What happens to a fragment other than the first.
pub enum LaterFragment {
    /// The first fragment has been forwarded, and this fragment must get the same address.
    FirstSeen(&'static mut Fragment),
    /// The fragment has been copied, and will be sent after the first.
    Held,
    /// The first fragment has not been seen, but would not be translated, so this fragment continues unchanged.
    Unknown,
}

#[inline(always)]
pub fn key<A: Version>(ip: &Ip<A>) -> FragmentKey {
    FragmentKey {
        source: ip.address(Side::Source).to_address(),
        destination: ip.address(Side::Destination).to_address(),
        id: ip.id(),
        // In IPv6 the protocol is not part of a datagram's identity, and only the first fragment is sure to state it.
        protocol: if A::IS_IPV6 { 0 } else { ip.protocol().into() },
    }
}

/// Returns a datagram's entry, unless it has expired.
///
/// # Safety
/// No other reference to the entry may be used while this one is in use. [`maps`] explains why other CPUs may write the
/// entry meanwhile.
#[inline(always)]
unsafe fn get(key: &FragmentKey) -> Option<&'static mut Fragment> {
    // SAFETY: the memory remains a `Fragment` until the program returns, even if the entry is evicted. The caller rules
    // out other references.
    let datagram = unsafe { &mut *FRAGMENTS.get_ptr_mut(key)? };
    (clock::seconds() <= datagram.last_seen.saturating_add(TIMEOUT_SECONDS)).then_some(datagram)
}

/// # Safety
/// As for [`get`].
#[inline(never)]
unsafe fn find<A: Version>(ip: &Ip<A>) -> Option<&'static mut Fragment> {
    // SAFETY: the caller rules out other references.
    unsafe { get(&key(ip)) }
}

/// # Safety
/// As for [`get`].
#[inline(never)]
unsafe fn find_or_add<A: Version>(ip: &Ip<A>) -> Option<&'static mut Fragment> {
    let key = key(ip);
    // SAFETY: the caller rules out other references.
    if let Some(datagram) = unsafe { get(&key) } {
        return Some(datagram);
    }
    let flags = if FRAGMENTS.get_ptr(&key).is_some() { 0 } else { BPF_NOEXIST };
    let blank = Fragment {
        address: Address::NONE,
        last_seen: clock::seconds(),
        passed: 0,
        length: 0,
        held: 0,
        held_length: 0,
        is_refused: false,
        is_first_held: false,
        is_first_resent: false,
        _pad: [0; 3],
    };
    // An LRU map evicts an entry when it is full, so this fails only if another CPU has just added the same key.
    let _ = FRAGMENTS.insert(&key, &blank, flags.into());
    // SAFETY: the first lookup returned nothing, and the caller rules out other references.
    unsafe { get(&key) }
}

/// Where a first fragment goes after this program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The fragment goes into the network stack.
    Inbound,
    /// The fragment is redirected to another ENI, where `to_eni` sees it again.
    Redirected,
    /// The fragment leaves by this ENI.
    Leaving,
}

/// Records the local address that a first fragment has after translation. An untranslated datagram is recorded too,
/// because it may reuse the id of a translated datagram. `is_refused` means that an IPsec policy forbids the datagram.
///
/// This function then runs [`release_held`], and returns that result. It is not inlined, because the callers have no BPF stack to spare.
#[inline(never)]
pub fn record_first<A: Version>(
    skb: *mut __sk_buff,
    first: &Ip<A>,
    address: &A,
    is_refused: bool,
    pass: Pass,
) -> bool {
    // SAFETY: the reference is not used once `release_held` has run.
    let Some(datagram) = (unsafe { find_or_add(first) }) else { return false };
    // The counts may be those of an earlier datagram with the same id. But fragments that have overtaken the copy of a
    // first fragment belong to this datagram.
    if !datagram.is_first_resent {
        datagram.passed = 0;
        datagram.length = 0;
    }
    datagram.is_refused = is_refused;
    let address = address.to_address();
    let now = clock::seconds();
    datagram.address = address;
    datagram.last_seen = now;
    // On egress the copy reaches the hook before `release_held` returns, so this flag must be set beforehand.
    datagram.is_first_resent = true;
    if release_held(skb, first, if pass == Pass::Inbound { Side::Destination } else { Side::Source }) {
        return true;
    }
    // SAFETY: the earlier reference is no longer in use.
    if let Some(datagram) = unsafe { find(first) } {
        datagram.is_first_resent = false;
        if pass != Pass::Redirected {
            count_forwarded(first, datagram);
        }
    }
    false
}

/// Counts the bytes of a forwarded fragment, and removes the datagram's entry once all bytes have been forwarded.
#[inline(never)]
pub fn count_forwarded<A: Version>(ip: &Ip<A>, datagram: &mut Fragment) {
    let (offset, length) = ip.fragment_range();
    if !ip.has_more_fragments() {
        datagram.length = offset + length;
    }
    // SAFETY: the entry is in a map.
    let passed = unsafe { atomic::fetch_add(&raw mut datagram.passed, length) }.wrapping_add(length);
    if passed == datagram.length {
        let _ = FRAGMENTS.remove(&key(ip));
    }
}

/// Decides what happens to a fragment other than the first. If it arrives before the first and `may_be_translated`, it
/// is held.
///
/// # Safety
/// As for [`get`], if the result has a reference.
#[inline(always)]
pub unsafe fn handle_later<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    local: Side,
    may_be_translated: bool,
) -> Result<LaterFragment, DropReason> {
    let has_first = |datagram: &Fragment| !datagram.address.is(&Address::NONE);
    // SAFETY: the reference is either returned to the caller, or is not used once `release_held` has run.
    let found = unsafe { if may_be_translated { find_or_add(ip) } else { find(ip) } };
    let datagram = match found {
        Some(datagram) if has_first(datagram) => return Ok(LaterFragment::FirstSeen(datagram)),
        _ if !may_be_translated => return Ok(LaterFragment::Unknown),
        datagram => datagram.ok_or(DropReason::OrphanFragment)?,
    };
    // SAFETY: the reference is not used once `release_held` has run.
    let held = unsafe { hold(ctx.skb.skb, ip) }.ok_or(DropReason::OrphanFragment)?;
    if !ip.has_more_fragments() {
        let (offset, length) = ip.fragment_range();
        datagram.held_length = (offset + length) as u16;
    }
    // SAFETY: the entry is in a map.
    unsafe { atomic::fetch_add(&raw mut datagram.held, 1) };
    // Another CPU may have forwarded the first fragment meanwhile.
    if has_first(core::hint::black_box(&*datagram)) {
        held.length = 0;
        return Ok(LaterFragment::FirstSeen(datagram));
    }
    maps::count(Event::EarlyFragment);
    if datagram.is_first_held && datagram.held_length != 0 {
        release_held(ctx.skb.skb, ip, local);
    }
    Ok(LaterFragment::Held)
}

/// Holds a first fragment until the last arrives. Returns false, and holds nothing, if the last has already arrived.
#[inline(always)]
pub fn hold_first<A: Version>(skb: *mut __sk_buff, first: &Ip<A>) -> Result<bool, DropReason> {
    // SAFETY: nothing below looks the entry up again.
    let datagram = unsafe { find_or_add(first) }.ok_or(DropReason::OrphanFragment)?;
    if datagram.held_length != 0 {
        return Ok(false);
    }
    // SAFETY: this function does not run `release_held`.
    let held = unsafe { hold(skb, first) }.ok_or(DropReason::OrphanFragment)?;
    datagram.address = Address::NONE;
    datagram.is_first_held = true;
    // Adding 0 is a memory barrier: either a last fragment on another CPU sees `is_first_held`, or this CPU sees its
    // `held_length`.
    // SAFETY: the entry is in a map.
    unsafe { atomic::fetch_add(&raw mut datagram.held, 0) };
    if core::hint::black_box(&*datagram).held_length != 0 {
        held.length = 0;
        datagram.is_first_held = false;
        return Ok(false);
    }
    Ok(true)
}

/// Returns how many bytes of a datagram follow its first fragment, if the last fragment was held.
#[inline(always)]
pub fn bytes_after<A: Version>(first: &Ip<A>) -> Option<u32> {
    // SAFETY: the borrow lasts for one read.
    u32::from(unsafe { find(first) }?.held_length).checked_sub(first.fragment_range().1)
}

/// Returns `length` if it is not 0 and fits a [`HeldFragment`]. The test has a form from which the verifier of Linux
/// 6.1 derives both bounds.
#[inline(always)]
fn checked_length(length: u32) -> Option<u32> {
    let less_one = core::hint::black_box(u64::from(length).wrapping_sub(1));
    (less_one < MAX_FRAGMENT_LEN as u64).then(|| less_one as u32 + 1)
}

/// Copies the packet over the oldest held fragment.
///
/// # Safety
/// The reference must not be used once [`release_held`] has run, because that borrows every held fragment.
#[inline(never)]
unsafe fn hold<A: Version>(skb: *mut __sk_buff, ip: &Ip<A>) -> Option<&'static mut HeldFragment> {
    let length = checked_length(ip.end - ETHERNET_LEN)?;
    // SAFETY: both pointers are into maps, and the atomic count gives this CPU an entry of its own.
    let held = unsafe {
        let position = atomic::fetch_add(HELD_COUNT.get_ptr_mut(0)?, 1);
        &mut *HELD_FRAGMENTS.get_ptr_mut(position % MAX_HELD_FRAGMENTS as u32)?
    };
    if core::mem::take(&mut held.length) != 0 {
        maps::count_drop(DropReason::OrphanFragment);
    }
    // SAFETY: the helper writes `length` bytes, which fit.
    if unsafe { bpf_skb_load_bytes(skb.cast(), ETHERNET_LEN, held.bytes.as_mut_ptr().cast(), length) } != 0 {
        return None;
    }
    let key = key(ip);
    let now = clock::seconds();
    let is_first = !ip.is_later_fragment();
    held.key = key;
    held.held_at = now;
    held.is_first = is_first;
    held.length = length;
    Some(held)
}

/// The context argument of the `bpf_loop` callback. It is on the BPF stack, because a copy that is sent through the
/// egress hook runs `to_eni` at once, which overwrites this CPU's scratch memory.
#[repr(C)]
struct Release {
    key: FragmentKey,
    skb: *mut __sk_buff,
    redirect_flags: u32,
    /// Whether to send the held first fragment, rather than the held later fragments.
    sends_first: bool,
}

/// Sends the held fragments of the packet's datagram. `local` is the packet's side on this node.
///
/// For a first fragment, this sends a copy of the packet and then the held fragments. For a later fragment, this sends
/// the held first fragment, which in turn releases the others.
///
/// On egress each copy passes the hook at once. On ingress the copies queue behind the packets that have already
/// arrived (`__bpf_tx_skb()` and `__bpf_rx_skb()` in net/core/filter.c), so the first fragment's address must be
/// recorded beforehand. Otherwise a fragment ahead of the copies would be held, the first fragment would be copied
/// again for it, and the datagram would circulate for ever.
///
/// Returns false if no fragment is held. If it returns true, the packet and this CPU's scratch memory have been
/// overwritten, and the caller must not read `ip` again.
#[inline(always)]
pub fn release_held<A: Version>(skb: *mut __sk_buff, ip: &Ip<A>, local: Side) -> bool {
    release_fragments(skb, local, ip) != 0
}

global_function! {
    release_fragments(skb: *mut __sk_buff, local: Side; ip: &Ip<A>) -> u32
        = release as release_ipv4_fragments, release_ipv6_fragments
}

#[inline(always)]
fn release<A: Version>(skb: *mut __sk_buff, local: Side, ip: &Ip<A>) -> bool {
    let redirect_flags = local.pick(0, BPF_F_INGRESS);
    let sends_first = ip.is_later_fragment();
    let mut release = Release { key: key(ip), skb, redirect_flags, sends_first };
    // SAFETY: the reference is not used once a copy has been sent, which may look the entry up again.
    let Some(datagram) = (unsafe { get(&release.key) }) else { return false };
    // Adding 0 is a memory barrier: a fragment that another CPU is holding is either counted here, or sees the first
    // fragment's address.
    // SAFETY: the entry is in a map.
    if unsafe { atomic::fetch_add(&raw mut datagram.held, 0) } == 0 {
        return false;
    }
    if release.sends_first {
        datagram.is_first_held = false;
    } else {
        datagram.held = 0;
        release.send_copy();
    }
    // SAFETY: `send_if_held` has the signature that the helper calls, and the context outlives the call.
    unsafe { bpf_loop(MAX_HELD_FRAGMENTS as u32, send_if_held as *mut c_void, (&raw mut release).cast(), 0) };
    true
}

impl Release {
    #[inline(always)]
    fn send_copy(&self) {
        let ifindex = packet::skb(&TcContext::new(self.skb)).ifindex();
        // A copy that cannot be sent is ordinary packet loss.
        // SAFETY: the helper takes the context and two integers.
        unsafe { bpf_clone_redirect(self.skb, ifindex, self.redirect_flags.into()) };
    }
}

/// The `bpf_loop` callback that sends one held fragment, if it belongs to the datagram. A program cannot create a
/// packet, so this overwrites the current packet with the fragment and sends a copy.
extern "C" fn send_if_held(index: u32, release: &Release) -> i64 {
    // SAFETY: an array's entry is never freed, and the reference is not used once the copy has been sent.
    let Some(held) = HELD_FRAGMENTS.get_ptr_mut(index).map(|held| unsafe { &mut *held }) else { return 1 };
    let is_match = || held.is_first == release.sends_first && held.key.is_same(&release.key);
    let Some(length) = checked_length(held.length).filter(|_| is_match()) else {
        return 0;
    };
    // SAFETY: the helpers take the context and integers, and the second reads `length` bytes of the entry.
    let is_rebuilt = clock::seconds() <= held.held_at + TIMEOUT_SECONDS
        && unsafe {
            let bytes = held.bytes.as_ptr().cast();
            let flags = BPF_F_RECOMPUTE_CSUM.into();
            bpf_skb_change_tail(release.skb, ETHERNET_LEN + length, 0) == 0
                && bpf_skb_store_bytes(release.skb, ETHERNET_LEN, bytes, length, flags) == 0
        };
    held.length = 0;
    if is_rebuilt {
        release.send_copy();
    } else {
        maps::count_drop(DropReason::OrphanFragment);
    }
    0
}
