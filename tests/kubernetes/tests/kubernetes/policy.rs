//! Network policy on a real cluster. The tests in [`paths`](crate::paths) call these checks, to share their clusters.

use eniac_e2e::policy::{Route, app, isolating, list_of, network_policy, only, port};
use eniac_e2e::{Family, Host, assert_mentions};
use eniac_kubernetes::{Cluster, PORT, Pod, eventually};
use serde_json::{Value, json};

/// Whether a client, which is a pod or the host `peer`, may reach a pod.
type Expectation = fn(&str, &str) -> bool;

fn cases<A: Family>(peer: &Host<A>) -> [(Vec<Value>, Expectation); 4] {
    let anything = json!([{}]);
    let from_far =
        json!([{ "from": [{ "podSelector": app("far") }, only(peer.address())], "ports": port(PORT) }]);
    let this_namespace = json!({ "matchLabels": { "kubernetes.io/metadata.name": "default" } });
    let to_named_port = json!([{
        "to": [{ "namespaceSelector": this_namespace }],
        "ports": [{ "port": "served" }, ],
    }, {
        "to": [{ "podSelector": app("web") }],
        "ports": [{ "protocol": "UDP", "port": PORT - 1, "endPort": PORT + 1 }],
    }]);
    let wrong_port = json!([{ "ports": port(PORT + 1) }]);
    [
        (vec![network_policy("default-deny", json!({ "podSelector": {} }))], |_, _| false),
        (vec![isolating("web", from_far, anything.clone())], |client, server| {
            server != "web" || ["far", "peer"].contains(&client)
        }),
        (vec![isolating("far", wrong_port.clone(), wrong_port)], |client, server| {
            client != "far" && server != "far"
        }),
        (vec![isolating("near", anything, to_named_port)], |client, server| {
            client != "near" || server == "web"
        }),
    ]
}

/// Tries TCP and UDP from each client to `web` and `far`, directly and through a ClusterIP, under each set of policies.
pub fn assert_connectivity_matrix<A: Family>(cluster: &Cluster, pods: &[Pod; 3]) {
    let [web, near, far] = pods.each_ref().map(|pod| pod.with_family::<A>());
    let peer = cluster.host("peer").with_family::<A>();
    let mut routes = Vec::new();
    for server in [&web, &far] {
        let dialled = cluster.expose(server, "Cluster").cluster_ip;
        let others = [&web, &near, &far, &peer].into_iter().filter(|client| client.name != server.name);
        routes.extend(others.map(|client| Route::direct(client, server, PORT)));
        routes.extend([&web, &near, &far].map(|client| Route { client, dialled, server, port: PORT }));
    }
    for (policies, is_allowed) in cases(&peer) {
        cluster.apply(&list_of(&policies));
        for route in &routes {
            let expected = is_allowed(&route.client.name, &route.server.name);
            eprintln!(
                "{} to {} at {} must be {expected}",
                route.client.name, route.server.name, route.dialled
            );
            eventually("the policies apply", || route.connects() == expected);
            route.assert_is(expected);
        }
        cluster.kubectl(&["delete", "networkpolicies", "--all"]);
    }
    for route in &routes {
        eventually("every pod is open again", || route.connects());
    }
}

/// Installs each kind's CRD while the agents run.
pub fn assert_cluster_policies_apply(cluster: &Cluster, [web, near, far]: &[Pod; 3]) {
    let from_far = Route::direct(far, web, PORT);
    for (group, version) in [("policy.networking.k8s.io", "v1alpha2"), ("networking.k8s.aws", "v1alpha1")] {
        let name = format!("clusternetworkpolicies.{group}");
        cluster.apply(&crd(&name, group, version).to_string());
        cluster.kubectl(&["wait", "--for=condition=Established", &format!("crd/{name}")]);
        let pods = |name| json!({ "pods": { "namespaceSelector": {}, "podSelector": app(name) } });
        let spec = json!({
            "tier": "Admin", "priority": 1, "subject": pods("web"),
            "ingress": [{ "action": "Deny", "from": [pods("far")] }],
            "egress": [{ "action": "Accept", "to": [{ "domainNames": ["example.com"] }] }],
        });
        let policy = json!({
            "apiVersion": format!("{group}/{version}"), "kind": "ClusterNetworkPolicy", "metadata": { "name": version }, "spec": spec,
        });
        cluster.apply(&policy.to_string());
        eventually("the policy applies", || !from_far.connects());
        from_far.assert_denied();
        Route::direct(near, web, PORT).assert_allowed();

        let selector = format!("--field-selector=reason=NotEnforcedAsWritten,involvedObject.name={version}");
        let events = || cluster.list(&["events", "--all-namespaces", &selector]);
        eventually("an Event reports the domain names", || !events().is_empty());
        assert_mentions(&json!(events()).to_string(), &["egress[0] allows nothing", "domainNames"]);
        assert_eq!(events().len(), 1, "each node has written its own Event");
        cluster.kubectl(&["delete", &name, version]);
        eventually("the policy has gone", || from_far.connects());
    }
    assert!(!cluster.agent_logs().contains("forbidden"), "the chart's role lacks something");
}

/// A CRD that accepts any fields.
fn crd(name: &str, group: &str, version: &str) -> Value {
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": name, "annotations": { "api-approved.kubernetes.io": "unapproved, for tests" } },
        "spec": {
            "group": group, "scope": "Cluster", "names": { "kind": "ClusterNetworkPolicy", "plural": "clusternetworkpolicies" },
            "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
        },
    })
}
