//! Serves kubelet's PodResources API on each node, for the pods that `pod add` has started.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::simulation::Simulation;
use crate::cloud::pci::AcceleratorKind;
use crate::cloud::{Instance, PodResources};
use crate::grpc;
use crate::grpc::pod_resources::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use crate::grpc::pod_resources::{Container, Devices, Empty, NumaNode, Pod, PodList, Topology};
use crate::lab::Lab;
use crate::lab::sandbox::{self, Sandbox};

/// The delay of an answer under the fault `pod-resources=slow`.
const SLOW_ANSWER: Duration = Duration::from_secs(3);

struct Kubelet {
    lab: Lab,
    instance: Instance,
    simulation: Arc<Simulation>,
}

pub fn serve(lab: &Lab, instance: Instance, simulation: Arc<Simulation>) -> Result<()> {
    let socket = lab.pod_resources_listener(&instance.node);
    grpc::serve(
        &socket,
        Routes::new(PodResourcesListerServer::new(Kubelet { lab: lab.clone(), instance, simulation })),
    )
}

#[tonic::async_trait]
impl PodResourcesLister for Kubelet {
    async fn list(&self, _: Request<Empty>) -> Result<Response<PodList>, Status> {
        // Reading the sandboxes may block, and the runtime has only one thread.
        let (lab, node) = (self.lab.clone(), self.instance.node.clone());
        let read = move || sandbox::live_on_node(&lab, &node);
        let sandboxes =
            tokio::task::spawn_blocking(read).await.map_err(|error| Status::internal(error.to_string()))?;
        match self.simulation.pod_resources() {
            PodResources::Refuse => return Err(Status::resource_exhausted("rejected by rate limit")),
            PodResources::Slow => tokio::time::sleep(SLOW_ANSWER).await,
            PodResources::Ok | PodResources::Absent => {}
        }
        Ok(Response::new(PodList { pods: sandboxes.iter().map(|sandbox| self.describe(sandbox)).collect() }))
    }
}

impl Kubelet {
    fn describe(&self, sandbox: &Sandbox) -> Pod {
        let limits = &self.instance.limits;
        let device = |resource: &str, id: String, numa_node: Option<u32>| Devices {
            resource: resource.into(),
            ids: vec![id],
            topology: numa_node.map(|node| Topology { nodes: vec![NumaNode { id: node.into() }] }),
        };
        let accelerators = sandbox.gpus.iter().filter_map(|number| {
            let accelerator = limits.accelerators().into_iter().nth(*number)?;
            let (resource, id) = match accelerator.kind {
                AcceleratorKind::Gpu => ("nvidia.com/gpu", accelerator.uuid),
                AcceleratorKind::Neuron => ("aws.amazon.com/neuron", number.to_string()),
            };
            Some(device(resource, id, accelerator.function.numa_node))
        });
        let efas = sandbox.efas.iter().filter_map(|card| limits.efa_of(*card));
        let efas = efas.map(|efa| device("vpc.amazonaws.com/efa", efa.rdma_name, efa.numa_node));
        let container = Container { name: "main".into(), devices: accelerators.chain(efas).collect() };
        Pod { name: sandbox.pod.clone(), namespace: sandbox.namespace().into(), containers: vec![container] }
    }
}
