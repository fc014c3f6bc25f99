//! The gRPC services that aws-node offers to other programs.

use std::net::Ipv6Addr;

use eniac_model::Identity;
use eniac_model::settings::{NodeSettings, PolicyAgentMode};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use crate::rpc::config_server_backend_server::{ConfigServerBackend, ConfigServerBackendServer};
use crate::rpc::{Empty, PolicyConfig};

/// The size limit of a request. It is small, since a request holds only a service's name, or nothing.
const MAX_MESSAGE_BYTES: usize = 4096;

pub async fn services(settings: &NodeSettings, identity: &Identity, ipv6: Option<Ipv6Addr>) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("grpc.health.v1.aws-node", ServingStatus::Serving).await;
    let config = PolicyConfig {
        network_policy_mode: settings.policy_agent_mode.map_or("none", PolicyAgentMode::name).into(),
        multi_nic_enabled: settings.multi_nic,
        node_ipv4: identity.address.to_string(),
        node_ipv6: ipv6.map(|address| address.to_string()).unwrap_or_default(),
        instance_id: identity.instance_id.clone(),
        region: identity.region.clone(),
    };
    Routes::new(health.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(ConfigServerBackendServer::new(config).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

#[tonic::async_trait]
impl ConfigServerBackend for PolicyConfig {
    async fn get_network_policy_configs(&self, _: Request<Empty>) -> Result<Response<Self>, Status> {
        Ok(Response::new(self.clone()))
    }
}
