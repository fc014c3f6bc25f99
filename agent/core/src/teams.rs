//! Finds the pool of each new pod, and says why a team's pods get no address.

use eniac_ipam::{Pool, Shortage};
use eniac_model::team::TeamSnat;
use eniac_model::veth::VethOwner;
use eniac_model::{PoolId, Problem};

use crate::policy::namespace_of;
use crate::state::Core;

impl Core {
    /// Returns the name of the ENIConfig that the Namespace of a new pod chooses, or `None` for the default pool. It
    /// fails if that is not known.
    pub(crate) fn team_of_new_pod(&self, pod: &str) -> Result<Option<String>, Problem> {
        // A sandbox that Kubernetes did not start has no Namespace.
        if pod.is_empty() {
            return Ok(None);
        }
        let template =
            self.cluster.store.namespaces.eniconfig_of(namespace_of(pod), &self.settings.object_source)?;
        Ok(template.map(|template| template.name_in(&self.identity.zone)))
    }

    /// Like [`Self::team_of_new_pod`], except that a sandbox stays in the pool in which it has an address already.
    pub(crate) fn team_of_add(&self, owner: &VethOwner) -> Result<Option<String>, Problem> {
        let mut interfaces = self.endpoints.of_container(&owner.container_id);
        let lease =
            interfaces.find_map(|(sandbox, _)| self.ipam.leases().get(&self.ipam.address_of(sandbox)?));
        match lease {
            Some(lease) => Ok(self.ipam.pool_of(lease).team().map(str::to_owned)),
            None => self.team_of_new_pod(&owner.pod),
        }
    }

    /// Returns the destinations for which a team's pods get the node's SNAT. Without its ENIConfig there are none.
    pub(crate) fn snat_of(&self, team: PoolId<'_>) -> &TeamSnat {
        static NONE: TeamSnat = TeamSnat(Vec::new());
        team.team().and_then(|name| self.cluster.effective.team_snat.get(name)).unwrap_or(&NONE)
    }

    /// Returns why the pool's pods get no address, if any pod needs one and something is known to prevent that.
    pub(crate) fn pool_problem(&self, pool: Pool<'_>) -> Option<Problem> {
        let is_short = pool.demand().pods() > pool.counts().free;
        pool.shortage().filter(|_| is_short).map(|shortage| self.explain_shortage(pool, shortage))
    }

    /// Returns the problems that keep only some Namespaces' pods from starting.
    pub(crate) fn team_problems(&self) -> impl Iterator<Item = Problem> {
        let of_pools = self.ipam.teams().filter_map(|pool| self.pool_problem(pool));
        // A Namespace is usually unknown only for a moment, and a longer outage is a problem of its own.
        let pending = self.cluster.store.pending_pods();
        of_pools.chain(
            pending.filter_map(|pod| self.cluster.store.namespaces.mistake_of(namespace_of(pod)).cloned()),
        )
    }
}

/// Whether a team's ADD waits out its timeout during this shortage. The ENIConfig may be about to be created or
/// corrected, since Kubernetes does not apply objects in any order.
pub(crate) fn awaits_eniconfig(pool: Pool<'_>) -> bool {
    !pool.is_default()
        && matches!(
            pool.shortage(),
            Some(
                Shortage::NoNetwork
                    | Shortage::SubnetMissing(_)
                    | Shortage::SubnetInOtherZone { .. }
                    | Shortage::SubnetWithoutIpv6(_)
            )
        )
}
