//! Runs one process for each node with GPUs, which offers the node's GPUs and EFAs to its real kubelet.
//!
//! The device plugin and the DRA driver offer the same GPUs, so a test should use only one of them at a time.

use anyhow::{Context, Result};

use super::{CONTROL_HOST, Cluster, device_plugin, dra_driver, kubelet};
use crate::cloud::pci::AcceleratorKind;
use crate::cloud::{Cloud, Instance};
use crate::lab::Lab;

fn has_gpus(instance: &&Instance) -> bool {
    instance.limits.accelerators().iter().any(|accelerator| accelerator.kind == AcceleratorKind::Gpu)
}

/// Returns once every node's devices are published.
pub(super) fn start(cluster: &Cluster, cloud: &Cloud) -> Result<()> {
    for Instance { node, .. } in cloud.instances.iter().filter(has_gpus) {
        let process = format!("devices-{node}");
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command.args(["cluster", "devices", &cluster.lab.name, node]);
        cluster.lab.namespace(CONTROL_HOST).within(|| cluster.spawn(&process, &mut command))?;
        cluster.retry_kubectl(&process, &["get", "resourceslice", &dra_driver::slice_name(node)])?;
    }
    Ok(())
}

pub fn run(lab: &Lab, node: &str) -> Result<()> {
    let cloud = lab.config()?.launch()?;
    let instance =
        cloud.instances.iter().find(|instance| instance.node == node).context("there is no such node")?;
    let root =
        kubelet::root_folder(&Cluster::of(lab), node).with_context(|| format!("{node} is not running"))?;
    let gpus = instance.limits.accelerators();
    let with_efa = cloud.attached_to(&instance.id).filter(|(eni, _)| eni.kind.has_efa());
    let efas = with_efa.filter_map(|(_, attachment)| instance.limits.efa_of(attachment.card));

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let by_uuid = gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.function.numa_node));
        device_plugin::register(&root, "nvidia.com/gpu", by_uuid.collect()).await?;
        device_plugin::register(
            &root,
            "vpc.amazonaws.com/efa",
            efas.map(|efa| (efa.rdma_name, efa.numa_node)).collect(),
        )
        .await?;
        dra_driver::register(lab, &root, node, &gpus).await?;
        std::future::pending().await
    })
}
