//! Parsers that accept values as people type them, and as files and templates pass them on.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};

use clap::builder::{PossibleValue, TypedValueParser};
use clap::{Arg, Command};
use eniac_model::destinations::{Destinations, PrefixList};
use eniac_model::text::list;
use ipnet::{IpNet, Ipv4Net};

/// The value of a setting that lists nothing.
pub const NONE: &str = "none";
/// This limits the calls to EC2, since every node polls each list.
const MAX_PREFIX_LISTS: usize = 16;

/// Trims white space and byte-order marks, which a value has if it was copied from a file.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Wraps a flag's parser, and applies [`trim`] to the value before that parser reads it.
#[derive(Clone)]
pub struct Trimmed<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for Trimmed<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        flag: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.0.parse_ref(command, flag, value.to_str().map_or(value, |text| trim(text).as_ref()))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

/// Parses a list of CIDRs and prefix lists, and keeps the CIDRs' host bits. IPv6 ranges are skipped, as aws-node skips
/// them (`parseCIDRString` in its pkg/networkutils/network.go).
pub fn destinations(text: &str) -> Result<Destinations, String> {
    let mut destinations = Destinations::default();
    for item in list(text).filter(|_| !is_none(text)) {
        match (item.parse(), item.parse::<IpAddr>(), prefix_list(item)) {
            (Ok(IpNet::V4(range)), ..) => destinations.ranges.push(range),
            (Ok(IpNet::V6(_)), ..) => {}
            (_, Ok(address), _) => {
                return Err(format!(
                    "CIDRs with a length, such as {} for that address",
                    IpNet::from(address)
                ));
            }
            (.., Some(prefix_list)) => destinations.prefix_lists.extend([prefix_list]),
            _ => {
                return Err(format!(
                    "CIDRs and managed prefix lists separated by commas, such as 10.0.0.0/8,pl-68a54001 ({item:?} is not \
                     a CIDR, nor a prefix list's id or name)"
                ));
            }
        }
    }
    if destinations.prefix_lists.len() > MAX_PREFIX_LISTS {
        return Err(format!("at most {MAX_PREFIX_LISTS} prefix lists"));
    }
    Ok(destinations)
}

/// A name must start with a letter and have no slash, so that a mistyped CIDR is not taken for a name.
fn prefix_list(item: &str) -> Option<PrefixList> {
    let lowercase = item.to_lowercase();
    if lowercase
        .strip_prefix("pl-")
        .is_some_and(|id| id.len() >= 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
    {
        return Some(PrefixList::Id(lowercase));
    }
    let is_name = item.len() <= 255
        && item.starts_with(|first: char| first.is_ascii_alphabetic())
        && item.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    is_name.then(|| PrefixList::Name(item.into()))
}

pub fn is_none(text: &str) -> bool {
    ["", NONE].iter().any(|none| text.trim().eq_ignore_ascii_case(none))
}

/// Describes the two possible meanings of a range with host bits, such as 10.1.2.3/8. Returns `None` if the range has
/// no host bits.
pub fn meanings_of(range: Ipv4Net) -> Option<String> {
    let whole = range.trunc();
    let address = range.addr();
    (range != whole).then(|| format!("{whole} for the whole range, or {address}/32 for the one address"))
}

/// Parses an address and a port. It also accepts Go's forms `:80` and `localhost:80`.
pub fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    address.parse().map_err(|_| "give an address and a port, such as 0.0.0.0:61678")
}
