//! Decides which of the ADDs that got no address in a reconcile pass go on waiting, and why the others are refused. It
//! also chooses the cards of a multi-NIC pod.

use std::collections::{BTreeMap, BTreeSet};

use eniac_ipam::{CardObstacle, Pool};
use eniac_model::annotations::CardSelector;
use eniac_model::metrics::Refusal;
use eniac_model::{Cards, PoolId, Problem};

use crate::event::RequestId;
use crate::problems;
use crate::state::Core;
use crate::teams::awaits_eniconfig;

impl Core {
    /// Refuses the ADDs whose time is up. It also refuses at once the ADDs that neither the pool's growth nor the end
    /// of a cooldown will serve in time, so that kubelet shows the cause without delay.
    pub(crate) fn refuse_adds_that_cannot_be_served(&mut self) {
        let mut by_team = BTreeMap::<_, Vec<_>>::new();
        for request in self.endpoints.waiting_for_address() {
            let Some((endpoint, _)) = self.endpoints.pending_add(request) else { continue };
            // A branch pod waits for the trunk or its gateway, a deferred pod for its Namespace or a better card, and a
            // pod that already has a lease for its lanes. `allocate` in add.rs ends those waits.
            if endpoint.owner.branch.is_none()
                && !self.pass.deferred.contains(&request)
                && self.ipam.address_of(&endpoint.owner.sandbox()).is_none()
                && let Ok(team) = self.team_of_add(&endpoint.owner)
            {
                by_team.entry(team).or_default().push(request);
            }
        }
        for (team, requests) in by_team {
            self.refuse_adds_of_pool(PoolId::of_team(team.as_deref()), requests);
        }
    }

    fn refuse_adds_of_pool(&mut self, id: PoolId<'_>, requests: Vec<RequestId>) {
        let timeout = self.settings.add_timeout;
        let mut expected_addresses = self.ipam.pool(id).expected_addresses(self.now);
        let mut cooldown_ends = self.ipam.pool(id).cooling_ends().into_iter().peekable();
        for request in requests {
            let Some((_, add)) = self.endpoints.pending_add(request) else { continue };
            let pool = self.ipam.pool(id);
            let deadline = add.since + timeout;
            let selects_cards = !add.cards.is_anywhere() && self.knows_cards(pool);
            let card_problem = if selects_cards { self.why_selector_fails(pool, &add.cards) } else { None };
            if self.now < deadline
                && card_problem.is_none()
                && (selects_cards
                    || expected_addresses > 0
                    || awaits_eniconfig(pool)
                    || cooldown_ends.next_if(|end| *end < deadline).is_some())
            {
                expected_addresses = expected_addresses.saturating_sub(1);
                continue;
            }
            let problem = card_problem
                .or_else(|| self.why_pool_has_no_address(pool))
                .unwrap_or_else(|| problems::timed_out(timeout));
            let is_invalid =
                awaits_eniconfig(pool) || (selects_cards && self.can_never_satisfy(pool, &add.cards));
            // Neither one pod's choice of cards nor one team's shortage says anything about the node as a whole.
            if !selects_cards && pool.is_default() && self.settings.has_api_server() {
                self.availability.is_starved = true;
            }
            self.refuse_add(
                request,
                if is_invalid { Refusal::InvalidPod } else { Refusal::NoAddress },
                problem,
            );
        }
    }

    /// Returns, for each interface of a multi-NIC pod, the cards on which it may be.
    pub(crate) fn cards_for_nics(
        &self,
        pod: &str,
        selector: &CardSelector,
    ) -> Result<Vec<BTreeSet<u16>>, Problem> {
        if !self.settings.multi_nic {
            return Err(Problem::new(
                "the pod asks for an interface on each card, but ENABLE_MULTI_NIC is off on this node",
                "Set it to true, or remove the annotation k8s.amazonaws.com/nicConfig.",
            ));
        }
        let team = self.team_of_new_pod(pod)?;
        let pool = self.ipam.pool(PoolId::of_team(team.as_deref()));
        if !self.knows_cards(pool) {
            return Err(self.why_pool_has_no_address(pool).unwrap_or_else(problems::starting));
        }
        let allowed = self.topology.select_cards(selector)?.unwrap_or_else(|| self.all_cards());
        let nics = pool.cards_for_each_nic(&allowed, self.now);
        if nics.is_empty() {
            return Err(self.why_cards_are_unusable(pool, &allowed).unwrap_or_else(problems::starting));
        }
        Ok(nics.iter().map(|cards| cards.iter().map(|card| card.0).collect()).collect())
    }

    /// Whether the links and the pods' subnet are known. Until then, a usable card can look unusable.
    fn knows_cards(&self, pool: Pool<'_>) -> bool {
        !self.host.links.is_empty() && !pool.pod_subnets().is_empty()
    }

    /// Whether the node's hardware and settings rule out every selected card, however healthy the node is.
    fn can_never_satisfy(&self, pool: Pool<'_>, selector: &CardSelector) -> bool {
        use CardObstacle::{Full, Irreversible, NoIp, NoSuchCard, Reserved};
        let cards = self.topology.select_cards(selector).ok().flatten().unwrap_or_default();
        cards.into_iter().all(|card| {
            matches!(
                pool.card_obstacle(card, self.now),
                Some(NoSuchCard | NoIp | Reserved | Irreversible | Full)
            )
        })
    }

    fn why_selector_fails(&self, pool: Pool<'_>, selector: &CardSelector) -> Option<Problem> {
        match self.topology.select_cards(selector) {
            Ok(cards) => self.why_cards_are_unusable(pool, &cards?),
            Err(problem) => Some(problem),
        }
    }

    /// Returns `None` while any of the cards may still get an address.
    pub(crate) fn why_cards_are_unusable(&self, pool: Pool<'_>, cards: &Cards) -> Option<Problem> {
        let mut obstacles = Vec::new();
        for card in cards {
            obstacles.push((*card, pool.card_obstacle(*card, self.now)?));
        }
        for (_, obstacle) in &obstacles {
            if let CardObstacle::Pool(shortage) = obstacle {
                return Some(self.explain_shortage(pool, shortage));
            }
        }
        Some(problems::unusable_cards(obstacles, self.ipam.limits()))
    }
}
