//! The state machine's one type, and its dealings with pods.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;

use crate::eni::addresses_of;
use crate::offerings::Offerings;
use crate::pacing::Pacing;
use crate::placement::Placement;
use crate::reads::Reads;
use crate::{
    Action, CallError, EniId, Held, Lease, Limits, Link, Mark, Policy, Record, Reply, Request, Sandbox,
    Scope, Shortage, Subnet, SubnetId, Time,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: String,
    pub zone: String,
}

/// Pods that have no address yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// ADDs that are waiting for one now.
    pub waiting: usize,
    /// Pods bound to this node and not yet started, the waiting ones among them.
    pub expected: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub address: Ipv4Addr,
    /// False if the sandbox held it already.
    pub is_new: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub assigned: usize,
    /// Ready for a pod this moment.
    pub free: usize,
    pub cooling: usize,
}

#[derive(Debug)]
pub struct Ipam {
    pub(crate) instance: Instance,
    pub(crate) limits: Limits,
    pub(crate) policy: Policy,
    pub(crate) record: Record,
    /// `None` until they have been listed.
    pub(crate) subnets: Option<BTreeMap<SubnetId, Subnet>>,
    pub(crate) placement: Placement,
    pub(crate) offerings: Offerings,
    pub(crate) pacing: Pacing,
    pub(crate) reads: Reads,
    pub(crate) demand: Demand,
    pub(crate) recent_grants: VecDeque<Time>,
    pub(crate) surplus_since: Option<Time>,
    pub(crate) shortage: Option<Shortage>,
}

impl Ipam {
    /// `seed` gives jitter and client tokens, so it must differ from run to run.
    pub fn new(
        instance: Instance,
        limits: Limits,
        policy: Policy,
        mut record: Record,
        seed: u64,
        now: Time,
    ) -> Self {
        record.resume(now);
        let mut pacing = Pacing::new(seed);
        let reads = Reads::new(&mut pacing.random, now);
        let mut ipam = Self {
            instance,
            limits,
            policy,
            record,
            subnets: None,
            placement: Placement::default(),
            offerings: Offerings::default(),
            pacing,
            reads,
            demand: Demand::default(),
            recent_grants: VecDeque::new(),
            surplus_since: None,
            shortage: None,
        };
        ipam.replace_placement();
        ipam
    }

    pub fn set_policy(&mut self, policy: Policy) {
        if policy == self.policy {
            return;
        }
        if policy.network != self.policy.network {
            self.offerings = Offerings::default();
            self.reads.want_subnets();
        }
        self.policy = policy;
        self.replace_placement();
    }

    pub fn set_demand(&mut self, demand: Demand) {
        self.demand = demand;
    }

    pub fn set_link(&mut self, eni: &EniId, link: Link, now: Time) {
        let Some(held) = self.record.enis.get_mut(eni).filter(|held| held.link != link) else { return };
        if link == Link::Absent {
            self.reads.want_survey();
        }
        held.is_arriving &= link != Link::Ready;
        (held.link, held.link_since) = (link, now);
    }

    pub fn set_subnet_cidr(&mut self, subnet: SubnetId, cidr: Ipv4Net) {
        self.record.subnet_cidrs.insert(subnet, cidr);
    }

    /// The calls to make now. Each must be answered with [`Self::finish`].
    pub fn plan(&mut self, now: Time) -> Vec<Request> {
        self.forget_old_grants(now);
        self.plan_reads(now);
        // A stored record is enough to serve pods from, but not to change the cloud by.
        let may_change = self.policy.provisioning && self.reads.is_informed();
        if may_change {
            self.plan_shrinking(now);
        }
        let is_stuck = may_change && !self.plan_growth(now);
        if may_change {
            self.plan_transits(now);
            self.plan_upkeep(now);
        }
        self.shortage = self.find_shortage(is_stuck, now);
        self.pacing.take_planned(now)
    }

    pub fn finish(&mut self, request: Request, result: Result<Reply, CallError>, now: Time) {
        self.pacing.finished(&request, result.as_ref().err(), now);
        match &request {
            Request::Survey | Request::ListSubnets | Request::ListLeaked { .. } => {
                self.read_ended(&request, result, now)
            }
            Request::Assign { eni, batch } => self.assign_ended(&request, eni, *batch, result, now),
            Request::Unassign { eni, blocks } => self.unassign_ended(&request, eni, blocks, result, now),
            Request::Create(_) | Request::Attach { .. } | Request::Detach { .. } | Request::Delete { .. } => {
                self.transit_call_ended(&request, result, now);
            }
            Request::DeleteOnTermination { eni, .. }
            | Request::SetGroups { eni, .. }
            | Request::Tag { eni, .. } => {
                self.upkeep_ended(&request, eni, result, now);
            }
        }
        self.keep_used_cidrs();
        self.replace_placement();
    }

    /// When to call [`Self::plan`] again if nothing happens first.
    pub fn next_wake(&self, now: Time) -> Time {
        let cooled = self.record.leases.cooling.values().map(|released| *released + self.policy.cooldown);
        let at_latest = now + Duration::from_secs(1);
        self.pacing.retry_times().chain(cooled).filter(|time| *time > now).fold(at_latest, Time::min)
    }

    /// Gives the sandbox an address, or the one that it has. `None` if none is free.
    pub fn grant(&mut self, sandbox: &Sandbox, pod: &str, veth: &str, now: Time) -> Option<Grant> {
        if let Some(address) = self.record.leases.address_of(sandbox) {
            return Some(Grant { address, is_new: false });
        }
        let (eni, address) = self.next_free()?;
        let lease =
            Lease { sandbox: sandbox.clone(), pod: pod.to_owned(), veth: veth.to_owned(), eni: Some(eni) };
        self.record.leases.held.insert(address, lease);
        self.recent_grants.push_back(now);
        Some(Grant { address, is_new: true })
    }

    /// Packs pods onto the first ENI and into prefixes that are in use, so that the others can drain.
    fn next_free(&self) -> Option<(EniId, Ipv4Addr)> {
        let leases = &self.record.leases;
        self.serving().into_iter().find_map(|held| {
            let offers = held.eni.blocks.iter().filter_map(|block| {
                let address = addresses_of(*block).find(|address| leases.is_free(*address))?;
                Some((addresses_of(*block).all(|address| leases.is_free(address)), address))
            });
            offers.min().map(|(_, address)| (held.eni.id.clone(), address))
        })
    }

    /// The ENIs whose free addresses can be granted this moment.
    pub(crate) fn serving(&self) -> Vec<&Held> {
        self.fitting().into_iter().filter(|held| held.served && held.link == Link::Ready).collect()
    }

    /// Takes back a new grant that its pod was never told of.
    pub fn revoke(&mut self, address: Ipv4Addr) {
        self.record.leases.held.remove(&address);
    }

    /// Records an address that the kernel shows in use. The kernel is right where the record differs.
    pub fn adopt(&mut self, address: Ipv4Addr, mut lease: Lease, now: Time) {
        if self.record.leases.address_of(&lease.sandbox).is_some_and(|other| other != address) {
            self.release(&lease.sandbox, now);
        }
        lease.eni = self.eni_holding(address).map(|held| held.eni.id.clone());
        self.record.leases.cooling.remove(&address);
        self.record.leases.held.insert(address, lease);
    }

    pub fn release(&mut self, sandbox: &Sandbox, now: Time) -> Option<Ipv4Addr> {
        let address = self.record.leases.address_of(sandbox)?;
        self.record.leases.held.remove(&address);
        self.record.leases.cooling.insert(address, now);
        Some(address)
    }

    /// Addresses that have cooled. Each is free once the kernel has forgotten its flows: see [`Self::scrubbed`].
    pub fn take_cooled(&mut self, now: Time) -> Vec<Ipv4Addr> {
        let leases = &mut self.record.leases;
        let cooled = leases.cooling.iter().filter(|(_, released)| now >= **released + self.policy.cooldown);
        cooled.map(|(address, _)| *address).filter(|address| leases.scrubbing.insert(*address)).collect()
    }

    /// Ends a scrub. After a failed one, the addresses cool again.
    pub fn scrubbed(&mut self, addresses: &[Ipv4Addr], succeeded: bool, now: Time) {
        let leases = &mut self.record.leases;
        for address in addresses {
            leases.scrubbing.remove(address);
            if leases.cooling.remove(address).is_some() && !succeeded {
                leases.cooling.insert(*address, now + Duration::from_secs(1));
            }
        }
    }

    /// When the addresses that new pods could get will have cooled, soonest first.
    pub fn cooling_ends(&self) -> Vec<Time> {
        let serving = self.serving();
        let addresses = serving.iter().flat_map(|held| held.eni.pod_addresses());
        let released = addresses.filter_map(|address| self.record.leases.cooling.get(&address));
        let mut ends: Vec<_> = released.map(|released| *released + self.policy.cooldown).collect();
        ends.sort_unstable();
        ends
    }

    pub fn address_of(&self, sandbox: &Sandbox) -> Option<Ipv4Addr> {
        self.record.leases.address_of(sandbox)
    }

    fn eni_holding(&self, address: Ipv4Addr) -> Option<&Held> {
        self.enis().find(|held| held.eni.blocks.iter().any(|block| block.contains(&address)))
    }

    pub fn free_on(&self, held: &Held) -> usize {
        held.eni.pod_addresses().filter(|address| self.record.leases.is_free(*address)).count()
    }

    pub fn pods_on(&self, eni: &EniId) -> usize {
        self.record.leases.on(eni)
    }

    pub fn counts(&self) -> Counts {
        Counts {
            assigned: self.record.leases.held.len(),
            free: self.serving().into_iter().map(|held| self.free_on(held)).sum(),
            cooling: self.record.leases.cooling.len(),
        }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn enis(&self) -> impl Iterator<Item = &Held> {
        self.record.enis.values()
    }

    pub fn leases(&self) -> &BTreeMap<Ipv4Addr, Lease> {
        &self.record.leases.held
    }

    pub fn subnet_cidr(&self, subnet: &SubnetId) -> Option<Ipv4Net> {
        self.record.subnet_cidrs.get(subnet).copied()
    }

    pub fn marks(&self, now: Time) -> impl Iterator<Item = (&Scope, &Mark)> {
        self.offerings.marks(now)
    }

    /// The actions that are throttled, denied or unanswered, each with its last error.
    pub fn faults(&self) -> impl Iterator<Item = (Action, &CallError)> {
        self.pacing.faults()
    }
}
