//! Network cards: their properties, their budgets, and the lanes over which a striped pod's flows are spread.

use crate::Text;

/// Every card index is below this.
pub const MAX_CARDS: usize = 256;
pub const MAX_LANES: usize = 32;
/// The capacity of the map `lanes`.
pub const MAX_LANE_ENTRIES: usize = 256;

/// A network card. This is the value of the map `cards`, which is keyed by card index.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// How many ENIs can be attached to the card.
    pub slots: u32,
    pub slots_used: u32,
    pub pods: u32,
    pub carries_ip: bool,
    pub has_efa: bool,
    pub reserved: bool,
    /// Whether packets beyond the egress budget are delayed by the `fq` qdisc, rather than dropped.
    pub paced: bool,
    pub efa_device: Text<20>,
    /// The card's NUMA node, or -1 if it is not known.
    pub numa_node: i32,
    /// The card's PCIe root, such as `pci0000:10`, or empty if it is not known.
    pub pcie_root: Text<12>,
    /// The number of GPUs and Neuron devices under that root.
    pub accelerators: u32,
    /// The card's bandwidth group, identified by the lowest index among the cards that share `ip_mbps`.
    pub group: u32,
    /// The bandwidth group's IP bandwidth, in Mbit/s.
    pub ip_mbps: u32,
    /// The limit on outgoing IP traffic in bits a second, or 0 for no limit.
    pub egress_budget: u64,
    /// The limit on incoming IP traffic in bits a second, or 0 for no limit.
    pub ingress_budget: u64,
}

/// The state of the rate limiter that enforces one budget. This is the value of the maps `egress_meters` and
/// `ingress_meters`, which are keyed by card. A card has a meter only once it has had a budget.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meter {
    /// When a link that ran at exactly the budget's rate would finish sending all packets accepted so far.
    pub busy_until_ns: u64,
    /// The number of packets dropped for exceeding the budget.
    pub dropped: u64,
    /// Every CPU writes to a meter, so the padding keeps the fields of two meters out of one cache line.
    pub _pad: [u64; 6],
}

/// The hook at which an ENI's guard runs. The guard drops unwanted packets before the network stack sees them.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    Off = 0,
    Xdp = 1,
    Tc = 2,
}

impl Guard {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Xdp => "xdp",
            Self::Tc => "tc",
        }
    }
}

/// The lanes of striped pods. This is the value of the map `lanes`, which is keyed by the ifindex of a striped pod's
/// own ENI, or by [`Lanes::key_of_pod`] for a pod that has other lanes than the rest on its ENI.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    pub count: u32,
    /// The ENIs over which new flows are spread. Only the first `count` are valid.
    pub ifindexes: [u32; MAX_LANES],
}

impl Lanes {
    /// `netns` is the id of the pod's network namespace. No ifindex has the highest bit set.
    pub const fn key_of_pod(netns: i32) -> u32 {
        1 << 31 | netns as u32
    }
}
