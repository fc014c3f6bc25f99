//! The state of a walk through one table's chains.

use std::collections::{BTreeSet, HashSet};

use eniac_common::{Address, Exception, ExceptionScope};
use eniac_linux::netfilter::forwarding::{Conditions, LinkPattern, Table};

use crate::direct::exceptions;

/// The prefixes of the names that the kernel and udev give to Ethernet links, and so to the next ENI.
const ENI_PREFIXES: [&str; 2] = ["en", "eth"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub exceptions: Vec<Exception>,
    /// The destinations for which kube-proxy has rules.
    pub kube_proxy_addresses: HashSet<Address>,
}

impl Findings {
    pub fn add(&mut self, other: &Self) {
        self.exceptions.extend(&other.exceptions);
        self.kube_proxy_addresses.extend(&other.kube_proxy_addresses);
    }
}

/// The names of the links that direct flows may use.
pub struct LinkNames {
    pub veth_prefix: String,
    pub enis: BTreeSet<String>,
}

impl LinkNames {
    pub(super) fn may_match(&self, pattern: &LinkPattern) -> bool {
        let prefixes = ENI_PREFIXES.into_iter().chain([self.veth_prefix.as_str()]);
        prefixes.chain(self.enis.iter().map(String::as_str)).any(|prefix| pattern.may_match(prefix))
    }

    /// A packet from a pod to itself is never direct. portmap has a rule for such packets.
    pub(super) fn may_be_direct(&self, conditions: &Conditions) -> bool {
        let [source, destination] = [&conditions.source, &conditions.destination]
            .map(|end| end.network.and_then(|network| network.single_address()));
        !conditions.is_impossible
            && (source.is_none() || source != destination)
            && conditions
                .incoming_link
                .iter()
                .chain(&conditions.outgoing_link)
                .all(|pattern| self.may_match(pattern))
    }
}

pub struct Walk<'a, T> {
    pub table: &'a T,
    pub names: &'a LinkNames,
    pub visits: usize,
    pub findings: Findings,
}

impl<T: Table> Walk<'_, T> {
    pub fn add(&mut self, conditions: &Conditions, scope: ExceptionScope, rule: &str, chain: &str) {
        let place = format!("{rule} of the chain {chain} in {}", self.table.describe());
        self.findings.exceptions.push(exceptions::of_rule(conditions, scope, &place));
    }
}
