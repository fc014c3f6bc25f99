//! A model of one node. It calls `Ipam` in the same order as the agent does, and checks invariants after each reconcile
//! pass.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_ipam::*;
use eniac_model::ec2::{Failure, Request};
use eniac_model::{Cards, Lease, Network, PoolConfig, PoolId, Sandbox, Slot, Time, tag};

use super::ZONE;
use super::cloud::{Cloud, Nic, NodeBinding};

pub struct Call {
    pub at: Time,
    pub request: Request,
    /// `None` while the call is in flight, or if it succeeded.
    pub failure: Option<Failure>,
    pub is_in_flight: bool,
}

pub struct Node {
    pub index: usize,
    pub ipam: Ipam,
    /// The number of restarts. A reply reaches only the process that made the call.
    pub run: u32,
    /// When the node's next reconcile pass is due.
    pub wake: Time,
    pub pods: BTreeMap<u32, Ipv4Addr>,
    /// Each pod whose ADD is waiting, with the time at which the ADD began.
    pub waiting: VecDeque<(u32, Time)>,
    /// The number of pods that are scheduled to the node and have not started.
    pub expected: usize,
    /// The cards of each pod that needs specific cards.
    pub placed: BTreeMap<u32, Cards>,
    pub striped: BTreeSet<u32>,
    /// The ENIConfig of each pod that is not in the default pool.
    pub teams: BTreeMap<u32, &'static str>,
    /// How long an ADD may wait. With `None`, no ADD is ever refused.
    pub add_timeout: Option<Duration>,
    pub refused: usize,
    pub last_grant: Time,
    pub ready_at: Option<Time>,
    pub calls: Vec<Call>,
    released: BTreeMap<Ipv4Addr, Time>,
}

pub fn sandbox(pod: u32) -> Sandbox {
    Sandbox { container_id: pod.to_string(), interface: "eth0".into() }
}

fn start(index: usize, config: PoolConfig, record: Record, cloud: &mut Cloud, now: Time) -> Ipam {
    let instance = Instance { id: format!("i-{index}"), zone: ZONE.into() };
    Ipam::new(instance, cloud.limits.clone(), config, record, cloud.random.u64(..), now)
}

impl Node {
    pub fn new(config: PoolConfig, cloud: &mut Cloud, now: Time) -> Self {
        let index = cloud.launch();
        Self {
            index,
            ipam: start(index, config, Record::default(), cloud, now),
            run: 0,
            wake: now,
            pods: BTreeMap::new(),
            waiting: VecDeque::new(),
            expected: 0,
            placed: BTreeMap::new(),
            striped: BTreeSet::new(),
            teams: BTreeMap::new(),
            add_timeout: Some(Duration::from_secs(60)),
            refused: 0,
            last_grant: now,
            ready_at: None,
            calls: Vec::new(),
            released: BTreeMap::new(),
        }
    }

    /// Restarts the agent. Each reconcile pass ends by storing the record, so between passes the stored record is
    /// current.
    pub fn restart(&mut self, cloud: &mut Cloud, now: Time) {
        let stored = serde_json::to_string(self.ipam.record()).expect("a record can be written");
        let record = serde_json::from_str(&stored).expect("a record can be read");
        self.ipam = start(self.index, self.ipam.config().clone(), record, cloud, now);
        self.run += 1;
    }

    pub fn delete(&mut self, pod: u32, now: Time) {
        let address = self.pods.remove(&pod);
        assert_eq!(self.ipam.release(&sandbox(pod), now), address);
        if let Some(address) = address {
            self.released.insert(address, now);
        }
    }

    pub fn pool_of(&self, pod: u32) -> PoolId<'static> {
        PoolId::of_team(self.teams.get(&pod).copied())
    }

    pub fn reconcile(&mut self, cloud: &Cloud, now: Time) -> Vec<Request> {
        for id in self.ipam.enis().map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
            let is_up = cloud
                .attached_to(self.index)
                .any(|(nic, binding)| nic.eni.id == id && nic.eni.address.is_some() && binding.has_link(now));
            self.ipam.set_link(&id, if is_up { Link::Ready } else { Link::Absent }, now);
        }
        let mut demands = BTreeMap::<PoolId<'_>, Demand>::new();
        for (pod, since) in std::mem::take(&mut self.waiting) {
            let pool = self.pool_of(pod);
            let demand = demands.entry(pool).or_default();
            let cards = self.placed.get(&pod);
            let striped = self.striped.contains(&pod);
            let lease = Lease {
                sandbox: sandbox(pod),
                pod: "ns/pod".into(),
                veth: "veth".into(),
                eni: None,
                striped,
                branch: None,
                ipv6: None,
            };
            // As in the agent, a pod waits up to five seconds for the least loaded bandwidth group.
            let placement = Placement { pool, cards, can_wait: now.since(since) < Duration::from_secs(5) };
            // If one pod gets no address, the next pod that needs the same cards gets none either.
            let waiting =
                cards.map_or(&mut demand.waiting, |cards| demand.placed.entry(cards.clone()).or_default());
            let grant = if *waiting == 0 { self.ipam.grant(lease, placement, now) } else { None };
            let Some(grant) = grant else {
                *waiting += 1;
                self.waiting.push_back((pod, since));
                continue;
            };
            self.check_grant(grant.address, pool, cloud, now);
            self.pods.insert(pod, grant.address);
            self.expected = self.expected.saturating_sub((pool == PoolId::Default).into());
            self.last_grant = now;
        }
        let demand = demands.remove(&PoolId::Default).unwrap_or_default();
        self.ipam.set_demand(Demand { expected: self.expected, ..demand });
        let of_teams = demands.into_iter().filter_map(|(pool, demand)| Some((pool.team()?.into(), demand)));
        self.ipam.set_team_demand(of_teams.collect());
        let calls = self.ipam.plan(now);
        assert!(self.ipam.config().provisioning || calls.iter().all(|call| !call.action().mutates()));
        self.refuse_unservable_adds(now);
        if self.ready_at.is_none() && self.ipam.default_pool().counts().free > 0 {
            self.ready_at = Some(now);
        }
        self.check_pods(cloud, now);
        calls
    }

    fn refuse_unservable_adds(&mut self, now: Time) {
        let Some(add_timeout) = self.add_timeout.filter(|_| !self.waiting.is_empty()) else { return };
        let before = self.waiting.len();
        let mut supplies = BTreeMap::new();
        self.waiting.retain(|(pod, since)| {
            let pool = self.ipam.pool(PoolId::of_team(self.teams.get(pod).copied()));
            let (expected, cooling) = supplies.entry(pool.id).or_insert_with(|| {
                (pool.expected_addresses(now), pool.cooling_ends().into_iter().peekable())
            });
            let deadline = *since + add_timeout;
            let stays = now < deadline && (*expected > 0 || cooling.next_if(|end| *end < deadline).is_some());
            *expected = expected.saturating_sub(stays.into());
            stays
        });
        self.refused += before - self.waiting.len();
    }

    fn eni_holding<'a>(&self, address: Ipv4Addr, cloud: &'a Cloud) -> Option<(&'a Nic, &'a NodeBinding)> {
        let families = self.ipam.config().families;
        let ipv6 = self.ipam.leases()[&address].ipv6;
        cloud.attached_to(self.index).find(|(Nic { eni, .. }, _)| {
            let has_ipv4 = eni.blocks.iter().any(|block| block.contains(&address));
            let has_ipv6 =
                eni.ipv6_prefixes.iter().any(|prefix| ipv6.is_some_and(|address| prefix.contains(&address)));
            (has_ipv4 || !families.has_ipv4()) && (has_ipv6 || !families.has_ipv6())
        })
    }

    /// Whether new pods may have addresses on an ENI, according to the cloud's real state.
    pub fn is_eligible(&self, nic: &Nic, binding: &NodeBinding, cloud: &Cloud) -> bool {
        let is_primary = |binding: &NodeBinding| binding.attachment.slot == Slot::PRIMARY;
        let primary =
            &cloud.attached_to(self.index).find(|(_, binding)| is_primary(binding)).expect("a primary").0.eni;
        let role = cloud.nets[&nic.eni.subnet].subnet.tags.get(tag::SUBNET_ROLE);
        let config = self.ipam.config();
        let network = match PoolId::of_tags(&nic.eni.tags) {
            PoolId::Default => &config.network,
            PoolId::Team(name) => config.eniconfigs.get(name).unwrap_or(&Network::Unknown),
        };
        !nic.is_off_limits
            && !config.reserved.contains(&binding.attachment.slot.card)
            && match network {
                Network::Unknown => false,
                Network::Node { discovery } => {
                    let role = role.filter(|role| *discovery || *role == "0");
                    nic.eni.groups == primary.groups
                        && role.map_or(nic.eni.subnet == primary.subnet, |role| role != "0")
                }
                Network::Custom { subnets, groups } => {
                    !is_primary(binding)
                        && subnets.contains(&nic.eni.subnet)
                        && nic.eni.groups == *if groups.is_empty() { &primary.groups } else { groups }
                }
            }
    }

    fn check_grant(&self, address: Ipv4Addr, pool: PoolId<'_>, cloud: &Cloud, now: Time) {
        assert!(self.pods.values().all(|other| *other != address), "{address} has two owners");
        let cooled = self.released.get(&address).map(|at| *at + self.ipam.config().cooldown);
        assert!(cooled.is_none_or(|at| at <= now), "{address} was granted while cooling");
        let Some((nic, binding)) = self.eni_holding(address, cloud) else {
            panic!("{address} is not this node's")
        };
        assert!(binding.has_link(now), "{address} was granted with no link");
        assert_eq!(PoolId::of_tags(&nic.eni.tags), pool, "{address} was granted in another pool");
        assert!(
            self.is_eligible(nic, binding, cloud),
            "{address} was granted on the ineligible ENI {:?}",
            nic.eni
        );
        for call in self.calls.iter().filter(|call| call.is_in_flight) {
            let is_leaving = match &call.request {
                Request::Unassign { eni, blocks } => {
                    *eni == nic.eni.id && blocks.iter().any(|block| block.contains(&address))
                }
                Request::Detach { eni, .. } => *eni == nic.eni.id,
                _ => false,
            };
            assert!(!is_leaving, "{address} was granted during a call to {}", call.request);
        }
    }

    fn check_pods(&self, cloud: &Cloud, now: Time) {
        assert_eq!(self.ipam.leases().len(), self.pods.len());
        let mut ipv6 = BTreeSet::new();
        assert!(
            self.ipam.leases().values().filter_map(|lease| lease.ipv6).all(|address| ipv6.insert(address))
        );
        for (pod, address) in &self.pods {
            let Some((nic, _)) =
                self.eni_holding(*address, cloud).filter(|(_, binding)| binding.has_link(now))
            else {
                panic!("{address} was taken from its pod")
            };
            assert_eq!(self.ipam.leases()[address].eni.as_ref(), Some(&nic.eni.id), "the ENI of {address}");
            assert_eq!(
                self.ipam.pool_of(&self.ipam.leases()[address]),
                self.pool_of(*pod),
                "the pool of {address}"
            );
        }
    }
}
