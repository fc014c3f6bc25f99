//! A device plugin whose devices need no preparation.

use std::path::Path;

use anyhow::{Context, Result};
use futures::stream::{self, BoxStream, StreamExt};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::grpc;
use crate::grpc::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use crate::grpc::device_plugin::registration_client::RegistrationClient;
use crate::grpc::device_plugin::{Allocation, Device, DeviceList, Empty, NumaNode, Plugin, Topology};

/// Offers devices, each with its id and its NUMA node, to the kubelet whose root folder is `root`.
pub async fn register(root: &Path, resource: &str, devices: Vec<(String, Option<u32>)>) -> Result<()> {
    let device = |(id, numa_node): (String, Option<u32>)| Device {
        id,
        health: "Healthy".into(),
        topology: numa_node.map(|node| Topology { nodes: vec![NumaNode { id: node.into() }] }),
    };
    let list = DeviceList { devices: devices.into_iter().map(device).collect() };
    let folder = root.join("var/lib/kubelet/device-plugins");
    let endpoint = format!("{}.sock", resource.replace('/', "-"));
    grpc::serve(&folder.join(&endpoint), Routes::new(DevicePluginServer::new(list)))?;

    let url = format!("unix://{}", folder.join("kubelet.sock").display());
    let mut kubelet = RegistrationClient::connect(url).await.context("cannot reach kubelet")?;
    kubelet.register(Plugin { version: "v1beta1".into(), endpoint, resource: resource.into() }).await?;
    Ok(())
}

#[tonic::async_trait]
impl DevicePlugin for DeviceList {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }

    /// kubelet takes the end of the stream for the end of the plugin.
    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        Ok(Response::new(stream::iter([Ok(self.clone())]).chain(stream::pending()).boxed()))
    }

    async fn allocate(&self, request: Request<Allocation>) -> Result<Response<Allocation>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}
