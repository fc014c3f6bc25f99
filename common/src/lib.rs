//! The types that the eBPF programs ("the programs") and the agent share: map keys, map values and counters.
//! `docs/concepts.md` defines the terms, such as ENI, branch, lane and stack path.
//!
//! Users see field and variant names in `bpftool map dump`, and an upgrade converts maps by those names, so the names
//! never change. Where such a name is unclear, its comment explains it. Byte layouts may change, but changing one, or
//! adding a variant, needs a new [`LAYOUT_VERSION`].
#![no_std]

mod address;
mod branch;
mod cache;
mod capacity;
mod card;
mod checksum_state;
mod connection;
mod counters;
mod crc32c;
mod direct_path;
mod flow;
mod flow_log;
mod fragment;
mod ipsec;
mod monitor;
mod node;
mod policy;
mod ports;
mod traffic;

pub use address::{Address, Family, IPV6_GATEWAY, Text, characters, text};
pub use branch::{Branch, MAX_VLANS, STRICT_MARK, VlanGateway};
pub use cache::{
    CACHE_LIFETIME_SECONDS, CacheControl, CacheMode, CacheStage, CacheState, FlowAction, FlowKey, HotFlow,
    LinkKind, MAX_HOT_FLOWS, MIN_CACHED_TCP_AGE_MS, RecordKey, SECOND_NS,
};
pub use capacity::{MAX_TABLE_ENTRIES, NatLoad, SlotPage, default_host_entries, default_pod_entries};
pub use card::{Card, Guard, Lanes, MAX_CARDS, MAX_LANE_ENTRIES, MAX_LANES, Meter};
pub use checksum_state::{CAST_TO_SKB_PLACEHOLDER, ChecksumStateField};
pub use connection::{
    Connection, DirectState, Edit, EditRequest, End, EvictionRank, FlowPath, Hop, NextHop, Now, PolicyState,
    PolicyVerdict, Purpose, Segment, State, TcpPeer, Timeouts,
};
pub use counters::{CacheCount, CacheCounts, DropReason, Event};
pub use crc32c::CrcChange;
pub use direct_path::{
    DirectControl, EndMatch, Exception, ExceptionScope, MAX_EXCEPTIONS, MAX_KUBE_PROXY_ADDRESSES,
    ServiceEndpoint, ServiceKey, ServicePage, StackFlow,
};
pub use flow::{Flow, Outside, Owner, Protocol};
pub use flow_log::{LoggedFlow, LoggedFlowKey, MAX_LOGGED_FLOWS, Opener, PacketPath, may_begin_log};
pub use fragment::{Fragment, FragmentKey, HeldFragment, MAX_FRAGMENT_LEN, MAX_HELD_FRAGMENTS};
pub use ipsec::{
    IpsecControl, IpsecPacket, IpsecPolicy, MAX_IPSEC_POLICIES, XfrmLayout, XfrmPolicy, XfrmSelector,
    XfrmVersion,
};
pub use monitor::{DropStats, DroppedFlow, MAX_DROPPED_FLOWS};
pub use node::{
    AddressUse, Config, Direct, Eni, EniKind, EniRole, Families, OwnedAddress, Pod, PortRange,
    TeamDestination,
};
pub use policy::{
    ClusterPolicies, Decision, LinkHeader, MAX_POLICY_NAMES, MAX_POLICY_PEERS, MAX_POLICY_RULES, PeerKey,
    PolicyAction, PolicyControl, PolicyDirection, PolicyLink, PolicyMode, PolicyPod, PolicyQuery,
    PolicyTables, RuleKey, RuleName, RuleSet, judge,
};
pub use traffic::{
    CpuTraffic, DestinationClass, MAX_CLASSIFIED_RANGES, PacketCount, PendingTraffic, TrafficCounts,
    TrafficKey, Volume,
};

/// The version of the maps' byte layouts, which names the directory in which the maps are pinned.
///
/// An agent that finds maps of another version converts them field by field, by name, and fills new fields with zeros.
/// So in a new field, zero must select the behaviour from before the field existed.
pub const LAYOUT_VERSION: u32 = 8;

/// Implements `aya::Pod` (plain old data, not a Kubernetes pod), so that the agent can read and write these types.
#[cfg(feature = "user")]
mod pod {
    use super::*;

    macro_rules! impl_aya_pod {
        ($($name:ty = $size:literal),* $(,)?) => {$(
            // This fails when a size changes, as a reminder that a new layout needs a new LAYOUT_VERSION.
            const _: () = assert!(size_of::<$name>() == $size);
            // SAFETY: the type has a C layout without padding or pointers. Its enums are read back only from maps of
            // this LAYOUT_VERSION, into which no release writes an unknown variant.
            unsafe impl aya::Pod for $name {}
        )*};
    }

    impl_aya_pod! {
        Address = 16, CacheControl = 16, Card = 80, Config = 52, Connection = 160, FlowKey = 20,
        FlowKey<Address> = 44, Direct = 4, DropReason = 4, DroppedFlow = 56, EditRequest = 48, Eni = 96, Event = 4,
        Families = 36, Flow = 40, IpsecControl = 16, IpsecPolicy = 88, Lanes = 132, LinkKind = 4, Meter = 64,
        NatLoad = 16, Outside = 36, OwnedAddress = 8, Pod = 320, RecordKey = 48, FlowAction = 88,
        FlowAction<Address> = 112, DropStats = 24, VlanGateway = 12, ChecksumStateField = 4, XfrmLayout = 64, CacheCounts = 144,
        Decision = 8, PeerKey = 24, PolicyControl = 8, PolicyLink = 32, PolicyPod = 28, PolicyQuery = 40,
        RuleKey = 12, RuleName = 440, LinkHeader = 4, DirectControl = 16, Exception = 244,
        ServiceKey = 24, ServicePage = 340, StackFlow = 8, HotFlow = 112, HotFlow<Address> = 160,
        DestinationClass = 1, TrafficKey = 8, TrafficCounts = 96, CpuTraffic = 14_816, LoggedFlowKey = 48,
        LoggedFlow = 112, TeamDestination = 12,
    }
}
