//! Searches nftables for per-packet rules, in the chains that a forwarded packet can reach. The constants are from
//! `linux/netfilter/nf_tables.h`.

use std::collections::HashSet;
use std::io;

use nix::libc;

use super::rule::{LOGGING_TARGETS, PER_PACKET_EXTENSIONS, PerPacketRule};
use crate::netfilter::nftables::{
    self, Attributes, CHAIN_HOOK, CHAIN_NAME, CHAIN_TYPE, CMP_DATA, CMP_OPERATOR, DATA_VALUE, ELEMENT_DATA,
    EXTENSION_NAME, HOOK_NUMBER, IMMEDIATE_DATA, KEY, LOAD_REGISTER, LOOKUP_RESULT_REGISTER, LOOKUP_SET,
    PAYLOAD_BASE, PAYLOAD_NETWORK_HEADER, PAYLOAD_OFFSET, PAYLOAD_TRANSPORT_HEADER, RULE_CHAIN, TABLE,
    expressions, jump_target, sees_forwarded_packets, split_expression,
};
use crate::raw_netlink::text;

const OBJECT_TYPE: u16 = 1;
const OBJECT_QUOTA: u32 = 2;
const OBJECT_LIMIT: u32 = 4;
const DYNSET_EXPRESSION: u16 = 7;
const DYNSET_EXPRESSIONS: u16 = 10;

const PAYLOAD_INNER: u32 = 3;
/// The offsets in a transport header whose values are the same in every cached packet of a flow: the ports, and TCP's
/// flags.
const CONSTANT_TRANSPORT_OFFSETS: [u32; 6] = [0, 1, 2, 3, 12, 13];
/// The offsets of the length in the headers of IPv4 and IPv6.
const LENGTH_OFFSETS: [u32; 2] = [2, 4];

#[derive(Clone, PartialEq, Eq, Hash)]
struct Chain {
    family: u8,
    table: String,
    name: String,
}

pub fn find() -> io::Result<Option<PerPacketRule>> {
    let mut unread = Vec::new();
    nftables::dump(libc::NFPROTO_UNSPEC as u8, libc::NFT_MSG_GETCHAIN, &[], |family, chain| {
        let hook = chain.get(CHAIN_HOOK).number(HOOK_NUMBER);
        if chain.name(CHAIN_TYPE) != "nat" && hook.is_some_and(|hook| sees_forwarded_packets(family, hook)) {
            unread.push(Chain { family, table: chain.name(TABLE), name: chain.name(CHAIN_NAME) });
        }
    })?;
    let mut read = HashSet::new();
    let mut read_maps = HashSet::new();
    while let Some(chain) = unread.pop() {
        if !read.insert(chain.clone()) {
            continue;
        }
        let mut rules = Vec::new();
        let filter = [text(TABLE, &chain.table), text(RULE_CHAIN, &chain.name)];
        nftables::dump(chain.family, libc::NFT_MSG_GETRULE, &filter, |_, rule| {
            rules.push(expressions(&rule))
        })?;
        if let Some(extension) = rules.iter().find_map(|rule| per_packet_extension(rule)) {
            let place = format!("the chain {} of the table {}", chain.name, chain.table);
            return Ok(Some(PerPacketRule { extension, place }));
        }
        for (name, data) in rules.iter().flatten() {
            let targets = match name.as_str() {
                "immediate" => vec![jump_target(&data.get(IMMEDIATE_DATA))],
                "lookup" if data.number(LOOKUP_RESULT_REGISTER) == Some(libc::NFT_REG_VERDICT as u32) => {
                    let map = Chain { name: data.name(LOOKUP_SET), ..chain.clone() };
                    if !read_maps.insert(map.clone()) {
                        continue;
                    }
                    let elements = nftables::elements(map.family, &map.table, &map.name)?;
                    elements.iter().map(|element| jump_target(&element.get(ELEMENT_DATA))).collect()
                }
                _ => Vec::new(),
            };
            let targets = targets.into_iter().filter(|name| !name.is_empty());
            unread.extend(targets.map(|name| Chain { name, ..chain.clone() }));
        }
    }
    Ok(None)
}

/// Returns the name of the match, target or expression that makes this rule a per-packet rule, if there is one.
fn per_packet_extension(rule: &[(String, Attributes)]) -> Option<String> {
    let logs = |(name, data): &(String, Attributes)| {
        name == "log" || (name == "target" && LOGGING_TARGETS.contains(&data.name(EXTENSION_NAME).as_str()))
    };
    if rule.iter().rfind(|(name, _)| name != "counter").is_some_and(logs) || is_for_uncached_protocol(rule) {
        return None;
    }
    rule.iter().find_map(|(name, data)| match name.as_str() {
        "match" | "target" => {
            let extension = data.name(EXTENSION_NAME);
            PER_PACKET_EXTENSIONS.contains(&extension.as_str()).then_some(extension)
        }
        _ => varies_within_flow(name, data).then(|| name.clone()),
    })
}

/// Whether the rule matches only a protocol that is never cached, such as ICMP.
fn is_for_uncached_protocol(rule: &[(String, Attributes)]) -> bool {
    rule.array_windows().any(|[(load, loaded), (compare, compared)]| {
        let protocol = compared.get(CMP_DATA).get(DATA_VALUE);
        (load == "meta" && loaded.number(KEY) == Some(libc::NFT_META_L4PROTO as u32))
            && (compare == "cmp" && compared.number(CMP_OPERATOR) == Some(libc::NFT_CMP_EQ as u32))
            && matches!(protocol.bytes(), [number] if ![libc::IPPROTO_TCP, libc::IPPROTO_UDP].contains(&i32::from(*number)))
    })
}

fn varies_within_flow(name: &str, data: &Attributes) -> bool {
    let key_is = |keys: &[i32]| data.number(KEY).is_some_and(|key| keys.contains(&key.cast_signed()));
    match name {
        "queue" | "limit" | "quota" | "numgen" => true,
        "meta" => key_is(&[libc::NFT_META_LEN, libc::NFT_META_PRANDOM]),
        "ct" => key_is(&[libc::NFT_CT_PKTS, libc::NFT_CT_BYTES, libc::NFT_CT_AVGPKT]),
        "objref" => matches!(data.number(OBJECT_TYPE), Some(OBJECT_QUOTA | OBJECT_LIMIT)),
        "dynset" => {
            let several = data.get(DYNSET_EXPRESSIONS);
            let mut inner =
                several.all().map(|(_, attributes)| attributes).chain([data.get(DYNSET_EXPRESSION)]);
            inner.any(|attributes| matches!(split_expression(&attributes).0.as_str(), "limit" | "quota"))
        }
        "payload" if data.number(LOAD_REGISTER).is_some() => {
            match (data.number(PAYLOAD_BASE), data.number(PAYLOAD_OFFSET)) {
                (Some(PAYLOAD_NETWORK_HEADER), Some(offset)) => LENGTH_OFFSETS.contains(&offset),
                (Some(PAYLOAD_TRANSPORT_HEADER), Some(offset)) => {
                    !CONSTANT_TRANSPORT_OFFSETS.contains(&offset)
                }
                (base, _) => base == Some(PAYLOAD_INNER),
            }
        }
        _ => false,
    }
}
