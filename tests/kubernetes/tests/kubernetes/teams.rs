//! Tests teams with the real API server, kubelet and kube-proxy.

use eniac_e2e::policy::Route;
use eniac_e2e::teams::Team;
use eniac_e2e::{Connection, Plan};
use eniac_kubernetes::{Cluster, NODES, PORT, Pod, eventually, under_traffic};
use serde_json::json;

/// The red team's group lets in only the team itself, and so not the nodes.
const RED: Team = Team(1);
const BLUE: Team = Team(2);

/// Makes the new pods of the Namespace `default` use this ENIConfig, and waits until the agents know that.
fn choose(cluster: &Cluster, eniconfig: &str) {
    cluster.kubectl(&[
        "annotate",
        "--overwrite",
        "namespace/default",
        &format!("eniac.io/eniconfig={eniconfig}"),
    ]);
    for node in NODES {
        eventually("the agent has the annotation", || {
            let file = cluster.host(node).run("cat /var/lib/eniac/cluster.json");
            file.contains(&format!("\"{eniconfig}\""))
        });
    }
}

#[test]
fn teams_get_their_own_networks_and_outlast_an_upgrade() {
    let rules = format!("ingress = [{{ group = '{}' }}]", RED.group());
    let cluster = Cluster::on(Plan::new("cluster").team(RED, &rules).team(BLUE, ""), &[]);
    let value = |team: Team| {
        let prefix = format!("eniConfigs.{}", team.eniconfig());
        format!("--set={prefix}.subnet={},{prefix}.securityGroups={{{}}}", team.subnet(), team.group())
    };
    let values = [value(RED), value(BLUE), "--set=env.ENIAC_ADD_TIMEOUT=15".into()];
    let values = values.each_ref().map(String::as_str);
    cluster.deploy(&values);
    cluster.await_nodes();

    let [other] = cluster.start_pods([Pod::manifest("other", "node1")]);
    choose(&cluster, "team1-{zone}");
    let [red, far_red] =
        cluster.start_pods([Pod::manifest("red", "node1"), Pod::manifest("far-red", "node2")]);
    // This ENIConfig does not exist.
    choose(&cluster, "absent");
    cluster.apply(&Pod::manifest("blue", "node1").to_string());
    eventually("the pod has an Event with the cause", || {
        let events = cluster.kubectl(&["get", "events", "--field-selector=involvedObject.name=blue"]);
        events.contains("chooses ENIConfig") && events.contains("does not exist")
    });
    assert_eq!(cluster.get(&["node", "node1"])["spec"]["taints"], json!(null));
    choose(&cluster, "team2-{zone}");
    let blue = cluster.await_pod("blue");

    let service = cluster.expose(&red, "Cluster");
    let to_blue = cluster.expose(&blue, "Cluster");
    for (client, is_allowed) in [(&far_red, true), (&blue, false), (&other, false)] {
        for dialled in [red.at(PORT), service.cluster_ip] {
            Route { client, dialled, server: &red, port: PORT }.assert_is(is_allowed);
        }
    }
    for node in NODES.map(|name| cluster.host(name)) {
        for client in [&red, &other, &cluster.host("peer")] {
            Route { client, dialled: node.at(to_blue.node_port), server: &blue, port: PORT }.assert_allowed();
            Route { client, dialled: node.at(service.node_port), server: &red, port: PORT }.assert_denied();
        }
    }

    let internet = cluster.host("internet");
    let addresses = || [&red, &far_red, &blue, &other].map(|pod| pod.seen_by(&internet));
    let node_address = cluster.host("node1").address();
    assert_eq!(
        addresses(),
        [RED.egress_address(), RED.egress_address(), BLUE.egress_address(), node_address]
    );
    let mut connections = [
        Connection::open(&red, &internet),
        Connection::through(&red, 0, to_blue.cluster_ip, &blue.listen(PORT)),
    ];
    let snat = format!("--set=eniConfigs.{}.snat={{198.51.100.0/24,192.0.2.0/24}}", BLUE.eniconfig());
    under_traffic(
        || connections.iter_mut().for_each(Connection::exchange),
        || cluster.deploy(&[&values[..], &[&snat, "--set=env.WARM_IP_TARGET=3"]].concat()),
    );
    assert_eq!(addresses(), [RED.egress_address(), RED.egress_address(), node_address, node_address]);

    for name in ["red", "far-red", "blue"] {
        let container = &cluster.get(&["pod", name])["status"]["containerStatuses"][0];
        assert!(container["ready"] == true && container["restartCount"] == 0, "a probe failed: {container}");
    }
    assert!(!cluster.agent_logs().contains("forbidden"), "the chart's role lacks something");
    cluster.assert_vpc_dropped_nothing();
}
