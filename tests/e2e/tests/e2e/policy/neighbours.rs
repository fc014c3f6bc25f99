//! Other programs that enforce network policy.

use eniac_e2e::aws_node::Iptables;
use eniac_e2e::policy::{Route, network_policy, port};
use eniac_e2e::{assert_mentions, eventually};
use serde_json::json;

use super::outages::assert_nothing_gets_through;
use super::{CLOSED, SERVED, deny_all};
use crate::datapath::Testbed;
use crate::handover::OldNode;
use crate::tools::fake_policy_agent::{Verdict, attach};

#[test]
fn policy_is_left_to_another_enforcer_with_a_notice() {
    let Testbed { lab, pod, peer, node, .. } = &Testbed::new();
    lab.apply_policies(&[deny_all("web")]);
    let route = Route::direct(peer, pod, CLOSED);
    let enforcers = [
        ("Calico", "iptables -N cali-FORWARD", "iptables -X cali-FORWARD", None),
        ("Calico", "nft add table ip calico", "nft delete table ip calico", None),
        ("Cilium", "ip link add cilium_host type veth", "ip link del cilium_host", None),
        ("AWS's network policy agent", "true", "true", Some("NETWORK_POLICY_ENFORCING_MODE=strict")),
    ];
    for (name, install, remove, setting) in enforcers {
        node.run(install);
        lab.restart_agent(setting.as_slice());
        let status = lab.status();
        assert_mentions(&status["notices"].to_string(), &[&format!("eniac leaves network policy to {name}")]);
        assert_eq!(status["network_policy"]["mode"], "off");
        route.assert_allowed();
        node.run(remove);
        lab.restart_agent(&[]);
        route.assert_denied();
    }
}

#[test]
fn a_take_over_replaces_the_filters_of_aws_with_no_open_moment() {
    let old = OldNode::new(Iptables::Nft);
    let (lab, pod) = (&old.lab, &old.pods[1]);
    let (node, peer) = (lab.node(), lab.host("peer"));
    node.run(
        "mkdir -p /sys/fs/bpf/globals/aws/maps; cd /sys/fs/bpf/globals/aws/maps
         bpftool map create global_aws_conntrack_map type hash key 4 value 4 entries 1 name conntrack",
    );
    attach(&node, &pod.veth, Verdict::Deny);
    let spec = json!({ "podSelector": {}, "policyTypes": ["Ingress", "Egress"], "ingress": [{ "ports": port(SERVED) }] });
    lab.write_policies(&[network_policy("all", spec)]);
    let allowed = Route::direct(&peer, &pod.host, SERVED);
    assert_nothing_gets_through(&pod.host, &[&peer], || {
        old.take_over();
        eventually("AWS's filters no longer deny what the policy allows", || allowed.connects());
    });
    allowed.assert_allowed();
}
