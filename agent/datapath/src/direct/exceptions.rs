//! Builds and describes the entries of the map `direct_exceptions`.

use std::net::IpAddr;

use eniac_common::{
    Address, EndMatch, Exception, ExceptionScope, IpsecPolicy, MAX_EXCEPTIONS, PortRange, Protocol,
    characters, text,
};
use eniac_linux::netfilter::forwarding::{Conditions, EndConditions};
use eniac_model::status::DirectException;
use nix::libc::{IPPROTO_ICMP, IPPROTO_ICMPV6};

use crate::ipsec::xfrm;
use crate::synced_map::MAPPED_PREFIX;

pub fn everything(rule: &str) -> Exception {
    of_rule(&Conditions::default(), ExceptionScope::AllFlows, rule)
}

pub fn of_rule(conditions: &Conditions, scope: ExceptionScope, rule: &str) -> Exception {
    // A rule for ICMP could affect the errors about any flow of its destination, which any router may send.
    let is_icmp =
        conditions.protocol.is_some_and(|number| [IPPROTO_ICMP, IPPROTO_ICMPV6].contains(&number.into()));
    Exception {
        source: if is_icmp { EndMatch::ANY } else { end_match(&conditions.source) },
        destination: end_match(&conditions.destination),
        version: conditions.version.unwrap_or(0),
        protocol: conditions.protocol.filter(|_| !is_icmp).unwrap_or(0),
        scope,
        _pad: 0,
        rule: text(rule),
    }
}

fn end_match(conditions: &EndConditions) -> EndMatch {
    let mut end = EndMatch::ANY;
    if let Some(network) = conditions.network {
        let prefix = if network.range.addr().is_ipv4() { MAPPED_PREFIX } else { 0 }
            + u32::from(network.range.prefix_len());
        end.network = network.range.network().into();
        end.mask = Address::v6((!u128::MAX.checked_shr(prefix).unwrap_or(0)).to_be_bytes());
        end.is_negated = network.is_negated;
    }
    if let Some(ports) = &conditions.ports {
        end.ports = PortRange { first: *ports.start(), last: *ports.end() };
    }
    end
}

pub fn of_ipsec_policy(policy: &IpsecPolicy) -> Exception {
    let end = |network, mask, port, port_mask| {
        let ports =
            if port_mask == u16::MAX { PortRange { first: port, last: port } } else { EndMatch::ANY.ports };
        EndMatch { network, mask, ports, ..EndMatch::ANY }
    };
    Exception {
        source: end(policy.source, policy.source_mask, policy.source_port, policy.source_port_mask),
        destination: end(
            policy.destination,
            policy.destination_mask,
            policy.destination_port,
            policy.destination_port_mask,
        ),
        version: if policy.is_ipv6 { 6 } else { 4 },
        protocol: policy.protocol,
        ..everything(&format!("the IPsec policy {}", xfrm::describe(policy)))
    }
}

/// Leaves out the exceptions that cover the same traffic as an earlier one, and makes the rest fit the map.
pub fn condense(exceptions: Vec<Exception>) -> Vec<Exception> {
    let mut distinct: Vec<Exception> = Vec::new();
    for exception in exceptions {
        if !distinct.iter().any(|earlier| Exception { rule: exception.rule, ..*earlier } == exception) {
            distinct.push(exception);
        }
        if distinct.len() > MAX_EXCEPTIONS {
            let first = rule_of(&distinct[0]);
            return vec![everything(&format!("more than {MAX_EXCEPTIONS} rules, from {first} on"))];
        }
    }
    distinct
}

pub fn rule_of(exception: &Exception) -> String {
    characters(&exception.rule).collect()
}

pub fn describe(exception: &Exception) -> DirectException {
    let version = if exception.version == 0 { String::new() } else { format!("IPv{}", exception.version) };
    let protocol = match u32::from(exception.protocol) {
        0 => "flows".into(),
        number if number == Protocol::Tcp as u32 => "TCP".into(),
        number if number == Protocol::Udp as u32 => "UDP".into(),
        number => format!("protocol {number}"),
    };
    let scope = match exception.scope {
        ExceptionScope::AllFlows => "",
        ExceptionScope::ServiceFlows => "for Services",
        ExceptionScope::OtherFlows => "except for Services",
    };
    let ends = [describe_end("from", &exception.source), describe_end("to", &exception.destination)];
    let all = if ends.iter().all(String::is_empty) { "all" } else { "" };
    let words = [all, &version, &protocol, &ends[0], &ends[1], scope];
    let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
    DirectException { traffic: words.join(" "), rule: rule_of(exception) }
}

fn describe_end(preposition: &str, end: &EndMatch) -> String {
    let address = IpAddr::from(end.network);
    let ones: u32 = end.mask.words().iter().map(|word| word.count_ones()).sum();
    let prefix = if address.is_ipv4() { ones.saturating_sub(MAPPED_PREFIX) } else { ones };
    let network = match (prefix, end.is_negated) {
        (0, false) => String::new(),
        (_, false) => format!(" {address}/{prefix}"),
        (_, true) => format!(" outside {address}/{prefix}"),
    };
    let ports = match end.ports {
        ports if ports == EndMatch::ANY.ports => String::new(),
        PortRange { first, last } if first == last => format!(" port {first}"),
        PortRange { first, last } => format!(" ports {first}-{last}"),
    };
    if network.is_empty() && ports.is_empty() {
        String::new()
    } else {
        format!("{preposition}{network}{ports}")
    }
}
