//! Reads the ranges of a managed prefix list.

use eniac_model::destinations::{PrefixList, PrefixListError};
use futures::FutureExt;
use futures::future::BoxFuture;
use ipnet::Ipv4Net;

use crate::ec2::{Ec2, filter};
use crate::errors::call_error;

/// Both calls return at most this many items at once.
const PAGE_SIZE: i32 = 100;

impl Ec2 {
    pub fn prefix_list<'a>(
        &'a self,
        list: &'a PrefixList,
    ) -> BoxFuture<'a, Result<Vec<Ipv4Net>, PrefixListError>> {
        async move {
            let (id, version) = self.find_prefix_list(list).await?;
            // Naming the version keeps the pages consistent while someone edits the list. AWS's own lists have none.
            let call =
                self.client.get_managed_prefix_list_entries().prefix_list_id(id).set_target_version(version);
            let entries = call.max_results(PAGE_SIZE).into_paginator().items().send().try_collect().await;
            let entries = entries
                .map_err(|error| PrefixListError::Call("GetManagedPrefixListEntries", call_error(error)))?;
            Ok(entries.iter().filter_map(|entry| entry.cidr()?.parse().ok()).collect())
        }
        .boxed()
    }

    /// Returns the list's id and its current version.
    async fn find_prefix_list(&self, list: &PrefixList) -> Result<(String, Option<i64>), PrefixListError> {
        let call = self.client.describe_managed_prefix_lists().filters(match list {
            PrefixList::Id(id) => filter("prefix-list-id", id),
            PrefixList::Name(name) => filter("prefix-list-name", name),
        });
        let found = call.max_results(PAGE_SIZE).into_paginator().items().send().try_collect().await;
        let mut found =
            found.map_err(|error| PrefixListError::Call("DescribeManagedPrefixLists", call_error(error)))?;
        found.retain(|list| list.state().is_none_or(|state| state.as_str() != "delete-complete"));
        let ids = || found.iter().filter_map(|list| list.prefix_list_id.clone());
        match &found[..] {
            [] => Err(PrefixListError::NotFound),
            [only] if only.address_family() != Some("IPv4") => Err(PrefixListError::NotIpv4),
            [only] => Ok((ids().next().ok_or(PrefixListError::NotFound)?, only.version())),
            _ => Err(PrefixListError::Ambiguous(ids().collect())),
        }
    }
}
