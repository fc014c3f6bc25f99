//! Conntrack sees one packet a second of a cached flow. These are the ways in which that could go wrong.

use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::wire::ACK;
use eniac_e2e::{Connection, Datagrams, assert_mentions, eventually};

use super::crafted::{CLIENT, Crafted, SERVER};
use super::{Cached, PAST_A_LEASE};
use crate::datapath::Rig;

#[test]
fn bulk_flows_run_and_close_also_after_the_cache_is_turned_off() {
    let rig = Cached::new();
    let mut connections =
        [rig.call_service(0, &rig.backend.listen(8080)), Connection::open(&rig.pod, &rig.internet)];
    let run = |connections: &mut [Connection]| {
        let began = Instant::now();
        while began.elapsed() < 2 * PAST_A_LEASE {
            for connection in connections.iter_mut() {
                connection.upload(8);
                connection.download(8);
            }
        }
    };
    rig.warm(|| connections.iter_mut().for_each(Connection::exchange));
    run(&mut connections);

    // Conntrack never catches up, so these entries must stay relaxed though nothing is cached any more.
    rig.lab.restart_agent(&["ENIAC_FLOW_CACHE=false"]);
    run(&mut connections);
    connections.into_iter().for_each(Connection::close);
    rig.assert_nothing_dropped();
}

#[test]
fn a_connection_is_not_cached_until_the_agent_has_prepared_conntrack() {
    let rig = Cached::new();
    // The agent looks for entries in the default zone only.
    rig.node.run(
        "for way in --sport --dport; do iptables -t raw -A PREROUTING -p tcp $way 20000 -j CT --zone 7; done",
    );
    let listener = rig.peer.listen(443);
    let [mut zoned, mut plain] =
        [20000, 20001].map(|port| Connection::through(&rig.pod, port, rig.peer.at(443), &listener));
    rig.warm(|| plain.exchange());
    eventually("it is refused", || {
        (0..40).for_each(|_| zoned.exchange());
        rig.not_cached("conntrack_unprepared") > 400
    });
    rig.assert_never_cached(|| zoned.exchange());
    zoned.upload(8);
    rig.assert_nothing_dropped();
}

#[test]
fn an_idle_connection_lasts_though_conntrack_missed_its_last_acknowledgement() {
    let rig = Cached::new();
    let mut flow = Crafted::tcp((&rig.pod, 20000), rig.service(), &rig.backend);
    rig.warm(|| flow.exchange());
    sleep(PAST_A_LEASE);
    // These two are learned from, and the third is a hit.
    flow.send(CLIENT, ACK, 0);
    flow.send(SERVER, ACK, 4);
    flow.send(CLIENT, ACK, 0);
    assert_eq!(rig.lab.map("flows").len(), 2);
    // Nor may the agent's sweep take the client for dead.
    sleep(Duration::from_secs(5));
    let (state, seconds) = rig.tracked(20000).unwrap();
    assert!(state == "ESTABLISHED" && seconds > 86_000, "{state} for {seconds} s");
}

#[test]
fn an_idle_connection_lasts_though_conntrack_missed_its_window_opening() {
    let rig = Cached::new();
    let mut flow = Crafted::tcp((&rig.pod, 20000), rig.service(), &rig.backend);
    rig.warm(|| flow.exchange());
    sleep(PAST_A_LEASE);
    let stalled = flow.packet(CLIENT, ACK, &[]).with_closed_window();
    flow.ends[CLIENT].wire.send(&stalled);
    flow.ends[SERVER].wire.expect(eniac_e2e::wire::TCP);
    flow.send(CLIENT, ACK, 0);
    sleep(Duration::from_secs(5));
    assert!(rig.tracked(20000).unwrap().1 > 86_000);
}

#[test]
fn a_connection_is_not_cached_without_room_to_follow_it() {
    let rig = Cached::from(Rig::plan().env("ENIAC_NAT_ENTRIES=18"));
    let mut connections: Vec<_> = (0..24).map(|_| Connection::open(&rig.pod, &rig.peer)).collect();
    eventually("some are refused", || {
        (0..20).for_each(|_| connections.iter_mut().for_each(Connection::exchange));
        rig.not_cached("table_full") > 10 && !rig.lab.map("flows").is_empty()
    });
    assert!(rig.lab.map("flows").len() <= 2 * 18);
    // The cache leaves the table's reserve to translation.
    assert_eq!(*Connection::open(&rig.backend, &rig.internet).seen.ip(), rig.node.address());
}

#[test]
fn a_connection_to_a_dead_peer_expires_as_it_would_without_the_cache() {
    let rig = Cached::new();
    let mut flow = Crafted::tcp((&rig.pod, 20000), rig.service(), &rig.backend);
    rig.warm(|| flow.exchange());
    sleep(2 * PAST_A_LEASE);
    flow.send(CLIENT, ACK, 4);
    eventually("conntrack gives it five minutes", || (240..=300).contains(&rig.tracked(20000).unwrap().1));
    flow.send(SERVER, ACK, 0);
    sleep(Duration::from_secs(5));
    assert!(rig.tracked(20000).unwrap().1 > 86_000, "the peer has answered after all");
}

#[test]
fn a_connection_is_not_cached_in_its_first_second() {
    let rig = Cached::new();
    let (listener, hits) = (rig.backend.listen(8080), || rig.lab.status()["flow_cache"]["hits"].clone());
    eventually("a connection is kept busy for most of a second, and no longer", || {
        let (before, began) = (hits(), Instant::now());
        let mut connection = rig.call_service(0, &listener);
        while began.elapsed() < Duration::from_millis(700) {
            connection.exchange();
        }
        connection.close();
        let was_in_time = began.elapsed() < Duration::from_millis(950);
        assert!(!was_in_time || hits() == before);
        was_in_time
    });
}

#[test]
fn a_short_udp_exchange_becomes_assured() {
    let rig = Cached::new();
    let flow = Datagrams::through(rig.pod.udp(20000), rig.service(), &rig.backend.udp(8080));
    // Only the last comes after conntrack's 2 s, and it would be within the lease of the one before.
    for pause in [1600, 600] {
        sleep(Duration::from_millis(pause));
        flow.exchange(4);
    }
    assert_mentions(&rig.node.run("conntrack -L -p udp --sport 20000"), &["[ASSURED]"]);
}
