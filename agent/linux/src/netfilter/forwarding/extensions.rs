//! Reads the matches of iptables, which are the same in legacy tables and in nftables. The layouts are those of the
//! headers `linux/netfilter/xt_*.h`.

use nix::libc;

use super::conditions::{Conditions, End};

/// The address types that no forwarded unicast packet has, as a mask of route types.
const NOT_FORWARDED: u16 = 1 << libc::RTN_LOCAL | 1 << libc::RTN_BROADCAST | 1 << libc::RTN_MULTICAST;
const MAX_MULTIPORT_PORTS: usize = 15;

/// Adds what a match requires to `conditions`. A match that is not known here adds nothing.
pub fn add_match(conditions: &mut Conditions, name: &str, revision: u8, data: &[u8]) {
    let _ = try_add_match(conditions, name, revision, data);
}

fn try_add_match(conditions: &mut Conditions, name: &str, revision: u8, data: &[u8]) -> Option<()> {
    let byte = |at: usize| data.get(at).copied();
    let half = |at: usize| Some(u16::from_ne_bytes(*data.get(at..)?.first_chunk()?));
    let word = |at: usize| Some(u32::from_ne_bytes(*data.get(at..)?.first_chunk()?));
    match (name, revision) {
        ("tcp" | "udp", 0) => {
            let negations = byte(if name == "tcp" { 11 } else { 8 })?;
            for (end, at, negation) in [(End::Source, 0, 1), (End::Destination, 4, 2)] {
                if negations & negation == 0 {
                    conditions.require_ports(end, half(at)?..=half(at + 2)?);
                }
            }
        }
        ("multiport", 1) if byte(2 + 3 * MAX_MULTIPORT_PORTS)? == 0 => {
            let end = *[End::Source, End::Destination].get(usize::from(byte(0)?))?;
            let ports: Vec<_> =
                (0..byte(1)?.into()).map(|index: usize| half(2 + 2 * index)).collect::<Option<_>>()?;
            conditions.require_ports(end, *ports.iter().min()?..=*ports.iter().max()?);
        }
        // Only a rule could give the packet a mark, and the packets that such a rule matches take the stack path.
        ("mark" | "connmark", 1) => conditions.is_impossible |= (word(0)? == 0) == (byte(8)? != 0),
        ("addrtype", 1) => {
            for (at, negation) in [(0, 1), (2, 2)] {
                let types = half(at)?;
                conditions.is_impossible |=
                    word(4)? & negation == 0 && types != 0 && types & !NOT_FORWARDED == 0;
            }
        }
        // A forwarded packet has no socket, so only negated tests of its owner match.
        ("owner", 1) => conditions.is_impossible |= (byte(16)? ^ byte(17)?) & 0b111 != 0,
        _ => {}
    }
    Some(())
}
