//! Reads IPsec policies from the memory of xfrm, the kernel's IPsec framework, so that a new IPsec policy applies
//! before the agent has copied it.
//!
//! The list is read without its lock. A read of freed memory fails or returns other bytes, and harms nothing. A pass
//! over the list counts only if it has seen as many IPsec policies as the kernel's own counter says there are. A packet
//! is *covered* if an IPsec policy forbids it to leave unencrypted.

use core::ffi::c_void;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::bpf_loop;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use eniac_common::{IpsecPacket, IpsecPolicy, XfrmLayout, XfrmPolicy, XfrmVersion};

use crate::any_bit_pattern::AnyBitPattern;
use crate::scratch::{Part, Scratch};

/// If the search has not ended after this many list entries, the packet counts as covered, and is dropped.
const MAX_STEPS: u32 = 1 << 16;
/// The low bits of an IPsec policy's index are its direction: see the use of `xfrm_policy_id2dir()` in
/// net/xfrm/xfrm_policy.c.
const DIRECTION_MASK: u32 = 7;

/// The offsets of fields in the kernel's structs. The agent sets them when it loads the programs.
#[unsafe(no_mangle)]
// SAFETY: the struct has only integers, so zero is valid for every field.
static XFRM_LAYOUT: XfrmLayout = unsafe { core::mem::zeroed() };

const SEARCH: Scratch<XfrmSearch> = Scratch::at(Part::XfrmSearch);

/// Reads a field of `XFRM_LAYOUT`. The read is volatile so that the compiler does not assume zero.
macro_rules! offset {
    ($field:ident) => {
        // SAFETY: the pointer is to a field of a static.
        u64::from(unsafe { core::ptr::read_volatile(&raw const XFRM_LAYOUT.$field) })
    };
}

/// The address of the kernel's `struct net`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Namespace(u64);

/// The result of searching the kernel's list.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SearchResult {
    /// The search stopped early, because the agent's copy of the IPsec policies (the map `ipsec_policies`) is up to
    /// date. The caller must check that map.
    CopyIsCurrent,
    /// An IPsec policy forbids the packet to leave unencrypted.
    Covered,
    NotCovered,
}

/// Scratch memory for the search through the kernel's list.
#[repr(C)]
struct XfrmSearch {
    packet: IpsecPacket,
    /// The version of the list that the agent has copied.
    copied: XfrmVersion,
    namespace: Namespace,
    /// The address of the list node that was read last.
    node: u64,
    /// How many outbound IPsec policies this pass has seen.
    met: u32,
    /// The lowest [`XfrmPolicy::rank`] among the matching IPsec policies so far.
    best_rank: u64,
    /// Whether the IPsec policy with that rank requires encryption.
    is_covered: bool,
    finding: SearchResult,
    policy: XfrmPolicy,
    converted: IpsecPolicy,
}

/// Reads kernel memory. `into` is zeroed if the address cannot be read.
#[inline(always)]
fn read_into<T: AnyBitPattern>(address: u64, into: &mut T) {
    // SAFETY: the helper checks the address and writes exactly the bytes of `into`, and any bytes are a valid `T`.
    unsafe { bpf_probe_read_kernel(core::ptr::from_mut(into).cast(), size_of::<T>() as u32, address as _) };
}

#[inline(always)]
fn read<T: AnyBitPattern + Default>(address: u64) -> T {
    let mut value = T::default();
    read_into(address, &mut value);
    value
}

/// Whether the programs can read this kernel's memory. If not, no other function of this module may be called.
#[inline(always)]
pub fn is_readable() -> bool {
    offset!(is_known) != 0
}

#[inline(always)]
pub fn namespace_of(skb: *mut __sk_buff) -> Namespace {
    // The context of a tc program is the kernel's own `sk_buff`.
    Namespace(read(read::<u64>(skb as u64 + offset!(device)) + offset!(namespace)))
}

#[inline(always)]
pub fn outbound_count(namespace: Namespace) -> u32 {
    read(namespace.0 + offset!(outbound_count))
}

/// Searches the kernel's list for the IPsec policy that applies to `packet`.
#[inline(always)]
pub fn check(namespace: Namespace, packet: &IpsecPacket, copied: &XfrmVersion) -> SearchResult {
    // SAFETY: the reference is not used once `step` has run.
    let Some(search) = (unsafe { SEARCH.borrow() }) else { return SearchResult::Covered };
    search.packet = *packet;
    search.copied = *copied;
    search.namespace = namespace;
    search.finding = SearchResult::Covered;
    search.restart();
    // SAFETY: `step` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(MAX_STEPS, step as *mut c_void, core::ptr::null_mut(), 0) };
    // SAFETY: the loop has ended, and the borrow lasts for one read.
    unsafe { SEARCH.borrow() }.map_or(SearchResult::Covered, |search| search.finding)
}

/// The `bpf_loop` callback that reads one entry of the list. Returns 1 to end the search.
extern "C" fn step(_index: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    let Some(search) = (unsafe { SEARCH.borrow() }) else { return 1 };
    let next: u64 = read(search.node);
    // A node that has been taken out of the list points to itself: see `__xfrm_policy_unlink()` in
    // net/xfrm/xfrm_policy.c.
    if next == search.head() || next == search.node || next == 0 {
        if search.met != outbound_count(search.namespace) {
            search.restart();
            return 0;
        }
        search.finding = if search.is_covered { SearchResult::Covered } else { SearchResult::NotCovered };
        return 1;
    }
    search.node = next;
    let policy = next.wrapping_sub(offset!(list_node));
    let index: u32 = read(policy + offset!(index));
    // A netlink dump that is in progress marks its position in the list with an entry whose `dead` flag is set: see
    // `xfrm_policy_walk_init()` and `xfrm_policy_walk()` in net/xfrm/xfrm_policy.c.
    if index & DIRECTION_MASK != XfrmPolicy::OUTBOUND || read::<u8>(policy + offset!(is_dead)) != 0 {
        return 0;
    }
    search.met = search.met.wrapping_add(1);
    // The list has the newest IPsec policy first (`__xfrm_policy_link()` in net/xfrm/xfrm_policy.c). If that entry and
    // the count are unchanged, so is the list.
    if search.met == 1
        && index == search.copied.newest_index
        && read::<u64>(policy + offset!(added_at)) as u32 == search.copied.newest_added_at
        && outbound_count(search.namespace) == search.copied.policies
    {
        search.finding = SearchResult::CopyIsCurrent;
        return 1;
    }
    search.check_policy(policy);
    0
}

impl XfrmSearch {
    #[inline(always)]
    fn head(&self) -> u64 {
        self.namespace.0 + offset!(list)
    }

    #[inline(always)]
    fn restart(&mut self) {
        self.node = self.head();
        self.met = 0;
        self.best_rank = u64::MAX;
        self.is_covered = false;
    }

    /// Reads the IPsec policy at `address`, and keeps its result if it is the best match so far.
    #[inline(always)]
    fn check_policy(&mut self, address: u64) {
        let policy = &mut self.policy;
        read_into(address + offset!(selector), &mut policy.selector);
        read_into(address + offset!(mark), &mut policy.mark);
        read_into(address + offset!(priority), &mut policy.priority);
        read_into(address + offset!(interface_id), &mut policy.interface_id);
        read_into(address + offset!(kind), &mut policy.kind);
        read_into(address + offset!(action), &mut policy.action);
        read_into(address + offset!(templates), &mut policy.templates);
        policy.convert(&mut self.converted);
        if self.converted.matches(&self.packet) && policy.applies_to_enis() && policy.rank() < self.best_rank
        {
            self.best_rank = policy.rank();
            self.is_covered = !self.converted.is_bypass;
        }
    }
}
