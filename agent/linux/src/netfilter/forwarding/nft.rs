//! Reads the tables of nftables. A chain's rules are read only when they are asked for, since kube-proxy may have tens
//! of thousands of chains.

use std::collections::BTreeMap;
use std::io;

use nix::libc;

use super::conditions::LinkPattern;
use super::{BaseChain, Rule, SetElement, Table, nft_rule};
use crate::netfilter::nftables::{
    self, Attributes, CHAIN_HOOK, CHAIN_NAME, DATA_VALUE, ELEMENT_DATA, HOOK_NUMBER, RULE_CHAIN, TABLE,
    expressions, jump_target, sees_forwarded_packets,
};
use crate::raw_netlink::text;

// These attributes are from `linux/netfilter/nf_tables.h`.
const CHAIN_POLICY: u16 = 5;
const HOOK_LINK: u16 = 3;
const HOOK_LINKS: u16 = 4;
const LINK_PREFIX: u16 = 2;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;

pub struct NftTable {
    family: u8,
    name: String,
    base_chains: Vec<BaseChain>,
}

impl NftTable {
    /// Lists the tables that forwarded packets pass.
    pub fn list() -> io::Result<Vec<Self>> {
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        nftables::dump(libc::NFPROTO_UNSPEC as u8, libc::NFT_MSG_GETCHAIN, &[], |family, chain| {
            let hook = chain.get(CHAIN_HOOK);
            if hook.number(HOOK_NUMBER).is_some_and(|number| sees_forwarded_packets(family, number)) {
                tables.entry((family, chain.name(TABLE))).or_default().push(BaseChain {
                    name: chain.name(CHAIN_NAME),
                    has_drop_policy: chain.number(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
                    links: links_of(&hook),
                });
            }
        })?;
        Ok(tables
            .into_iter()
            .map(|((family, name), base_chains)| Self { family, name, base_chains })
            .collect())
    }
}

fn links_of(hook: &Attributes) -> Vec<LinkPattern> {
    let listed = hook.get(HOOK_LINKS);
    let links = listed.all().chain(hook.all().filter(|(kind, _)| *kind == HOOK_LINK));
    links
        .map(|(kind, name)| LinkPattern {
            is_prefix: kind == LINK_PREFIX,
            ..LinkPattern::parse(name.bytes(), false)
        })
        .collect()
}

impl Table for NftTable {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self) -> String {
        let family = match i32::from(self.family) {
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_INET => "inet",
            _ => "netdev",
        };
        format!("the table {family} {}", self.name)
    }

    fn version(&self) -> Option<u8> {
        nft_rule::version_of(self.family)
    }

    fn base_chains(&self) -> &[BaseChain] {
        &self.base_chains
    }

    fn rules(&self, chain: &str) -> io::Result<Vec<Rule>> {
        let mut rules = Vec::new();
        let filter = [text(TABLE, &self.name), text(RULE_CHAIN, chain)];
        nftables::dump(self.family, libc::NFT_MSG_GETRULE, &filter, |_, rule| rules.push(rule))?;
        rules.iter().map(|rule| nft_rule::parse(self, &expressions(rule))).collect()
    }

    fn elements(&self, set: &str) -> io::Result<Vec<SetElement>> {
        let parse = |element: &Attributes| SetElement {
            key: element.get(ELEMENT_KEY).get(DATA_VALUE).bytes().into(),
            chain: jump_target(&element.get(ELEMENT_DATA)),
            ends_interval: element.number(ELEMENT_FLAGS).unwrap_or(0)
                & libc::NFT_SET_ELEM_INTERVAL_END as u32
                != 0,
        };
        Ok(nftables::elements(self.family, &self.name, set)?.iter().map(parse).collect())
    }
}
