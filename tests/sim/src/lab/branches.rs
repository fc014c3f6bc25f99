//! The resource controller's part in a lab without an API server: a branch for each pod that asks for one.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Node, manifests};
use crate::controller::{self, ENICONFIG_LABEL, Order, Placement};
use crate::os::{allow_missing, write_atomically};
use crate::scenario::is_true;
use crate::server::control::{self, Request};

/// A pod's wish for a branch. It is the pod's and not a sandbox's, so it lasts as long as the manifest.
#[derive(Deserialize, Serialize)]
pub struct Claim {
    groups: Vec<String>,
    /// Once it has a branch.
    pub annotation: Option<String>,
}

impl Claim {
    pub fn of(node: &Node, pod: &str) -> Option<Self> {
        serde_json::from_slice(&fs::read(file(node, pod)).ok()?).ok()
    }

    fn save(&self, node: &Node, pod: &str) -> Result<()> {
        write_atomically(&file(node, pod), &serde_json::to_string(self)?)
    }
}

fn file(node: &Node, pod: &str) -> PathBuf {
    node.lab.node_folder(node.name()).join("branches").join(pod)
}

/// A pod that has a branch keeps it, and its groups.
pub fn claim(node: &Node, pod: &str, groups: &[String]) -> Result<()> {
    if groups.is_empty() || Claim::of(node, pod).is_some_and(|claim| claim.annotation.is_some()) {
        return Ok(());
    }
    Claim { groups: groups.to_vec(), annotation: None }.save(node, pod)
}

/// The pod's annotation, if it claims a branch and has or can get one. Without it the pod goes on all the same.
pub fn grant(node: &Node, pod: &str) -> Result<Option<String>> {
    let Some(mut claim) = Claim::of(node, pod) else { return Ok(None) };
    if claim.annotation.is_none() {
        let answer = subnet(node).and_then(|subnet| {
            let placement = Placement { subnet, groups: claim.groups.clone() };
            control::ask(
                node.lab,
                &Request::Controller(Order::Branch { node: node.name().into(), placement }),
            )
        });
        match answer {
            Ok(annotation) => claim.annotation = annotation.as_str().map(String::from),
            Err(error) => eprintln!("eniac-sim: pod {pod} gets no branch: {error:#}"),
        }
        claim.save(node, pod)?;
    }
    Ok(claim.annotation)
}

pub fn release(node: &Node, pod: &str) -> Result<()> {
    if let Some(branch) = Claim::of(node, pod).and_then(|claim| controller::named_in(&claim.annotation?)) {
        control::ask(node.lab, &Request::Controller(Order::Release(branch)))?;
    }
    Ok(allow_missing(fs::remove_file(file(node, pod)))?)
}

/// The ENIConfig's, under custom networking.
fn subnet(node: &Node) -> Result<Option<String>> {
    let object = manifests::read(node, "node")?;
    let Some(name) = eniconfig(node, &object["metadata"]) else { return Ok(None) };
    let config = manifests::read(node, &format!("eniconfig-{name}"))?;
    let subnet = config["spec"]["subnet"].as_str();
    Ok(Some(subnet.with_context(|| format!("the ENIConfig {name} has no subnet"))?.into()))
}

/// No CNINode tells the controller here, so it takes the name that aws-node would.
fn eniconfig<'a>(node: &Node<'a>, metadata: &'a Value) -> Option<&'a str> {
    let variable = |name: &str| {
        let given = node.config.recipe.env.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
        given.or(node.spec.env.get(name)).map(String::as_str)
    };
    let key = |name| variable(name).unwrap_or("k8s.amazonaws.com/eniConfig");
    let (labels, annotations) = (&metadata["labels"], &metadata["annotations"]);
    let custom = variable("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG").is_some_and(is_true);
    let names = [
        &labels["vpc.amazonaws.com/externalEniConfig"],
        &annotations[key("ENI_CONFIG_ANNOTATION_DEF")],
        &labels[key("ENI_CONFIG_LABEL_DEF")],
    ];
    let chosen = names.into_iter().find_map(Value::as_str).unwrap_or("default");
    labels[ENICONFIG_LABEL].as_str().or(custom.then_some(chosen))
}
