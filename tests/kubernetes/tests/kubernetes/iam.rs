//! Tests that the required actions of deploy/iam-policy.json are enough, and that eniac needs each of them.

use std::{fs, thread};

use eniac_e2e::{Lab, Plan};
use eniac_kubernetes::{checkout, eventually};
use serde_json::Value;

/// The EC2 actions that the simulator serves but the IAM policy does not list. The simulator refuses any action that it
/// does not know.
const UNLISTED: [&str; 3] = ["DescribeInstances", "DescribeSecurityGroups", "DescribeVpcs"];
const POD_SUBNET: &str = "subnet-pod-b";

/// The actions of the statements whose `Sid` starts with `kind`.
fn actions(kind: &str) -> Vec<String> {
    let policy: Value =
        serde_json::from_slice(&fs::read(checkout("deploy/iam-policy.json")).unwrap()).unwrap();
    let statements = policy["Statement"].as_array().unwrap().iter();
    let chosen = statements.filter(|statement| statement["Sid"].as_str().unwrap().starts_with(kind));
    let names = chosen.flat_map(|statement| statement["Action"].as_array().unwrap());
    names.map(|name| name.as_str().unwrap().strip_prefix("ec2:").unwrap().into()).collect()
}

fn lab_denying(denied: &[String]) -> Lab {
    let fault = format!("deny={},{}", UNLISTED.join(","), denied.join(","));
    let lab = Plan::new("secondary-cidr").fault(&fault).up_without_agent();
    lab.start_unready_agent(&[]);
    lab
}

/// Makes the pool fill two ENIs and then release all but two addresses. Returns early once `is_over` is true.
fn grow_and_shrink(lab: &Lab, is_over: impl Fn() -> bool) {
    let target = |count: usize| {
        let node = lab.path("manifests").join("node.yaml");
        let mut object: Value = serde_saphyr::from_slice(&fs::read(node).unwrap()).unwrap();
        object["metadata"]["annotations"]["eniac.io/warm-ip-target"] = count.to_string().into();
        lab.write_manifest("node.yaml", &object.to_string());
    };
    for (count, enis) in [(1, 1), (12, 2), (2, 1)] {
        target(count);
        eventually(&format!("{enis} ENIs hold {count} addresses"), || {
            is_over() || (lab.pod_addresses_in(POD_SUBNET), lab.enis_in(POD_SUBNET).len()) == (count, enis)
        });
    }
}

#[test]
fn the_policy_is_enough_and_each_action_is_needed_or_optional() {
    let required = actions("Required");
    let optional = actions("Optional");
    // Each lab spends half a minute waiting for the agent to give addresses back, so all run at once.
    thread::scope(|scope| {
        for denied in [&optional[..], &[]] {
            let required = &required;
            let optional = &optional;
            scope.spawn(move || {
                let lab = lab_denying(denied);
                grow_and_shrink(&lab, || false);
                lab.assert_pods_work(&lab.add_pods(0..1));
                lab.await_agent_matches_ec2();
                let mut listed = [&required[..], optional].concat();
                listed.sort();
                assert_eq!(lab.calls_by_action().into_keys().collect::<Vec<_>>(), listed);
            });
        }
        for action in &required {
            scope.spawn(move || {
                let lab = lab_denying(std::slice::from_ref(action));
                let reports_action =
                    || lab.status()["problems"].to_string().contains(&format!("ec2:{action}"));
                grow_and_shrink(&lab, reports_action);
                eventually(&format!("the agent asks for {action}"), reports_action);
            });
        }
    });
}

#[test]
fn ipv6_needs_only_the_additional_ipv6_statement() {
    let plan = Plan::new("m5-routed-client").set("node", 0, "env = {}");
    let lab = plan.env("ENABLE_IPv4=true").env("ENABLE_IPv6=true").up();
    lab.add_pods(0..20);
    let usual = [actions("Required"), actions("Optional")].concat();
    let further: Vec<_> =
        lab.calls_by_action().into_keys().filter(|action| !usual.contains(action)).collect();
    assert_eq!(further, actions("Ipv6"));
}

#[test]
fn prefix_lists_need_only_their_additional_statement() {
    let lab = Plan::new("m5-routed-client").env("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=pl-68a54001").up();
    let usual = [actions("Required"), actions("Optional")].concat();
    let further: Vec<_> =
        lab.calls_by_action().into_keys().filter(|action| !usual.contains(action)).collect();
    assert_eq!(further, actions("PrefixLists"));
}
