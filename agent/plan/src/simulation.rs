//! Simulates one node's pool in virtual time, against an EC2 that fulfils every request at once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_ipam::{Demand, Instance, Ipam, Link, Placement, Record, TrunkState};
use eniac_model::ec2::{Action, Batch, BlockKind, Reply, Request};
use eniac_model::{
    Attachment, AttachmentId, Eni, EniId, EniKind, IdleTimeouts, Lease, Limits, Mac, Network, PoolConfig,
    Slot, SubnetId, Tags, Time,
};
use ipnet::{Ipv4Net, Ipv6Net};

use crate::layout::Interface;

/// How long to simulate after the pods arrive. This is long enough for the pool to release the spare addresses that
/// it took for the burst.
const CONVERGENCE_TIME: Duration = Duration::from_secs(120);
/// How long to simulate before the pods arrive, so that the pool has its first addresses.
const BOOT_TIME: Duration = Duration::from_secs(10);

pub(crate) fn node_subnet() -> SubnetId {
    SubnetId("nodes".into())
}

pub(crate) fn pod_subnet() -> SubnetId {
    SubnetId("pods".into())
}

/// What a node uses in one subnet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SubnetUsage {
    /// The number of ENIs. Each ENI has its own address, which no pod gets.
    pub enis: u64,
    pub singles: u64,
    pub prefixes: u64,
}

impl SubnetUsage {
    pub fn for_pods(self) -> u64 {
        self.singles + self.prefixes * BlockKind::Prefix.addresses() as u64
    }

    pub fn addresses(self) -> u64 {
        self.enis + self.for_pods()
    }
}

pub(crate) struct Simulation {
    pub ipam: Ipam,
    /// The number of calls of each action that were made before the last pod had its address.
    pub calls: BTreeMap<Action, u64>,
    /// The largest number of addresses that the node has held in each subnet.
    pub peaks: BTreeMap<SubnetId, u64>,
    enis: BTreeMap<EniId, (Eni, Option<Attachment>)>,
    now: Time,
    serial: u32,
    waiting: usize,
}

impl Simulation {
    /// Returns once the node would be Ready.
    pub fn boot(limits: Limits, config: PoolConfig, interfaces: &[Interface]) -> Self {
        let instance = Instance { id: "i-plan".into(), zone: String::new() };
        // The start is arbitrary, but far from 0, which ipam treats as long ago.
        let now = Time(1 << 40);
        let mut node = Self {
            ipam: Ipam::new(instance, limits, config, Record::default(), 0, now),
            calls: BTreeMap::new(),
            peaks: BTreeMap::new(),
            enis: BTreeMap::new(),
            now,
            serial: 0,
            waiting: 0,
        };
        for interface in interfaces {
            node.add_attached_eni(*interface);
        }
        node.run(BOOT_TIME);
        node
    }

    /// Starts all pods at once, which makes the pool take the most addresses.
    pub fn start_pods(&mut self, pods: usize) {
        self.waiting = pods;
        self.run(CONVERGENCE_TIME);
    }

    /// Binds a pod of each of `count` teams to the node, and returns how many teams then have an ENI.
    pub fn start_teams(&mut self, count: usize) -> usize {
        let teams = (0..count).map(|number| number.to_string());
        let network = Network::Custom { subnets: vec![SubnetId("teams".into())], groups: BTreeSet::new() };
        let eniconfigs = teams.clone().map(|team| (team, network.clone())).collect();
        self.ipam.set_config(PoolConfig { eniconfigs, ..self.ipam.config().clone() });
        self.ipam
            .set_team_demand(teams.map(|team| (team, Demand { expected: 1, ..Demand::default() })).collect());
        self.run(BOOT_TIME);
        self.ipam.teams().filter(|team| team.own_enis().next().is_some()).count()
    }

    pub fn usage(&self, subnet: &SubnetId) -> SubnetUsage {
        let mut usage = SubnetUsage::default();
        for (eni, _) in self.enis.values().filter(|(eni, _)| eni.subnet == *subnet) {
            let singles = eni.blocks.iter().filter(|block| block.prefix_len() == 32).count() as u64;
            usage.enis += u64::from(eni.address.is_some());
            usage.singles += singles;
            usage.prefixes += eni.blocks.len() as u64 - singles;
        }
        usage
    }

    pub fn eni_count(&self) -> u64 {
        self.enis.len() as u64
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            let was_busy = self.reconcile();
            // Larger steps make idle periods cheap to simulate.
            self.now = self.now + Duration::from_millis(if was_busy { 100 } else { 2000 });
        }
    }

    /// Runs one reconcile pass, and returns whether it made any EC2 call.
    fn reconcile(&mut self) -> bool {
        let linked = self.enis.values().filter(|(eni, _)| eni.address.is_some());
        for (eni, _) in linked {
            self.ipam.set_link(&eni.id, Link::Ready, self.now);
        }
        while self.waiting > 0
            && self.ipam.grant(Lease::placeholder(self.waiting), Placement::default(), self.now).is_some()
        {
            self.waiting -= 1;
        }
        self.ipam.set_demand(Demand { waiting: self.waiting, expected: self.waiting, ..Demand::default() });

        let requests = self.ipam.plan(self.now);
        let was_busy = !requests.is_empty();
        for request in requests {
            if self.waiting > 0 || self.ipam.leases().is_empty() {
                *self.calls.entry(request.action()).or_default() += 1;
            }
            let reply = self.handle_request(&request);
            self.ipam.finish(request, Ok(reply), self.now);
        }
        if let TrunkState::LeftToController(slot) = self.ipam.trunk_state(self.now)
            && self.enis.values().all(|(eni, _)| eni.kind != EniKind::Trunk)
        {
            self.add_attached_eni(Interface { slot, kind: EniKind::Trunk, is_for_pods: true });
            self.ipam.refresh_enis();
        }
        for subnet in [node_subnet(), pod_subnet()] {
            let held = self.usage(&subnet).addresses();
            self.peaks.entry(subnet).and_modify(|peak| *peak = held.max(*peak)).or_insert(held);
        }
        was_busy
    }

    fn handle_request(&mut self, request: &Request) -> Reply {
        match request.clone() {
            Request::DescribeEnis => {
                let attached =
                    self.enis.values().filter_map(|(eni, attached)| Some((eni.clone(), attached.clone()?)));
                return Reply::Enis(attached.collect());
            }
            Request::ListSubnets => return Reply::Subnets(Vec::new()),
            Request::ListLeaked { .. } => return Reply::Leaked(Vec::new()),
            Request::Create(new) => {
                let empty =
                    self.create(if new.is_trunk { EniKind::Trunk } else { EniKind::Interface }, new.subnet);
                let blocks = self.allocate(new.batch);
                let ipv6_prefixes = new.with_ipv6_prefix.then(|| self.next_prefix()).into_iter().collect();
                let eni =
                    Eni { blocks, ipv6_prefixes, description: new.description, tags: new.tags, ..empty };
                self.enis.insert(eni.id.clone(), (eni.clone(), None));
                return Reply::Created(Box::new(eni));
            }
            Request::Attach { eni, slot } => {
                self.enis.entry(eni).and_modify(|(_, attached)| *attached = Some(attachment(slot)));
                return Reply::Attached(attachment(slot).id);
            }
            Request::Assign { eni, batch } => {
                let blocks = self.allocate(batch);
                self.enis.entry(eni).and_modify(|(eni, _)| eni.blocks.extend(&blocks));
                return Reply::Assigned(blocks);
            }
            Request::AssignIpv6 { eni } => {
                let prefix = self.next_prefix();
                self.enis.entry(eni).and_modify(|(eni, _)| eni.ipv6_prefixes.extend([prefix]));
                return Reply::Delegated(prefix);
            }
            Request::Unassign { eni, blocks } => {
                self.enis
                    .entry(eni)
                    .and_modify(|(eni, _)| eni.blocks.retain(|block| !blocks.contains(block)));
            }
            Request::Tag { eni, tags } => {
                self.enis.entry(eni).and_modify(|(eni, _)| eni.tags.extend(tags));
            }
            Request::Detach { eni, .. } | Request::Delete { eni } => {
                self.enis.remove(&eni);
            }
            Request::AssignIpv6Address { eni } => {
                let address = self.next_prefix().addr();
                self.enis.entry(eni).and_modify(|(eni, _)| eni.ipv6_address = Some(address));
                return Reply::AssignedIpv6Address(address);
            }
            Request::DeleteOnTermination { .. } | Request::SetGroups { .. } | Request::Grant { .. } => {}
        }
        Reply::Done
    }

    /// Adds an ENI that something other than eniac attaches: the launcher or the resource controller.
    fn add_attached_eni(&mut self, Interface { slot, kind, is_for_pods }: Interface) {
        let is_in_pod_subnet = is_for_pods && matches!(self.ipam.config().network, Network::Custom { .. });
        let eni = self.create(kind, if is_in_pod_subnet { pod_subnet() } else { node_subnet() });
        self.enis.insert(eni.id.clone(), (eni, Some(attachment(slot))));
    }

    fn create(&mut self, kind: EniKind, subnet: SubnetId) -> Eni {
        let address = self.next_address();
        let [a, b, c, d] = address.octets();
        Eni {
            id: EniId(address.to_string()),
            kind,
            mac: Mac([2, 0, a, b, c, d]),
            subnet,
            groups: BTreeSet::new(),
            description: String::new(),
            tags: Tags::new(),
            idle_timeouts: IdleTimeouts::default(),
            address: (kind != EniKind::EfaOnly).then_some(address),
            blocks: BTreeSet::new(),
            ipv6_address: None,
            ipv6_prefixes: BTreeSet::new(),
        }
    }

    fn allocate(&mut self, batch: Batch) -> BTreeSet<Ipv4Net> {
        let length = if batch.kind == BlockKind::Prefix { 28 } else { 32 };
        (0..batch.count).map(|_| Ipv4Net::new_assert(self.next_address(), length)).collect()
    }

    fn next_prefix(&mut self) -> Ipv6Net {
        // Shifting a unique number past the 48 host bits gives a unique /80.
        Ipv6Net::new_assert((u128::from(self.next_address().to_bits()) << 48).into(), 80)
    }

    /// Returns an unused address that is aligned to a /28, so that it can also start a prefix.
    fn next_address(&mut self) -> Ipv4Addr {
        self.serial += 1;
        Ipv4Addr::from_bits(self.serial << 4)
    }
}

fn attachment(slot: Slot) -> Attachment {
    Attachment { id: AttachmentId(slot.to_string()), slot, delete_on_termination: true }
}
