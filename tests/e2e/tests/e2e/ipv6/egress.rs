//! Going out as the node, in the family that a pod does not have.

use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_e2e::wire::{Packet, Wire};
use eniac_e2e::{Connection, Datagrams, Family, Lab, Plan, moment, receive_any};

use super::{alone, granted, reaches};
use crate::cache::Cached;
use crate::datapath::Rig;

/// Past the VPC's routing, as a route table that names the ENI would.
fn deliver_to_primary<A: Family>(lab: &Lab, packet: &Packet) {
    let (primary, switch, address) = (lab.primary(), lab.host("_vpc"), packet.ends()[1].ip());
    let index = lab.node().run(&format!("cat /sys/class/net/{}/iflink", primary.link));
    switch.run(&format!(
        "port=$(ip -oneline link | sed -n 's/^{}: \\([^@]*\\)@.*/\\1/p')
         sysctl -w net.ipv6.conf.$port.disable_ipv6=0
         ip route add {address} dev $port
         ip neighbour add {address} lladdr {} dev $port",
        index.trim(),
        primary.json["mac"]
    ));
    Wire::open(&switch.over::<A>()).send(packet);
}

fn assert_goes_out_only<A: Family>(plan: Plan) {
    let rig = Cached::under(plan, |_, _| "true".into());
    let hosts = [&*rig.pod, &rig.backend, &rig.node, &rig.peer, &rig.internet].map(|host| host.over::<A>());
    let [pod, other, node, peer, internet] = &hosts;
    assert_eq!(granted(&rig.pod).len(), 1, "the runtime is told of an address that only goes out");
    for far in [peer, internet] {
        assert_eq!(pod.seen_by(far), node.address());
        assert!(pod.pings(far.address(), ""));
    }
    internet.run("ip route change $(ip route show default) advmss 8961");
    internet.run("ip -6 route change $(ip -6 route show default) advmss 8941");
    let mut connection = Connection::open(pod, internet);
    connection.upload(20);
    rig.warm(|| connection.exchange());
    connection.download(20);
    connection.close();
    Datagrams::open(pod, peer).exchange(20_000);

    // The node and both pods use one port.
    let (server, target) = (peer.udp(53), peer.at(53));
    let flows = [node, pod, other].map(|host| Datagrams::<A>::between(host.udp(5000), target, &server));
    flows.iter().for_each(|flow| flow.exchange(100));
    assert_eq!(flows[0].seen, node.at(5000));
    let rules = node.run("nft list ruleset");
    assert!(!rules.contains("snat") && !rules.contains(&pod.address().to_string()), "{rules}");
    assert!(!node.run(&format!("cat {}/*", rig.lab.path("cni_configs").display())).contains("egress"));
    rig.lab.assert_vpc_dropped_nothing();

    // From a stranger to a port that is in use, and straight to the pod's address from a pod and from the VPC.
    internet.udp(53).send_to(b"in", flows[1].seen.into()).unwrap();
    assert!(receive_any(&flows[1].client, moment()).is_none() && !reaches(other, pod));
    let listener = pod.udp(4001);
    deliver_to_primary::<A>(&rig.lab, &Packet::udp(peer.at(53), pod.at(4001), b"in"));
    assert!(receive_any(&listener, moment()).is_none());
    assert_eq!(rig.lab.drops("egress_only"), 2);
}

#[test]
fn an_ipv6_pod_reaches_ipv4_as_the_node_and_nothing_comes_in_that_way() {
    assert_goes_out_only::<Ipv4Addr>(alone(Rig::plan()));
}

#[test]
fn an_ipv4_pod_reaches_ipv6_as_the_node_and_nothing_comes_in_that_way() {
    assert_goes_out_only::<Ipv6Addr>(Rig::plan().env("ENABLE_V6_EGRESS=true"));
}

#[test]
fn with_egress_off_a_pod_has_one_family() {
    let rig = Rig::from(alone(Rig::plan()).env("ENABLE_V4_EGRESS=false"));
    assert_eq!(rig.pod.run("ip -4 address show dev eth0; ip -4 route"), "");
    assert!(reaches(&rig.pod.ipv6(), &rig.internet.ipv6()));
}

#[test]
fn the_nodes_own_ports_are_safe_when_egress_is_turned_on_and_off() {
    let lab = Rig::plan().with_ipv6().env("AWS_VPC_K8S_CNI_RANDOMIZESNAT=none").up();
    let (node, peer) = (lab.node(), lab.host("peer"));
    node.run(
        "nft 'table inet kube { chain in { type filter hook input priority 0; ct state invalid drop; }; }'",
    );
    let (listener, old) = (peer.listen(443), lab.add_pod("old"));
    let call = |from, port| Connection::through(from, port, peer.at(443), &listener);
    let mut idle = call(&node, 40000);

    lab.restart_agent(&["ENABLE_IPv6=true"]);
    let pod = lab.add_pod("web");
    assert_ne!(call(&pod, 40000).seen, idle.seen);
    idle.exchange();
    assert!(!reaches(&pod, &old) && lab.drops("egress_only") == 1);
    assert!(node.run("eniac explain web old --json || true").contains("egress_only"));

    lab.restart_agent(&["ENABLE_IPv6=true", "ENABLE_V4_EGRESS=false"]);
    let mut later = call(&node, 40001);
    assert_ne!(call(&pod, 40001).seen, later.seen);
    later.exchange();
}
