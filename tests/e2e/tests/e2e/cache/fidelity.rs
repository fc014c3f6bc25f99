//! A cached packet must fare as it would have in the stack. What cannot be repeated is not learned.

use eniac_e2e::wire::{ICMP, Packet, TCP, UDP, Wire};
use eniac_e2e::{Connection, Datagrams, moment, receive};

use super::crafted::{CLIENT, Crafted, SERVER};
use super::{Cached, PAST_A_LEASE};
use crate::datapath::services::EXTERNAL_SERVICE;

#[test]
fn what_netfilter_mangles_or_copies_is_not_learned() {
    let rig = Cached::new();
    let rules = [
        "-j DSCP --set-dscp 46".to_owned(),
        "-j MARK --set-mark 8".to_owned(),
        "-j CLASSIFY --set-class 1:10".to_owned(),
        "-j TTL --ttl-set 9".to_owned(),
    ];
    let flows = [0, 1, 2, 3].map(|index: u16| {
        for way in ["--sport", "--dport"] {
            let rule = &rules[usize::from(index)];
            rig.node.run(&format!("iptables -t mangle -A FORWARD -p udp {way} {} {rule}", 20000 + index));
        }
        Datagrams::through(rig.pod.udp(20000 + index), rig.peer.at(5000 + index), &rig.peer.udp(5000 + index))
    });
    rig.assert_never_cached(|| flows.iter().for_each(|flow| flow.exchange(4)));
    assert!(rig.lab.map("flows").is_empty() && rig.not_cached("mangled") >= 320);

    let mut wire = Wire::open(&rig.peer);
    flows[0].exchange(4);
    assert_eq!(wire.expect(UDP).0[1] >> 2, 46);
}

#[test]
fn a_flow_that_netfilter_mirrors_reaches_both_receivers() {
    let rig = Cached::new();
    let (peer, mirror) = (rig.peer.address(), rig.backend.address);
    rig.node.run(&format!("nft 'table ip tee {{ chain copy {{ type filter hook forward priority 0; ip daddr {peer} dup to {mirror}; }}; }}'"));
    let (flow, clock) = (Datagrams::open(&rig.pod, &rig.peer), Datagrams::open(&rig.pod, &rig.internet));
    eniac_e2e::eventually("it is old enough", || {
        flow.exchange(4);
        clock.exchange(4);
        rig.misses_of(&mut || clock.exchange(4)) <= 8
    });
    let mut copies = Wire::open(&rig.backend);
    for _ in 0..20 {
        flow.exchange(4);
        copies.expect(UDP);
    }
}

#[test]
fn a_mirrors_copy_is_not_learned_where_the_packet_itself_stays_on_the_node() {
    let rig = Cached::new();
    let rule = format!("udp dport 5000 dup to {}", rig.backend.address);
    rig.node.run(&format!(
        "nft 'table ip tee {{ chain copy {{ type filter hook prerouting priority 0; {rule}; }}; }}'"
    ));
    let flow = Datagrams::through(rig.pod.udp(0), rig.node.at(5000), &rig.node.udp(5000));
    let clock = Datagrams::open(&rig.pod, &rig.internet);
    rig.warm(|| [&flow, &clock].into_iter().for_each(|it| it.exchange(4)));
    assert!(rig.not_cached("other_packet") > 0);
}

#[test]
fn a_flow_from_one_eni_to_another_is_not_cached() {
    let rig = Cached::new();
    let (client, backend) = (rig.client.address(), rig.peer.at(8080));
    rig.node.run(&format!(
        "iptables -t nat -I PREROUTING -p tcp --dport 31600 -j DNAT --to {backend}
         iptables -t nat -I POSTROUTING -s {client} -j MASQUERADE"
    ));
    let mut connection = Connection::through(&rig.client, 0, rig.node.at(31600), &rig.peer.listen(8080));
    rig.assert_never_cached(|| connection.exchange());
    assert!(rig.not_cached("no_pod") >= 80);
}

#[test]
fn a_tunnel_is_not_taken_for_a_translation() {
    let rig = Cached::new();
    let (node, peer, pod) = (rig.node.address(), rig.peer.address(), rig.pod.address);
    let tunnel = |remote, own| {
        format!(
            "ip link add tunnel type vxlan id 7 remote {remote} dstport 4789
             ip address add 192.168.7.{own}/24 dev tunnel; ip link set tunnel up"
        )
    };
    rig.node.run(&tunnel(peer, 1));
    rig.peer.run(&format!("{}; ip route add {pod} via 192.168.7.1", tunnel(node, 2)));
    let address = "192.168.7.2:5000".parse().unwrap();
    let server = rig.peer.enter(|| std::net::UdpSocket::bind(address)).unwrap();
    let flow = Datagrams::through(rig.pod.udp(0), address, &server);
    rig.assert_never_cached(|| flow.exchange(100));
    assert!(rig.not_cached("other_packet") >= 80);
}

#[test]
fn a_pod_cannot_send_on_another_pods_cached_flow() {
    let rig = Cached::new();
    let flow = Datagrams::through(rig.pod.udp(20000), rig.peer.at(5000), &rig.peer.udp(5000));
    let (forger, forged) =
        (Wire::open(&rig.backend), Packet::udp(rig.pod.at(20000), rig.peer.at(5000), b"fake"));
    rig.warm(|| flow.exchange(4));
    std::thread::sleep(PAST_A_LEASE);
    flow.exchange(4);
    forger.send(&forged);
    assert_eq!(receive(&flow.server, moment()), None);
}

#[test]
fn packets_that_expire_or_do_not_fit_get_their_errors() {
    let rig = Cached::new();
    rig.node.run(&format!(
        "sysctl net.ipv4.icmp_ratelimit=0; ip route add {} via 10.0.128.1 mtu 1300",
        rig.peer.address()
    ));
    let flow = Datagrams::through(rig.pod.udp(20000), rig.peer.at(5000), &rig.peer.udp(5000));
    let packet = |bytes| Packet::udp(rig.pod.at(20000), rig.peer.at(5000), &vec![0; bytes]);
    let expiring = packet(4).with_header(|header| header[8] = 1);
    let oversize = packet(1273).with_header(|header| header[6] = 0x40);
    rig.warm(|| flow.exchange(1272));
    let mut wire = Wire::open(&rig.pod);
    for (packet, error) in [(expiring, [11, 0]), (oversize, [3, 4])] {
        flow.exchange(1272);
        wire.send(&packet);
        assert_eq!(wire.expect(ICMP).payload()[..2], error);
        assert_eq!(receive(&flow.server, moment()), None);
        flow.client.take_error().unwrap();
    }
}

#[test]
fn checksums_that_are_left_to_the_device_are_right() {
    let rig = Cached::new();
    // The ENI then finishes a sum that was still partial when the cache translated the packet.
    rig.node.run(&format!("ethtool -K {} tx off", rig.lab.primary().link));
    let (mut tcp, udp) =
        (Connection::open(&rig.pod, &rig.internet), Datagrams::open(&rig.pod, &rig.internet));
    let service =
        Datagrams::through(rig.pod.udp(0), EXTERNAL_SERVICE.parse().unwrap(), &rig.internet.udp(8080));
    let mut exchange = || {
        tcp.exchange();
        udp.exchange(101);
        service.exchange(101);
    };
    rig.warm(&mut exchange);
    let wires = [TCP, UDP].map(|protocol| (Wire::open(&rig.internet), protocol));
    (0..10).for_each(|_| exchange());
    for (mut wire, protocol) in wires {
        let packets: Vec<_> = std::iter::from_fn(|| wire.next(protocol, moment())).collect();
        assert!(
            packets.len() >= 10 && packets.iter().all(Packet::is_sound),
            "protocol {protocol}: {packets:?}"
        );
    }
}

#[test]
fn every_whole_udp_checksum_is_translated_right() {
    let rig = Cached::new();
    let mut flow = Crafted::udp((&rig.pod, 20000), rig.internet.at(5000), &rig.internet);
    rig.warm(|| flow.exchange());
    let (inside, outside) = (&flow.ends[CLIENT], &flow.ends[SERVER]);
    // As data, these make the sum zero before the translation, between its two steps, and after it.
    let halfway = std::net::SocketAddrV4::new(*outside.other.ip(), inside.own.port());
    let balances = [inside.own, halfway, outside.other].map(|from| {
        let sum = Packet::udp(from, outside.own, &[0, 0]).payload()[6..8].to_vec();
        u16::from_be_bytes([sum[0], sum[1]])
    });
    let near = balances.into_iter().flat_map(|data| [data.wrapping_sub(1), data, data.wrapping_add(1)]);
    for data in near.chain((0..=u16::MAX).step_by(257)) {
        let packet = flow.packet(CLIENT, 0, &data.to_be_bytes());
        flow.ends[CLIENT].wire.send(&packet);
        let arrived = flow.ends[SERVER].wire.expect(UDP);
        assert!(arrived.is_sound() && arrived.payload()[6..8] != [0, 0], "{arrived:?}");
    }
}
