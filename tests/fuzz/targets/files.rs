//! Fuzzes the parsers of files on the node: eniac's checkpoint, aws-node's checkpoint, and containerd's config.
#![no_main]

use std::fs;

use eniac::doctor::containerd;
use eniac::doctor::host::Host;
use eniac_aws_node::checkpoints::{self as aws_checkpoints, Allocation};
use eniac_daemon::checkpoint::Checkpoint;
use eniac_fuzz::Parser::Bytes;
use eniac_fuzz::{Scratch, assert_survives_json, dispatch};
use eniac_ipam::{Instance, Ipam, Link, Record};
use eniac_model::InstanceType;
use eniac_model::doctor::CheckResult;
use eniac_model::veth::VethOwner;
use eniac_model::{PoolConfig, Time};
use libfuzzer_sys::{Corpus, fuzz_target};

const INSTANCE: &str = "i-0123456789abcdef0";
const NOW: Time = Time(1_798_188_600_000);
/// The host veth of the pod default/web-0.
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

/// A form feed separates the checkpoint from its journal.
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
        // A checkpoint that the agent rejects must be kept unchanged, under a new name or its own.
        Ok((_, _, Some(_))) => {
            assert_eq!(fs::read(scratch.0.join(format!("checkpoint.rejected-{}", NOW.0))).unwrap(), file);
        }
        Err(_) => assert_eq!(fs::read(scratch.0.join("checkpoint.json")).unwrap(), file),
    }
}

/// Runs ipam on a record that was read from a checkpoint. A record that made ipam panic would crash the agent at every
/// start.
fn resume(record: Record) {
    let instance = Instance { id: INSTANCE.into(), zone: String::new() };
    let limits = InstanceType::known("c5.large").unwrap().limits;
    let mut ipam = Ipam::new(instance, limits, PoolConfig::default(), record, 0, NOW);
    for eni in ipam.enis().map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
        ipam.set_link(&eni, Link::Ready, NOW);
    }
    ipam.plan(NOW);
    ipam.default_pool().counts();
    ipam.next_wake(NOW);
}

fn aws_node(file: &[u8]) {
    let scratch = Scratch::with("ipam.json", file);
    // Only two allocations are checked, because matching one to its veth may hash 256 candidate names.
    for allocation in aws_checkpoints::read(&scratch.0.join("ipam.json")).iter().flatten().take(2) {
        assert_survives_json(allocation);
        let (Some(address), Some(owner)) = (allocation.address(), allocation.owner_of_link(LINK)) else {
            continue;
        };
        // The owner becomes the veth's alias at the take-over, and an entry of aws-node's checkpoint again at the
        // hand-back.
        let adopted = VethOwner::from_alias(&owner.alias()).unwrap();
        assert!(adopted.is_same_sandbox(&owner));
        let returned = Allocation::new(address, LINK, Some(adopted), jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(returned.address(), Some(address));
        assert!(returned.owner_of_link(LINK).unwrap().is_same_sandbox(&owner));
    }
}

/// A form feed separates the config from a file that it can import. `Host` keeps every path inside the folder.
fn containerd(files: &[u8]) {
    let mut files = files.splitn(2, |byte| *byte == b'\x0c');
    let scratch = Scratch::with("etc/containerd/config.toml", files.next().unwrap_or_default());
    scratch.write("etc/containerd/conf.d/more.toml", files.next().unwrap_or_default());
    let result = containerd::check(&Host::find(Some(&scratch.0)).unwrap().unwrap());
    // The folder holds no executables, so the check must report errors whatever the config says.
    assert!(matches!(result, CheckResult::Errors(_)));
}
