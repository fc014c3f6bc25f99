//! When an address is reused, no state or traffic of its previous pod reaches the new pod.

use std::net::SocketAddrV4;

use eniac_e2e::wire::{Packet, SYN, TCP, Wire};
use eniac_e2e::{Lab, UdpFlow, address_in, eventually, quiet_period, receive, v4, wait_timeout, within};
use serde_json::Value;

use super::{PODS, plan};

/// A node with just two addresses, so that the test decides which one a pod gets.
fn lab_with_two_addresses() -> Lab {
    plan()
        .interface(&format!(r#"cards = "0", device = 1, subnet = "{PODS}", addresses = 2"#))
        .env("DISABLE_NETWORK_RESOURCE_PROVISIONING=true")
        .env("IP_COOLDOWN_PERIOD=0")
        .up()
}

#[test]
fn a_new_pod_gets_no_packet_for_the_previous_owner_of_its_address() {
    // Without a cooldown, nothing but the order of the agent's steps protects the new pod.
    let lab = lab_with_two_addresses();
    let client = lab.add_pod("caller");
    let old = lab.add_pod("old");
    let node = lab.node();
    let outbound = UdpFlow::open(&old, &lab.host("internet"));
    let port = v4(outbound.client.local_addr().unwrap()).port();
    assert_eq!(lab.map("nat").len(), 1);
    lab.await_veth_programs();

    // A Service's endpoint is withdrawn while a SYN to it is unanswered. The second rule keeps netfilter's NAT on.
    let service: SocketAddrV4 = "172.20.0.10:80".parse().unwrap();
    old.run("iptables -A INPUT -p tcp -j DROP");
    for address in ["172.20.0.10", "172.20.0.11"] {
        node.run(&format!(
            "iptables -t nat -A PREROUTING -d {address} -j DNAT --to-destination {}",
            old.address
        ));
    }
    let sender = Wire::open(&client);
    let syn = Packet::tcp(client.at(40000), service, SYN, 1);
    let mut at_old = Wire::open(&old);
    sender.send(&syn);
    at_old.expect(TCP);
    node.run("iptables -t nat -D PREROUTING 1");
    sender.send(&syn);
    assert_eq!(*at_old.expect(TCP).destination().ip(), old.address, "conntrack alone delivers a retry");

    lab.del_pod("old");
    let new = lab.add_pod("new");
    assert_eq!(new.address, old.address);
    assert!(!node.run("conntrack -L").contains(&format!("={} ", new.address)));
    // Only the flow cache's record of the caller's own SYN is left, and it names no endpoint.
    let ends_of = |record: &Value| ["local", "remote"].map(|end| address_in(&record["key"][end]));
    assert_eq!(Vec::from_iter(lab.map("nat").iter().map(ends_of)), [[client.address, *service.ip()]]);
    assert!(lab.map("nat_index").is_empty());

    let mut at_new = Wire::open(&new);
    let socket = new.udp(port);
    sender.send(&syn);
    outbound.server.send_to(b"late", outbound.seen).unwrap();
    assert_eq!(at_new.next(TCP, quiet_period()), None);
    assert_eq!(receive(&socket, quiet_period()), None);
    assert_eq!(new.seen_by(&lab.host("peer")), new.address);
}

#[test]
fn no_pod_gets_an_address_whose_release_is_in_flight() {
    // With random placement, EC2 does not assign a released address again at once, which would hide a wrong grant.
    let lab = plan().fault("address-placement=random").env("WARM_IP_TARGET=12").up();
    let mut pods = lab.add_pods(0..1);
    lab.await_pod_addresses(PODS, 13);
    lab.fault("hold-reply=UnassignPrivateIpAddresses");
    lab.annotate("warm-ip-target", "2");
    within(3 * wait_timeout(), "the release has begun", || lab.calls("UnassignPrivateIpAddresses") > 0);

    // Two pods get the remaining warm addresses at once, and the other pods must wait for new addresses.
    pods.extend(lab.add_pods(1..3));
    lab.assert_pods_work(&pods);
    std::thread::scope(|scope| {
        let adds = scope.spawn(|| lab.add_pods(3..9));
        eventually("the new pods are waiting for addresses", || {
            adds.is_finished() || lab.status()["addresses"]["waiting"] == 6
        });
        lab.fault("hold-reply=");
        pods.extend(adds.join().unwrap());
    });
    lab.assert_pods_work(&pods);
    lab.await_agent_matches_ec2();
}
