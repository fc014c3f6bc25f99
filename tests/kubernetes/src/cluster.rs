//! Starts a Kubernetes cluster in a lab, and controls it through kubectl and helm, as a human operator would.

use std::io::Write;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use eniac_e2e::{Lab, Plan, program};
use serde_json::Value;

use crate::{checkout, eventually, package, stdout_of};

/// `node1` is a p5 with custom networking, and `node2` is an m5 without it.
pub const NODES: [&str; 2] = ["node1", "node2"];

pub struct Cluster {
    pub lab: Lab,
    _cleanup: LabCleanup,
}

impl Deref for Cluster {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Cluster {
    /// A cluster with eniac installed and both nodes Ready. `options` are helm's, such as `--set=env.NAME=VALUE`.
    pub fn with_eniac(proxy_mode: &str, options: &[&str]) -> Self {
        let cluster = Self::bare(proxy_mode);
        cluster.deploy(options);
        cluster.await_nodes();
        cluster
    }

    /// A cluster with no CNI. kube-proxy's mode is `iptables` or `nftables`.
    pub fn bare(proxy_mode: &str) -> Self {
        Self::with_options(&["--proxy-mode", proxy_mode])
    }

    /// A cluster with no CNI. `options` are those of `eniac-sim cluster up`.
    pub fn with_options(options: &[&str]) -> Self {
        Self::on(Plan::new("cluster"), options)
    }

    /// A cluster with eniac installed and both nodes Ready. `family` is `ipv6` or `dual`.
    pub fn with_ipv6(family: &str, proxy_mode: &str) -> Self {
        let cluster =
            Self::on(Plan::new("cluster").with_ipv6(), &["--ip-family", family, "--proxy-mode", proxy_mode]);
        cluster.deploy(&[&format!("--set=env.ENABLE_IPv6=true,env.ENABLE_IPv4={}", family == "dual")]);
        cluster.await_nodes();
        cluster
    }

    /// A cluster with no CNI, on a variant of the scenario `cluster`.
    pub fn on(plan: Plan, options: &[&str]) -> Self {
        let lab = plan.up_without_agent();
        let cluster = Self { _cleanup: LabCleanup::of(&lab), lab };
        let mut up = cluster.command("cluster up");
        up.args(options).arg("--tools").arg(checkout("target/tools/kubernetes"));
        stdout_of(up.arg(format!("--image=localhost/eniac={}", package("oci.tar").display())));
        cluster
    }

    /// Installs or upgrades the release `eniac`, and waits until its pods are Ready.
    #[track_caller]
    pub fn deploy(&self, options: &[&str]) {
        let chart = checkout("deploy/chart");
        let values = checkout("tests/kubernetes/values.yaml");
        let install =
            ["upgrade", "--install", "eniac", chart.to_str().unwrap(), "-f", values.to_str().unwrap()];
        let notes = self.helm(&[&install, options].concat());
        assert!(notes.contains("rollout status daemonset/eniac"), "the chart prints no notes: {notes}");
        self.await_rollout();
    }

    #[track_caller]
    pub fn await_rollout(&self) {
        self.kubectl(&["--namespace=kube-system", "rollout", "status", "daemonset/eniac", "--timeout=180s"]);
    }

    /// Waits until both nodes are Ready and have no taint.
    #[track_caller]
    pub fn await_nodes(&self) {
        eventually("the nodes are Ready and have no taint", || {
            self.list(&["nodes"]).iter().all(|node| node["spec"]["taints"].is_null() && is_ready(node))
        });
    }

    #[track_caller]
    pub fn helm(&self, arguments: &[&str]) -> String {
        stdout_of(self.host("control").command().args(["helm", "--namespace=kube-system"]).args(arguments))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        stdout_of(&mut self.kubectl_command(arguments))
    }

    pub fn kubectl_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.host("control").command();
        command.arg("kubectl").args(arguments);
        command
    }

    /// The command `kubectl eniac`, with arguments that are separated by spaces. kubectl finds the plugin in PATH.
    pub fn plugin_command(&self, arguments: &str) -> Command {
        let mut command = self.host("control").command();
        command.args(["sh", "-c", r#"PATH="${0%/*}:$PATH" exec kubectl eniac "$@""#]);
        command.arg(program("kubectl-eniac")).args(arguments.split(' '));
        command
    }

    /// Runs `kubectl get` for one object.
    #[track_caller]
    pub fn get(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.kubectl(&[&["get", "--output=json"], arguments].concat())).unwrap()
    }

    /// Runs `kubectl get` for a list of objects.
    #[track_caller]
    pub fn list(&self, arguments: &[&str]) -> Vec<Value> {
        serde_json::from_value(self.get(arguments)["items"].take()).unwrap()
    }

    /// Runs `kubectl apply` on YAML or JSON.
    #[track_caller]
    pub fn apply(&self, objects: &str) {
        let mut command = self.kubectl_command(&["apply", "--validate=false", "--filename=-"]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(objects.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// The DaemonSet's pods.
    pub fn agents(&self) -> Vec<Value> {
        self.list(&["pods", "--namespace=kube-system", "--selector=app.kubernetes.io/name=eniac"])
    }

    /// What the agents have logged since their containers started.
    pub fn agent_logs(&self) -> String {
        self.kubectl(&[
            "logs",
            "--namespace=kube-system",
            "--selector=app.kubernetes.io/name=eniac",
            "--tail=-1",
        ])
    }

    /// The output of `eniac status --json` on a node.
    #[track_caller]
    pub fn status_of(&self, node: &str) -> Value {
        serde_json::from_str(&self.host(node).run("eniac status --json")).unwrap()
    }
}

pub(crate) fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let overview = "kubectl get --request-timeout=10s -A -o wide nodes,pods,services
                        kubectl get --request-timeout=10s -A events --sort-by=.lastTimestamp | tail -n 25";
        let logs = "tail -n 25 /var/log/pods/kube-system_eniac-*/*/*.log; tail -n 5 /var/log/*.log";
        for (host, script) in [("control", overview), (NODES[0], logs), (NODES[1], logs)] {
            if let Ok(output) = self.host(host).command().args(["sh", "-c", script]).output() {
                eprintln!("--- on {host}:\n{}", String::from_utf8_lossy(&output.stdout));
            }
        }
    }
}

/// A shell that takes the lab down when its input closes. It does so even if the tests are killed and no destructor
/// runs, because a leftover cluster would use too many resources.
struct LabCleanup(Child);

impl LabCleanup {
    fn of(lab: &Lab) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", r#"read _; exec "$0" down "$1""#]).arg(program("eniac-sim")).arg(&lab.name);
        // In its own process group, the shell does not receive Ctrl-C.
        Self(command.stdin(Stdio::piped()).process_group(0).spawn().unwrap())
    }
}

impl Drop for LabCleanup {
    fn drop(&mut self) {
        // `wait` first closes the shell's input, which makes the shell take the lab down.
        let _ = self.0.wait();
    }
}
