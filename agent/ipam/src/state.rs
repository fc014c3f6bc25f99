//! [`Ipam`], the state machine, with the entry points that plan EC2 calls and take their results.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_model::ec2::{Action, CallError, Failure, NewEni, Reply, Request};
use eniac_model::{Cards, EniId, Lease, Limits, Network, PoolConfig, PoolId, Subnet, SubnetId, Time};
use ipnet::Ipv4Net;

use crate::offerings::Offerings;
use crate::pool_state::PoolState;
use crate::read_schedule::ReadSchedule;
use crate::scheduler::CallScheduler;
use crate::{AttachedEni, Link, RecentFailure, Record, Scope};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: String,
    pub zone: String,
}

#[derive(Debug)]
pub struct Ipam {
    pub(crate) instance: Instance,
    pub(crate) limits: Limits,
    pub(crate) config: PoolConfig,
    pub(crate) record: Record,
    /// The VPC's subnets, or `None` until they have been listed.
    pub(crate) subnets: Option<BTreeMap<SubnetId, Subnet>>,
    pub(crate) default_pool: PoolState,
    /// The teams' pools by the names of their ENIConfigs. Every known ENIConfig has an entry, even if no pod uses it.
    pub(crate) team_pools: BTreeMap<String, PoolState>,
    pub(crate) offerings: Offerings,
    pub(crate) scheduler: CallScheduler,
    pub(crate) reads: ReadSchedule,
    /// See [`Self::set_lane_cards`].
    pub(crate) lane_cards: BTreeMap<Ipv4Addr, Vec<Cards>>,
    /// The trunk on which the agent, since it started, has given the resource controller's account permission to attach
    /// branches.
    pub(crate) granted_trunk: Option<EniId>,
    /// The client tokens of the CreateNetworkInterface calls that EC2 has certainly not acted on. A retry with such a
    /// token may use other parameters.
    pub(crate) unused_tokens: BTreeSet<String>,
}

impl Ipam {
    /// `seed` determines the jitter and the client tokens, so it must differ from run to run.
    pub fn new(
        instance: Instance,
        limits: Limits,
        config: PoolConfig,
        mut record: Record,
        seed: u64,
        now: Time,
    ) -> Self {
        record.resume(now);
        let scheduler = CallScheduler::new(seed);
        let reads = ReadSchedule::new(now);
        let mut ipam = Self {
            instance,
            limits,
            config,
            record,
            subnets: None,
            default_pool: PoolState::default(),
            team_pools: BTreeMap::new(),
            offerings: Offerings::default(),
            scheduler,
            reads,
            lane_cards: BTreeMap::new(),
            granted_trunk: None,
            unused_tokens: BTreeSet::new(),
        };
        ipam.update_pools();
        ipam
    }

    pub fn set_config(&mut self, config: PoolConfig) {
        if config == self.config {
            return;
        }
        if config.network != self.config.network {
            self.offerings = Offerings::default();
            self.reads.request_subnet_listing();
            // The subnet may be newer than the last listing, so list the subnets again before reporting it as missing.
            if let (Network::Custom { subnets, .. }, Some(known)) = (&config.network, &self.subnets)
                && subnets.iter().any(|subnet| !known.contains_key(subnet))
            {
                self.reads.await_subnets();
            }
        }
        let earlier = std::mem::replace(&mut self.config, config).eniconfigs;
        let has_changed = |team: &str| earlier.get(team) != self.config.eniconfigs.get(team);
        self.offerings.clear_teams(has_changed);
        if self.teams().any(|pool| pool.id.team().is_some_and(has_changed) && pool.has_unusable_subnet()) {
            self.reads.request_subnet_listing();
        }
        self.update_pools();
    }

    pub fn set_link(&mut self, eni: &EniId, link: Link, now: Time) {
        let Some(attached) = self.record.enis.get_mut(eni) else { return };
        if attached.link == link {
            return;
        }
        if link == Link::Absent {
            self.reads.request_eni_listing();
        }
        if link == Link::Ready {
            attached.awaits_first_link = false;
        }
        attached.link = link;
        attached.link_since = now;
    }

    /// Sets the addresses of the node's own links. No pod gets one of them, because that pod would receive nothing.
    pub fn set_host_addresses(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        self.record.leases.on_host = addresses;
    }

    /// The pool's addresses that are kept from pods because they are configured on the node's own links.
    pub fn withheld_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let blocks = self.enis().filter(|attached| attached.served).flat_map(|attached| &attached.eni.blocks);
        let on_host =
            blocks.flat_map(|block| self.record.leases.on_host.range(block.network()..=block.broadcast()));
        on_host.copied().filter(|address| !self.leases().contains_key(address))
    }

    pub fn set_subnet_cidr(&mut self, subnet: SubnetId, cidr: Ipv4Net) {
        self.record.subnet_cidrs.insert(subnet, cidr);
    }

    /// Returns the EC2 calls to make now. The caller must report the result of each to [`Self::finish`].
    pub fn plan(&mut self, now: Time) -> Vec<Request> {
        self.for_each_pool(|ipam, id| ipam.forget_old_grants(id, now));
        self.lane_cards.retain(|address, _| self.record.leases.active.contains_key(address));
        self.plan_reads(now);
        // The checkpoint is enough to give pods addresses, but changing anything in EC2 needs a fresh listing.
        let may_change = self.config.provisioning && self.reads.has_initial_listings();
        let mut stuck_pools = BTreeSet::new();
        if may_change {
            self.plan_shrinking(now);
            self.for_each_pool(|ipam, id| ipam.swap_single_for_prefix(id, now));
            self.plan_attribute_updates(now);
            self.plan_prefixes(now);
            if !self.is_frozen() {
                self.plan_trunk(now);
                self.for_each_pool(|ipam, id| ipam.update_needed_slots(id, now));
                self.for_each_pool(|ipam, id| {
                    if !ipam.plan_growth(id, now) {
                        stuck_pools.insert(id.team().map(str::to_owned));
                    }
                });
                self.plan_giving_way(now);
            }
            self.plan_pending_ops(now);
        }
        self.for_each_pool(|ipam, id| {
            let is_stuck = stuck_pools.iter().any(|team| team.as_deref() == id.team());
            ipam.pool_mut(id).shortage = ipam.pool(id).find_shortage(is_stuck, now);
        });
        self.scheduler.take_planned(now)
    }

    /// Whether the pools must keep their size because the node is cordoned. A node that registers cordoned still gets
    /// its first addresses, or it would never become Ready.
    pub(crate) fn is_frozen(&self) -> bool {
        self.config.cordoned
            && (!self.leases().is_empty()
                || self.default_pool().eligible_enis().iter().any(|attached| self.size_of(attached) > 0))
    }

    pub fn finish(&mut self, request: Request, result: Result<Reply, CallError>, now: Time) {
        let result = result.and_then(Reply::checked).map_err(|error| {
            let is_denied_alone = error.is_denied_by_iam() && self.may_be_denied_alone(&request);
            if is_denied_alone { CallError { failure: Failure::Refused, ..error } } else { error }
        });
        self.scheduler.on_call_finished(&request, result.as_ref().err(), now);
        match &request {
            Request::DescribeEnis | Request::ListSubnets | Request::ListLeaked { .. } => {
                self.on_read_finished(&request, result, now)
            }
            Request::Assign { eni, batch } => self.on_assign_finished(&request, eni, *batch, result, now),
            Request::AssignIpv6 { eni } => self.on_prefix_assign_finished(&request, eni, result, now),
            Request::Unassign { eni, blocks } => {
                self.on_unassign_finished(&request, eni, blocks, result, now)
            }
            Request::Create(_) | Request::Attach { .. } | Request::Detach { .. } | Request::Delete { .. } => {
                self.on_pending_op_finished(&request, result, now);
            }
            Request::DeleteOnTermination { eni, .. }
            | Request::SetGroups { eni, .. }
            | Request::AssignIpv6Address { eni }
            | Request::Grant { eni, .. }
            | Request::Tag { eni, .. } => {
                self.on_attribute_update_finished(&request, eni, result, now);
            }
        }
        self.store_used_cidrs();
        self.update_pools();
    }

    /// IAM may deny only the creation of trunks, or only the use of one team's subnet or groups. That must not delay the
    /// same action on other ENIs.
    fn may_be_denied_alone(&self, request: &Request) -> bool {
        let is_of_team = |pool| pool != PoolId::Default;
        match request {
            Request::Create(NewEni { is_trunk, tags, .. }) => *is_trunk || is_of_team(PoolId::of_tags(tags)),
            Request::Attach { eni, .. } => {
                let op = self.record.pending_ops.iter().find(|op| op.eni() == Some(eni));
                op.and_then(|op| op.as_incoming()).is_some_and(|incoming| is_of_team(incoming.pool))
            }
            Request::Assign { eni, .. } | Request::AssignIpv6 { eni } => {
                self.record.enis.get(eni).is_some_and(|attached| is_of_team(attached.pool()))
            }
            _ => false,
        }
    }

    /// When to call [`Self::plan`] again if nothing happens first.
    pub fn next_wake(&self, now: Time) -> Time {
        let cooled = self.record.leases.cooling.values().map(|released| *released + self.config.cooldown);
        let at_latest = now + Duration::from_secs(1);
        self.scheduler.retry_times().chain(cooled).filter(|time| *time > now).fold(at_latest, Time::min)
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn config(&self) -> &PoolConfig {
        &self.config
    }

    pub fn enis(&self) -> impl Iterator<Item = &AttachedEni> {
        self.record.enis.values()
    }

    pub fn leases(&self) -> &BTreeMap<Ipv4Addr, Lease> {
        &self.record.leases.active
    }

    /// Whether ipam can tell which ENIs are eniac's. Without a checkpoint, an ENI that has served pods looks like
    /// someone else's until this is true.
    pub fn knows_its_enis(&self) -> bool {
        self.primary().is_some() && (self.reads.has_tried_subnets() || !self.record.subnet_cidrs.is_empty())
    }

    /// Returns the subnet as it was last listed.
    pub fn subnet(&self, id: &SubnetId) -> Option<&Subnet> {
        self.subnets.as_ref()?.get(id)
    }

    pub fn subnet_cidr(&self, subnet: &SubnetId) -> Option<Ipv4Net> {
        self.record.subnet_cidrs.get(subnet).copied()
    }

    /// Returns the VPC's subnets, or `None` until they have been listed.
    pub fn vpc_subnets(&self) -> Option<impl Iterator<Item = &Subnet>> {
        self.subnets.as_ref().map(BTreeMap::values)
    }

    pub fn recent_failures(&self, now: Time) -> impl Iterator<Item = (&Scope, &RecentFailure)> {
        self.offerings.active_failures(now)
    }

    /// The EC2 API actions that are throttled, denied or unanswered, each with its last error.
    pub fn faults(&self) -> impl Iterator<Item = (Action, &CallError)> {
        self.scheduler.faults()
    }
}
