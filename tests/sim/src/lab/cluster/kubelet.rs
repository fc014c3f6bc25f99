//! Runs a node's containerd, kubelet and kube-proxy in namespaces that hide the rest of the real machine from
//! them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, IpFamily, Options, ProxyMode};
use crate::lab::{Lab, Node, cgroups, lifecycle, manifests};
use crate::os::process::Process;

/// The text of each node's containerd.toml.
const CONTAINERD: &str = r#"version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
# Lowering the OOM score needs CAP_SYS_RESOURCE, and loading an AppArmor profile would affect the whole machine.
restrict_oom_score_adj = true
disable_apparmor = true
"#;

pub fn process_name(node: &str) -> String {
    format!("node-{node}")
}

/// The value of kubelet's `--node-ip`. kube-proxy takes its primary family from the first address.
pub fn node_ips(node: &Node, family: IpFamily) -> Result<String> {
    let state = lifecycle::state(node.lab)?;
    let mut interfaces = state["interfaces"].as_array().into_iter().flatten();
    let primary = interfaces.find(|eni| eni["node"] == node.name() && eni["card"] == 0 && eni["device"] == 0);
    let first = |list: &str| primary?[list][0].as_str()?.parse().ok();
    let ipv4 = first("addresses").context("the node has no address")?;
    let chosen = family.choose(node.name(), ipv4, first("ipv6_addresses"))?;
    Ok(chosen.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

pub fn start(cluster: &Cluster, node: &Node, node_ips: &str, options: &Options) -> Result<()> {
    let folder = cluster.folder.join(process_name(node.name()));
    fs::create_dir_all(folder.join("scratch"))?;
    fs::write(folder.join("node.sh"), include_str!("node.sh"))?;
    fs::write(folder.join("containerd.toml"), CONTAINERD)?;
    fs::write(folder.join("kubelet.json"), kubelet_config(node))?;
    let mut images = format!("localhost/busybox {}\n", cluster.tools().join("busybox.oci.tar").display());
    for (name, file) in &options.image {
        let file = fs::canonicalize(file).with_context(|| format!("cannot find the image {file}"))?;
        images += &format!("{name} {}\n", file.display());
    }
    fs::write(folder.join("images"), images)?;

    let labels = manifests::labels(node).into_iter().map(|(key, value)| format!("{key}={value}"));
    let proxy_mode = match options.proxy_mode {
        ProxyMode::Iptables => "iptables",
        ProxyMode::Nftables => "nftables",
    };

    let groups = cgroups::create(cluster.lab, node.name())?;
    let mut command = cluster.command("sh");
    // A cgroup namespace is rooted at the cgroups of the process that creates it, so the shell joins the
    // node's cgroups first.
    command.args([
        "-ec",
        r#"for group; do echo $$ >"$group/cgroup.procs"; done
           exec nsenter --mount="$MOUNTS" \
               unshare --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc bash "$FOLDER/node.sh""#,
        "node",
    ]);
    command
        .args(groups)
        .env("FOLDER", &folder)
        .env("MOUNTS", node.mounts_link())
        .env("NAME", node.name())
        .env("NODE_IPS", node_ips)
        .env("LABELS", labels.collect::<Vec<_>>().join(","))
        .env("PROXY_MODE", proxy_mode)
        .env("STATE", node.state_folder())
        .env("SYSFS", cluster.lab.sysfs(node.name()))
        .env("DRIVERS", cluster.lab.drivers(node.name()))
        .env("CNI_PROGRAMS", node.cni_bin_folder())
        .env("CNI_CONFIGS", node.cni_config_folder());
    node.network().within(|| cluster.spawn(&process_name(node.name()), &mut command))
}

pub fn wait_for_registration(cluster: &Cluster, node: &Node) -> Result<()> {
    cluster.retry_kubectl(&process_name(node.name()), &["get", "node", node.name()])?;
    for (key, value) in &node.spec.annotations {
        cluster.kubectl(&["annotate", "node", node.name(), &format!("{key}={value}")])?;
    }
    Ok(())
}

/// The folder in which containerd keeps the network namespaces of the node's pods.
pub fn pod_namespaces(cluster: &Cluster, node: &str) -> Option<PathBuf> {
    Some(root_folder(cluster, node)?.join("run/netns"))
}

/// The root folder that the node's kubelet sees.
pub fn root_folder(cluster: &Cluster, node: &str) -> Option<PathBuf> {
    let unshare = Process::recorded(&cluster.record(&process_name(node)))?;
    Some(format!("/proc/{}/root", unshare.pid).into())
}

/// Returns where each running kubelet's /var/lib/kubelet can be read, by node.
pub fn kubelet_roots(lab: &Lab) -> Result<Value> {
    let root_of = |node: Node| {
        Some((
            node.name().to_owned(),
            json!(root_folder(&Cluster::of(lab), node.name())?.join("var/lib/kubelet")),
        ))
    };
    Ok(Value::Object(lab.nodes(&lab.config()?).filter_map(root_of).collect()))
}

fn kubelet_config(node: &Node) -> String {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        // Anonymous access is safe, because only the lab can reach this kubelet.
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupDriver": "cgroupfs",
        "protectKernelDefaults": true,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "evictionHard": { "memory.available": "0%" },
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/volumeplugins",
        "nodeStatusUpdateFrequency": "2s",
        "maxPods": node.spec.max_pods,
    })
    .to_string()
}
