//! Plans one node: its slots, how many pods they serve, and how to launch it.

use std::collections::BTreeSet;

use eniac_ipam::Ipam;
use eniac_model::ec2::BlockKind;
use eniac_model::{
    CardIndex, DeviceIndex, EniKind, Families, HOST_NETWORK_PODS, InstanceType, Network, PoolConfig, Problem,
    Slot, Targets, Trunking, UsableSlots,
};
use serde::Serialize;
use serde_json::Value;

use crate::layout::Interface;
use crate::simulation::{Simulation, pod_subnet};
use crate::{Launcher, Layout};

#[derive(Clone, Debug)]
pub struct Node {
    pub instance_type: InstanceType,
    pub efa: Layout,
    pub custom_networking: bool,
    pub prefixes: bool,
    pub trunk: bool,
    pub families: Families,
    pub targets: Targets,
}

#[derive(Clone, Debug, Serialize)]
pub struct NodePlan {
    pub version: u32,
    pub instance_type: &'static str,
    pub efa: &'static str,
    pub pod_addresses: usize,
    /// The pod addresses that remain if EC2 refuses to attach an ENI beside an `efa-only` interface.
    pub certain_pod_addresses: usize,
    /// The most pods that the node can run: `pod_addresses`, plus the pods that use the host's network.
    pub max_pods: usize,
    /// The most pods that the same node could run with aws-node.
    pub aws_node_max_pods: usize,
    /// The advised value of kubelet's maxPods.
    pub max_pods_to_set: usize,
    pub teams: TeamPlan,
    pub slots: Vec<SlotPlan>,
    /// The `NetworkInterfaces` of a launch template or of RunInstances, with every subnet named.
    pub launch_template: Vec<Value>,
    /// The EC2NodeClass's `networkInterfaces`, or `None` if an EC2NodeClass cannot describe the layout.
    pub karpenter: Option<Vec<Value>>,
    pub notices: Vec<Problem>,
}

/// How many teams, each with its own ENIConfig, can have pods on the node at once.
#[derive(Clone, Debug, Serialize)]
pub struct TeamPlan {
    pub most_teams: usize,
    /// The pods that one ENI holds. A team with more pods takes a further team's slot.
    pub pods_per_team: usize,
    /// The pod addresses that are left for the default pool beside `most_teams` teams.
    pub default_pod_addresses: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct SlotPlan {
    pub card: CardIndex,
    pub device: DeviceIndex,
    /// The type of the slot's interface, or `None` if the slot stays empty.
    #[serde(rename = "type")]
    pub kind: Option<EniKind>,
    pub at_launch: bool,
    pub holds_pods: bool,
}

impl Node {
    pub fn plan(&self) -> Result<NodePlan, Problem> {
        let interfaces = self.efa.interfaces(&self.instance_type)?;
        let ipam = self.boot(UsableSlots::Anywhere, None)?.ipam;
        let pod_addresses = ipam.default_pool().capacity();
        let max_pods = pod_addresses + HOST_NETWORK_PODS;
        let slots = self
            .instance_type
            .limits
            .cards
            .iter()
            .flat_map(|(card, limits)| (0..limits.slots).map(|device| Slot::new(card.0, device)));
        let slots: Vec<_> = slots.map(|slot| slot_plan(slot, &ipam, &interfaces)).collect();
        Ok(NodePlan {
            version: crate::VERSION,
            instance_type: self.instance_type.name,
            efa: self.efa.name(),
            pod_addresses,
            certain_pod_addresses: pod_addresses.min(self.certain_addresses(&slots)),
            max_pods,
            aws_node_max_pods: self.aws_node_addresses()? + HOST_NETWORK_PODS,
            // EKS advises against a maxPods above these values ("Create a managed node group for your cluster" in the
            // EKS User Guide).
            max_pods_to_set: max_pods.min(if self.instance_type.vcpus < 30 { 110 } else { 250 }),
            teams: self.teams(slots.len())?,
            launch_template: self.entries(Launcher::RunInstances)?.unwrap_or_default(),
            karpenter: self.entries(Launcher::Karpenter)?,
            notices: self.notices(&slots, &ipam),
            slots,
        })
    }

    fn teams(&self, slots: usize) -> Result<TeamPlan, Problem> {
        let mut simulation = self.boot(UsableSlots::Anywhere, None)?;
        Ok(TeamPlan {
            most_teams: simulation.start_teams(slots),
            pods_per_team: self.pods_per_eni(),
            default_pod_addresses: simulation.ipam.default_pool().capacity(),
        })
    }

    fn pods_per_eni(&self) -> usize {
        let limits = &self.instance_type.limits;
        if !self.families.has_ipv4() {
            eniac_model::MAX_IPV6_PODS
        } else if self.prefixes && limits.is_nitro {
            limits.blocks_per_eni() * BlockKind::Prefix.addresses()
        } else {
            limits.blocks_per_eni()
        }
    }

    /// How many pods aws-node could give an address. It supports neither dual stack nor custom networking with IPv6
    /// (`isConfigValid` in its pkg/ipamd/ipamd.go).
    fn aws_node_addresses(&self) -> Result<usize, Problem> {
        match (self.families, self.custom_networking) {
            (Families::Dual, _) | (Families::Ipv6, true) => Ok(0),
            _ => Ok(self.boot(UsableSlots::FirstCardNoTrunk, None)?.ipam.default_pool().capacity()),
        }
    }

    pub(crate) fn boot(
        &self,
        usable_slots: UsableSlots,
        max_pods: Option<usize>,
    ) -> Result<Simulation, Problem> {
        let config = PoolConfig {
            network: if self.custom_networking {
                Network::Custom { subnets: vec![pod_subnet()], groups: BTreeSet::new() }
            } else {
                Network::Node { discovery: false }
            },
            trunking: if self.trunk { Trunking::ByControllerOrOwn } else { Trunking::Off },
            targets: self.targets,
            prefixes: self.prefixes,
            families: self.families,
            max_pods,
            usable_slots,
            ..PoolConfig::default()
        };
        Ok(Simulation::boot(
            self.instance_type.limits.clone(),
            config,
            &self.efa.interfaces(&self.instance_type)?,
        ))
    }

    /// Counts the pod addresses on the ENIs that need no attachment beside an `efa-only` interface after launch.
    fn certain_addresses(&self, slots: &[SlotPlan]) -> usize {
        let enis =
            slots.iter().filter(|slot| slot.holds_pods && !needs_attach_beside_efa_only(slot, slots)).count();
        enis * self.pods_per_eni()
    }

    fn notices(&self, slots: &[SlotPlan], ipam: &Ipam) -> Vec<Problem> {
        let name = self.instance_type.name;
        let is_nitro = self.instance_type.limits.is_nitro;
        let takes_trunk = self.instance_type.limits.takes_trunk;
        let has_ipv6 = self.families.has_ipv6();
        let mut notices = Vec::new();
        if has_ipv6 && !is_nitro {
            let cause = format!("{name} is not a Nitro type, so its pods cannot have IPv6");
            notices.push(Problem::new(cause, "Choose a Nitro type."));
        }
        if self.prefixes && !has_ipv6 && !is_nitro {
            let cause = format!(
                "{name} is not a Nitro type and does not support prefixes, so these figures are for single addresses"
            );
            notices.push(Problem::new(cause, "Choose a Nitro type."));
        }
        if slots.iter().all(|slot| !slot.holds_pods) && (is_nitro || !has_ipv6) {
            let cause = format!("{name} has no slot left for a pod's ENI");
            notices.push(Problem::new(cause, "Choose a larger type, or turn off custom networking."));
        }
        if self.trunk && !takes_trunk {
            let cause = format!("{name} cannot have a trunk");
            notices.push(Problem::new(cause, "Choose a Nitro type that is not burstable."));
        }
        // In the simulation, only a trunk that eniac itself created has a description.
        if ipam.trunk().is_some_and(|trunk| !trunk.eni.description.is_empty()) {
            notices.push(Problem::new(
                "AWS's resource controller finds no slot for the trunk in this layout",
                "Choose --efa free-slot, or set ENIAC_CREATE_TRUNK=true, which is not known to work on AWS.",
            ));
        }
        if self.trunk && takes_trunk && slots.iter().all(|slot| slot.kind != Some(EniKind::Trunk)) {
            let cause = format!("{name} has no slot left for a trunk");
            notices.push(Problem::new(cause, "Choose a larger type, or another EFA layout."));
        }
        let uncertain = slots.iter().filter(|slot| needs_attach_beside_efa_only(slot, slots)).count();
        if uncertain > 0 {
            let cause = format!(
                "{uncertain} of the pods' ENIs would be attached beside an efa-only interface, which AWS documents only at launch"
            );
            let fix = "Use --interfaces to print a layout that holds pods even if EC2 refuses those ENIs.";
            notices.push(Problem::new(cause, fix));
        }
        notices
    }
}

/// Whether the slot's ENI would be attached to the running instance beside an `efa-only` interface.
fn needs_attach_beside_efa_only(slot: &SlotPlan, slots: &[SlotPlan]) -> bool {
    let has_efa_only =
        slots.iter().any(|other| other.card == slot.card && other.kind == Some(EniKind::EfaOnly));
    slot.holds_pods && !slot.at_launch && slot.card != CardIndex(0) && has_efa_only
}

fn slot_plan(slot: Slot, ipam: &Ipam, interfaces: &[Interface]) -> SlotPlan {
    let (kind, holds_pods) = match ipam.enis().find(|attached| attached.slot() == slot) {
        Some(attached) => (Some(attached.eni.kind), ipam.exclusion(attached).is_none()),
        // On an IPv6-only node the first ENI takes every pod, so the other slots stay empty.
        None if ipam.config().families.has_ipv4() && ipam.free_slots(slot.card).contains(&slot) => {
            (Some(EniKind::Interface), true)
        }
        None => (None, false),
    };
    let at_launch = interfaces.iter().any(|interface| interface.slot == slot);
    SlotPlan { card: slot.card, device: slot.device, kind, at_launch, holds_pods }
}
