//! The gRPC services that aws-node offers to others.

use eniac_cloud::Identity;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use super::rpc::config_server_backend_server::{ConfigServerBackend, ConfigServerBackendServer};
use super::rpc::{Empty, PolicyConfig};
use crate::settings::PolicyMode;

pub async fn services(mode: Option<PolicyMode>, identity: &Identity) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("grpc.health.v1.aws-node", ServingStatus::Serving).await;
    let config = PolicyConfig {
        network_policy_mode: mode.map_or("none", PolicyMode::name).into(),
        // A pod has one interface, whichever card its address is on.
        multi_nic_enabled: false,
        node_ipv4: identity.address.to_string(),
        node_ipv6: String::new(),
        instance_id: identity.instance_id.clone(),
        region: identity.region.clone(),
    };
    Routes::new(health).add_service(ConfigServerBackendServer::new(config))
}

#[tonic::async_trait]
impl ConfigServerBackend for PolicyConfig {
    async fn get_network_policy_configs(&self, _: Request<Empty>) -> Result<Response<Self>, Status> {
        Ok(Response::new(self.clone()))
    }
}
