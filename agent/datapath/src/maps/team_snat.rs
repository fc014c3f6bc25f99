//! The map `team_snat`, which has the destinations for which each team's pods get the node's SNAT.

use std::collections::HashSet;

use aya::maps::MapData;
use aya::maps::lpm_trie::{Key, LpmTrie};
use eniac_common::TeamDestination;
use eniac_linux::{Context, Error};
use eniac_model::datapath::DesiredState;
use ipnet::Ipv4Net;

use crate::pins::Pins;

/// A pool's number, and one of its ranges.
pub type TeamRange = (u64, Ipv4Net);

pub struct TeamSnatMap {
    map: LpmTrie<MapData, TeamDestination, u32>,
    written: Option<HashSet<TeamRange>>,
}

impl TeamSnatMap {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self { map: pins.open_as("team_snat")?, written: None })
    }

    pub fn read(&self) -> Result<Vec<TeamRange>, Error> {
        let keys: Vec<_> = self.map.keys().collect::<Result<_, _>>().context("read the map team_snat")?;
        let range = |key: Key<TeamDestination>| {
            let TeamDestination { pool, destination } = key.data();
            let length = key.prefix_len().checked_sub(TeamDestination::POOL_BITS)?;
            Some((u64::from_ne_bytes(pool), Ipv4Net::new(destination.into(), length as u8).ok()?))
        };
        Ok(keys.into_iter().filter_map(range).collect())
    }

    /// With `keeps_others`, no range is removed.
    pub fn sync(&mut self, desired: &DesiredState<'_>, keeps_others: bool) -> Result<(), Error> {
        let of_teams = desired.teams.iter();
        let ranges: HashSet<TeamRange> =
            of_teams.flat_map(|(team, ranges)| ranges.iter().map(|range| (team.number(), *range))).collect();
        if self.written.as_ref() == Some(&ranges) {
            return Ok(());
        }
        self.written = None;
        for range in &ranges {
            self.map.insert(&key_of(*range), 0, 0).context("write the map team_snat")?;
        }
        if !keeps_others {
            for range in self.read()?.into_iter().filter(|range| !ranges.contains(range)) {
                self.map.remove(&key_of(range)).context("remove from the map team_snat")?;
            }
            self.written = Some(ranges);
        }
        Ok(())
    }
}

fn key_of((pool, range): TeamRange) -> Key<TeamDestination> {
    let data = TeamDestination { pool: pool.to_ne_bytes(), destination: range.network().octets() };
    Key::new(TeamDestination::POOL_BITS + u32::from(range.prefix_len()), data)
}
