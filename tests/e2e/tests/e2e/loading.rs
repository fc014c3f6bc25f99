//! Attaching, pinning and swapping the programs. Linux 6.1 has no tcx, so there `ENIAC_ATTACH=auto` also means
//! clsact.

use std::time::Duration;

use eniac_e2e::{Connection, address_in, assert_mentions, exchange_round, repeat_during};

use crate::datapath::Testbed;

const MODES: [&str; 2] = ["ENIAC_ATTACH=auto", "ENIAC_ATTACH=clsact"];

/// The attach modes that behave differently on this kernel.
pub fn attach_modes() -> &'static [&'static str] {
    if has_tcx() { &MODES } else { &MODES[..1] }
}

pub fn has_tcx() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split('.').take(2).map(|part| part.parse().unwrap()).collect::<Vec<u32>>() >= vec![6, 6]
}

/// The kernel's id of the pinned `to_eni` program.
pub fn program_id(testbed: &Testbed) -> u64 {
    let shown = testbed.node.run("bpftool -j prog show pinned /sys/fs/bpf/eniac/current/programs/to_eni");
    serde_json::from_str::<serde_json::Value>(&shown).unwrap()["id"].as_u64().unwrap()
}

#[test]
fn tcx_is_used_where_the_kernel_has_it() {
    let testbed = Testbed::new();
    let pins = testbed.node.run("ls /sys/fs/bpf/eniac/current/links").lines().count();
    let filters = testbed.node.run(&format!("tc filter show dev {} egress", testbed.lab.primary().link));
    assert_eq!((pins, filters.contains("to_eni")), if has_tcx() { (4, false) } else { (0, true) });
}

#[test]
fn a_foreign_filter_on_an_eni_still_sees_packets() {
    for mode in attach_modes() {
        let testbed = Testbed::from(Testbed::plan().env(mode));
        for (eni, target) in [
            (testbed.lab.eni_of(testbed.pod.address), &testbed.peer),
            (testbed.lab.primary(), &testbed.internet),
        ] {
            for hook in ["ingress", "egress"] {
                let filter = format!("dev {} {hook} priority 100", eni.link);
                assert!(testbed.pod.pings(target.address(), ""));
                // Classic BPF that drops every IPv4 packet.
                testbed.node.run(&format!("tc qdisc replace dev {} clsact; tc filter add {filter} protocol ip bpf da bytecode '1,6 0 0 2'", eni.link));
                assert!(
                    !testbed.pod.pings(target.address(), "-W 0.5"),
                    "{mode}: the filter at {filter} is hidden"
                );
                testbed.node.run(&format!("tc filter del {filter}"));
            }
        }
    }
}

#[test]
fn a_pods_veth_is_left_to_policy_and_bandwidth_plugins() {
    let mut testbed = Testbed::from(Testbed::plan().env("ENIAC_ATTACH=clsact"));
    testbed.pod = testbed.lab.add_pod("young");
    // This fails where a clsact qdisc is in the way.
    testbed.node.run(&format!("tc qdisc add dev {} ingress", testbed.pod.veth));
    // In the filter below, the classic BPF bytecode `1,6 0 0 2` returns `TC_ACT_SHOT`, so the filter drops every
    // packet.
    testbed.lab.restart_agent(&[]);
    testbed.assert_pod_works();
    testbed.node.run(&format!(
        "tc filter add dev {} parent ffff: priority 1 handle 1 bpf da bytecode '1,6 0 0 2'",
        testbed.pod.veth
    ));
    assert!(!testbed.pod.pings(testbed.peer.address(), "-W 0.5"));
}

#[test]
fn killing_and_restarting_the_agent_loses_no_packet() {
    for (first, second) in [(MODES[0], MODES[1]), (MODES[1], MODES[0])] {
        let testbed = Testbed::from(Testbed::plan().env(first));
        testbed.lab.await_veth_programs();
        let old_program = program_id(&testbed);
        // UDP is not retransmitted, so one lost packet fails the test.
        let flows = [&testbed.peer, &testbed.internet].map(|target| exchange_round(&testbed.pod, target));
        repeat_during(flows, Duration::from_micros(200), || {
            for settings in [&[][..], &[second]] {
                testbed.lab.kill_agent();
                testbed.assert_pod_works();
                testbed.lab.start_agent(settings);
            }
        });
        // Nothing holds the old program, so every hook runs the new one.
        eniac_e2e::eventually("the old program is gone", || {
            !testbed.node.succeeds(&format!("bpftool prog show id {old_program}"))
        });
        assert_eq!(testbed.lab.events("host_port_moved"), 0, "a packet was translated twice");
        testbed.lab.assert_vpc_dropped_nothing();
    }
}

#[test]
fn a_pin_of_another_layout_is_refused_and_traffic_goes_on() {
    let testbed = Testbed::new();
    testbed.lab.kill_agent();
    testbed.node.run("cd /sys/fs/bpf/eniac/v8; rm cards; bpftool map create $PWD/cards type hash key 8 value 8 entries 1 name cards");
    assert_mentions(
        &testbed.lab.start_failing_agent(&[]),
        &["/sys/fs/bpf/eniac/v8/cards", "Remove that pin"],
    );
    testbed.assert_pod_works();
    testbed.node.run("rm /sys/fs/bpf/eniac/v8/cards");
    testbed.lab.start_agent(&[]);
}

#[test]
fn maps_that_were_pinned_without_ipv6_are_used_as_they_are() {
    // The tables' default sizes depend on the machine.
    let plan = Testbed::plan().env("ENIAC_NAT_ENTRIES=147456").env("ENIAC_HOST_NAT_ENTRIES=131072");
    let lab = plan.with_ipv6().up_without_agent();
    let layouts =
        include_str!("../../fixtures/maps-v8.txt").lines().map(|line| line.split_once(' ').unwrap());
    let mut create = String::from("mkdir -p /sys/fs/bpf/eniac/v8\n");
    let mut show = String::new();
    for (name, layout) in layouts {
        create += &format!("bpftool map create /sys/fs/bpf/eniac/v8/{name} {layout} name {name}\n");
        show += &format!("bpftool map show pinned /sys/fs/bpf/eniac/v8/{name} | head -n 1\n");
    }
    lab.node().run(&create);
    let ids = lab.node().run(&show);
    lab.start_agent(&[]);
    let mut translated = Connection::open(&lab.add_pod("web"), &lab.host("internet"));
    lab.restart_agent(&["ENABLE_IPv4=true", "ENABLE_IPv6=true"]);
    translated.exchange();
    assert_eq!(lab.node().run(&show), ids);
}

#[test]
fn bpftool_shows_the_maps_by_name() {
    let testbed = Testbed::new();
    let connection = Connection::open(&testbed.pod, &testbed.internet);
    let eni = testbed.lab.eni_of(testbed.pod.address);

    let pod = &testbed.lab.map("pods")[0];
    let without_options = testbed.node.run("bpftool map dump pinned /sys/fs/bpf/eniac/current/pods");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&without_options).unwrap()[0], *pod);
    assert_eq!(address_in(&pod["key"]), testbed.pod.address);
    let expected = serde_json::json!({
        "name": "default/web", "veth": testbed.pod.veth, "eni": eni.id, "eni_ifindex": pod["value"]["eni_ifindex"], "card": 0, "device": 1,
        "striped_netns": -1, "next_lane": 0, "branch": { "vlan": 0, "mac": [0, 0, 0, 0, 0, 0], "gateway": [0, 0, 0, 0], "strict_veth": 0 },
        "pool": 0, "team": "",
    });
    assert_eq!(pod["value"], expected);

    let enis = testbed.lab.map("enis");
    let entry = &enis.iter().find(|entry| entry["key"] == pod["value"]["eni_ifindex"]).unwrap()["value"];
    assert_eq!(
        [&entry["id"], &entry["link"], &entry["kind"], &entry["role"]],
        [&eni.id, &eni.link, "Interface", "Pods"]
    );
    assert_eq!(
        (address_in(&entry["gateway"]).octets(), &entry["mtu"], &entry["up"]),
        ([10, 0, 16, 1], &9001.into(), &true.into())
    );

    let card = &testbed.lab.map("cards")[0]["value"];
    assert_eq!([&card["slots"], &card["slots_used"], &card["pods"]], [4, 2, 1]);

    let flow = &testbed.lab.map("nat")[0];
    assert_eq!([&flow["key"]["protocol"], &flow["value"]["state"]], ["Tcp", "Established"]);
    assert_eq!(
        (address_in(&flow["key"]["local"]), &flow["key"]["local_port"]),
        (testbed.node.address(), &connection.seen.port().into())
    );
    assert_eq!(
        [address_in(&flow["key"]["remote"]), address_in(&flow["value"]["inside"])],
        [testbed.internet.address(), testbed.pod.address]
    );

    assert!(testbed.lab.map("drops").iter().any(|entry| entry["key"] == "nat_table_full"));
    let counts = &testbed.lab.map("cache_counts")[0]["values"][0]["value"];
    assert!(counts["hit"].is_u64() && counts["young_flow"].is_u64(), "{counts}");
    for unused in ["vlan_routers", "egress_meters", "ingress_meters", "ipsec_policies"] {
        assert!(testbed.lab.map(unused).is_empty(), "{unused}");
    }
}

#[test]
fn no_pod_starts_while_the_primary_cannot_take_the_programs() {
    for (obstacle, cause) in [
        ("tc qdisc add dev $LINK ingress", "has an ingress qdisc"),
        (
            "tc qdisc add dev $LINK clsact; tc filter add dev $LINK egress priority 7 protocol ip u32 match u32 0 0",
            "could not add a filter: a u32 filter has its priority",
        ),
    ] {
        let lab = Testbed::plan().env("ENIAC_ATTACH=clsact").up_without_agent();
        let link = lab.primary().link;
        lab.node().run(&obstacle.replace("$LINK", &link));
        lab.start_unready_agent(&[]);
        assert_mentions(&lab.await_problem(cause).1, &["clsact qdisc", "priority 7"]);
        assert_mentions(&lab.try_add_pod("early", &[]).unwrap_err().cause, &[cause]);
        assert_eq!(lab.path("cni_configs").read_dir().unwrap().count(), 0);

        lab.node().run(&format!("tc qdisc del dev {link} ingress || tc qdisc del dev {link} clsact"));
        lab.await_ready();
        assert_eq!(lab.add_pod("web").seen_by(&lab.host("internet")), lab.node().address());
    }
}
