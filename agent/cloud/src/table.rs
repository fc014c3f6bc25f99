//! The limits of the instance types known at build time, for when EC2 cannot be asked.

use eniac_ipam::{CardIndex, Limits};

use crate::bandwidth;

const TABLE: &str = include_str!("instance_types.tsv");

pub fn known_limits(instance_type: &str) -> Option<Limits> {
    parse(instance_type, TABLE.lines().find_map(|line| line.strip_prefix(instance_type)?.strip_prefix('\t'))?)
}

fn parse(instance_type: &str, columns: &str) -> Option<Limits> {
    let mut columns = columns.split('\t');
    let (addresses, hypervisor, runs) = (columns.next()?, columns.next()?, columns.next()?);
    let mut cards = Vec::new();
    for run in runs.split(',') {
        let (count, card) = run.split_once('x').unwrap_or(("1", run));
        let (slots, mbps) = card.split_once('@').unwrap_or((card, "0"));
        let card = (slots.trim_end_matches('e').parse().ok()?, !slots.ends_with('e'), mbps.parse().ok()?);
        cards.extend(std::iter::repeat_n(card, count.parse().ok()?));
    }
    let card = |(index, (slots, carries_ip, mbps))| {
        bandwidth::card(instance_type, CardIndex(index), slots, carries_ip, mbps)
    };
    Some(Limits {
        addresses_per_eni: addresses.parse().ok()?,
        is_nitro: hypervisor == "nitro",
        has_ena_express: columns.next() == Some("express"),
        cards: (0..).zip(cards).map(card).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        let names: Vec<_> =
            TABLE.lines().filter(|line| !line.starts_with('#')).flat_map(|l| l.split('\t').next()).collect();
        assert!(names.len() > 1000);
        for name in names {
            assert!(known_limits(name).is_some_and(|limits| !limits.cards.is_empty()), "{name}");
        }
    }

    #[test]
    fn a_p5_has_32_cards_of_2_slots() {
        let limits = known_limits("p5.48xlarge").unwrap();
        assert_eq!((limits.addresses_per_eni, limits.cards.len()), (50, 32));
        assert!(limits.cards.values().all(|card| card.slots == 2 && card.carries_ip));
        assert!(limits.has_ena_express && !known_limits("p4d.24xlarge").unwrap().has_ena_express);
    }

    #[test]
    fn cards_without_ip_are_told_apart() {
        let cards = known_limits("p7-rubin.48xlarge").unwrap().cards;
        let with_ip: Vec<_> =
            cards.iter().filter(|(_, card)| card.carries_ip).map(|(index, _)| index.0).collect();
        assert_eq!(with_ip, [0, 9]);
    }

    #[test]
    fn a_name_must_match_whole() {
        assert_eq!(known_limits("p5"), None);
    }
}
