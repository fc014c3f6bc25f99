//! The settings and the instance type of the modelled node.

use std::time::Duration;

use crate::{ClusterStore, Startup};
use eniac_ipam::Record;
use eniac_model::datapath::{NatUsage, PortRange, PreviousPolicy, Snat, Timeouts};
use eniac_model::policy::PolicyMode;
use eniac_model::settings::{ApiAccess, LiveSettings, NodeSettings, ObjectSource, Stack};
use eniac_model::{Families, Identity, ImdsSnapshot};

use super::ec2::{Ec2, SUBNET, ZONE};
use super::machine;

pub const NODE: &str = "node1";
pub const SLOTS: u16 = 4;
pub const ADD_TIMEOUT: Duration = Duration::from_secs(40);

pub fn startup(
    live_settings: &LiveSettings,
    cards: u16,
    ec2: &Ec2,
    record: Record,
    previous_policy: PreviousPolicy,
) -> Startup {
    let primary = ec2.attached().next().expect("the primary ENI is the oldest");
    Startup {
        settings: node_settings(),
        live_settings: live_settings.clone(),
        cluster: ClusterStore::default(),
        identity: Identity {
            instance_id: "i-1".into(),
            instance_type: "model.large".into(),
            region: "region".into(),
            zone: ZONE.into(),
            vpc_id: "vpc-1".into(),
            mac: primary.mac,
            address: primary.address.expect("the primary ENI has an address"),
        },
        imds: imds_snapshot(ec2),
        limits: machine::limits(cards),
        record,
        previous_pool: Vec::new(),
        previous_policy,
        previous_ranges: Default::default(),
        devices: machine::devices(cards, ec2),
        has_ipv6: false,
        nat_usage: NatUsage::default(),
        seed: 1,
    }
}

pub fn imds_snapshot(ec2: &Ec2) -> ImdsSnapshot {
    ImdsSnapshot { vpc_cidrs: [SUBNET].into(), macs: ec2.attached().map(|eni| eni.mac).collect() }
}

fn node_settings() -> NodeSettings {
    NodeSettings {
        node_name: Some(NODE.into()),
        object_source: ObjectSource::Api(ApiAccess::default()),
        eniconfig_annotation: String::new(),
        eniconfig_label: String::new(),
        // Annotating pods gives an ADD a step that waits for the API server, during which other events arrive.
        annotates_pods: true,
        manages_cordoned: false,
        network_policy: PolicyMode::Enforce,
        direct_path: true,
        has_policy_agent: false,
        policy_agent_mode: None,
        policy_may_end: false,
        stack: Stack { families: Families::Ipv4, egress: false },
        snat: Snat {
            enabled: true,
            keep_port: false,
            ports: PortRange { first: 1024, last: 65535 },
            node_ports: PortRange { first: 30000, last: 32767 },
            timeouts: Timeouts { tcp: 86400, udp: 120 },
        },
        excluded_cidrs: Default::default(),
        prefix_list_refresh: Duration::from_secs(300),
        eni_mtu: 9001,
        pod_mtu: 9001,
        veth_prefix: "eni".into(),
        multi_nic: false,
        pod_eni: false,
        is_strict: false,
        add_timeout: ADD_TIMEOUT,
        aws_checkpoint: "ipam.json".into(),
    }
}
