//! Network cards: what each has, what it may carry, and which of them a striped pod uses.

use crate::Text;

/// No card's index is as high as this.
pub const MOST_CARDS: usize = 256;
pub const MOST_LANES: usize = 32;

/// A value of `cards`, which is keyed by card index.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub slots: u32,
    pub slots_used: u32,
    pub pods: u32,
    pub carries_ip: bool,
    pub has_efa: bool,
    pub reserved: bool,
    /// Whether packets beyond the egress budget are delayed in `fq`, rather than dropped.
    pub paced: bool,
    pub efa_device: Text<20>,
    /// -1 if it is not known.
    pub numa_node: i32,
    /// The lowest of the cards that share `ip_mbps`.
    pub group: u32,
    pub ip_mbps: u32,
    /// Bits a second, or 0 for no limit.
    pub egress_budget: u64,
    pub ingress_budget: u64,
}

/// A value of `egress_meters` and `ingress_meters`, which are indexed by card.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meter {
    /// When all that has passed would have, at the budget's rate.
    pub busy_until_ns: u64,
    pub dropped: u64,
    /// Every CPU writes a meter, so no two share a cache line.
    pub _pad: [u64; 6],
}

/// Where an ENI's unwanted packets are dropped before the stack sees them.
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

/// A value of `lanes`, which is keyed by the ifindex of a striped pod's own ENI.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    pub count: u32,
    /// The ENIs that take its new flows.
    pub ifindexes: [u32; MOST_LANES],
}
