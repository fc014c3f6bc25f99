//! Manifests, the policy that follows from them, and the agent's memory of them in cluster.json.
#![no_main]

extern crate self as eniac_cloud;
extern crate self as eniac_kernel;

#[path = "../../../agent/eniac/src/cluster/mod.rs"]
mod cluster;
#[path = "../settings/command_line.rs"]
mod command_line;
#[path = "../../../agent/eniac/src/files.rs"]
mod files;
#[path = "../../../agent/eniac/src/settings/mod.rs"]
mod settings;
#[path = "../settings/stand_ins.rs"]
mod stand_ins;
#[path = "../../../agent/eniac/src/tables.rs"]
mod tables;

use std::sync::LazyLock;

use cluster::{Folder, Memory};
use eniac_fuzz::Parser::Bytes;
use eniac_fuzz::{Scratch, dispatch, pairs};
use eniac_ipam::Network;
use libfuzzer_sys::{Corpus, fuzz_target};
use settings::Settings;
use stand_ins::{AttachMode, EnaExpress, Snat, cpu_count};

const INSTANCE: &str = "i-0";
const NODE: &str = "node1";

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::read(command_line::defaults(), pairs("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=true")).unwrap()
});

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(input, &[("manifest", Bytes(manifest)), ("memory", Bytes(memory))])
});

fn manifest(file: &[u8]) {
    let scratch = Scratch::with("objects.yaml", file);
    let cluster = Folder::new(scratch.0.clone(), Some(NODE.into())).read();
    let intent = cluster.intent(&SETTINGS);
    // Pods have a subnet, or the operator is told why not.
    match &intent.policy.network {
        Network::Custom { subnets, .. } => assert!(!subnets.is_empty() && intent.no_network.is_none()),
        _ => assert!(intent.no_network.is_some()),
    }

    // An agent that starts during an outage decides as this one does.
    Memory::open(&scratch.0, INSTANCE, NODE).0.save(&cluster).unwrap();
    if scratch.0.join("cluster.json").exists() {
        assert_eq!(Memory::open(&scratch.0, INSTANCE, NODE).1.intent(&SETTINGS).policy, intent.policy);
    }
}

fn memory(file: &[u8]) {
    let scratch = Scratch::with("cluster.json", file);
    let (mut memory, cluster) = Memory::open(&scratch.0, INSTANCE, NODE);
    cluster.intent(&SETTINGS);
    memory.save(&cluster).unwrap();
    assert_eq!(Memory::open(&scratch.0, INSTANCE, NODE).1, cluster);
}
