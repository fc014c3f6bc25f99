//! Finds a rule that decides on each forwarded packet separately, such as NFQUEUE or a rate limit.
//!
//! Such a rule can treat two packets of one flow differently, so the flow cache must not repeat its last verdict.
//! The search skips NAT chains, since they see only a flow's first packet. It also skips rules that only log.

mod nft;
mod rule;

use std::time::{Duration, Instant};

pub use self::rule::PerPacketRule;
use self::rule::{LOGGING_TARGETS, PER_PACKET_EXTENSIONS};
use super::nftables;
use super::xtables::{Summary, Table};
use super::xtables_entries::Family;
use crate::error::{Context, Error};

/// Legacy iptables has no generation number, and a changed table may keep its size. So its tables are read again
/// after this multiple of the last read's duration, which limits reading to about 1% of the time.
const LEGACY_RESCAN_DELAY_FACTOR: u32 = 100;
const MAX_LEGACY_RESCAN_DELAY: Duration = Duration::from_secs(10);

/// Searches for per-packet rules, and reads the rules again only when they may have changed.
#[derive(Default)]
pub struct Scanner {
    /// The generation of the last scan, and its result.
    last_nftables_scan: Option<(Option<u32>, Option<PerPacketRule>)>,
    /// The tables of the last scan, the time at which they are due to be read again, and the scan's result.
    last_legacy_scan: Option<(Vec<Summary>, Instant, Option<PerPacketRule>)>,
}

impl Scanner {
    pub fn find(&mut self) -> Result<Option<PerPacketRule>, Error> {
        match self.find_in_nftables().context("read the nftables rules")? {
            None => self.find_in_legacy().context("read the legacy iptables rules"),
            found => Ok(found),
        }
    }

    fn find_in_nftables(&mut self) -> std::io::Result<Option<PerPacketRule>> {
        // The generation is read first, so that a change during the scan causes another scan.
        let generation = nftables::generation()?;
        let found = match self.last_nftables_scan.take() {
            Some((known, found)) if known == generation => found,
            _ => nft::find()?,
        };
        self.last_nftables_scan = Some((generation, found.clone()));
        Ok(found)
    }

    fn find_in_legacy(&mut self) -> std::io::Result<Option<PerPacketRule>> {
        let mut summaries = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            summaries.extend(Summary::list_tables(family, |name| name != "nat")?);
        }
        let began = Instant::now();
        let (due, found) = match self.last_legacy_scan.take() {
            Some((known, due, found)) if known == summaries && began < due => (due, found),
            _ => {
                let mut found =
                    summaries.iter().map(|summary| Table::read(summary).map(|table| find_in_table(&table)));
                let found = found.find_map(Result::transpose).transpose()?;
                (began + (began.elapsed() * LEGACY_RESCAN_DELAY_FACTOR).min(MAX_LEGACY_RESCAN_DELAY), found)
            }
        };
        self.last_legacy_scan = Some((summaries, due, found.clone()));
        Ok(found)
    }
}

fn find_in_table(table: &Table) -> Option<PerPacketRule> {
    let chains = table.summary.forwarding_chains().map(|(_, first, policy)| (first, policy));
    let rules = table.entries.reachable_from(chains);
    let mut deciding = rules.into_iter().filter(|rule| !LOGGING_TARGETS.contains(&rule.target_name()));
    let extension =
        deciding.find_map(|rule| rule.extensions().find(|name| PER_PACKET_EXTENSIONS.contains(name)))?;
    let place = format!("the {} table {}", table.summary.family.program(), table.summary.name());
    Some(PerPacketRule { extension: extension.into(), place })
}
