//! The maps `policy_rules`, `policy_peers` and `policy_names`.

use aya::Pod as Plain;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{HashMap, MapData, MapError};
use eniac_common::{Address, Decision, PeerKey, RuleKey, RuleName};
use eniac_linux::{Context, Error};
use eniac_model::datapath::{PolicyChanges, RuleLabel};
use ipnet::IpNet;

use crate::pins::Pins;

pub(super) struct RuleMaps {
    rules: LpmTrie<MapData, RuleKey, Decision>,
    peers: LpmTrie<MapData, PeerKey, u32>,
    names: HashMap<MapData, u32, RuleName>,
}

impl RuleMaps {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            rules: pins.open_as("policy_rules")?,
            peers: pins.open_as("policy_peers")?,
            names: pins.open_as("policy_names")?,
        })
    }

    /// Writes the names, the rules and the peers, in that order.
    pub fn add(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        for (id, RuleLabel { policy, rule }) in &changes.names {
            // A rule is enforced without its name too, so a full map is no reason to fail.
            let _ = self.names.insert(id, RuleName::new(policy, rule), 0);
        }
        for (prefix, decision) in &changes.rules {
            self.rules
                .insert(&Key::new(prefix.length, prefix.key), decision, 0)
                .context("write the map policy_rules")?;
        }
        for (range, class) in &changes.peers {
            let key = peer_key(changes.peer_table, *range);
            let written = match class {
                Some(class) => self.peers.insert(&key, class, 0),
                None => ignore_missing(self.peers.remove(&key)),
            };
            written.context("write the map policy_peers")?;
        }
        Ok(())
    }

    pub fn remove(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        for prefix in &changes.removed_rules {
            let removed = self.rules.remove(&Key::new(prefix.length, prefix.key));
            ignore_missing(removed).context("remove from the map policy_rules")?;
        }
        for id in &changes.removed_names {
            ignore_missing(self.names.remove(id)).context("remove from the map policy_names")?;
        }
        Ok(())
    }

    /// Removes every entry whose id is below `first_kept`.
    pub fn remove_below(&mut self, first_kept: u32) -> Result<(), Error> {
        remove_where(&mut self.rules, |key| key.rule_set < first_kept)
            .context("remove from the map policy_rules")?;
        remove_where(&mut self.peers, |key| key.table < first_kept)
            .context("remove from the map policy_peers")?;
        let ids: Vec<_> = self.names.keys().collect::<Result<_, _>>().context("read the map policy_names")?;
        let mut old = ids.iter().filter(|id| **id < first_kept);
        old.try_for_each(|id| ignore_missing(self.names.remove(id)))
            .context("remove from the map policy_names")
    }
}

fn peer_key(table: u32, range: IpNet) -> Key<PeerKey> {
    let free_bits = u32::from(range.max_prefix_len() - range.prefix_len());
    let family = if range.addr().is_ipv4() { 4 } else { 6 };
    Key::new(PeerKey::BITS - free_bits, PeerKey { table, family, address: Address::from(range.network()) })
}

fn remove_where<K: Plain, V: Plain>(
    map: &mut LpmTrie<MapData, K, V>,
    is_chosen: impl Fn(&K) -> bool,
) -> Result<(), MapError> {
    let chosen = map.keys().filter(|key| key.as_ref().map_or(true, |key| is_chosen(&key.data())));
    let chosen: Vec<_> = chosen.collect::<Result<_, _>>()?;
    chosen.iter().try_for_each(|key| ignore_missing(map.remove(key)))
}

/// An operator may have removed the entry, or a full map may have refused it.
fn ignore_missing(removed: Result<(), MapError>) -> Result<(), MapError> {
    match removed {
        Err(MapError::SyscallError(error)) if error.io_error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        Err(MapError::KeyNotFound) => Ok(()),
        other => other,
    }
}
