//! Each way of launching a node, filled with pods.

use std::collections::BTreeSet;

use eniac_e2e::{Eni, Lab, Plan, Pod, assert_mentions, eventually};
use serde_json::Value;

/// Adds pods, and checks where each one's address is and how the VPC and the internet see it.
fn fill(lab: &Lab, count: usize, subnet: &str) -> Vec<Pod> {
    let node = lab.node();
    let rules = node.run("ip rule");
    let pods = lab.add_pods(0..count);
    assert_eq!(pods.iter().map(|pod| pod.address).collect::<BTreeSet<_>>().len(), count);

    let enis = lab.enis();
    let peer = lab.host("peer");
    let internet = lab.host("internet");
    let node_address = node.address();
    for pod in &pods {
        let eni = enis.iter().find(|eni| eni.holds(pod.address)).unwrap();
        assert!(eni.subnet == subnet && eni.addresses[0] != pod.address, "{} is on {eni:?}", pod.address);
        assert_eq!(pod.seen_by(&peer), pod.address);
        assert_eq!(pod.seen_by(&internet), node_address);
        assert_eq!(peer.seen_by(pod), peer.address());
    }
    lab.assert_vpc_dropped_nothing();
    assert_eq!(node.run("ip rule"), rules);
    assert_eq!(node.run("nft list ruleset; iptables-legacy-save 2>/dev/null || true"), "");
    pods
}

/// Adds 250 pods, asserts that no `efa-only` interface was changed, and returns the ENIs that hold pods.
fn fill_p5(lab: &Lab) -> Vec<Eni> {
    let untouchable = |enis: Vec<Eni>| {
        enis.into_iter().filter(|eni| eni.kind == "efa-only").map(|eni| eni.json).collect::<Vec<_>>()
    };
    let efa_only = untouchable(lab.enis());
    let pods = fill(lab, 250, "subnet-pod");
    assert_eq!(untouchable(lab.enis()), efa_only);
    assert!(efa_only.iter().all(|eni| eni["tags"] == serde_json::json!({})));
    let used: Vec<_> =
        lab.enis().into_iter().filter(|eni| eni.subnet == "subnet-pod" && eni.kind != "efa-only").collect();
    // Each ENI holds 49 pod addresses, and the pool keeps no spares beyond the Node's capacity.
    assert_eq!((used.len(), used.iter().map(|eni| eni.addresses.len() - 1).sum()), (6, pods.len()));
    used
}

fn slots(enis: &[Eni]) -> BTreeSet<(u64, u64)> {
    enis.iter().map(|eni| eni.slot.unwrap()).collect()
}

#[test]
fn a_p5_with_a_free_slot_on_card_0_uses_it_first() {
    let lab = Lab::up("p5-custom-networking");
    assert_eq!(slots(&fill_p5(&lab)), BTreeSet::from([(0, 1), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0)]));
}

#[test]
fn a_p5_with_card_0_full_uses_the_others() {
    let lab =
        Plan::new("p5-card0-full").fault("device-index-bound=true").fault("efa-only-address-keys=empty").up();
    assert_eq!(slots(&fill_p5(&lab)), (1..=6).map(|card| (card, 1)).collect());
}

#[test]
fn a_trunk_is_adopted_before_any_eni_is_created() {
    for (scenario, card) in [("p5-hand-attached-trunk", 0), ("p5-card4-trunk", 4)] {
        let lab = Lab::up(scenario);
        let eni = lab.eni_of(lab.add_pod("first").address);
        assert_eq!(
            (eni.kind.as_str(), eni.slot.unwrap().0, lab.calls("CreateNetworkInterface")),
            ("trunk", card, 0)
        );
        assert_eq!(eni.json["tags"], serde_json::json!({}));
        drop(lab);
        assert_eq!(fill_p5(&Lab::up(scenario)).iter().filter(|eni| eni.kind == "trunk").count(), 1);
    }
}

#[test]
fn karpenters_efas_in_the_nodes_subnet_get_no_pods() {
    let lab = Lab::up("p5-karpenter");
    fill_p5(&lab);
    assert!(lab.enis().iter().filter(|eni| eni.kind == "efa").all(|eni| eni.addresses.len() == 1));
}

#[test]
fn without_custom_networking_karpenters_efas_are_adopted() {
    let lab = Plan::new("p5-karpenter").env("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=false").up();
    fill(&lab, 120, "subnet-node");
    assert_eq!(lab.calls("CreateNetworkInterface"), 0);
}

#[test]
fn a_g5_with_stock_settings_fills_up_and_then_says_so() {
    let lab = Lab::up("g5-stock-settings");
    assert_mentions(&lab.log(), &["NETWORK_POLICY_ENFORCING_MODE asks for AWS's policy agent"]);
    fill(&lab, 56, "subnet-node");
    let error = lab.try_add_pod("extra", &[]).unwrap_err();
    assert_mentions(
        &format!("{}. {}", error.cause, error.fix),
        &["card 0 is full", "can address 56 pods", "maxPods"],
    );

    let created = &lab.enis()[1].json;
    let instance = lab.state()["instances"]["node1"].clone();
    assert_eq!(created["description"], format!("aws-K8S-{}", instance.as_str().unwrap()));
    assert_eq!(
        (&created["tags"]["node.k8s.amazonaws.com/instance_id"], &created["delete_on_termination"]),
        (&instance, &true.into())
    );
    assert_eq!(
        [&created["tags"]["eks:eni:owner"], &created["tags"]["cluster.k8s.amazonaws.com/name"]],
        ["amazon-vpc-cni", "example"]
    );
    assert!(created["tags"]["node.k8s.amazonaws.com/createdAt"].as_str().unwrap().ends_with('Z'));
}

#[test]
fn a_label_chooses_an_eniconfig_in_a_secondary_cidr() {
    fill(&Lab::up("secondary-cidr"), 18, "subnet-pod-b");
}

#[test]
fn pods_get_only_the_eniconfigs_groups() {
    let lab = (Plan::new("m5-routed-client").add("security_group", r#"id = "sg-pods""#))
        .set("eniconfig", 0, r#"security_groups = ["sg-pods"]"#)
        .interface(r#"cards = "0", device = 1, subnet = "subnet-pod", addresses = 5"#)
        .up();
    let eni = lab.eni_of(lab.add_pod("web").address);
    assert_eq!((eni.slot, &eni.json["security_groups"]), (Some((0, 2)), &serde_json::json!(["sg-pods"])));
    assert_eq!(lab.enis()[1].addresses.len(), 6, "the other ENI's addresses are not eniac's to take");
}

#[test]
fn cards_without_ip_are_skipped_on_a_type_newer_than_the_agent() {
    let cards = r#"[{ slots = 1 }, { slots = 2, types = ["efa-only"] }, { slots = 1 }]"#;
    let lab = (Plan::new("m5-routed-client").add(
        "instance_type",
        &format!("name = \"p99.large\"\naddresses_per_interface = 8\ncards = {cards}"),
    ))
    .set("node", 0, r#"type = "p99.large""#)
    .up();
    assert_eq!(lab.eni_of(fill(&lab, 7, "subnet-pod")[0].address).slot, Some((2, 0)));
    assert_eq!(lab.calls("AttachNetworkInterface"), 1);
}

#[test]
fn the_built_in_table_serves_when_the_type_cannot_be_described() {
    let lab = Plan::new("p5-card0-full").fault("deny=DescribeInstanceTypes,DescribeSubnets").up();
    fill(&lab, 60, "subnet-pod");
    assert_mentions(&lab.node().run("eniac status"), &["built-in table", "at most 1519"]);
}

#[test]
fn a_refused_attach_is_explained_and_the_printed_change_fixes_it() {
    for code in ["AttachmentLimitExceeded", "InvalidParameterCombination"] {
        let plan = || {
            Plan::new("p5-card0-full")
                .fault("attach-beside-efa-only=false")
                .fault(&format!("attach-refusal-code={code}"))
        };
        let lab = plan().up_without_agent();
        lab.start_unready_agent(&[]);
        let (cause, fix) = lab.await_problem("no network card");
        assert_mentions(&cause, &["card 0 is full", "cards 1-31 refused one", code]);
        assert_eq!(lab.try_add_pod("web", &[]).unwrap_err().fix, fix);
        assert_mentions(&lab.log(), &[&fix]);
        eventually("the refused ENI is deleted", || lab.enis().iter().all(|eni| eni.slot.is_some()));
        assert_eq!((lab.calls("CreateNetworkInterface"), lab.calls("AttachNetworkInterface")), (1, 31));
        assert_eq!(lab.path("cni_configs").read_dir().unwrap().count(), 0, "the node would be Ready");

        let entries: Vec<Value> = serde_json::from_str(&fix[fix.find('[').unwrap()..]).unwrap();
        let fixed = entries.iter().fold(plan(), |plan, entry| {
            let [card, device, kind, subnet, groups] = ["NetworkCardIndex", "DeviceIndex", "InterfaceType", "SubnetId", "Groups"].map(|key| &entry[key]);
            plan.interface(&format!(r#"cards = "{card}", device = {device}, type = {kind}, subnet = {subnet}, security_groups = {groups}"#))
        });
        let lab = fixed.up();
        fill_p5(&lab);
        assert_eq!(lab.calls("AttachNetworkInterface"), 0);
    }
}
