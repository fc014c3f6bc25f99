//! EC2 and IMDS over HTTP.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};

use super::world::World;
use crate::imds::TTL_HEADER;

pub fn ec2(world: Arc<World>) -> Router {
    Router::new().fallback(move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
        off_runtime(move || {
            let form = if method == Method::GET { uri.query().unwrap_or_default().as_bytes() } else { &body };
            let reply = world.ec2(headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()), form);
            let status = StatusCode::from_u16(reply.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            (status, [(CONTENT_TYPE, "text/xml;charset=UTF-8")], reply.body).into_response()
        })
    })
}

pub fn imds(world: Arc<World>, instance: usize) -> Router {
    Router::new().fallback(move |method: Method, uri: Uri, headers: HeaderMap| {
        off_runtime(move || match world.imds(instance, &method, uri.path(), &headers) {
            Ok(reply) => ([(TTL_HEADER, reply.ttl.to_string())], reply.body).into_response(),
            // As on EC2, an error has a body, which a careless client would take for the value.
            Err(status) => (status, status.to_string()).into_response(),
        })
    })
}

/// A call may wait for `nft`, and must finish even if its client goes away.
async fn off_runtime(work: impl FnOnce() -> Response + Send + 'static) -> Response {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
