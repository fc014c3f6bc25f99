//! A *read* is an answer from IMDS or a listing from EC2, and either can be stale. A read alone never makes the agent
//! grant an address, free one, or exit.

use eniac_e2e::{Connection, Lab};

use super::{PODS, del_pods, plan, with_faults};

fn freeze_reads(lab: &Lab) {
    lab.sim("fault", &["imds-frozen=true", "describe-frozen=true"]);
}

#[test]
fn a_deleted_eni_that_reads_still_list_is_skipped() {
    for (frozen, imds_only) in [("imds", false), ("imds", true), ("describe", false)] {
        let eni = |device| format!(r#"cards = "0", device = {device}, subnet = "{PODS}", addresses = 3"#);
        let lab = plan().interface(&eni(1)).interface(&eni(2)).up_without_agent();
        lab.sim("fault", &["imds-frozen=true", &format!("{frozen}-frozen=true")]);
        lab.remove_eni(&lab.enis()[1]);
        lab.start_agent(&[&format!("ENABLE_IMDS_ONLY_MODE={imds_only}")]);
        lab.assert_pods_work(&lab.add_pods(0..if imds_only { 3 } else { 20 }));
    }
}

#[test]
fn an_eni_that_reads_omit_keeps_its_pods_through_a_restart_and_a_shrink() {
    // Reads show the first pod ENI without its addresses, and the later ones not at all.
    let lab = plan().interface(&format!(r#"cards = "0", device = 1, subnet = "{PODS}""#)).up_without_agent();
    freeze_reads(&lab);
    lab.start_agent(&["WARM_IP_TARGET=14"]);
    let pods = lab.add_pods(0..16);
    lab.await_pod_addresses(PODS, 30);
    // The count includes an ENI that is still being attached. If the restart lost that call's reply, only a read could
    // tell the agent the attachment's id, without which it cannot detach the ENI.
    lab.await_agent_matches_ec2();
    let mut connections: Vec<_> =
        pods.iter().map(|pod| Connection::open(pod, &lab.host("internet"))).collect();

    lab.restart_agent(&["WARM_IP_TARGET=1"]);
    lab.await_pod_addresses(PODS, 17);
    connections.iter_mut().for_each(Connection::exchange);
    lab.assert_pods_work(&pods);
}

#[test]
fn a_released_address_that_reads_still_show_goes_to_no_pod() {
    // With random placement, EC2 does not assign a released address again at once, which would hide a wrong grant.
    let lab = plan().fault("address-placement=random").env("WARM_IP_TARGET=20").up();
    let mut pods = lab.add_pods(0..1);
    lab.await_pod_addresses(PODS, 21);
    lab.await_agent_matches_ec2();
    freeze_reads(&lab);
    lab.annotate("warm-ip-target", "1");
    lab.await_pod_addresses(PODS, 2);

    lab.restart_agent(&[]);
    pods.extend(lab.add_pods(1..42));
    lab.assert_pods_work(&pods);
}

#[test]
fn pods_churn_through_restarts_in_a_slow_cloud_whose_reads_lag_and_go_backwards() {
    let faults = [
        "latency=true",
        "throttle-buckets=true",
        "describe-lag-ms=4000",
        "imds-lag-ms=6000",
        "reads-go-backwards=true",
        "empty-pages=true",
        "new-eni-not-found-ms=1500",
        "imds-half-published-ms=3000",
        "address-placement=random",
    ];
    let lab = with_faults(plan(), &faults).set("node", 0, r#"type = "c5.4xlarge""#).up();
    let mut pods = Vec::new();
    for (round, subnet) in [PODS, PODS, super::NEXT, super::NEXT, PODS, PODS].into_iter().enumerate() {
        super::send_pods_to(&lab, subnet);
        lab.await_placement(subnet);
        lab.fault("lose-reply=AssignPrivateIpAddresses,UnassignPrivateIpAddresses,AttachNetworkInterface");
        let leaving: Vec<_> = pods.drain(..pods.len() * 2 / 3).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| del_pods(&lab, leaving));
            pods.extend(lab.add_pods(100 * round..100 * round + 24));
        });
        lab.assert_pods_work(&pods);
        if round % 2 == 1 {
            lab.restart_agent(&[]);
        }
    }
    lab.await_agent_matches_ec2();
    lab.assert_pods_work(&pods);
}
