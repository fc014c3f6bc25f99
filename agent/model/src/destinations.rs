//! The destinations that a setting lists: ranges, and managed prefix lists whose ranges EC2 holds.

use std::collections::BTreeSet;
use std::fmt;

use ipnet::Ipv4Net;

use crate::ec2::CallError;

/// Half of the map `direct`, less the VPC's own ranges, so that an old and a new list fit at the same time.
pub const MAX_EXCLUDED_RANGES: usize = 2000;
/// Half of the map `striped`, so that an old and a new list fit at the same time.
pub const MAX_STRIPED_RANGES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Destinations {
    pub ranges: Vec<Ipv4Net>,
    pub prefix_lists: BTreeSet<PrefixList>,
}

impl Destinations {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.prefix_lists.is_empty()
    }
}

/// A managed prefix list, as a setting names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PrefixList {
    Id(String),
    Name(String),
}

impl fmt::Display for PrefixList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Id(text) | Self::Name(text)) = self;
        f.write_str(text)
    }
}

/// Why the ranges of a prefix list cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PrefixListError {
    NotFound,
    /// Several lists have the name. These are their ids.
    Ambiguous(Vec<String>),
    NotIpv4,
    /// The agent is in IMDS-only mode.
    NoEc2,
    /// The EC2 action of this name has failed.
    Call(&'static str, CallError),
}
