//! Files on the node: eniac's checkpoint, aws-node's, and containerd's config.
#![no_main]

#[path = "../../../agent/eniac/src/handover/checkpoints.rs"]
mod aws_checkpoints;
#[path = "../../../agent/eniac/src/checkpoint.rs"]
mod checkpoint;
#[path = "../../../agent/eniac/src/doctor/containerd.rs"]
mod containerd;
#[path = "../../../agent/eniac/src/files.rs"]
mod files;
#[path = "../../../agent/eniac/src/doctor/host.rs"]
mod host;
#[path = "../../../agent/eniac/src/journal.rs"]
mod journal;
mod stand_ins;

use std::fs;

use aws_checkpoints::Allocation;
use checkpoint::Checkpoint;
use eniac_cni::veth::Claim;
use eniac_fuzz::Parser::Bytes;
use eniac_fuzz::{Scratch, assert_survives_json, dispatch};
use eniac_ipam::{Instance, InstanceType, Ipam, Link, Policy, Record, Time};
use libfuzzer_sys::{Corpus, fuzz_target};
use {stand_ins as install, stand_ins as report};

const INSTANCE: &str = "i-0123456789abcdef0";
const NOW: Time = Time(1_798_188_600_000);
/// That of the pod default/web-0.
const LINK: &str = "eni0d7763386da";

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(
        input,
        &[
            ("aws-node", Bytes(aws_node)),
            ("checkpoint", Bytes(checkpoint)),
            ("containerd", Bytes(containerd)),
        ],
    )
});

/// A form feed parts the checkpoint from its journal.
fn checkpoint(files: &[u8]) {
    let mut files = files.splitn(2, |byte| *byte == b'\x0c');
    let file = files.next().unwrap_or_default();
    let scratch = Scratch::with("checkpoint.json", file);
    scratch.write("checkpoint.journal", files.next().unwrap_or_default());
    match Checkpoint::open(&scratch.0, INSTANCE, NOW) {
        Ok((mut checkpoint, record, None)) => {
            checkpoint.save(&record, NOW).unwrap();
            assert_eq!(Checkpoint::open(&scratch.0, INSTANCE, NOW).unwrap().1, record);
            resume(record);
        }
        // A file that is not used is never lost.
        Ok((_, _, Some(_))) => {
            assert_eq!(fs::read(scratch.0.join(format!("checkpoint.rejected-{}", NOW.0))).unwrap(), file);
        }
        Err(_) => assert_eq!(fs::read(scratch.0.join("checkpoint.json")).unwrap(), file),
    }
}

/// A record that is accepted and then stops the agent would do so at every start.
fn resume(record: Record) {
    let instance = Instance { id: INSTANCE.into(), zone: String::new() };
    let limits = InstanceType::known("c5.large").unwrap().limits;
    let mut ipam = Ipam::new(instance, limits, Policy::default(), record, 0, NOW);
    for eni in ipam.enis().map(|held| held.eni.id.clone()).collect::<Vec<_>>() {
        ipam.set_link(&eni, Link::Ready, NOW);
    }
    ipam.plan(NOW);
    ipam.counts();
    ipam.next_wake(NOW);
}

fn aws_node(file: &[u8]) {
    let scratch = Scratch::with("ipam.json", file);
    // Each may cost 256 hashes.
    for allocation in aws_checkpoints::read(&scratch.0.join("ipam.json")).iter().flatten().take(2) {
        assert_survives_json(allocation);
        let (Some(address), Some(claim)) = (allocation.address(), allocation.claim_on(LINK)) else {
            continue;
        };
        // It becomes the veth's alias at the take-over, and an entry again at the hand-back.
        let adopted = Claim::from_alias(&claim.alias()).unwrap();
        assert!(adopted.is_same_sandbox(&claim));
        let returned = Allocation::new(address, LINK, Some(adopted), jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(returned.address(), Some(address));
        assert!(returned.claim_on(LINK).unwrap().is_same_sandbox(&claim));
    }
}

/// A form feed parts the config from a file that it can import. `Host` keeps every path inside the folder.
fn containerd(files: &[u8]) {
    let mut files = files.splitn(2, |byte| *byte == b'\x0c');
    let scratch = Scratch::with("etc/containerd/config.toml", files.next().unwrap_or_default());
    scratch.write("etc/containerd/conf.d/more.toml", files.next().unwrap_or_default());
    let verdict = containerd::check(&host::Host::find(Some(&scratch.0)).unwrap().unwrap());
    // This node has no program at all.
    assert!(matches!(verdict, report::Verdict::Errors(_)));
}
