//! What the plugin and the agent read from the runtime, from a veth and from each other.
#![no_main]

mod environment;
#[path = "../../../agent/cni/src/plugin/error.rs"]
mod error;
#[path = "../../../agent/cni/src/plugin/input.rs"]
mod input;
#[path = "../../../agent/cni/src/plugin/output.rs"]
mod output;
mod stand_ins;

use eniac_cni::annotations::{self, CardUse};
use eniac_cni::branch::{Branch, HIGHEST_VLAN};
use eniac_cni::protocol::{Envelope, Response};
use eniac_cni::text::printable;
use eniac_cni::veth::Claim;
use eniac_fuzz::Parser::{Bytes, Text};
use eniac_fuzz::{assert_survives_json, dispatch, pairs};
use input::{Command, Config, Target};
use libfuzzer_sys::{Corpus, fuzz_target};
use {stand_ins as netlink, stand_ins as wiring};

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(
        input,
        &[
            ("alias", Text(alias)),
            ("annotations", Text(annotations)),
            ("branch", Text(branch)),
            ("call", Bytes(call)),
            ("message", Bytes(message)),
        ],
    )
});

fn alias(text: &str) {
    // The kernel keeps none that is longer.
    if let Some(claim) = Claim::from_alias(text).filter(|_| text.len() <= 254) {
        assert_survives_json(&claim);
        // One that was written by hand may be too terse to be written again in that room.
        if claim.alias().len() < 250 && printable(text) == text {
            assert_eq!(Claim::from_alias(&claim.alias()), Some(claim));
        }
    }
}

/// Only the pod's name may be cut short.
fn assert_survives_alias(claim: &Claim) {
    let alias = claim.alias();
    let read = Claim::from_alias(&alias).unwrap();
    assert!(alias.len() <= 254 && printable(&claim.pod).starts_with(&read.pod));
    assert_eq!(&Claim { pod: claim.pod.clone(), ..read }, claim);
}

fn annotations(text: &str) {
    let annotations = pairs(text);
    annotations::opt_out_of_cache(&annotations);
    let Ok(asked) = CardUse::read(&annotations) else { return };
    assert!(!(asked.striped && asked.multi_nic));
    if let Some(cards) = asked.place.cards {
        assert!(cards.last().is_some_and(|card| *card <= 255));
        let listed: Vec<_> = cards.iter().map(u16::to_string).collect();
        assert_eq!(annotations::cards(&listed.join(",")), Ok(cards));
    }
}

fn branch(text: &str) {
    let Ok(branch) = Branch::from_annotation(text, text.len().is_multiple_of(2)) else { return };
    assert!((1..=HIGHEST_VLAN).contains(&branch.vlan) && branch.gateway < branch.address);
    assert_survives_json(&branch);
    assert_survives_alias(&Claim {
        container_id: "c".repeat(128),
        interface: "i".repeat(15),
        uncached: true,
        striped: true,
        branch: Some(Branch { ipv6: None, ipv6_alone: branch.ipv6.is_some(), ..branch }),
        ..Claim::default()
    });
}

/// A line for each variable, and then the config.
fn call(bytes: &[u8]) {
    let mut lines = bytes.splitn(environment::NAMES.len() + 1, |byte| *byte == b'\n');
    environment::set(&mut lines);
    let Ok(config) = Config::read(lines.next().unwrap_or_default()) else { return };
    let _ = Command::from_env().and_then(|command| command.check_version(config.version));
    let _ = (config.valid_attachments(), CardUse::read(&config.annotations));
    assert!(config.mtu().ok().is_none_or(|mtu| (576..=9001).contains(&mtu)));
    config.previous.as_ref().map(output::addresses_in);

    let Ok(target) = Target::from_env(&config) else { return };
    assert_eq!(target.number(), 0);
    for target in [target.nic(255), target.strict(), target.clone()] {
        assert!(target.veth.len() <= 15);
        assert_survives_alias(&target.claim);
    }
    // CHECK finds in the result what ADD put there, whatever the plugins before had.
    let address = [10, 0, 0, 7].into();
    let result = output::added(&config, &[(&target, wiring::Veth::of(&target), vec![address])]);
    assert_eq!(output::addresses_in(result.as_object().unwrap()).get(&(0, false)), Some(&address));
}

fn message(line: &[u8]) {
    if let Ok(envelope) = serde_json::from_slice::<Envelope>(line) {
        assert_survives_json(&envelope);
    }
    match serde_json::from_slice(line) {
        // Any JSON, and serde_json rounds long fractions.
        Ok(Response::Status(_)) | Err(_) => {}
        Ok(response) => {
            assert_survives_json(&response);
            if let Ok(addresses) = response.addresses() {
                assert_eq!(Response::from(addresses.clone()).addresses(), Ok(addresses));
            }
        }
    }
}
