//! The netlink messages of nftables. iptables uses them too, except for iptables-legacy.

use std::io;

use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_DUMP, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::raw_netlink::{RawNetlink, Request, encode, nested, text};

/// The attributes that identify tables, chains and rules. The table's name has the same number in all three kinds of
/// message.
pub const TABLE: u16 = 1;
pub const RULE_CHAIN: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;

// These attributes are from `linux/netfilter/nf_tables.h` too.
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const SET_NAME: u16 = 2;
pub const SET_ELEMENTS: u16 = 3;
pub const LIST_ELEMENT: u16 = 1;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
/// The register into which an expression such as `meta`, `ct` or `payload` loads its value.
pub(super) const LOAD_REGISTER: u16 = 1;
/// What the expression `meta` or `ct` loads.
pub(super) const KEY: u16 = 2;
const CMP_REGISTER: u16 = 1;
pub(super) const CMP_OPERATOR: u16 = 2;
pub(super) const CMP_DATA: u16 = 3;
/// An attribute in the data of the expressions `match` and `target`.
pub(super) const EXTENSION_NAME: u16 = 1;
pub(super) const PAYLOAD_BASE: u16 = 2;
pub(super) const PAYLOAD_OFFSET: u16 = 3;
pub(super) const IMMEDIATE_DATA: u16 = 2;
const VERDICT_CHAIN: u16 = 2;
pub(super) const LOOKUP_SET: u16 = 1;
pub(super) const LOOKUP_RESULT_REGISTER: u16 = 3;
pub(super) const ELEMENT_DATA: u16 = 2;
pub(super) const PAYLOAD_NETWORK_HEADER: u32 = 1;
pub(super) const PAYLOAD_TRANSPORT_HEADER: u32 = 2;

const HEADER_LEN: usize = 4;
const GENERATION_ID: u16 = 1;

/// The attributes of a message, or the attributes nested in another attribute.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    /// Each attribute's kind and value.
    pub fn all(&self) -> impl Iterator<Item = (u16, Self)> {
        NlasIterator::new(&self.0)
            .map_while(Result::ok)
            .map(|attribute| (attribute.kind(), Self(attribute.value().to_vec())))
    }

    /// An absent attribute is empty.
    pub fn get(&self, kind: u16) -> Self {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value).unwrap_or_default()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn name(&self, kind: u16) -> String {
        String::from_utf8_lossy(&self.get(kind).0).trim_end_matches('\0').into()
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(*self.get(kind).0.first_chunk()?))
    }
}

pub fn request(family: u8, command: i32, flags: u16, attributes: &[DefaultNla]) -> Request {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16;
    Request { kind, flags, body: [&[family, 0, 0, 0], &encode(attributes)[..]].concat() }
}

pub fn number(kind: u16, number: i32) -> DefaultNla {
    DefaultNla::new(kind, number.to_be_bytes().into())
}

/// Builds an attribute that holds a constant, such as a set's key.
pub fn value(kind: u16, bytes: &[u8]) -> DefaultNla {
    nested(kind, &[DefaultNla::new(DATA_VALUE, bytes.into())])
}

/// Builds an element of a rule's list of expressions.
pub fn expression(name: &str, data: &[DefaultNla]) -> DefaultNla {
    nested(LIST_ELEMENT, &[text(EXPRESSION_NAME, name), nested(EXPRESSION_DATA, data)])
}

/// Builds a `meta` or `ct` expression that loads `key` into the first register.
pub fn load(name: &str, key: i32) -> DefaultNla {
    expression(name, &[number(LOAD_REGISTER, libc::NFT_REG_1), number(KEY, key)])
}

/// Builds an expression that compares the first register with a constant.
pub fn compare(operator: i32, bytes: &[u8]) -> DefaultNla {
    let data =
        [number(CMP_REGISTER, libc::NFT_REG_1), number(CMP_OPERATOR, operator), value(CMP_DATA, bytes)];
    expression("cmp", &data)
}

/// Splits the body of a netfilter message into its family and its attributes.
pub fn parse_message(body: &[u8]) -> Option<(u8, Attributes)> {
    let ([family, ..], attributes) = body.split_first_chunk::<HEADER_LEN>()?;
    Some((*family, Attributes(attributes.to_vec())))
}

/// Visits the family and the attributes of each reply. On a kernel without nftables, this succeeds and visits nothing.
fn query(request: Request, mut visit: impl FnMut(u8, Attributes)) -> io::Result<()> {
    let outcome = RawNetlink::connect(NETLINK_NETFILTER).and_then(|netlink| {
        netlink.exchange(&[request], |_, body| {
            if let Some((family, attributes)) = parse_message(body) {
                visit(family, attributes);
            }
        })
    });
    match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL)) => Ok(()),
        _ => outcome,
    }
}

/// Lists the objects that match `filter`. The family `NFPROTO_UNSPEC` stands for all families.
pub fn dump(
    family: u8,
    command: i32,
    filter: &[DefaultNla],
    visit: impl FnMut(u8, Attributes),
) -> io::Result<()> {
    query(request(family, command, NLM_F_DUMP, filter), visit)
}

/// Lists the elements of a set or map. A set that does not exist has none.
pub(super) fn elements(family: u8, table: &str, set: &str) -> io::Result<Vec<Attributes>> {
    let mut elements = Vec::new();
    let listed =
        dump(family, libc::NFT_MSG_GETSETELEM, &[text(TABLE, table), text(SET_NAME, set)], |_, list| {
            elements.extend(list.get(SET_ELEMENTS).all().map(|(_, element)| element));
        });
    match listed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(elements),
        listed => listed.map(|()| elements),
    }
}

pub(super) fn sees_forwarded_packets(family: u8, hook: u32) -> bool {
    match i32::from(family) {
        libc::NFPROTO_NETDEV => true,
        libc::NFPROTO_INET | libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6 => {
            ![libc::NF_INET_LOCAL_IN, libc::NF_INET_LOCAL_OUT].contains(&hook.cast_signed())
        }
        _ => false,
    }
}

pub(super) fn split_expression(attributes: &Attributes) -> (String, Attributes) {
    (attributes.name(EXPRESSION_NAME), attributes.get(EXPRESSION_DATA))
}

pub(super) fn expressions(rule: &Attributes) -> Vec<(String, Attributes)> {
    rule.get(RULE_EXPRESSIONS).all().map(|(_, attributes)| split_expression(&attributes)).collect()
}

/// Returns the name of the chain that a verdict jumps to, or an empty string for any other data.
pub(super) fn jump_target(data: &Attributes) -> String {
    data.get(DATA_VERDICT).name(VERDICT_CHAIN)
}

/// Whether any family has a table of this name.
pub fn has_table(name: &str) -> io::Result<bool> {
    let mut is_found = false;
    let visit = |_, table: Attributes| is_found |= table.name(TABLE) == name;
    dump(libc::NFPROTO_UNSPEC as u8, libc::NFT_MSG_GETTABLE, &[], visit).map(|()| is_found)
}

/// Whether a table has a chain of this name. The other chains are not listed, since kube-proxy may have thousands.
pub fn has_chain(family: u8, table: &str, chain: &str) -> io::Result<bool> {
    let request =
        request(family, libc::NFT_MSG_GETCHAIN, NLM_F_ACK, &[text(TABLE, table), text(CHAIN_NAME, chain)]);
    let mut is_found = false;
    match query(request, |_, found| is_found |= found.name(CHAIN_NAME) == chain) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| is_found),
    }
}

/// Subscribes to the changes of the ruleset. Returns `None` on a kernel without netfilter's netlink interface.
pub fn subscribe() -> io::Result<Option<RawNetlink>> {
    match RawNetlink::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        subscription => subscription.map(Some),
    }
}

/// Returns the table that a notification is about. The notification that ends a transaction is about none.
pub fn changed_table(kind: u16, body: &[u8]) -> Option<String> {
    let (_, attributes) = parse_message(body).filter(|_| i32::from(kind & 0xff) != libc::NFT_MSG_NEWGEN)?;
    Some(attributes.name(TABLE))
}

/// A number that changes with every change of the ruleset.
pub fn generation() -> io::Result<Option<u32>> {
    let mut id = None;
    let request = request(libc::NFPROTO_UNSPEC as u8, libc::NFT_MSG_GETGEN, NLM_F_ACK, &[]);
    query(request, |_, attributes| id = attributes.number(GENERATION_ID)).map(|()| id)
}

/// Changes the ruleset. It keeps its socket, because closing one soon after a change waits for an RCU grace period: see
/// `nft_rcv_nl_event()` in net/netfilter/nf_tables_api.c.
#[derive(Default)]
pub struct Writer(Option<RawNetlink>);

impl Writer {
    /// Sends the requests as one transaction, so that either all of them take effect or none does.
    pub fn transact(&mut self, mut requests: Vec<Request>) -> io::Result<()> {
        // Errors are always reported, and in order (`nfnetlink_rcv_batch()` in net/netfilter/nfnetlink.c), so one
        // acknowledgement at the end is enough.
        let Some(last) = requests.last_mut() else { return Ok(()) };
        last.flags |= NLM_F_ACK;
        let frame = |kind: i32| Request {
            kind: kind as u16,
            flags: 0,
            body: vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
        };
        requests.insert(0, frame(libc::NFNL_MSG_BATCH_BEGIN));
        requests.push(frame(libc::NFNL_MSG_BATCH_END));
        let socket = self.0.take().map_or_else(|| RawNetlink::connect(NETLINK_NETFILTER), Ok)?;
        // After an error, more replies may be waiting, so the socket is not kept.
        socket.exchange(&requests, |_, _| {})?;
        self.0 = Some(socket);
        Ok(())
    }
}
