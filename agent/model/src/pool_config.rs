//! The operator's settings for the address pool.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::{CardIndex, Cards, Families, GroupId, IdleTimeouts, SubnetId, Tags};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    /// The network of the default pool.
    pub network: Network,
    /// The network of each ENIConfig, by name, for the teams' pools.
    pub eniconfigs: BTreeMap<String, Network>,
    /// How many different ENIConfigs the cluster's Namespaces choose. Each may come to need a slot on this node.
    pub team_count: usize,
    /// The targets apply only to the default pool.
    pub targets: Targets,
    /// The Node's pod capacity. It limits the number of warm addresses, but never causes a pod to be refused.
    pub max_pods: Option<usize>,
    pub max_enis_per_card: Option<u16>,
    pub cooldown: Duration,
    /// Whether prefix delegation is on.
    pub prefixes: bool,
    pub families: Families,
    /// Whether pods reach the IP family that they lack, translated to the node's address.
    pub egress: bool,
    /// Whether eniac may make EC2 calls that change anything.
    pub provisioning: bool,
    /// Whether the Node is cordoned. If so, a pool that has any address neither grows nor shrinks.
    pub cordoned: bool,
    /// Whether eniac deletes leaked ENIs: detached ENIs that eniac or aws-node created and left behind.
    pub sweep_leaks: bool,
    /// Whether eniac also uses attached ENIs that lack this instance's tag.
    pub manage_untagged: bool,
    /// The slots whose ENIs may take new pods.
    pub usable_slots: UsableSlots,
    /// The cards that take no pods and get no ENI for pods.
    pub reserved: Cards,
    pub placement: PlacementPolicy,
    /// The idle timeouts of new ENIs. A timeout that is unset is copied from the primary ENI.
    pub idle_timeouts: IdleTimeouts,
    pub trunking: Trunking,
    /// The resource controller's account, if it is to be granted permission on a trunk that it did not create.
    pub trunk_grant: Option<String>,
    /// The cluster's name, with which new ENIs are tagged.
    pub cluster: Option<String>,
    pub extra_tags: Tags,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            network: Network::Node { discovery: true },
            eniconfigs: BTreeMap::new(),
            team_count: 0,
            targets: Targets::default(),
            max_pods: None,
            max_enis_per_card: None,
            cooldown: Duration::from_secs(30),
            prefixes: false,
            families: Families::Ipv4,
            egress: false,
            provisioning: true,
            cordoned: false,
            sweep_leaks: true,
            manage_untagged: true,
            usable_slots: UsableSlots::Anywhere,
            reserved: Cards::new(),
            placement: PlacementPolicy::Packed,
            idle_timeouts: IdleTimeouts::default(),
            trunking: Trunking::Off,
            trunk_grant: None,
            cluster: None,
            extra_tags: Tags::new(),
        }
    }
}

/// How the cards of new pods are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PlacementPolicy {
    /// Pods fill the fewest ENIs.
    #[default]
    Packed,
    /// Each pod goes to the bandwidth group that has the fewest pods.
    Spread,
    /// A pod goes to a card near its accelerators, and other pods keep off those cards.
    Gpu,
}

/// Who attaches a trunk to a node that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trunking {
    Off,
    /// Nobody creates a trunk. A trunk that was attached in another way is used.
    AdoptOnly,
    /// AWS's resource controller attaches the trunk.
    ByController,
    /// eniac creates and attaches the trunk.
    Own,
    /// eniac creates the trunk only where the controller cannot.
    ByControllerOrOwn,
}

impl Trunking {
    pub fn has_controller(self) -> bool {
        matches!(self, Self::ByController | Self::ByControllerOrOwn)
    }

    pub fn may_create(self) -> bool {
        matches!(self, Self::Own | Self::ByControllerOrOwn)
    }
}

/// Which ENIs may take new pods. Every variant but `Anywhere` uses only ENIs that aws-node supports, for a hand-back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsableSlots {
    Anywhere,
    NoTrunk,
    FirstCardNoTrunk,
}

impl UsableSlots {
    pub fn includes(self, card: CardIndex) -> bool {
        self != Self::FirstCardNoTrunk || card == CardIndex(0)
    }
}

/// Where new pods' addresses come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// Pods use the node's own subnet and security groups. With `discovery`, they also use the subnets tagged for pods.
    Node { discovery: bool },
    /// Pods use an ENIConfig's subnets, in order of preference. Empty `groups` means the primary ENI's groups.
    Custom { subnets: Vec<SubnetId>, groups: BTreeSet<GroupId> },
    /// Custom networking is on, but the ENIConfig is not known. No address is granted to a pod or returned to EC2.
    Unknown,
}

/// aws-node's pool targets, counted over the whole node. With none set, the pool sizes itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Targets {
    /// In this field and the next two, 0 means that the target is not set.
    pub warm_ips: usize,
    pub minimum_ips: usize,
    pub warm_prefixes: usize,
    pub warm_enis: Option<usize>,
}
