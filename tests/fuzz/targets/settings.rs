//! Fuzzes the agent's settings, as environment variables, as flags and as a Node's annotations.
#![no_main]

use eniac_config::{Settings, withhold_value};
use eniac_fuzz::Parser::Text;
use eniac_fuzz::{default_flags, dispatch, pairs, parse_flags};
use eniac_model::CardIndex;
use eniac_model::cluster::Values;
use eniac_model::settings::CardRules;
use libfuzzer_sys::{Corpus, fuzz_target};

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(
        input,
        &[("annotations", Text(annotations)), ("flags", Text(flags)), ("variables", Text(variables))],
    )
});

fn variables(text: &str) {
    let settings = match Settings::read(default_flags(), pairs(text)) {
        Ok(settings) => settings,
        Err(problems) => {
            for mut problem in problems {
                withhold_value(&mut problem);
                // A problem must not quote the value of a setting that can hold a secret.
                let private = ["ADDITIONAL_ENI_TAGS is", "AWS_EC2_ENDPOINT is", "CLUSTER_ENDPOINT is"];
                assert!(!private.iter().any(|quoting| problem.cause.starts_with(quoting)));
            }
            return;
        }
    };
    let min_mtu = if settings.node.stack.uses_ipv6() { 1280 } else { 576 };
    assert!([settings.node.eni_mtu, settings.node.pod_mtu].iter().all(|mtu| (min_mtu..=9001).contains(mtu)));
    assert!(settings.node.veth_prefix.len() <= 4);
    assert!(settings.node.excluded_cidrs.ranges.iter().all(|range| *range == range.trunc()));
    // Settings that were accepted at start-up must cause no problem when they are evaluated again at run time.
    assert_eq!(settings.live(&Values::new(), None).problems, []);
}

/// Each line is one argument.
fn flags(text: &str) {
    let Some(flags) = parse_flags(text.lines()) else { return };
    assert!([flags.snat_ports, flags.node_ports].iter().all(|ports| (1..=ports.last).contains(&ports.first)));
    let (settings, _) = Settings::read_with_mistakes(flags, Values::new());
    assert_within_bounds(&settings.live(&Values::new(), None).cards);
}

fn annotations(text: &str) {
    let settings = Settings::read(default_flags(), Values::new()).unwrap();
    let live = settings.live(&pairs(text), None);
    assert_within_bounds(&live.cards);

    // When an annotation becomes invalid, the card rule from its last valid value must stay in force.
    let names =
        ["placement", "reserved-cards", "card-budgets", "card-ingress-budgets", "stripe-cidrs", "xdp-guard"];
    let mistakes = names.map(|name| (format!("eniac.io/{name}"), "?".into()));
    let later = settings.live(&mistakes.into(), Some(&live.cards));
    assert_eq!((later.cards, later.problems.len()), (live.cards, names.len()));
}

fn assert_within_bounds(rules: &CardRules) {
    assert!(rules.reserved_cards.iter().all(|card| card.0 <= 255));
    let rates =
        (0..=255).map(CardIndex).flat_map(|card| [rules.egress_budget(card), rules.ingress_budget(card)]);
    // A budget is from 1 Mbit/s to 10 Tbit/s.
    assert!(rates.flatten().all(|rate| (1_000_000..=10_000_000_000_000).contains(&rate)));
    let ranges = &rules.stripe_cidrs.ranges;
    assert!(ranges.len() <= 1024 && ranges.is_sorted_by(|a, b| a.broadcast() < b.network()));
}
