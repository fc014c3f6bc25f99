//! Keeps aws-node's checkpoints current. If aws-node returns without a hand-back, the checkpoints keep it from giving a
//! running pod's address to another pod.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use eniac_model::veth::VethOwner;
use eniac_model::{CardIndex, EniId, Lease, Problem};

use crate::checkpoints::{self, Allocation};

pub struct LeaseWriter {
    path: PathBuf,
    /// An entry is kept for as long as its lease, because building thousands of them again would slow the next ADD.
    entries: BTreeMap<Ipv4Addr, Entry>,
    /// Whether the files hold `entries`.
    is_written: bool,
}

struct Entry {
    lease: Lease,
    allocation: (CardIndex, Allocation),
}

impl LeaseWriter {
    /// `path` is the path of card 0's checkpoint.
    pub fn new(path: PathBuf) -> Self {
        Self { path, entries: BTreeMap::new(), is_written: false }
    }

    /// Writes the checkpoints if the leases have changed. aws-node does not list branch pods there.
    pub fn write(
        &mut self,
        leases: &BTreeMap<Ipv4Addr, Lease>,
        card_of: impl Fn(&EniId) -> Option<CardIndex>,
    ) -> Result<(), Problem> {
        let card = |lease: &Lease| lease.eni.as_ref().and_then(&card_of).unwrap_or(CardIndex(0));
        self.entries.retain(|key, entry| {
            let is_current =
                leases.get(key) == Some(&entry.lease) && card(&entry.lease) == entry.allocation.0;
            self.is_written &= is_current;
            is_current
        });
        for (key, lease) in leases.iter().filter(|(_, lease)| lease.branch.is_none()) {
            self.entries.entry(*key).or_insert_with(|| {
                self.is_written = false;
                let owner = Some(VethOwner::of_lease(*key, lease));
                let allocation =
                    Allocation::new(lease.main_address(*key), &lease.veth, owner, jiff::Timestamp::now());
                Entry { lease: lease.clone(), allocation: (card(lease), allocation) }
            });
        }
        if self.is_written {
            return Ok(());
        }
        let allocations = self.entries.values().map(|entry| &entry.allocation);
        checkpoints::write(&self.path, allocations).map_err(|error| {
            let path = self.path.display();
            let cause = format!(
                "{path}, which aws-node and its network policy agent read, cannot be written: {error}"
            );
            Problem::new(cause, "Make that folder writable.")
        })?;
        self.is_written = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_files_follow_the_leases_and_are_written_only_after_a_change() {
        let folder = tempfile::tempdir().unwrap();
        let first = folder.path().join("ipam.json");
        let mut writer = LeaseWriter::new(first.clone());
        let lease = |name| Lease { eni: Some(EniId("eni-1".into())), ..Lease::placeholder(name) };
        let mut leases = BTreeMap::from([(Ipv4Addr::from(1), lease("web"))]);
        let mut write = |leases: &_, card| {
            writer.write(leases, |_| Some(CardIndex(card))).unwrap();
            checkpoints::paths(&first).map(|path| checkpoints::read(&path).unwrap()).collect::<Vec<_>>()
        };

        let web = write(&leases, 0)[0][0].clone();
        fs::remove_file(&first).unwrap();
        assert!(write(&leases, 0).is_empty());

        leases.insert(Ipv4Addr::from(2), lease("db"));
        let both = write(&leases, 0).remove(0);
        assert_eq!((both.len(), &both[0]), (2, &web));
        assert_eq!(write(&leases, 3).iter().map(Vec::len).collect::<Vec<_>>(), [0, 2]);
        assert_eq!(write(&BTreeMap::new(), 3), [[]]);
    }
}
