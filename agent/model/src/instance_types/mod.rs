//! The instance types known at build time. eniac uses this table when it cannot ask EC2.

mod bandwidth;

pub use self::bandwidth::card_limits_of_type;
use crate::{CardIndex, Cards, Limits};

const TABLE: &str = concat!(include_str!("table.tsv"), include_str!("unlisted.tsv"));
/// The number of cards that the datapath's maps can hold.
const MAX_CARDS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstanceType {
    pub name: &'static str,
    /// The number of vCPUs, or 0 if it is not known.
    pub vcpus: u32,
    pub limits: Limits,
    /// The cards that can have an EFA.
    pub efa_cards: Cards,
}

impl InstanceType {
    pub fn known(name: &str) -> Option<Self> {
        rows().find(|row| row.0 == name).and_then(|(name, columns)| Self::parse(name, columns))
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        rows().map(|(name, _)| name)
    }

    /// Parses the columns that follow the name in a row of the table. The header of table.tsv describes them.
    pub fn parse(name: &'static str, columns: &str) -> Option<Self> {
        let mut columns = columns.split('\t');
        let mut next = || columns.next();
        let (vcpus, addresses, hypervisor, runs, efas) = (next()?, next()?, next()?, next()?, next()?);
        let mut cards = Vec::new();
        // A run is a series of equal cards: `4x2e@100` is 4 cards of 2 slots, without IP, at 100 Mbit/s each.
        for run in runs.split(',') {
            let (count, card) = run.split_once('x').unwrap_or(("1", run));
            let (slots, mbps) = card.split_once('@').unwrap_or((card, "0"));
            let card = (slots.trim_end_matches('e').parse().ok()?, !slots.ends_with('e'), mbps.parse().ok()?);
            let count = count.parse().ok().filter(|count| *count <= MAX_CARDS - cards.len())?;
            cards.extend(std::iter::repeat_n(card, count));
        }
        let card = |(index, (slots, carries_ip, mbps))| {
            card_limits_of_type(name, CardIndex(index), slots, carries_ip, mbps)
        };
        let limits = Limits {
            addresses_per_eni: addresses.parse().ok()?,
            is_nitro: hypervisor == "nitro",
            has_ena_express: next() == Some("express"),
            takes_trunk: takes_trunk(name, hypervisor == "nitro"),
            cards: (0..).zip(cards).map(card).collect(),
        };
        let index =
            |text: &str| text.parse().ok().filter(|index| limits.cards.contains_key(&CardIndex(*index)));
        let efa_cards = match efas.split_once("..") {
            Some((first, last)) => (index(first)?..=index(last)?).map(CardIndex).collect(),
            None => Cards::new(),
        };
        Some(Self { name, vcpus: vcpus.parse().ok()?, limits, efa_cards })
    }
}

/// Whether the type supports a trunk ENI. EC2's API does not report this, so the exceptions among Nitro types are taken
/// from the list in AWS's resource controller (pkg/aws/vpc/limits.go).
pub fn takes_trunk(instance_type: &str, is_nitro: bool) -> bool {
    let family = instance_type.split('.').next().unwrap_or_default();
    is_nitro && !["t3", "t3a", "t4g", "u-6tb1"].contains(&family) && instance_type != "i4i.large"
}

fn rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    TABLE.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('\t'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn known_limits(name: &str) -> Option<Limits> {
        InstanceType::known(name).map(|known| known.limits)
    }

    #[test]
    fn every_row_parses() {
        let names: Vec<_> = InstanceType::names().collect();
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
    fn the_table_says_which_cards_carry_ip() {
        let cards = known_limits("p7-rubin.48xlarge").unwrap().cards;
        let with_ip: Vec<_> =
            cards.iter().filter(|(_, card)| card.carries_ip).map(|(index, _)| index.0).collect();
        assert_eq!(with_ip, [0, 9]);
    }

    #[test]
    fn the_cards_that_take_an_efa_are_known() {
        let efa_cards = |name| InstanceType::known(name).unwrap().efa_cards;
        assert_eq!(efa_cards("p6-b300.48xlarge"), (1..=16).map(CardIndex).collect());
        assert_eq!(efa_cards("i7ie.48xlarge"), Cards::from([CardIndex(0)]));
        assert_eq!(efa_cards("m5.large"), Cards::new());
    }

    #[test]
    fn a_row_names_only_cards_that_can_exist() {
        let parses = |cards_and_efas| InstanceType::parse("a.b", &format!("4\t50\tnitro\t{cards_and_efas}"));
        assert_eq!(parses("255x2,1\t0..255").unwrap().efa_cards.len(), 256);
        for wrong in ["256x2,1\t-", "99999999999x2\t-", "2x2\t0..2"] {
            assert_eq!(parses(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn burstable_and_xen_types_take_no_trunk() {
        let takes_trunk = |name| known_limits(name).unwrap().takes_trunk;
        assert_eq!(
            ["t2.large", "t3.large", "t3a.nano", "t4g.small", "c4.large"].map(takes_trunk),
            [false; 5]
        );
        assert_eq!(["m5.large", "trn1.32xlarge", "p5.48xlarge"].map(takes_trunk), [true; 3]);
    }

    #[test]
    fn the_start_of_a_type_name_matches_no_type() {
        assert_eq!(known_limits("p5"), None);
    }
}
