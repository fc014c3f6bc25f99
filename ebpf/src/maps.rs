//! The maps, under the names by which they are pinned.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuHashMap};
use aya_ebpf::macros::btf_map;
use eniac_common::{
    Address, Card, Config, Direct, DropReason, Eni, Event, Flow, Fragment, FragmentKey, Mapping,
    OwnedAddress, Pod,
};

/// Large tables take memory as they fill, not up front.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// Not an LRU: evicting a mapping would break a live connection. The agent sets the size.
pub type NatTable = HashMap<Flow, Mapping, 1, ON_DEMAND>;

#[btf_map(name = "config")]
static CONFIG: Array<Config, 1> = Array::new();

/// For people and tools; no program reads it.
#[btf_map(name = "cards")]
static CARDS: HashMap<u32, Card, 256> = HashMap::new();

#[btf_map(name = "enis")]
static ENIS: HashMap<u32, Eni, 1024> = HashMap::new();

#[btf_map(name = "addresses")]
static ADDRESSES: HashMap<Address, OwnedAddress, 65536, ON_DEMAND> = HashMap::new();

#[btf_map(name = "pods")]
static PODS: HashMap<Address, Pod, 16384, ON_DEMAND> = HashMap::new();

#[btf_map(name = "direct")]
static DIRECT: LpmTrie<Address, Direct, 4096> = LpmTrie::new();

#[btf_map(name = "nat")]
pub static NAT: NatTable = HashMap::new();

/// The node's own flows to outside. They have a table apart, so that pods cannot crowd them out.
#[btf_map(name = "host_nat")]
pub static HOST_NAT: NatTable = HashMap::new();

/// From a flow as its owner sees it to its key in `nat` or `host_nat`.
#[btf_map(name = "nat_index")]
pub static NAT_INDEX: HashMap<Flow, Flow, 1, ON_DEMAND> = HashMap::new();

/// UDP flows opened from outside, and when each was last seen. The next request restores an evicted one.
#[btf_map(name = "inbound")]
pub static INBOUND: LruHashMap<Flow, u32, 65536> = LruHashMap::new();

#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, Fragment, 8192> = LruHashMap::new();

#[btf_map(name = "drops")]
static DROPS: PerCpuHashMap<DropReason, u64, 64> = PerCpuHashMap::new();

#[btf_map(name = "events")]
static EVENTS: PerCpuHashMap<Event, u64, 64> = PerCpuHashMap::new();

#[inline(always)]
pub fn config() -> Option<&'static Config> {
    CONFIG.get(0)
}

#[inline(always)]
pub fn eni(ifindex: u32) -> Option<&'static Eni> {
    // SAFETY: the agent replaces entries whole, and their memory outlives this run of the program.
    unsafe { ENIS.get(ifindex) }
}

#[inline(always)]
pub fn pod(address: [u8; 4]) -> Option<&'static Pod> {
    // SAFETY: as in `eni`.
    unsafe { PODS.get(Address::v4(address)) }
}

#[inline(always)]
pub fn owned_address(address: [u8; 4]) -> Option<&'static OwnedAddress> {
    // SAFETY: as in `eni`.
    unsafe { ADDRESSES.get(Address::v4(address)) }
}

/// Whether `address` is in neither the VPC nor an excluded range.
#[inline(always)]
pub fn is_outside(address: [u8; 4]) -> bool {
    DIRECT.get(&Key::new(128, Address::v4(address))).is_none()
}

#[inline(always)]
pub fn count_drop(reason: DropReason) {
    increment(DROPS.get_ptr_mut(reason));
}

#[inline(always)]
pub fn count(event: Event) {
    increment(EVENTS.get_ptr_mut(event));
}

/// The agent creates every counter before it attaches the programs.
#[inline(always)]
fn increment(counter: Option<*mut u64>) {
    if let Some(counter) = counter {
        // SAFETY: the lookup gave this CPU's own copy.
        unsafe { *counter += 1 };
    }
}
