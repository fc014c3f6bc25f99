//! Tests what eniac watches and writes in the API server, and what it does while the API server is unreachable.

use std::net::{Shutdown, SocketAddrV4, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::Duration;

use eniac_e2e::policy::{Route, isolating, port};
use eniac_e2e::{Connection, Host, assert_mentions, wait_timeout};
use eniac_kubernetes::{Cluster, HostAgent, PORT, Pod, checkout, eventually};
use serde_json::{Value, json};

const RELAY_PORT: u16 = 7443;
const POD_IPS: &str = "vpc.amazonaws.com/pod-ips";

/// A TCP relay between eniac and the API server. Cutting it leaves kubelet connected, so pods are still started. The
/// value holds the open sockets, or `None` while the relay is cut.
struct Relay(Arc<Mutex<Option<Vec<TcpStream>>>>);

impl Relay {
    fn start(control: Host) -> Self {
        let listener = control.listen(RELAY_PORT);
        let server = control.at(6443);
        let open = Arc::new(Mutex::new(Some(Vec::new())));
        let relay = Self(Arc::clone(&open));
        spawn(move || {
            // Accepting times out now and then, which lets this thread end with the test.
            for client in listener.incoming().take_while(|_| Arc::strong_count(&open) > 1).flatten() {
                if let Some(open) = &mut *open.lock().unwrap() {
                    open.extend(Self::join(client, &control, server));
                }
            }
        });
        relay
    }

    fn join(client: TcpStream, control: &Host, server: SocketAddrV4) -> [TcpStream; 2] {
        let ends = [client, control.dial(0, server, wait_timeout()).unwrap()];
        for (from, to) in [(0, 1), (1, 0)] {
            let [mut from, mut to] = [from, to].map(|end| ends[end].try_clone().unwrap());
            from.set_read_timeout(None).unwrap();
            spawn(move || drop((std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))));
        }
        ends
    }

    fn cut(&self) {
        self.0
            .lock()
            .unwrap()
            .take()
            .into_iter()
            .flatten()
            .for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }

    fn restore(&self) {
        *self.0.lock().unwrap() = Some(Vec::new());
    }
}

/// The agent's status, or null while the agent does not answer.
fn status(cluster: &Cluster) -> Value {
    serde_json::from_str(&cluster.node().run("eniac status --json || echo null")).unwrap()
}

#[track_caller]
fn await_problem(cluster: &Cluster, words: &str) {
    eventually(&format!("a problem mentions {words:?}"), || {
        status(cluster)["problems"].to_string().contains(words)
    });
}

#[track_caller]
fn await_health(cluster: &Cluster) {
    eventually("no problem remains", || status(cluster)["problems"] == json!([]));
}

fn start_pod(cluster: &Cluster, name: &str) -> Pod {
    let [pod] = cluster.start_pods([Pod::manifest(name, "node1")]);
    pod
}

fn set_subnet(cluster: &Cluster, subnet: &str) {
    let patch = json!({ "spec": { "subnet": subnet } }).to_string();
    cluster.kubectl(&["patch", "eniconfig", "us-west-2a", "--type=merge", "--patch", &patch]);
}

#[test]
fn pods_start_during_an_outage_and_follow_the_eniconfig_afterwards() {
    let cluster = Cluster::bare("iptables");
    let relay = Relay::start(cluster.host("control"));
    let endpoint = cluster.host("control").at(RELAY_PORT);
    cluster.deploy(&[&format!("--set=env.CLUSTER_ENDPOINT=https://{endpoint}")]);
    cluster.await_nodes();
    let first = start_pod(&cluster, "first");
    let mut connection = Connection::open(&first, &cluster.host("peer"));

    relay.cut();
    await_problem(&cluster, &format!("the API server at https://{endpoint}/ does not answer"));
    set_subnet(&cluster, "subnet-other");
    assert_eq!(cluster.eni_of(start_pod(&cluster, "during").address).subnet, "subnet-pod");

    cluster.kubectl(&["--namespace=kube-system", "rollout", "restart", "daemonset/eniac"]);
    cluster.await_rollout();
    await_problem(&cluster, "does not answer");
    assert_eq!(cluster.eni_of(start_pod(&cluster, "restarted").address).subnet, "subnet-pod");
    connection.exchange();

    // The agent follows a change that it missed, and then a change that it sees through its watch.
    relay.restore();
    await_health(&cluster);
    for (name, subnet) in [("moved", "subnet-other"), ("back", "subnet-pod")] {
        set_subnet(&cluster, subnet);
        eventually("eniac follows", || status(&cluster)["network"]["subnets"] == json!([subnet]));
        let pod = start_pod(&cluster, name);
        assert_eq!(cluster.eni_of(pod.address).subnet, subnet);
        assert_eq!(pod.seen_by(&first), pod.address);
    }
    connection.exchange();

    // Network policy is enforced through an outage, also by an agent that starts meanwhile.
    let peer = cluster.host("peer");
    cluster.apply(&isolating("first", json!([{ "ports": port(PORT) }]), json!([{}])).to_string());
    let denied = Route::direct(&peer, &first, PORT + 1);
    eventually("the policy applies", || !denied.connects());
    relay.cut();
    cluster.kubectl(&["--namespace=kube-system", "rollout", "restart", "daemonset/eniac"]);
    eventually("a new agent runs", || status(&cluster)["network_policy"]["policies"] == 0);
    denied.assert_denied();
    Route::direct(&peer, &first, PORT).assert_allowed();
    connection.exchange();
    cluster.kubectl(&["delete", "networkpolicy", "first"]);
    relay.restore();
    eventually("the policy has gone", || denied.connects());
}

#[test]
fn pods_are_annotated_and_a_cordon_freezes_the_pool() {
    let cluster = Cluster::with_eniac("iptables", &["--set=env.ANNOTATE_POD_IP=true,env.WARM_IP_TARGET=2"]);
    let annotation = |pod| cluster.get(&["pod", pod])["metadata"]["annotations"][POD_IPS].clone();
    // A finalizer keeps the object, so that the DEL's write can be seen.
    let mut kept = Pod::manifest("kept", "node1");
    kept["metadata"]["finalizers"] = json!(["example.com/keep"]);
    let [kept] = cluster.start_pods([kept]);
    assert_eq!(annotation("kept"), kept.address.to_string());
    let error = cluster.try_add_pod("unknown", &[]).unwrap_err();
    assert_mentions(&error.cause, &["default/unknown cannot be annotated", "404"]);
    start_pod(&cluster, "next");
    await_health(&cluster);

    let free = || status(&cluster)["addresses"]["free"].as_u64().unwrap();
    eventually("the pool is warm", || free() == 2);
    cluster.kubectl(&["cordon", "node1"]);
    cluster.kubectl(&["annotate", "node", "node1", "eniac.io/warm-ip-target=6"]);
    sleep(Duration::from_secs(4));
    assert_eq!(free(), 2);
    cluster.kubectl(&["uncordon", "node1"]);
    eventually("the pool grows", || free() == 6);

    cluster.kubectl(&["delete", "pod", "kept", "--wait=false"]);
    eventually("the annotation is blank", || annotation("kept") == "");
}

#[test]
fn a_full_node_is_reported_only_if_kubelet_would_take_more_pods() {
    let cluster = Cluster::bare("iptables");
    cluster.apply("apiVersion: v1\nkind: Node\nmetadata: {name: full}");
    let _agent = HostAgent::start(&cluster, &["MY_NODE_NAME=full", "MAX_ENI=1"]);
    await_health(&cluster);
    let addresses = status(&cluster)["addresses"]["capacity"].as_u64().unwrap() as usize;
    let set_max_pods = |pods: usize| {
        let patch = json!({ "status": { "capacity": { "pods": pods.to_string() } } }).to_string();
        cluster.kubectl(&["patch", "node", "full", "--subresource=status", "--patch", &patch]);
    };
    let condition = || {
        let path = r#"--output=jsonpath={.status.conditions[?(@.type=="PodAddressesUnavailable")].status}"#;
        cluster.kubectl(&["get", "node", "full", path])
    };
    set_max_pods(addresses + 3);
    cluster.add_pods(0..addresses);
    eventually("the node reports a shortage", || condition() == "True");
    // The pods of eniac and kube-proxy count towards kubelet's pod limit, but need no pod address.
    set_max_pods(addresses + 2);
    eventually("kubelet's pod limit is the lower one", || condition() == "False");
}

/// The Node has no kubelet, so that 250 Pods cost no containers.
#[test]
fn with_a_kubeconfig_the_agent_waits_for_the_node_and_the_crd_and_uses_little_memory() {
    let cluster = Cluster::bare("iptables");
    let settings = ["MY_NODE_NAME=big", "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=true", "MINIMUM_IP_TARGET=260"];
    let agent = HostAgent::start(&cluster, &settings);
    await_problem(&cluster, "the API server has no Node");
    cluster.apply(
        "apiVersion: v1\nkind: Node\nmetadata: {name: big}\nspec: {taints: [{key: gpu, effect: NoSchedule}]}",
    );
    await_problem(&cluster, "lacks the CRD");
    let taints = || cluster.get(&["node", "big"])["spec"]["taints"].to_string();
    eventually("the Node has the cause", || {
        cluster.get(&["node", "big"]).to_string().contains("lacks the CRD")
    });
    assert!(!taints().contains("eniac.io/no-addresses"), "a Node that was never Ready is tainted");
    let ready = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } }).to_string();
    cluster.kubectl(&["patch", "node", "big", "--subresource=status", "--patch", &ready]);
    eventually("the Node is tainted", || taints().contains("eniac.io/no-addresses"));

    cluster.apply(&std::fs::read_to_string(checkout("deploy/chart/crds/eniconfig.yaml")).unwrap());
    await_problem(&cluster, "there is no ENIConfig");
    let metadata = json!({ "name": "default" });
    let spec = json!({ "subnet": "subnet-pod" });
    let version = "crd.k8s.amazonaws.com/v1alpha1";
    cluster.apply(
        &json!({ "apiVersion": version, "kind": "ENIConfig", "metadata": metadata, "spec": spec })
            .to_string(),
    );
    eventually("the taint is gone", || !taints().contains("eniac.io/no-addresses"));
    assert_mentions(&taints(), &["gpu"]);

    // Each Pod is about 12 kB, like the pods of a training job.
    let pod = |number| {
        let mut pod = Pod::manifest(&format!("pod{number}"), "big");
        let variables =
            (0..60).map(|index| json!({ "name": format!("SETTING_{index}"), "value": "x".repeat(24) }));
        pod["spec"]["containers"][0]["env"] = variables.collect();
        pod["spec"]["nodeName"] = json!("big");
        pod["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
        pod
    };
    let pods: Vec<_> = (0..250).map(pod).collect();
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": pods }).to_string());
    cluster.add_pods(0..250);
    let watched = agent.memory_mib("VmRSS");

    let capacity = status(&cluster)["addresses"]["capacity"].to_string();
    let written = || {
        let node = cluster.get(&["node", "big", "--show-managed-fields"]);
        assert_eq!(node["metadata"]["annotations"]["eniac.io/pod-addresses"], capacity);
        let writes = node["metadata"]["managedFields"].as_array().unwrap().iter();
        let events = cluster.list(&["events", "--field-selector=source=eniac"]);
        // Compare only the times, because the node controller takes over the taints when it finds no kubelet.
        let times: Vec<_> =
            writes.filter(|write| write["manager"] == "eniac").map(|write| write["time"].clone()).collect();
        assert_eq!(times.len(), 2, "one for the Node, and one for its status");
        (times, events)
    };
    let before = written();
    assert_mentions(
        &json!(before.1).to_string(),
        &["NoPodAddresses", "lacks the CRD", "PodAddressesAvailable"],
    );
    drop(agent);
    let agent = HostAgent::start(&cluster, &settings);
    await_health(&cluster);
    sleep(Duration::from_secs(8));
    assert_eq!(written(), before, "a restart wrote to the API server");

    let listed = agent.memory_mib("VmRSS");
    println!("RSS with 250 pods: {watched:.1} MiB as they came, {listed:.1} MiB after a restart");
    assert!(watched.max(listed) <= 45.0);
}
