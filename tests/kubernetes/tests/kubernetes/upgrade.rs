//! Tests that traffic keeps flowing while Helm replaces the agents' pods.

use std::collections::BTreeSet;

use eniac_e2e::{Connection, UdpFlow};
use eniac_kubernetes::{Cluster, NODES, PORT, Pod, eventually, under_traffic};

#[test]
fn helm_upgrade_rollback_and_hand_back_break_no_connection() {
    let cluster = Cluster::with_eniac("nftables", &[]);
    let [web, far] = cluster.start_pods([Pod::manifest("web", "node1"), Pod::manifest("far", "node2")]);
    let service = cluster.expose(&web, "Cluster");
    let [node2, peer, internet] = ["node2", "peer", "internet"].map(|name| cluster.host(name));
    let on_web = web.listen(PORT);
    let outside = internet.listen(PORT);
    let paths = [
        (&*far, web.at(PORT), &on_web),
        (&*far, service.cluster_ip, &on_web),
        (&peer, node2.at(service.node_port), &on_web),
        (&*web, internet.at(PORT), &outside),
        (&*far, internet.at(PORT), &outside),
    ];
    let open_all = || paths.map(|(from, address, listener)| Connection::through(from, 0, address, listener));
    let mut lasting = open_all();
    // UDP is not retransmitted, so these flows detect a single lost packet.
    let datagrams = [UdpFlow::open(&web, &internet), UdpFlow::open(&web, &far)];

    let mut pods_seen = BTreeSet::new();
    let mut assert_new_agents_serve = |chains_bandwidth: bool| {
        for pod in cluster.agents() {
            assert!(pods_seen.insert(pod["metadata"]["uid"].to_string()), "a pod was not replaced: {pod}");
        }
        for node in NODES {
            let config =
                cluster.state()["cni_configs"][node].as_str().unwrap().to_owned() + "/05-eniac.conflist";
            eventually("the config follows the values", || {
                std::fs::read_to_string(&config).unwrap().contains("bandwidth") == chains_bandwidth
            });
            let hits = || cluster.status_of(node)["flow_cache"]["hits"].as_u64().unwrap();
            let before = hits();
            eventually("the cache serves the lasting connections", || hits() > before + 100);
        }
    };
    let round = || {
        lasting.iter_mut().for_each(Connection::exchange);
        datagrams.iter().for_each(|flow| flow.exchange(100));
        open_all().into_iter().for_each(Connection::close);
    };
    under_traffic(round, || {
        assert_new_agents_serve(false);
        let values =
            "--set=env.ENABLE_BANDWIDTH_PLUGIN=true,env.DISABLE_POD_V6=true,env.ANNOTATE_POD_IP=true";
        // Larger NAT tables make the agent convert its maps, with only the chart's capabilities.
        cluster.deploy(&[values, "--set-string=env.ENIAC_NAT_ENTRIES=2000000"]);
        assert_eq!(cluster.status_of(NODES[0])["nat"]["pod_capacity"], 2_000_000);
        assert_new_agents_serve(true);
        // This pod's ADD runs all four of the image's standard CNI plugins, and needs the ClusterRole's optional rule
        // for annotating pods.
        let [late] = cluster.start_pods([Pod::manifest("late", "node1")]);
        let annotations = &cluster.get(&["pod", "late"])["metadata"]["annotations"];
        assert_eq!(annotations["vpc.amazonaws.com/pod-ips"], late.address.to_string());
        assert_eq!(late.run("sysctl -n net.ipv6.conf.all.disable_ipv6").trim(), "1");

        cluster.helm(&["rollback", "eniac"]);
        cluster.await_rollout();
        assert_new_agents_serve(false);
        Connection::open(&late, &far);
    });
    cluster.assert_vpc_dropped_nothing();

    let [between_pods, ..] = &mut lasting;
    under_traffic(|| between_pods.exchange(), || cluster.deploy(&["--set=uninstall=hand-back"]));
    assert_eq!(far.seen_by(&peer), far.address);
    cluster.assert_vpc_dropped_nothing();
}
