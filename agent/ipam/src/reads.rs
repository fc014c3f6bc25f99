//! Plans the EC2 calls that list ENIs, subnets and leaked ENIs, and handles their results.
//!
//! Each such call is a *read*. An ENI is *leaked* if a node created it and left it detached.

use std::collections::BTreeSet;
use std::time::Duration;

use eniac_model::ec2::{Action, CallError, Failure, Reply, Request};
use eniac_model::{Attachment, Eni, EniId, ImdsView, Network, Subnet, Time};

use crate::pending_op::PendingEniOp;
use crate::scheduler::Subject;
use crate::{Ipam, Shortage};

/// An idle node makes one read in this interval, of whichever kind is due. All nodes of an account and Region share a
/// limit of 20 such reads a second ("Request throttling for the Amazon EC2 API" in the EC2 Developer Guide). IMDS shows
/// most changes sooner.
const IDLE_READ_INTERVAL: Duration = Duration::from_secs(620);
/// A listing of the ENIs may be stale. So a listing that an event triggered is repeated once after this delay, when
/// EC2's reads have had time to catch up.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(62);
/// The minimum time between listings of the ENIs, however often one is requested.
const MIN_ENI_LISTING_INTERVAL: Duration = Duration::from_millis(500);
/// The minimum time between an idle node's listings of the subnets.
const SUBNETS_INTERVAL: Duration = Duration::from_secs(3600);
/// The interval between listings of the subnets while all pod subnets are full, because the operator may be tagging
/// another subnet for pods.
const FULL_SUBNETS_INTERVAL: Duration = Duration::from_secs(62);
/// The interval between listings while no subnet is usable for pods, because the operator is probably fixing that.
const NO_SUBNET_INTERVAL: Duration = Duration::from_secs(10);
/// How long pods wait for the list of subnets. The timeout outlasts a short outage, because without the list pods may
/// go to a subnet whose tags exclude them.
const SUBNETS_TIMEOUT: Duration = Duration::from_secs(60);
/// The minimum time between searches for leaked ENIs. Up to five minutes of jitter are added.
const LEAKS_INTERVAL: Duration = Duration::from_secs(3600);
/// The age from which a detached ENI counts as leaked. Another node may be about to attach a younger ENI.
const MIN_LEAK_AGE: Duration = Duration::from_secs(300);

impl Ipam {
    /// Requests a listing of the ENIs. Call this when something suggests that they have changed.
    pub fn refresh_enis(&mut self) {
        self.reads.request_eni_listing();
    }

    /// Requests a listing of the ENIs if IMDS disagrees with the record. The same disagreement triggers only one
    /// listing.
    pub fn compare_with_imds(&mut self, eni: &EniId, view: ImdsView) {
        let Some(attached) = self.record.enis.get(eni) else { return };
        let disagreements = &mut self.reads.disagreements;
        disagreements.retain(|eni, _| self.record.enis.contains_key(eni));
        if view.blocks == attached.eni.blocks && view.groups == attached.eni.groups {
            disagreements.remove(eni);
        } else if disagreements.insert(eni.clone(), view.clone()) != Some(view) {
            self.reads.request_eni_listing();
        }
    }

    pub(crate) fn is_listing_subnets(&self) -> bool {
        self.reads.needs_subnet_listing || self.scheduler.is_busy(&Subject::Subnets)
    }

    pub(crate) fn plan_reads(&mut self, now: Time) {
        let pool = self.default_pool();
        let lacks_subnet = pool.pod_subnets().is_empty() && self.config.network != Network::Unknown;
        // One team's mistake can affect every node, so it must not use up the account's limit of reads.
        let team_lacks_subnet =
            self.teams().any(|team| team.demand().pods() > 0 && team.has_unusable_subnet());
        // The fix for full subnets is to tag another subnet, and only a listing shows the new tag.
        let may_discover_subnet = matches!(pool.shortage(), Some(Shortage::Subnets(_)))
            && self.config.network == Network::Node { discovery: true };
        let created_before = self.leak_cutoff(now);
        let reads = &mut self.reads;
        reads.needs_subnet_listing |=
            lacks_subnet && now.since(reads.last_subnet_listing) >= NO_SUBNET_INTERVAL;
        reads.needs_subnet_listing |= (may_discover_subnet || team_lacks_subnet)
            && now.since(reads.last_subnet_listing) >= FULL_SUBNETS_INTERVAL;
        let is_idle_read_due = now.since(reads.last_read) >= IDLE_READ_INTERVAL;
        // The first search for leaked ENIs is part of startup. It waits only until listing the node's ENIs works.
        let is_first_leak_listing_due = !reads.has_listed_leaks
            && reads.has_initial_listings()
            && self.scheduler.action_error(Action::DescribeNetworkInterfaces).is_none();
        let deletes_leaks = self.config.sweep_leaks && self.config.provisioning;
        let mut is_eni_listing_due =
            reads.needs_eni_listing || reads.confirm_at.is_some_and(|time| now >= time);
        if deletes_leaks
            && (is_first_leak_listing_due || (is_idle_read_due && now >= reads.next_leak_listing))
        {
            let request = Request::ListLeaked { created_before, cluster: self.config.cluster.clone() };
            if self.scheduler.try_schedule(request, now) {
                reads.has_listed_leaks = true;
                reads.last_read = now;
                reads.next_leak_listing =
                    now + LEAKS_INTERVAL + Duration::from_secs(self.scheduler.random.u64(0..=300));
            }
        } else if is_idle_read_due && now.since(reads.last_subnet_listing) >= SUBNETS_INTERVAL {
            reads.needs_subnet_listing = true;
        } else {
            is_eni_listing_due |= is_idle_read_due;
        }
        if reads.needs_subnet_listing && self.scheduler.try_schedule(Request::ListSubnets, now) {
            reads.needs_subnet_listing = false;
            reads.last_subnet_listing = now;
            reads.last_read = now;
        }
        if is_eni_listing_due
            && now.since(reads.last_eni_listing) >= MIN_ENI_LISTING_INTERVAL
            && self.scheduler.try_schedule(Request::DescribeEnis, now)
        {
            reads.confirm_at = reads.needs_eni_listing.then(|| now + CONFIRMATION_DELAY);
            reads.needs_eni_listing = false;
            reads.last_eni_listing = now;
            reads.last_read = now;
            self.reads.confirming = self.unconfirmed_enis();
        }
    }

    pub(crate) fn on_read_finished(
        &mut self,
        request: &Request,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        match result {
            Ok(Reply::Enis(enis)) => self.on_enis_listed(enis, now),
            Ok(Reply::Subnets(subnets)) => self.merge_subnets(subnets),
            Ok(Reply::Leaked(leaked)) => {
                for eni in leaked {
                    let has_pending_op = self.record.pending_ops.iter().any(|op| op.eni() == Some(&eni));
                    if !has_pending_op && !self.record.enis.contains_key(&eni) {
                        self.record.released_enis.insert(eni.clone(), now);
                        self.record.pending_ops.push(PendingEniOp::Deleting { eni, slot: None });
                    }
                }
            }
            Ok(_) => self.reads.has_tried_subnets |= *request == Request::ListSubnets,
            Err(error) => {
                if !error.failure.is_general() {
                    self.scheduler.retry_later(request, &error, now);
                }
                let is_transient = matches!(error.failure, Failure::Throttled | Failure::Uncertain);
                match request {
                    Request::DescribeEnis => self.reads.needs_eni_listing = true,
                    Request::ListSubnets if is_transient => {
                        let reads = &mut self.reads;
                        reads.needs_subnet_listing = true;
                        if error.failure == Failure::Uncertain
                            && reads.has_listed_enis
                            && self.subnets.is_none()
                        {
                            let since =
                                *reads.subnets_unanswered_since.get_or_insert(reads.last_subnet_listing);
                            reads.has_tried_subnets |= now.since(since) >= SUBNETS_TIMEOUT;
                        }
                    }
                    // Older IAM policies for aws-node lack this call (aws/amazon-vpc-cni-k8s#2985), and eniac can do
                    // without it.
                    Request::ListSubnets => {
                        self.reads.has_tried_subnets = true;
                        self.reads.subnets_unanswered_since = None;
                    }
                    _ => {}
                }
            }
        }
    }

    fn merge_subnets(&mut self, subnets: Vec<Subnet>) {
        self.reads.has_tried_subnets = true;
        self.reads.subnets_unanswered_since = None;
        // The node's own subnet must exist, so an empty list is a bad reply.
        if !subnets.is_empty() {
            self.subnets = Some(subnets.into_iter().map(|subnet| (subnet.id.clone(), subnet)).collect());
        }
    }

    /// Stores the CIDRs of the attached ENIs' subnets, which are needed to set up links. Other subnets are left out,
    /// because a VPC can have hundreds.
    pub(crate) fn store_used_cidrs(&mut self) {
        let Some(all) = &self.subnets else { return };
        let used = self.record.enis.values().filter_map(|attached| all.get(&attached.eni.subnet));
        self.record.subnet_cidrs.extend(used.map(|subnet| (subnet.id.clone(), subnet.cidr)));
    }

    fn on_enis_listed(&mut self, listed: Vec<(Eni, Attachment)>, now: Time) {
        self.reads.has_listed_enis = true;
        self.merge_eni_listing(listed, now);
        for id in std::mem::take(&mut self.reads.confirming) {
            self.record.enis.entry(id).and_modify(|attached| attached.has_unconfirmed_assignment = false);
        }
        self.reads.needs_eni_listing |= !self.unconfirmed_enis().is_empty();
    }

    /// The ENIs whose last assignment has ended with an unknown result.
    fn unconfirmed_enis(&self) -> BTreeSet<EniId> {
        let has_unconfirmed_assignment = self
            .enis()
            .filter(|attached| attached.has_unconfirmed_assignment)
            .map(|attached| attached.eni.id.clone());
        has_unconfirmed_assignment.filter(|id| !self.scheduler.is_busy(&Subject::Eni(id.clone()))).collect()
    }

    /// The creation time before which a detached ENI counts as leaked.
    ///
    /// If one of this node's CreateNetworkInterface calls is unanswered, the new ENI's ID is unknown. The cutoff then
    /// stays before that creation, so that the ENI is not deleted as a leak.
    fn leak_cutoff(&self, now: Time) -> Time {
        let unanswered = self.record.pending_ops.iter().filter_map(|op| match op {
            // The tag with the creation time has a resolution of one second.
            PendingEniOp::Creating { new, .. } => Some(new.created_at.0.saturating_sub(1000)),
            _ => None,
        });
        Time(unanswered.fold(now.0.saturating_sub(MIN_LEAK_AGE.as_millis() as u64), u64::min))
    }
}
