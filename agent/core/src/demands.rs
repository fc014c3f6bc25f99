//! The pods that have no address, by pool.

use std::collections::BTreeMap;

use eniac_ipam::Demand;
use eniac_model::PoolId;

#[derive(Default)]
pub(crate) struct PoolDemands {
    pub default: Demand,
    pub teams: BTreeMap<String, Demand>,
}

impl PoolDemands {
    pub fn of(&mut self, pool: PoolId<'_>) -> &mut Demand {
        match pool {
            PoolId::Default => &mut self.default,
            PoolId::Team(name) => self.teams.entry(name.into()).or_default(),
        }
    }
}
