//! Models a lab's AWS account: its VPC, instances and ENIs, and the rules by which they change. This module
//! does no I/O, and the caller passes in the time.

mod address_set;
mod addresses;
mod api_error;
mod attachments;
mod branches;
mod create_request;
mod eni;
mod faults;
mod foreign_addresses;
pub mod instance_types;
mod interfaces;
mod ipv6;
mod lagged;
mod launch;
pub mod pci;
mod prefix_lists;
mod propagation;
mod ranges;
mod subnet_usage;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Instant;

use ipnet::{Ipv4Net, Ipv6Net};

pub use address_set::{AddressRequest, AddressRequest6, AddressSet, AddressSet6, Amount};
pub use api_error::{ApiError, ApiResult, Resource};
pub use branches::VLANS;
pub use create_request::CreateRequest;
use create_request::TokenRecord;
pub use eni::{Association, Attachment, EnaExpress, Eni, IdleTimeouts};
pub use faults::{Faults, PodResources};
use foreign_addresses::ForeignAddresses;
use instance_types::InstanceType;
pub use interfaces::merge_tags;
pub use ipv6::prefix_containing;
pub use lagged::{Lagged, Staleness};
pub use prefix_lists::PrefixList;
use propagation::Propagation;
pub use ranges::host_net;

use crate::scenario::{self, Host, Pairs, SecurityGroup, Subnet};

/// The ID of the simulated AWS account.
pub const ACCOUNT: &str = "111122223333";
/// The security group of an ENI whose create request names none.
pub const DEFAULT_GROUP: &str = "sg-default";

#[derive(Clone)]
pub struct Cloud {
    pub vpc_id: String,
    pub vpc_tags: Pairs,
    pub cidrs: Vec<Ipv4Net>,
    pub ipv6_cidr: Option<Ipv6Net>,
    pub subnets: Vec<Subnet>,
    pub groups: Vec<SecurityGroup>,
    pub instance_types: Vec<InstanceType>,
    pub instances: Vec<Instance>,
    pub hosts: Vec<Host>,
    /// Every ENI, in order of creation.
    pub enis: Vec<Eni>,
    pub prefix_lists: Vec<PrefixList>,
    pub faults: Faults,
    pub propagation: Propagation,
    /// Past CreateNetworkInterface calls, by ClientToken. This map and `foreign_addresses` hold `Arc`s,
    /// because simulating stale reads keeps many clones of the `Cloud`.
    client_tokens: BTreeMap<String, Arc<TokenRecord>>,
    /// The addresses that other users hold, by subnet ID.
    foreign_addresses: BTreeMap<String, Arc<ForeignAddresses>>,
    /// True during a call by the operator (the account's administrator), who sees a new ENI at once despite
    /// the `new-eni-not-found-ms` fault.
    operator_is_calling: bool,
    now: Instant,
    enis_created: u32,
    attachments_made: u32,
}

#[derive(Clone, Debug)]
pub struct Instance {
    pub id: String,
    pub node: String,
    pub limits: InstanceType,
    pub zone: String,
    pub tags: Pairs,
}

impl Cloud {
    /// Moves the clock, and applies the delayed changes that are due. Returns true if there were any.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.now = now;
        let mut changed = self.propagation.advance(now);
        for eni in &mut self.enis {
            changed |= eni
                .attachment
                .take_if(|attachment| attachment.detach_ends_at.is_some_and(|at| at <= now))
                .is_some();
            if let Some(attachment) = &mut eni.attachment {
                changed |= attachment.device_appears_at.take_if(|at| *at <= now).is_some();
                changed |= attachment.imds_complete_at.take_if(|at| *at <= now).is_some();
            }
        }
        changed
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// When `advance` will next have something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        let attachments = self.enis.iter().filter_map(|eni| eni.attachment.as_ref());
        let deadlines = attachments.flat_map(|attachment| {
            [attachment.device_appears_at, attachment.imds_complete_at, attachment.detach_ends_at]
        });
        deadlines.chain([self.propagation.next_deadline()]).flatten().min()
    }

    /// A copy of this stale state with the current clock and faults, from which a Describe call is answered.
    pub fn with_clock_and_faults_of(&self, present: &Self) -> Self {
        Self { now: present.now, faults: present.faults.clone(), ..self.clone() }
    }

    /// Runs `work` as the account's administrator, for whom every fault is at its default.
    pub fn as_operator<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let faults = std::mem::take(&mut self.faults);
        self.operator_is_calling = true;
        let result = work(self);
        self.faults = faults;
        self.operator_is_calling = false;
        result
    }

    /// The ENIs that EC2 calls can see. The `new-eni-not-found-ms` fault hides a new ENI for a while.
    pub fn visible_enis(&self) -> impl Iterator<Item = &Eni> {
        self.enis.iter().filter(|eni| self.operator_is_calling || eni.visible_from <= self.now)
    }

    pub fn attached_to<'a>(&'a self, instance: &'a str) -> impl Iterator<Item = (&'a Eni, &'a Attachment)> {
        let attached = self.enis.iter().filter_map(|eni| Some((eni, eni.attachment.as_ref()?)));
        attached.filter(move |(_, attachment)| attachment.instance_id == instance)
    }

    pub fn primary_of<'a>(&'a self, instance: &'a str) -> Option<&'a Eni> {
        self.attached_to(instance).find(|(_, attachment)| attachment.is_primary()).map(|(eni, _)| eni)
    }

    pub fn eni(&self, id: &str) -> ApiResult<&Eni> {
        self.visible_enis()
            .find(|eni| eni.id == id)
            .ok_or_else(|| ApiError::not_found(Resource::Interface, id))
    }

    pub fn eni_mut(&mut self, id: &str) -> ApiResult<&mut Eni> {
        let found = self
            .enis
            .iter_mut()
            .find(|eni| eni.id == id && (self.operator_is_calling || eni.visible_from <= self.now));
        found.ok_or_else(|| ApiError::not_found(Resource::Interface, id))
    }

    pub fn instance(&self, id: &str) -> ApiResult<&Instance> {
        self.instances
            .iter()
            .find(|instance| instance.id == id)
            .ok_or_else(|| ApiError::not_found(Resource::Instance, id))
    }

    fn subnet(&self, id: &str) -> ApiResult<&Subnet> {
        self.subnets
            .iter()
            .find(|subnet| subnet.id == id)
            .ok_or_else(|| ApiError::not_found(Resource::Subnet, id))
    }

    pub fn add_cidr(&mut self, cidr: Ipv4Net) -> anyhow::Result<()> {
        scenario::check_vpc_cidr(cidr, &self.cidrs)?;
        if let Some(host) = self.hosts.iter().find(|host| cidr.contains(&host.address)) {
            anyhow::bail!(
                "{cidr} contains the outside host {} ({}); choose another range",
                host.name,
                host.address
            );
        }
        self.cidrs.push(cidr);
        Ok(())
    }
}

/// Hashes a serial number. IDs and MACs are then the same in every run, but nothing can rely on their order.
fn scramble(serial: u32) -> u64 {
    // The multiplier is 2^64 divided by the golden ratio, as in Fibonacci hashing.
    u64::from(serial).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn resource_id(prefix: &str, serial: u32) -> String {
    format!("{prefix}-0{:016x}", scramble(serial))
}

/// A locally administered MAC whose second byte is `class`. ENIs, gateways and hosts each use their own
/// `class`, so their MACs never collide.
pub fn mac(class: u8, serial: u32) -> String {
    let [.., a, b, c, d] = scramble(serial).to_be_bytes();
    format!("02:{class:02x}:{d:02x}:{c:02x}:{b:02x}:{a:02x}")
}

/// Parses a MAC that is written as hex bytes with colons.
pub fn mac_bytes(mac: &str) -> [u8; 6] {
    let mut bytes = mac.split(':').filter_map(|byte| u8::from_str_radix(byte, 16).ok());
    std::array::from_fn(|_| bytes.next().unwrap_or_default())
}

/// The IPv6 link-local address that modified EUI-64 derives from a MAC.
pub fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}
