//! Parses the objects in a manifest file, whether a person or kubectl wrote the file.

use std::io::Read;

use eniac_model::cluster::{Kind, Object};
use eniac_model::policy::PolicyKind;
use eniac_model::text::did_you_mean;
use serde_json::Value;

use crate::objects::{self, FIELDS};
use crate::{policy, services};

pub const MAX_MIB: u64 = 16;
/// The kinds that are read. A Node is read twice, since it may be both this node and a policy's peer.
const KINDS: [Kind; 9] = [
    Kind::Node,
    Kind::PeerNode,
    Kind::EniConfig,
    Kind::Pod,
    Kind::Namespace,
    Kind::Service,
    Kind::EndpointSlice,
    Kind::Policy(PolicyKind::Network),
    Kind::Policy(PolicyKind::Cluster),
];

/// Returns the objects in the file. Objects of kinds that eniac does not use are skipped.
pub fn read(file: impl Read) -> Result<Vec<Object>, String> {
    let mut objects = Vec::new();
    for mut document in eniac_documents::read::<Value>(file, MAX_MIB)? {
        normalize_field_names(&mut document)?;
        collect_objects(&document, None, &mut objects)?;
    }
    Ok(objects)
}

/// Appends the objects in `value`. The items of a list such as `PodList` have no `kind`, so `implied` supplies it.
fn collect_objects(value: &Value, implied: Option<&str>, objects: &mut Vec<Object>) -> Result<(), String> {
    match value {
        Value::Null => return Ok(()),
        Value::Array(items) => {
            return items.iter().try_for_each(|item| collect_objects(item, implied, objects));
        }
        _ => {}
    }
    let written = value["kind"].as_str().or(implied).ok_or("an object in it has no kind")?;
    let written = written.trim().to_lowercase();
    if let Some(item_kind) = written.strip_suffix("list") {
        let implied = if item_kind.is_empty() { None } else { Some(item_kind) };
        return collect_objects(&value["items"], implied, objects);
    }
    if !written.is_ascii() {
        return Err(format!("the kind {written:?} has characters that are not ASCII: type it again"));
    }
    let kinds: Vec<_> = KINDS.into_iter().filter(|kind| kind.name().eq_ignore_ascii_case(&written)).collect();
    if kinds.is_empty()
        && let Some(meant) = did_you_mean(&written, KINDS.map(Kind::name), 1 + written.len() / 7)
    {
        return Err(format!("there is no kind {written:?}: did you mean {meant}?"));
    }
    let group = value["apiVersion"].as_str().unwrap_or_default().split('/').next();
    let is_in_policy_group = PolicyKind::ALL.iter().any(|kind| Some(kind.group()) == group);
    if kinds.is_empty() && is_in_policy_group && written.contains("policy") {
        return Err(format!(
            "eniac does not enforce the kind {written:?}: use NetworkPolicy or ClusterNetworkPolicy"
        ));
    }
    for kind in kinds {
        objects.extend(objects::read(kind_in_group(kind, value)?, value)?);
    }
    Ok(())
}

/// Several projects have kinds with the names of policies, and only `apiVersion` tells them apart.
fn kind_in_group(kind: Kind, object: &Value) -> Result<Kind, String> {
    let (Kind::Policy(_), Some(version)) = (kind, object["apiVersion"].as_str()) else { return Ok(kind) };
    let candidates = || PolicyKind::ALL.into_iter().filter(|candidate| candidate.name() == kind.name());
    let group = version.trim().split('/').next().unwrap_or_default();
    candidates().find(|candidate| candidate.group().eq_ignore_ascii_case(group)).map(Kind::Policy).ok_or_else(
        || {
            let known: Vec<_> =
                candidates().map(|known| format!("{}/{}", known.group(), known.version())).collect();
            format!(
                "a {} has the apiVersion {version:?}: eniac enforces only {}",
                kind.name(),
                known.join(" and ")
            )
        },
    )
}

/// Corrects the case of field names. Otherwise `Labels:` would be ignored, and the node would silently get another
/// ENIConfig.
fn normalize_field_names(value: &mut Value) -> Result<(), String> {
    if let Value::Array(items) = value {
        return items.iter_mut().try_for_each(normalize_field_names);
    }
    let Value::Object(fields) = value else { return Ok(()) };
    for (key, mut value) in std::mem::take(fields) {
        let field = FIELDS
            .iter()
            .chain(policy::FIELDS)
            .chain(services::FIELDS)
            .find(|field| key.eq_ignore_ascii_case(field));
        // The keys of labels and annotations are names, in which case matters.
        if field.is_some_and(|field| !["labels", "annotations", "matchLabels"].contains(field)) {
            normalize_field_names(&mut value)?;
        }
        if fields.insert(field.map_or(key, |field| (*field).into()), value).is_some() {
            return Err(format!("`{}` appears twice, in different case: remove one", field.unwrap_or(&"")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A conventionally written manifest, from which the tests derive their variants.
    const CLEAN: &str = "\
kind: ENIConfig
metadata:
  name: zone-a
spec:
  subnet: subnet-0a
  securityGroups: [sg-0a, sg-0b]
---
kind: Node
metadata:
  name: node1
  labels: {Kind: gpu}
  annotations: {eniac.io/warm-ip-target: '3'}
spec:
  unschedulable: true
status:
  capacity: {pods: '110'}
---
kind: Pod
metadata: {name: web, namespace: shop, uid: u1}
spec:
  nodeName: node1
  containers: [{resources: {limits: {vpc.amazonaws.com/pod-eni: '1'}}}]
status: {phase: Pending}
---
kind: Pod
metadata: {name: running}
spec: {nodeName: node1}
status: {podIP: 10.0.0.5}
---
kind: Pod
metadata: {name: of-the-host}
spec: {nodeName: node1, hostNetwork: true}
";

    fn edited(edits: &[(&str, &str)]) -> String {
        edits.iter().fold(CLEAN.into(), |text: String, (from, to)| {
            assert!(text.contains(from), "{from}");
            text.replace(from, to)
        })
    }

    #[test]
    fn every_spelling_and_format_gives_the_same_objects() {
        let clean = read(CLEAN.as_bytes()).unwrap();
        let [Object::EniConfig(config), Object::Node(node), Object::Pod(web), Object::Pod(running)] =
            &clean[..]
        else {
            panic!("{clean:?}")
        };
        assert_eq!(config.security_groups, ["sg-0a", "sg-0b"]);
        assert_eq!(
            (node.labels["Kind"].as_str(), node.pod_capacity, node.is_cordoned),
            ("gpu", Some(110), true)
        );
        assert!(web.wants_branch && web.is_pending && !running.is_pending);

        let items: Vec<Value> = eniac_documents::read(CLEAN.as_bytes(), 1).unwrap();
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items, "metadata": {} });
        let typed_list = |item: &serde_json::Value| {
            let mut item = item.as_object().unwrap().clone();
            let kind = format!("{}List", item.remove("kind").unwrap().as_str().unwrap());
            format!("{:#}\n", json!({ "kind": kind, "items": [item] }))
        };
        let in_capitals = |text: String, field: &&str| {
            text.replace(&format!("{field}:"), &format!("{}:", field.to_uppercase()))
        };
        for variant in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
            format!("---\n# Ours.\n{CLEAN}---\n---\nkind: ConfigMap\n---\nkind: List\nitems: []\n"),
            serde_saphyr::to_string(&list).unwrap(),
            format!("{list:#}").replace("  ", "\t").replace("List", "LIST"),
            json!(items).to_string(),
            items.iter().map(typed_list).collect(),
            FIELDS.iter().fold(CLEAN.into(), in_capitals),
            edited(&[
                ("ENIConfig", "ENICONFIG"),
                ("zone-a", "Zone-A"),
                ("node1", "NODE1"),
                ("Pending", "PENDING"),
            ]),
            edited(&[("subnet-0a", "' SUBNET-0A '"), ("[sg-0a, sg-0b]", "SG-0A, sg-0b,")]),
            edited(&[("[sg-0a, sg-0b]", "\n  - sg-0a, sg-0b\n  -"), ("true", "Yes")]),
            edited(&[("'", ""), ("true", "'True'")]),
            edited(&[("{name: running}", "{<<: {name: running}}")]),
        ] {
            assert_eq!(read(variant.as_bytes()).as_ref(), Ok(&clean), "{variant}");
        }
    }

    #[test]
    fn an_ambiguous_value_is_reported_with_its_fix() {
        for (from, to, expected) in [
            ("subnet-0a", "subnet-0a, subnet-0b", "the others in the annotation eniac.io/extra-subnets"),
            ("subnet-0a", "[subnet-0a, subnet-0b]", "the others in the annotation eniac.io/extra-subnets"),
            ("subnet-0a", "10.0.16.0/20", "give the subnet's id"),
            ("subnet-0a", "''", "give the subnet's id"),
            ("[sg-0a, sg-0b]", "[{id: sg-0a}]", "spec.securityGroups is not a list of ids"),
            ("securityGroups", "security_groups", "expected `subnet` or `securityGroups`"),
            ("'3'", "[1, 2]", "eniac.io/warm-ip-target is not text: put it in quotes"),
            ("unschedulable: true", "unschedulable: maybe", "spec.unschedulable is neither true nor false"),
            ("ENIConfig", "ENIConfigs", "did you mean ENIConfig?"),
            ("kind: Node", "kind: \u{ff2e}\u{ff4f}\u{ff44}\u{ff45}", "not ASCII"),
            ("kind: Node", "kind: Nod", "did you mean Node?"),
            ("name: zone-a", "name:", "metadata.name is empty"),
            ("  name: node1", "  name: node1\n  Name: node2", "`name` appears twice"),
        ] {
            let fault = read(edited(&[(from, to)]).as_bytes()).unwrap_err();
            assert!(fault.contains(expected), "{to}: {fault}");
        }
    }
}
