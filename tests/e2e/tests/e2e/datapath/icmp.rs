//! ICMP errors, which quote the packet in the form that their sender saw.

use eniac_e2e::wire::{ICMP, Packet, SYN, TCP, UDP, Wire};
use eniac_e2e::{Connection, Datagrams, v4};

use super::Rig;

const UNREACHABLE: u8 = 3;
const TIME_EXCEEDED: u8 = 11;

#[test]
fn an_upload_from_a_jumbo_pod_finds_the_paths_mtu() {
    let rig = Rig::new();
    assert_eq!(rig.pod.run("cat /sys/class/net/eth0/mtu").trim(), "9001");
    let internet = rig.internet.address();
    // With a jumbo MSS from the far end, only ICMP can tell the pod what the path carries.
    rig.internet.run("ip route change $(ip route show default) advmss 8961");
    for mtu in [1500, 1400] {
        rig.lab.fault(&format!("internet-mtu={mtu}"));
        Connection::open(&rig.pod, &rig.internet).upload(100);
        assert!(rig.pod.run(&format!("ip route get {internet}")).contains(&format!("mtu {mtu}")));
    }
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn traceroute_sees_the_node_the_gateway_and_the_target() {
    let rig = Rig::new();
    let mut wire = Wire::open(&rig.pod);
    let hops = [
        (rig.node.address(), TIME_EXCEEDED),
        ([192, 0, 2, 1].into(), TIME_EXCEEDED),
        (rig.internet.address(), UNREACHABLE),
    ];
    for (ttl, (hop, kind)) in (1..).zip(hops) {
        let probe = Packet::udp(rig.pod.at(20000), rig.internet.at(33434), b"probe")
            .with_header(|header| header[8] = ttl);
        wire.send(&probe);
        let error = wire.expect(ICMP);
        assert_eq!((*error.source().ip(), error.payload()[0]), (hop, kind));
        assert!(error.is_sound() && error.quote().header_is_sound());
        assert_eq!((error.quote().source(), error.quote().payload()), (probe.source(), probe.payload()));
    }
    assert!(
        rig.pod.run(&format!("ping -c 1 -t 2 {} || true", rig.internet.address())).contains("From 192.0.2.1")
    );
}

#[test]
fn a_quote_may_end_before_tcps_checksum_or_after_it() {
    let rig = Rig::new();
    rig.internet.run("iptables -A INPUT -p tcp -j DROP");
    let (mut inside, mut outside) = (Wire::open(&rig.pod), Wire::open(&rig.internet));
    let syn = Packet::tcp(rig.pod.at(20000), rig.internet.at(443), SYN, 7);
    inside.send(&syn);
    let translated = outside.expect(TCP);
    for bytes in [8, 17, 18, 20] {
        outside.send(&Packet::unreachable(rig.internet.address(), &translated, bytes));
        let error = inside.expect(ICMP);
        assert!(error.is_sound() && error.quote().header_is_sound(), "{bytes}");
        assert_eq!(error.quote().source(), syn.source());
        // Half a checksum cannot be mended.
        let whole = bytes & !1;
        assert_eq!(error.quote().payload()[..whole], syn.payload()[..whole]);
    }
}

#[test]
fn errors_about_a_reply_go_out_translated() {
    let rig = Rig::new();
    let flow = Datagrams::open(&rig.pod, &rig.internet);
    let mut wire = Wire::open(&rig.internet);
    let reply = Packet::udp(v4(flow.client.peer_addr().unwrap()), flow.seen, b"reply");
    drop(flow.client);
    // The pod's socket is closed; and with a TTL of 2, the reply dies in the node.
    for (ttl, kind) in [(64, UNREACHABLE), (2, TIME_EXCEEDED)] {
        wire.send(&reply.clone().with_header(|header| header[8] = ttl));
        let error = wire.expect(ICMP);
        assert_eq!((*error.source().ip(), error.payload()[0]), (rig.node.address(), kind));
        assert!(error.is_sound() && error.quote().header_is_sound());
        assert_eq!((error.quote().protocol(), error.quote().destination()), (UDP, flow.seen));
        assert_eq!(error.quote().payload(), reply.payload());
    }
    rig.lab.assert_vpc_dropped_nothing();
}
