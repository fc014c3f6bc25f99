//! Prefix delegation, and subnets that have addresses but no /28.

use eniac_e2e::assert_mentions;

use super::{PODS, await_unavailable, del_pods, plan};

#[test]
fn pods_get_addresses_from_prefixes_and_only_empty_prefixes_go_back() {
    let lab = plan().env("ENABLE_PREFIX_DELEGATION=true").env("WARM_PREFIX_TARGET=1").up();
    // Without prefixes, the node could address only 42 pods.
    let mut pods = lab.add_pods(0..48);
    lab.await_pod_addresses(PODS, 64);
    let enis = lab.enis_in(PODS);
    assert_eq!((enis.len(), enis[0].addresses.len(), enis[0].prefixes.len()), (1, 1, 4));
    lab.assert_pods_work(&pods);

    // One pod stays in each of two prefixes, whose other addresses are enough to meet the warm target.
    pods.sort_by_key(|pod| pod.address);
    del_pods(&lab, pods.drain(1..47));
    lab.await_pod_addresses(PODS, 32);
    lab.await_agent_matches_ec2();
    lab.assert_pods_work(&pods);
}

#[test]
fn without_a_free_prefix_single_addresses_serve_and_the_cause_is_shown() {
    let plan = plan().set("subnet", 1, "fragmented = true\nfree = 600");
    let lab = plan.env("ENABLE_PREFIX_DELEGATION=true").env("WARM_IP_TARGET=2").up();
    let pods = lab.add_pods(0..20);
    assert_mentions(&lab.node().run("eniac status"), &["had no free /28", "InsufficientCidrBlocks"]);
    // The agent's record of the failure expires. A warm target that the subnet cannot meet makes the call fail again,
    // for as long as the test needs.
    //
    // The agent may also try to create an ENI, which EC2 refuses with another code because no primary address is free.
    // The status shows whichever refusal came last, so the simulator is told to give both the same code.
    lab.fault("exhaustion-error=InsufficientCidrBlocks");
    lab.sim("vpc set-free", &[PODS, "0"]);
    lab.annotate("warm-ip-target", "100");
    await_unavailable(&lab, "prefix", PODS, "InsufficientCidrBlocks");
    assert!(lab.enis().iter().all(|eni| eni.prefixes.is_empty()));
    lab.assert_pods_work(&pods);
}

#[test]
fn one_eni_holds_prefixes_and_single_addresses_whether_or_not_a_call_may_mix_them() {
    for (mixes, code) in [(false, "InsufficientFreeAddressesInSubnet"), (true, "InvalidParameterValue")] {
        let plan = plan().fault(&format!("assign-mixes={mixes}")).fault(&format!("exhaustion-error={code}"));
        let lab = plan.env("ENABLE_PREFIX_DELEGATION=true").env("WARM_IP_TARGET=2").up();
        lab.sim("vpc fragment", &[PODS]);
        let pods = lab.add_pods(0..20);
        let eni = &lab.enis_in(PODS)[0];
        assert!(eni.prefixes.len() == 1 && eni.addresses.len() > 4, "{eni:?}");
        lab.assert_pods_work(&pods);
    }
}
