//! How the modelled EC2 answers calls: throttles, latencies, faults and refusals.

use std::net::Ipv6Addr;
use std::time::Duration;

use eniac_model::ec2::{Action, Batch, BlockKind, CallError, Failure, NewEni, Reply, Request};
use eniac_model::{Eni, EniId, EniKind, Slot, Subnet, Time, tag};

use super::ZONE;
use super::cloud::{Cloud, Nic, addresses};

pub type Outcome = Result<Reply, CallError>;

/// The size of an action's token bucket, and its refill rate per second. All nodes share the buckets.
pub fn bucket(action: Action) -> (u64, u64) {
    match action {
        Action::DescribeNetworkInterfaces | Action::DescribeSubnets => (100, 20),
        Action::AttachNetworkInterface | Action::DetachNetworkInterface => (50, 5),
        Action::CreateTags => (100, 10),
        _ => (100, 5),
    }
}

fn error(failure: Failure, code: &str) -> CallError {
    CallError { failure, code: code.into(), message: String::new() }
}

fn require(condition: bool, failure: Failure, code: &str) -> Result<(), CallError> {
    if condition { Ok(()) } else { Err(error(failure, code)) }
}

impl Cloud {
    /// Returns a random duration for a call, in milliseconds.
    pub(super) fn latency(&mut self, action: Action) -> u64 {
        self.random.u64(match action {
            Action::CreateNetworkInterface => 200..=400,
            Action::AssignPrivateIpAddresses | Action::UnassignPrivateIpAddresses => 400..=600,
            Action::AttachNetworkInterface => 500..=700,
            _ => 100..=200,
        })
    }

    pub(super) fn call(&mut self, node: usize, request: &Request, now: Time) -> Outcome {
        let action = request.action();
        if let Some(failure) = self.faults.failing.get(&action) {
            return Err(error(*failure, "Injected"));
        }
        let tags = match request {
            Request::Create(new) => Some(&new.tags),
            Request::Delete { eni } => self.nics.get(eni).map(|nic| &nic.eni.tags),
            _ => None,
        };
        let is_allowed =
            !self.faults.requires_cluster_tag || tags.is_none_or(|tags| tags.contains_key(tag::CLUSTER));
        let is_for_team = tags.is_some_and(|tags| tags.contains_key(tag::ENICONFIG));
        require(
            is_allowed && !(self.faults.denies_teams && is_for_team),
            Failure::Denied,
            "UnauthorizedOperation",
        )?;
        let (size, refill) = bucket(action);
        // The bucket's level is in thousandths of a token, and times are in milliseconds.
        let (tokens, updated_at) = self.buckets.entry(action).or_insert((size * 1000, now));
        *tokens = (*tokens + (now.0 - updated_at.0) * refill).min(size * 1000);
        *updated_at = now;
        *tokens =
            tokens.checked_sub(1000).ok_or_else(|| error(Failure::Throttled, "RequestLimitExceeded"))?;
        require(!self.chance(self.faults.failed), Failure::Uncertain, "InternalError")?;

        let outcome = self.apply(node, request, now);
        if action.mutates() && outcome.is_ok() {
            self.record_history(node, now);
        }
        let is_lost = self.faults.lose_next.remove(&action) || self.chance(self.faults.lost);
        require(!is_lost, Failure::Uncertain, "NoAnswer")?;
        outcome
    }

    fn find(&mut self, id: &EniId, now: Time) -> Result<&mut Nic, CallError> {
        let nic = self.nics.get_mut(id).filter(|nic| nic.visible_at <= now);
        let nic = nic.ok_or_else(|| error(Failure::NotFound, "InvalidNetworkInterfaceID.NotFound"))?;
        assert!(!nic.is_off_limits, "{id} is off limits, but a call named it");
        Ok(nic)
    }

    fn apply(&mut self, node: usize, request: &Request, now: Time) -> Outcome {
        let no_attachment = || error(Failure::NotFound, "InvalidAttachmentID.NotFound");
        match request {
            Request::DescribeEnis => return Ok(self.list_enis(node, now)),
            Request::ListSubnets => {
                let nets = self.nets.values();
                let all =
                    nets.map(|net| Subnet { free_addresses: net.free.len() as u32, ..net.subnet.clone() });
                return Ok(Reply::Subnets(all.collect()));
            }
            Request::ListLeaked { created_before, cluster } => {
                let leaked = self.nics.values().filter(|Nic { eni, binding, created_at, .. }| {
                    binding.is_none()
                        // The tag with the creation time has a resolution of one second.
                        && created_at.0 / 1000 * 1000 <= created_before.0
                        && eni.description.starts_with(tag::DESCRIPTION_PREFIX)
                        && eni.tags.contains_key(tag::INSTANCE_ID)
                        && (cluster.is_none() || eni.tags.get(tag::CLUSTER) == cluster.as_ref())
                });
                return Ok(Reply::Leaked(leaked.map(|nic| nic.eni.id.clone()).collect()));
            }
            Request::Create(new) => return self.create(new, now),
            Request::Attach { eni, slot } => return self.attach(node, eni, *slot, now),
            Request::Assign { eni, batch } => return self.assign(eni, *batch, now),
            Request::AssignIpv6 { eni } => {
                self.find(eni, now)?;
                return Ok(Reply::Delegated(self.assign_ipv6_prefix(eni)));
            }
            Request::AssignIpv6Address { eni } => {
                let address = self.find(eni, now)?.eni.ipv6_address.get_or_insert(Ipv6Addr::LOCALHOST);
                return Ok(Reply::AssignedIpv6Address(*address));
            }
            Request::Grant { eni, .. } => {
                self.find(eni, now)?;
            }
            Request::DeleteOnTermination { eni, attachment } => {
                let binding = self
                    .find(eni, now)?
                    .binding
                    .as_mut()
                    .filter(|binding| binding.attachment.id == *attachment);
                binding.ok_or_else(no_attachment)?.attachment.delete_on_termination = true;
            }
            Request::SetGroups { eni, groups } => self.find(eni, now)?.eni.groups.clone_from(groups),
            Request::Tag { eni, tags } => self.find(eni, now)?.eni.tags.extend(tags.clone()),
            Request::Unassign { eni, blocks } => {
                let eni = &mut self.find(eni, now)?.eni;
                require(blocks.is_subset(&eni.blocks), Failure::Refused, "InvalidParameterValue")?;
                eni.blocks.retain(|block| !blocks.contains(block));
                let subnet = eni.subnet.clone();
                self.reclaim(&subnet, blocks.iter().flat_map(|block| addresses(*block)));
            }
            Request::Detach { eni, attachment } => {
                let nic = self.find(eni, now)?;
                assert!(
                    nic.is_created_by_agent,
                    "{eni} was not created by the agent, which must not detach it"
                );
                let binding = nic.binding.as_mut().filter(|binding| binding.attachment.id == *attachment);
                let binding = binding.ok_or_else(no_attachment)?;
                require(binding.gone_at.is_none(), Failure::Refused, "IncorrectState")?;
                let gone_at = *binding.gone_at.insert(now + Duration::from_secs(2));
                self.detaching.push((gone_at, eni.clone()));
            }
            Request::Delete { eni } => {
                let nic = self.find(eni, now)?;
                assert!(
                    nic.is_created_by_agent,
                    "{eni} was not created by the agent, which must not delete it"
                );
                require(nic.binding.is_none(), Failure::InUse, "InvalidNetworkInterface.InUse")?;
                self.delete(eni);
            }
        }
        Ok(Reply::Done)
    }

    fn list_enis(&mut self, node: usize, now: Time) -> Reply {
        let shown = Time(now.0 - self.random.u64(0..=self.faults.lag_ms));
        let is_empty = self.chance(self.faults.empty);
        let past = self.history[node].iter().rev().find(|(at, _)| *at <= shown && !is_empty);
        Reply::Enis(past.map(|(_, listing)| listing.clone()).unwrap_or_default())
    }

    fn check_batch(&self, batch: Batch) {
        assert!((1..self.limits.addresses_per_eni).contains(&batch.count), "no ENI can take {batch}");
        assert!(self.limits.is_nitro || batch.kind == BlockKind::Single, "prefixes need Nitro");
    }

    fn create(&mut self, new: &NewEni, now: Time) -> Outcome {
        // A trunk, or an ENI with an IPv6 prefix, may be created without secondary IPv4 addresses.
        if !((new.is_trunk || new.with_ipv6_prefix) && new.batch.count == 0) {
            self.check_batch(new.batch);
        }
        assert!(new.token.is_ascii() && new.token.len() <= 64, "a bad token: {}", new.token);
        // A repeated client token gets the first reply again, even if the ENI has since been deleted.
        if let Some((first, eni)) = self.tokens.get(&new.token) {
            assert_eq!(first, new, "a token was replayed with other parameters");
            return Ok(Reply::Created(Box::new(eni.clone())));
        }
        require(self.nets.contains_key(&new.subnet), Failure::Refused, "InvalidSubnetID.NotFound")?;
        let id = self
            .create_eni(&new.subnet, new.batch)
            .ok_or_else(|| error(Failure::Exhausted, "Insufficient"))?;
        if new.with_ipv6_prefix {
            self.assign_ipv6_prefix(&id);
        }
        let visible_at = Time(now.0 + self.faults.not_found_ms);
        let nic = self.nic(&id);
        nic.created_at = new.created_at;
        nic.visible_at = visible_at;
        nic.is_created_by_agent = true;
        let NewEni { groups, description, tags, idle_timeouts, .. } = new.clone();
        nic.eni = Eni { groups, description, tags, idle_timeouts, ..nic.eni.clone() };
        if new.is_trunk {
            nic.eni.kind = EniKind::Trunk;
        }
        let eni = nic.eni.clone();
        self.tokens.insert(new.token.clone(), (new.clone(), eni.clone()));
        Ok(Reply::Created(Box::new(eni)))
    }

    fn attach(&mut self, node: usize, id: &EniId, slot: Slot, now: Time) -> Outcome {
        let is_trunk = self.nics.get(id).is_some_and(|nic| nic.eni.kind == EniKind::Trunk);
        require(!(is_trunk && self.faults.refuses_trunks), Failure::Refused, "UnsupportedOperation")?;
        let card = self.limits.cards[&slot.card];
        assert!(card.carries_ip && slot.device.0 < card.slots, "slot {slot} cannot take an ENI with IP");
        require(self.find(id, now)?.binding.is_none(), Failure::InUse, "InvalidNetworkInterface.InUse")?;
        let zone = &self.nets[&self.nics[id].eni.subnet].subnet.zone;
        require(zone == ZONE, Failure::Refused, "InvalidParameterCombination")?;
        let is_free = self.attached_to(node).all(|(_, binding)| binding.attachment.slot != slot);
        require(is_free, Failure::SlotTaken, "InvalidParameterValue")?;
        require(
            !self.faults.refusing_cards.contains(&slot.card.0),
            Failure::Refused,
            "AttachmentLimitExceeded",
        )?;
        Ok(Reply::Attached(self.record_attachment(id, node, slot, now)))
    }

    fn assign(&mut self, id: &EniId, mut batch: Batch, now: Time) -> Outcome {
        self.check_batch(batch);
        let limit = self.limits.addresses_per_eni;
        let eni = &self.find(id, now)?.eni;
        require(
            1 + eni.blocks.len() + batch.count <= limit,
            Failure::Refused,
            "PrivateIpAddressLimitExceeded",
        )?;
        let subnet = eni.subnet.clone();
        if self.chance(self.faults.partial) {
            batch.count /= 2;
        }
        let blocks =
            self.allocate(&subnet, batch).ok_or_else(|| error(Failure::Exhausted, "Insufficient"))?;
        self.nic(id).eni.blocks.extend(&blocks);
        Ok(Reply::Assigned(blocks))
    }
}
