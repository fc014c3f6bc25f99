//! Pods with IPv6, alone or beside IPv4.

mod addresses;
mod egress;
mod features;
mod handover;
mod packets;

use std::net::Ipv6Addr;

use eniac_e2e::{Family, Host, Plan, Pod, quiet_period, receive_any};

use crate::cache::CacheTestbed;
use crate::datapath::{Testbed, services};

pub fn ipv6_only(plan: Plan) -> Plan {
    plan.env("ENABLE_IPv6=true")
}

/// Gives pods only the IP family `A`.
pub fn with_only<A: Family>(plan: Plan) -> Plan {
    if A::IS_IPV6 { ipv6_only(plan) } else { plan }
}

pub fn dual_stack(plan: Plan) -> Plan {
    ipv6_only(plan).env("ENABLE_IPv4=true")
}

/// A cache testbed with kube-proxy's rules for IPv6.
pub fn cached(families: fn(Plan) -> Plan) -> CacheTestbed {
    CacheTestbed::under(families(Testbed::plan()), services::ip6tables_rules)
}

/// The pod's addresses, as the CNI result lists them.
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
    receive_any(&server, quiet_period()).is_some()
}
