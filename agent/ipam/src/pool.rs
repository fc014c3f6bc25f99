//! A node's pools. A pool is a set of ENIs with the same subnets and security groups, and the demand for their
//! addresses. Every node has the default pool. A team's pool has the ENIs that are tagged with its ENIConfig's name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use eniac_model::{GroupId, Lease, Network, PoolId, SubnetId};

use crate::pending_op::PendingEniOp;
use crate::pool_state::{PoolState, UNKNOWN_POOL};
use crate::{AttachedEni, Demand, Ipam, Scope};

/// A read-only view of one pool. It dereferences to [`Ipam`], for everything that the pools share.
#[derive(Clone, Copy)]
pub struct Pool<'a> {
    pub id: PoolId<'a>,
    pub(crate) state: &'a PoolState,
    pub(crate) ipam: &'a Ipam,
}

impl Deref for Pool<'_> {
    type Target = Ipam;

    fn deref(&self) -> &Ipam {
        self.ipam
    }
}

impl<'a> Pool<'a> {
    pub fn is_default(&self) -> bool {
        self.id == PoolId::Default
    }

    /// The subnets and security groups that the settings or the ENIConfig ask for.
    pub fn network(&self) -> &'a Network {
        match self.id {
            PoolId::Default => &self.ipam.config.network,
            PoolId::Team(name) => self.ipam.config.eniconfigs.get(name).unwrap_or(&Network::Unknown),
        }
    }

    /// The subnets that new pods get, in order of preference.
    pub fn pod_subnets(&self) -> &'a [SubnetId] {
        &self.state.pod_network.subnets
    }

    /// The security groups that new pods get.
    pub fn pod_groups(&self) -> &'a BTreeSet<GroupId> {
        &self.state.pod_network.groups
    }

    pub fn demand(&self) -> &'a Demand {
        &self.state.demand
    }

    /// The pool's attached ENIs, whether or not they take new pods.
    pub fn own_enis(&self) -> impl Iterator<Item = &'a AttachedEni> + use<'a> {
        let id = self.id;
        self.ipam.enis().filter(move |attached| attached.pool() == id)
    }

    /// The number of the pool's pods. A pod whose ENI is not known counts for the default pool.
    pub fn pod_count(&self) -> usize {
        let pods_on = |attached: &AttachedEni| self.pods_on(&attached.eni.id);
        match self.id {
            PoolId::Default => self.leases().len() - self.team_enis().map(pods_on).sum::<usize>(),
            PoolId::Team(_) => self.own_enis().map(pods_on).sum(),
        }
    }

    /// Whether this is a team's pool that no pod uses or needs.
    pub(crate) fn is_idle_team(&self) -> bool {
        !self.is_default() && self.demand().pods() == 0 && self.pod_count() == 0
    }

    /// The scope of a failure to add an ENI in `subnet`. Each team has its own, since the cause may be its groups.
    pub(crate) fn new_eni_scope(&self, subnet: &SubnetId) -> Scope {
        match self.id {
            PoolId::Default => Scope::NewEni(subnet.clone()),
            PoolId::Team(name) => Scope::NewTeamEni(name.into(), subnet.clone()),
        }
    }
}

impl Ipam {
    pub fn pool<'a>(&'a self, id: PoolId<'a>) -> Pool<'a> {
        let state = match id {
            PoolId::Default => &self.default_pool,
            PoolId::Team(name) => self.team_pools.get(name).unwrap_or(&UNKNOWN_POOL),
        };
        Pool { id, state, ipam: self }
    }

    pub fn default_pool(&self) -> Pool<'_> {
        self.pool(PoolId::Default)
    }

    /// The pools of the teams that have an ENI on this node, or a pod that needs one.
    pub fn teams(&self) -> impl Iterator<Item = Pool<'_>> {
        let in_use = self.team_pools.iter().filter(|(_, state)| state.is_in_use);
        in_use.map(|(name, state)| Pool { id: PoolId::Team(name), state, ipam: self })
    }

    /// The default pool, followed by [`Self::teams`].
    pub fn pools(&self) -> impl Iterator<Item = Pool<'_>> {
        [self.default_pool()].into_iter().chain(self.teams())
    }

    /// Returns the pool of the lease's ENI.
    pub fn pool_of(&self, lease: &Lease) -> PoolId<'_> {
        lease
            .eni
            .as_ref()
            .and_then(|eni| self.record.enis.get(eni))
            .map_or(PoolId::Default, AttachedEni::pool)
    }

    pub(crate) fn team_enis(&self) -> impl Iterator<Item = &AttachedEni> {
        self.enis().filter(|attached| attached.pool() != PoolId::Default)
    }

    /// Calls `change` for each of [`Self::pools`].
    pub(crate) fn for_each_pool(&mut self, mut change: impl FnMut(&mut Self, PoolId<'_>)) {
        let teams: Vec<_> = self.teams().filter_map(|pool| pool.id.team().map(str::to_owned)).collect();
        change(self, PoolId::Default);
        for team in &teams {
            change(self, PoolId::Team(team));
        }
    }

    pub(crate) fn pool_mut(&mut self, id: PoolId<'_>) -> &mut PoolState {
        match id {
            PoolId::Default => &mut self.default_pool,
            PoolId::Team(name) => self.team_pools.entry(name.into()).or_default(),
        }
    }

    /// Sets the demand on the default pool.
    pub fn set_demand(&mut self, demand: Demand) {
        self.default_pool.demand = demand;
    }

    /// Sets the demand of each team, by the name of its ENIConfig. A team that is left out has none.
    pub fn set_team_demand(&mut self, mut demands: BTreeMap<String, Demand>) {
        let mut has_changed = false;
        for (name, state) in &mut self.team_pools {
            let demand = demands.remove(name).unwrap_or_default();
            has_changed |= (demand.pods() > 0) != (state.demand.pods() > 0);
            state.demand = demand;
        }
        has_changed |= !demands.is_empty();
        self.team_pools.extend(
            demands.into_iter().map(|(name, demand)| (name, PoolState { demand, ..PoolState::default() })),
        );
        if has_changed {
            self.update_pools();
        }
    }

    /// Creates and removes the teams' pools, and recomputes every pool's network. Call this after a change to the
    /// settings, the subnets or the ENIs.
    pub(crate) fn update_pools(&mut self) {
        let incoming = self.record.pending_ops.iter().filter_map(PendingEniOp::as_incoming);
        let pools_with_eni = self.enis().map(AttachedEni::pool).chain(incoming.map(|incoming| incoming.pool));
        let teams_with_eni: BTreeSet<_> =
            pools_with_eni.filter_map(PoolId::team).map(str::to_owned).collect();
        let known = teams_with_eni.iter().chain(self.config.eniconfigs.keys()).chain(self.team_pools.keys());
        for name in known.cloned().collect::<BTreeSet<_>>() {
            let id = PoolId::Team(&name);
            let pool = self.pool(id);
            let is_in_use = teams_with_eni.contains(&name) || pool.demand().pods() > 0;
            if !is_in_use && *pool.network() == Network::Unknown {
                self.team_pools.remove(&name);
                continue;
            }
            let pod_network = pool.find_pod_network();
            if is_in_use && !pool.state.is_in_use && pool.has_unusable_subnet() {
                self.reads.request_subnet_listing();
            }
            let state = self.pool_mut(id);
            if !is_in_use {
                *state = PoolState::default();
            }
            state.is_in_use = is_in_use;
            state.pod_network = pod_network;
        }
        self.default_pool.pod_network = self.default_pool().find_pod_network();
        self.mark_eligible_enis_served();
    }
}
