//! The rate that a group of cards shares.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use crate::rig::{Lab, assert_delivers, ok};

const DATAGRAM: usize = 8000;
/// At 1 Mbit/s a group passes four at once, and then one every 64 ms.
const BURST: usize = 4;
const GAP: Duration = Duration::from_millis(64);

/// Checks that two bursts, one after the other, take as long as one bucket needs for both.
/// A busy machine can only make them slower.
#[track_caller]
fn assert_share(paths: [(&UdpSocket, &UdpSocket); 2]) {
    let start = Instant::now();
    for (from, to) in paths {
        (0..BURST).for_each(|_| assert_delivers(from, to, DATAGRAM));
    }
    assert!(start.elapsed() >= 3 * GAP, "{:?}", start.elapsed());
}

fn shapers(lab: &Lab, machine: &str) -> String {
    lab.within(machine, || {
        let listed = std::process::Command::new("tc").args(["-s", "qdisc"]).output().expect("tc runs");
        String::from_utf8_lossy(&listed.stdout).into_owned()
    })
}

#[test]
fn the_cards_of_a_group_share_its_rate_each_way() {
    let lab = Lab::of("groups", "p5", &["--fault", "group-mbps=1"]);
    let office = lab.socket("office", "172.16.0.10");
    let [card0, card1, card4] = ["10.0.0.4", "10.0.0.5", "10.0.0.6"].map(|it| lab.socket("node1", it));
    assert_share([(&card0, &office), (&card1, &office)]);
    assert_share([(&office, &card0), (&office, &card1)]);
    assert_delivers(&card4, &office, DATAGRAM);
    assert_delivers(&office, &card4, DATAGRAM);

    let listed = shapers(&lab, "_vpc");
    let buckets = listed.split("qdisc ").filter(|qdisc| qdisc.starts_with("tbf"));
    let mut packets: Vec<_> = buckets.filter_map(|it| it.split(" pkt").next()?.rsplit(' ').next()).collect();
    packets.sort();
    assert_eq!(packets, ["1", "1", "8", "8"], "{listed}");
    assert!(!shapers(&lab, "node1").contains("tbf"));

    lab.sh("node1", "ip address add 10.0.0.99/32 dev lo");
    lab.assert_drops(&lab.socket("node1", "10.0.0.99"), &office, "source_check");
}

#[test]
fn the_rate_can_be_set_changed_and_lifted() {
    let lab = Lab::of("rates", "p5", &[]);
    let (node, office) = (lab.socket("node1", "10.0.0.5"), lab.socket("office", "172.16.0.10"));
    for (mbps, buckets) in [(5, 4), (7, 4), (0, 0)] {
        ok(&["fault", &lab.0, &format!("group-mbps={mbps}")]);
        let listed = shapers(&lab, "_vpc");
        assert_eq!(listed.matches("tbf").count(), buckets);
        assert_eq!(listed.matches(&format!("rate {mbps}Mbit")).count(), buckets);
        assert_delivers(&node, &office, DATAGRAM);
        assert_delivers(&office, &node, DATAGRAM);
    }
}
