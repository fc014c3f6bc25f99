//! Network policy.

mod bypass;
mod changes;
mod differential;
mod kernel_modules;
mod neighbours;
mod operator;
mod outages;
mod paths;
mod pod_kinds;
mod sctp;
mod third_party_links;

use std::net::SocketAddr;

use eniac_e2e::Family;
use eniac_e2e::policy::{isolating, port};
use serde_json::{Value, json};

use crate::cache::CacheTestbed;

/// The port that Services and host ports lead to.
const SERVED: u16 = 8080;
/// A port that no test's policy allows.
const CLOSED: u16 = 9090;

fn endpoint<A: Family>(ipv4: &str, ipv6: &str) -> A::Endpoint {
    A::endpoint(if A::IS_IPV6 { ipv6 } else { ipv4 }.parse::<SocketAddr>().unwrap())
}

fn deny_all(app: &str) -> Value {
    isolating(app, json!([]), json!([]))
}

/// Allows connections with any peer in both directions, but only to the port [`SERVED`].
fn only_served_port(app: &str) -> Value {
    let rules = json!([{ "ports": port(SERVED) }]);
    isolating(app, rules.clone(), rules)
}

fn assert_no_problems(testbed: &CacheTestbed) {
    assert_eq!(testbed.lab.status()["problems"], json!([]));
    testbed.assert_nothing_dropped();
}
