//! Compares what `eniac explain` says of a Service with what a connection does, beside the real kube-proxy.

use std::net::SocketAddr;

use eniac_e2e::assert_mentions;
use eniac_kubernetes::{Cluster, NODES, Pod, eventually};
use serde_json::{Value, json};

/// Returns the exit code and the JSON of `eniac explain client ARGUMENTS`.
fn explain(cluster: &Cluster, arguments: &str) -> (i32, Value) {
    let script = format!("eniac explain --json client {arguments}");
    let output = cluster.host(NODES[0]).command().args(["sh", "-c", &script]).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap_or_default())
}

/// Waits until `explain` exits with `code` and gives a cause that has these words.
#[track_caller]
fn await_answer(cluster: &Cluster, arguments: &str, code: i32, words: &str) -> Value {
    let mut answer = (0, Value::Null);
    eventually(&format!("explain {arguments} exits with {code} and says {words:?}"), || {
        answer = explain(cluster, arguments);
        answer.0 == code && answer.1["problem"]["cause"].as_str().unwrap_or_default().contains(words)
    });
    answer.1
}

fn create_service(cluster: &Cluster, name: &str, apps: &str, port: Value) {
    let spec = json!({ "type": "NodePort", "selector": { "group": apps }, "ports": [port] });
    let service =
        json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec });
    cluster.apply(&service.to_string());
}

fn connects(client: &Pod, answer: &Value) -> bool {
    let SocketAddr::V4(server) = destination_of(answer) else { panic!("{answer}") };
    client.succeeds(&format!("timeout 3 bash -c 'exec 3<>/dev/tcp/{}/{}'", server.ip(), server.port()))
}

fn destination_of(answer: &Value) -> SocketAddr {
    let destination = &answer["destination"];
    format!("{}:{}", destination["address"].as_str().unwrap(), destination["port"]).parse().unwrap()
}

#[test]
fn explain_gives_the_cause_for_each_broken_service_and_admits_what_it_cannot_know() {
    let cluster = Cluster::with_eniac("iptables", &[]);
    let server = |name, node| {
        let mut pod = Pod::manifest(name, node);
        pod["metadata"]["labels"]["group"] = "servers".into();
        pod
    };
    let [client, near, far] = cluster.start_pods([
        Pod::manifest("client", NODES[0]),
        server("near", NODES[0]),
        server("far", NODES[1]),
    ]);
    create_service(&cluster, "healthy", "servers", json!({ "name": "http", "port": 80, "targetPort": 8080 }));
    create_service(&cluster, "empty", "nobody", json!({ "port": 80, "targetPort": 8080 }));
    create_service(&cluster, "wrong-number", "servers", json!({ "port": 80, "targetPort": 8081 }));
    create_service(&cluster, "wrong-name", "servers", json!({ "port": 80, "targetPort": "web" }));
    create_service(&cluster, "wrong-udp", "servers", json!({ "port": 53, "protocol": "UDP" }));

    let mut healthy = Value::Null;
    eventually("the healthy Service has both endpoints", || {
        healthy = await_answer(&cluster, "healthy", 0, "");
        healthy["endpoints"].as_array().unwrap().len() == 2
    });
    let endpoints = healthy["service"]["endpoints"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(endpoints.map(|end| json!([
            end["address"],
            end["node"],
            end["path"],
            end["probe"]
        ]))),
        json!([
            [near.address, NODES[0], "local-pod", "accepted"],
            [far.address, NODES[1], "vpc", "accepted"]
        ])
    );
    assert!(connects(&client, &healthy));
    let node_port = &cluster.get(&["service", "healthy"])["spec"]["ports"][0]["nodePort"];
    for destination in [
        "svc/healthy:http".into(),
        "healthy.default.svc.cluster.local:80".into(),
        destination_of(&healthy).to_string(),
        format!("{}:{node_port}", cluster.host(NODES[0]).address()),
    ] {
        let (code, answer) = explain(&cluster, &destination);
        assert_eq!((code, &answer["service"]["name"]), (0, &json!("default/healthy")), "{answer:#}");
        assert!(connects(&client, &answer), "{destination}");
    }

    for (destination, cause) in [
        ("empty", "has no endpoints"),
        ("wrong-number", "nothing listens at the endpoint"),
        ("wrong-name", "none has the targetPort"),
        ("healthy:81", "has no port 81/tcp"),
    ] {
        assert!(!connects(&client, &await_answer(&cluster, destination, 1, cause)), "{destination}");
        let by_plugin =
            cluster.plugin_command(&format!("explain pod/client svc/{destination}")).output().unwrap();
        assert_eq!(by_plugin.status.code(), Some(1));
        assert_mentions(&String::from_utf8_lossy(&by_plugin.stdout), &[cause]);
    }
    let other_node = format!("{}:{node_port}", cluster.host(NODES[1]).address());
    await_answer(&cluster, &other_node, 2, "is a NodePort of the Service default/healthy");
    await_answer(&cluster, "wrong-udp --protocol udp", 1, "nothing listens at the endpoint");
    assert_mentions(
        &cluster.host(NODES[0]).run("eniac explain client wrong-number || true"),
        &["to the Service default/wrong-number, and fails", "refused", "targetPort"],
    );

    for (pod, code, cause) in [("far", 2, "only its own node can tell"), ("near", 1, "Network policy denies")]
    {
        let spec = json!({ "podSelector": { "matchLabels": { "app": pod } }, "policyTypes": ["Ingress"] });
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": pod }, "spec": spec,
        });
        cluster.apply(&policy.to_string());
        await_answer(&cluster, "healthy", code, cause);
    }

    cluster.deploy(&["--set-string=env.ENIAC_DIRECT_PATH=off"]);
    await_answer(&cluster, &format!("{}:81", destination_of(&healthy).ip()), 2, "does not watch Services");
    assert_eq!(explain(&cluster, "192.168.7.7:443 --not-a-service").0, 0);
}
