//! Finds out how the stack routes and translates a pod's packet before the programs see it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use eniac_linux::conntrack::Conntrack;
use eniac_linux::{Context, Error};

use super::Live;
use crate::route::{self, Route};

impl Live {
    /// Looks up the route of a packet that arrives on the link with the ifindex `veth`.
    pub async fn route(&self, veth: u32, ends: (IpAddr, IpAddr), is_strict: bool) -> Result<Route, Error> {
        route::look_up(&self.netlink, veth, ends, is_strict).await
    }

    /// Returns the addresses to which netfilter has recently redirected connections to `destination`, as kube-proxy
    /// does for a Service.
    pub fn rewritten_to(&self, destination: IpAddr, port: Option<u16>) -> Result<BTreeSet<IpAddr>, Error> {
        let mut endpoints = BTreeSet::new();
        let read = Conntrack::for_each(|entry| {
            let original = &entry.original;
            let reply = &entry.reply;
            if original.destination == destination
                && port.is_none_or(|port| port == original.destination_port)
                && reply.source != destination
            {
                endpoints.insert(reply.source);
            }
        });
        read.context("read conntrack").map(|()| endpoints)
    }
}
