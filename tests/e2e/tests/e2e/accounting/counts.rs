//! Compares the counters with a capture in the pod.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::policy::{Route, isolating};
use eniac_e2e::{Capture, Captured, Connection, Family, Lab, UdpFlow, eventually};
use serde_json::{Value, json};

use super::{assert_within_one_percent, count_for, pod_in, sample};
use crate::cards::{p4d, pod_with};
use crate::datapath::Testbed;
use crate::direct::DirectTestbed;
use crate::metrics::Scrape;
use crate::upgrade::{other_object, other_release};

in_both_families! {
    the_direct_path_is_counted_as_captured,
    the_cached_path_is_counted_as_captured,
    the_stack_path_is_counted_as_captured,
}

const BYTES: [&str; 2] = ["sent_bytes", "received_bytes"];
const PACKETS: [&str; 2] = ["sent_packets", "received_packets"];
/// The destination classes of [`DirectTestbed::routes`].
const CLASSES: [&str; 6] = ["same_zone", "same_zone", "outside", "same_node", "same_node", "same_zone"];
/// A route's traffic has at least this many packets.
const EXCHANGES: u64 = 500;
const LARGE_EXCHANGES: u64 = 20;
/// The frame that [`UdpFlow::open`] sends.
const FIRST_DATAGRAM_BYTES: u64 = 46;

fn the_direct_path_is_counted_as_captured<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    // Only the fragmented datagrams take the stack path.
    assert!(
        testbed.forwarded_during(|| assert_routes_are_counted(&testbed, |_, _| ()))
            <= 6 * 2 * LARGE_EXCHANGES
    );
}

fn the_cached_path_is_counted_as_captured<A: Family>() {
    let testbed = DirectTestbed::<A>::unready(Testbed::plan().env("ENIAC_DIRECT_PATH=off"), Mode::Iptables);
    testbed.lab.await_veth_programs();
    let await_cached = |tcp: &mut Connection<A>, udp: &UdpFlow<A>| {
        let mut exchange = || {
            tcp.exchange();
            udp.exchange(100);
        };
        eventually("both flows are cached", || {
            testbed.forwarded_during(|| (0..40).for_each(|_| exchange())) <= 8
        });
    };
    assert_routes_are_counted(&testbed, await_cached);
    assert!(testbed.lab.status()["flow_cache"]["hits"].as_u64() > Some(6 * EXCHANGES));
}

fn the_stack_path_is_counted_as_captured<A: Family>() {
    let testbed = DirectTestbed::<A>::unready(Testbed::plan().env("ENIAC_FLOW_CACHE=false"), Mode::Iptables);
    assert!(testbed.forwarded_during(|| assert_routes_are_counted(&testbed, |_, _| ())) > 6 * 2 * EXCHANGES);
}

#[test]
fn the_counts_survive_a_restart_an_upgrade_and_a_rollback() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let lab = &testbed.lab;
    let outside_total =
        || Scrape::of(lab).value(r#"eniac_traffic_bytes_total{destination="outside",direction="egress"}"#);
    let mut route = 0;
    assert_routes_are_counted(&testbed, |_, _| {
        route += 1;
        match route {
            2 => lab.restart_agent(&[]),
            3 => lab.kill_agent(),
            // The chart does not grant CAP_SYS_ADMIN, without which the kernel does not tell a map's types.
            4 => drop(
                testbed
                    .node
                    .run(&format!("setpriv --bounding-set -sys_admin {}", other_release(&other_object()))),
            ),
            5 => lab.start_agent(&[]),
            _ => {}
        }
    });
    let of_pod = count_for(pod_in(&sample(lab, ""), "web"), "outside", "sent_bytes");
    assert_eq!(outside_total(), of_pod as f64);
    lab.del_pod("web");
    eventually("the pod's counters are removed", || lab.map("pod_traffic").len() <= 1);
    assert_eq!(outside_total(), of_pod as f64, "the node's total keeps what a deleted pod has sent");
}

/// Sends a different amount of TCP and UDP on each route, and calls `when_open` once its flows are open.
fn assert_routes_are_counted<A: Family>(
    testbed: &DirectTestbed<A>,
    mut when_open: impl FnMut(&mut Connection<A>, &UdpFlow<A>),
) {
    let before = sample(&testbed.lab, "");
    let received_by_eth0 = || {
        let link: Value = serde_json::from_str(&testbed.pod.run("ip -json -stats link show eth0")).unwrap();
        link[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    };
    let eth0_before = received_by_eth0();
    let [capture, backend_capture] = [&testbed.pod, &testbed.backend].map(Capture::start);
    let mut by_class = BTreeMap::<_, Vec<Captured>>::new();
    for (number, (route, class)) in testbed.routes().iter().zip(CLASSES).enumerate() {
        let (mut tcp, udp) = (route.open_tcp(), route.open_udp());
        when_open(&mut tcp, &udp);
        exchange(route, tcp, &udp, 1 + number % 3);
        by_class.entry(class).or_default().push(capture.take());
    }
    let after = sample(&testbed.lab, "");
    let growth =
        |pod, count: &dyn Fn(&Value) -> u64| count(pod_in(&after, pod)) - count(pod_in(&before, pod));

    let of_backend = backend_capture.take();
    for direction in 0..2 {
        let (bytes, packets) = (BYTES[direction], PACKETS[direction]);
        for (class, captured) in &by_class {
            let counted = |key| growth("web", &|pod| count_for(pod, class, key));
            let what = |key| format!("{key} of {class}");
            assert_within_one_percent(
                &what(bytes),
                counted(bytes),
                captured.iter().map(|it| it.bytes[direction]).sum(),
            );
            assert_within_one_percent(
                &what(packets),
                counted(packets),
                captured.iter().map(|it| it.packets[direction]).sum(),
            );
        }
        let total = |pod| growth(pod, &|pod| pod[bytes].as_u64().unwrap());
        assert_within_one_percent(
            bytes,
            total("web"),
            by_class.values().flatten().map(|it| it.bytes[direction]).sum(),
        );
        assert_within_one_percent("the backend's bytes", total("backend"), of_backend.bytes[direction]);
    }
    // kubelet reports this counter.
    let received = by_class.values().flatten().map(|it| it.bytes[1]).sum();
    assert_within_one_percent("the pod's own counter", received_by_eth0() - eth0_before, received);
    let connections = |class| {
        ["opened_connections", "accepted_connections"]
            .map(|key| growth("web", &|pod| count_for(pod, class, key)))
    };
    assert_eq!(["same_zone", "outside"].map(connections), [[4, 2], [2, 0]]);
}

fn exchange<A: Family>(route: &Route<A>, mut tcp: Connection<A>, udp: &UdpFlow<A>, megabytes: usize) {
    (0..EXCHANGES).for_each(|_| udp.exchange(1000));
    tcp.upload(megabytes);
    tcp.download(2 * megabytes);
    // These datagrams are in fragments. The internet's MTU is lower, and IPv6 would lose the first to learn that.
    if !(A::IS_IPV6 && route.server.name == "internet") {
        (0..LARGE_EXCHANGES).for_each(|_| udp.exchange(20_000));
    }
    tcp.close();
}

#[test]
fn traffic_is_split_by_card_and_by_where_it_goes() {
    let lab = p4d()
        .add("subnet", "id = \"subnet-far\"\ncidr = \"10.0.65.0/24\"\nzone = \"us-west-2b\"")
        .add("host", "name = \"far\"\naddress = \"10.0.65.10\"\nsubnet = \"subnet-far\"")
        .add("host", "name = \"office\"\naddress = \"192.168.7.7\"\nrouted = true")
        .up();
    let pod = pod_with(&lab, "web", "card=2");
    let neighbour = lab.add_pod("neighbour");
    lab.await_veth_programs();
    // Translated traffic leaves by card 0.
    let hosts = [
        (lab.node(), None, "same_node"),
        ((*neighbour).clone(), None, "same_node"),
        (lab.host("peer"), Some(2), "same_zone"),
        (lab.host("far"), Some(2), "other_zone"),
        (lab.host("office"), Some(0), "private_network"),
        (lab.host("internet"), Some(0), "outside"),
    ];
    let mut expected = BTreeMap::new();
    for (megabytes, (host, card, class)) in (1..).zip(&hosts) {
        Connection::open(&pod, host).upload(megabytes);
        let (total, connections) = expected.entry(json!([card, class]).to_string()).or_insert((0, 0));
        *total += megabytes as u64;
        *connections += 1;
    }
    let sample = sample(&lab, "");
    let groups = pod_in(&sample, "web")["groups"].as_array().unwrap().iter().map(|group| {
        let count = |key: &str| group[key].as_u64().unwrap();
        let name = json!([group["card"], group["destination"]]).to_string();
        (name, (count("sent_bytes") / 1_000_000, count("opened_connections")))
    });
    assert_eq!(groups.collect::<BTreeMap<_, _>>(), expected);
    let from_neighbour = pod_in(&sample, "neighbour");
    assert_eq!(from_neighbour["accepted_connections"], 1);
    assert_eq!(count_for(from_neighbour, "same_node", "received_bytes") / 1_000_000, 2);
}

#[test]
fn a_reply_to_a_masqueraded_client_has_the_clients_class() {
    let Testbed { lab, pod, node, client, .. } = Testbed::new();
    node.run(&format!(
        "iptables -t nat -A PREROUTING -p tcp --dport 30080 -j DNAT --to-destination {}
         iptables -t nat -A POSTROUTING -m conntrack --ctstate DNAT -j MASQUERADE",
        pod.at(8080)
    ));
    lab.await_veth_programs();
    Connection::through(&client, 0, node.at(30080), &pod.listen(8080)).download(3);
    Connection::open(&pod, &node).upload(1);
    let sample = sample(&lab, "");
    let of_pod = |class| count_for(pod_in(&sample, "web"), class, "sent_bytes") as f64;
    let of_node = |class| lab.status()["traffic"][class]["sent_bytes"].as_f64().unwrap();
    let bytes = [of_pod("outside"), of_node("outside"), of_pod("same_node"), of_node("same_node")];
    assert_eq!(bytes.map(|bytes| (bytes / 1e6).round()), [3.0, 3.0, 1.0, 1.0], "{sample}");
}

#[test]
fn traffic_from_before_the_counting_began_is_not_taken_for_local_traffic() {
    let Testbed { lab, pod, node, internet, .. } = Testbed::new();
    Connection::open(&pod, &internet).upload(3);
    lab.kill_agent();
    node.run("eniac uninstall --hand-back --yes");
    lab.start_agent(&[]);
    Connection::open(&pod, &internet).upload(1);
    lab.restart_agent(&[]);
    let sample = sample(&lab, "");
    let megabytes = |class| count_for(pod_in(&sample, "web"), class, "sent_bytes") / 1_000_000;
    assert_eq!(["outside", "same_node"].map(megabytes), [1, 0]);
}

#[test]
fn a_drop_is_counted_for_the_pod_whose_policy_denies_it() {
    let Testbed { lab, pod, peer, internet, .. } = Testbed::new();
    lab.apply_policies(&[isolating("web", json!([]), json!([]))]);
    let [from_pod, from_peer] = [pod.udp(0), peer.udp(0)];
    for _ in 0..7 {
        from_pod.send_to(&[0; 1000], internet.at(9)).unwrap();
    }
    for _ in 0..3 {
        from_peer.send_to(&[0; 1000], pod.at(9)).unwrap();
    }
    let counts = || {
        let sample = sample(&lab, "");
        let pod = pod_in(&sample, "web");
        [
            ("outside", "dropped_sent_packets"),
            ("same_zone", "dropped_received_packets"),
            ("outside", "sent_bytes"),
        ]
        .map(|(class, key)| count_for(pod, class, key))
    };
    assert_eq!(counts(), [7, 3, 0]);
}

#[test]
fn a_new_pod_at_a_deleted_pods_address_starts_from_zero() {
    let Testbed { lab, pod, internet, .. } = Testbed::from(Testbed::plan().env("IP_COOLDOWN_PERIOD=0"));
    Connection::open(&pod, &internet).upload(1);
    lab.del_pod("web");
    let pod = lab.add_pod("web");
    UdpFlow::open(&pod, &internet);
    let sample = sample(&lab, "");
    assert_eq!(
        ["sent_bytes", "sent_packets"].map(|key| count_for(pod_in(&sample, "web"), "outside", key)),
        [FIRST_DATAGRAM_BYTES, 1]
    );
}

#[test]
fn the_metrics_name_pods_only_when_asked_to() {
    let Testbed { lab, pod, internet, .. } = Testbed::new();
    UdpFlow::open(&pod, &internet);
    let total = r#"eniac_traffic_bytes_total{destination="outside",direction="egress"}"#;
    let of_pod = r#"eniac_pod_bytes_total{pod_namespace="default",pod_name="web",card="0",destination="outside",direction="egress"}"#;
    let names_pod = |lab: &Lab| lab.scrape().contains("\"web\"");
    assert_eq!((Scrape::of(&lab).value(total), names_pod(&lab)), (FIRST_DATAGRAM_BYTES as f64, false));
    lab.restart_agent(&["ENIAC_POD_METRICS=true"]);
    assert_eq!(
        [total, of_pod].map(|series| Scrape::of(&lab).value(series)),
        [FIRST_DATAGRAM_BYTES as f64; 2]
    );
    lab.del_pod("web");
    assert!(!names_pod(&lab));
}
