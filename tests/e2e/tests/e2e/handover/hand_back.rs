//! `eniac uninstall`, and the setting that restricts eniac to what can be handed back.

use eniac_e2e::aws_node::{AwsNode, Iptables};
use eniac_e2e::{Connection, Host, Lab, Plan, UdpFlow, assert_mentions, under_traffic};
use serde_json::Value;

use super::{CHECKPOINT, OldNode, allocation, vpc};
use crate::datapath::Testbed;
use crate::loading::attach_modes;

/// The entries of aws-node's checkpoint `file`, sorted by pod name and without their timestamps.
fn allocations(node: &Host, file: &str) -> Vec<Value> {
    let checkpoint: Value = serde_json::from_str(&node.run(&format!("cat {file}"))).unwrap();
    assert_eq!(checkpoint["version"], "vpc-cni-ipam/1");
    let mut allocations = checkpoint["allocations"].as_array().unwrap().clone();
    for allocation in &mut allocations {
        assert!(
            allocation.as_object_mut().unwrap().remove("allocationTimestamp").unwrap().as_u64() > Some(0)
        );
    }
    allocations.sort_by_key(|it| it["metadata"]["k8sPodName"].to_string());
    allocations
}

/// The ids of the programs that the pins hold now.
fn programs(node: &Host) -> Vec<String> {
    let listed =
        node.run("for it in /sys/fs/bpf/eniac/current/programs/*; do bpftool prog show pinned $it; done");
    listed
        .lines()
        .filter(|line| line.contains("sched_cls"))
        .map(|line| line.split(':').next().unwrap().into())
        .collect()
}

/// Asserts that eniac's seven tc programs, its pins, its CNI config and its state files are gone.
#[track_caller]
fn assert_gone(lab: &Lab, programs: &[String]) {
    let node = lab.node();
    assert_eq!((programs.len(), node.run("ls /sys/fs/bpf | grep eniac || true")), (7, String::new()));
    let is_loaded = |id| node.succeeds(&format!("bpftool prog show id {id}"));
    eniac_e2e::eventually("no program is left", || !programs.iter().any(is_loaded));
    assert!(node.succeeds("eniac probe uninstalled"));
    assert_eq!(lab.path("cni_configs").read_dir().unwrap().count(), 0);
    assert_eq!(lab.path("state_dirs").read_dir().unwrap().count(), 0);
}

#[test]
fn a_node_is_handed_back_with_its_connections_in_the_vpc() {
    let old = OldNode::new(Iptables::Nft);
    let lab = &old.lab;
    let [first, second, third] = &old.pods;
    let node = lab.node();
    let peer = lab.host("peer");
    node.run(&format!(
        "iptables -t nat -A PREROUTING -p tcp --dport 31500 -j DNAT --to {}:8080",
        second.address
    ));
    let routes = || node.run("ip route show table 2; ip route show default");
    let rules_before = node.run("ip rule");
    let routes_before = routes();
    old.take_over();
    lab.sim("pod del", &["third", "--sandbox", "third"]);
    let new = lab.try_add_pod("young", &["--sandbox", "c0ffee"]).unwrap();

    let pairs =
        [(&first.host, &peer), (&second.host, &peer), (&*new, &peer), (&second.host, &*new), (&peer, &*new)];
    let mut tcp = pairs.map(|(a, b)| Connection::open(a, b));
    let udp = pairs.map(|(a, b)| UdpFlow::open(a, b));
    let mut node_port = Connection::through(&peer, 0, node.at(31500), &second.host.listen(8080));
    let _translated = Connection::open(&new, &lab.host("internet"));
    let programs = programs(&node);
    under_traffic(&mut tcp, &udp, || {
        eniac_e2e::eventually("the flows are cached", || {
            lab.status()["flow_cache"]["hits"].as_u64() > Some(1000)
        });
        assert!(!node.succeeds("eniac uninstall --hand-back") && !node.succeeds("eniac probe uninstalled"));
        lab.sim("agent stop", &[]);
        let message = node.run("eniac uninstall --hand-back");
        assert_mentions(
            &message,
            &["will not survive:\n  translated connections to outside the VPC: 1\n", "Handed back"],
        );
        assert_gone(lab, &programs);
        node.run("eniac uninstall --hand-back");
        AwsNode::add_node_rules(lab, Iptables::Nft, &vpc());
    });
    node_port.exchange();

    let expected = [first.allocation(), second.allocation(), allocation("young", "c0ffee", new.address)];
    assert_eq!(allocations(&node, CHECKPOINT), expected);
    let rules_of_unchanged_pods = |rules: &str| {
        let names = [third.address, new.address].map(|address| format!(" {address} "));
        let mut rules: Vec<_> =
            rules.lines().filter(|it| !names.iter().any(|name| it.contains(name))).collect();
        rules.sort();
        rules.join("\n")
    };
    assert_eq!(
        (rules_of_unchanged_pods(&node.run("ip rule")), routes()),
        (rules_of_unchanged_pods(&rules_before), routes_before)
    );
    assert_eq!(new.seen_by(&lab.host("internet")), node.address());

    // Take the node over again.
    under_traffic(&mut tcp, &udp, || lab.start_agent(&[]));
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn the_plugin_hands_the_node_back_if_aws_node_returns_after_eniac_was_merely_removed() {
    let old = OldNode::new(Iptables::Nft);
    let lab = &old.lab;
    let node = old.lab.node();
    let peer = old.lab.host("peer");
    old.take_over();
    let new = lab.try_add_pod("young", &["--sandbox", "c0ffee"]).unwrap();
    let expected: Vec<_> = old
        .pods
        .iter()
        .map(|pod| pod.allocation())
        .chain([allocation("young", "c0ffee", new.address)])
        .collect();
    lab.sim("agent stop", &[]);
    assert_eq!(allocations(&node, CHECKPOINT), expected);

    node.run("echo '{}' > $HOST_CNI_CONFDIR_PATH/10-aws.conflist");
    assert_mentions(&lab.try_add_pod("early", &[]).unwrap_err().cause, &["agent does not answer"]);
    let mut tcp = [Connection::open(&new, &peer)];
    let udp = [UdpFlow::open(&old.pods[1].host, &peer)];
    // Listeners on aws-node's gRPC and introspection ports make aws-node appear to be running.
    let _aws_node = [50051, 61679].map(|port| node.listen(port));
    under_traffic(&mut tcp, &udp, || {
        assert_mentions(&lab.try_add_pod("next", &[]).unwrap_err().cause, &["handed back"]);
    });
    assert_eq!(node.run("eniac probe uninstalled; ls $HOST_CNI_CONFDIR_PATH"), "10-aws.conflist\n");
}

#[test]
fn the_plugin_hands_back_after_a_reboot_and_to_an_aws_node_without_introspection() {
    let lab = Testbed::plan().up();
    lab.sim("reboot", &[]);
    let node = lab.node();
    node.run("echo '{}' > $HOST_CNI_CONFDIR_PATH/10-aws.conflist");
    let _grpc = node.listen(50051);
    assert_mentions(&lab.try_add_pod("early", &[]).unwrap_err().cause, &["agent does not answer"]);
    node.run(&format!(r#"mkdir /var/run/aws-node; echo '{{"version": "vpc-cni-ipam/1"}}' > {CHECKPOINT}"#));
    assert_mentions(&lab.try_add_pod("next", &[]).unwrap_err().cause, &["handed back"]);
    assert_eq!(node.run("ls $HOST_CNI_CONFDIR_PATH"), "10-aws.conflist\n");
}

#[test]
fn a_hand_back_names_a_config_that_depends_on_eniac_and_its_checkpoint_outlasts_an_uninstall() {
    let lab = Testbed::plan().up();
    let node = lab.node();
    let pod = lab.try_add_pod("web", &["--sandbox", "c0ffee"]).unwrap();
    lab.sim("agent stop", &[]);
    node.run(r#"echo '{"clusterNetwork": "05-eniac.conflist"}' > $HOST_CNI_CONFDIR_PATH/00-multus.conf"#);
    assert_mentions(&node.run("eniac uninstall --hand-back"), &["00-multus.conf: it delegates to eniac"]);
    node.run("eniac uninstall");
    assert_eq!(allocations(&node, CHECKPOINT), [allocation("web", "c0ffee", pod.address)]);
}

#[test]
fn eniac_grants_no_address_that_aws_node_gave_back_in_its_absence() {
    let lab = Testbed::plan().up();
    lab.await_no_mutating_calls(std::time::Duration::from_secs(2));
    lab.sim("agent stop", &[]);
    let eni = lab.enis().into_iter().find(|eni| eni.addresses.len() > 1).unwrap();
    let mut call = vec!["UnassignPrivateIpAddresses".to_owned(), format!("NetworkInterfaceId={}", eni.id)];
    call.extend(
        eni.addresses
            .iter()
            .enumerate()
            .skip(1)
            .map(|(number, it)| format!("PrivateIpAddress.{number}={it}")),
    );
    lab.sim("ec2", &call.iter().map(String::as_str).collect::<Vec<_>>());
    lab.node().run(&format!(r#"echo '{{"version": "vpc-cni-ipam/1"}}' > {CHECKPOINT}"#));
    lab.start_agent(&[]);
    lab.assert_pods_work(&lab.add_pods(0..4));
}

/// Removing a qdisc drops packets too briefly for traffic to detect it reliably, so this test compares the qdiscs.
#[test]
fn a_hand_back_removes_the_filters_and_no_qdisc() {
    let lab = Testbed::plan().env("ENIAC_ATTACH=clsact").up();
    let node = lab.node();
    let pod = lab.add_pod("web");
    eniac_e2e::eventually("the pod has its programs", || lab.status()["pods"][0]["flow_cache"] == "on");
    lab.kill_agent();
    let qdiscs = node.run("tc qdisc");
    let programs = programs(&node);
    for link in [&pod.veth, &lab.primary().link] {
        assert_mentions(&qdiscs, &[&format!("clsact ffff: dev {link} ")]);
    }
    node.run("eniac uninstall --hand-back");
    assert_gone(&lab, &programs);
    assert_eq!(node.run("tc qdisc"), qdiscs);
}

#[test]
fn pods_on_cards_that_aws_node_would_not_manage_are_listed_first() {
    let lab = Lab::up("p5-card0-full");
    let node = lab.node();
    let pod = lab.add_pod("web");
    let message = node.run("eniac uninstall --hand-back --dry-run");
    assert_mentions(
        &message,
        &[&format!("pod default/web at {}: it is on card 1", pod.address), "ENABLE_MULTI_NIC"],
    );
    assert!(lab.status()["ready"] == true);

    lab.kill_agent();
    assert_mentions(&node.run("ENABLE_MULTI_NIC=true eniac uninstall --hand-back"), &["will survive"]);
    assert_eq!(pod.seen_by(&lab.host("peer")), pod.address);
    // 10101 is aws-node's routing table for the pod's ENI.
    assert_mentions(&node.run("ip rule"), &[&format!("from {} lookup 10101", pod.address)]);
    assert!(allocations(&node, CHECKPOINT).is_empty());
    assert_eq!(allocations(&node, "/var/run/aws-node/ipam-nic-1.json")[0]["ipv4"], pod.address.to_string());
}

#[test]
fn an_uninstall_leaves_a_clean_node() {
    for mode in attach_modes() {
        let lab = Testbed::plan().env(mode).up_without_agent();
        let node = lab.node();
        let state = || {
            node.run("ip -4 -brief address; ip -4 route show table all; ip rule; nft list ruleset; ls $HOST_CNI_BIN_PATH")
        };
        let before = state();
        lab.start_agent(&[]);
        let pod = lab.add_pod("web");
        eniac_e2e::eventually("the pod has its programs", || lab.status()["pods"][0]["flow_cache"] == "on");
        let programs = programs(&node);
        lab.kill_agent();
        assert_mentions(&node.run("! eniac uninstall 2>&1"), &["1 running pods", "--force"]);
        assert_eq!(pod.seen_by(&lab.host("peer")), pod.address);
        assert_mentions(
            &node.run("eniac uninstall --force"),
            &["pod default/web", "no network", "Uninstalled"],
        );
        assert_gone(&lab, &programs);
        assert!(!node.run("tc qdisc").contains("clsact"), "{mode}");
        node.run(&format!("ip link del {}", pod.veth));
        assert_eq!(state(), before, "{mode}");
        assert_mentions(&node.run("eniac uninstall"), &["no programs"]);
    }
}

#[test]
fn a_reversible_node_uses_only_the_first_card_and_puts_no_plain_pod_on_the_trunk() {
    let lab = Plan::new("p5-custom-networking").env("ENIAC_REVERSIBLE=true").up();
    let pods = lab.add_pods(0..49);
    let enis = lab.enis();
    assert!(pods.iter().all(|pod| enis.iter().any(|eni| eni.holds(pod.address) && eni.slot == Some((0, 1)))));
    let refusal = lab.try_add_pod("extra", &[]).unwrap_err();
    assert_mentions(&(refusal.cause + &refusal.fix), &["card 0 is full", "cards 1-31", "ENIAC_REVERSIBLE"]);
    assert_mentions(
        &lab.node().run("eniac uninstall --hand-back --dry-run"),
        &["Every pod and connection will survive"],
    );

    let lab = Plan::new("p5-hand-attached-trunk").env("ENIAC_REVERSIBLE=true").up_without_agent();
    lab.start_unready_agent(&[]);
    assert_mentions(&lab.await_problem("no network card").1, &["ENIAC_REVERSIBLE"]);
    assert!(lab.enis().iter().all(|eni| eni.kind != "trunk" || eni.addresses.len() == 1));
}
