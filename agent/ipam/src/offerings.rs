//! Tracks which ways of getting addresses have recently failed.
//!
//! An offering is a card, a subnet and a kind of block. A failure is recorded only against the part of the offering
//! that caused it, which is the failure's *scope*. So a full subnet is not retried on each of 32 cards, and no other
//! offering is delayed.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::ec2::{Batch, BlockKind, CallError, Failure};
use eniac_model::{CardIndex, EniId, SubnetId, Time};

/// The part of an offering that a failure applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// The card refused an attachment.
    Card(CardIndex),
    /// The subnet has no block of this kind left.
    Blocks(SubnetId, BlockKind),
    /// An ENI of the default pool could not be created in the subnet.
    NewEni(SubnetId),
    /// An ENI of the team with this ENIConfig could not be added in the subnet.
    NewTeamEni(String, SubnetId),
    /// The ENI refused more addresses.
    Eni(EniId),
    /// A trunk could not be added, although another kind of ENI might succeed.
    Trunk,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecentFailure {
    pub error: CallError,
    /// When the scope may be tried again.
    pub until: Time,
    /// How many retries have failed. Each doubles the backoff.
    failed_retries: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Offerings {
    /// The last failure of each scope. An expired failure stays until a success, so that the next backoff is longer.
    failures: BTreeMap<Scope, RecentFailure>,
    /// For a subnet that is running out, the most blocks to request in one call, and when that limit expires.
    batch_limits: BTreeMap<(SubnetId, BlockKind), (usize, Time)>,
}

impl Offerings {
    pub fn record_failure(&mut self, scope: Scope, error: &CallError, now: Time) {
        // Addresses become free all the time, whereas a card that refuses an ENI will probably keep refusing.
        let is_lasting =
            matches!(scope, Scope::Card(_) | Scope::Trunk) && error.failure != Failure::SlotTaken;
        let (initial_seconds, max_seconds): (u64, u64) = if is_lasting { (180, 1800) } else { (5, 60) };
        let failed_retries = self
            .failures
            .get(&scope)
            .map_or(0, |failure| failure.failed_retries + u32::from(now >= failure.until));
        // The backoff doubles with each failed retry. Limiting the exponent to 16 prevents an overflow.
        let until = now + Duration::from_secs(max_seconds.min(initial_seconds << failed_retries.min(16)));
        self.failures.insert(scope, RecentFailure { error: error.clone(), until, failed_retries });
    }

    /// Records that the subnet could not supply `batch`. EC2 is assumed to assign all of a batch or nothing, as the
    /// logs in aws/amazon-vpc-cni-k8s#1773 suggest. So for the next 10 seconds calls request at most half as many
    /// blocks, which may still fit.
    pub fn record_exhaustion(&mut self, subnet: &SubnetId, batch: Batch, error: &CallError, now: Time) {
        let limit = ((batch.count / 2).max(1), now + Duration::from_secs(10));
        self.batch_limits.insert((subnet.clone(), batch.kind), limit);
        if batch.count <= 1 {
            self.record_failure(Scope::Blocks(subnet.clone(), batch.kind), error, now);
        }
    }

    pub fn max_batch(&self, subnet: &SubnetId, kind: BlockKind, now: Time) -> usize {
        // After a failure has expired, requesting one block is the cheapest way to test whether the shortage is over.
        if self.last_error(&Scope::Blocks(subnet.clone(), kind)).is_some() {
            return 1;
        }
        self.batch_limits
            .get(&(subnet.clone(), kind))
            .filter(|(_, until)| now < *until)
            .map_or(usize::MAX, |(limit, _)| *limit)
    }

    /// The error of the last attempt, even if its backoff has expired.
    pub fn last_error(&self, scope: &Scope) -> Option<&CallError> {
        self.failures.get(scope).map(|failure| &failure.error)
    }

    pub fn clear(&mut self, scope: &Scope) {
        self.failures.remove(scope);
    }

    /// Forgets the failures of the teams for whose ENIConfig's name `is_outdated` is true.
    pub fn clear_teams(&mut self, is_outdated: impl Fn(&str) -> bool) {
        self.failures.retain(|scope, _| !matches!(scope, Scope::NewTeamEni(team, _) if is_outdated(team)));
    }

    /// The scope's failure, if its backoff has not expired.
    pub fn active_failure(&self, scope: &Scope, now: Time) -> Option<&RecentFailure> {
        self.failures.get(scope).filter(|failure| now < failure.until)
    }

    pub fn active_failures(&self, now: Time) -> impl Iterator<Item = (&Scope, &RecentFailure)> {
        self.failures.iter().filter(move |(_, failure)| now < failure.until)
    }
}
