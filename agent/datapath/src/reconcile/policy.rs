//! Applies an update of network policy to the links and the maps.

use eniac_common::PolicyMode;
use eniac_linux::Error;
use eniac_model::datapath::{BranchFaults, DesiredState, PolicyChanges, PolicyUpdate, PreviousPolicy};

use super::Datapath;

impl Datapath {
    /// Returns what the previous agent left in the maps. Call it before the first update.
    pub fn previous_policy(&self) -> PreviousPolicy {
        self.policy.previous()
    }

    /// `desired` is called only if the update turns policy on.
    pub fn update_policy<'a>(
        &mut self,
        update: &PolicyUpdate,
        desired: impl FnOnce() -> DesiredState<'a>,
    ) -> Result<(), Error> {
        match update {
            PolicyUpdate::Off(cluster) => self.policy.turn_off(*cluster),
            PolicyUpdate::KeepPrevious(mode) => self.judge_connections_again(*mode),
            PolicyUpdate::Apply(changes) => {
                if self.policy.needs_turning_on() {
                    let desired = desired();
                    // The faults are reported by the next sync of the maps, which tries again.
                    let _: BranchFaults = self.attach_required_programs(&desired.pods, true, false)?;
                    self.policy.turn_on(changes.mode, &desired)?;
                }
                self.apply_policy(changes)
            }
        }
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
