//! aws-node's checkpoints: `ipam.json` for card 0, and `ipam-nic-N.json` beside it for each other card.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use eniac_linux::files;
use eniac_model::CardIndex;
use eniac_model::veth::{self, VethOwner, nic_number};
use serde::{Deserialize, Serialize};

use crate::names::NETWORK_NAME;

const VERSION: &str = "vpc-cni-ipam/1";
const WRITER: &str = "eniac";
/// The size limit of a checkpoint. An entry takes about 300 bytes.
const MAX_MIB: u64 = 4;
/// The interface name in aws-node's oldest entries.
const UNKNOWN: &str = "unknown";

#[derive(Serialize, Deserialize)]
struct File<'a> {
    version: String,
    /// Marks a file as written by eniac. aws-node neither reads nor writes this field.
    #[serde(default)]
    writer: String,
    allocations: Option<Vec<Cow<'a, Allocation>>>,
}

/// One entry of aws-node's checkpoint: an address, and the sandbox that has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Allocation {
    network_name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    if_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    ipv4: Option<Ipv4Addr>,
    #[serde(skip_serializing_if = "String::is_empty")]
    ipv6: String,
    /// Nanoseconds since 1970.
    allocation_timestamp: i64,
    metadata: Metadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Metadata {
    #[serde(rename = "k8sPodNamespace", skip_serializing_if = "String::is_empty")]
    namespace: String,
    #[serde(rename = "k8sPodName", skip_serializing_if = "String::is_empty")]
    name: String,
    interfaces_count: u32,
}

impl Metadata {
    /// Returns which of the pod's interfaces, counted from 0, has the host veth named `link`.
    fn number_of(&self, link: &str) -> Option<u8> {
        (0..=u8::MAX).find(|number| link.ends_with(&veth::nic_name("", &self.namespace, &self.name, *number)))
    }
}

impl Allocation {
    /// Builds the entry for `address`, which is routed to the veth named `link`. Without an `owner`, the entry only
    /// keeps aws-node from giving the address to another pod.
    pub fn new(address: IpAddr, link: &str, owner: Option<VethOwner>, now: jiff::Timestamp) -> Self {
        let unknown_owner =
            || VethOwner { container_id: link.into(), interface: UNKNOWN.into(), ..VethOwner::default() };
        let owner = owner.unwrap_or_else(unknown_owner);
        let (namespace, name) = owner.pod.split_once('/').unwrap_or_default();
        let named = Metadata { namespace: namespace.into(), name: name.into(), interfaces_count: 1 };
        // aws-node drops an entry if no link matches the pod's name (`validateAllocationByPodVethExistence` in
        // pkg/ipamd/datastore/data_store.go). A name that was truncated to fit the veth alias would not match, so it is
        // left out.
        let metadata = if named.number_of(link).is_some() {
            named
        } else {
            Metadata { interfaces_count: 1, ..Metadata::default() }
        };
        Self {
            network_name: NETWORK_NAME.into(),
            container_id: owner.container_id,
            if_name: owner.interface,
            ipv4: if let IpAddr::V4(address) = address { Some(address) } else { None },
            ipv6: if address.is_ipv6() { address.to_string() } else { String::new() },
            allocation_timestamp: now.as_nanosecond().try_into().unwrap_or(i64::MAX),
            metadata,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.ipv4.map(IpAddr::V4).or_else(|| self.ipv6.parse().ok())
    }

    /// Returns the owner of `link`, the veth to which this entry's address is routed. Returns `None` if the veth now
    /// belongs to another pod.
    pub fn owner_of_link(&self, link: &str) -> Option<VethOwner> {
        let Metadata { namespace, name, .. } = &self.metadata;
        let is_word =
            |text: &str| (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
        let interface = if self.if_name == UNKNOWN { "eth0" } else { &self.if_name };
        let number = if name.is_empty() { 0 } else { self.metadata.number_of(link)? };
        let first = VethOwner {
            container_id: self.container_id.clone(),
            interface: interface.into(),
            pod: if name.is_empty() { String::new() } else { format!("{namespace}/{name}") },
            multi_nic: self.metadata.interfaces_count > 1,
            ..VethOwner::default()
        };
        if !is_word(&self.container_id) || !is_word(interface) || self.container_id == link {
            return None;
        }
        Some(if number == 0 { first } else { first.of_nic(number) })
    }
}

/// Returns the path of a card's checkpoint. `first` is the path of card 0's checkpoint.
fn path_of(first: &Path, card: CardIndex) -> PathBuf {
    let stem = first.file_stem().unwrap_or_default().display();
    if card.0 == 0 { first.into() } else { first.with_file_name(format!("{stem}-nic-{card}.json")) }
}

/// Returns the checkpoints that exist. `first` is the path of card 0's checkpoint.
pub fn paths(first: &Path) -> impl Iterator<Item = PathBuf> {
    (0..256).map(|card| path_of(first, CardIndex(card))).filter(|path| path.exists())
}

/// Returns when aws-node wrote the file, or `None` if the file is missing or eniac wrote it.
pub fn written_by_aws_node(path: &Path) -> Option<SystemTime> {
    if parse(path).is_ok_and(|file| file.writer == WRITER) {
        return None;
    }
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

/// Returns a checkpoint's entries. The error says what is wrong with the file.
pub fn read(path: &Path) -> Result<Vec<Allocation>, String> {
    Ok(parse(path)?.allocations.into_iter().flatten().map(Cow::into_owned).collect())
}

fn parse(path: &Path) -> Result<File<'static>, String> {
    let bytes = files::read(path, MAX_MIB).map_err(|error| error.to_string())?;
    let file: File<'_> = serde_json::from_slice(&bytes).map_err(|error| error.to_string())?;
    if file.version != VERSION {
        return Err(format!("it has version {:?}, not {VERSION}", file.version));
    }
    Ok(file)
}

/// Replaces the checkpoints of all cards, since the files that aws-node last wrote are out of date.
pub fn write<'a>(
    first: &Path,
    allocations: impl Iterator<Item = &'a (CardIndex, Allocation)> + Clone,
) -> io::Result<()> {
    let mut extra_nics = BTreeMap::<&str, u32>::new();
    for (_, allocation) in allocations.clone().filter(|(_, allocation)| nic_number(&allocation.if_name) > 0) {
        *extra_nics.entry(&allocation.container_id).or_default() += 1;
    }
    // Every interface of a multi-NIC pod is listed under the name of the pod's first interface.
    let mut multi_nic_pods = BTreeMap::new();
    for (_, Allocation { container_id, if_name, .. }) in allocations.clone() {
        if let Some(extra) = extra_nics.get(container_id.as_str()).filter(|_| nic_number(if_name) == 0) {
            multi_nic_pods.insert(container_id, (extra + 1, if_name));
        }
    }
    let mut cards = BTreeMap::from([(CardIndex(0), Vec::new())]);
    for (card, allocation) in allocations {
        let mut allocation = Cow::Borrowed(allocation);
        if let Some((count, first_name)) = multi_nic_pods.get(&allocation.container_id) {
            allocation.to_mut().metadata.interfaces_count = *count;
            allocation.to_mut().if_name.clone_from(first_name);
        }
        cards.entry(*card).or_default().push(allocation);
    }
    let current: Vec<_> = cards.keys().map(|card| path_of(first, *card)).collect();
    for (path, allocations) in current.iter().zip(cards.into_values()) {
        let file = File { version: VERSION.into(), writer: WRITER.into(), allocations: Some(allocations) };
        files::replace(path, &serde_json::to_vec(&file)?, 0o600)?;
    }
    paths(first).filter(|path| !current.contains(path)).try_for_each(fs::remove_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINK: &str = "eni0d7763386da";
    const ENTRY: &str = r#"{"networkName":"aws-cni","containerID":"9f2c","ifName":"eth0","ipv4":"10.0.1.23","allocationTimestamp":1790000000000000000,"metadata":{"k8sPodNamespace":"default","k8sPodName":"web-0","interfacesCount":1}}"#;

    #[test]
    fn an_entry_converts_to_a_veth_owner_and_back() {
        let owner = serde_json::from_str::<Allocation>(ENTRY).unwrap().owner_of_link(LINK);
        assert_eq!(owner.as_ref().unwrap().alias(), "eniac/1 9f2c eth0 default/web-0");
        let now = jiff::Timestamp::from_second(1_790_000_000).unwrap();
        assert_eq!(
            serde_json::to_string(&Allocation::new([10, 0, 1, 23].into(), LINK, owner, now)).unwrap(),
            ENTRY
        );
    }

    #[test]
    fn an_entry_owns_only_the_link_of_its_own_pod() {
        let owner =
            |entry: &str, link| serde_json::from_str::<Allocation>(entry).unwrap().owner_of_link(link);
        assert_eq!(owner(ENTRY, "eni68caf03a5f4"), None);
        assert_eq!(owner(&ENTRY.replace("9f2c", "9f 2c"), LINK), None);
        let oldest = r#"{"networkName":"_migrated-from-cri","containerID":"9f2c","ifName":"unknown","ipv4":"10.0.1.23"}"#;
        assert_eq!(owner(oldest, LINK).unwrap().alias(), "eniac/1 9f2c eth0 ");
    }

    #[test]
    fn a_pod_name_that_matches_no_link_is_left_out() {
        let owner =
            VethOwner { container_id: "9f2c".into(), pod: "default/web".into(), ..VethOwner::default() };
        let entry = Allocation::new([10, 0, 1, 23].into(), LINK, Some(owner), jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(entry.metadata, Metadata { interfaces_count: 1, ..Metadata::default() });
    }

    #[test]
    fn writing_replaces_every_cards_file() {
        let folder = tempfile::tempdir().unwrap();
        let first = folder.path().join("ipam.json");
        write(&first, [(CardIndex(3), Allocation::default())].iter()).unwrap();
        write(&first, [(CardIndex(7), Allocation::default())].iter()).unwrap();
        let found: Vec<_> = paths(&first).map(|path| (read(&path).unwrap().len(), path)).collect();
        assert_eq!(found, [(0, first.clone()), (1, folder.path().join("ipam-nic-7.json"))]);

        fs::write(&first, r#"{"version":"vpc-cni-ipam/2","allocations":null}"#).unwrap();
        assert!(read(&first).unwrap_err().contains("vpc-cni-ipam/2"));
    }
}
