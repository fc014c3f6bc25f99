//! Reads NetworkPolicy and both kinds of ClusterNetworkPolicy.
//!
//! A rule that cannot be read, or has a field that eniac does not implement, *fails closed* as the API of
//! ClusterNetworkPolicy specifies: a rule that allows matches nothing, and any other rule denies everything.

mod cluster;
mod event;
pub(crate) mod fields;
mod network;
#[cfg(test)]
mod tests;

use eniac_model::policy::{Action, PodSelector, Policy, PolicyDirection, PolicyKind, Rule, Selector, Tier};
use serde_json::Value;

use self::fields::{list, selector, unknown_field};
use crate::scalars::{items, scalar};

/// The name of every field of a policy that is read, other than those that other kinds have too.
pub const FIELDS: &[&str] = &[
    "action",
    "cidr",
    "destinationNamedPort",
    "destinationPort",
    "egress",
    "end",
    "endPort",
    "except",
    "from",
    "ingress",
    "ipBlock",
    "key",
    "matchExpressions",
    "matchLabels",
    "namedPort",
    "namespaceSelector",
    "namespaces",
    "networks",
    "nodes",
    "number",
    "operator",
    "podSelector",
    "policyTypes",
    "port",
    "portNumber",
    "portRange",
    "priority",
    "protocols",
    "range",
    "sctp",
    "start",
    "subject",
    "tcp",
    "tier",
    "to",
    "udp",
    "values",
];

/// Fails if it is not clear which pods the policy applies to, or in which order.
pub fn read(kind: PolicyKind, namespace: &str, name: &str, object: &Value) -> Result<Policy, String> {
    let spec = &object["spec"];
    if !spec.is_object() {
        return Err(format!("the {} {name:?} has no spec", kind.name()));
    }
    if let Some(field) =
        network::SPEC_FIELDS.iter().chain(cluster::SPEC_FIELDS).find(|field| object.get(field).is_some())
    {
        return Err(format!("the {} {name:?} has {field} outside its spec: indent it", kind.name()));
    }
    let mut policy = Policy {
        kind,
        name: name.to_owned(),
        uid: scalar(&object["metadata"]["uid"]).unwrap_or_default(),
        tier: Tier::NetworkPolicy,
        priority: 0,
        subject: PodSelector::default(),
        ingress: None,
        egress: None,
        unsupported: Vec::new(),
    };
    let directions = read_scope(&mut policy, namespace, spec)
        .map_err(|fault| format!("the {} {name:?}: {fault}", kind.name()))?;
    for direction in directions {
        let rules = read_rules(&mut policy, namespace, spec, direction);
        match direction {
            PolicyDirection::Ingress => policy.ingress = Some(rules),
            PolicyDirection::Egress => policy.egress = Some(rules),
        }
    }
    Ok(policy)
}

/// Reads what the policy applies to, and returns its directions.
fn read_scope(policy: &mut Policy, namespace: &str, spec: &Value) -> Result<Vec<PolicyDirection>, String> {
    let known = if policy.kind == PolicyKind::Network { network::SPEC_FIELDS } else { cluster::SPEC_FIELDS };
    let unknown = unknown_field(spec, known);
    policy.unsupported.extend(unknown.iter().map(|fault| format!("in spec, {fault}, and ignores it")));
    if policy.kind == PolicyKind::Network {
        if let Some(fault) = unknown.filter(|_| spec["podSelector"].is_null()) {
            return Err(format!("its spec has no podSelector, and {fault}"));
        }
        policy.name = format!("{namespace}/{}", policy.name);
        let pods = selector(&spec["podSelector"]).map_err(|fault| format!("spec.podSelector: {fault}"))?;
        policy.subject = PodSelector { namespaces: Selector::of_namespace(namespace), pods };
        return network::directions(spec);
    }
    policy.tier = cluster::tier(spec)?;
    policy.priority = cluster::priority(spec)?;
    policy.subject = cluster::subject(spec)?;
    Ok(PolicyDirection::ALL
        .into_iter()
        .filter(|direction| !items(&spec[direction.label()]).is_empty())
        .collect())
}

fn read_rules(policy: &mut Policy, namespace: &str, spec: &Value, direction: PolicyDirection) -> Vec<Rule> {
    let peers_field = if direction == PolicyDirection::Ingress { "from" } else { "to" };
    let mut rules = Vec::new();
    let listed = list(direction.label(), &spec[direction.label()]).unwrap_or_else(|fault| {
        policy.unsupported.push(format!("it has no {} rules, because {fault}", direction.label()));
        &[]
    });
    for (index, value) in listed.iter().enumerate() {
        let mut name = format!("{}[{index}]", direction.label());
        if let Some(own_name) = value["name"].as_str() {
            name = format!("{name} ({own_name})");
        }
        let read = match policy.kind {
            PolicyKind::Network => network::rule(value, name.clone(), peers_field, namespace),
            PolicyKind::Cluster | PolicyKind::EksCluster => cluster::rule(value, name.clone(), peers_field),
        };
        match read {
            Ok(rule) => rules.push(rule),
            Err(fault)
                if policy.kind == PolicyKind::Network || cluster::action(value) == Ok(Action::Allow) =>
            {
                policy.unsupported.push(format!("{name} allows nothing, because {fault}"));
            }
            Err(fault) => {
                policy.unsupported.push(format!("{name} denies everything, because {fault}"));
                rules.push(Rule { name, action: Action::Deny, peers: None, ports: None });
            }
        }
    }
    rules
}
