//! The network policy of the contenders that have one.

use eniac_e2e::policy::{network_policy, only};
use eniac_e2e::{Lab, eventually};
use serde_json::{Value, json};

use crate::case::{Case, INTERNET, PEER, PORTS_PER_CASE};
use crate::contender::Contender;

const RULES_PER_DIRECTION: usize = 1000;
const POLICIES: usize = 20;
/// A port that no rule allows.
const DENIED_PORT: u16 = 7;

/// Isolates every pod in both directions. Each rule has its own peer and ports, and the rules that allow the
/// benchmark's connections are in the middle.
pub fn apply(lab: &Lab) {
    let rule = |number: usize, peers_field: &str| {
        let peer = match Case::ALL.get(number.wrapping_sub(RULES_PER_DIRECTION / 2)) {
            Some(case) => return allowing(*case, peers_field),
            None if number.is_multiple_of(4) => {
                json!({ "podSelector": { "matchLabels": { "app": format!("app{number}") } } })
            }
            None => {
                json!({ "ipBlock": { "cidr": format!("10.0.{}.{}/30", 64 + number / 64, 4 * (number % 64)) } })
            }
        };
        json!({ peers_field: [peer], "ports": [{ "port": 10_000 + 3 * number, "endPort": 10_001 + 3 * number }] })
    };
    let policy = |index: usize| {
        let share = RULES_PER_DIRECTION / POLICIES;
        let rules =
            |field| (index * share..(index + 1) * share).map(|number| rule(number, field)).collect::<Value>();
        network_policy(
            &format!("policy{index}"),
            json!({ "podSelector": {}, "ingress": rules("from"), "egress": rules("to") }),
        )
    };
    lab.apply_policies(&(0..POLICIES).map(policy).collect::<Vec<_>>());
}

fn allowing(case: Case, peers_field: &str) -> Value {
    let peer = match case {
        Case::Vpc | Case::Service => only(PEER),
        Case::Snat => only(INTERNET),
        Case::Pod => json!({ "podSelector": {} }),
    };
    let ports = ["TCP", "UDP"].map(|protocol| {
        json!({ "protocol": protocol, "port": case.server_port(0), "endPort": case.server_port(PORTS_PER_CASE - 1) })
    });
    json!({ peers_field: [peer], "ports": ports })
}

pub fn assert_is_enforced(contender: &Contender, lab: &Lab) {
    let socket = contender.pod.namespace.enter(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(b"ping", (PEER, DENIED_PORT)).unwrap();
    eventually(&format!("{} denies what no rule allows", contender.name), || lab.drops("policy_egress") == 1);
}
