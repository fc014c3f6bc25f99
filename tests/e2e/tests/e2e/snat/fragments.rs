//! Fragments arrive in whatever order they are sent.

use eniac_e2e::wire::{Packet, Wire};
use eniac_e2e::{Datagrams, Family, patience, receive_any};

use super::Snat;

in_both_families! {
    a_datagram_arrives_in_every_order_of_its_fragments,
    fragments_that_never_get_their_first_do_not_hinder_others,
}

/// The least that Linux takes of an IPv6 fragment other than the last.
const SIZE: usize = 1232;
const DATA: [u8; 3000] = [7; 3000];
const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

fn a_datagram_arrives_in_every_order_of_its_fragments<A: Family>() {
    let rig = Snat::<A>::new(&[]);
    let (server, target, second) = (rig.internet.udp(5300), rig.internet.at(5300), rig.add_pod("second"));
    let flows =
        [&rig.pod, &second, &rig.node].map(|host| Datagrams::<A>::between(host.udp(5000), target, &server));
    let (inside, outside) = (Wire::open(&rig.pod), Wire::open(&rig.internet));
    let send = |wire: &Wire, datagram: Packet, order: [usize; 3]| {
        // Every datagram has the same id, as those of a busy sender soon do.
        let fragments = datagram.fragments(1, SIZE);
        order.iter().for_each(|index| wire.send(&fragments[*index]));
    };
    // With conntrack, the node reassembles a pod's fragments before the programs see them.
    for script in ["true", "iptables -F; ip6tables -F"] {
        rig.node.run(script);
        for order in ORDERS {
            for flow in &flows {
                send(&outside, Packet::udp(target, flow.seen, &DATA), order);
                assert_eq!(receive_any(&flow.client, patience()).expect("it came in").0, DATA, "{order:?}");
            }
            send(&inside, Packet::udp(rig.pod.at(5000), target, &DATA), order);
            assert_eq!(
                receive_any(&server, patience()),
                Some((DATA.into(), flows[0].seen.into())),
                "{order:?}"
            );
        }
    }
    assert!(rig.lab.map("fragments").is_empty());
    rig.assert_refused_nothing();
}

fn fragments_that_never_get_their_first_do_not_hinder_others<A: Family>() {
    let rig = Snat::<A>::new(&[]);
    let (server, target) = (rig.internet.udp(5300), rig.internet.at(5300));
    let (flow, wire) = (Datagrams::<A>::between(rig.pod.udp(0), target, &server), Wire::open(&rig.internet));
    let fragments = |id| Packet::udp(target, flow.seen, &DATA).fragments(id, SIZE);
    (1..=500).for_each(|id| wire.send(&fragments(id)[1]));
    fragments(501).iter().rev().for_each(|fragment| wire.send(fragment));
    assert_eq!(receive_any(&flow.client, patience()).unwrap().0, DATA);
    assert_eq!([rig.lab.events("early_fragment"), rig.lab.drops("orphan_fragment")], [502, 502 - 448]);
}
