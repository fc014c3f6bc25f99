//! An ENI or a whole card fails under running pods.

use std::fs;
use std::process::Command;

use eniac_e2e::{Eni, Host, Lab, assert_mentions, eventually};
use serde_json::{Value, json};

use super::{p4d, pod_with};
use crate::datapath::Testbed;

#[track_caller]
fn await_health(lab: &Lab) {
    eventually("no problem remains", || lab.status()["problems"] == json!([]));
}

/// Moves a link to another host's namespace. To the node, the move looks like a device's removal or return, of which
/// EC2 knows nothing.
fn move_link(link: &str, from: &Host, to: &Host) {
    let status = from.enter(|| Command::new("ip").args(["link", "set", link, "netns", &to.netns()]).status());
    assert!(status.unwrap().success());
}

#[test]
fn an_eni_whose_link_vanishes_is_reported_and_avoided_until_it_returns() {
    let testbed = Testbed::new();
    let lab = &testbed.lab;
    let eni = testbed.lab.eni_of(testbed.pod.address);
    move_link(&eni.link, &testbed.node, &testbed.client);
    assert_mentions(&lab.await_problem("has no link").0, &[&eni.id]);
    let pods = lab.add_pods(0..3);
    assert!(pods.iter().all(|pod| !eni.holds(pod.address)));
    lab.assert_pods_work(&pods);

    move_link(&eni.link, &testbed.client, &testbed.node);
    await_health(lab);
    testbed.assert_pod_works();
}

fn force_detach(lab: &Lab, eni: &Eni) {
    let listing = lab.sim("ec2", &["DescribeNetworkInterfaces", &format!("NetworkInterfaceId.1={}", eni.id)]);
    let attachment = listing.split_once("<attachmentId>").unwrap().1.split_once('<').unwrap().0;
    lab.sim("ec2", &["DetachNetworkInterface", &format!("AttachmentId={attachment}"), "Force=true"]);
}

/// Backdates each ENI's last change in the checkpoint. For a minute after an ENI has changed, the agent does not
/// trust a listing that lacks the ENI.
fn age_the_enis(lab: &Lab) {
    lab.await_agent_matches_ec2();
    lab.kill_agent();
    let path = lab.path("state_dirs").join("checkpoint.json");
    let mut checkpoint: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for eni_record in checkpoint["record"]["enis"].as_object_mut().unwrap().values_mut() {
        eni_record["changed_at"] = 0.into();
    }
    fs::write(path, checkpoint.to_string()).unwrap();
    lab.start_agent(&[]);
}

#[test]
fn a_detached_eni_is_avoided_and_reported_for_as_long_as_it_has_a_pod() {
    for is_old in [false, true] {
        let testbed = Testbed::from(Testbed::plan().env("WARM_IP_TARGET=2"));
        let lab = &testbed.lab;
        lab.await_pod_addresses("subnet-pod", 3);
        if is_old {
            age_the_enis(lab);
        }
        let eni = lab.eni_of(testbed.pod.address);
        force_detach(lab, &eni);
        if is_old {
            let (cause, fix) = lab.await_problem("which EC2 shows on no ENI");
            assert_mentions(&(cause + &fix), &[&testbed.pod.address.to_string(), "restart the pod"]);
        } else {
            assert_mentions(&lab.await_problem("has no link").0, &[&eni.id]);
        }
        lab.assert_pods_work(&lab.add_pods(0..3));
        assert_ne!(lab.status()["problems"], json!([]));
        if is_old {
            eventually("the pod's loss of its ENI is a fault", || {
                let fault = lab.status()["faults"][0].clone();
                fault["fault"] == "eni_down" && fault["cause"].to_string().contains("on no ENI")
            });
            lab.del_pod("web");
            await_health(lab);
        }
    }
}

#[test]
fn a_card_without_carrier_is_reported_and_gets_no_new_pod_or_eni() {
    // Card 1 is first in line for pods, and has slots to spare.
    let lab = p4d().env("ENIAC_RESERVED_CARDS=0").up();
    let old = pod_with(&lab, "old", "card=1");
    let eni = lab.eni_of(old.address);
    lab.sim("link", &[&eni.id, "down"]);
    assert_mentions(&lab.await_problem("has no carrier").0, &[&eni.id, "slot 1/1"]);

    let pods = lab.add_pods(0..6);
    assert_eq!(pods.iter().map(|pod| lab.card_of(pod.address)).collect::<Vec<_>>(), [2; 6]);
    assert_eq!(lab.enis_in("subnet-pod").len(), 2);
    lab.assert_pods_work(&pods);

    lab.sim("link", &[&eni.id, "up"]);
    await_health(&lab);
    lab.assert_pods_work(&[old]);
}
