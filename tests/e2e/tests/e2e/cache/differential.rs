//! The same seeded traffic, with the cache on and off.

use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_e2e::wire::{ACK, DESTINATION_OPTIONS, FRAGMENT, Packet, TCP, UDP};
use eniac_e2e::{Family, moment};

use super::Cached;
use super::crafted::{Crafted, deafen};
use crate::datapath::services::{
    CLUSTER_IP, EXTERNAL_SERVICE, IPV6_CLUSTER_IP, IPV6_EXTERNAL_SERVICE, NODE_PORT,
};
use crate::ipv6;

const SEED: u64 = 0x5eed;
const PACKETS: usize = 3000;

/// Mostly like the packet before, so that it can hit, and otherwise odd in some way.
fn draw<A: Family>(rng: &mut fastrand::Rng, flow: &mut Crafted<A>, from: usize, dscp: u8) -> Vec<Packet> {
    let length = if rng.u8(..8) == 0 { rng.usize(..1400) } else { rng.usize(..300) };
    let data: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(length).collect();
    let (id, ecn, push) = (rng.u16(1..), rng.u8(..4), rng.u8(..2) << 3);
    let packet = flow.packet(from, ACK | push, &data).with_tos(dscp << 2 | ecn).with_id(id);
    vec![match rng.u8(..60) {
        0 => packet.with_ttl(rng.u8(1..6)),
        1 => packet.with_tos(rng.u8(..)),
        2 if A::IS_IPV6 => packet.with_extension(DESTINATION_OPTIONS, &[1, 4, 0, 0, 0, 0]),
        2 => packet.with_header(|header| header.extend([1; 8])),
        3 if !A::IS_IPV6 => packet.with_header(|header| header[6] = 0x40),
        4 if length > 16 && flow.protocol == UDP && !A::IS_IPV6 => {
            return packet.fragments(id, (length / 16 + 1) * 8);
        }
        // Linux takes no IPv6 fragment but the last that is under the least MTU.
        4 if length > 1240 && flow.protocol == UDP => return packet.fragments(id, 1232),
        5 if flow.protocol == UDP && !A::IS_IPV6 => {
            packet.with_payload(&[&packet.payload()[..6], &[0, 0], &data].concat())
        }
        _ => packet,
    }]
}

/// The frames that each end of each flow receives, in order.
fn run<A: Family>(flows: &mut [Crafted<A>], starts: &[[u32; 2]]) -> Vec<Vec<Vec<u8>>> {
    let mut rng = fastrand::Rng::with_seed(SEED);
    let mut received = vec![Vec::new(); 2 * flows.len()];
    for (flow, starts) in flows.iter_mut().zip(starts) {
        for (end, start) in flow.ends.iter_mut().zip(starts) {
            end.next_sequence = *start;
            end.wire.frames();
        }
    }
    let mut collect = |flows: &mut [Crafted<A>]| {
        let ends = flows.iter_mut().flat_map(|flow| {
            let protocol = flow.protocol;
            flow.ends.iter_mut().map(move |end| (protocol, end))
        });
        for ((protocol, end), received) in ends.zip(&mut received) {
            // A host's wires all see the same, so this also holds what its other flows of the protocol get.
            received.extend(
                end.wire
                    .frames()
                    .into_iter()
                    .filter(|frame| packet_in(frame).protocol() == protocol)
                    .map(without_fragment_id),
            );
        }
    };
    for number in 0..PACKETS {
        let (index, from) = (rng.usize(..flows.len()), rng.usize(..2));
        let flow = &mut flows[index];
        for packet in draw(&mut rng, flow, from, [0, 18, 46][index % 3]) {
            flow.ends[from].wire.send(&packet);
        }
        if number % 25 == 0 {
            collect(flows);
        }
    }
    std::thread::sleep(moment());
    collect(flows);
    // Flows are ordered each in itself, and not among each other.
    received.iter_mut().for_each(|frames| frames.sort_by_key(|frame| packet_in(frame).ends()));
    received
}

fn packet_in(frame: &[u8]) -> Packet {
    Packet(frame[14..].to_vec())
}

/// Conntrack puts an IPv6 datagram together, and Linux cuts it up again under a new id.
fn without_fragment_id(mut frame: Vec<u8>) -> Vec<u8> {
    if packet_in(&frame).is_ipv6() && frame[20] == FRAGMENT {
        frame[58..62].fill(0);
    }
    frame
}

#[test]
fn receivers_get_the_same_frames_with_the_cache_on_and_off() {
    compare::<Ipv4Addr>(&Cached::new(), [CLUSTER_IP, EXTERNAL_SERVICE]);
}

#[test]
fn receivers_get_the_same_ipv6_frames_with_the_cache_on_and_off() {
    compare::<Ipv6Addr>(&ipv6::cached(ipv6::dual), [IPV6_CLUSTER_IP, IPV6_EXTERNAL_SERVICE]);
}

fn compare<A: Family>(rig: &Cached, services: [&str; 2]) {
    let [service, external] = services.map(|service| A::endpoint(service.parse().unwrap()));
    let hosts = [&*rig.pod, &rig.backend, &rig.peer, &rig.internet, &rig.client].map(|host| host.over::<A>());
    hosts.iter().for_each(deafen);
    let [pod, backend, peer, internet, client] = &hosts;
    let paths = [
        (pod, peer.at(8080), peer),
        (pod, internet.at(443), internet),
        (pod, backend.at(443), backend),
        (pod, service, backend),
        (pod, external, internet),
        (peer, rig.node.over::<A>().at(NODE_PORT), backend),
        (client, pod.at(443), pod),
    ];
    let both = paths.iter().flat_map(|path| [(TCP, path), (UDP, path)]).zip(20000..);
    let mut flows: Vec<_> = both
        .map(|((protocol, (from, address, to)), port)| Crafted::open(protocol, (from, port), *address, to))
        .collect();
    let starts: Vec<_> = flows.iter().map(|flow| flow.ends.each_ref().map(|end| end.next_sequence)).collect();

    let mut with_cache = Vec::new();
    eniac_e2e::within(4 * eniac_e2e::patience(), "most packets are hits", || {
        let before = rig.forwarded();
        with_cache = run(&mut flows, &starts);
        rig.forwarded() - before < PACKETS as u64 / 2
    });
    rig.lab.restart_agent(&["ENIAC_FLOW_CACHE=false"]);
    let before = rig.forwarded();
    let without_cache = run(&mut flows, &starts);
    assert!(rig.forwarded() - before > PACKETS as u64 * 99 / 100);

    assert!(without_cache.iter().map(Vec::len).sum::<usize>() > PACKETS);
    for (index, (with, without)) in with_cache.iter().zip(&without_cache).enumerate() {
        let difference = with.iter().zip(without).find(|(with, without)| with != without);
        assert_eq!((with.len(), difference), (without.len(), None), "end {index}");
    }
    rig.assert_nothing_dropped();
}
