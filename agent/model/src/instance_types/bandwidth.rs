//! A card's IP bandwidth, and which cards share it. EC2 reports only a card's total bandwidth, which includes EFA
//! ("Maximize network bandwidth on Amazon EC2 instances with multiple network cards" in the EC2 User Guide).

use crate::{CardIndex, CardLimits};

/// Returns a card's limits. Unless AWS's guides say otherwise, a card is assumed not to share its baseline bandwidth.
pub fn card_limits_of_type(
    instance_type: &str,
    index: CardIndex,
    slots: u16,
    carries_ip: bool,
    baseline_mbps: u32,
) -> (CardIndex, CardLimits) {
    // Each arm gives the lowest card index in the card's bandwidth group, and the group's Mbit/s. On a p5, four cards
    // form a group. docs/internals/cards.md lists the sources.
    let (group, ip_mbps) = match (instance_type.split('.').next(), index.0) {
        // Cards 1 and 2, 3 and 4, and so on share a NIC. Only the second card of each pair carries IP.
        (Some("p6e-gb200"), card @ 1..) => (card - (card - 1) % 2, 200_000),
        _ if !carries_ip => (index.0, 0),
        (Some("p5" | "p5e"), card) => (card - card % 4, baseline_mbps),
        (Some("p6-b300"), card @ 1..) => (card, 220_000),
        (_, card) => (card, baseline_mbps),
    };
    (index, CardLimits { slots, carries_ip, group: CardIndex(group), ip_mbps })
}

#[cfg(test)]
mod tests {
    use crate::InstanceType;

    #[test]
    fn multi_card_types_have_the_expected_bandwidth_groups_and_total_bandwidth() {
        for (name, groups, gigabits) in [
            ("c6in.32xlarge", 2, 200),
            ("g6e.48xlarge", 4, 400),
            ("p4d.24xlarge", 4, 400),
            ("p5.48xlarge", 8, 800),
            ("p5en.48xlarge", 16, 3200),
            ("p6-b200.48xlarge", 8, 1600),
            ("p6-b300.48xlarge", 17, 3870),
            ("p6e-gb200.36xlarge", 9, 1700),
            ("trn1.32xlarge", 8, 800),
            ("trn2.48xlarge", 16, 3200),
        ] {
            let limits = InstanceType::known(name).unwrap().limits;
            let first_of_each_group = limits.cards.iter().filter(|(index, card)| card.group == **index);
            let total: u32 = first_of_each_group.map(|(_, card)| card.ip_mbps / 1000).sum();
            assert_eq!((limits.groups().len(), total), (groups, gigabits), "{name}");
        }
    }
}
