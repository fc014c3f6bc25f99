//! Decides whether an open flow may stay on the direct path.

use std::collections::HashSet;

use eniac_common::{Address, Connection, End, Exception, Flow, FlowPath, Protocol, State};

use super::links::UsableLinks;
use super::services::{Freshness, UdpEndpoints};
use crate::tuples::ends_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// The flow goes on through the network stack, with its endpoint and its translation.
    Release,
    /// The flow's next packet opens a new flow, as after kube-proxy has removed a conntrack entry.
    Remove,
}

pub struct Review<'a> {
    pub exceptions: &'a [Exception],
    pub links: &'a UsableLinks,
    pub services: &'a UdpEndpoints,
    pub kube_proxy_addresses: &'a HashSet<Address>,
}

impl Review<'_> {
    pub fn verdict(&self, key: &Flow, record: &Connection) -> Verdict {
        let (dialled, routed) = record.before_and_after_dnat(key);
        let direct = &record.direct;
        let is_udp = key.protocol == Protocol::Udp;
        let is_from_pod = record.opener == End::Local || direct.is_between_pods();
        let is_to_udp_service = is_udp && direct.is_service;
        let (service, endpoint) = (ends_of(&dialled).destination, ends_of(&routed).destination);
        let is_serving = self.services.is_serving(service, endpoint).filter(|_| is_to_udp_service);
        let is_older_than_service =
            !direct.is_service && is_from_pod && self.kube_proxy_addresses.contains(&dialled.remote);
        if is_serving == Some(false) || (is_older_than_service && (is_udp || record.state == State::Opening))
        {
            return Verdict::Remove;
        }
        let is_covered = |exception: &Exception| {
            exception.covers(&dialled, direct.is_service) || exception.covers(&routed, direct.is_service)
        };
        // kube-proxy decides on a UDP flow if eniac knows no serving endpoint of its Service.
        let must_leave =
            (is_to_udp_service && is_serving.is_none() && self.services.freshness != Freshness::Unknown)
                || direct.path != FlowPath::Direct
                || [direct.to_local, direct.to_remote].iter().any(|hop| !self.links.is_usable(hop.ifindex))
                || self.exceptions.iter().any(is_covered);
        if must_leave { Verdict::Release } else { Verdict::Keep }
    }
}
