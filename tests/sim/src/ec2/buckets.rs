//! The account's request throttle: a token bucket for each action, shared by all its instances.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::params::Params;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Limit {
    size: u32,
    per_second: u32,
}

impl Limit {
    fn of(action: &str, params: &Params) -> Self {
        let whole_listing =
            |ids| ["Filter", "MaxResults", "NextToken", ids].iter().all(|name| !params.has(name));
        let (size, per_second) = match action {
            "AttachNetworkInterface" | "DetachNetworkInterface" | "UnassignIpv6Addresses" => (50, 5),
            "CreateTags" => (100, 10),
            "DescribeInstances" if whole_listing("InstanceId") => (50, 10),
            "DescribeNetworkInterfaces" if whole_listing("NetworkInterfaceId") => (50, 10),
            "DescribeSecurityGroups" if whole_listing("GroupId") => (50, 10),
            _ if action.starts_with("Describe") => (100, 20),
            _ => (100, 5),
        };
        Self { size, per_second }
    }
}

/// Tokens are kept as the time that they took to drip in, which needs no rounding.
struct Bucket {
    saved: Duration,
    at: Instant,
}

#[derive(Default)]
pub struct Buckets {
    used: BTreeMap<(&'static str, Limit), Bucket>,
    drained_at: Option<Instant>,
}

impl Buckets {
    pub fn drain(&mut self, now: Instant) {
        *self = Self { used: BTreeMap::new(), drained_at: Some(now) };
    }

    /// False if the call's bucket is empty.
    pub fn take(&mut self, action: &'static str, params: &Params, now: Instant) -> bool {
        let limit = Limit::of(action, params);
        let token = Duration::from_secs(1) / limit.per_second;
        let full = token * limit.size;
        let bucket = self.used.entry((action, limit)).or_insert(match self.drained_at {
            Some(at) => Bucket { saved: Duration::ZERO, at },
            None => Bucket { saved: full, at: now },
        });
        let saved = full.min(bucket.saved + now.saturating_duration_since(bucket.at));
        let left = saved.checked_sub(token);
        *bucket = Bucket { saved: left.unwrap_or(saved), at: now };
        left.is_some()
    }
}
