//! Protocols other than TCP, UDP and echo. The kernel need not have them, so the packets are built by the tests.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use eniac_e2e::wire::{ICMP, ICMPV6, Packet, SCTP, Wire, sctp_handshake};
use eniac_e2e::{Family, Host, quiet_period, receive_any, wait_timeout};
use socket2::{Domain, Socket, Type};

use super::{SnatTestbed, address_of};
use crate::cache::crafted::drop_incoming;

in_both_families! {
    a_protocol_without_ports_serves_one_pod_for_each_destination,
    sctp_keeps_its_port_until_that_clashes,
    fragmented_sctp_gets_a_new_port_in_any_order_of_its_fragments,
}

const GRE: u8 = 47;
const ESP: u8 = 50;
/// RFC 3692 reserves this protocol number for tests.
const EXPERIMENTAL: u8 = 253;

fn a_protocol_without_ports_serves_one_pod_for_each_destination<A: Family>() {
    let testbed = SnatTestbed::<A>::new(&[]);
    let second = testbed.add_pod("second");
    [&testbed.pod, &testbed.internet].into_iter().for_each(drop_incoming);
    let [pod, node, far] = [&testbed.pod, &testbed.node, &testbed.internet].map(address_of);
    let mut inside = Wire::open(&testbed.pod);
    let mut outside = Wire::open(&testbed.internet);
    for (protocol, payload) in [(GRE, &[0, 0, 8, 0][..]), (ESP, &[1; 40]), (EXPERIMENTAL, &[2; 9])] {
        inside.send(&Packet::ip(pod, far, protocol, payload));
        let request = outside.expect(protocol);
        assert_eq!((request.ends()[0].ip(), request.payload()), (node, payload));
        outside.send(&Packet::ip(far, node, protocol, payload));
        let answer = inside.expect(protocol);
        assert!(answer.has_valid_header_checksum() && answer.payload() == payload);

        let (icmp, too_big) =
            if A::IS_IPV6 { (ICMPV6, [2, 0, 0, 0, 0, 0, 5, 0]) } else { (ICMP, [3, 4, 0, 0, 0, 0, 5, 0]) };
        outside.send(&Packet::icmp(far, node, &[&too_big[..], &request.0].concat()));
        let error =
            std::iter::repeat_with(|| inside.expect(icmp)).find(|it| it.payload()[0] == too_big[0]).unwrap();
        assert!(
            error.has_valid_checksums()
                && error.quote().has_valid_header_checksum()
                && error.quote().ends()[0].ip() == pod
        );

        Wire::open(&second).send(&Packet::ip(address_of(&second), far, protocol, payload));
        assert_eq!(outside.next(protocol, quiet_period()), None);
    }
    assert_eq!(testbed.lab.drops("nat_ports_exhausted"), 3);
    testbed.lab.assert_vpc_dropped_nothing();
}

fn sctp_keeps_its_port_until_that_clashes<A: Family>() {
    let testbed = SnatTestbed::<A>::new(&[]);
    let second = testbed.add_pod("second");
    let node = address_of(&testbed.node);
    let far = address_of(&testbed.internet);
    [&testbed.pod, &second, &testbed.internet].into_iter().for_each(drop_incoming);
    let mut outside = Wire::open(&testbed.internet);
    for (pod, length, keeps_port) in [(&testbed.pod, 40, true), (&second, 1200, false)] {
        let mut inside = Wire::open(pod);
        inside.send(&Packet::ip(address_of(pod), far, SCTP, &sctp_handshake([40_000, 3868], false, length)));
        let request = outside.expect(SCTP);
        let port = u16::from_be_bytes(*request.payload().first_chunk().unwrap());
        assert_eq!((request.ends()[0].ip(), port == 40_000), (node, keeps_port));
        assert_eq!(request.payload(), sctp_handshake([port, 3868], false, length));
        outside.send(&Packet::ip(far, node, SCTP, &sctp_handshake([3868, port], true, length)));
        assert_eq!(inside.expect(SCTP).payload(), sctp_handshake([3868, 40_000], true, length));
    }
    testbed.assert_refused_nothing();
}

/// The length of an SCTP packet that is sent in three fragments.
const LARGE: u16 = 3000;
const FRAGMENT_ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 2, 1], [2, 0, 1], [1, 2, 0]];

/// A host that sends and receives fragmented SCTP packets.
struct SctpEnd {
    address: IpAddr,
    wire: Wire,
    /// A raw socket gets the reassembled packet, with its IP header in IPv4.
    raw: UdpSocket,
}

impl SctpEnd {
    fn open<A: Family>(host: &Host<A>) -> Self {
        let domain = if A::IS_IPV6 { Domain::IPV6 } else { Domain::IPV4 };
        let raw = host.enter(|| Socket::new(domain, Type::RAW, Some(i32::from(SCTP).into())).unwrap());
        Self { address: address_of(host), wire: Wire::open(host), raw: raw.into() }
    }

    fn send(&self, destination: IpAddr, packet: &[u8], id: u16, order: [usize; 3]) {
        let fragments = Packet::ip(self.address, destination, SCTP, packet).fragments(id, 1232);
        order.iter().for_each(|index| self.wire.send(&fragments[*index]));
    }

    /// The next packet of [`LARGE`] bytes.
    fn receive(&self) -> Vec<u8> {
        loop {
            let (bytes, _) = receive_any(&self.raw, wait_timeout()).expect("the packet arrives");
            if let Some(start) = bytes.len().checked_sub(LARGE.into()) {
                return bytes[start..].to_vec();
            }
        }
    }
}

fn fragmented_sctp_gets_a_new_port_in_any_order_of_its_fragments<A: Family>() {
    let testbed = SnatTestbed::<A>::new(&[]);
    let second = testbed.add_pod("second");
    let node = address_of(&testbed.node);
    let far = address_of(&testbed.internet);
    Wire::open(&testbed.pod).send(&Packet::ip(
        address_of(&testbed.pod),
        far,
        SCTP,
        &sctp_handshake([40_000, 3868], false, 40),
    ));
    let pod = SctpEnd::open(&second);
    let server = SctpEnd::open(&testbed.internet);
    for (id, order) in (1..).zip(FRAGMENT_ORDERS) {
        pod.send(far, &sctp_handshake([40_000, 3868], false, LARGE), id, order);
        let request = server.receive();
        let port = u16::from_be_bytes(*request.first_chunk().unwrap());
        assert!(port != 40_000 && request == sctp_handshake([port, 3868], false, LARGE), "{order:?}");
        server.send(node, &sctp_handshake([3868, port], true, LARGE), id, order);
        assert!(pod.receive() == sctp_handshake([3868, 40_000], true, LARGE), "{order:?}");
    }
    testbed.assert_refused_nothing();
}

/// Only in IPv4 can a pod's own address be both translated and reached from outside.
#[test]
fn fragmented_sctp_from_outside_gets_a_new_remote_port_in_any_order_of_its_fragments() {
    let testbed = SnatTestbed::<Ipv4Addr>::new(&[]);
    let outside = testbed.lab.host("client");
    let pod = SctpEnd::open(&testbed.pod);
    let client = SctpEnd::open(&outside);
    pod.send(client.address, &sctp_handshake([40_000, 3868], false, LARGE), 100, FRAGMENT_ORDERS[0]);
    client.receive();
    for (id, order) in (1..).zip(FRAGMENT_ORDERS) {
        // These are the ports of the pod's translated flow, so the pod must see another remote port.
        client.send(pod.address, &sctp_handshake([3868, 40_000], false, LARGE), id, order);
        let request = pod.receive();
        let port = u16::from_be_bytes(*request.first_chunk().unwrap());
        assert!(port != 3868 && request == sctp_handshake([port, 40_000], false, LARGE), "{order:?}");
        pod.send(client.address, &sctp_handshake([40_000, port], true, LARGE), id, order);
        assert!(client.receive() == sctp_handshake([40_000, 3868], true, LARGE), "{order:?}");

        // A flow with other ports arrives as it was sent.
        client.send(pod.address, &sctp_handshake([3869, 40_000], false, LARGE), id + 10, order);
        assert!(pod.receive() == sctp_handshake([3869, 40_000], false, LARGE), "{order:?}");
    }
    testbed.assert_refused_nothing();
}

#[test]
fn an_icmp_timestamp_request_is_answered() {
    let testbed = SnatTestbed::<Ipv4Addr>::new(&[]);
    let mut wire = Wire::open(&testbed.pod);
    let request = [&[13, 0, 0, 0, 0x12, 0x34, 0, 1][..], &[0; 12]].concat();
    wire.send(&Packet::icmp(address_of(&testbed.pod), address_of(&testbed.internet), &request));
    let reply = wire.expect(ICMP);
    assert!(reply.has_valid_checksums());
    assert_eq!((reply.payload()[0], &reply.payload()[4..8]), (14, &request[4..8]));
}
