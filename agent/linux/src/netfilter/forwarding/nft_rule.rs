//! Reads one rule of nftables. A condition there is an expression that loads a value, perhaps one that masks it, and
//! then one that compares it. The constants are from `linux/netfilter/nf_tables.h`.

use std::io;

use nix::libc;
use nix::net::if_::if_indextoname;

use super::conditions::{Conditions, End, LinkPattern, Network};
use super::{Action, Rule, Table, extensions};
use crate::netfilter::nftables::{
    Attributes, CMP_DATA, CMP_OPERATOR, DATA_VALUE, DATA_VERDICT, EXTENSION_NAME, IMMEDIATE_DATA, KEY,
    LOAD_REGISTER, LOOKUP_RESULT_REGISTER, LOOKUP_SET, PAYLOAD_BASE, PAYLOAD_NETWORK_HEADER, PAYLOAD_OFFSET,
    PAYLOAD_TRANSPORT_HEADER, jump_target,
};

const PAYLOAD_LENGTH: u16 = 4;
const BITWISE_MASK: u16 = 4;
const BITWISE_XOR: u16 = 5;
const RANGE_OPERATOR: u16 = 2;
const RANGE_FROM: u16 = 3;
const RANGE_TO: u16 = 4;
const LOOKUP_FLAGS: u16 = 5;
const MATCH_REVISION: u16 = 2;
const MATCH_DATA: u16 = 3;
const FIB_RESULT: u16 = 2;
const FIB_RESULT_ADDRESS_TYPE: u32 = 3;
const VERDICT_CODE: u16 = 1;
/// The kernel names a set that is written within a rule `__set0`, and so on.
const ANONYMOUS_SET_PREFIX: &str = "__set";

/// The value that the latest expression has loaded.
#[derive(Clone)]
enum Loaded {
    Unknown,
    /// An address, or its first bytes, under this mask.
    Address(End, Vec<u8>),
    Port(End),
    Protocol,
    Family,
    Ethertype,
    /// A mark, which is zero.
    Zero,
    AddressType,
    /// `true` stands for the incoming link.
    LinkName(bool),
    LinkIndex(bool),
}

pub fn version_of(family: u8) -> Option<u8> {
    match i32::from(family) {
        libc::NFPROTO_IPV4 => Some(4),
        libc::NFPROTO_IPV6 => Some(6),
        _ => None,
    }
}

pub fn parse(table: &impl Table, expressions: &[(String, Attributes)]) -> io::Result<Rule> {
    let conditions = Conditions { version: table.version(), ..Conditions::default() };
    let mut rule = Rule { conditions, action: Action::Other, set: None };
    let mut loaded = Loaded::Unknown;
    for (name, data) in expressions {
        let conditions = &mut rule.conditions;
        let constant = |kind| data.get(kind).get(DATA_VALUE).bytes().to_vec();
        match name.as_str() {
            "counter" => {}
            "cmp" => compare(conditions, &loaded, data.number(CMP_OPERATOR), &constant(CMP_DATA)),
            "range" if data.number(RANGE_OPERATOR) == Some(libc::NFT_RANGE_EQ as u32) => {
                compare(conditions, &loaded, Some(libc::NFT_CMP_GTE as u32), &constant(RANGE_FROM));
                compare(conditions, &loaded, Some(libc::NFT_CMP_LTE as u32), &constant(RANGE_TO));
            }
            "bitwise" => loaded = mask(loaded, &constant(BITWISE_MASK), &constant(BITWISE_XOR)),
            "lookup" if data.number(LOOKUP_RESULT_REGISTER) != Some(libc::NFT_REG_VERDICT as u32) => {
                look_up(table, &mut rule, std::mem::replace(&mut loaded, Loaded::Unknown), data)?;
            }
            "lookup" => {
                rule.set = Some(data.name(LOOKUP_SET));
                break;
            }
            "match" => {
                let revision = data.number(MATCH_REVISION).unwrap_or(0) as u8;
                extensions::add_match(
                    conditions,
                    &data.name(EXTENSION_NAME),
                    revision,
                    data.get(MATCH_DATA).bytes(),
                );
            }
            "immediate" if data.number(LOAD_REGISTER) == Some(libc::NFT_REG_VERDICT as u32) => {
                rule.action = verdict(&data.get(IMMEDIATE_DATA));
                break;
            }
            // Without a register to load into, these expressions change the packet.
            "payload" | "meta" | "ct" | "exthdr" | "fib" | "rt" | "immediate"
                if data.number(LOAD_REGISTER).is_some() =>
            {
                loaded = load(conditions, name, data);
            }
            "range" | "byteorder" => loaded = Loaded::Unknown,
            // The expression has an effect, which no later condition limits.
            _ => break,
        }
    }
    Ok(rule)
}

fn verdict(data: &Attributes) -> Action {
    match data.get(DATA_VERDICT).number(VERDICT_CODE).map(u32::cast_signed) {
        Some(libc::NFT_RETURN) => Action::Return,
        Some(libc::NFT_JUMP) => Action::Jump(jump_target(data)),
        Some(libc::NFT_GOTO) => Action::Goto(jump_target(data)),
        _ => Action::Other,
    }
}

fn load(conditions: &mut Conditions, name: &str, data: &Attributes) -> Loaded {
    match (name, data.number(KEY).map(u32::cast_signed)) {
        ("payload", _) => load_payload(conditions.version, data).unwrap_or(Loaded::Unknown),
        ("meta", Some(libc::NFT_META_L4PROTO)) => Loaded::Protocol,
        ("meta", Some(libc::NFT_META_NFPROTO)) => Loaded::Family,
        ("meta", Some(libc::NFT_META_PROTOCOL)) => Loaded::Ethertype,
        ("meta", Some(libc::NFT_META_MARK)) | ("ct", Some(libc::NFT_CT_MARK)) => Loaded::Zero,
        ("meta", Some(key @ (libc::NFT_META_IIFNAME | libc::NFT_META_OIFNAME))) => {
            Loaded::LinkName(key == libc::NFT_META_IIFNAME)
        }
        ("meta", Some(key @ (libc::NFT_META_IIF | libc::NFT_META_OIF))) => {
            Loaded::LinkIndex(key == libc::NFT_META_IIF)
        }
        ("meta", Some(libc::NFT_META_SKUID | libc::NFT_META_SKGID)) => {
            // A forwarded packet has no socket, which ends the rule.
            conditions.is_impossible = true;
            Loaded::Unknown
        }
        ("fib", _) if data.number(FIB_RESULT) == Some(FIB_RESULT_ADDRESS_TYPE) => Loaded::AddressType,
        _ => Loaded::Unknown,
    }
}

fn load_payload(version: Option<u8>, data: &Attributes) -> Option<Loaded> {
    let length = data.number(PAYLOAD_LENGTH)?;
    let address = |end| Loaded::Address(end, vec![0xff; length as usize]);
    Some(match (data.number(PAYLOAD_BASE)?, version, data.number(PAYLOAD_OFFSET)?, length) {
        (PAYLOAD_NETWORK_HEADER, Some(4), 12, ..=4) | (PAYLOAD_NETWORK_HEADER, Some(6), 8, ..=16) => {
            address(End::Source)
        }
        (PAYLOAD_NETWORK_HEADER, Some(4), 16, ..=4) | (PAYLOAD_NETWORK_HEADER, Some(6), 24, ..=16) => {
            address(End::Destination)
        }
        (PAYLOAD_NETWORK_HEADER, Some(4), 9, 1) | (PAYLOAD_NETWORK_HEADER, Some(6), 6, 1) => Loaded::Protocol,
        (PAYLOAD_TRANSPORT_HEADER, _, 0, 2) => Loaded::Port(End::Source),
        (PAYLOAD_TRANSPORT_HEADER, _, 2, 2) => Loaded::Port(End::Destination),
        _ => return None,
    })
}

/// A shift has no mask, and so gives an unknown value.
fn mask(loaded: Loaded, mask: &[u8], xor: &[u8]) -> Loaded {
    match loaded {
        _ if mask.is_empty() || xor.iter().any(|byte| *byte != 0) => Loaded::Unknown,
        Loaded::Address(end, old) => {
            Loaded::Address(end, old.iter().zip(mask).map(|(old, new)| old & new).collect())
        }
        Loaded::Zero => Loaded::Zero,
        _ => Loaded::Unknown,
    }
}

fn compare(conditions: &mut Conditions, loaded: &Loaded, operator: Option<u32>, value: &[u8]) {
    let operator = operator.map_or(-1, u32::cast_signed);
    if let (Loaded::Port(end), &[high, low]) = (loaded, value) {
        let port = u16::from_be_bytes([high, low]);
        let ports = match operator {
            libc::NFT_CMP_EQ => port..=port,
            libc::NFT_CMP_LT | libc::NFT_CMP_LTE => 0..=port,
            libc::NFT_CMP_GT | libc::NFT_CMP_GTE => port..=u16::MAX,
            _ => return,
        };
        return conditions.require_ports(*end, ports);
    }
    let is_negated = match operator {
        libc::NFT_CMP_EQ => false,
        libc::NFT_CMP_NEQ => true,
        _ => return,
    };
    let word = value.try_into().ok().map(u32::from_ne_bytes);
    match (loaded, value) {
        (Loaded::Address(end, mask), _) if mask.len() == value.len() => {
            let network =
                conditions.version.and_then(|version| Network::parse(version, value, mask, is_negated));
            conditions.require_network(*end, network);
        }
        (Loaded::Zero, _) => conditions.is_impossible |= value.iter().all(|byte| *byte == 0) == is_negated,
        (Loaded::LinkName(is_incoming), _) => {
            links(conditions, *is_incoming).push(LinkPattern::parse(value, is_negated))
        }
        _ if is_negated => {}
        (Loaded::Protocol, &[protocol]) => conditions.require_protocol(protocol),
        (Loaded::Family, &[family]) => conditions.require_version(version_of(family).unwrap_or(0)),
        (Loaded::Ethertype, [0x08, 0x00]) => conditions.require_version(4),
        (Loaded::Ethertype, [0x86, 0xdd]) => conditions.require_version(6),
        (Loaded::AddressType, _) => conditions.is_impossible |= word == Some(libc::RTN_LOCAL.into()),
        (Loaded::LinkIndex(is_incoming), _) => {
            let name = word.and_then(|index| if_indextoname(index).ok());
            links(conditions, *is_incoming)
                .extend(name.map(|name| LinkPattern::parse(name.as_bytes_with_nul(), false)));
        }
        _ => {}
    }
}

fn links(conditions: &mut Conditions, is_incoming: bool) -> &mut Vec<LinkPattern> {
    if is_incoming { &mut conditions.incoming_link } else { &mut conditions.outgoing_link }
}

/// A set of ports that is written within the rule counts as the range from its lowest port to its highest.
fn look_up(table: &impl Table, rule: &mut Rule, loaded: Loaded, data: &Attributes) -> io::Result<()> {
    let set = data.name(LOOKUP_SET);
    if !set.starts_with(ANONYMOUS_SET_PREFIX) {
        rule.set = Some(set);
    } else if let (Loaded::Port(end), 0) = (loaded, data.number(LOOKUP_FLAGS).unwrap_or(0)) {
        let elements = table.elements(&set)?;
        let keys = elements.iter().map(|element| {
            Some((u16::from_be_bytes(element.key[..].try_into().ok()?), element.ends_interval))
        });
        // A key of another length is a concatenation.
        let keys: Vec<_> = keys.collect::<Option<_>>().unwrap_or_default();
        let first = keys.iter().filter(|(_, ends_interval)| !ends_interval).min();
        if let (Some((first, _)), Some((last, ends_interval))) = (first, keys.iter().max()) {
            // An interval that reaches the highest port has no element for its end.
            let is_open_ended = !ends_interval && elements.iter().any(|element| element.ends_interval);
            rule.conditions.require_ports(end, *first..=if is_open_ended { u16::MAX } else { *last });
        }
    }
    Ok(())
}
