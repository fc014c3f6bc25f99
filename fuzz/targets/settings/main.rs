//! The agent's settings, as variables, as flags and as a Node's annotations.
#![no_main]

extern crate self as eniac_cloud;
extern crate self as eniac_kernel;

mod command_line;
#[path = "../../../agent/eniac/src/settings/mod.rs"]
mod settings;
mod stand_ins;
#[path = "../../../agent/eniac/src/tables.rs"]
mod tables;

use eniac_fuzz::Parser::Text;
use eniac_fuzz::{dispatch, pairs};
use eniac_ipam::CardIndex;
use libfuzzer_sys::{Corpus, fuzz_target};
use settings::{CardRules, Settings, Values};
use stand_ins::{AttachMode, EnaExpress, Snat, cpu_count};

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(
        input,
        &[("annotations", Text(annotations)), ("flags", Text(flags)), ("variables", Text(variables))],
    )
});

fn variables(text: &str) {
    let settings = match Settings::read(command_line::defaults(), pairs(text)) {
        Ok(settings) => settings,
        Err(problems) => {
            for mut problem in problems {
                settings::withhold_value(&mut problem);
                let private = ["ADDITIONAL_ENI_TAGS is", "AWS_EC2_ENDPOINT is", "CLUSTER_ENDPOINT is"];
                assert!(!private.iter().any(|quoting| problem.cause.starts_with(quoting)));
            }
            return;
        }
    };
    let least_mtu = if settings.stack.uses_ipv6() { 1280 } else { 576 };
    assert!([settings.eni_mtu, settings.pod_mtu].iter().all(|mtu| (least_mtu..=9001).contains(mtu)));
    assert!(settings.veth_prefix.len() <= 4);
    assert!(settings.excluded_cidrs.iter().all(|range| *range == range.trunc()));
    // What passed at the start cannot be a mistake later.
    assert_eq!(settings.live(&Values::new()).1, []);
}

/// One on each line.
fn flags(text: &str) {
    let Some(flags) = command_line::parse(text.lines()) else { return };
    assert!([flags.snat_ports, flags.node_ports].iter().all(|it| (1..=it.last).contains(&it.first)));
    assert_within_bounds(&flags.cards.rules);
    let _ = Settings::read(flags, Values::new());
}

fn annotations(text: &str) {
    let mut settings = Settings::read(command_line::defaults(), Values::new()).unwrap();
    let (live, _) = settings.live(&pairs(text));
    assert_within_bounds(&live.cards);

    // A slip must not lift a rule.
    settings.last_card_rules = live.cards.clone();
    let names =
        ["placement", "reserved-cards", "card-budgets", "card-ingress-budgets", "stripe-cidrs", "xdp-guard"];
    let (later, problems) = settings.live(&names.map(|name| (format!("eniac.io/{name}"), "?".into())).into());
    assert_eq!((later.cards, problems.len()), (live.cards, names.len()));
}

fn assert_within_bounds(rules: &CardRules) {
    assert!(rules.reserved_cards.iter().all(|card| card.0 <= 255));
    let rates = (0..=255).map(CardIndex).flat_map(|it| [rules.egress_budget(it), rules.ingress_budget(it)]);
    assert!(rates.flatten().all(|rate| (1_000_000..=10_000_000_000_000).contains(&rate)));
    let ranges = &rules.stripe_cidrs.0;
    assert!(ranges.len() <= 1024 && ranges.is_sorted_by(|a, b| a.broadcast() < b.network()));
}
