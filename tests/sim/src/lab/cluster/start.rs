//! Implements `cluster up`, which starts the control plane and then joins the nodes to it.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};

use super::{CONTROL_HOST, Cluster, Options, control_plane, controller, devices, kubelet};
use crate::lab::Lab;

/// Starts the cluster, and returns once every node has registered. The nodes are not Ready until something
/// writes a CNI config.
pub fn up(lab: &Lab, options: &Options) -> Result<()> {
    let config = lab.config()?;
    lab.check_running()?;
    let control =
        config.scenario.hosts.iter().find(|host| host.name == CONTROL_HOST && host.subnet.is_some());
    let control = control.with_context(|| {
        format!(
            "the scenario has no host for the control plane; add a [[host]] named {CONTROL_HOST}, in a subnet"
        )
    })?;
    let tools = options.tools.canonicalize().ok().filter(|tools| tools.join("bin/kubelet").is_file());
    let tools = tools.with_context(|| {
        format!(
            "{} has no Kubernetes binaries; run `cargo xtask test kubernetes` once, or pass --tools",
            options.tools.display()
        )
    })?;
    let family = options.ip_family;
    let address =
        family.choose(CONTROL_HOST, control.address.into(), control.ipv6_address.map(IpAddr::V6))?[0];
    let nodes: Vec<_> = lab.nodes(&config).collect();
    let node_ips: Vec<_> = nodes.iter().map(|node| kubelet::node_ips(node, family)).collect::<Result<_>>()?;

    let cluster = Cluster::of(lab);
    ensure!(
        !cluster.exists(),
        "lab {} has a cluster; take the lab down and up again for a new one",
        lab.name
    );
    fs::create_dir(&cluster.folder)?;
    symlink(tools, cluster.tools())?;

    control_plane::start(&cluster, address, family)?;
    if options.controller {
        controller::start(&cluster)?;
    }
    nodes.iter().zip(&node_ips).try_for_each(|(node, ips)| kubelet::start(&cluster, node, ips, options))?;
    nodes.iter().try_for_each(|node| kubelet::wait_for_registration(&cluster, node))?;
    if options.devices {
        devices::start(&cluster, &config.launch()?)?;
    }
    control_plane::wait_for_controllers(&cluster)
}
