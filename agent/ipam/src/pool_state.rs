//! The state of one pool.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use eniac_model::{Cards, GroupId, SubnetId, Time};

use crate::Shortage;

/// The pods of one pool that have no address yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// The number of ADDs that are waiting for an address on any card.
    pub waiting: usize,
    /// The number of ADDs that are waiting for an address on specific cards. `waiting` does not include them.
    pub placed: BTreeMap<Cards, usize>,
    /// The number of pods that are scheduled to this node and have not started, including the waiting pods.
    pub expected: usize,
    /// The cards that most new pods will ask for, if not all cards suit them. The warm addresses are kept there.
    pub warm_cards: Option<Cards>,
}

impl Demand {
    /// The number of pods that need an address.
    pub fn pods(&self) -> usize {
        self.expected.max(self.waiting + self.placed.values().sum::<usize>())
    }
}

/// The subnets and security groups that new pods get.
#[derive(Debug, Default)]
pub(crate) struct PodNetwork {
    /// The subnets, in order of preference.
    pub subnets: Vec<SubnetId>,
    pub groups: BTreeSet<GroupId>,
}

/// What ipam knows about a pool besides its ENIs. None of it has to survive a restart.
#[derive(Debug, Default)]
pub(crate) struct PoolState {
    pub pod_network: PodNetwork,
    pub demand: Demand,
    /// Whether the pool has an ENI or a pod that needs one. This is set only for a team's pool.
    pub is_in_use: bool,
    /// When each recent pod got its address. The more recent grants there are, the more warm addresses the pool keeps.
    pub recent_grants: VecDeque<Time>,
    /// Since when the pool has had addresses that it could give back to EC2.
    pub surplus_since: Option<Time>,
    pub shortage: Option<Shortage>,
    pub needed_slots: Option<SlotNeed>,
}

/// The further ENIs without which a pool cannot hold its pods. See `slots.rs`.
#[derive(Debug)]
pub(crate) struct SlotNeed {
    pub cards: Cards,
    pub count: usize,
}

/// The state of a pool for which ipam has no ENIConfig, no ENI and no pod.
pub(crate) static UNKNOWN_POOL: PoolState = PoolState {
    pod_network: PodNetwork { subnets: Vec::new(), groups: BTreeSet::new() },
    demand: Demand { waiting: 0, placed: BTreeMap::new(), expected: 0, warm_cards: None },
    is_in_use: false,
    recent_grants: VecDeque::new(),
    surplus_since: None,
    shortage: Some(Shortage::NoNetwork),
    needed_slots: None,
};
