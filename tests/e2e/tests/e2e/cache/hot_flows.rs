//! Flows whose cache entries compete for one slot of the map `hot_flows`.

use std::net::SocketAddrV4;

use eniac_common::{FlowKey, Protocol};
use eniac_e2e::{Connection, eventually};
use serde_json::Value;

use super::{CacheTestbed, PAST_CACHE_EXPIRY};

const SERVER_PORT: u16 = 8080;
const SLOT: u32 = 7;

fn slot_of(source: SocketAddrV4, destination: SocketAddrV4) -> u32 {
    let key = FlowKey {
        ifindex: 0,
        protocol: Protocol::Tcp,
        source: source.ip().octets(),
        destination: destination.ip().octets(),
        source_port: source.port(),
        destination_port: destination.port(),
    };
    key.hot_slot()
}

#[test]
fn two_flows_with_one_slot_are_both_cached_and_an_idle_one_keeps_its_sequence_numbers() {
    let testbed = CacheTestbed::new();
    let (server, listener) = (testbed.peer.at(SERVER_PORT), testbed.peer.listen(SERVER_PORT));
    let slot_for = |port| slot_of(testbed.pod.at(port), server);
    let ports =
        (20_000..).filter(|port| slot_for(*port) == SLOT && slot_of(server, testbed.pod.at(*port)) != SLOT);
    let [first_port, second_port] = ports.take(2).collect::<Vec<_>>()[..] else { unreachable!() };
    let [mut first, mut second] =
        [first_port, second_port].map(|port| Connection::through(&testbed.pod, port, server, &listener));
    let slot = || testbed.lab.map("hot_flows")[SLOT as usize]["value"].clone();
    let numbers = |action: &Value| [action["acked"].clone(), action["end"].clone()];

    testbed.await_cached(|| first.exchange());
    // The client's last acknowledgement is delayed.
    std::thread::sleep(PAST_CACHE_EXPIRY);
    let copy = slot();
    assert_eq!(copy["key"]["source_port"], first_port);
    testbed.await_cached(|| second.exchange());
    eventually("the busy flow has the slot", || {
        second.exchange();
        slot()["key"]["source_port"] == second_port
    });
    let flows = testbed.lab.map("flows");
    let original = flows.iter().find(|entry| entry["key"] == copy["key"]).unwrap();
    assert_eq!(numbers(&original["value"]), numbers(&copy["action"]));

    let mut both = || [&mut first, &mut second].into_iter().for_each(Connection::exchange);
    eventually("both flows are cached", || testbed.misses_of(&mut both) <= 16);
    [first, second].into_iter().for_each(Connection::close);
    assert_eq!(slot()["key"]["ifindex"], 0);
    testbed.assert_nothing_dropped();
}
