//! Applies an update of network policy to the links and the maps.

use eniac_common::PolicyMode;
use eniac_linux::Error;
use eniac_linux::netlink::Link;
use eniac_model::datapath::{BranchFaults, DesiredState, Part, PolicyChanges, PolicyUpdate, PreviousPolicy};

use super::Datapath;
use crate::policy::FallbackSets;
use crate::repairs::Changes;
use crate::route::{self, Route};

impl Datapath {
    /// Returns what the previous agent left in the maps. Call it before the first update.
    pub fn previous_policy(&self) -> PreviousPolicy {
        self.policy.previous()
    }

    /// `desired` is called only if the update turns policy on.
    pub async fn update_policy<'a>(
        &mut self,
        update: &PolicyUpdate,
        desired: impl FnOnce() -> DesiredState<'a>,
    ) -> Result<(), Error> {
        let outcome = self.update_links_and_maps(update, desired).await;
        // A failed update may have restricted pods too.
        self.sync_fallback_rule();
        outcome
    }

    async fn update_links_and_maps<'a>(
        &mut self,
        update: &PolicyUpdate,
        desired: impl FnOnce() -> DesiredState<'a>,
    ) -> Result<(), Error> {
        match update {
            PolicyUpdate::Off(cluster) => {
                self.policy.turn_off(*cluster)?;
                self.third_party_links.detach_all()
            }
            PolicyUpdate::KeepPrevious(mode) => self.judge_connections_again(*mode),
            PolicyUpdate::Apply(changes) => {
                if self.policy.needs_turning_on() {
                    let desired = desired();
                    // The faults are reported by the next sync of the maps, which tries again.
                    let _: BranchFaults = self.attach_required_programs(&desired.pods, true, false)?;
                    self.third_party_links.start_watching();
                    self.sync_third_party_links(&desired, &self.netlink.links().await?)?;
                    self.turn_policy_on(changes.mode, &desired).await?;
                }
                self.apply_policy(changes)
            }
        }
    }

    pub(super) fn sync_third_party_links(
        &mut self,
        desired: &DesiredState<'_>,
        all_links: &[Link],
    ) -> Result<(), Error> {
        let enis = self.links.values().map(|link| link.index);
        let veths = desired.pods.iter().filter_map(|pod| Some(pod.link?.index));
        for name in self.third_party_links.sync(all_links, enis.chain(veths).collect())? {
            self.repairs.add_repairs(Changes::of(Part::Filter, true), &name);
        }
        Ok(())
    }

    /// The rule exists only while a pod has egress rules.
    pub(super) fn sync_fallback_rule(&mut self) {
        let restricted_veths = self.policy.restricted_veths();
        let sets = (!restricted_veths.is_empty()).then(|| {
            let links =
                self.maps.eni_indexes().chain(self.policy.veths()).chain(self.third_party_links.indexes());
            FallbackSets { restricted_veths, links_with_programs: links.collect() }
        });
        self.fallback_rule.sync(sets);
    }

    async fn turn_policy_on(&mut self, mode: PolicyMode, desired: &DesiredState<'_>) -> Result<(), Error> {
        let leaves_by_third_party_link = async |veth, ends| {
            let route = route::look_up(&self.netlink, veth, ends, false).await?;
            Ok(matches!(route, Route::Link(index) if self.third_party_links.contains(index)))
        };
        self.policy.turn_on(mode, desired, leaves_by_third_party_link).await
    }

    fn apply_policy(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        let applied = self.policy.apply(changes);
        if applied.is_err() {
            let closed = self.policy.close_all(changes);
            self.judge_connections_again(changes.mode)?;
            return closed.and(applied);
        }
        if changes.changes_verdicts() {
            self.judge_connections_again(changes.mode)?;
        }
        self.policy.remove_unused(changes)
    }

    /// A cached packet is not judged, so the cache is invalidated too. The new generation must begin first.
    /// Otherwise the cache could learn an entry from a packet that was let through on its old verdict.
    fn judge_connections_again(&mut self, mode: PolicyMode) -> Result<(), Error> {
        self.policy.begin_generation(mode)?;
        self.cache.control.lock().invalidate_entries()
    }
}
