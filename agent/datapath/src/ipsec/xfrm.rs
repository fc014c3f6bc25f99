//! Reading IPsec policies over netlink. The offsets are those of `xfrm_userpolicy_info` in `linux/xfrm.h`.

use std::io;
use std::net::IpAddr;

use eniac_common::{Address, IpsecPolicy, XfrmPolicy, XfrmSelector, XfrmVersion};
use eniac_linux::raw_netlink::{RawNetlink, Request};
use nix::libc;
use rtnetlink::packet_core::{NLM_F_DUMP, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_XFRM;

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRMA_TMPL: u16 = 5;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
/// The directions are in, out and forward. A higher number is that of a policy of one socket.
const DIRECTIONS: u8 = 3;

// The byte offsets of fields in `xfrm_userpolicy_info`, and then its size.
const ADDED_AT: usize = 136;
const PRIORITY: usize = 152;
const INDEX: usize = 156;
const DIRECTION: usize = 160;
const ACTION: usize = 161;
const INFO_LEN: usize = 168;

/// Returns `None` on a kernel without the xfrm netlink interface, where no program can add a policy through it either.
fn if_supported<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        result => result.map(Some),
    }
}

pub fn subscribe() -> io::Result<Option<RawNetlink>> {
    if_supported(RawNetlink::subscribe(NETLINK_XFRM, &[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]))
}

/// Like [`subscribe`], without the notifications of security associations that have expired.
pub fn subscribe_to_policies() -> io::Result<Option<RawNetlink>> {
    if_supported(RawNetlink::subscribe(NETLINK_XFRM, &[XFRMNLGRP_POLICY]))
}

/// Reads the node's outbound IPsec policies. See [`parse_dump`] for the result.
pub fn outbound_policies() -> io::Result<(Vec<IpsecPolicy>, XfrmVersion)> {
    Ok(parse_dump(dump()?.iter().map(Vec::as_slice)))
}

/// Reads the IPsec policies of every direction that would encrypt or drop a forwarded packet without a mark.
pub fn protecting_policies() -> io::Result<Vec<IpsecPolicy>> {
    let messages = dump()?;
    let dumped = messages.iter().filter_map(|message| parse(message));
    let applicable = dumped.filter(|dumped| dumped.direction < DIRECTIONS && dumped.policy.applies_to_enis());
    Ok(applicable
        .map(|dumped| convert(&dumped.policy))
        .filter(|policy| !policy.is_bypass && policy.mark == 0)
        .collect())
}

fn dump() -> io::Result<Vec<Vec<u8>>> {
    let mut messages = Vec::new();
    if let Some(netlink) = if_supported(RawNetlink::connect(NETLINK_XFRM))? {
        let request = Request { kind: XFRM_MSG_GETPOLICY, flags: NLM_F_DUMP, body: Vec::new() };
        netlink.exchange(&[request], |_, message| messages.push(message.to_vec()))?;
    }
    Ok(messages)
}

/// Returns the outbound policies in a dump's message bodies, in the order in which the kernel would choose among them.
/// Also returns the version of that list: the number of outbound policies, and which is the newest.
pub fn parse_dump<'a>(messages: impl Iterator<Item = &'a [u8]>) -> (Vec<IpsecPolicy>, XfrmVersion) {
    let mut policies = Vec::new();
    let mut version = XfrmVersion::default();
    let outbound =
        messages.filter_map(parse).filter(|dumped| u32::from(dumped.direction) == XfrmPolicy::OUTBOUND);
    for Dumped { policy, index, added_at, .. } in outbound {
        // The kernel lists the newest policy first: see `__xfrm_policy_link()` and `xfrm_policy_walk()` in
        // net/xfrm/xfrm_policy.c.
        if policies.is_empty() {
            version.newest_index = index;
            version.newest_added_at = added_at;
        }
        policies.push(policy);
    }
    version.policies = policies.len() as u32;
    policies.retain(XfrmPolicy::applies_to_enis);
    policies.sort_by_key(XfrmPolicy::rank);
    (policies.iter().map(convert).collect(), version)
}

fn convert(policy: &XfrmPolicy) -> IpsecPolicy {
    let mut converted = protect_all(false);
    policy.convert(&mut converted);
    converted
}

struct Dumped {
    policy: XfrmPolicy,
    direction: u8,
    index: u32,
    added_at: u32,
}

fn parse(message: &[u8]) -> Option<Dumped> {
    let (info, attributes) = message.split_at_checked(INFO_LEN)?;
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let attribute = |kind| {
        let found =
            NlasIterator::new(attributes).map_while(Result::ok).find(|attribute| attribute.kind() == kind);
        found.map(|attribute| attribute.value().to_vec()).unwrap_or_default()
    };
    let mark = attribute(XFRMA_MARK);
    let policy = XfrmPolicy {
        selector: XfrmSelector::from_bytes(*info.first_chunk()?),
        mark: [0, 4].map(|at| word(&mark, at).unwrap_or(0)),
        priority: word(info, PRIORITY)?,
        interface_id: word(&attribute(XFRMA_IF_ID), 0).unwrap_or(0),
        kind: attribute(XFRMA_POLICY_TYPE).first().copied().unwrap_or(0),
        action: info[ACTION],
        templates: (!attribute(XFRMA_TMPL).is_empty()).into(),
    };
    let added_at = u64::from_ne_bytes(*info[ADDED_AT..].first_chunk()?) as u32;
    Some(Dumped { policy, direction: info[DIRECTION], index: word(info, INDEX)?, added_at })
}

/// An IPsec policy that forbids sending any packet of one address family unencrypted.
pub fn protect_all(is_ipv6: bool) -> IpsecPolicy {
    let any = if is_ipv6 { Address::NONE } else { Address::v4([0; 4]) };
    IpsecPolicy {
        source: any,
        source_mask: Address::NONE,
        destination: any,
        destination_mask: Address::NONE,
        source_port: 0,
        source_port_mask: 0,
        destination_port: 0,
        destination_port_mask: 0,
        mark: 0,
        mark_mask: 0,
        ifindex: 0,
        protocol: 0,
        is_ipv6,
        is_bypass: false,
        _pad: 0,
    }
}

/// The policy's addresses, as `ip xfrm policy` shows them.
pub fn describe(policy: &IpsecPolicy) -> String {
    let network = |address: Address, mask: Address| {
        let bits: u32 = mask.words().iter().map(|word| word.count_ones()).sum();
        // An IPv4 address is stored in its IPv6-mapped form, after a prefix of 96 bits.
        format!("{}/{}", IpAddr::from(address), if policy.is_ipv6 { bits } else { bits.saturating_sub(96) })
    };
    let source = network(policy.source, policy.source_mask);
    format!("src {source} dst {}", network(policy.destination, policy.destination_mask))
}
