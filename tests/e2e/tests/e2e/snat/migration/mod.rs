//! A node keeps its connections when it is upgraded from the release with map layout 1. That release's flow cache
//! loosened conntrack's TCP sysctls for the whole node, and the upgrade must restore them.

mod layout1;

use std::net::{Ipv4Addr, SocketAddr};

use eniac_e2e::snat::{DEFAULT_SYSCTLS, SYSCTLS, conntrack_sysctls};
use eniac_e2e::{Connection, Family, UdpFlow, receive_any, v4, wait_timeout};
use nix::time::{ClockId, clock_gettime};
use serde_json::json;

use self::layout1::{Layout1, endpoint, flow};
use super::SnatTestbed;
use crate::cache::crafted::{CLIENT, CraftedFlow};

in_both_families! {
    connections_outlast_the_migration_and_the_sysctls_are_restored,
}

const TCP: u32 = 6;
const UDP: u32 = 17;
const ESTABLISHED: u16 = 1;

fn connections_outlast_the_migration_and_the_sysctls_are_restored<A: Family>() {
    let testbed = SnatTestbed::<A>::new(&[]);
    let (listener, far) = testbed.listen(443);
    let server = testbed.internet.udp(443);
    let mut tcp = [&testbed.pod, &testbed.node].map(|host| Connection::through(host, 20000, far, &listener));
    let udp = UdpFlow::<A>::between(testbed.pod.udp(20000), far, &server);
    // The inbound flow uses IPv4 in both tests, because the pod's IPv6 address is egress-only and accepts no flow
    // from outside.
    let pod = testbed.lab.host("web");
    let client = testbed.lab.host("client");
    let inbound = UdpFlow::open(&client, &pod);
    let bulk_pod = testbed.add_pod("bulk");
    let mut bulk = CraftedFlow::tcp(
        (&bulk_pod, 20000),
        testbed.lab.host("peer").with_family::<A>().at(443),
        &testbed.lab.host("peer").with_family(),
    );
    testbed.lab.kill_agent();

    let old = Layout1::in_place_of_current(&testbed.lab);
    let now = (clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().tv_sec() as u32).to_ne_bytes();
    let map = |table, protocol, inside: SocketAddr, outside: SocketAddr, remote: SocketAddr| {
        let mapping = [&endpoint(inside)[..], &ESTABLISHED.to_ne_bytes(), &now, &[0; 4]].concat();
        old.put(table, &flow(protocol, outside, remote), &mapping);
        if inside != outside {
            old.put(
                "nat_index",
                &flow(protocol, inside, remote),
                &[&endpoint(outside)[..], &[0; 2]].concat(),
            );
        }
    };
    map("nat", TCP, testbed.pod.at(20000).into(), tcp[0].seen.into(), far.into());
    map("host_nat", TCP, testbed.node.at(20000).into(), tcp[1].seen.into(), far.into());
    map("nat", UDP, testbed.pod.at(20000).into(), udp.seen.into(), far.into());
    let [own, remote] = [bulk.ends[CLIENT].own, bulk.ends[CLIENT].other].map(Into::into);
    if A::IS_IPV6 {
        map("nat", TCP, own, bulk.ends[1 - CLIENT].other.into(), remote);
    }
    old.put("once_cached", &flow(TCP, own, remote), &[0; 32]);
    let served = pod.at(inbound.server.local_addr().unwrap().port());
    old.put("inbound", &flow(UDP, served.into(), inbound.seen.into()), &now);
    for (name, value) in SYSCTLS.iter().zip([1, 1, 86_400, 86_400]) {
        testbed.node.run(&format!("sysctl net.netfilter.nf_conntrack_tcp_{name}={value}"));
    }

    testbed.lab.start_agent(&[]);
    assert_eq!(testbed.node.run("cd /sys/fs/bpf/eniac; echo * $(readlink current)"), "current v8 v8\n");
    assert_eq!(conntrack_sysctls(&testbed.node), DEFAULT_SYSCTLS);
    // The answers come first, so that no flow is opened anew.
    for flow in [&udp.server, &inbound.server].into_iter().zip([udp.seen.into(), inbound.seen.into()]) {
        flow.0.send_to::<SocketAddr>(b"push", flow.1).unwrap();
    }
    assert!(receive_any(&udp.client, wait_timeout()).is_some());
    assert_eq!(v4(receive_any(&inbound.client, wait_timeout()).unwrap().1), served);
    tcp.iter_mut().for_each(Connection::exchange);
    udp.exchange(4);
    // The old cache carried these bytes past conntrack.
    bulk.skip(CLIENT, 1 << 30);
    assert_eq!(testbed.lab.status()["flow_cache"]["connections"], 1);
    testbed.assert_refused_nothing();
}

#[test]
fn counters_and_gateways_outlast_the_migration_and_unused_indexes_do_not() {
    let testbed = SnatTestbed::<Ipv4Addr>::new(&[]);
    testbed.lab.kill_agent();
    let old = Layout1::in_place_of_current(&testbed.lab);
    // bpftool gives every CPU the same value. Index 7 counts mangled packets, and reason 3 is a full table.
    old.put("cache_counts", &7u32.to_ne_bytes(), &5u64.to_ne_bytes());
    old.put("drops", &3u32.to_ne_bytes(), &6u64.to_ne_bytes());
    old.put(
        "egress_meters",
        &0u32.to_ne_bytes(),
        &[1u64, 8, 0, 0, 0, 0, 0, 0].map(u64::to_ne_bytes).concat(),
    );
    old.put("vlan_routers", &9u32.to_ne_bytes(), &[[2; 6], [4; 6]].concat());

    testbed.lab.start_agent(&[]);
    let cpus = testbed.lab.map("cache_counts")[0]["values"].as_array().unwrap().len() as u64;
    assert_eq!(testbed.lab.status()["flow_cache"]["not_cached"]["mangled"], 5 * cpus);
    assert_eq!(testbed.counter("drops", "nat_table_full"), 6 * cpus);
    let meters = testbed.lab.map("egress_meters");
    assert_eq!((meters.len(), &meters[0]["value"]["dropped"]), (1, &json!(8)));
    let gateway = json!({ "mac": [2, 2, 2, 2, 2, 2], "branch_mac": [4, 4, 4, 4, 4, 4] });
    assert_eq!(testbed.lab.map("vlan_routers"), [json!({ "key": 9, "value": gateway })]);
}
