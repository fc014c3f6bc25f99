//! Serving what the tools around aws-node rely on: gRPC health, the network policy agent's calls, and introspection.

use std::net::{Ipv4Addr, Ipv6Addr};

use axum::Router;
use axum::http::header;
use axum::routing::get;
use eniac_aws_node::grpc;
use eniac_aws_node::introspection::{self, EniView, PAGES, View};
use eniac_aws_node::names::IPAMD_SOCKET;
use eniac_config::{Bind, Settings};
use eniac_core::Core;
use eniac_model::settings::NodeSettings;
use eniac_model::text::printable_json;
use eniac_model::{Identity, Problem};
use tokio::sync::oneshot;

use crate::inbox::{Inbox, Message};
use crate::web::{Listener, RateLimitedPage};

const JSON: &str = "application/json";

/// Starts the servers, and returns a notice for each socket that cannot be bound. Only one failure is an error: that of
/// the gRPC Unix socket while network policy is on, since pods then depend on it.
pub async fn start(
    settings: &Settings,
    identity: &Identity,
    node_ipv6: Option<Ipv6Addr>,
    inbox: &Inbox,
) -> Result<Vec<Problem>, Problem> {
    let mut notices = Vec::new();
    let cannot_serve = |what: &str, bind: &Bind, error, fix: &str| {
        Problem::new(format!("{what} cannot be served at {bind}: {error}"), fix)
    };
    let services = grpc::services(&settings.node, identity, node_ipv6).await;

    let socket = Bind::Unix(IPAMD_SOCKET.into());
    match Listener::bind(&socket).await {
        Ok(listener) => listener.serve_grpc(services.clone()),
        Err(error) => {
            let fix = "Stop aws-node on this node, and let eniac write to /var/run/aws-node.";
            let problem = cannot_serve("gRPC", &socket, error, fix);
            if settings.node.policy_agent_mode.is_some() {
                return Err(problem);
            }
            notices.push(problem);
        }
    }
    if settings.flags.grpc_port != 0 {
        let port = Bind::Tcp((Ipv4Addr::LOCALHOST, settings.flags.grpc_port).into());
        let fix = "Only older network policy agents and probes need this port. Free the port, or set ENIAC_GRPC_PORT=0.";
        match Listener::bind(&port).await {
            Ok(listener) => listener.serve_grpc(services),
            Err(error) => notices.push(cannot_serve("gRPC", &port, error, fix)),
        }
    }
    if let Some(bind) = &settings.introspection {
        let fix = "Stop the process that listens there, or set INTROSPECTION_BIND_ADDRESS or DISABLE_INTROSPECTION.";
        match Listener::bind(bind).await {
            Ok(listener) => listener.serve_http(introspection_router(inbox)),
            Err(error) => notices.push(cannot_serve("introspection", bind, error, fix)),
        }
    }
    Ok(notices)
}

fn introspection_router(inbox: &Inbox) -> Router {
    let index = ([(header::CONTENT_TYPE, JSON)], introspection::index().to_string());
    let mut router = Router::new().route("/", get(index));
    for (path, page) in PAGES {
        let inbox = inbox.clone();
        let page = RateLimitedPage::new(JSON, move || {
            let (reply, json) = oneshot::channel();
            inbox.send(Message::Introspect(page, reply));
            async { Some(printable_json(&json.await.ok()?.to_string())) }
        });
        router = router.route(path, get(async move || page.get().await));
    }
    router
}

/// Returns the part of the core's state that the introspection pages show.
pub fn view<'a>(core: &'a Core, settings: &'a NodeSettings) -> View<'a> {
    let ipam = core.ipam();
    let enis = ipam.enis().filter(|attached| ipam.configures(attached)).map(|attached| EniView {
        eni: &attached.eni,
        slot: attached.slot(),
        takes_new_pods: ipam.exclusion(attached).is_none(),
        addresses: ipam.size_of(attached),
        pods: ipam.pods_on(&attached.eni.id),
    });
    let (eniconfig, _) = core.cluster().eniconfig_name(settings);
    View { settings, pool: ipam.config(), eniconfig, enis: enis.collect(), leases: ipam.leases() }
}
