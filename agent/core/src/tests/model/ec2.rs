//! A model of EC2 that always answers and is never stale. The model in ipam's tests covers throttling, stale listings
//! and lost replies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use eniac_model::ec2::{Batch, CallError, Failure, Reply, Request};
use eniac_model::{
    Attachment, AttachmentId, Eni, EniId, EniKind, GroupId, IdleTimeouts, Mac, Slot, Subnet, SubnetId, Tags,
};
use ipnet::Ipv4Net;

pub const ZONE: &str = "zone-a";
pub const ADDRESSES_PER_ENI: usize = 10;
pub const SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 24);
/// AWS reserves the first four addresses of a subnet, and `Ipv4Net::hosts` leaves out only one of them.
const RESERVED_HOSTS: usize = 3;

pub struct Ec2 {
    enis: BTreeMap<EniId, (Eni, Option<Attachment>)>,
    free: BTreeSet<Ipv4Addr>,
    /// The ENI that each client token has created.
    tokens: BTreeMap<String, Eni>,
    last_id: u16,
}

impl Ec2 {
    /// Returns an EC2 with one instance, which has only its primary ENI.
    pub fn new() -> Self {
        let free = SUBNET.hosts().skip(RESERVED_HOSTS).collect();
        let mut ec2 = Self { enis: BTreeMap::new(), free, tokens: BTreeMap::new(), last_id: 0 };
        let primary = ec2.new_eni();
        ec2.enis.insert(primary.id.clone(), (primary.clone(), None));
        ec2.call(&Request::Attach { eni: primary.id, slot: Slot::PRIMARY }).expect("the slot is free");
        ec2
    }

    pub fn attach_efa(&mut self, card: u16) {
        let eni = Eni { kind: EniKind::EfaOnly, address: None, ..self.new_eni() };
        self.enis.insert(eni.id.clone(), (eni.clone(), None));
        self.call(&Request::Attach { eni: eni.id, slot: Slot::new(card, 1) }).expect("the slot is free");
    }

    pub fn card_of(&self, eni: &EniId) -> u16 {
        self.enis[eni].1.as_ref().expect("the ENI is attached").slot.card.0
    }

    pub fn attached(&self) -> impl Iterator<Item = &Eni> {
        self.enis.values().filter(|(_, attachment)| attachment.is_some()).map(|(eni, _)| eni)
    }

    pub fn detached_count(&self) -> usize {
        self.enis.len() - self.attached().count()
    }

    /// Returns the addresses that the instance holds for pods.
    pub fn pod_addresses(&self) -> BTreeSet<Ipv4Addr> {
        self.attached().flat_map(Eni::pod_addresses).collect()
    }

    pub fn call(&mut self, request: &Request) -> Result<Reply, CallError> {
        match request {
            Request::DescribeEnis => {
                let attached =
                    self.enis.values().cloned().filter_map(|(eni, attachment)| Some((eni, attachment?)));
                return Ok(Reply::Enis(attached.collect()));
            }
            Request::ListSubnets => return Ok(Reply::Subnets(vec![self.subnet()])),
            Request::ListLeaked { .. } => return Ok(Reply::Leaked(Default::default())),
            Request::Create(new) => {
                if !self.tokens.contains_key(&new.token) {
                    let mut eni = self.new_eni();
                    eni.description.clone_from(&new.description);
                    eni.tags.clone_from(&new.tags);
                    eni.groups.clone_from(&new.groups);
                    eni.blocks = self.allocate(new.batch);
                    self.enis.insert(eni.id.clone(), (eni.clone(), None));
                    self.tokens.insert(new.token.clone(), eni);
                }
                return Ok(Reply::Created(Box::new(self.tokens[&new.token].clone())));
            }
            Request::Attach { eni, slot } => {
                let is_taken = self
                    .enis
                    .values()
                    .flat_map(|(_, attachment)| attachment)
                    .any(|other| other.slot == *slot);
                require(self.find(eni)?.1.is_none(), Failure::InUse)?;
                require(!is_taken, Failure::SlotTaken)?;
                let id = AttachmentId(format!("attach-{eni}"));
                self.find(eni)?.1 =
                    Some(Attachment { id: id.clone(), slot: *slot, delete_on_termination: false });
                return Ok(Reply::Attached(id));
            }
            Request::Assign { eni, batch } => {
                let count = 1 + self.find(eni)?.0.blocks.len() + batch.count;
                require(count <= ADDRESSES_PER_ENI, Failure::Refused)?;
                let blocks = self.allocate(*batch);
                self.find(eni)?.0.blocks.extend(&blocks);
                return Ok(Reply::Assigned(blocks));
            }
            Request::Unassign { eni, blocks } => {
                let assigned = &mut self.find(eni)?.0.blocks;
                require(blocks.is_subset(assigned), Failure::Refused)?;
                assigned.retain(|block| !blocks.contains(block));
                self.free.extend(blocks.iter().map(Ipv4Net::addr));
            }
            Request::DeleteOnTermination { eni, .. } => {
                let attachment = self.find(eni)?.1.as_mut().ok_or_else(|| error(Failure::NotFound))?;
                attachment.delete_on_termination = true;
            }
            Request::Tag { eni, tags } => self.find(eni)?.0.tags.extend(tags.clone()),
            Request::Detach { eni, .. } => require(self.find(eni)?.1.take().is_some(), Failure::NotFound)?,
            Request::Delete { eni } => {
                let (eni, attachment) = self.find(eni)?.clone();
                require(attachment.is_none(), Failure::InUse)?;
                self.free.extend(eni.pod_addresses().chain(eni.address));
                self.enis.remove(&eni.id);
            }
            other => panic!("a node with IPv4 alone and no trunk has no reason to {other}"),
        }
        Ok(Reply::Done)
    }

    fn subnet(&self) -> Subnet {
        Subnet {
            id: SubnetId("subnet-1".into()),
            cidr: SUBNET,
            zone: ZONE.into(),
            free_addresses: self.free.len() as u32,
            tags: Tags::new(),
            ipv6_cidrs: Vec::new(),
        }
    }

    fn find(&mut self, eni: &EniId) -> Result<&mut (Eni, Option<Attachment>), CallError> {
        self.enis.get_mut(eni).ok_or_else(|| error(Failure::NotFound))
    }

    /// Allocates the lowest free addresses, so that an address which was just unassigned is assigned again.
    fn allocate(&mut self, batch: Batch) -> BTreeSet<Ipv4Net> {
        (0..batch.count).map(|_| self.free.pop_first().expect("the subnet has room").into()).collect()
    }

    fn new_eni(&mut self) -> Eni {
        self.last_id += 1;
        let [high, low] = self.last_id.to_be_bytes();
        Eni {
            id: EniId(format!("eni-{:05}", self.last_id)),
            kind: EniKind::Interface,
            mac: Mac([2, 0, 0, 0, high, low]),
            subnet: self.subnet().id,
            groups: [GroupId("sg-1".into())].into(),
            description: String::new(),
            tags: Tags::new(),
            idle_timeouts: IdleTimeouts::default(),
            address: self.free.pop_first(),
            blocks: BTreeSet::new(),
            ipv6_address: None,
            ipv6_prefixes: BTreeSet::new(),
        }
    }
}

fn error(failure: Failure) -> CallError {
    CallError { failure, code: format!("{failure:?}"), message: String::new() }
}

fn require(condition: bool, failure: Failure) -> Result<(), CallError> {
    if condition { Ok(()) } else { Err(error(failure)) }
}
