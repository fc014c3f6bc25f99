use std::fs;

use tempfile::TempDir;

use super::*;
use crate::settings::tests::{default_flags, values};

struct Rig {
    directory: TempDir,
    folder: Folder,
}

impl Rig {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { folder: Folder::new(directory.path().into(), Some("node1".into())), directory }
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let draft = self.directory.path().join("draft");
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, self.directory.path().join(name)).unwrap();
    }

    fn intent(&mut self) -> Intent {
        let flags = settings::Flags { manifests: Some(self.directory.path().into()), ..default_flags() };
        let environment = values(&[
            ("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true"),
            ("ENI_CONFIG_LABEL_DEF", "pool"),
            ("MY_NODE_NAME", "node1"),
        ]);
        self.folder.read().intent(&Settings::read(flags, environment).unwrap())
    }
}

fn eniconfig(name: &str) -> String {
    format!("kind: ENIConfig\nmetadata:\n  name: {name}\nspec:\n  subnet: subnet-{name}\n")
}

fn custom(subnets: &[&str], groups: &[&str]) -> Network {
    Network::Custom {
        subnets: subnets.iter().map(|id| SubnetId(id.to_string())).collect(),
        groups: groups.iter().map(|id| GroupId(id.to_string())).collect(),
    }
}

#[test]
fn the_eniconfig_is_chosen_in_aws_nodes_order() {
    let mut rig = Rig::new();
    rig.write("configs.yaml", ["default", "a", "b", "c"].map(eniconfig).join("---\n"));
    for (labels, annotations, chosen) in [
        ("{}", "{}", "default"),
        ("{pool: a}", "{}", "a"),
        ("{pool: a}", "{k8s.amazonaws.com/eniConfig: b}", "b"),
        ("{pool: a, vpc.amazonaws.com/externalEniConfig: c}", "{k8s.amazonaws.com/eniConfig: b}", "c"),
    ] {
        rig.write(
            "node.yaml",
            format!("kind: Node\nmetadata: {{name: node1, labels: {labels}, annotations: {annotations}}}"),
        );
        assert_eq!(rig.intent().policy.network, custom(&[&format!("subnet-{chosen}")], &[]));
    }
}

#[test]
fn a_missing_eniconfig_is_named_with_what_chose_it() {
    let mut rig = Rig::new();
    rig.write("a.yaml", eniconfig("a"));
    rig.write("node.yaml", "kind: Node\nmetadata: {name: node1, labels: {pool: b}}");
    let intent = rig.intent();
    let problem = intent.no_network.unwrap();
    assert_eq!(intent.policy.network, Network::Unknown);
    assert!(
        problem.cause.contains(r#"no ENIConfig "b""#) && problem.cause.contains("label pool"),
        "{problem}"
    );
    assert!(problem.fix.ends_with("one that exists: a."), "{problem}");
}

#[test]
fn names_and_ids_match_in_any_case() {
    let mut rig = Rig::new();
    rig.write("NODE.YAML", "kind: Node\nmetadata: {name: Node1, labels: {pool: ZONE-A}}");
    let config = r#"{"kind": "ENIConfig", "spec": {"subnet": "S-1"},
        "metadata": {"name": "Zone-a", "annotations": {"eniac.io/extra-subnets": "S-2 , s-1"}}}"#;
    rig.write("config.json", config);
    let intent = rig.intent();
    assert_eq!((intent.policy.network, intent.problems), (custom(&["s-1", "s-2"], &[]), vec![]));
}

#[test]
fn a_slip_in_an_edit_is_reported_and_changes_nothing() {
    let mut rig = Rig::new();
    rig.write("node.yaml", "kind: Node\nmetadata: {name: node1}");
    rig.write("config.yaml", eniconfig("default"));
    rig.intent();
    for (contents, fault) in [
        (eniconfig("default") + "  securityGroup: [sg-1]\n", "unknown field `securityGroup`"),
        ("kind: ENIConfig\nmetadata: {name: default}\nspec: {}".into(), "missing field `subnet`"),
        ("kind: ENIConfig\n\tmetadata: [".into(), "line 2"),
        ("k\0i\0n\0d\0".into(), "not UTF-8"),
        (eniconfig("other") + &"#".repeat(16 << 20), "longer than 16 MiB"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(100_000)), "its aliases"),
    ] {
        rig.write("config.yaml", contents);
        let intent = rig.intent();
        assert_eq!(intent.policy.network, custom(&["subnet-default"], &[]));
        assert!(intent.problems[0].cause.contains(fault), "{}", intent.problems[0]);
    }
}

#[test]
fn the_default_is_not_guessed_while_the_node_is_missing_or_unreadable() {
    let mut rig = Rig::new();
    rig.write("config.yaml", eniconfig("default"));
    assert!(rig.intent().no_network.unwrap().cause.starts_with(r#"the Node "node1""#));
    rig.write("node.yaml", "kind: Node\nmetadata: {name: node1, labels: {pool: b");
    assert_eq!(rig.intent().policy.network, Network::Unknown);
}

#[test]
fn extra_subnets_capacity_and_pending_pods_are_read() {
    let mut rig = Rig::new();
    rig.write(
        "all.yaml",
        "{kind: ENIConfig, metadata: {name: default, annotations: {eniac.io/extra-subnets: 's-2, s-1'}}, spec: {subnet: s-1, securityGroups: [sg-1]}}
---
{kind: Node, metadata: {name: node1, annotations: {eniac.io/warm-ip-target: 3}}, status: {capacity: {pods: 1k}}}
---
{kind: Pod, metadata: {name: waiting}, spec: {nodeName: node1}}
---
{kind: Pod, metadata: {name: elsewhere}, spec: {nodeName: node2}}
---
{kind: Pod, metadata: {name: host}, spec: {nodeName: node1, hostNetwork: true}}
---
{kind: Pod, metadata: {name: running}, spec: {nodeName: node1}, status: {phase: Running}}",
    );
    let policy = rig.intent().policy;
    assert_eq!(
        (policy.network, policy.max_pods, policy.targets.warm_ips),
        (custom(&["s-1", "s-2"], &["sg-1"]), Some(1000), 3)
    );
    assert_eq!(rig.folder.read().pending_pods().collect::<Vec<_>>(), ["default/waiting"]);
}

fn item(kind: Kind, yaml: &str) -> Item {
    Item::read(kind, &serde_yaml_ng::from_str(yaml).unwrap())
}

fn intent_of(mirror: &Mirror, settings: &[(&str, &str)]) -> Intent {
    let environment = values(&[&[("KUBECONFIG", "unread")], settings].concat());
    mirror.cluster().intent(&Settings::read(default_flags(), environment).unwrap())
}

const CUSTOM: [(&str, &str); 1] = [("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true")];

/// Of a cordoned Node and the ENIConfig "default", with every watch running.
fn watching() -> Mirror {
    let mut mirror = Mirror::new("node1".into(), Cluster::default());
    mirror.apply(
        Kind::Node,
        Change::Applied(item(Kind::Node, "{metadata: {name: node1}, spec: {unschedulable: true}}")),
    );
    mirror.apply(Kind::EniConfig, Change::Listed(vec![item(Kind::EniConfig, &eniconfig("default"))]));
    Kind::ALL.into_iter().for_each(|kind| mirror.apply(kind, Change::Watching));
    mirror
}

#[test]
fn no_network_is_guessed_before_the_api_server_has_shown_the_node() {
    let mut mirror = Mirror::new("node1".into(), Cluster::default());
    assert_eq!(intent_of(&mirror, &[]).policy.network, Network::Unknown);
    mirror.apply(Kind::Node, Change::Listed(Vec::new()));
    mirror.apply(Kind::Node, Change::Watching);
    assert_eq!(intent_of(&mirror, &[]).no_network.unwrap().cause, r#"the API server has no Node "node1""#);
}

#[test]
fn an_outage_or_a_bad_edit_is_reported_and_changes_nothing() {
    let (mut mirror, down) = (watching(), Problem::new("down", ""));
    mirror.apply(Kind::EniConfig, Change::Failed(down.clone()));
    assert_eq!(intent_of(&mirror, &[]).problems, [], "ENIConfigs do not matter without custom networking");
    mirror.apply(
        Kind::EniConfig,
        Change::Listed(vec![item(Kind::EniConfig, "{metadata: {name: default}, spec: {}}")]),
    );
    let intent = intent_of(&mirror, &CUSTOM);
    assert_eq!((intent.policy.network, &intent.problems[0]), (custom(&["subnet-default"], &[]), &down));
    assert!(intent.problems[1].cause.contains("missing field `subnet`"));

    mirror.apply(Kind::EniConfig, Change::Listed(Vec::new()));
    mirror.apply(Kind::EniConfig, Change::Watching);
    let intent = intent_of(&mirror, &CUSTOM);
    assert_eq!((intent.policy.network, intent.problems), (Network::Unknown, vec![]));
}

#[test]
fn pods_come_and_go_and_a_list_replaces_them_all() {
    let pod = |name| {
        item(Kind::Pod, &format!("{{metadata: {{name: {name}, namespace: n}}, spec: {{nodeName: node1}}}}"))
    };
    let mut mirror = watching();
    mirror.apply(Kind::Pod, Change::Applied(pod("missed")));
    mirror.apply(Kind::Pod, Change::Listed(vec![pod("a"), pod("b")]));
    mirror.apply(Kind::Pod, Change::Deleted(pod("a")));
    assert_eq!(mirror.cluster().pending_pods().collect::<Vec<_>>(), ["n/b"]);
}

#[test]
fn a_cordon_freezes_the_pool_unless_that_is_turned_off() {
    assert!(intent_of(&watching(), &[]).policy.cordoned);
    assert!(!intent_of(&watching(), &[("AWS_MANAGE_ENIS_NON_SCHEDULABLE", "true")]).policy.cordoned);
}

#[test]
fn only_the_same_node_on_the_same_instance_trusts_what_was_stored() {
    let folder = tempfile::tempdir().unwrap();
    let network = |instance, node: &str| {
        let mirror = Mirror::new(node.into(), Memory::open(folder.path(), instance, node).1);
        intent_of(&mirror, &CUSTOM).policy.network
    };
    Memory::open(folder.path(), "i-1", "node1").0.save(&watching().cluster()).unwrap();
    assert_eq!(network("i-1", "node1"), custom(&["subnet-default"], &[]));
    assert_eq!([network("i-2", "node1"), network("i-1", "node2")], [Network::Unknown, Network::Unknown]);

    let stored = r#"{"version":1,"instance_id":"i-1",
        "node":{"name":"node1","labels":{},"annotations":{},"pod_capacity":110,"is_cordoned":false},
        "eniconfigs":[{"name":"default","annotations":{},"subnet":"s","security_groups":["g"]}]}"#;
    for (contents, expected) in [
        (stored, custom(&["s"], &["g"])),
        (&stored.replace(":1,", ":2,"), Network::Unknown),
        (&stored[..60], Network::Unknown),
    ] {
        fs::write(folder.path().join("cluster.json"), contents).unwrap();
        assert_eq!(network("i-1", "node1"), expected);
    }
}
