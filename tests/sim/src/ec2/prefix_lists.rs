//! Implements the actions on managed prefix lists.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::params::Params;
use super::query::Listing;
use super::xml::Xml;
use crate::cloud::{ACCOUNT, ApiError, ApiResult, Cloud, PrefixList, Resource, resource_id};

pub fn describe(cloud: &Cloud, params: Params) -> ApiResult<Xml> {
    Listing::<PrefixList> {
        resource: Resource::PrefixList,
        id_parameter: "PrefixListId",
        set_name: "prefixListSet",
        id: |list| &list.id,
        tags: None,
        fields: &[
            ("prefix-list-id", &|list| vec![list.id.clone()]),
            ("prefix-list-name", &|list| vec![list.name.clone()]),
        ],
        render: &shape,
    }
    .answer(params, &cloud.faults, cloud.prefix_lists.iter().filter(|list| !list.is_deleted))
}

pub fn entries(cloud: &Cloud, mut params: Params) -> ApiResult<Xml> {
    let list = find(cloud, &params.required::<String>("PrefixListId")?)?;
    let version: usize = params.optional("TargetVersion")?.unwrap_or(list.versions.len());
    let entries = version.checked_sub(1).and_then(|index| list.versions.get(index));
    let entries =
        entries.ok_or_else(|| ApiError::invalid_value(format!("The list has no version {version}")))?;
    let entries: Vec<_> = entries.iter().map(IpNet::to_string).collect();
    Listing::<String> {
        resource: Resource::PrefixList,
        id_parameter: "PrefixListId",
        set_name: "entrySet",
        id: |cidr| cidr,
        tags: None,
        fields: &[],
        render: &|cidr| Xml::new().text("cidr", cidr),
    }
    .answer(params, &cloud.faults, &entries)
}

pub fn create(cloud: &mut Cloud, mut params: Params) -> ApiResult<Xml> {
    let is_ipv6 = match params.required::<String>("AddressFamily")?.as_str() {
        "IPv4" => false,
        "IPv6" => true,
        other => return Err(ApiError::invalid_value(format!("Invalid value '{other}' for AddressFamily"))),
    };
    let mut list = PrefixList::new(
        resource_id("pl", cloud.prefix_lists.len() as u32),
        params.required("PrefixListName")?,
        is_ipv6,
        params.required("MaxEntries")?,
    );
    list.add_version(cidrs(&mut params, "Entry")?)?;
    params.finish()?;
    let reply = Xml::new().child("prefixList", shape(&list));
    cloud.prefix_lists.push(list);
    Ok(reply)
}

pub fn modify(cloud: &mut Cloud, mut params: Params) -> ApiResult<Xml> {
    let list = find_own(cloud, &params.required::<String>("PrefixListId")?)?;
    if params.required::<usize>("CurrentVersion")? != list.versions.len() {
        return Err(ApiError::new("PrefixListVersionMismatch", "The list has another version"));
    }
    let (added, removed) = (cidrs(&mut params, "AddEntry")?, cidrs(&mut params, "RemoveEntry")?);
    params.finish()?;
    let current = list.versions.last().cloned().unwrap_or_default();
    list.add_version(&(&current | &added) - &removed)?;
    Ok(Xml::new().child("prefixList", shape(list)))
}

pub fn delete(cloud: &mut Cloud, mut params: Params) -> ApiResult<Xml> {
    let list = find_own(cloud, &params.required::<String>("PrefixListId")?)?;
    params.finish()?;
    list.is_deleted = true;
    Ok(Xml::new().child("prefixList", shape(list)))
}

fn cidrs(params: &mut Params, name: &str) -> ApiResult<BTreeSet<IpNet>> {
    Ok(params.each(name, |params, entry| params.required(&format!("{entry}.Cidr")))?.into_iter().collect())
}

fn find<'a>(cloud: &'a Cloud, id: &str) -> ApiResult<&'a PrefixList> {
    let found = cloud.prefix_lists.iter().find(|list| list.id == id && !list.is_deleted);
    found.ok_or_else(|| ApiError::not_found(Resource::PrefixList, id))
}

/// Only the account's own lists can be changed.
fn find_own<'a>(cloud: &'a mut Cloud, id: &str) -> ApiResult<&'a mut PrefixList> {
    let is_own = |list: &&mut PrefixList| list.id == id && !list.is_deleted && list.max_entries.is_some();
    cloud.prefix_lists.iter_mut().find(is_own).ok_or_else(|| ApiError::not_found(Resource::PrefixList, id))
}

fn shape(list: &PrefixList) -> Xml {
    Xml::new()
        .text("prefixListId", &list.id)
        .text("prefixListName", &list.name)
        .text("addressFamily", if list.is_ipv6 { "IPv6" } else { "IPv4" })
        .text("state", if list.is_deleted { "delete-complete" } else { "create-complete" })
        .text("ownerId", if list.max_entries.is_some() { ACCOUNT } else { "AWS" })
        .text_if("maxEntries", list.max_entries)
        .text_if("version", list.max_entries.map(|_| list.versions.len()))
}
