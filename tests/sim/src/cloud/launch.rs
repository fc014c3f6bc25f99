//! Builds the initial `Cloud` from a scenario, applying the rules that EC2 applies when it launches an
//! instance.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

use super::attachments::AttachTime;
use super::instance_types::catalogue;
use super::propagation::Propagation;
use super::{
    AddressRequest, Amount, ApiResult, Cloud, CreateRequest, DEFAULT_GROUP, Faults, Instance, resource_id,
};
use crate::scenario::{Interface, InterfaceKind, Node, Pairs, Scenario, SecurityGroup};

impl Cloud {
    pub fn launch(scenario: &Scenario, now: Instant) -> Result<Self> {
        let mut cloud = Self {
            vpc_id: scenario.vpc.id.clone(),
            vpc_tags: Pairs::new(),
            cidrs: scenario.vpc.cidrs.clone(),
            ipv6_cidr: scenario.vpc.ipv6_cidr,
            subnets: scenario.subnets.clone(),
            groups: scenario.security_groups.clone(),
            instance_types: catalogue(&scenario.instance_types)?,
            instances: Vec::new(),
            hosts: scenario.hosts.clone(),
            enis: Vec::new(),
            prefix_lists: vec![super::PrefixList::of_s3()],
            faults: Faults::default(),
            propagation: Propagation::default(),
            client_tokens: BTreeMap::new(),
            foreign_addresses: BTreeMap::new(),
            operator_is_calling: false,
            now,
            enis_created: 0,
            attachments_made: 0,
        };
        cloud.ensure_group(DEFAULT_GROUP);
        // Instance IDs are derived from serial numbers that start at 1001, while ENIs' serial numbers start
        // at 1.
        for (serial, node) in (1001..).zip(&scenario.nodes) {
            cloud.launch_node(node, serial).with_context(|| format!("cannot launch node {}", node.name))?;
        }
        for group_id in
            cloud.groups.iter().flat_map(SecurityGroup::rules).filter_map(|rule| rule.group.as_ref())
        {
            ensure!(
                cloud.groups.iter().any(|group| group.id == *group_id),
                "a rule names the unknown group {group_id}; add it as a [[security_group]]"
            );
        }
        for subnet in &scenario.subnets {
            if subnet.fragmented {
                cloud.fragment(&subnet.id)?;
            }
            if let Some(free) = subnet.free {
                cloud.set_free(&subnet.id, free).context("cannot apply a subnet's `free`")?;
            }
        }
        Ok(cloud)
    }

    fn launch_node(&mut self, node: &Node, serial: u32) -> Result<()> {
        let limits =
            self.instance_types.iter().find(|known| known.name == node.instance_type).with_context(|| {
                let known: Vec<_> = self.instance_types.iter().map(|known| known.name.as_str()).collect();
                let name = &node.instance_type;
                let known = known.join(", ");
                format!(
                    "the type {name} is unknown; declare it as an [[instance_type]], or use one of {known}"
                )
            })?;
        let subnet = self.subnet(&node.subnet).map_err(|error| anyhow!("{error}; add it as a [[subnet]]"))?;
        check_primary(node)?;

        let id = resource_id("i", serial);
        self.instances.push(Instance {
            id: id.clone(),
            node: node.name.clone(),
            limits: limits.clone(),
            zone: subnet.zone.clone(),
            tags: Pairs::from([("Name".into(), node.name.clone())]),
        });
        let mut groups = node.security_groups.clone();
        if groups.is_empty() {
            groups.push(format!("sg-{}", node.name));
            self.ensure_group(&groups[0]);
        }

        let mut slots: Vec<_> = node
            .interfaces
            .iter()
            .flat_map(|entry| entry.cards.0.iter().map(move |card| (*card, entry)))
            .collect();
        slots.sort_by_key(|(card, entry)| (*card, entry.device));
        for (card, entry) in slots {
            let slot = format!("the {} at card {card}, device {}", entry.kind, entry.device);
            ensure!(
                entry.kind.has_ip() || entry.configured != Some(true),
                "{slot} has no device to set up; remove `configured`"
            );
            self.launch_interface(node, &id, &groups, card, entry).map_err(|error| {
                anyhow!("EC2 refuses {slot} ({error}); change that entry of `interfaces` or what it names")
            })?;
        }
        Ok(())
    }

    fn launch_interface(
        &mut self,
        node: &Node,
        instance: &str,
        node_groups: &[String],
        card: u32,
        entry: &Interface,
    ) -> ApiResult {
        let subnet = entry.subnet.as_ref().unwrap_or(&node.subnet);
        let configured = entry.configured.unwrap_or(entry.kind.has_ip()) || (card, entry.device) == (0, 0);
        let eni = self.create(&CreateRequest {
            subnet: subnet.clone(),
            ipv6: if configured { self.one_ipv6_address(subnet) } else { None },
            kind: entry.kind,
            extra: (entry.addresses > 0).then_some(AddressRequest::Addresses(Amount::Count(entry.addresses))),
            groups: if entry.security_groups.is_empty() { node_groups } else { &entry.security_groups }
                .to_vec(),
            description: entry.description.clone(),
            tags: entry.tags.clone(),
            ..CreateRequest::default()
        })?;
        let attachment = self.attach_at(&eni.id, instance, card, entry.device, AttachTime::AtLaunch)?;
        attachment.configured = configured;
        Ok(())
    }

    fn ensure_group(&mut self, id: &str) {
        if self.groups.iter().all(|group| group.id != id) {
            self.groups.push(SecurityGroup { id: id.into(), ..SecurityGroup::default() });
        }
    }
}

fn check_primary(node: &Node) -> Result<()> {
    let primary = node.interfaces.iter().find(|entry| entry.device == 0 && entry.cards.0.contains(&0));
    let primary =
        primary.context(r#"the node has no primary ENI; add { cards = "0", device = 0 } to `interfaces`"#)?;
    ensure!(
        matches!(primary.kind, InterfaceKind::Interface | InterfaceKind::Efa),
        "the primary (card 0, device 0) cannot be {}; make it interface or efa",
        primary.kind
    );
    ensure!(
        primary.subnet.as_ref().is_none_or(|subnet| *subnet == node.subnet),
        "the primary must be in the node's subnet, {}; remove its `subnet`",
        node.subnet
    );
    Ok(())
}
