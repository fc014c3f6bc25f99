//! Fragments, of which only the first has ports.

use eniac_e2e::wire::{Packet, Wire};
use eniac_e2e::{Datagrams, patience, receive, v4};

use super::Rig;

#[test]
fn big_datagrams_and_pings_are_reassembled_and_answered() {
    let rig = Rig::new();
    // Conntrack reassembles and fragments anew, so both ways are tried.
    for conntrack in ["true", "iptables -A FORWARD -m conntrack --ctstate NEW -j ACCEPT"] {
        rig.node.run(conntrack);
        for (from, to) in [
            (&*rig.pod, &rig.internet),
            (&rig.pod, &rig.peer),
            (&rig.client, &rig.pod),
            (&rig.internet, &rig.node),
        ] {
            Datagrams::open(from, to).exchange(20_000);
            assert!(from.pings(to.address(), "-M dont -s 20000"), "{} to {}", from.name, to.name);
        }
    }
    assert_eq!((rig.lab.drops("orphan_fragment"), rig.lab.events("early_fragment")), (0, 0));
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn the_nodes_own_fragments_arrive_in_any_order_and_under_a_used_id() {
    let rig = Rig::new();
    let flow = Datagrams::open(&rig.pod, &rig.internet);
    let (socket, wire, data) = (rig.node.udp(5000), Wire::open(&rig.internet), [7; 3000]);
    let sender = v4(flow.client.peer_addr().unwrap());
    Packet::udp(sender, flow.seen, &data).fragments(1, 800).iter().for_each(|fragment| wire.send(fragment));
    assert!(receive(&flow.client, patience()).is_some());
    for (id, order) in [(1, [0, 1, 2, 3]), (2, [3, 2, 1, 0])] {
        order.iter().for_each(|index| {
            wire.send(&Packet::udp(sender, rig.node.at(5000), &data).fragments(id, 800)[*index])
        });
        assert_eq!(receive(&socket, patience()).unwrap().0, data);
    }
}
