//! Reading IPsec policies over netlink. The offsets are those of `xfrm_userpolicy_info` in `linux/xfrm.h`.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use eniac_common::{Address, IpsecPolicy};
use nix::libc;
use rtnetlink::packet_core::{NLM_F_DUMP, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_XFRM;

use crate::raw_netlink::{RawNetlink, Request};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_ALLOW: u8 = 0;
const XFRM_POLICY_TYPE_SUB: u8 = 1;
const XFRMA_TMPL: u16 = 5;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;

const DESTINATION: usize = 0;
const SOURCE: usize = 16;
/// The destination port, its mask, the source port and its mask.
const PORTS: usize = 32;
const FAMILY: usize = 40;
const DESTINATION_PREFIX: usize = 42;
const SOURCE_PREFIX: usize = 43;
const PROTOCOL: usize = 44;
const IFINDEX: usize = 48;
const PRIORITY: usize = 152;
const DIRECTION: usize = 160;
const ACTION: usize = 161;
const INFO_LEN: usize = 168;

/// `None` on a kernel without the interface, where nothing can add a policy by it either.
fn if_supported<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        result => result.map(Some),
    }
}

pub fn subscribe() -> io::Result<Option<RawNetlink>> {
    if_supported(RawNetlink::subscribe(NETLINK_XFRM, &[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]))
}

/// In the order in which the kernel would choose among them. At equal priority, one that protects comes first.
pub fn outbound_policies() -> io::Result<Vec<IpsecPolicy>> {
    let Some(netlink) = if_supported(RawNetlink::connect(NETLINK_XFRM))? else { return Ok(Vec::new()) };
    let (mut policies, request) =
        (Vec::new(), Request { kind: XFRM_MSG_GETPOLICY, flags: NLM_F_DUMP, body: Vec::new() });
    netlink.exchange(&[request], |_, message| policies.extend(parse(message)))?;
    policies.sort_by_key(|(priority, policy)| (*priority, policy.is_bypass));
    Ok(policies.into_iter().map(|(_, policy)| policy).collect())
}

/// Returns the policy with its priority, unless it has no say over a packet that leaves by an ENI.
fn parse(message: &[u8]) -> Option<(u32, IpsecPolicy)> {
    let (info, attributes) = message.split_at_checked(INFO_LEN)?;
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let attribute = |kind| {
        let found = NlasIterator::new(attributes).map_while(Result::ok).find(|it| it.kind() == kind);
        found.map(|it| it.value().to_vec()).unwrap_or_default()
    };
    let is_bypass = info[ACTION] == XFRM_POLICY_ALLOW && attribute(XFRMA_TMPL).is_empty();
    // A policy with an interface id applies only to an xfrm link, and a sub-policy cannot exempt from a main one.
    if info[DIRECTION] != XFRM_POLICY_OUT
        || word(&attribute(XFRMA_IF_ID), 0).is_some_and(|id| id != 0)
        || (is_bypass && attribute(XFRMA_POLICY_TYPE).first() == Some(&XFRM_POLICY_TYPE_SUB))
    {
        return None;
    }
    let is_ipv6 = i32::from(u16::from_ne_bytes(*info[FAMILY..].first_chunk()?)) == libc::AF_INET6;
    let network = |at: usize, prefix: u8| match is_ipv6 {
        true => Some((Address::v6(*info[at..].first_chunk()?), mask(prefix.into()))),
        false => Some((Address::v4(*info[at..].first_chunk()?), mask(96 + u32::from(prefix)))),
    };
    let (source, source_mask) = network(SOURCE, info[SOURCE_PREFIX])?;
    let (destination, destination_mask) = network(DESTINATION, info[DESTINATION_PREFIX])?;
    let [destination_port, destination_port_mask, source_port, source_port_mask] =
        [0, 2, 4, 6].map(|at| u16::from_be_bytes([info[PORTS + at], info[PORTS + at + 1]]));
    let mark = attribute(XFRMA_MARK);
    let policy = IpsecPolicy {
        source,
        source_mask,
        destination,
        destination_mask,
        source_port,
        source_port_mask,
        destination_port,
        destination_port_mask,
        mark: word(&mark, 0).unwrap_or(0),
        mark_mask: word(&mark, 4).unwrap_or(0),
        ifindex: word(info, IFINDEX)?,
        protocol: info[PROTOCOL],
        is_ipv6,
        is_bypass,
        _pad: 0,
    };
    Some((word(info, PRIORITY)?, policy))
}

fn mask(prefix: u32) -> Address {
    Ipv6Addr::from_bits(!u128::MAX.checked_shr(prefix).unwrap_or(0)).into()
}

/// A policy that covers every packet of one family.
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
        format!("{}/{}", IpAddr::from(address), if policy.is_ipv6 { bits } else { bits.saturating_sub(96) })
    };
    let source = network(policy.source, policy.source_mask);
    format!("src {source} dst {}", network(policy.destination, policy.destination_mask))
}
