//! What AWS's VPC resource controller does in EC2. Its Kubernetes side is in `lab`.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cloud::{Cloud, Eni, Instance, NewInterface, VLANS};
use crate::scenario::{InterfaceKind, Pairs};

/// The name of a pod's resource limit, and of its annotation.
pub const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";
/// A Node's label, which names its ENIConfig to the controller.
pub const ENICONFIG_LABEL: &str = "vpc.amazonaws.com/eniConfig";

#[derive(Deserialize, Serialize)]
pub enum Order {
    /// Answered with the value of the pod's annotation.
    Branch { node: String, placement: Placement },
    /// By the branch's ID.
    Release(String),
}

/// What is left out is as the node's primary has it.
#[derive(Default, Deserialize, Serialize)]
pub struct Placement {
    pub subnet: Option<String>,
    pub groups: Vec<String>,
}

/// The ID of the branch that an annotation names.
pub fn named_in(annotation: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(annotation).ok()?[0]["eniId"].as_str()?.into())
}

/// The controller has credentials of its own, so it meets none of the node's faults.
pub fn obey(cloud: &mut Cloud, order: Order) -> Result<Value> {
    let absent = !cloud.faults.controller;
    ensure!(!absent || matches!(order, Order::Release(_)), "the fault controller=false is set");
    cloud.as_operator(|cloud| match order {
        Order::Branch { node, placement } => add_branch(cloud, &node, placement).map(Value::from),
        Order::Release(id) => {
            delete_branches(cloud, |branch| branch.id == id);
            Ok(Value::Null)
        }
    })
}

fn add_branch(cloud: &mut Cloud, node: &str, placement: Placement) -> Result<String> {
    let instance = instance_of(cloud, node)?;
    let trunk = cloud.trunk_of(&instance.id).with_context(|| format!("{node} has no trunk"))?.id.clone();
    let used: Vec<_> = cloud.branches_of(&trunk).map(|(_, association)| association.vlan).collect();
    let vlan = VLANS.into_iter().find(|vlan| !used.contains(vlan));
    let vlan = vlan.with_context(|| format!("the trunk of {node} has all its {} branches", used.len()))?;

    let mut request = request(cloud, instance, InterfaceKind::Branch, placement)?;
    request.tags.insert("vpcresources.k8s.aws/vlan-id".into(), vlan.to_string());
    request.tags.insert("vpcresources.k8s.aws/trunk-eni-id".into(), trunk.clone());
    let branch = cloud.create(&request)?;
    let association = cloud
        .associate(&branch.id, &trunk, vlan)
        .inspect_err(|_| delete_branches(cloud, |other| other.id == branch.id))?;
    let details = json!([{
        "eniId": branch.id,
        "ifAddress": branch.mac,
        "privateIp": branch.addresses.first(),
        "ipv6Addr": "",
        "vlanId": vlan,
        "subnetCidr": branch.subnet.cidr,
        "subnetV6Cidr": "",
        "associationID": association.id,
    }]);
    Ok(details.to_string())
}

fn delete_branches(cloud: &mut Cloud, doomed: impl Fn(&Eni) -> bool) {
    cloud.enis.retain(|eni| eni.kind != InterfaceKind::Branch || !doomed(eni));
}

fn instance_of<'a>(cloud: &'a Cloud, node: &str) -> Result<&'a Instance> {
    let instance = cloud.instances.iter().find(|instance| instance.node == node);
    instance.with_context(|| format!("no instance is the node {node}"))
}

fn request(
    cloud: &Cloud,
    instance: &Instance,
    kind: InterfaceKind,
    placement: Placement,
) -> Result<NewInterface> {
    let primary = cloud.primary_of(&instance.id).context("the instance has no primary")?;
    let tags = [
        ("node.k8s.amazonaws.com/instance_id", instance.id.as_str()),
        ("eks:eni:owner", "eks-vpc-resource-controller"),
        ("kubernetes.io/cluster/lab", "owned"),
    ];
    Ok(NewInterface {
        subnet: placement.subnet.unwrap_or_else(|| primary.subnet.id.clone()),
        kind,
        groups: if placement.groups.is_empty() { primary.groups.clone() } else { placement.groups },
        description: format!("aws-k8s-{kind}-eni"),
        tags: Pairs::from(tags.map(|(key, value)| (key.to_owned(), value.to_owned()))),
        ..NewInterface::default()
    })
}
