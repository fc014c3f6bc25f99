//! Fuzzes what the plugin and the agent read from the runtime, from a veth alias and from each other.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use eniac_cni::input::{Command, Config, Environment, Target};
use eniac_cni::output;
use eniac_cni::wiring::Veth;
use eniac_fuzz::Parser::{Bytes, Text};
use eniac_fuzz::{assert_survives_json, dispatch, pairs};
use eniac_linux::netlink::Link;
use eniac_model::Mac;
use eniac_model::annotations::{self, CardRequest};
use eniac_model::branch::{BranchEni, MAX_VLAN};
use eniac_model::protocol::{Envelope, Response};
use eniac_model::text::printable;
use eniac_model::veth::VethOwner;
use libfuzzer_sys::{Corpus, fuzz_target};

const VARIABLES: [&str; 5] = ["CNI_COMMAND", "CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS", "CNI_ARGS"];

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
    // The kernel stores no alias of more than 254 bytes.
    if let Some(owner) = VethOwner::from_alias(text).filter(|_| text.len() <= 254) {
        assert_survives_json(&owner);
        // A hand-written alias may grow when eniac writes it again, and then be truncated at that limit. Such an alias
        // is skipped, as is one with unprintable characters.
        if owner.alias().len() < 250 && printable(text) == text {
            assert_eq!(VethOwner::from_alias(&owner.alias()), Some(owner));
        }
    }
}

/// Asserts that `owner` is unchanged after it is written to a veth alias and parsed again, except that the pod's name
/// may be truncated.
fn assert_survives_alias(owner: &VethOwner) {
    let alias = owner.alias();
    let read = VethOwner::from_alias(&alias).unwrap();
    assert!(alias.len() <= 254 && printable(&owner.pod).starts_with(&read.pod));
    assert_eq!(&VethOwner { pod: owner.pod.clone(), ..read }, owner);
}

fn annotations(text: &str) {
    let annotations = pairs(text);
    annotations::opt_out_of_cache(&annotations);
    let Ok(asked) = CardRequest::read(&annotations) else { return };
    assert!(!(asked.striped && asked.multi_nic));
    if let Some(cards) = asked.place.cards {
        assert!(cards.last().is_some_and(|card| *card <= 255));
        let listed: Vec<_> = cards.iter().map(u16::to_string).collect();
        assert_eq!(annotations::cards(&listed.join(",")), Ok(cards));
    }
}

fn branch(text: &str) {
    let Ok(branch) = BranchEni::from_annotation(text, text.len().is_multiple_of(2)) else { return };
    assert!((1..=MAX_VLAN).contains(&branch.branch.vlan.0) && branch.branch.gateway < branch.address);
    assert_survives_json(&branch);
    assert_survives_alias(&VethOwner {
        container_id: "c".repeat(128),
        interface: "i".repeat(15),
        uncached: true,
        striped: true,
        branch: Some(BranchEni { ipv6: None, ..branch }),
        ..VethOwner::default()
    });
}

/// Fuzzes a call of the plugin. The input has one line for each of [`VARIABLES`], and then the network config.
fn call(bytes: &[u8]) {
    let mut lines = bytes.splitn(VARIABLES.len() + 1, |byte| *byte == b'\n');
    let variables =
        VARIABLES.map(|name| (name.into(), OsStr::from_bytes(lines.next().unwrap_or_default()).into()));
    let environment = Environment::from(variables);
    let Ok(config) = Config::read(lines.next().unwrap_or_default()) else { return };
    let _ = Command::read(&environment).and_then(|command| command.check_version(config.version));
    let _ = (config.valid_attachments(), CardRequest::read(&config.annotations));
    assert!(config.mtu().ok().is_none_or(|mtu| (576..=9001).contains(&mtu)));
    config.previous.as_ref().map(output::addresses_in);

    let Ok(target) = Target::read(&environment, &config) else { return };
    assert_eq!(target.number(), 0);
    for target in [target.nic(255), target.strict(), target.clone()] {
        assert!(target.veth.len() <= 15);
        assert_survives_alias(&target.owner);
    }
    // CHECK must find the address that ADD put in the result, whatever the earlier plugins of the chain returned.
    let address = [10, 0, 0, 7].into();
    let veth = Veth { host: link(&target.veth), pod: link(&target.owner.interface) };
    let result = output::added(&config, &[(&target, veth, vec![address])]);
    assert_eq!(output::addresses_in(result.as_object().unwrap()).get(&(0, false)), Some(&address));
}

fn message(line: &[u8]) {
    if let Ok(envelope) = serde_json::from_slice::<Envelope>(line) {
        assert_survives_json(&envelope);
    }
    match serde_json::from_slice(line) {
        // A status response can hold any JSON. serde_json rounds long fractions, so it may change in a round trip.
        Ok(Response::Status(_)) | Err(_) => {}
        Ok(response) => assert_survives_json(&response),
    }
}

fn link(name: &str) -> Link {
    let mac = Some(Mac([2; 6]));
    Link {
        class: eniac_linux::netlink::LinkClass::Ethernet,
        index: 2,
        name: name.into(),
        mac,
        alias: None,
        peer_netns: None,
        mtu: 9001,
        is_up: true,
        has_carrier: true,
    }
}
