//! Checksums and odd packets. A veth trusts checksums, so these tests work them out themselves.

use eniac_e2e::wire::{ICMP, Packet, SYN, TCP, UDP, Wire};
use eniac_e2e::{Connection, Datagrams, moment};

use super::Rig;

#[test]
fn checksums_are_right_wherever_they_are_finished() {
    let rig = Rig::new();
    let primary = rig.lab.primary().link;
    rig.internet.run("ethtool -K eth0 tx off");
    // First the ENI finishes a sum that was partial when it was translated; then the pod sends a whole one.
    for (host, link) in [(&rig.node, primary.as_str()), (&*rig.pod, "eth0")] {
        host.run(&format!("ethtool -K {link} tx off"));
        let mut wires = [(); 3].map(|()| [Wire::open(&rig.internet), Wire::open(&rig.pod)]);
        Connection::open(&rig.pod, &rig.internet).close();
        Datagrams::open(&rig.pod, &rig.internet).exchange(101);
        assert!(rig.pod.pings(rig.internet.address(), ""));
        for (wires, protocol) in wires.iter_mut().zip([TCP, UDP, ICMP]) {
            for wire in wires {
                let packets: Vec<_> = std::iter::from_fn(|| wire.next(protocol, moment())).collect();
                assert!(
                    !packets.is_empty() && packets.iter().all(Packet::is_sound),
                    "protocol {protocol}: {packets:?}"
                );
            }
        }
    }
}

#[test]
fn a_udp_checksum_of_zero_stays_zero_and_no_other_becomes_it() {
    let rig = Rig::new();
    let (_sink, _socket) = (rig.internet.udp(53), rig.pod.udp(20000));
    let (mut inside, mut outside) = (Wire::open(&rig.pod), Wire::open(&rig.internet));
    let (pod, server) = (rig.pod.at(20000), rig.internet.at(53));
    let without_sum = |packet: Packet| {
        packet.with_payload(&[&packet.payload()[..6], &[0, 0], &packet.payload()[8..]].concat())
    };
    inside.send(&without_sum(Packet::udp(pod, server, b"xy")));
    let request = outside.expect(UDP);
    assert_eq!((*request.source().ip(), &request.payload()[6..8]), (rig.node.address(), &[0, 0][..]));
    outside.send(&without_sum(Packet::udp(server, request.source(), b"xy")));
    assert_eq!(inside.expect(UDP).payload()[6..8], [0, 0]);

    // With these two bytes as its data, the translated datagram sums to zero.
    let balance = Packet::udp(request.source(), server, &[0, 0]).payload()[6..8].to_vec();
    inside.send(&Packet::udp(pod, server, &balance));
    assert_eq!(outside.expect(UDP).payload()[6..8], [0xff, 0xff]);
}

#[test]
fn headers_with_options_or_outside_the_linear_area_are_translated() {
    let rig = Rig::new();
    let (_sink, _socket) = (rig.client.udp(53), rig.pod.udp(20000));
    let (mut inside, mut outside) = (Wire::open(&rig.pod), Wire::open(&rig.client));
    let with_options = |packet: Packet| packet.with_header(|header| header.extend([1; 40]));
    for data in [&[7; 10][..], &[7; 8000]] {
        inside.send(&with_options(Packet::udp(rig.pod.at(20000), rig.client.at(53), data)));
        let request = outside.expect(UDP);
        assert!(request.is_sound() && *request.source().ip() == rig.node.address());
        outside.send_back(&with_options(Packet::udp(rig.client.at(53), request.source(), data)));
        let reply = inside.expect(UDP);
        assert!(reply.is_sound() && reply.destination() == rig.pod.at(20000));
    }
}

#[test]
fn runts_leave_unchanged() {
    let rig = Rig::new();
    let (inside, mut outside) = (Wire::open(&rig.pod), Wire::open(&rig.client));
    let (pod, client) = (rig.pod.at(20000), rig.client.at(443));
    let (syn, datagram) = (Packet::tcp(pod, client, SYN, 7), Packet::udp(pod, client, b""));
    let cut = |packet: &Packet, bytes: usize| packet.with_payload(&packet.payload()[..bytes]);
    let other = |protocol, payload: &[u8]| Packet::ip(*pod.ip(), *client.ip(), protocol, payload);
    for packet in
        [cut(&syn, 0), cut(&syn, 19), cut(&datagram, 7), other(ICMP, &[8, 0]), other(ICMP, &[3; 12])]
    {
        inside.send(&packet);
        let arrived = outside.expect(packet.protocol());
        assert_eq!((arrived.source(), arrived.payload()), (packet.source(), packet.payload()));
    }
    assert_eq!(rig.lab.events("mapping_opened"), 0);
    rig.lab.assert_vpc_dropped_nothing();
}
