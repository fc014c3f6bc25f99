//! The state of the modelled EC2: subnets, instances, ENIs, and the earlier states that stale reads return.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use eniac_model::ec2::{Action, Batch, BlockKind, Failure, NewEni};
use eniac_model::{
    Attachment, AttachmentId, Eni, EniId, EniKind, IdleTimeouts, Limits, Mac, Slot, Subnet, SubnetId, Tags,
    Time,
};
use ipnet::{Ipv4Net, Ipv6Net};

use super::{NODE, ZONE, groups, subnet};

/// How long after an attachment the ENI's link appears on the node.
const LINK_DELAY: Duration = Duration::from_millis(1200);

#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// A listing shows the state at a random moment up to this long ago, so it can be older than the previous
    /// listing.
    pub lag_ms: u64,
    /// How long EC2 answers NotFound for a new ENI.
    pub not_found_ms: u64,
    /// The percentage of calls that take effect but whose reply is lost.
    pub lost: u8,
    /// The percentage of calls that fail with no effect.
    pub failed: u8,
    /// The percentage of ENI listings that are empty.
    pub empty: u8,
    /// The percentage of assignments that are granted only in part.
    pub partial: u8,
    /// The percentage of attachments that never get a link.
    pub linkless: u8,
    /// Every call of each of these actions fails in the given way, with no effect.
    pub failing: BTreeMap<Action, Failure>,
    /// The next call of each of these actions takes effect, but its reply is lost.
    pub lose_next: BTreeSet<Action>,
    pub refusing_cards: BTreeSet<u16>,
    pub refuses_trunks: bool,
    /// Whether IAM allows creating and deleting only ENIs that have the cluster's tag.
    pub requires_cluster_tag: bool,
    /// Whether IAM denies creating ENIs in the teams' subnets.
    pub denies_teams: bool,
}

/// An ENI's attachment to a node, with the times at which its link appears and its detachment completes.
#[derive(Clone, Debug)]
pub struct NodeBinding {
    pub node: usize,
    pub attachment: Attachment,
    pub link_at: Option<Time>,
    pub gone_at: Option<Time>,
}

/// An ENI, with what only the model knows about it.
#[derive(Clone, Debug)]
pub struct Nic {
    pub eni: Eni,
    pub binding: Option<NodeBinding>,
    pub created_at: Time,
    pub visible_at: Time,
    /// Whether an agent created the ENI, and may therefore detach and delete it.
    pub is_created_by_agent: bool,
    /// If true, any call that names the ENI fails the test.
    pub is_off_limits: bool,
}

pub struct SubnetState {
    pub subnet: Subnet,
    pub free: BTreeSet<Ipv4Addr>,
    /// Whether other users of the subnet hold an address in every /28, so that no prefix is free.
    pub is_fragmented: bool,
}

pub type Listing = Vec<(Eni, Attachment)>;

pub struct Cloud {
    pub limits: Limits,
    pub nets: BTreeMap<SubnetId, SubnetState>,
    pub nics: BTreeMap<EniId, Nic>,
    pub faults: Faults,
    pub random: fastrand::Rng,
    /// The request and the ENI of each client token that CreateNetworkInterface has accepted.
    pub(super) tokens: BTreeMap<String, (NewEni, Eni)>,
    /// Each action's token bucket: its level in thousandths of a token, and when the level was last updated.
    pub(super) buckets: BTreeMap<Action, (u64, Time)>,
    /// For each node, every state that its ENIs have been in.
    pub(super) history: Vec<Vec<(Time, Listing)>>,
    attached: Vec<BTreeSet<EniId>>,
    pub(super) detaching: Vec<(Time, EniId)>,
    serial: u32,
}

pub fn addresses(block: Ipv4Net) -> impl Iterator<Item = Ipv4Addr> {
    (block.network().to_bits()..=block.broadcast().to_bits()).map(Ipv4Addr::from_bits)
}

impl Cloud {
    pub fn new(limits: Limits, seed: u64) -> Self {
        Self {
            limits,
            nets: BTreeMap::new(),
            nics: BTreeMap::new(),
            faults: Faults::default(),
            random: fastrand::Rng::with_seed(seed),
            tokens: BTreeMap::new(),
            buckets: BTreeMap::new(),
            history: Vec::new(),
            attached: Vec::new(),
            detaching: Vec::new(),
            serial: 0,
        }
    }

    pub fn add_subnet(&mut self, name: &str, prefix_len: u8) -> &mut Subnet {
        let base = Ipv4Addr::new(10, self.nets.len() as u8, 0, 0);
        let cidr = Ipv4Net::new(base, prefix_len).expect("a valid length");
        // AWS reserves the first four addresses and the last address of a subnet.
        let free = addresses(cidr).skip(4).filter(|address| *address != cidr.broadcast()).collect();
        let subnet = Subnet {
            id: subnet(name),
            cidr,
            zone: ZONE.into(),
            free_addresses: 0,
            tags: Tags::new(),
            ipv6_cidrs: vec!["2001:db8::/64".parse().expect("a valid range")],
        };
        let net = SubnetState { subnet, free, is_fragmented: false };
        &mut self.nets.entry(net.subnet.id.clone()).or_insert(net).subnet
    }

    pub fn net(&mut self, name: &str) -> &mut SubnetState {
        self.nets.get_mut(&subnet(name)).expect("a known subnet")
    }

    /// Lets other users of the subnet take all but `left` addresses. Returns the addresses that they took.
    pub fn exhaust_subnet(&mut self, name: &str, left: usize) -> Vec<Ipv4Addr> {
        let free = &mut self.net(name).free;
        (left..free.len()).filter_map(|_| free.pop_last()).collect()
    }

    /// Adds a node with its primary ENI, and returns the node's index.
    pub fn launch(&mut self) -> usize {
        self.history.push(Vec::new());
        self.attached.push(BTreeSet::new());
        let node = self.history.len() - 1;
        self.add_attached_eni(node, Slot::PRIMARY, NODE, 0, |_| {});
        node
    }

    /// Adds an ENI that someone else attached long ago, with `count` single addresses in the subnet named `net`.
    pub fn add_attached_eni(
        &mut self,
        node: usize,
        slot: Slot,
        net: &str,
        count: usize,
        edit: impl FnOnce(&mut Nic),
    ) -> EniId {
        let id = self
            .create_eni(&subnet(net), Batch { kind: BlockKind::Single, count })
            .expect("room in the subnet");
        edit(self.nic(&id));
        self.record_attachment(&id, node, slot, Time(0));
        self.record_history(node, Time(0));
        id
    }

    pub fn nic(&mut self, id: &EniId) -> &mut Nic {
        self.nics.get_mut(id).expect("a known ENI")
    }

    pub fn create_eni(&mut self, subnet: &SubnetId, batch: Batch) -> Option<EniId> {
        let address = self.nets.get_mut(subnet)?.free.pop_first()?;
        let Some(blocks) = self.allocate(subnet, batch) else {
            self.nets.get_mut(subnet)?.free.insert(address);
            return None;
        };
        self.serial += 1;
        let [a, b, c, d] = self.serial.to_be_bytes();
        let id = EniId(format!("eni-{:05}", self.serial));
        let eni = Eni {
            id: id.clone(),
            kind: EniKind::Interface,
            mac: Mac([2, 0, a, b, c, d]),
            subnet: subnet.clone(),
            groups: groups(&["node"]),
            description: String::new(),
            tags: Tags::new(),
            idle_timeouts: IdleTimeouts::default(),
            address: Some(address),
            blocks,
            ipv6_address: None,
            ipv6_prefixes: BTreeSet::new(),
        };
        let long_ago = Time(0);
        let nic = Nic {
            eni,
            binding: None,
            created_at: long_ago,
            visible_at: long_ago,
            is_created_by_agent: false,
            is_off_limits: false,
        };
        self.nics.insert(id.clone(), nic);
        Some(id)
    }

    /// Allocates the whole batch or nothing. The lowest addresses go first, so that an address that was just released
    /// is reused.
    pub(super) fn allocate(&mut self, subnet: &SubnetId, batch: Batch) -> Option<BTreeSet<Ipv4Net>> {
        let net = self.nets.get_mut(subnet)?;
        let length = if batch.kind == BlockKind::Prefix { 28 } else { 32 };
        let blocks: BTreeSet<_> = (net.free.iter())
            .filter_map(|address| Ipv4Net::new(*address, length).ok())
            .filter(|block| block.addr() == block.network() && (length == 32 || !net.is_fragmented))
            .filter(|block| addresses(*block).all(|address| net.free.contains(&address)))
            .take(batch.count)
            .collect();
        if blocks.len() < batch.count {
            return None;
        }
        for address in blocks.iter().flat_map(|block| addresses(*block)) {
            net.free.remove(&address);
        }
        Some(blocks)
    }

    pub fn assign_ipv6_prefix(&mut self, id: &EniId) -> Ipv6Net {
        self.serial += 1;
        let prefix = Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, self.serial as u16, 0, 0, 0), 80);
        self.nic(id).eni.ipv6_prefixes.insert(prefix);
        prefix
    }

    pub(super) fn reclaim(&mut self, subnet: &SubnetId, addresses: impl Iterator<Item = Ipv4Addr>) {
        self.nets.get_mut(subnet).expect("a known subnet").free.extend(addresses);
    }

    pub fn delete(&mut self, id: &EniId) {
        let Nic { eni, .. } = self.nics.remove(id).expect("a known ENI");
        self.reclaim(&eni.subnet, eni.pod_addresses().chain(eni.address));
    }

    pub(super) fn record_attachment(
        &mut self,
        eni: &EniId,
        node: usize,
        slot: Slot,
        now: Time,
    ) -> AttachmentId {
        self.serial += 1;
        let id = AttachmentId(format!("attach-{}", self.serial));
        let link_at = (!self.chance(self.faults.linkless)).then_some(now + LINK_DELAY);
        let attachment = Attachment { id: id.clone(), slot, delete_on_termination: false };
        self.nic(eni).binding = Some(NodeBinding { node, attachment, link_at, gone_at: None });
        self.attached[node].insert(eni.clone());
        id
    }

    pub(super) fn finish_detaching(&mut self, now: Time) {
        for (at, id) in self.detaching.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
            let binding = self.nic(&id).binding.take().expect("an attached ENI");
            self.attached[binding.node].remove(&id);
            self.record_history(binding.node, at);
        }
    }

    pub fn attached_to(&self, node: usize) -> impl Iterator<Item = (&Nic, &NodeBinding)> {
        self.attached[node].iter().filter_map(|id| Some((&self.nics[id], self.nics[id].binding.as_ref()?)))
    }

    /// Call this after each change to a node's ENIs, or no listing will show the change.
    pub fn record_history(&mut self, node: usize, now: Time) {
        let listing = self
            .attached_to(node)
            .map(|(nic, binding)| (nic.eni.clone(), binding.attachment.clone()))
            .collect();
        self.history[node].push((now, listing));
    }

    pub(super) fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(0..100) < percent
    }
}

impl NodeBinding {
    pub fn has_link(&self, now: Time) -> bool {
        self.gone_at.is_none() && self.link_at.is_some_and(|at| at <= now)
    }
}
