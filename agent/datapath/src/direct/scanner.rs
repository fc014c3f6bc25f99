//! Reads the node's rules again whenever they may have changed.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use eniac_linux::netfilter::forwarding::{LegacyTable, NftTable};
use eniac_linux::netfilter::xtables::Summary;
use eniac_linux::netfilter::xtables_entries::Family;
use eniac_linux::{Context, Error};

use super::exceptions;
use super::rules::{self, Findings, LinkNames};
use crate::ipsec::xfrm;

/// Legacy iptables sends no notifications, and a changed table may keep its size. So a table is read again after this
/// multiple of the last read's duration.
const LEGACY_RESCAN_DELAY_FACTOR: u32 = 100;
const MAX_LEGACY_RESCAN_DELAY: Duration = Duration::from_secs(10);
/// A legacy table that is replaced while it is being read cannot be read, so the read is tried this often.
const LEGACY_ATTEMPTS: usize = 5;

pub struct Scanner {
    names: LinkNames,
    /// The findings in nftables and in the IPsec policies, or `None` if they must be read again.
    notified: Option<Findings>,
    legacy: Vec<LegacyScan>,
}

struct LegacyScan {
    summary: Summary,
    due: Instant,
    findings: Findings,
}

impl Scanner {
    pub fn new(veth_prefix: &str) -> Self {
        Self {
            names: LinkNames { veth_prefix: veth_prefix.into(), enis: BTreeSet::new() },
            notified: None,
            legacy: Vec::new(),
        }
    }

    /// Returns `None` if nothing has changed. `is_notified` says that nftables or the IPsec policies have.
    pub fn scan(
        &mut self,
        is_notified: bool,
        eni_names: &BTreeSet<String>,
    ) -> Result<Option<Findings>, Error> {
        if self.names.enis != *eni_names {
            self.names.enis.clone_from(eni_names);
            self.notified = None;
            self.legacy.clear();
        }
        let mut attempts = std::iter::repeat_with(|| self.scan_legacy()).take(LEGACY_ATTEMPTS);
        let is_replaced = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let scanned = attempts.find(|scanned| !scanned.as_ref().is_err_and(is_replaced));
        let has_legacy_changed = scanned
            .unwrap_or(Err(io::ErrorKind::WouldBlock.into()))
            .context("read the legacy iptables rules")?;
        if !is_notified && !has_legacy_changed && self.notified.is_some() {
            return Ok(None);
        }
        let notified =
            self.notified.take().filter(|_| !is_notified).map_or_else(|| self.scan_notified(), Ok)?;
        let mut findings = self.notified.insert(notified).clone();
        self.legacy.iter().for_each(|scan| findings.add(&scan.findings));
        Ok(Some(findings))
    }

    fn scan_notified(&self) -> Result<Findings, Error> {
        let mut findings = Findings::default();
        for table in NftTable::list().context("read the nftables rules")? {
            findings.add(&rules::analyse(&table, &self.names).context("read the nftables rules")?);
        }
        let policies = xfrm::protecting_policies().context("read the IPsec policies")?;
        findings.exceptions.extend(policies.iter().map(exceptions::of_ipsec_policy));
        Ok(findings)
    }

    /// Returns whether any finding may have changed.
    fn scan_legacy(&mut self) -> io::Result<bool> {
        let mut summaries = Summary::list_tables(Family::Ipv4, |_| true)?;
        summaries.extend(Summary::list_tables(Family::Ipv6, |_| true)?);
        let mut former = std::mem::take(&mut self.legacy);
        let mut has_changed = false;
        for summary in summaries {
            let began = Instant::now();
            let known = former.extract_if(.., |scan| scan.summary == summary).next();
            self.legacy.push(match known {
                Some(known) if began < known.due => known,
                known => {
                    let findings = rules::analyse(&LegacyTable::read(&summary)?, &self.names)?;
                    has_changed |= known.is_none_or(|known| known.findings != findings);
                    let delay = (began.elapsed() * LEGACY_RESCAN_DELAY_FACTOR).min(MAX_LEGACY_RESCAN_DELAY);
                    LegacyScan { summary, due: began + delay, findings }
                }
            });
        }
        Ok(has_changed || !former.is_empty())
    }
}
