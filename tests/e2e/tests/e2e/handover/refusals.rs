//! When eniac leaves a node to aws-node.
//!
//! A listener on port 50051, aws-node's gRPC port, makes aws-node appear to be running.

use eniac_e2e::assert_mentions;
use eniac_e2e::aws_node::Iptables;

use super::{CHECKPOINT, OldNode};

impl OldNode {
    /// Asserts that the agent fails to start with a message that mentions `words`, and changes nothing on the node.
    #[track_caller]
    fn assert_refused(&self, words: &[&str]) {
        self.assert_refused_with(&[], words);
    }

    #[track_caller]
    fn assert_refused_with(&self, settings: &[&str], words: &[&str]) {
        let state = || self.lab.node().run("ip rule; ip link; nft -s list ruleset; ls /sys/fs/bpf");
        let before = state();
        assert_mentions(&self.lab.start_failing_agent(settings), words);
        assert_eq!(state(), before);
    }
}

#[test]
fn eniac_does_not_run_beside_aws_node_and_starts_once_aws_node_has_stopped() {
    let old = OldNode::new(Iptables::Nft);
    let grpc = old.lab.node().listen(50051);
    old.assert_refused(&[
        "aws-node is running",
        "127.0.0.1:50051",
        "edit daemonset aws-node",
        "eniac.io/enabled",
    ]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_secs(2));
            drop(grpc);
        });
        old.take_over();
    });
}

#[test]
fn eniac_hands_nothing_back_to_an_aws_node_that_has_returned_too_early() {
    let old = OldNode::new(Iptables::Nft);
    old.take_over();
    old.lab.kill_agent();
    let node = old.lab.node();
    // aws-node rewrites its checkpoint when it starts.
    node.run(&format!(r#"sed -i 's/"writer":"eniac",//' {CHECKPOINT}"#));
    let state = || node.run(&format!("ip rule; ls /sys/fs/bpf $HOST_CNI_CONFDIR_PATH; cat {CHECKPOINT}"));
    let before = state();
    let _grpc = node.listen(50051);
    assert_mentions(&node.run("! eniac uninstall --hand-back 2>&1"), &["aws-node is running"]);
    assert_eq!(state(), before);
}

#[test]
fn eniac_takes_over_no_pod_that_it_could_not_serve() {
    let old = OldNode::new(Iptables::Nft);
    let node = old.lab.node();
    let pod = old.pods[0].address;
    node.run(&format!(
        "ip link add vlan.eth.7 up type veth peer name far; ip link set far up; ip rule add from {pod} lookup 107 priority 1536
         ip route add default via 10.0.16.1 dev vlan.eth.7 onlink table 107"
    ));
    old.assert_refused(&[&pod.to_string(), "security groups of its own", "ENABLE_POD_ENI is off"]);
    node.run(&format!(r#"ip link del vlan.eth.7; sed -i 's/"ipv4":"[^"]*"/"ipv6":"2600::1"/' {CHECKPOINT}"#));
    old.assert_refused(&["IPv6 addresses"]);
}

#[test]
fn eniac_ends_aws_network_policy_enforcement_only_if_the_operator_says_so() {
    let old = OldNode::new(Iptables::Nft);
    old.lab.node().run(
        "mkdir -p /sys/fs/bpf/globals/aws/maps; cd /sys/fs/bpf/globals/aws/maps
         bpftool map create global_aws_conntrack_map type hash key 4 value 4 entries 1 name conntrack",
    );
    for mode in ["ENIAC_NETWORK_POLICY=audit", "ENIAC_NETWORK_POLICY=off"] {
        old.assert_refused_with(
            &[mode],
            &["has been enforcing policy", "NETWORK_POLICY_ENFORCING_MODE=none"],
        );
    }
    old.lab.start_agent(&["ENIAC_NETWORK_POLICY=off", "NETWORK_POLICY_ENFORCING_MODE=none"]);
}
