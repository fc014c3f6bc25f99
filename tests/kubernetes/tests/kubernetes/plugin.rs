//! Tests `kubectl eniac` through the real kubectl, API server, kubelet and containerd.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use eniac_e2e::{Connection, Terminal, assert_mentions, program, repeat_during};
use eniac_kubernetes::{Cluster, NODES, PORT, Pod, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::packages::Running;

/// Returns the exit code, and standard output followed by standard error.
fn run(cluster: &Cluster, arguments: &str) -> (i32, String) {
    let output = cluster.plugin_command(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_prints(cluster: &Cluster, arguments: &str, code: i32, words: &[&str]) {
    let output = run(cluster, arguments);
    assert_eq!(output.0, code, "{arguments}: {}", output.1);
    assert_mentions(&output.1, words);
}

#[track_caller]
fn json_of(cluster: &Cluster, arguments: &str) -> Value {
    let (_, text) = run(cluster, &format!("{arguments} -o json"));
    serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

/// Returns the first words of the first row of a table.
fn first_row<'a>(text: &'a str, heading: &str, words: usize) -> Vec<&'a str> {
    let row = text.lines().skip_while(|line| !line.contains(heading)).nth(1);
    row.unwrap_or_default().split_whitespace().take(words).collect()
}

#[test]
fn one_command_answers_each_question_about_the_cluster() {
    let cluster = Cluster::with_eniac("iptables", &[]);
    let on_card_4 = |name| {
        let mut pod = Pod::manifest(name, NODES[0]);
        pod["metadata"]["annotations"] = json!({ "eniac.io/card": "4" });
        pod
    };
    let [victim, noisy, uploader] =
        cluster.start_pods([on_card_4("victim"), on_card_4("noisy"), Pod::manifest("uploader", NODES[1])]);
    assert_top_names_the_noisy_neighbour(&cluster, &victim, &noisy);

    Connection::open(&victim, &cluster.host("internet")).upload(1);
    Connection::open(&uploader, &cluster.host("internet")).upload(3);
    let (code, text) = run(&cluster, "top -A --destination outside --sort total");
    assert_eq!((code, first_row(&text, "TOTAL", 2)), (0, vec![NODES[1], "default/uploader"]), "{text}");

    assert_targets_select_pods_and_nodes(&cluster);
    assert_flows_are_followed(&cluster, &victim, &uploader);
    assert_prints(
        &cluster,
        "explain pod/victim pod/uploader:8080",
        0,
        &["On node1:", "through the VPC", "On node2:", "delivered"],
    );
    assert_prints(&cluster, "explain -l app=victim 198.51.100.10:443 -o json", 0, &["default/victim"]);
    let doctor = json_of(&cluster, "doctor");
    assert!(
        doctor["nodes"][1]["report"]["findings"].is_array() && doctor["nodes"][0]["outcome"] != "error",
        "{doctor:#}"
    );
    assert_the_users_own_credentials_are_used(&cluster);
    assert_a_hanging_node_is_one_row(&cluster);
}

fn assert_top_names_the_noisy_neighbour(cluster: &Cluster, victim: &Pod, noisy: &Pod) {
    let peer = cluster.host("peer");
    let [mut quiet, mut loud] = [victim, noisy].map(|pod| Connection::open(pod, &peer));
    let round = || {
        quiet.exchange();
        loud.upload(1);
    };
    repeat_during([round], Duration::from_millis(20), || {
        let (code, text) = run(cluster, "top -A");
        assert_eq!((code, first_row(&text, "TOTAL", 3)), (0, vec![NODES[0], "default/noisy", "4"]), "{text}");
        let card = &json_of(cluster, "top pod/victim")["cards"][0];
        assert_eq!(json!([card["card"], card["busiest_pod"]]), json!([4, "default/noisy"]));

        let mut terminal = Terminal::start(cluster.plugin_command("top -A --watch"), 80, 24);
        terminal.await_text("the view is live", |screen| {
            first_row(screen, "TOTAL", 2).contains(&"default/noisy")
        });
        terminal.press("q");
        assert!(terminal.wait().success());
    });
}

fn assert_targets_select_pods_and_nodes(cluster: &Cluster) {
    let names = |arguments, list: &str, key: &str| {
        let report = json_of(cluster, arguments);
        let mut names: Vec<_> =
            report[list].as_array().unwrap().iter().map(|it| it[key].as_str().unwrap()).collect();
        names.sort();
        names.join(" ")
    };
    assert_eq!(names("top -l app=uploader", "pods", "pod"), "default/uploader");
    assert_eq!(names("top node/node1", "pods", "pod"), "default/noisy default/victim");
    assert_eq!(names("top -n kube-system", "pods", "pod"), "");
    assert_eq!(names("status", "nodes", "node"), "node1 node2");
    assert_eq!(names("status --node-selector kubernetes.io/hostname=node2", "nodes", "node"), "node2");
    assert_prints(cluster, "status", 0, &["2 of 2 nodes are healthy"]);
    assert_prints(cluster, "status pod/victim", 0, &["node1", "default/victim", "p5.48xlarge"]);
    assert_prints(cluster, "flows pod/uploader", 0, &["On node2:", "198.51.100.10"]);
    assert_prints(cluster, "flows --follow --seconds 1 -l app=victim", 0, &[]);
    let agent = cluster.agents()[0]["metadata"]["name"].as_str().unwrap().to_owned();
    assert_prints(cluster, &format!("flows --follow kube-system/{agent}"), 2, &["has hostNetwork"]);
    assert_prints(cluster, "status pod/nobody", 2, &["there is no pod \"nobody\"", "-n"]);
    assert_prints(cluster, "status --context elsewhere", 2, &["elsewhere"]);
    assert_prints(cluster, "status --agent-namespace default", 2, &["--agent-namespace"]);
}

fn assert_flows_are_followed(cluster: &Cluster, client: &Pod, server: &Pod) {
    let service = cluster.expose(server, "Cluster");
    let listener = server.listen(PORT);
    let mut command =
        cluster.plugin_command(&format!("flows --follow -A --port {PORT} --seconds 120 -o json"));
    let mut follower = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let mut lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let connect = || Connection::through(client, 0, service.cluster_ip, &listener).close();
    repeat_during([connect], Duration::from_millis(100), || {
        let ended_on = |node| move |line: &Value| line["event"] == "end" && line["node"] == node;
        let at_client = lines.find(ended_on(NODES[0])).unwrap();
        assert_eq!(
            json!([
                at_client["pod"],
                at_client["service"]["name"],
                at_client["peer"]["address"],
                at_client["card"]
            ]),
            json!(["default/victim", "default/uploader-cluster", server.address, 4])
        );
        assert_eq!(lines.find(ended_on(NODES[1])).unwrap()["direction"], "ingress");
    });
    drop(follower);
    for node in NODES {
        eventually("the node's reader ends with the plugin", || {
            !cluster.host(node).succeeds("[ -e /sys/fs/bpf/eniac/current/temporary/flow_log_table ]")
        });
    }
}

/// The user has a token from an exec plugin, as on EKS.
fn assert_the_users_own_credentials_are_used(cluster: &Cluster) {
    cluster.kubectl(&["create", "serviceaccount", "oncall"]);
    let folder = tempfile::tempdir().unwrap();
    let credential = json!({
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "kind": "ExecCredential",
        "status": { "token": cluster.kubectl(&["create", "token", "oncall"]).trim() },
    });
    let helper = folder.path().join("get-token");
    fs::write(&helper, format!("#!/bin/sh\necho '{credential}'\n")).unwrap();
    fs::set_permissions(&helper, fs::Permissions::from_mode(0o700)).unwrap();
    let mut config: Value =
        serde_json::from_str(&cluster.kubectl(&["config", "view", "--flatten", "-o=json"])).unwrap();
    let exec = json!({ "apiVersion": credential["apiVersion"], "command": helper });
    config["users"] = json!([{ "name": "oncall", "user": { "exec": exec } }]);
    config["contexts"] =
        json!([{ "name": "gpu", "context": { "cluster": config["clusters"][0]["name"], "user": "oncall" } }]);
    let file = folder.path().join("config");
    fs::write(&file, config.to_string()).unwrap();

    let status = format!("status --kubeconfig {} --context gpu", file.display());
    let grant = |role: &str, rule: &[&str]| {
        cluster.kubectl(&[&["create", "role", role, "-n=kube-system"], rule].concat());
        cluster.kubectl(&[
            "create",
            "rolebinding",
            role,
            "-n=kube-system",
            "--role",
            role,
            "--serviceaccount=default:oncall",
        ]);
    };
    assert_prints(cluster, &status, 2, &["could not list the pods in kube-system", "oncall"]);
    grant("list", &["--verb=list", "--resource=pods"]);
    eventually("only the exec is refused", || run(cluster, &status).1.contains("does not let you exec"));
    assert_prints(cluster, &status.replace("status", "flows --follow"), 2, &["does not let you exec"]);
    grant("exec", &["--verb=get,create", "--resource=pods/exec"]);
    eventually("the documented rules suffice", || run(cluster, &status).0 == 0);
    let with_list = format!(
        "KUBECONFIG=/no/such/file:{} {} status --context gpu",
        file.display(),
        program("kubectl-eniac").display()
    );
    cluster.host("control").run(&with_list);
}

fn assert_a_hanging_node_is_one_row(cluster: &Cluster) {
    let sockets = cluster.host(NODES[1]).run("ss -Hltnp 'sport = :10250'");
    let kubelet =
        Pid::from_raw(sockets.split_once("pid=").unwrap().1.split(',').next().unwrap().parse().unwrap());
    kill(kubelet, Signal::SIGSTOP).unwrap();
    let (code, text) = run(cluster, "status");
    let followed = run(cluster, "flows --follow --seconds 1");
    kill(kubelet, Signal::SIGCONT).unwrap();
    assert!(followed.0 == 1 && followed.1.contains("node2 is not being followed"), "{followed:?}");
    assert_eq!((code, first_row(&text, "STATE", 2)), (1, vec![NODES[1], "no-answer"]), "{text}");
    assert_mentions(&text, &["did not answer within 5s", "1 of 2 nodes are healthy"]);
}
