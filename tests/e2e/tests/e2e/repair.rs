//! The host undoes what eniac has set up, as a network manager or a tuning daemon does.

use eniac_e2e::{Connection, Lab, assert_mentions, eventually};
use serde_json::{Value, json};

use crate::branches::{self, branch_pod};
use crate::datapath::Testbed;
use crate::ipv6;
use crate::loading::has_tcx;

/// The agent's count of repairs for each kind of kernel object, without the counts that are zero.
fn repairs(lab: &Lab) -> Value {
    let mut counts = lab.status()["repairs"].take();
    counts.as_object_mut().unwrap().retain(|_, count| *count != 0);
    counts
}

/// Runs the shell command `damage`. Then waits until the agent counts a repair of `part` (a kind of kernel object,
/// such as `route`), and the command `shown` prints what it printed before.
#[track_caller]
fn assert_repairs(lab: &Lab, damage: &str, part: &str, shown: &str) {
    let node = lab.node();
    let count = || lab.status()["repairs"][part].as_u64().unwrap();
    let before = node.run(shown);
    let earlier = count();
    node.run(damage);
    eventually(&format!("`{damage}` is undone"), || count() > earlier && node.run(shown) == before);
}

#[test]
fn routes_addresses_filters_links_and_sysctls_are_put_back() {
    let testbed = Testbed::from(ipv6::dual_stack(Testbed::plan()).env("ENIAC_ATTACH=clsact"));
    let lab = &testbed.lab;
    let veth = &testbed.pod.veth;
    let eni = testbed.lab.eni_of(testbed.pod.address).link;
    let mut connection = Connection::open(&testbed.pod, &testbed.internet);
    let routes = "(ip -4 route; ip -6 route) | grep static | sort";
    for link in [veth, &eni] {
        let filters = format!("tc filter show dev {link} ingress | grep -c from_ || true");
        let filtering = format!("sysctl net.ipv4.conf.{link}.rp_filter");
        assert_repairs(lab, &format!("ip -4 route flush dev {link}"), "route", routes);
        assert_repairs(lab, &format!("ip -6 route flush dev {link} proto static"), "route", routes);
        assert_repairs(lab, &format!("ip link set {link} down"), "link", routes);
        assert_repairs(lab, &format!("tc filter del dev {link} ingress"), "filter", &filters);
        assert_repairs(lab, &format!("tc qdisc del dev {link} clsact"), "filter", &filters);
        assert_repairs(lab, &format!("{filtering}=0"), "sysctl", &filtering);
    }
    assert_repairs(
        lab,
        &format!("ip -4 address flush dev {eni}"),
        "address",
        &format!("ip -4 -brief address show {eni}"),
    );
    for forwarding in ["sysctl net.ipv4.ip_forward", "sysctl net.ipv6.conf.all.forwarding"] {
        assert_repairs(lab, &format!("{forwarding}=0"), "sysctl", forwarding);
    }
    connection.exchange();
    testbed.assert_pod_works();
    assert_eq!(testbed.pod.ipv6().seen_by(&testbed.peer.ipv6()), testbed.pod.ipv6().address());
    assert_mentions(&lab.scrape(), &["eniac_repairs_total{part=\"address\"} 1\n"]);
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn after_rules_and_routes_are_flushed_and_links_bounced_traffic_returns_by_the_right_enis() {
    let testbed = Testbed::from(branches::plan("strict"));
    let lab = &testbed.lab;
    let mut pods = testbed.lab.add_pods(0..16);
    pods.push(branch_pod(lab, "strict", "sg-open"));
    let mut connections: Vec<_> = pods.iter().map(|pod| Connection::open(pod, &testbed.peer)).collect();
    // These pods make the pool attach a spare ENI, whose route must exist before the routes are recorded.
    eventually("every ENI's link is set up", || {
        let status = lab.status();
        let set_up = status["enis"].as_array().unwrap().iter().filter(|eni| !eni["flow_cache"].is_null());
        set_up.count() == lab.enis().iter().filter(|eni| eni.kind != "branch").count()
    });
    let links = lab.enis().into_iter().filter(|eni| eni.slot > Some((0, 0))).map(|eni| eni.link);
    let links: Vec<_> = links.chain(pods.iter().map(|pod| pod.veth.clone())).collect();
    let damage = format!(
        "ip rule del priority 100; ip route flush table all proto static
         for link in {}; do ip link set $link down; ip link set $link up; done",
        links.join(" ")
    );
    assert_repairs(lab, &damage, "rule", "ip rule; ip -4 route show table all proto static | sort");
    connections.iter_mut().for_each(Connection::exchange);
    pods.iter().for_each(|pod| assert_eq!(pod.seen_by(&testbed.peer), pod.address));
    branches::assert_no_misdirected_frames(lab);
}

#[test]
fn removed_pins_come_back_as_the_same_maps() {
    let testbed = Testbed::from(ipv6::dual_stack(Testbed::plan()));
    let mut connection = Connection::open(&testbed.pod, &testbed.internet);
    let pins =
        "cd /sys/fs/bpf/eniac/current || exit 0; find . | sort; bpftool map show pinned nat | head -n 1";
    for damage in ["rm /sys/fs/bpf/eniac/v8/nat", "rm /sys/fs/bpf/eniac/current", "rm -r /sys/fs/bpf/eniac"] {
        assert_repairs(&testbed.lab, damage, "pin", pins);
    }
    testbed.lab.restart_agent(&[]);
    connection.exchange();
    assert_eq!(testbed.pod.ipv6().seen_by(&testbed.peer.ipv6()), testbed.pod.ipv6().address());
}

#[test]
fn a_program_that_is_taken_off_an_eni_is_put_back() {
    let testbed = Testbed::new();
    let link = testbed.lab.primary().link;
    let damage = if has_tcx() {
        format!(
            "bpftool link detach pinned /sys/fs/bpf/eniac/v8/links/$(cat /sys/class/net/{link}/ifindex)-to_eni"
        )
    } else {
        format!("tc filter del dev {link} egress")
    };
    assert_repairs(&testbed.lab, &damage, "filter", "true");
    testbed.assert_pod_works();
}

#[test]
fn the_caches_programs_are_put_back_on_a_veth() {
    let testbed = Testbed::from(Testbed::plan().env("ENIAC_ATTACH=clsact"));
    let lab = &testbed.lab;
    let veth = &testbed.pod.veth;
    let filters = format!("tc filter show dev {veth} ingress | grep -c from_ || true");
    for damage in [format!("tc filter del dev {veth} ingress"), format!("tc qdisc del dev {veth} clsact")] {
        eventually("the cache is on for the pod", || lab.status()["pods"][0]["flow_cache"] == "on");
        assert_repairs(lab, &damage, "filter", &filters);
    }
    assert_eq!(repairs(lab), json!({ "filter": 2 }));
}

#[test]
fn a_route_and_a_sysctl_that_were_lost_while_the_agent_was_down_are_put_back() {
    let testbed = Testbed::new();
    testbed.lab.kill_agent();
    testbed
        .node
        .run(&format!("ip route flush dev {0}; sysctl net.ipv4.conf.{0}.rp_filter=0", testbed.pod.veth));
    testbed.lab.start_agent(&[]);
    eventually("the route and the sysctl are repaired", || {
        repairs(&testbed.lab) == json!({ "route": 1, "sysctl": 1 })
    });
    testbed.assert_pod_works();
}

#[test]
fn pods_and_enis_that_come_and_go_need_no_repair() {
    let lab = ipv6::dual_stack(Testbed::plan()).up();
    for pod in lab.add_pods(0..20) {
        lab.del_pod(&pod.name);
    }
    let pod = lab.add_pod("web");
    // Once this drift is repaired, the agent has handled all earlier events.
    assert_repairs(&lab, &format!("sysctl net.ipv4.conf.{}.rp_filter=0", pod.veth), "sysctl", "true");
    let mut counts = repairs(&lab);
    // On a starved machine the agent may add a route before the plugin does.
    counts.as_object_mut().unwrap().remove("route");
    assert_eq!(counts, json!({ "sysctl": 1 }));
}

#[test]
fn a_check_of_the_links_does_not_trigger_another_check() {
    let testbed = Testbed::from(Testbed::plan().env("ENIAC_ATTACH=clsact"));
    let link = testbed.lab.primary().link;
    assert_repairs(&testbed.lab, &format!("sysctl net.ipv4.conf.{link}.rp_filter=1"), "sysctl", "true");
    let changes = testbed.node.run("timeout 4 tc monitor || true");
    let checks = changes.lines().filter(|line| line.contains(&link) && line.contains("from_eni")).count();
    // The agent checks once after its own write to the sysctl, and once for the periodic resync.
    assert!(checks <= 3, "{changes}");
}
