//! Tests every path to and from a pod, beside the real kube-proxy, on the stack path and then in the flow cache.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eniac_e2e::{Connection, Family, Host, UdpFlow, quiet_period};
use eniac_kubernetes::{Cluster, NODES, PORT, Pod, eventually, under_traffic};
use serde_json::json;

use crate::policy::{assert_cluster_policies_apply, assert_connectivity_matrix};

const HOST_PORT: u16 = 8000;

#[test]
fn pods_and_services_work_beside_kube_proxy_in_iptables_mode() {
    let cluster = Cluster::with_eniac("iptables", &[]);
    let pods = start_pods(&cluster);
    every_path_works::<Ipv4Addr>(&cluster, &pods, "iptables-save | grep -q KUBE-SVC");
    assert_cluster_policies_apply(&cluster, &pods);
}

#[test]
fn pods_and_services_work_beside_kube_proxy_in_nftables_mode() {
    let cluster = Cluster::with_eniac("nftables", &[]);
    every_path_works::<Ipv4Addr>(&cluster, &start_pods(&cluster), "nft list table ip kube-proxy");
}

#[test]
fn pods_and_services_work_in_an_ipv6_cluster() {
    let cluster = Cluster::with_ipv6("ipv6", "iptables");
    let pods = start_pods(&cluster);
    every_path_works::<Ipv6Addr>(&cluster, &pods, "ip6tables-save | grep -q KUBE-SVC");
    assert_eq!(pods[0].addresses, [pods[0].ipv6().address()]);
    assert_eq!(pods[0].seen_by(&cluster.host("internet")), cluster.host("node1").address());
}

#[test]
fn network_policy_holds_in_a_dual_stack_cluster_in_iptables_mode() {
    let cluster = Cluster::with_ipv6("dual", "iptables");
    let pods = start_pods(&cluster);
    assert_connectivity_matrix::<Ipv4Addr>(&cluster, &pods);
    assert_connectivity_matrix::<Ipv6Addr>(&cluster, &pods);
}

#[test]
fn pods_and_services_work_in_both_families_of_a_dual_stack_cluster() {
    let cluster = Cluster::with_ipv6("dual", "nftables");
    let pods = start_pods(&cluster);
    assert_eq!(pods[0].addresses, [IpAddr::V4(pods[0].address()), pods[0].ipv6().address().into()]);
    every_path_works::<Ipv4Addr>(&cluster, &pods, "nft list table ip kube-proxy");
    every_path_works::<Ipv6Addr>(&cluster, &pods, "nft list table ip6 kube-proxy");
}

/// Starts two pods on the p5, the first with a host port, and one pod on the m5.
fn start_pods(cluster: &Cluster) -> [Pod; 3] {
    let mut web = Pod::manifest("web", "node1");
    web["spec"]["containers"][0]["ports"] =
        json!([{ "name": "served", "containerPort": PORT, "hostPort": HOST_PORT }]);
    let pods = cluster.start_pods([web, Pod::manifest("near", "node1"), Pod::manifest("far", "node2")]);
    assert_addresses_follow_the_eniconfig(cluster, &pods[0], &pods[2]);
    pods
}

/// `shows_mode` is a shell command that succeeds only if kube-proxy runs in the expected mode.
fn every_path_works<A: Family>(cluster: &Cluster, pods: &[Pod; 3], shows_mode: &str) {
    let [web, near, far] = pods.each_ref().map(|pod| pod.with_family::<A>());
    let anywhere = cluster.expose(&web, "Cluster");
    let local = cluster.expose(&web, "Local");
    let far_service = cluster.expose(&far, "Cluster");
    let [node1, node2, peer, internet] =
        ["node1", "node2", "peer", "internet"].map(|name| cluster.host(name).with_family::<A>());
    node1.run(shows_mode);
    if A::IS_IPV6 {
        // Linux sends an ICMPv6 redirect when a NodePort leads back out of the primary, and no sysctl stops it. It is
        // from a link-local address, so the VPC would count it as a wrong source.
        let rule = "ip6tables -A OUTPUT -p icmpv6 --icmpv6-type redirect -j DROP";
        [&node1, &node2].into_iter().for_each(|node| drop(node.run(rule)));
    }
    let outside = |pod: &Host<A>, node: &Host<A>| if A::IS_IPV6 { pod.address() } else { node.address() };
    let address1 = node1.address();
    let address2 = node2.address();

    // Each path has a name, a client, the address that it dials, the server, and the source that the server sees.
    let paths = [
        ("pod to pod", &near, web.at(PORT), &web, near.address()),
        ("pod to the p5", &far, web.at(PORT), &web, far.address()),
        ("pod from the p5", &web, far.at(PORT), &far, web.address()),
        ("the VPC to a pod", &peer, web.at(PORT), &web, peer.address()),
        ("ClusterIP on the node", &near, anywhere.cluster_ip, &web, near.address()),
        ("ClusterIP to the p5", &far, anywhere.cluster_ip, &web, far.address()),
        ("ClusterIP from the p5", &web, far_service.cluster_ip, &far, web.address()),
        ("ClusterIP from a node", &node2, anywhere.cluster_ip, &web, address2),
        ("hairpin", &web, anywhere.cluster_ip, &web, address1),
        ("NodePort at the pod's node", &peer, node1.at(anywhere.node_port), &web, address1),
        ("NodePort at the other node", &peer, node2.at(anywhere.node_port), &web, address2),
        ("NodePort through the p5", &peer, node1.at(far_service.node_port), &far, address1),
        ("local NodePort", &peer, node1.at(local.node_port), &web, peer.address()),
        ("local NodePort from the internet", &internet, node1.at(local.node_port), &web, internet.address()),
        ("hostPort", &peer, node1.at(HOST_PORT), &web, peer.address()),
        ("hostPort hairpin", &web, node1.at(HOST_PORT), &web, address1),
        ("the internet from the p5", &web, internet.at(PORT), &internet, outside(&web, &node1)),
        ("the internet from the m5", &far, internet.at(PORT), &internet, outside(&far, &node2)),
    ];
    let mut connections = paths.map(|(name, from, address, to, seen)| {
        eprintln!("opening {name}");
        let connection = Connection::through(from, 0, address, &to.listen(PORT));
        assert_eq!(A::of(connection.seen), seen, "{name}");
        connection
    });
    let datagrams = UdpFlow::<A>::between(far.udp(0), anywhere.cluster_ip, &web.udp(PORT));
    let listener = web.listen(PORT);
    assert!(
        peer.dial(0, node2.at(local.node_port), quiet_period()).is_err(),
        "a node without the pod answers"
    );

    let hits = |node| cluster.status_of(node)["flow_cache"]["hits"].as_u64().unwrap();
    let enough = NODES.map(|node| (node, hits(node) + 2000));
    let round = || {
        connections.iter_mut().for_each(Connection::exchange);
        datagrams.exchange(100);
    };
    under_traffic(round, || {
        eventually("both caches serve packets", || enough.iter().all(|(node, enough)| hits(node) > *enough))
    });
    for (mut connection, (name, ..)) in connections.into_iter().zip(paths) {
        eprintln!("loading {name}");
        connection.upload(4);
        connection.download(4);
        connection.close();
    }
    drop((listener, datagrams));
    assert_connectivity_matrix::<A>(cluster, pods);

    for pod in cluster.list(&["pods", "--all-namespaces"]) {
        let container = &pod["status"]["containerStatuses"][0];
        assert!(container["ready"] == true && container["restartCount"] == 0, "a probe failed: {pod}");
    }
    assert!(!cluster.agent_logs().contains("forbidden"), "the chart's role lacks something");
    cluster.assert_vpc_dropped_nothing();
}

fn assert_addresses_follow_the_eniconfig(cluster: &Cluster, on_p5: &Pod, on_m5: &Pod) {
    let eni = cluster.eni_of(on_p5.addresses[0]);
    assert_eq!((eni.subnet.as_str(), &eni.json["security_groups"]), ("subnet-pod", &json!(["sg-pods"])));
    assert!(eni.slot.unwrap().0 > 0, "card 0 has no room");
    assert_eq!(cluster.eni_of(on_m5.addresses[0]).subnet, "subnet-node");
}
