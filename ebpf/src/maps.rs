//! The pinned maps, and functions that look up their entries. `eniac-common` documents the keys and values.
//!
//! # References into shared maps
//!
//! Two lookups of one key return the same memory. So a function that returns `&mut` to an entry, here or in another
//! module, is `unsafe`: its caller must not use the reference together with another reference to the same entry.
//!
//! Other CPUs and the agent can also write an entry while a program has a reference to it. Rust's memory model does not
//! allow that, but no lock or copy is affordable for each packet. The programs rely on three things instead: the kernel
//! keeps the memory valid until the program returns, each field is valid whichever write wins, and a read that must see
//! another CPU's write is atomic, volatile or behind `black_box`.

use aya_ebpf::bindings::bpf_map_type::BPF_MAP_TYPE_HASH;
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{
    Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, ProgramArray, RingBuf,
};
use aya_ebpf::macros::btf_map;
use eniac_common::{
    Address, AddressUse, CacheControl, CacheCount, CacheCounts, Card, Config, Connection, CpuTraffic,
    Decision, DestinationClass, Direct, DirectControl, DropReason, DropStats, DroppedFlow, Eni, Event,
    Exception, Families, Family, Flow, FlowAction, FlowKey, Fragment, FragmentKey, HotFlow, IpsecControl,
    IpsecPolicy, Lanes, LinkHeader, LinkKind, LoggedFlow, LoggedFlowKey, MAX_CARDS, MAX_CLASSIFIED_RANGES,
    MAX_DROPPED_FLOWS, MAX_EXCEPTIONS, MAX_HOT_FLOWS, MAX_IPSEC_POLICIES, MAX_KUBE_PROXY_ADDRESSES,
    MAX_POLICY_NAMES, MAX_POLICY_PEERS, MAX_POLICY_RULES, MAX_VLANS, Meter, NatLoad, Outside, OwnedAddress,
    PeerKey, Pod, PolicyControl, PolicyLink, PolicyPod, PolicyQuery, RecordKey, RuleKey, RuleName,
    ServiceKey, ServicePage, SlotPage, StackFlow, TeamDestination, TrafficCounts, TrafficKey, VlanGateway,
};

/// The flag that makes a large map allocate memory as it fills, and not up front.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// A placeholder for a size that the agent sets when it creates the map.
const SIZED_BY_AGENT: usize = 1;

/// A table of connection records. It is not an LRU map, which would evict an idle connection that is still open.
pub type ConnectionTable = HashMap<Flow, Connection, SIZED_BY_AGENT, ON_DEMAND>;

#[btf_map(name = "config")]
static CONFIG: Array<Config, 1> = Array::new();

#[btf_map(name = "families")]
static FAMILIES: Array<Families, 1> = Array::new();

/// The targets of the tail calls for IPv6. It is empty on a node without IPv6, where they are never loaded.
#[btf_map(name = "ipv6_programs")]
pub static IPV6_PROGRAMS: ProgramArray<4> = ProgramArray::new();

#[btf_map(name = "cards")]
static CARDS: HashMap<u32, Card, MAX_CARDS, ON_DEMAND> = HashMap::new();

pub type Meters = HashMap<u32, Meter, MAX_CARDS, ON_DEMAND>;

#[btf_map(name = "egress_meters")]
pub static EGRESS_METERS: Meters = HashMap::new();

#[btf_map(name = "ingress_meters")]
pub static INGRESS_METERS: Meters = HashMap::new();

#[btf_map(name = "enis")]
static ENIS: HashMap<u32, Eni, 1024, ON_DEMAND> = HashMap::new();

#[btf_map(name = "addresses")]
static ADDRESSES: HashMap<Address, OwnedAddress, 32768, ON_DEMAND> = HashMap::new();

#[btf_map(name = "pods")]
static PODS: HashMap<Address, Pod, 8192, ON_DEMAND> = HashMap::new();

/// The address of each strict-mode pod, by the ifindex of its host veth.
#[btf_map(name = "strict_links")]
static STRICT_LINKS: HashMap<u32, Address, MAX_VLANS, ON_DEMAND> = HashMap::new();

/// The IPv6 address of each pod, by the ifindex of its host veth.
#[btf_map(name = "ipv6_links")]
static IPV6_LINKS: HashMap<u32, Address, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "vlan_routers")]
static VLAN_GATEWAYS: HashMap<u32, VlanGateway, MAX_VLANS, ON_DEMAND> = HashMap::new();

/// The destination ranges that pods reach without SNAT.
#[btf_map(name = "direct")]
static DIRECT: LpmTrie<Address, Direct, 4096> = LpmTrie::new();

/// The destination ranges for which striped pods' flows are spread over lanes. The values are not used.
#[btf_map(name = "striped")]
static STRIPED: LpmTrie<Address, u32, 2048> = LpmTrie::new();

#[btf_map(name = "team_snat")]
static TEAM_SNAT: LpmTrie<TeamDestination, u32, 32768> = LpmTrie::new();

#[btf_map(name = "lanes")]
static LANES: HashMap<u32, Lanes, { eniac_common::MAX_LANE_ENTRIES }, ON_DEMAND> = HashMap::new();

/// The records of pods' connections.
#[btf_map(name = "nat")]
pub static NAT: ConnectionTable = HashMap::new();

/// The records of the node's own connections. They have a separate table, so that pods cannot fill it.
#[btf_map(name = "host_nat")]
pub static HOST_NAT: ConnectionTable = HashMap::new();

/// Maps a translated or dialled flow, as the pod or the node at its local end sees it, to the key of its record in `nat` or
/// `host_nat`.
#[btf_map(name = "nat_index")]
pub static NAT_INDEX: HashMap<Flow, Outside, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// The keys of both tables' records, from which a record to evict is picked. A *slot* holds one key, and a *page* is an
/// array of slots. The pages of `nat` have even numbers, and the pages of `host_nat` have odd numbers.
#[btf_map(name = "nat_slots")]
pub static NAT_SLOTS: HashMap<u32, SlotPage, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// How many slots each table has, by `Owner`.
#[btf_map(name = "nat_slot_counts")]
pub static NAT_SLOT_COUNTS: Array<u32, 2> = Array::new();

/// How many records each pod has in `nat`.
#[btf_map(name = "nat_shares")]
pub static NAT_SHARES: HashMap<Address, i64, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "nat_load")]
pub static NAT_LOAD: Array<NatLoad, 2> = Array::new();

/// Maps a pod's address and port, with a zero remote end, to the record key of the last flow from that address and port
/// for which SNAT changed the port.
#[btf_map(name = "moved_ports")]
pub static MOVED_PORTS: LruHashMap<Flow, Flow, SIZED_BY_AGENT> = LruHashMap::new();

#[btf_map(name = "ipsec_control")]
pub static IPSEC_CONTROL: Array<IpsecControl, 1> = Array::new();

#[btf_map(name = "ipsec_policies")]
pub static IPSEC_POLICIES: HashMap<u32, IpsecPolicy, { 2 * MAX_IPSEC_POLICIES }, ON_DEMAND> = HashMap::new();

/// No pod's flow is given a port before this time, in nanoseconds on the monotonic clock. The agent sets it while it
/// moves the records to a new table. Any release may write it, so its layout can never change.
#[btf_map(name = "nat_paused_until")]
pub static NAT_PAUSED_UNTIL: Array<u64, 1> = Array::new();

#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, Fragment, SIZED_BY_AGENT> = LruHashMap::new();

/// A table of flow cache entries. It is an LRU map, because losing an entry costs only speed.
pub type FlowTable<A> = LruHashMap<FlowKey<A>, FlowAction<A>, SIZED_BY_AGENT>;

#[btf_map(name = "flows")]
pub static FLOWS: FlowTable<[u8; 4]> = LruHashMap::new();

#[btf_map(name = "ipv6_flows")]
pub static IPV6_FLOWS: FlowTable<Address> = LruHashMap::new();

/// The copies of the cache entries that are quickest to look up.
pub type HotFlowTable<A> = Array<HotFlow<A>, { MAX_HOT_FLOWS as usize }>;

#[btf_map(name = "hot_flows")]
pub static HOT_FLOWS: HotFlowTable<[u8; 4]> = Array::new();

#[btf_map(name = "ipv6_hot_flows")]
pub static IPV6_HOT_FLOWS: HotFlowTable<Address> = Array::new();

/// The keys of the TCP connections whose conntrack entries the agent must prepare or correct.
#[btf_map(name = "cache_requests")]
pub static CACHE_REQUESTS: RingBuf<RecordKey, 131_072> = RingBuf::new();

#[btf_map(name = "cache_control")]
static CACHE_CONTROL: Array<CacheControl, 1> = Array::new();

#[btf_map(name = "cache_links")]
static CACHE_LINKS: HashMap<u32, LinkKind, 8192, ON_DEMAND> = HashMap::new();

/// The flow cache's counters. Every packet is counted here, so they are in an array, which needs no hash lookup.
#[btf_map(name = "cache_counts")]
static CACHE_COUNTS: PerCpuArray<CacheCounts, 1> = PerCpuArray::new();

#[btf_map(name = "direct_control")]
static DIRECT_CONTROL: Array<DirectControl, 1> = Array::new();

#[btf_map(name = "direct_exceptions")]
pub static DIRECT_EXCEPTIONS: Array<Exception, MAX_EXCEPTIONS> = Array::new();

/// The keys of the direct flows that the agent must give to conntrack.
#[btf_map(name = "direct_requests")]
pub static DIRECT_REQUESTS: RingBuf<Flow, 16_384> = RingBuf::new();

/// The destinations for which kube-proxy has rules. The values are not used.
#[btf_map(name = "kube_proxy_addresses")]
pub static KUBE_PROXY_ADDRESSES: HashMap<Address, u32, MAX_KUBE_PROXY_ADDRESSES, ON_DEMAND> = HashMap::new();

#[btf_map(name = "services")]
pub static SERVICES: HashMap<ServiceKey, ServicePage, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// The UDP flows that take the stack path, each with a pod as its local end.
#[btf_map(name = "stack_flows")]
pub static STACK_FLOWS: HashMap<Flow, StackFlow, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

/// Until this second on the monotonic clock, a UDP flow may be missing from `stack_flows`, because that map was full.
#[btf_map(name = "stack_flows_incomplete_until")]
pub static STACK_FLOWS_INCOMPLETE_UNTIL: Array<u32, 1> = Array::new();

#[btf_map(name = "policy_control")]
static POLICY_CONTROL: Array<PolicyControl, 1> = Array::new();

/// The veths that have the programs, on a node with network policy.
#[btf_map(name = "policy_links")]
static POLICY_LINKS: HashMap<u32, PolicyLink, 8192, ON_DEMAND> = HashMap::new();

/// The links that are neither ENIs nor pods' veths, and that have `from_link` and `to_link`.
#[btf_map(name = "third_party_links")]
static THIRD_PARTY_LINKS: HashMap<u32, LinkHeader, 4096, ON_DEMAND> = HashMap::new();

#[btf_map(name = "policy_pods")]
static POLICY_PODS: HashMap<Address, PolicyPod, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "policy_peers")]
pub static POLICY_PEERS: LpmTrie<PeerKey, u32, MAX_POLICY_PEERS> = LpmTrie::new();

#[btf_map(name = "policy_rules")]
pub static POLICY_RULES: LpmTrie<RuleKey, Decision, MAX_POLICY_RULES> = LpmTrie::new();

#[btf_map(name = "policy_names")]
static POLICY_NAMES: HashMap<u32, RuleName, MAX_POLICY_NAMES, ON_DEMAND> = HashMap::new();

/// The real client and server of each record that has `policy.has_origin`, by the record's key.
#[btf_map(name = "policy_origins")]
pub static POLICY_ORIGINS: HashMap<Flow, PolicyQuery, SIZED_BY_AGENT, ON_DEMAND> = HashMap::new();

#[btf_map(name = "drops")]
static DROPS: PerCpuHashMap<DropReason, u64, 64> = PerCpuHashMap::new();

/// Drops are recorded until this time, in nanoseconds on the monotonic clock. `eniac monitor` keeps extending it, so
/// recording stops by itself if the monitor is killed.
#[btf_map(name = "monitored_until")]
pub static MONITORED_UNTIL: Array<u64, 1> = Array::new();

/// The recorded drops, which `eniac monitor` reads and sweeps. Unlike a ring buffer, a map can have several readers.
#[btf_map(name = "dropped_flows")]
pub static DROPPED_FLOWS: HashMap<DroppedFlow, DropStats, MAX_DROPPED_FLOWS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "events")]
static EVENTS: PerCpuHashMap<Event, u64, 64> = PerCpuHashMap::new();

/// The ifindex of each pod's host veth, by each of the pod's addresses.
#[btf_map(name = "veth_indexes")]
static VETH_INDEXES: HashMap<Address, u32, 8192, ON_DEMAND> = HashMap::new();

/// The key in `pods` of the pod on each host veth, by the veth's ifindex.
#[btf_map(name = "veth_pods")]
static VETH_PODS: HashMap<u32, Address, 8192, ON_DEMAND> = HashMap::new();

#[btf_map(name = "destination_classes")]
pub static DESTINATION_CLASSES: LpmTrie<Address, DestinationClass, MAX_CLASSIFIED_RANGES> = LpmTrie::new();

#[btf_map(name = "cpu_traffic")]
pub static CPU_TRAFFIC: PerCpuArray<CpuTraffic, 1> = PerCpuArray::new();

#[btf_map(name = "pod_traffic")]
pub static POD_TRAFFIC: HashMap<TrafficKey, TrafficCounts, 32768, ON_DEMAND> = HashMap::new();

/// When each local client with a port of the NodePort range last sent to a team's pod. It is not pinned, because the
/// client's next packet makes the entry again.
#[btf_map(name = "node_clients")]
pub static NODE_CLIENTS: LruHashMap<[u32; 4], u64, 512> = LruHashMap::new();

/// The second in which each recent connection on the stack path was last seen, by a hash of the connection.
#[btf_map(name = "recent_flows")]
pub static RECENT_FLOWS: LruHashMap<u64, u32, SIZED_BY_AGENT> = LruHashMap::new();

/// The flow log's table, whose size its reader sets.
pub type FlowLogTable = HashMap<LoggedFlowKey, LoggedFlow, 1, ON_DEMAND>;

/// The definition of a [`FlowLogTable`] by its sizes. The reader creates the table without BTF, and Linux 6.1 accepts
/// that only if the template has none either: see `timer_off` in its `bpf_map_meta_equal()`.
#[repr(C)]
struct FlowLogTemplate {
    r#type: *const [i32; BPF_MAP_TYPE_HASH as usize],
    key_size: *const [i32; size_of::<LoggedFlowKey>()],
    value_size: *const [i32; size_of::<LoggedFlow>()],
    max_entries: *const [i32; 1],
    map_flags: *const [i32; ON_DEMAND],
}

/// The only entry exists while the flow log has a reader.
#[btf_map(name = "flow_log")]
static FLOW_LOG: ArrayOfMaps<FlowLogTemplate, 1> = ArrayOfMaps::new();

#[inline(always)]
pub fn flow_log() -> Option<&'static FlowLogTable> {
    // SAFETY: both types only stand for the map's address, and their fields are never read.
    FLOW_LOG.get(0).map(|table| unsafe { &*core::ptr::from_ref(table).cast() })
}

/// Returns the ifindex of the host veth of the pod that has this address.
#[inline(always)]
pub fn veth_index(address: &Address) -> Option<u32> {
    // SAFETY: as in `eni`.
    unsafe { VETH_INDEXES.get(address) }.copied()
}

#[inline(always)]
pub fn is_pod_veth(ifindex: u32) -> bool {
    VETH_PODS.get_ptr(ifindex).is_some()
}

#[inline(always)]
pub fn pod_by_veth(ifindex: u32) -> Option<&'static Pod> {
    // SAFETY: as in `eni`.
    pod_at(unsafe { VETH_PODS.get(ifindex) }?)
}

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
pub fn direct_control() -> Option<&'static DirectControl> {
    DIRECT_CONTROL.get(0)
}

#[inline(always)]
pub fn policy_control() -> Option<&'static PolicyControl> {
    POLICY_CONTROL.get(0)
}

#[inline(always)]
pub fn policy_link(ifindex: u32) -> Option<&'static PolicyLink> {
    // SAFETY: as in `eni`.
    unsafe { POLICY_LINKS.get(ifindex) }
}

#[inline(always)]
pub fn third_party_link(ifindex: u32) -> Option<&'static LinkHeader> {
    // SAFETY: as in `eni`.
    unsafe { THIRD_PARTY_LINKS.get(ifindex) }
}

/// Returns the policy of a local pod, or `None` if no policy selects it.
#[inline(always)]
pub fn policy_pod(address: &Address) -> Option<&'static PolicyPod> {
    // SAFETY: as in `eni`.
    unsafe { POLICY_PODS.get(address) }
}

#[inline(always)]
pub fn may_cache_on(ifindex: u32) -> bool {
    CACHE_LINKS.get_ptr(ifindex).is_some()
}

#[inline(always)]
pub fn eni(ifindex: u32) -> Option<&'static Eni> {
    // SAFETY: the memory remains a value of this map until the program returns. If the agent replaces the entry
    // meanwhile, the kernel may reuse the memory for another entry, whose fields are valid too.
    unsafe { ENIS.get(ifindex) }
}

#[inline(always)]
pub fn pod<A: Family>(address: A) -> Option<&'static Pod> {
    // SAFETY: as in `eni`.
    unsafe { PODS.get(address.to_address()) }
}

/// Like [`pod`], for an address that is already in its 16-byte form.
#[inline(always)]
pub fn pod_at(address: &Address) -> Option<&'static Pod> {
    // SAFETY: as in `eni`.
    unsafe { PODS.get(address) }
}

/// Borrows a pod's entry to update `next_lane`, which is the only field that the programs write.
///
/// # Safety
/// No other reference to the entry may be used while this one is in use.
#[inline(always)]
pub unsafe fn pod_mut(address: &Address) -> Option<&'static mut Pod> {
    // SAFETY: as in `eni`, and the caller rules out other references. CPUs that race on `next_lane` only pick the same
    // lane twice.
    PODS.get_ptr_mut(address).map(|pod| unsafe { &mut *pod })
}

/// Returns the address of the strict-mode pod whose host veth has this ifindex.
#[inline(always)]
pub fn strict_pod_by_veth(ifindex: u32) -> Option<&'static Address> {
    // SAFETY: as in `eni`.
    unsafe { STRICT_LINKS.get(ifindex) }
}

/// Returns the IPv6 address of the pod whose host veth has this ifindex.
#[inline(always)]
pub fn pod_ipv6_by_veth(ifindex: u32) -> Option<&'static Address> {
    // SAFETY: as in `eni`.
    unsafe { IPV6_LINKS.get(ifindex) }
}

#[inline(always)]
pub fn vlan_gateway(vlan: u16) -> Option<&'static VlanGateway> {
    // SAFETY: as in `eni`.
    unsafe { VLAN_GATEWAYS.get(u32::from(vlan)) }
}

/// Records the MAC of a VLAN's gateway. If the kernel has no memory for a new entry, the agent's next ARP request
/// causes another attempt.
#[inline(always)]
pub fn set_vlan_gateway(vlan: u16, gateway: &VlanGateway) {
    match VLAN_GATEWAYS.get_ptr_mut(u32::from(vlan)) {
        // An entry is changed in place, since replacing it would free memory that another CPU may be reading.
        // SAFETY: as in `eni`. CPUs that race on the entry write the same bytes.
        Some(entry) => unsafe { *entry = *gateway },
        None => _ = VLAN_GATEWAYS.insert(u32::from(vlan), gateway, BPF_NOEXIST.into()),
    }
}

#[inline(always)]
pub fn card(index: u16) -> Option<&'static Card> {
    // SAFETY: as in `eni`.
    unsafe { CARDS.get(u32::from(index)) }
}

#[inline(always)]
pub fn lanes(key: u32) -> Option<&'static Lanes> {
    // SAFETY: as in `eni`.
    unsafe { LANES.get(key) }
}

/// Returns which ENI of this node owns `address`. An IPv6 address is also looked up by its /80 prefix.
#[inline(always)]
pub fn owned_address<A: Family>(address: A) -> Option<&'static OwnedAddress> {
    let mut key = address.to_address();
    // SAFETY: as in `eni`.
    match unsafe { ADDRESSES.get(&key) } {
        None if A::IS_IPV6 => key = key.prefix(),
        found => return found,
    }
    // SAFETY: as in `eni`.
    unsafe { ADDRESSES.get(&key) }.filter(|owned| owned.used_by == AddressUse::Pods)
}

/// Whether the node has `address` as its own, on any ENI.
#[inline(always)]
pub fn is_node_owned<A: Family>(address: A) -> bool {
    owned_address_at(&address.to_address()).is_some_and(|owned| owned.used_by == AddressUse::Node)
}

/// Like [`owned_address`], for an address in its 16-byte form that has an entry of its own.
#[inline(always)]
pub fn owned_address_at(address: &Address) -> Option<&'static OwnedAddress> {
    // SAFETY: as in `eni`.
    unsafe { ADDRESSES.get(address) }
}

/// Returns why pods reach `address` without SNAT, or `None` if SNAT may apply. A pod's own IPv6 address is never
/// translated.
#[inline(always)]
pub fn direct<A: Family>(address: A) -> Option<Direct> {
    if A::IS_IPV6 { Some(Direct::Vpc) } else { DIRECT.get(&Key::new(128, address.to_address())).copied() }
}

#[inline(always)]
pub fn is_striped<A: Family>(address: A, config: &Config) -> bool {
    !A::IS_IPV6 && config.striping && STRIPED.get(&Key::new(128, address.to_address())).is_some()
}

/// Whether the ENIConfig of a team's pool chooses the node's SNAT for this destination.
#[inline(always)]
pub fn is_team_snat(pool: u64, destination: [u8; 4]) -> bool {
    let key = TeamDestination { pool: pool.to_ne_bytes(), destination };
    TEAM_SNAT.get(&Key::new(TeamDestination::POOL_BITS + 32, key)).is_some()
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
    let Some(counts) = CACHE_COUNTS.get_ptr_mut(0) else { return };
    // The verifier needs to see a bounds check, which the compiler would remove if it knew the number's range.
    let number = core::hint::black_box(count as u32);
    // SAFETY: the lookup returned this CPU's own copy, and no other function borrows it.
    if let Some(counter) = unsafe { &mut *counts }.as_array_mut().get_mut(number as usize) {
        *counter += 1;
    }
}

/// Ignores a counter that is missing. The agent creates every counter before it attaches the programs.
#[inline(always)]
fn increment(counter: Option<*mut u64>) {
    if let Some(counter) = counter {
        // SAFETY: the counter is in a per-CPU map, so the lookup returned this CPU's own copy.
        unsafe { *counter += 1 };
    }
}

/// Like [`count_cache`] for a hit, without the bounds check.
#[inline(always)]
pub fn count_hit() {
    if let Some(counts) = CACHE_COUNTS.get_ptr_mut(0) {
        // SAFETY: the lookup returned this CPU's own copy, and no other function borrows it.
        unsafe { (*counts).as_array_mut()[CacheCount::Hit as usize] += 1 };
    }
}
