//! Reads a table of legacy iptables. The offsets are those of `ipt_ip` and `ip6t_ip6`.

use std::io;

use super::conditions::{Conditions, End, LinkPattern, Network};
use super::{Action, BaseChain, Rule, SetElement, Table, extensions};
use crate::netfilter::xtables::{self, Summary};
use crate::netfilter::xtables_entries::{Entry, Family};

const LINK_NAME_LEN: usize = 16;
const VERDICT_DROP: i32 = -1;
const VERDICT_RETURN: i32 = -5;
// The bits of `invflags`.
const NOT_INCOMING_LINK: u8 = 0x01;
const NOT_OUTGOING_LINK: u8 = 0x02;
const NOT_SOURCE: u8 = 0x08;
const NOT_DESTINATION: u8 = 0x10;
const NOT_PROTOCOL: u8 = 0x40;

pub struct LegacyTable {
    table: xtables::Table,
    name: String,
    base_chains: Vec<BaseChain>,
}

impl LegacyTable {
    pub fn read(summary: &Summary) -> io::Result<Self> {
        let table = xtables::Table::read(summary)?;
        let base_chain = |(name, _, policy): (&str, u32, u32)| BaseChain {
            name: name.into(),
            has_drop_policy: table.entries.starting_at(policy).next().and_then(Entry::verdict)
                == Some(VERDICT_DROP),
            links: Vec::new(),
        };
        let base_chains = summary.forwarding_chains().map(base_chain).collect();
        Ok(Self { table, name: summary.name(), base_chains })
    }

    fn rule(&self, entry: &Entry) -> Option<Rule> {
        let (version, address_len, flags_at, goto_flag) =
            if self.table.summary.family == Family::Ipv4 { (4, 4, 82, 0x02) } else { (6, 16, 131, 0x04) };
        let header = entry.header();
        let [flags, negations] = *header.get(flags_at..)?.first_chunk()?;
        let (addresses, rest) = header.split_at_checked(4 * address_len)?;
        let (links, rest) = rest.split_at_checked(4 * LINK_NAME_LEN)?;
        let addresses: Vec<_> = addresses.chunks(address_len).collect();
        let links: Vec<_> = links.chunks(LINK_NAME_LEN).collect();

        let mut conditions = Conditions::default();
        for (index, end, negation) in [(0, End::Source, NOT_SOURCE), (1, End::Destination, NOT_DESTINATION)] {
            let network =
                Network::parse(version, addresses[index], addresses[index + 2], negations & negation != 0);
            conditions.require_network(end, network);
        }
        let pattern = |index: usize, negation: u8| {
            let length = links[index + 2].iter().take_while(|mask| **mask != 0).count();
            (length != 0).then(|| LinkPattern::parse(&links[index][..length], negations & negation != 0))
        };
        conditions.incoming_link.extend(pattern(0, NOT_INCOMING_LINK));
        conditions.outgoing_link.extend(pattern(1, NOT_OUTGOING_LINK));
        let protocol = u16::from_ne_bytes(*rest.first_chunk()?);
        if protocol != 0 && negations & NOT_PROTOCOL == 0 {
            conditions.require_protocol(protocol as u8);
        }
        for (name, revision, data) in entry.matches() {
            extensions::add_match(&mut conditions, name, revision, data);
        }
        let chain = entry.verdict().and_then(|offset| self.table.entries.chain_at(offset.try_into().ok()?));
        let action = match chain {
            Some(chain) if flags & goto_flag != 0 => Action::Goto(chain.into()),
            Some(chain) => Action::Jump(chain.into()),
            None if entry.verdict() == Some(VERDICT_RETURN) => Action::Return,
            None => Action::Other,
        };
        Some(Rule { conditions, action, set: None })
    }
}

impl Table for LegacyTable {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self) -> String {
        format!("the {} table {}", self.table.summary.family.program(), self.name)
    }

    fn version(&self) -> Option<u8> {
        Some(if self.table.summary.family == Family::Ipv4 { 4 } else { 6 })
    }

    fn base_chains(&self) -> &[BaseChain] {
        &self.base_chains
    }

    fn rules(&self, chain: &str) -> io::Result<Vec<Rule>> {
        let entries = &self.table.entries;
        let built_in = self.table.summary.forwarding_chains().find(|(name, ..)| *name == chain);
        let entries: Vec<_> = match built_in {
            Some((_, first, policy)) => {
                entries.starting_at(first).take_while(|entry| entry.offset < policy).collect()
            }
            None => entries.of_chain(chain).collect(),
        };
        entries.into_iter().map(|entry| self.rule(entry).ok_or(io::ErrorKind::InvalidData.into())).collect()
    }

    fn elements(&self, _set: &str) -> io::Result<Vec<SetElement>> {
        Ok(Vec::new())
    }
}
