//! Asks kubelet which devices each pod has, from device plugins and from DRA drivers. It changes nothing.
#![forbid(unsafe_code)]

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use eniac_model::Problem;
use eniac_model::hardware::{AllocatedDevice, Allocations, NumaNode};
use tonic::transport::Endpoint;

use self::api::pod_resources_lister_client::PodResourcesListerClient;

#[expect(clippy::allow_attributes_without_reason, reason = "the code is generated")]
mod api {
    tonic::include_proto!("v1");
}

/// No ADD waits this long. A late answer still serves the lanes and the Events.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The answer lists every container's CPUs too, and can exceed gRPC's usual limit of 4 MiB.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// Each call opens a new connection, since kubelet replaces its socket when it restarts.
pub async fn list_allocations(socket: &Path) -> Result<Allocations, Problem> {
    let pods = tokio::time::timeout(TIMEOUT, list(socket)).await.map_err(|_| {
        let cause =
            format!("kubelet's PodResources API at {} has not answered within {TIMEOUT:?}", socket.display());
        Problem::new(cause, "Check kubelet's load and its log.")
    })??;
    let of_pod = |pod: api::Pod| {
        let devices: Vec<_> = pod.containers.into_iter().flat_map(devices_of).collect();
        (!devices.is_empty()).then(|| (format!("{}/{}", pod.namespace, pod.name), devices))
    };
    Ok(pods.into_iter().filter_map(of_pod).collect())
}

async fn list(socket: &Path) -> Result<Vec<api::Pod>, Problem> {
    let socket = socket.display();
    let connect = async { Endpoint::try_from(format!("unix://{socket}"))?.connect().await };
    let channel = connect.await.map_err(|error| {
        let reason = std::iter::successors(error.source(), |cause| (*cause).source()).last().unwrap_or(&error);
        Problem::new(
            format!("kubelet's PodResources API cannot be reached at {socket}: {reason}"),
            "Check that kubelet runs, and that eniac's pod mounts that folder. If kubelet has another --root-dir, set the \
             chart's kubeletRoot or ENIAC_POD_RESOURCES_SOCKET.",
        )
    })?;
    let mut client = PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
    let answer = client.list(api::ListRequest {}).await.map_err(|status| {
        Problem::new(
            format!(
                "kubelet's PodResources API at {socket} refuses the request ({:?}: {})",
                status.code(),
                status.message()
            ),
            "Read kubelet's log. kubelet allows all its clients together 100 requests a second.",
        )
    })?;
    Ok(answer.into_inner().pods)
}

fn devices_of(container: api::Container) -> Vec<AllocatedDevice> {
    let mut devices = Vec::new();
    for api::PluginDevices { resource, ids, topology } in container.plugin_devices {
        let numa_node = match topology.unwrap_or_default().nodes[..] {
            [only] => only.id.try_into().ok().map(NumaNode),
            _ => None,
        };
        devices.extend(ids.into_iter().map(|id| AllocatedDevice {
            resource: resource.clone(),
            id,
            numa_node,
        }));
    }
    let claimed = container.claims.into_iter().flat_map(|claim| claim.devices);
    devices.extend(claimed.map(|device| AllocatedDevice {
        resource: device.driver,
        id: device.name,
        numa_node: None,
    }));
    devices
}
