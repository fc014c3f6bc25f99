//! The rules of a ClusterNetworkPolicy. Upstream's form lists `protocols`, and EKS's form lists `ports`.

use eniac_model::policy::{
    Action, PeerSelector, PodSelector, PortProtocol, PortSelector, Rule, Selector, Tier,
};
use serde_json::Value;

use super::fields::{fields, port_name, port_range, protocol, range, selector, word};
use crate::scalars::{items, scalar};

pub const SPEC_FIELDS: &[&str] = &["tier", "priority", "subject", "ingress", "egress"];
const MAX_PRIORITY: u16 = 1000;

pub fn tier(spec: &Value) -> Result<Tier, String> {
    word("spec.tier", &spec["tier"], &[("Admin", Tier::Admin), ("Baseline", Tier::Baseline)])
}

pub fn priority(spec: &Value) -> Result<u16, String> {
    let priority = scalar(&spec["priority"]).and_then(|text| text.trim().parse().ok());
    priority
        .filter(|priority| *priority <= MAX_PRIORITY)
        .ok_or(format!("spec.priority is not a number from 0 to {MAX_PRIORITY}"))
}

pub fn subject(spec: &Value) -> Result<PodSelector, String> {
    let read = || {
        let (field, value) = only_field(&spec["subject"], ["namespaces", "pods"])?;
        pods(field, value)
    };
    read().map_err(|fault| format!("spec.subject: {fault}"))
}

pub fn action(rule: &Value) -> Result<Action, String> {
    word(
        "action",
        &rule["action"],
        &[("Accept", Action::Allow), ("Deny", Action::Deny), ("Pass", Action::Pass)],
    )
}

pub fn rule(value: &Value, name: String, peers_field: &str) -> Result<Rule, String> {
    let [_, _, peers, protocols, ports] =
        fields(value, ["name", "action", peers_field, "protocols", "ports"])?;
    let peers: Vec<_> = items(peers).iter().map(peer).collect::<Result<_, _>>()?;
    if peers.is_empty() {
        return Err(format!("the rule has no peer in {peers_field}"));
    }
    let ports = items(protocols).iter().map(upstream_port).chain(items(ports).iter().map(eks_port));
    let ports: Vec<_> = ports.collect::<Result<_, _>>()?;
    Ok(Rule {
        name,
        action: action(value)?,
        peers: Some(peers.concat()),
        ports: (!ports.is_empty()).then_some(ports),
    })
}

/// Returns the one field that is set. If none is, the API server has removed a field that its CRD does not have.
fn only_field<'a, const N: usize>(
    object: &'a Value,
    names: [&'a str; N],
) -> Result<(&'a str, &'a Value), String> {
    let mut set = names.into_iter().zip(fields(object, names)?).filter(|(_, value)| !value.is_null());
    match (set.next(), set.next()) {
        (Some(field), None) => Ok(field),
        _ => Err(format!("{object} does not have exactly one of {}", names.join(", "))),
    }
}

fn pods(field: &str, value: &Value) -> Result<PodSelector, String> {
    if field == "namespaces" {
        return Ok(PodSelector { namespaces: selector(value)?, pods: Selector::default() });
    }
    let [namespaces, pods] = fields(value, ["namespaceSelector", "podSelector"])?;
    Ok(PodSelector { namespaces: selector(namespaces)?, pods: selector(pods)? })
}

fn peer(value: &Value) -> Result<Vec<PeerSelector>, String> {
    match only_field(value, ["namespaces", "pods", "nodes", "networks"])? {
        ("nodes", nodes) => Ok(vec![PeerSelector::Nodes(selector(nodes)?)]),
        ("networks", networks) => items(networks)
            .iter()
            .map(|text| Ok(PeerSelector::Block { range: range(text)?, except: Vec::new() }))
            .collect(),
        (field, value) => Ok(vec![PeerSelector::Pods(pods(field, value)?)]),
    }
}

fn named_port(name: &Value) -> Result<PortSelector, String> {
    port_name(name)
        .map(|name| PortSelector::Named(None, name))
        .ok_or(format!("{name} is not the name of a port"))
}

fn upstream_port(value: &Value) -> Result<PortSelector, String> {
    let (protocol, attributes) = match only_field(value, ["tcp", "udp", "sctp", "destinationNamedPort"])? {
        ("tcp", attributes) => (PortProtocol::Tcp, attributes),
        ("udp", attributes) => (PortProtocol::Udp, attributes),
        ("sctp", attributes) => (PortProtocol::Sctp, attributes),
        (_, name) => return named_port(name),
    };
    let (_, port) = only_field(attributes, ["destinationPort"])?;
    let [first, last] = match only_field(port, ["number", "range"])? {
        ("number", number) => [number, number],
        (_, range) => fields(range, ["start", "end"])?,
    };
    Ok(PortSelector::Range(protocol, port_range(first, last)?))
}

fn eks_port(value: &Value) -> Result<PortSelector, String> {
    let [protocol_name, first, last] = match only_field(value, ["portNumber", "portRange", "namedPort"])? {
        ("portNumber", number) => {
            let [protocol_name, port] = fields(number, ["protocol", "port"])?;
            [protocol_name, port, port]
        }
        ("portRange", range) => fields(range, ["protocol", "start", "end"])?,
        (_, name) => return named_port(name),
    };
    Ok(PortSelector::Range(protocol(protocol_name)?, port_range(first, last)?))
}
