//! The rules of a NetworkPolicy.

use eniac_model::policy::{Action, PeerSelector, PodSelector, PolicyDirection, PortSelector, Rule, Selector};
use serde_json::Value;

use super::fields::{fields, list, port_name, port_range, protocol, range, selector, word};
use crate::scalars::items;

pub const SPEC_FIELDS: &[&str] = &["podSelector", "policyTypes", "ingress", "egress"];

/// Returns the directions in which the policy isolates its pods.
pub fn directions(spec: &Value) -> Result<Vec<PolicyDirection>, String> {
    let choices = [("Ingress", PolicyDirection::Ingress), ("Egress", PolicyDirection::Egress)];
    match items(&spec["policyTypes"]) {
        // The API server fills in this default.
        [] if items(&spec["egress"]).is_empty() => Ok(vec![PolicyDirection::Ingress]),
        [] => Ok(PolicyDirection::ALL.into()),
        types => types.iter().map(|name| word("spec.policyTypes", name, &choices)).collect(),
    }
}

/// An empty list of peers or ports matches all of them.
pub fn rule(value: &Value, name: String, peers_field: &str, namespace: &str) -> Result<Rule, String> {
    let [peers, ports] = fields(value, [peers_field, "ports"])?;
    let (peers, ports) = (list(peers_field, peers)?, list("ports", ports)?);
    let peers: Vec<_> = peers.iter().map(|value| peer(value, namespace)).collect::<Result<_, _>>()?;
    let ports: Vec<_> = ports.iter().map(port).collect::<Result<_, _>>()?;
    Ok(Rule {
        name,
        action: Action::Allow,
        peers: (!peers.is_empty()).then_some(peers),
        ports: (!ports.is_empty()).then_some(ports),
    })
}

fn peer(value: &Value, namespace: &str) -> Result<PeerSelector, String> {
    match fields(value, ["podSelector", "namespaceSelector", "ipBlock"])? {
        [Value::Null, Value::Null, Value::Null] => {
            Err("a peer has no podSelector, namespaceSelector or ipBlock (write {} to select everything)"
                .into())
        }
        [Value::Null, Value::Null, block] => {
            let [cidr, except] = fields(block, ["cidr", "except"])?;
            Ok(PeerSelector::Block {
                range: range(cidr)?,
                except: items(except).iter().map(range).collect::<Result<_, _>>()?,
            })
        }
        [pods, namespaces, Value::Null] => Ok(PeerSelector::Pods(PodSelector {
            namespaces: if namespaces.is_null() {
                Selector::of_namespace(namespace)
            } else {
                selector(namespaces)?
            },
            pods: selector(pods)?,
        })),
        _ => Err("a peer has both an ipBlock and a selector (make them two items of the list)".into()),
    }
}

fn port(value: &Value) -> Result<PortSelector, String> {
    let [protocol_name, first, last] = fields(value, ["protocol", "port", "endPort"])?;
    let protocol = protocol(protocol_name)?;
    Ok(match (port_name(first), first, last) {
        (Some(name), _, Value::Null) => PortSelector::Named(Some(protocol), name),
        (_, Value::Null, Value::Null) => PortSelector::Range(protocol, 0..=u16::MAX),
        (_, first, Value::Null) => PortSelector::Range(protocol, port_range(first, first)?),
        (_, first, last) => PortSelector::Range(protocol, port_range(first, last)?),
    })
}
