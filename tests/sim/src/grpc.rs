//! The generated code of kubelet's gRPC APIs, and a server for them.

use std::path::Path;

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tonic::service::Routes;

pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}
pub mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}
pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// Listens at a Unix socket, and serves it on the current runtime until the process ends.
pub fn serve(socket: &Path, routes: Routes) -> Result<()> {
    let listener =
        UnixListener::bind(socket).with_context(|| format!("cannot listen at {}", socket.display()))?;
    let connections = futures::stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    });
    tokio::spawn(tonic::transport::Server::builder().add_routes(routes).serve_with_incoming(connections));
    Ok(())
}
