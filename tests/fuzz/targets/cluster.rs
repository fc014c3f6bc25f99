//! Fuzzes manifests, the settings that follow from them, and the agent's copy of them in cluster.json.
#![no_main]

use std::sync::LazyLock;

use eniac_config::Settings;
use eniac_core::{ClusterStore, EffectiveSettings};
use eniac_daemon::cluster_file::ClusterFile;
use eniac_fuzz::Parser::Bytes;
use eniac_fuzz::{Scratch, default_flags, dispatch, pairs};
use eniac_kube::Folder;
use eniac_model::cluster::ClusterEvent;
use eniac_model::{Network, PoolConfig};
use libfuzzer_sys::{Corpus, fuzz_target};

const INSTANCE: &str = "i-0";
const NODE: &str = "node1";

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::read(default_flags(), pairs("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=true")).unwrap()
});

fuzz_target!(|input: &[u8]| -> Corpus {
    dispatch(input, &[("manifest", Bytes(manifest)), ("memory", Bytes(cluster_file))])
});

fn apply(events: Vec<ClusterEvent>) -> (ClusterStore, EffectiveSettings) {
    let mut store = ClusterStore::default();
    for event in events {
        store.apply(event);
    }
    let annotations = store.node().map(|node| node.annotations.clone()).unwrap_or_default();
    let effective = store.effective_settings(&SETTINGS.node, &SETTINGS.live(&annotations, None));
    (store, effective)
}

/// Asserts that the pool's configuration is the same after cluster.json is written and read back. An agent that starts
/// while the API server is down has only that file.
fn assert_survives_a_restart(scratch: &Scratch, store: &ClusterStore, effective: &EffectiveSettings) {
    let Some(snapshot) = store.snapshot([].iter()) else { return };
    let open = || ClusterFile::open(&scratch.0, INSTANCE, NODE);
    open().save(snapshot).unwrap();
    // The file has only the Namespaces of the node's pods, so the other teams are not counted.
    let restored = PoolConfig { team_count: effective.pool.team_count, ..apply(open().events()).1.pool };
    assert_eq!(restored, effective.pool);
}

fn manifest(file: &[u8]) {
    let scratch = Scratch::with("objects.yaml", file);
    let (store, effective) = apply(Folder::new(scratch.0.clone(), Some(NODE.into())).poll());
    // Pods have a subnet, or the operator is told why not.
    match &effective.pool.network {
        Network::Custom { subnets, .. } => assert!(!subnets.is_empty() && effective.no_network.is_none()),
        _ => assert!(effective.no_network.is_some()),
    }
    if effective.no_network.is_none() {
        assert_survives_a_restart(&scratch, &store, &effective);
    }
}

fn cluster_file(file: &[u8]) {
    let scratch = Scratch::with("cluster.json", file);
    let (store, effective) = apply(ClusterFile::open(&scratch.0, INSTANCE, NODE).events());
    assert_survives_a_restart(&scratch, &store, &effective);
}
