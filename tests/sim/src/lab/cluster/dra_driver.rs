//! A DRA driver that names GPUs as NVIDIA's does, and whose devices need no preparation.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::Cluster;
use crate::cloud::pci::Accelerator;
use crate::grpc;
use crate::grpc::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::grpc::dra::{Claim, Claims, Device, Prepared, Results};
use crate::grpc::plugin_registration::registration_server::{Registration, RegistrationServer};
use crate::grpc::plugin_registration::{Empty, Outcome, PluginInfo};
use crate::lab::Lab;

const DRIVER: &str = "gpu.nvidia.com";
/// One socket serves both the registration and the driver. kubelet sends the percent-encoded path as the request's
/// authority, and the `http` crate accepts percent signs there only before an `@`.
const SOCKET: &str = "var/lib/kubelet/plugins_registry/dra@gpu.nvidia.com.sock";

pub fn slice_name(node: &str) -> String {
    format!("{node}-gpus")
}

#[derive(Clone)]
struct Driver {
    lab: Lab,
    outcomes: mpsc::UnboundedSender<Outcome>,
}

/// Registers with the kubelet whose root folder is `root`, and then publishes the GPUs. kubelet would delete the
/// ResourceSlice of a driver that is not registered.
pub async fn register(lab: &Lab, root: &Path, node: &str, gpus: &[Accelerator]) -> Result<()> {
    let (outcomes, mut outcome) = mpsc::unbounded_channel();
    let driver = Driver { lab: lab.clone(), outcomes };
    let routes =
        Routes::new(RegistrationServer::new(driver.clone())).add_service(DraPluginServer::new(driver));
    grpc::serve(&root.join(SOCKET), routes)?;
    let Outcome { registered, error } = outcome.recv().await.context("the server has stopped")?;
    ensure!(registered, "kubelet refuses the DRA driver: {error}");

    let device = |(minor, gpu): (usize, &Accelerator)| json!({ "name": format!("gpu-{minor}"), "attributes": { "resource.kubernetes.io/pcieRoot": { "string": gpu.pcie_root } } });
    let object = |kind: &str, name: &str, spec: Value| json!({ "apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let class = json!({ "selectors": [{ "cel": { "expression": format!("device.driver == '{DRIVER}'") } }] });
    let slice = json!({
        "driver": DRIVER,
        "nodeName": node,
        "pool": { "name": node, "generation": 1, "resourceSliceCount": 1 },
        "devices": Value::from_iter(gpus.iter().enumerate().map(device)),
    });
    let items = [object("DeviceClass", DRIVER, class), object("ResourceSlice", &slice_name(node), slice)];
    let cluster = Cluster::of(lab);
    let file = cluster.folder.join(format!("devices-{node}.json"));
    fs::write(&file, json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string())?;
    cluster.kubectl(&["apply", "--validate=false", &format!("--filename={}", file.display())])?;
    Ok(())
}

impl Driver {
    /// Returns the devices that the scheduler has allocated to a claim.
    fn devices_of(&self, Claim { namespace, name, .. }: &Claim) -> Result<Vec<Device>> {
        let claim = Cluster::of(&self.lab).kubectl(&[
            "get",
            "resourceclaim",
            name,
            "--namespace",
            namespace,
            "--output=json",
        ])?;
        let claim: Value = serde_json::from_str(&claim)?;
        let results = claim["status"]["allocation"]["devices"]["results"]
            .as_array()
            .context("the claim is not allocated")?;
        let device = |result: &Value| {
            let text = |key: &str| result[key].as_str().unwrap_or_default().to_owned();
            Device { requests: vec![text("request")], pool: text("pool"), name: text("device") }
        };
        Ok(results.iter().map(device).collect())
    }
}

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<Empty>) -> Result<Response<PluginInfo>, Status> {
        let versions = vec!["v1.DRAPlugin".into()];
        Ok(Response::new(PluginInfo {
            kind: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: format!("/{SOCKET}"),
            versions,
        }))
    }

    async fn notify_registration_status(&self, request: Request<Outcome>) -> Result<Response<Empty>, Status> {
        // Only the first outcome is awaited.
        let _ = self.outcomes.send(request.into_inner());
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(&self, request: Request<Claims>) -> Result<Response<Results>, Status> {
        let mut results = Results::default();
        for claim in request.into_inner().claims {
            let devices = self.devices_of(&claim).map_err(|error| Status::internal(format!("{error:#}")))?;
            results.claims.insert(claim.uid, Prepared { devices });
        }
        Ok(Response::new(results))
    }

    async fn node_unprepare_resources(&self, request: Request<Claims>) -> Result<Response<Results>, Status> {
        let claims = request.into_inner().claims.into_iter().map(|claim| (claim.uid, Prepared::default()));
        Ok(Response::new(Results { claims: claims.collect() }))
    }
}
