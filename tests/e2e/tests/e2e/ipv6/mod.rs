//! Pods with IPv6, alone or beside IPv4.

mod addresses;
mod egress;
mod features;
mod handover;
mod packets;

use std::net::Ipv6Addr;

use eniac_e2e::{Family, Host, Plan, Pod, moment, receive_any};

use crate::cache::Cached;
use crate::datapath::{Rig, services};

pub fn alone(plan: Plan) -> Plan {
    plan.env("ENABLE_IPv6=true")
}

pub fn dual(plan: Plan) -> Plan {
    alone(plan).env("ENABLE_IPv4=true")
}

/// Beside kube-proxy's rules for IPv6.
pub fn cached(families: fn(Plan) -> Plan) -> Cached {
    Cached::under(families(Rig::plan()), services::ip6tables_rules)
}

/// As the CNI result has them.
fn granted(pod: &Pod) -> Vec<&str> {
    pod.result["ips"].as_array().unwrap().iter().map(|ip| ip["address"].as_str().unwrap()).collect()
}

#[track_caller]
fn granted_ipv6(pod: &Pod) -> Ipv6Addr {
    granted(pod).last().unwrap().strip_suffix("/128").unwrap().parse().unwrap()
}

fn reaches<A: Family>(from: &Host<A>, to: &Host<A>) -> bool {
    let server = to.udp(4000);
    from.udp(0).send_to(b"ping", to.at(4000).into()).unwrap();
    receive_any(&server, moment()).is_some()
}
