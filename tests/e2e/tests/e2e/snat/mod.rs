//! Source translation, which must behave as netfilter's does. Each test runs in both IP families.

mod ageing;
mod cache;
mod capacity;
mod differential;
mod fragments;
mod ipsec;
mod lifetimes;
mod migration;
mod node;
mod opener;
mod ports;
mod protocols;

use std::net::{IpAddr, SocketAddr, TcpListener};

use eniac_e2e::snat::{PortMode, Translator};
use eniac_e2e::{Connection, Family, Host, Lab};
use serde_json::Value;

use crate::datapath::Testbed;

/// A pod whose flows of the family `A` to the internet are translated, on a node with kube-proxy's rule that drops
/// INVALID packets.
pub struct SnatTestbed<A: Family> {
    pod: Host<A>,
    node: Host<A>,
    internet: Host<A>,
    lab: Lab,
}

impl<A: Family> SnatTestbed<A> {
    fn new(settings: &[&str]) -> Self {
        Self::in_mode(PortMode::Prng, settings)
    }

    fn in_mode(mode: PortMode, settings: &[&str]) -> Self {
        let plan = settings.iter().fold(Testbed::plan(), |plan, setting| plan.env(setting));
        let lab = Translator::Eniac.lab::<A>(plan, mode);
        let pod = lab.add_pod("web").with_family();
        let node = lab.node().with_family();
        let internet = lab.host("internet").with_family();
        lab.await_veth_programs();
        // Neighbours are then known, and no later packet waits in a short queue for them.
        assert!(pod.pings(internet.address(), ""));
        Self { pod, node, internet, lab }
    }

    fn add_pod(&self, name: &str) -> Host<A> {
        self.lab.add_pod(name).with_family()
    }

    /// A server on the internet, and its address.
    fn listen(&self, port: u16) -> (TcpListener, A::Endpoint) {
        (self.internet.listen(port), self.internet.at(port))
    }

    /// Opens and closes `count` connections, one after the other. None may be refused or delayed by a drop.
    fn churn(&self, from: &Host<A>, count: usize, (listener, address): &(TcpListener, A::Endpoint)) {
        for _ in 0..count {
            Connection::through(from, 0, *address, listener).close();
        }
    }

    /// The records of pods' flows to a remote port.
    fn records_to(&self, port: u16) -> Vec<Value> {
        let records = self.lab.map("nat").into_iter().filter(|entry| entry["key"]["remote_port"] == port);
        records.map(|mut entry| entry["value"].take()).collect()
    }

    /// Sums a per-CPU counter. It is read from the map, so that it is available while the agent is down.
    fn counter(&self, map: &str, name: &str) -> u64 {
        let entry = self.lab.map(map).into_iter().find(|entry| entry["key"] == name).unwrap();
        entry["values"].as_array().unwrap().iter().map(|cpu| cpu["value"].as_u64().unwrap()).sum()
    }

    /// Asserts that SNAT dropped no packet for lack of a record, a port or room for a fragment, and that the VPC
    /// dropped none.
    #[track_caller]
    fn assert_refused_nothing(&self) {
        for reason in ["nat_table_full", "nat_share_spent", "nat_ports_exhausted", "orphan_fragment"] {
            assert_eq!(self.counter("drops", reason), 0, "{reason}");
        }
        self.lab.assert_vpc_dropped_nothing();
    }
}

fn port_of(endpoint: impl Into<SocketAddr>) -> u16 {
    endpoint.into().port()
}

fn address_of<A: Family>(host: &Host<A>) -> IpAddr {
    host.address().into()
}
