//! Models managed prefix lists.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::{ApiError, ApiResult};
use crate::scenario::REGION;

#[derive(Clone)]
pub struct PrefixList {
    pub id: String,
    pub name: String,
    pub is_ipv6: bool,
    /// This is `None` for a list that AWS manages.
    pub max_entries: Option<usize>,
    /// The entries of each version, starting with version 1.
    pub versions: Vec<BTreeSet<IpNet>>,
    pub is_deleted: bool,
}

impl PrefixList {
    /// A documentation range stands for S3's ranges, so that a scenario can put a host there.
    pub fn of_s3() -> Self {
        let range = Ipv4Net::new_assert(Ipv4Addr::new(203, 0, 113, 0), 24);
        Self {
            id: "pl-68a54001".into(),
            name: format!("com.amazonaws.{REGION}.s3"),
            is_ipv6: false,
            max_entries: None,
            versions: vec![[range.into()].into()],
            is_deleted: false,
        }
    }

    /// Returns a list of the account's own, which has no version yet.
    pub fn new(id: String, name: String, is_ipv6: bool, max_entries: usize) -> Self {
        Self { id, name, is_ipv6, max_entries: Some(max_entries), versions: Vec::new(), is_deleted: false }
    }

    pub fn add_version(&mut self, entries: BTreeSet<IpNet>) -> ApiResult {
        if self.max_entries.is_none_or(|max| entries.len() > max) {
            return Err(ApiError::new(
                "PrefixListMaxEntriesExceeded",
                "The list cannot have that many entries",
            ));
        }
        if entries.iter().any(|entry| entry.addr().is_ipv6() != self.is_ipv6) {
            return Err(ApiError::invalid_value("An entry is not in the list's address family"));
        }
        self.versions.push(entries);
        Ok(())
    }
}
