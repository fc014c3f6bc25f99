//! Which addresses pods get, and what becomes of them.

use std::collections::BTreeSet;

use eniac_e2e::{Connection, Lab, Plan, Pod, assert_mentions, eventually};

use super::{alone, dual, granted, granted_ipv6};
use crate::datapath::Rig;

/// The 250 pods of a p5, each of which a peer sees by its IPv6 address.
fn fill(lab: &Lab) -> Vec<Pod> {
    let (pods, peer) = (lab.add_pods(0..250), lab.host("peer").ipv6());
    let (listener, target) = (peer.listen(80), peer.at(80));
    for pod in &pods {
        assert_eq!(*Connection::through(&pod.ipv6(), 0, target, &listener).seen.ip(), granted_ipv6(pod));
    }
    assert_eq!(pods.iter().map(granted_ipv6).collect::<BTreeSet<_>>().len(), 250);
    pods
}

#[test]
fn a_p5_whose_card_0_is_full_holds_250_pods_with_ipv6_alone() {
    let lab = alone(Plan::new("p5-card0-full")).up();
    let (pods, node, internet) = (fill(&lab), lab.node().address(), lab.host("internet"));
    let (listener, target) = (internet.listen(80), internet.at(80));
    for pod in &pods {
        assert_eq!(granted(pod).len(), 1);
        assert_eq!(*Connection::through(pod, 0, target, &listener).seen.ip(), node);
    }
    let [eni] = &lab.enis_in("subnet-pod")[..] else { panic!("one ENI is enough") };
    assert!(eni.slot.unwrap().0 != 0 && pods.iter().all(|pod| eni.holds(granted_ipv6(pod))));
    assert_eq!((eni.addresses.len(), eni.prefixes.len(), eni.ipv6_prefixes.len()), (1, 0, 1));
    assert_eq!(pods[0].ipv6().seen_by(&internet.ipv6()), granted_ipv6(&pods[0]));
    assert_eq!(pods[0].ipv6().seen_by(&pods[1].ipv6()), granted_ipv6(&pods[0]));
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_p5_whose_card_0_is_full_holds_250_dual_stack_pods() {
    let lab = dual(Plan::new("p5-card0-full")).up();
    let (pods, enis, peer) = (fill(&lab), lab.enis(), lab.host("peer"));
    let (listener, target) = (peer.listen(80), peer.at(80));
    let mut cards = BTreeSet::new();
    for pod in &pods {
        assert_eq!(granted(pod).len(), 2);
        assert_eq!(*Connection::through(pod, 0, target, &listener).seen.ip(), pod.address);
        let eni = enis.iter().find(|eni| eni.holds(pod.address)).unwrap();
        assert!(eni.holds(granted_ipv6(pod)) && eni.ipv6_prefixes.len() == 1);
        cards.insert(eni.slot.unwrap().0);
    }
    assert_eq!(cards.len(), 6);
    assert_eq!(pods[0].seen_by(&lab.host("internet")), lab.node().address());
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn both_addresses_outlast_the_agent_and_its_checkpoint_and_are_freed_together() {
    for families in [alone, dual] {
        let rig = Rig::from(families(Rig::plan()).env("IP_COOLDOWN_PERIOD=600"));
        let (lab, address) = (&rig.lab, granted_ipv6(&rig.pod));
        let mut inward = Connection::open(&rig.peer.ipv6(), &rig.pod.ipv6());
        let mut outward = Connection::open(&rig.pod, &rig.internet);
        for loses_checkpoint in [false, true] {
            lab.kill_agent();
            assert_eq!(rig.pod.ipv6().seen_by(&rig.peer.ipv6()), address);
            if loses_checkpoint {
                std::fs::remove_file(lab.path("state_dirs").join("checkpoint.json")).unwrap();
            }
            lab.start_agent(&[]);
            inward.exchange();
            outward.exchange();
            assert_eq!(rig.pod.ipv6().seen_by(&rig.peer.ipv6()), address);
            assert_eq!(rig.pod.seen_by(&rig.internet), rig.node.address());
        }
        assert_eq!(lab.map("pods").len(), 2);
        let ipv4 = rig.pod.address();
        drop((inward, outward));
        lab.del_pod("web");
        assert_eq!((lab.map("pods").len(), lab.map("ipv6_links").len()), (0, 0));
        let next = lab.add_pod("next");
        assert!(granted_ipv6(&next) != address && next.address() != ipv4, "one of them has not cooled");
        assert!(!rig.peer.ipv6().pings(address, "") && lab.drops("no_pod") == 1);
    }
}

#[test]
fn a_node_that_becomes_dual_stack_keeps_its_pods_and_their_connections() {
    let rig = Rig::from(Rig::plan().with_ipv6());
    let mut flows = [&rig.peer, &rig.internet].map(|far| Connection::open(&rig.pod, far));
    for settings in [&["ENABLE_IPv4=true", "ENABLE_IPv6=true"][..], &[]] {
        rig.lab.restart_agent(settings);
        flows.iter_mut().for_each(Connection::exchange);
        rig.assert_pod_works();
        let pod = rig.lab.add_pod(&format!("with{}", settings.len()));
        assert_eq!(granted(&pod).len(), settings.len().max(1));
    }
    let of_then = rig.lab.host("with2").ipv6();
    assert_eq!(of_then.seen_by(&rig.peer.ipv6()), of_then.address());
}

#[test]
fn a_subnet_without_ipv6_and_a_denied_call_are_named() {
    let lab = alone(Rig::plan()).set("subnet", 1, "ipv6 = false").up_without_agent();
    lab.start_troubled_agent(&[]);
    let (cause, fix) = lab.await_problem("IPv6");
    assert_mentions(&format!("{cause} {fix}"), &["subnet-pod"]);
    assert_mentions(&lab.node().run("eniac doctor || true"), &["subnet-pod", "IPv6"]);

    // Where there is room, a new ENI would come with its prefix.
    let lab = alone(Rig::plan())
        .set("node", 0, r#"env = { MAX_ENI = "1" }"#)
        .fault("deny=AssignIpv6Addresses")
        .up_without_agent();
    lab.start_troubled_agent(&[]);
    lab.await_problem("AssignIpv6Addresses");
    assert_mentions(&lab.try_add_pod("web", &[]).unwrap_err().cause, &["AssignIpv6Addresses"]);
    lab.fault("deny=");
    eventually("the primary has a prefix", || lab.primary().ipv6_prefixes.len() == 1);
}

#[test]
fn a_sandbox_that_has_ipv6_turned_off_gets_it() {
    let rig = Rig::from(alone(Rig::plan()));
    rig.pod.run("ip link del eth0; sysctl -w net.ipv6.conf.all.disable_ipv6=1");
    let netns = format!("CNI_NETNS={}", rig.pod.netns());
    let variables = ["CNI_COMMAND=ADD", "CNI_CONTAINERID=again", "CNI_IFNAME=eth0", "CNI_PATH=/", &netns];
    rig.lab.plugin(&variables, r#"{"cniVersion":"1.0.0","name":"aws-cni","type":"eniac-cni"}"#).unwrap();
    assert!(rig.pod.ipv6().pings(rig.peer.ipv6().address(), "") && rig.pod.succeeds("ping -c 1 ::1"));
}
