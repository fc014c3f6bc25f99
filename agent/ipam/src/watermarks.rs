//! How many free addresses the pool should have.
//!
//! *Spares* are the free addresses beyond those that the waiting ADDs need. The *warm targets* are aws-node's settings
//! WARM_IP_TARGET, MINIMUM_IP_TARGET, WARM_PREFIX_TARGET and WARM_ENI_TARGET.

use std::time::Duration;

use eniac_model::ec2::BlockKind;
use eniac_model::{PoolId, Targets, Time};

use crate::{Ipam, Pool};

/// Without warm targets, the pool keeps two spare addresses for each pod that started within this window. That number
/// is kept between `MIN_SPARES` and `MAX_SPARES`.
const DEMAND_WINDOW: Duration = Duration::from_secs(30);
const MIN_SPARES: usize = 4;
const MAX_SPARES: usize = 32;
/// If this many pods arrived within `DEMAND_WINDOW` and some are waiting, more are likely to follow, so ENIs are filled
/// completely.
const BURST_THRESHOLD: usize = 16;

/// Thresholds for the number of free addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Watermarks {
    /// Below this number, the pool grows to `target`. The gap between `low` and `target` lets one EC2 call get several
    /// addresses.
    pub low: usize,
    /// The pool adds an ENI only if it would otherwise stay below this number. A team takes no slot for spares.
    pub low_for_new_eni: usize,
    pub target: usize,
    /// Above this number, the pool shrinks to `target`.
    pub high: usize,
    /// Whether to fill an ENI completely when growing.
    pub fills_enis: bool,
    /// Whether to shrink by whole ENIs only.
    pub keeps_enis_full: bool,
    /// The largest number of free addresses that pods could use.
    pub max_useful: usize,
}

impl Watermarks {
    pub fn between(low: usize, target: usize) -> Self {
        Self {
            low,
            low_for_new_eni: low,
            target,
            high: target,
            fills_enis: false,
            keeps_enis_full: false,
            max_useful: target,
        }
    }
}

impl Ipam {
    pub(crate) fn uses_prefixes(&self) -> bool {
        self.config.prefixes && self.limits.is_nitro && self.config.families.has_ipv4()
    }

    pub(crate) fn forget_old_grants(&mut self, id: PoolId<'_>, now: Time) {
        let recent_grants = &mut self.pool_mut(id).recent_grants;
        while recent_grants.pop_front_if(|granted| now.since(*granted) > DEMAND_WINDOW).is_some() {}
    }
}

impl Pool<'_> {
    pub(crate) fn watermarks(&self) -> Watermarks {
        let Targets { warm_ips, minimum_ips, warm_prefixes, warm_enis } =
            if self.is_default() { self.config.targets } else { Targets::default() };
        let waiting = self.demand().waiting;
        let unstarted = self.demand().expected.saturating_sub(waiting);
        let exactly = |target| Watermarks::between(target, target);

        let spares = if self.is_idle_team() {
            exactly(0)
        } else if !self.config.families.has_ipv4() {
            exactly(1)
        } else if warm_ips > 0 || minimum_ips > 0 {
            exactly(
                warm_ips.max(minimum_ips.saturating_sub(self.pod_count() + waiting + self.cooling_count())),
            )
        } else if self.uses_prefixes() && warm_prefixes > 0 {
            exactly(warm_prefixes.saturating_mul(BlockKind::Prefix.addresses()))
        } else if let Some(enis) = warm_enis.filter(|_| !self.uses_prefixes()) {
            let target = enis.saturating_mul(self.limits.blocks_per_eni()).max(1);
            Watermarks { fills_enis: true, keeps_enis_full: true, ..exactly(target) }
        } else {
            let recent_pods = self.state.recent_grants.len() + waiting;
            let spares = (2 * recent_pods).clamp(MIN_SPARES, MAX_SPARES);
            Watermarks {
                low: unstarted + spares / 2,
                high: unstarted + spares + MIN_SPARES,
                fills_enis: waiting > 0 && recent_pods >= BURST_THRESHOLD && !self.uses_prefixes(),
                ..exactly(unstarted + spares)
            }
        };

        let pods_until_max =
            self.config.max_pods.map_or(usize::MAX, |max| max.saturating_sub(self.leases().len() + waiting));
        let bounded = |spares: usize| waiting.saturating_add(spares.min(pods_until_max));
        let target = bounded(spares.target);
        Watermarks {
            low: bounded(spares.low),
            low_for_new_eni: bounded(if self.is_default() { spares.low } else { spares.low.min(unstarted) }),
            target,
            high: target.saturating_add(spares.high - spares.target),
            max_useful: bounded(usize::MAX),
            ..spares
        }
    }
}
