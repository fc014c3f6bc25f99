//! SCTP to the node's own address. The kernel need not have SCTP, so the packets are built by the test.

use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_e2e::policy::{app, isolating};
use eniac_e2e::wire::{ICMP, ICMPV6, Packet, SCTP, Wire, sctp_handshake};
use eniac_e2e::{Family, Lab, eventually, quiet_period};
use serde_json::json;

use super::SERVED;
use crate::cache::crafted::drop_incoming;
use crate::datapath::Testbed;
use crate::ipv6::dual_stack;

const HOST_PORT: u16 = 3868;
const CLIENT_PORT: u16 = 40_000;

fn assert_host_port_is_judged_by_its_pod<A: Family>(lab: &Lab) {
    let [client, backend, node] =
        [lab.host("web"), lab.host("backend"), lab.node()].map(|host| host.with_family::<A>());
    [&client, &backend].into_iter().for_each(drop_incoming);
    let family = if A::IS_IPV6 { "ip6" } else { "ip" };
    node.run(&format!(
        "nft 'table {family} host_ports {{ chain before {{
            type nat hook prerouting priority dstnat
            fib daddr type local sctp dport {HOST_PORT} dnat to {}
        }}; }}'",
        backend.at(SERVED)
    ));
    let mut at_client = Wire::open(&client);
    let mut at_backend = Wire::open(&backend);
    let init = |port| {
        let payload = sctp_handshake([CLIENT_PORT, port], false, 40);
        Packet::ip(client.address(), node.address(), SCTP, &payload)
    };

    at_client.send(&init(HOST_PORT));
    at_backend.expect(SCTP);
    let init_ack = sctp_handshake([SERVED, CLIENT_PORT], true, 40);
    at_backend.send(&Packet::ip(backend.address(), client.address(), SCTP, &init_ack));
    assert_eq!(at_client.expect(SCTP).payload(), sctp_handshake([HOST_PORT, CLIENT_PORT], true, 40));

    // The node refuses any other port with an ABORT, or with an ICMP error if it has no SCTP. Neither may arrive.
    let denials = lab.drops("policy_egress");
    let mut errors = Wire::open(&client);
    eventually("the node's answer is dropped", || {
        at_client.send(&init(SERVED));
        lab.drops("policy_egress") > denials
    });
    assert_eq!(at_client.next(SCTP, quiet_period()), None);
    while let Some(icmp) = errors.next(if A::IS_IPV6 { ICMPV6 } else { ICMP }, quiet_period()) {
        // ICMPv6 types from 128 on are not errors.
        assert!(A::IS_IPV6 && icmp.payload()[0] >= 128, "the client got {icmp:?}");
    }
}

#[test]
fn a_host_port_is_judged_by_its_pod_and_the_nodes_own_ports_are_denied() {
    let lab = dual_stack(Testbed::plan()).up();
    lab.add_app("web", &[]);
    lab.add_app("backend", &[]);
    let ports = json!([{ "protocol": "SCTP", "port": SERVED }]);
    let to_backend = json!([{ "to": [{ "podSelector": app("backend") }], "ports": ports }]);
    lab.apply_policies(&[isolating("web", json!([]), to_backend)]);
    assert_host_port_is_judged_by_its_pod::<Ipv4Addr>(&lab);
    assert_host_port_is_judged_by_its_pod::<Ipv6Addr>(&lab);
}
