//! Finds the traffic that one table of netfilter could affect.
//!
//! The walk follows every jump from the chains that forwarded packets pass, and adds up the conditions on the way. Each
//! rule that then does anything gives an exception. [`kube_proxy`] reads the chains whose effect eniac knows.

mod kube_proxy;
mod walk;

use std::io;

use eniac_common::{ExceptionScope, MAX_EXCEPTIONS};
use eniac_linux::netfilter::forwarding::{Action, Conditions, Table};

use self::walk::Walk;
pub use self::walk::{Findings, LinkNames};
use crate::policy::FALLBACK_TABLE;

/// A table that has more paths through its chains than this is taken to affect all traffic.
const MAX_CHAIN_VISITS: usize = 1000;

pub fn analyse(table: &impl Table, names: &LinkNames) -> io::Result<Findings> {
    let mut walk = Walk { table, names, visits: 0, findings: Findings::default() };
    match table.name() {
        FALLBACK_TABLE => {}
        kube_proxy::NFTABLES_TABLE if kube_proxy::has_known_layout(table)? => walk.read_kube_proxy_table()?,
        _ => walk.visit_base_chains()?,
    }
    Ok(walk.findings)
}

impl<T: Table> Walk<'_, T> {
    fn visit_base_chains(&mut self) -> io::Result<()> {
        let everything = Conditions { version: self.table.version(), ..Conditions::default() };
        for chain in self.table.base_chains() {
            if !chain.links.is_empty() && !chain.links.iter().any(|link| self.names.may_match(link)) {
                continue;
            }
            if chain.has_drop_policy {
                self.add(&everything, ExceptionScope::AllFlows, "the policy DROP", &chain.name);
            }
            self.visit(&chain.name, &everything, true)?;
        }
        Ok(())
    }

    /// `reached_if` is what a packet must look like to get to the chain.
    fn visit(&mut self, chain: &str, reached_if: &Conditions, is_base: bool) -> io::Result<()> {
        self.visits += 1;
        if self.read_kube_proxy_chain(chain)? {
            return Ok(());
        }
        for (number, rule) in (1..).zip(self.table.rules(chain)?) {
            let conditions = reached_if.clone().and(&rule.conditions);
            if !self.names.may_be_direct(&conditions) {
                continue;
            }
            let may_follow =
                self.visits < MAX_CHAIN_VISITS && self.findings.exceptions.len() <= MAX_EXCEPTIONS;
            match &rule.action {
                // A packet that leaves a base chain early may skip kube-proxy's rules.
                Action::Return if !is_base => {}
                Action::Goto(target) if !is_base && may_follow => self.visit(target, &conditions, false)?,
                Action::Jump(target) if may_follow => self.visit(target, &conditions, false)?,
                _ => self.add(&conditions, ExceptionScope::AllFlows, &format!("rule {number}"), chain),
            }
        }
        Ok(())
    }
}
