//! Decides which subnets and ENIs new pods may use, and which slots are left for more ENIs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use eniac_model::{
    CardIndex, DeviceIndex, Eni, EniKind, Network, PoolId, Slot, Subnet, SubnetId, Tags, Trunking,
    UsableSlots, tag,
};

use crate::pool_state::PodNetwork;
use crate::{AttachedEni, Ipam, Pool, Shortage};

/// Why an ENI takes no new pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EniExclusion {
    NoIp,
    /// The ENI is tagged `no_manage`, or it lacks this instance's tag while eniac is set to leave such ENIs alone.
    Unmanaged,
    /// Custom networking keeps pods off the primary ENI.
    Primary,
    /// aws-node could not take over pods on this ENI after a hand-back.
    Irreversible,
    /// The ENI is on a reserved card.
    Reserved,
    OtherSubnet,
    OtherGroups,
}

impl Ipam {
    pub fn primary(&self) -> Option<&AttachedEni> {
        self.record.enis.values().find(|attached| attached.is_primary())
    }

    pub(crate) fn mark_eligible_enis_served(&mut self) {
        // Until the subnets are known, an ENI can seem open to new pods when it is not.
        if self.reads.has_tried_subnets() {
            let eligible = self.enis().filter(|attached| self.exclusion(attached).is_none());
            let eligible: Vec<_> = eligible.map(|attached| attached.eni.id.clone()).collect();
            for (id, attached) in &mut self.record.enis {
                attached.served |= eligible.contains(id);
            }
        }
    }

    /// Returns the pods' subnets without custom networking. With subnet `discovery` these include the tagged subnets of
    /// the node's zone, with the most free addresses first. The tag `kubernetes.io/role/cni=0` excludes a subnet.
    fn node_subnets(&self, node_subnet: &SubnetId, discovery: bool) -> Vec<SubnetId> {
        let Some(all) = self.subnets.as_ref().filter(|all| all.contains_key(node_subnet)) else {
            return vec![node_subnet.clone()];
        };
        if !discovery {
            let is_excluded = all[node_subnet].tags.get(tag::SUBNET_ROLE).is_some_and(|role| role == "0");
            return if is_excluded { Vec::new() } else { vec![node_subnet.clone()] };
        }
        let mut found: Vec<_> = all
            .values()
            .filter(|subnet| subnet.zone == self.instance.zone && self.is_discoverable(subnet, node_subnet))
            .collect();
        found.sort_by_key(|subnet| Reverse(subnet.free_addresses));
        found.into_iter().map(|subnet| subnet.id.clone()).collect()
    }

    fn is_discoverable(&self, subnet: &Subnet, node_subnet: &SubnetId) -> bool {
        let clusters: Vec<_> =
            subnet.tags.keys().filter_map(|key| key.strip_prefix(tag::SUBNET_CLUSTER_PREFIX)).collect();
        match subnet.tags.get(tag::SUBNET_ROLE).map(String::as_str) {
            None => subnet.id == *node_subnet,
            Some("0") => false,
            Some(_) => {
                clusters.is_empty()
                    || self.config.cluster.as_deref().is_none_or(|cluster| clusters.contains(&cluster))
            }
        }
    }

    pub fn exclusion(&self, attached: &AttachedEni) -> Option<EniExclusion> {
        let eni = &attached.eni;
        let usable_slots = self.config.usable_slots;
        let pool = self.pool(attached.pool());
        if matches!(eni.kind, EniKind::EfaOnly | EniKind::Other) || eni.address.is_none() {
            Some(EniExclusion::NoIp)
        } else if !self.manages(attached) {
            Some(EniExclusion::Unmanaged)
        } else if attached.is_primary() && !matches!(self.config.network, Network::Node { .. }) {
            Some(EniExclusion::Primary)
        } else if !usable_slots.includes(attached.slot().card)
            || (usable_slots != UsableSlots::Anywhere && eni.kind == EniKind::Trunk)
        {
            Some(EniExclusion::Irreversible)
        } else if self.config.reserved.contains(&attached.slot().card) {
            Some(EniExclusion::Reserved)
        } else if !pool.pod_subnets().contains(&eni.subnet) {
            Some(EniExclusion::OtherSubnet)
        } else if eni.groups != *pool.pod_groups() {
            Some(EniExclusion::OtherGroups)
        } else {
            None
        }
    }

    /// Whether the ENI's tags allow eniac to use and change it.
    pub(crate) fn manages(&self, attached: &AttachedEni) -> bool {
        let tags = &attached.eni.tags;
        attached.is_primary()
            || attached.pool() != PoolId::Default
            || match tags.get(tag::NO_MANAGE) {
                Some(value) => value != "true",
                None => self.config.manage_untagged || tags.get(tag::INSTANCE_ID) == Some(&self.instance.id),
            }
    }

    /// Whether eniac, or aws-node before it, created this ENI. eniac never detaches or deletes any other ENI.
    pub fn created(&self, eni: &Eni) -> bool {
        eni.kind == EniKind::Interface && self.is_labelled_ours(eni)
    }

    /// Whether the ENI has this node's description and tag. Unlike [`Self::created`], this can be true of a trunk. A
    /// trunk stays for the life of the instance, because the resource controller looks for it only once (`InitTrunk` in
    /// its pkg/provider/branch/trunk/trunk.go).
    pub(crate) fn is_labelled_ours(&self, eni: &Eni) -> bool {
        eni.description == self.description() && eni.tags.get(tag::INSTANCE_ID) == Some(&self.instance.id)
    }

    /// Whether eniac sets up this ENI's link. eniac leaves other links as their owners configured them.
    pub fn configures(&self, attached: &AttachedEni) -> bool {
        attached.is_primary()
            || (attached.eni.kind == EniKind::Trunk && self.config.trunking != Trunking::Off)
            || self.pods_on(&attached.eni.id) > 0
            || (self.manages(attached) && (attached.served || self.created(&attached.eni)))
    }

    pub(crate) fn description(&self) -> String {
        format!("{}{}", tag::DESCRIPTION_PREFIX, self.instance.id)
    }

    /// The slots of `card` that can still take an ENI with IP.
    pub fn free_slots(&self, card: CardIndex) -> Vec<Slot> {
        self.open_slots(card, self.controller_trunk_slot().map(|slot| slot.device))
    }

    pub(crate) fn taken_slots(&self) -> impl Iterator<Item = Slot> {
        self.enis().map(AttachedEni::slot).chain(self.record.pending_ops.iter().filter_map(|op| op.slot()))
    }

    /// The free slots of `card`. While the device index `trunk_device` is reserved for the resource controller's trunk,
    /// no card may use that index or a higher one.
    pub(crate) fn open_slots(&self, card: CardIndex, trunk_device: Option<DeviceIndex>) -> Vec<Slot> {
        let Some(limits) = self.limits.cards.get(&card) else { return Vec::new() };
        if !self.config.usable_slots.includes(card)
            || !limits.carries_ip
            || self.config.reserved.contains(&card)
        {
            return Vec::new();
        }
        let mut taken: BTreeSet<_> = self.taken_slots().filter(|slot| slot.card == card).collect();
        if let Some(device) = trunk_device
            && card == CardIndex(0)
        {
            taken.insert(Slot { card, device });
        }
        let allowed = limits.slots.min(self.config.max_enis_per_card.unwrap_or(u16::MAX));
        // Device 0 comes last, because AWS's Load Balancer Controller treats the first ENI at device 0, on any card, as
        // the primary ENI (`findInstancePrimaryENI` in its pkg/networking/node_eni_info_resolver.go).
        (1..limits.slots)
            .chain((limits.slots > 0).then_some(0))
            .map(|device| Slot::new(card.0, device))
            .filter(|slot| {
                !taken.contains(slot) && trunk_device.is_none_or(|trunk_device| slot.device < trunk_device)
            })
            .take(usize::from(allowed).saturating_sub(taken.len()))
            .collect()
    }

    /// The sort key for the order in which cards get ENIs. Card 0 comes first. Cards with an `efa-only` interface come
    /// last, on the assumption that EC2 may refuse a second interface there. AWS documents that pairing only at launch
    /// ("Maximize network bandwidth on Amazon EC2 instances with multiple network cards" in the EC2 User Guide).
    pub(crate) fn card_order(&self, card: CardIndex) -> (bool, CardIndex) {
        (card != CardIndex(0) && self.has_efa_only(card), card)
    }
}

impl<'a> Pool<'a> {
    /// Works out the subnets and security groups of new pods.
    pub(crate) fn find_pod_network(&self) -> PodNetwork {
        let mut network = match (self.primary(), self.network()) {
            _ if self.is_irreversible() => PodNetwork::default(),
            (None, _) | (_, Network::Unknown) => PodNetwork::default(),
            (Some(primary), Network::Node { discovery }) => PodNetwork {
                subnets: self.node_subnets(&primary.eni.subnet, *discovery),
                groups: primary.eni.groups.clone(),
            },
            (Some(primary), Network::Custom { subnets, groups }) => PodNetwork {
                subnets: subnets.iter().filter(|id| self.subnet_obstacle(id).is_none()).cloned().collect(),
                groups: if groups.is_empty() { primary.eni.groups.clone() } else { groups.clone() },
            },
        };
        network.subnets.retain(|id| {
            !matches!(self.subnet_obstacle(id), Some(Shortage::SubnetWithoutIpv6(_) | Shortage::NotNitro))
        });
        network
    }

    /// Whether the pool must take no pods, because aws-node could not take them over.
    pub fn is_irreversible(&self) -> bool {
        !self.is_default() && self.config.usable_slots != UsableSlots::Anywhere
    }

    /// Whether the ENIConfig names a subnet that a new listing might show to be usable.
    pub(crate) fn has_unusable_subnet(&self) -> bool {
        let Network::Custom { subnets, .. } = self.network() else { return false };
        let mut obstacles = subnets.iter().filter_map(|id| self.subnet_obstacle(id));
        obstacles
            .any(|obstacle| matches!(obstacle, Shortage::SubnetMissing(_) | Shortage::SubnetWithoutIpv6(_)))
    }

    /// The pool's ENIs that take new pods, in slot order.
    pub(crate) fn eligible_enis(&self) -> Vec<&'a AttachedEni> {
        let mut eligible: Vec<_> =
            self.own_enis().filter(|attached| self.exclusion(attached).is_none()).collect();
        eligible.sort_by_key(|attached| attached.slot());
        eligible
    }

    pub fn desired_tags(&self) -> Tags {
        let mut tags = self.config.extra_tags.clone();
        tags.insert(tag::INSTANCE_ID.into(), self.instance.id.clone());
        if let Some(cluster) = &self.config.cluster {
            tags.insert(tag::CLUSTER.into(), cluster.clone());
            tags.insert(tag::OWNER.into(), "amazon-vpc-cni".into());
        }
        tags.remove(tag::ENICONFIG);
        if let PoolId::Team(name) = self.id {
            tags.insert(tag::ENICONFIG.into(), name.into());
            // Without this tag, aws-node or an earlier eniac would give the team's addresses to any pod.
            tags.insert(tag::NO_MANAGE.into(), "true".into());
        }
        tags
    }
}
