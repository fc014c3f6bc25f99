//! The maps, under the names by which they are pinned.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{
    Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, ProgramArray, RingBuf,
};
use aya_ebpf::macros::btf_map;
use eniac_common::{
    Address, AddressUse, CacheControl, CacheCount, Card, Config, Connection, Crossing, Direct, DropReason,
    DroppedFlow, Eni, Event, Families, Flow, Fragment, FragmentKey, IpsecControl, IpsecPolicy, Lanes,
    LinkKind, MAX_IPSEC_POLICIES, MOST_CARDS, MOST_DROPPED_FLOWS, MOST_VLANS, Meter, NatLoad, Outside,
    OwnedAddress, Pod, RecordKey, Shortcut, SlotPage, Tally, VlanRouter,
};

use crate::version::{V4, V6, Version};

/// Large tables take memory as they fill, not up front.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// The agent sets the size of every map that is declared with this one.
const SIZED_BY_AGENT: usize = 1;

/// It is not an LRU, which would evict an idle connection that is still open.
pub type ConnectionTable = HashMap<Flow, Connection, SIZED_BY_AGENT, ON_DEMAND>;

#[btf_map(name = "config")]
static CONFIG: Array<Config, 1> = Array::new();

#[btf_map(name = "families")]
static FAMILIES: Array<Families, 1> = Array::new();

/// Empty on a node without IPv6, where those programs are never loaded.
#[btf_map(name = "ipv6_programs")]
pub static IPV6_PROGRAMS: ProgramArray<4> = ProgramArray::new();

#[btf_map(name = "cards")]
static CARDS: HashMap<u32, Card, MOST_CARDS> = HashMap::new();

pub type Meters = Array<Meter, MOST_CARDS>;

#[btf_map(name = "egress_meters")]
pub static EGRESS_METERS: Meters = Array::new();

#[btf_map(name = "ingress_meters")]
pub static INGRESS_METERS: Meters = Array::new();

#[btf_map(name = "enis")]
static ENIS: HashMap<u32, Eni, 1024> = HashMap::new();

#[btf_map(name = "addresses")]
static ADDRESSES: HashMap<Address, OwnedAddress, 32768, ON_DEMAND> = HashMap::new();

#[btf_map(name = "pods")]
static PODS: HashMap<Address, Pod, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "strict_links")]
static STRICT_LINKS: HashMap<u32, Address, MOST_VLANS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "ipv6_links")]
static IPV6_LINKS: HashMap<u32, Address, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "vlan_routers")]
static VLAN_ROUTERS: Array<VlanRouter, MOST_VLANS> = Array::new();

#[btf_map(name = "direct")]
static DIRECT: LpmTrie<Address, Direct, 4096> = LpmTrie::new();

/// The ranges to which striped pods' flows are spread. The values mean nothing.
#[btf_map(name = "striped")]
static STRIPED: LpmTrie<Address, u32, 2048> = LpmTrie::new();

#[btf_map(name = "lanes")]
static LANES: HashMap<u32, Lanes, 256, ON_DEMAND> = HashMap::new();

/// The records of pods' connections.
#[btf_map(name = "nat")]
pub static NAT: ConnectionTable = HashMap::new();

/// The records of the node's own connections. They have a table apart, so that pods cannot crowd them out.
#[btf_map(name = "host_nat")]
pub static HOST_NAT: ConnectionTable = HashMap::new();

/// From a translated flow as its owner sees it to the rest of its key in `nat` or `host_nat`.
#[btf_map(name = "nat_index")]
pub static NAT_INDEX: HashMap<Flow, Outside, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// The keys of both tables' records. The pages of `nat` have even numbers, and those of `host_nat` odd ones.
#[btf_map(name = "nat_slots")]
pub static NAT_SLOTS: HashMap<u32, SlotPage, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// How many slots each table has, by `Owner`.
#[btf_map(name = "nat_slot_counts")]
pub static NAT_SLOT_COUNTS: Array<u32, 2> = Array::new();

/// How many entries of `nat` each pod has.
#[btf_map(name = "nat_shares")]
pub static NAT_SHARES: HashMap<Address, i64, 8192> = HashMap::new();

#[btf_map(name = "nat_load")]
pub static NAT_LOAD: Array<NatLoad, 2> = Array::new();

/// From a pod's address and port, with no remote end, to its last flow that could not keep that port.
#[btf_map(name = "moved_ports")]
pub static MOVED_PORTS: LruHashMap<Flow, Flow, SIZED_BY_AGENT> = LruHashMap::new();

#[btf_map(name = "ipsec_control")]
pub static IPSEC_CONTROL: Array<IpsecControl, 1> = Array::new();

#[btf_map(name = "ipsec_policies")]
pub static IPSEC_POLICIES: Array<IpsecPolicy, { 2 * MAX_IPSEC_POLICIES }> = Array::new();

/// Nanoseconds on the monotonic clock, before which no mapping opens. Any release may write it, so its layout is
/// fixed for good.
#[btf_map(name = "nat_paused_until")]
pub static NAT_PAUSED_UNTIL: Array<u64, 1> = Array::new();

#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, Fragment, SIZED_BY_AGENT> = LruHashMap::new();

/// An LRU, since a lost entry costs only speed.
pub type FlowTable<A> = LruHashMap<Crossing<A>, Shortcut<A>, SIZED_BY_AGENT>;

#[btf_map(name = "flows")]
pub static FLOWS: FlowTable<V4> = LruHashMap::new();

#[btf_map(name = "ipv6_flows")]
pub static IPV6_FLOWS: FlowTable<V6> = LruHashMap::new();

/// The records of TCP connections whose conntrack entries the agent must prepare or correct.
#[btf_map(name = "cache_requests")]
pub static CACHE_REQUESTS: RingBuf<RecordKey, 262_144> = RingBuf::new();

#[btf_map(name = "cache_control")]
static CACHE_CONTROL: Array<CacheControl, 1> = Array::new();

#[btf_map(name = "cache_links")]
static CACHE_LINKS: HashMap<u32, LinkKind, 8192, ON_DEMAND> = HashMap::new();

/// An array, unlike the other counters, since every packet is counted here.
#[btf_map(name = "cache_counts")]
static CACHE_COUNTS: PerCpuArray<u64, { CacheCount::SLOTS }> = PerCpuArray::new();

#[btf_map(name = "drops")]
static DROPS: PerCpuHashMap<DropReason, u64, 64> = PerCpuHashMap::new();

/// Nanoseconds on the monotonic clock. A monitor keeps moving it on, so one that is killed leaves nothing running.
#[btf_map(name = "monitored_until")]
pub static MONITORED_UNTIL: Array<u64, 1> = Array::new();

/// Monitors sweep it. Unlike a ring, it can have several readers.
#[btf_map(name = "dropped_flows")]
pub static DROPPED_FLOWS: HashMap<DroppedFlow, Tally, MOST_DROPPED_FLOWS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "events")]
static EVENTS: PerCpuHashMap<Event, u64, 64> = PerCpuHashMap::new();

#[inline(always)]
pub fn config() -> Option<&'static Config> {
    CONFIG.get(0)
}

#[inline(always)]
pub fn families() -> Option<&'static Families> {
    FAMILIES.get(0)
}

#[inline(always)]
pub fn cache_control() -> Option<&'static CacheControl> {
    CACHE_CONTROL.get(0)
}

#[inline(always)]
pub fn may_cache_on(ifindex: u32) -> bool {
    CACHE_LINKS.get_ptr(ifindex).is_some()
}

#[inline(always)]
pub fn eni(ifindex: u32) -> Option<&'static Eni> {
    // SAFETY: the memory stays one of this map's values for this run. If the agent replaces the entry meanwhile, the
    // kernel may reuse it for another, whose fields are as valid.
    unsafe { ENIS.get(ifindex) }
}

#[inline(always)]
pub fn pod<A: Version>(address: A) -> Option<&'static Pod> {
    // SAFETY: as in `eni`.
    unsafe { PODS.get(address.widened()) }
}

/// For its `next_lane`, which alone is the programs' to write.
#[inline(always)]
pub fn pod_mut(address: &Address) -> Option<&'static mut Pod> {
    // SAFETY: as in `eni`. CPUs that race on the count only take a lane twice.
    PODS.get_ptr_mut(address).map(|pod| unsafe { &mut *pod })
}

/// The address of the strict pod whose veth this is.
#[inline(always)]
pub fn strict_pod_on(ifindex: u32) -> Option<&'static Address> {
    // SAFETY: as in `eni`.
    unsafe { STRICT_LINKS.get(ifindex) }
}

/// The IPv6 address of the pod whose veth this is.
#[inline(always)]
pub fn ipv6_on(ifindex: u32) -> Option<&'static Address> {
    // SAFETY: as in `eni`.
    unsafe { IPV6_LINKS.get(ifindex) }
}

#[inline(always)]
pub fn vlan_router(vlan: u16) -> Option<&'static mut VlanRouter> {
    // SAFETY: the entry is the map's for good, and CPUs that race on it write the same bytes.
    VLAN_ROUTERS.get_ptr_mut(vlan.into()).map(|router| unsafe { &mut *router })
}

#[inline(always)]
pub fn card(index: u16) -> Option<&'static Card> {
    // SAFETY: as in `eni`.
    unsafe { CARDS.get(u32::from(index)) }
}

#[inline(always)]
pub fn lanes(eni_ifindex: u32) -> Option<&'static Lanes> {
    // SAFETY: as in `eni`.
    unsafe { LANES.get(eni_ifindex) }
}

#[inline(always)]
pub fn owned_address<A: Version>(address: A) -> Option<&'static OwnedAddress> {
    let mut key = address.widened();
    // SAFETY: as in `eni`.
    match unsafe { ADDRESSES.get(&key) } {
        None if A::IS_IPV6 => key = key.prefix(),
        found => return found,
    }
    // SAFETY: as in `eni`.
    unsafe { ADDRESSES.get(&key) }.filter(|owned| owned.used_by == AddressUse::Pods)
}

/// Why pods reach `address` under their own addresses, if they do. In IPv6 a pod's own address will do anywhere.
#[inline(always)]
pub fn direct<A: Version>(address: A) -> Option<Direct> {
    if A::IS_IPV6 { Some(Direct::Vpc) } else { DIRECT.get(&Key::new(128, address.widened())).copied() }
}

#[inline(always)]
pub fn is_striped<A: Version>(address: A, config: &Config) -> bool {
    !A::IS_IPV6 && config.striping && STRIPED.get(&Key::new(128, address.widened())).is_some()
}

#[inline(always)]
pub fn count_drop(reason: DropReason) {
    increment(DROPS.get_ptr_mut(reason));
}

#[inline(always)]
pub fn count(event: Event) {
    increment(EVENTS.get_ptr_mut(event));
}

#[inline(always)]
pub fn count_cache(count: CacheCount) {
    increment(CACHE_COUNTS.get_ptr_mut(count as u32));
}

/// The agent creates every counter before it attaches the programs.
#[inline(always)]
fn increment(counter: Option<*mut u64>) {
    if let Some(counter) = counter {
        // SAFETY: the lookup gave this CPU's own copy.
        unsafe { *counter += 1 };
    }
}
