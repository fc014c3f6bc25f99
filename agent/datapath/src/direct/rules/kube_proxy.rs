//! Reads kube-proxy's rules, in its modes `iptables` and `nftables`.
//!
//! They affect only packets to the addresses that they name, or to the node. Two settings of kube-proxy matter too:
//! whether it masquerades pods' flows to ClusterIPs, and whether it drops packets to unused ClusterIPs.

use std::io;
use std::net::IpAddr;

use eniac_common::{Address, ExceptionScope};
use eniac_linux::netfilter::forwarding::{Action, Conditions, Rule, Table};

use super::walk::Walk;
use crate::direct::exceptions;

pub const NFTABLES_TABLE: &str = "kube-proxy";
/// The sets and maps of the mode `nftables` whose keys start with a Service's address.
const ADDRESS_SETS: [&str; 4] = ["service-ips", "cluster-ips", "no-endpoint-services", "firewall-ips"];
/// The chain of the mode `nftables` that drops packets to the addresses of the Service range that no Service has.
const UNUSED_ADDRESSES: &str = "cluster-ips-check";
/// The chains of the mode `iptables` that have a rule for each Service's address.
const ADDRESS_CHAINS: [&str; 3] = ["KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL"];
/// The chains that affect only marked or INVALID packets, and packets to the node.
const HARMLESS_CHAINS: [&str; 4] = ["KUBE-FORWARD", "KUBE-POSTROUTING", "KUBE-NODEPORTS", "KUBE-FIREWALL"];
/// The prefixes of the chains to which a ClusterIP leads, and the chains that mark a packet for masquerading.
const SERVICE_CHAIN_PREFIXES: [&str; 3] = ["KUBE-SVC-", "KUBE-SVL-", "service-"];
const MASQUERADE_CHAINS: [&str; 2] = ["KUBE-MARK-MASQ", "mark-for-masquerade"];

/// Whether the table of the mode `nftables` finds its Services as eniac expects. A later kube-proxy may not.
pub fn has_known_layout(table: &impl Table) -> io::Result<bool> {
    Ok(table.rules("services")?.iter().any(|rule| rule.set.as_deref() == Some(ADDRESS_SETS[0])))
}

fn target(rule: &Rule) -> &str {
    match &rule.action {
        Action::Jump(chain) | Action::Goto(chain) => chain,
        Action::Return | Action::Other => "",
    }
}

fn is_service_chain(name: &str) -> bool {
    SERVICE_CHAIN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl<T: Table> Walk<'_, T> {
    /// Returns false if the chain is not one of the mode `iptables`.
    pub(super) fn read_kube_proxy_chain(&mut self, chain: &str) -> io::Result<bool> {
        if !ADDRESS_CHAINS.contains(&chain) {
            return Ok(HARMLESS_CHAINS.contains(&chain));
        }
        let rules = self.table.rules(chain)?;
        for (number, rule) in (1..).zip(&rules) {
            let Some(network) = rule.conditions.destination.network.filter(|network| !network.is_negated)
            else {
                continue;
            };
            match network.single_address() {
                Some(address) => _ = self.findings.kube_proxy_addresses.insert(address.into()),
                None if rule.conditions.is_impossible => {}
                None => {
                    self.add(&rule.conditions, ExceptionScope::AllFlows, &format!("rule {number}"), chain)
                }
            }
        }
        if let Some(sample) = rules.iter().map(target).find(|name| is_service_chain(name)) {
            self.read_masquerading(sample)?;
        }
        Ok(true)
    }

    pub(super) fn read_kube_proxy_table(&mut self) -> io::Result<()> {
        let mut sample = None;
        for set in ADDRESS_SETS {
            for element in self.table.elements(set)? {
                let address = match self.table.version() {
                    Some(4) => element.key.first_chunk::<4>().copied().map(IpAddr::from),
                    _ => element.key.first_chunk::<16>().copied().map(IpAddr::from),
                };
                self.findings.kube_proxy_addresses.extend(address.map(Address::from));
                sample = sample.or(Some(element.chain).filter(|name| is_service_chain(name)));
            }
        }
        for chain in ["services"].into_iter().chain(sample.as_deref()) {
            self.read_masquerading(chain)?;
        }
        for (number, rule) in
            (1..).zip(self.table.rules(UNUSED_ADDRESSES)?).filter(|(_, rule)| rule.set.is_none())
        {
            self.add(
                &rule.conditions,
                ExceptionScope::OtherFlows,
                &format!("rule {number}"),
                UNUSED_ADDRESSES,
            );
        }
        Ok(())
    }

    /// Every ClusterIP has the same rule for masquerading, so the chain of one Service shows it.
    fn read_masquerading(&mut self, chain: &str) -> io::Result<()> {
        for Rule { conditions, .. } in
            self.table.rules(chain)?.iter().filter(|rule| MASQUERADE_CHAINS.contains(&target(rule)))
        {
            if conditions.incoming_link.iter().all(|link| link.may_match(&self.names.veth_prefix)) {
                let mut from_source = Conditions { version: self.table.version(), ..Conditions::default() };
                from_source.source.network = conditions.source.network;
                let place = format!("kube-proxy's masquerading in {}", self.table.describe());
                self.findings.exceptions.push(exceptions::of_rule(
                    &from_source,
                    ExceptionScope::ServiceFlows,
                    &place,
                ));
            }
        }
        Ok(())
    }
}
