//! The netlink messages that write and read the nftables table of the [fallback rule](super::fallback_rule):
//!
//! ```text
//! table inet eniac-policy {
//!     set restricted_veths { type iface_index }
//!     set links_with_programs { type iface_index }
//!     chain forward {
//!         type filter hook forward priority filter
//!         ct status dnat ct direction original iif @restricted_veths oif != @links_with_programs drop
//!     }
//! }
//! ```
//!
//! The attribute numbers are from `linux/netfilter/nf_tables.h`.

use std::collections::BTreeSet;
use std::io;

use eniac_linux::netfilter::nftables::{
    self, CHAIN_HOOK, CHAIN_NAME, CHAIN_TYPE, DATA_VALUE, DATA_VERDICT, HOOK_NUMBER, LIST_ELEMENT,
    RULE_CHAIN, RULE_EXPRESSIONS, SET_ELEMENTS, SET_NAME, TABLE, compare, expression, load, number, value,
};
use eniac_linux::raw_netlink::{Request, nested, text};
use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE};

pub const NAME: &str = "eniac-policy";
const FAMILY: u8 = libc::NFPROTO_INET as u8;
const CHAIN: &str = "forward";
const RESTRICTED_VETHS: &str = "restricted_veths";
const LINKS_WITH_PROGRAMS: &str = "links_with_programs";

const HOOK_PRIORITY: u16 = 2;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LEN: u16 = 5;
const SET_ID: u16 = 10;
const SET_USER_DATA: u16 = 13;
const ELEMENT_KEY: u16 = 1;
const LOOKUP_SET: u16 = 1;
const LOOKUP_REGISTER: u16 = 2;
const LOOKUP_FLAGS: u16 = 5;
const BITWISE_SOURCE: u16 = 1;
const BITWISE_DESTINATION: u16 = 2;
const BITWISE_LEN: u16 = 3;
const BITWISE_MASK: u16 = 4;
const BITWISE_XOR: u16 = 5;
const IMMEDIATE_REGISTER: u16 = 1;
const IMMEDIATE_DATA: u16 = 2;
const VERDICT_CODE: u16 = 1;

/// `IPS_DST_NAT` and `IP_CT_DIR_ORIGINAL` in `linux/netfilter/nf_conntrack_common.h`.
const STATUS_DNAT: u32 = 1 << 5;
const DIRECTION_ORIGINAL: u8 = 0;
/// The kernel ignores a set's key type and user data. With these values, `nft` lists the elements as links' names: see
/// `TYPE_IFINDEX` and `BYTEORDER_HOST_ENDIAN` in its `include/datatype.h`, and `NFTNL_UDATA_SET_KEYBYTEORDER`.
const KEY_TYPE_IFINDEX: i32 = 20;
const KEY_BYTE_ORDER: u8 = 0;
const HOST_BYTE_ORDER: u32 = 1;
/// A list of elements must fit in an attribute, which holds 64 KiB.
const MAX_ELEMENTS_PER_REQUEST: usize = 1024;

/// The ifindexes in the table's two sets.
#[derive(Debug, PartialEq, Eq)]
pub struct Sets {
    pub restricted_veths: BTreeSet<u32>,
    pub links_with_programs: BTreeSet<u32>,
}

/// Returns a transaction that creates whatever is missing, and replaces the rule and the sets' elements.
pub fn write_requests(sets: &Sets) -> Vec<Request> {
    let hook = nested(CHAIN_HOOK, &[number(HOOK_NUMBER, libc::NF_INET_FORWARD), number(HOOK_PRIORITY, 0)]);
    let mut requests = vec![
        create(libc::NFT_MSG_NEWTABLE, &[]),
        create(libc::NFT_MSG_NEWCHAIN, &[text(CHAIN_NAME, CHAIN), text(CHAIN_TYPE, "filter"), hook]),
        request(libc::NFT_MSG_DELRULE, 0, &[text(RULE_CHAIN, CHAIN)]),
    ];
    requests.extend(write_set(1, RESTRICTED_VETHS, &sets.restricted_veths));
    requests.extend(write_set(2, LINKS_WITH_PROGRAMS, &sets.links_with_programs));
    requests.push(create(libc::NFT_MSG_NEWRULE, &[text(RULE_CHAIN, CHAIN), rule_expressions()]));
    requests
}

pub fn delete_request() -> Request {
    request(libc::NFT_MSG_DELTABLE, 0, &[])
}

/// Returns `None` if the rule is missing.
pub fn read() -> io::Result<Option<Sets>> {
    let mut has_rule = false;
    let chain = [text(TABLE, NAME), text(RULE_CHAIN, CHAIN)];
    nftables::dump(FAMILY, libc::NFT_MSG_GETRULE, &chain, |_, _| has_rule = true)?;
    if !has_rule {
        return Ok(None);
    }
    Ok(Some(Sets {
        restricted_veths: read_set(RESTRICTED_VETHS)?,
        links_with_programs: read_set(LINKS_WITH_PROGRAMS)?,
    }))
}

fn read_set(name: &str) -> io::Result<BTreeSet<u32>> {
    let mut indexes = BTreeSet::new();
    let set = [text(TABLE, NAME), text(SET_NAME, name)];
    nftables::dump(FAMILY, libc::NFT_MSG_GETSETELEM, &set, |_, list| {
        for (_, element) in list.get(SET_ELEMENTS).all() {
            let key = element.get(ELEMENT_KEY).get(DATA_VALUE);
            indexes.extend(key.bytes().try_into().map(u32::from_ne_bytes));
        }
    })?;
    Ok(indexes)
}

/// `id` must be unique within the transaction.
fn write_set(id: i32, name: &str, indexes: &BTreeSet<u32>) -> Vec<Request> {
    let user_data = [&[KEY_BYTE_ORDER, size_of::<u32>() as u8][..], &HOST_BYTE_ORDER.to_ne_bytes()].concat();
    let definition = [
        text(SET_NAME, name),
        number(SET_ID, id),
        number(SET_KEY_TYPE, KEY_TYPE_IFINDEX),
        number(SET_KEY_LEN, size_of::<u32>() as i32),
        DefaultNla::new(SET_USER_DATA, user_data),
    ];
    let element = |index: &u32| nested(LIST_ELEMENT, &[value(ELEMENT_KEY, &index.to_ne_bytes())]);
    let elements: Vec<_> = indexes.iter().map(element).collect();
    let mut requests = vec![
        create(libc::NFT_MSG_NEWSET, &definition),
        request(libc::NFT_MSG_DELSETELEM, 0, &[text(SET_NAME, name)]),
    ];
    for chunk in elements.chunks(MAX_ELEMENTS_PER_REQUEST) {
        requests.push(create(libc::NFT_MSG_NEWSETELEM, &[text(SET_NAME, name), nested(SET_ELEMENTS, chunk)]));
    }
    requests
}

fn rule_expressions() -> DefaultNla {
    let look_up = |set, flags| {
        let data =
            [text(LOOKUP_SET, set), number(LOOKUP_REGISTER, libc::NFT_REG_1), number(LOOKUP_FLAGS, flags)];
        expression("lookup", &data)
    };
    let keep_dnat_bit = [
        number(BITWISE_SOURCE, libc::NFT_REG_1),
        number(BITWISE_DESTINATION, libc::NFT_REG_1),
        number(BITWISE_LEN, size_of::<u32>() as i32),
        value(BITWISE_MASK, &STATUS_DNAT.to_ne_bytes()),
        value(BITWISE_XOR, &[0; 4]),
    ];
    let drop = [
        number(IMMEDIATE_REGISTER, libc::NFT_REG_VERDICT),
        nested(IMMEDIATE_DATA, &[nested(DATA_VERDICT, &[number(VERDICT_CODE, libc::NF_DROP)])]),
    ];
    let expressions = [
        load("ct", libc::NFT_CT_STATUS),
        expression("bitwise", &keep_dnat_bit),
        compare(libc::NFT_CMP_NEQ, &[0; 4]),
        load("ct", libc::NFT_CT_DIRECTION),
        compare(libc::NFT_CMP_EQ, &[DIRECTION_ORIGINAL]),
        load("meta", libc::NFT_META_IIF),
        look_up(RESTRICTED_VETHS, 0),
        load("meta", libc::NFT_META_OIF),
        look_up(LINKS_WITH_PROGRAMS, libc::NFT_LOOKUP_F_INV),
        expression("immediate", &drop),
    ];
    nested(RULE_EXPRESSIONS, &expressions)
}

fn create(command: i32, attributes: &[DefaultNla]) -> Request {
    request(command, NLM_F_CREATE, attributes)
}

fn request(command: i32, flags: u16, attributes: &[DefaultNla]) -> Request {
    nftables::request(FAMILY, command, flags, &[&[text(TABLE, NAME)], attributes].concat())
}
