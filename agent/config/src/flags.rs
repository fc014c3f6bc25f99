//! eniac's own settings. Each is both a flag and an environment variable. A flag's `value_name` is the variable's name,
//! so that clap's errors name the variable too.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, EnumValueParser, PathBufValueParser, PossibleValuesParser};
use clap::{Args, ValueEnum, value_parser};
use eniac_common::{MAX_TABLE_ENTRIES, PortRange};
use eniac_model::datapath::AttachMode;
use eniac_model::policy::PolicyMode;

use crate::cards::CardFlags;
use crate::parsers::{Trimmed, socket_address};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Attach {
    /// tcx where the kernel has it, which is from Linux 6.6 on, and otherwise clsact.
    Auto,
    /// A BPF link, which needs no qdisc.
    Tcx,
    /// A tc filter on a clsact qdisc.
    Clsact,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum NetworkPolicy {
    /// Drop what the policies deny.
    Enforce,
    /// Count and report what the policies deny, and forward it.
    Audit,
    /// Ignore the policies.
    // YAML 1.1, which Helm reads, turns an unquoted `off` into `false`.
    #[value(alias = "false")]
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum DirectPath {
    /// For the traffic that no unknown rule of the node could affect.
    #[value(aliases = ["true", "on"])]
    Auto,
    /// Never.
    #[value(alias = "false")]
    Off,
}

impl From<NetworkPolicy> for PolicyMode {
    fn from(setting: NetworkPolicy) -> Self {
        match setting {
            NetworkPolicy::Enforce => Self::Enforce,
            NetworkPolicy::Audit => Self::Audit,
            NetworkPolicy::Off => Self::Off,
        }
    }
}

#[derive(Args, Clone, Debug)]
pub struct Flags {
    /// Watch this folder's YAML files for Nodes, Pods, ENIConfigs, Namespaces, Services and network policies.
    #[arg(long, env = "ENIAC_MANIFESTS", value_name = "ENIAC_MANIFESTS")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub manifests: Option<PathBuf>,

    /// Connect to the API server with this kubeconfig, in place of KUBECONFIG or the pod's service account.
    #[arg(long, env = "ENIAC_KUBECONFIG", value_name = "ENIAC_KUBECONFIG")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub kubeconfig: Option<PathBuf>,

    /// Taint the Node while it has no address for another pod.
    #[arg(long, env = "ENIAC_TAINT", value_name = "ENIAC_TAINT", default_value = "true")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub taint: bool,

    /// The port on 127.0.0.1 at which older network policy agents and probes look for aws-node. 0 turns it off.
    #[arg(long, env = "ENIAC_GRPC_PORT", value_name = "ENIAC_GRPC_PORT", default_value = "50051")]
    #[arg(value_parser = Trimmed(value_parser!(u16)))]
    pub grpc_port: u16,

    /// The folder that holds the checkpoint.
    #[arg(long, env = "ENIAC_STATE_DIR", value_name = "ENIAC_STATE_DIR", default_value = "/var/lib/eniac")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub state_dir: PathBuf,

    /// Where /metrics is served.
    #[arg(
        long,
        env = "ENIAC_METRICS_ADDRESS",
        value_name = "ENIAC_METRICS_ADDRESS",
        default_value = "0.0.0.0:61678"
    )]
    #[arg(value_parser = Trimmed(socket_address))]
    pub metrics_address: SocketAddr,

    /// Add series for each pod to /metrics, which has no authentication.
    #[arg(long, env = "ENIAC_POD_METRICS", value_name = "ENIAC_POD_METRICS", default_value = "false")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub pod_metrics: bool,

    /// The version in the CNI config. Runtimes call STATUS and GC only at 1.1.0, which containerd 1.6 refuses.
    #[arg(long, env = "ENIAC_CNI_VERSION", value_name = "ENIAC_CNI_VERSION", default_value = "1.0.0")]
    #[arg(value_parser = Trimmed(PossibleValuesParser::new(["0.4.0", "1.0.0", "1.1.0"])))]
    pub cni_version: String,

    /// Seconds that an ADD waits for an address.
    #[arg(long, env = "ENIAC_ADD_TIMEOUT", value_name = "ENIAC_ADD_TIMEOUT", default_value = "40")]
    #[arg(value_parser = Trimmed(value_parser!(u64).range(1..=eniac_model::protocol::MAX_ADD_WAIT.as_secs())))]
    pub add_timeout: u64,

    /// Seconds between two reads of a managed prefix list.
    #[arg(
        long,
        env = "ENIAC_PREFIX_LIST_REFRESH",
        value_name = "ENIAC_PREFIX_LIST_REFRESH",
        default_value = "300"
    )]
    #[arg(value_parser = Trimmed(value_parser!(u64).range(1..=86_400)))]
    pub prefix_list_refresh: u64,

    /// How the eBPF programs are attached to a link that has none of eniac's programs yet.
    #[arg(long, env = "ENIAC_ATTACH", value_name = "ENIAC_ATTACH", default_value = "auto")]
    #[arg(value_parser = Trimmed(EnumValueParser::<Attach>::new()), ignore_case = true)]
    pub(crate) attach: Attach,

    /// How many connections of pods are recorded. The default is 36,864 for each CPU, and at least 147,456.
    #[arg(long, env = "ENIAC_NAT_ENTRIES", value_name = "ENIAC_NAT_ENTRIES")]
    #[arg(value_parser = Trimmed(value_parser!(u32).range(16..=i64::from(MAX_TABLE_ENTRIES))))]
    pub nat_entries: Option<u32>,

    /// How many connections of the node itself are recorded. The default is 32,768 for each CPU, and at least 131,072.
    #[arg(long, env = "ENIAC_HOST_NAT_ENTRIES", value_name = "ENIAC_HOST_NAT_ENTRIES")]
    #[arg(value_parser = Trimmed(value_parser!(u32).range(16..=i64::from(MAX_TABLE_ENTRIES))))]
    pub host_nat_entries: Option<u32>,

    /// The ports of the node's address that translated flows are given.
    #[arg(long, env = "ENIAC_SNAT_PORTS", value_name = "ENIAC_SNAT_PORTS", default_value = "1024-65535")]
    #[arg(value_parser = Trimmed(port_range))]
    pub snat_ports: PortRange,

    /// The cluster's NodePort range, which translated flows never get.
    #[arg(long, env = "ENIAC_NODE_PORTS", value_name = "ENIAC_NODE_PORTS", default_value = "30000-32767")]
    #[arg(value_parser = Trimmed(port_range))]
    pub node_ports: PortRange,

    /// Idle seconds after which the record of a translated TCP connection expires.
    #[arg(
        long,
        env = "ENIAC_NAT_TCP_TIMEOUT",
        value_name = "ENIAC_NAT_TCP_TIMEOUT",
        default_value = "86400"
    )]
    #[arg(value_parser = Trimmed(value_parser!(u32).range(1..)))]
    pub nat_tcp_timeout: u32,

    /// Idle seconds after which the record of a UDP flow expires, if the flow had a reply and has lasted 2 s.
    #[arg(long, env = "ENIAC_NAT_UDP_TIMEOUT", value_name = "ENIAC_NAT_UDP_TIMEOUT", default_value = "120")]
    #[arg(value_parser = Trimmed(value_parser!(u32).range(1..)))]
    pub nat_udp_timeout: u32,

    /// Forward the packets of long-lived flows from the flow cache, bypassing the Linux network stack.
    #[arg(long, env = "ENIAC_FLOW_CACHE", value_name = "ENIAC_FLOW_CACHE", default_value = "true")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub flow_cache: bool,

    /// When to forward a flow from its first packet without the Linux network stack.
    #[arg(long, env = "ENIAC_DIRECT_PATH", value_name = "ENIAC_DIRECT_PATH", default_value = "auto")]
    #[arg(value_parser = Trimmed(EnumValueParser::<DirectPath>::new()), ignore_case = true)]
    pub(crate) direct_path: DirectPath,

    /// What to do with NetworkPolicy and ClusterNetworkPolicy objects.
    #[arg(
        long,
        env = "ENIAC_NETWORK_POLICY",
        value_name = "ENIAC_NETWORK_POLICY",
        default_value = "enforce"
    )]
    #[arg(value_parser = Trimmed(EnumValueParser::<NetworkPolicy>::new()), ignore_case = true)]
    pub(crate) network_policy: NetworkPolicy,

    #[command(flatten)]
    pub cards: CardFlags,

    /// Put pods only on ENIs that aws-node supports, so that the node can be handed back to aws-node.
    #[arg(long, env = "ENIAC_REVERSIBLE", value_name = "ENIAC_REVERSIBLE", default_value = "false")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub reversible: bool,

    /// Create a trunk where AWS's resource controller cannot attach one.
    #[arg(long, env = "ENIAC_CREATE_TRUNK", value_name = "ENIAC_CREATE_TRUNK", default_value = "false")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub create_trunk: bool,

    /// The resource controller's AWS account, which is granted permission on a trunk that it did not create.
    #[arg(long, env = "ENIAC_TRUNK_GRANT_ACCOUNT", value_name = "ENIAC_TRUNK_GRANT_ACCOUNT")]
    #[arg(value_parser = Trimmed(account_id))]
    pub trunk_grant_account: Option<String>,

    /// Log every packet that the eBPF programs drop.
    #[arg(long, env = "ENIAC_LOG_DROPS", value_name = "ENIAC_LOG_DROPS", default_value = "false")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub log_drops: bool,
}

impl Flags {
    /// Returns `None` for `auto`, which leaves the choice of tcx or clsact to the datapath.
    pub fn attach_mode(&self) -> Option<AttachMode> {
        match self.attach {
            Attach::Auto => None,
            Attach::Tcx => Some(AttachMode::Tcx),
            Attach::Clsact => Some(AttachMode::Clsact),
        }
    }

    /// Returns the names of the environment variables that set flags.
    pub(crate) fn variables() -> Vec<String> {
        let command = Self::augment_args(clap::Command::new("run"));
        command.get_arguments().filter_map(|flag| Some(flag.get_env()?.to_str()?.to_owned())).collect()
    }
}

/// AWS's console shows an account id with dashes, so they are accepted.
fn account_id(text: &str) -> Result<String, &'static str> {
    let digits = text.replace('-', "");
    let is_id = digits.len() == 12 && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_id.then_some(digits).ok_or("give the 12 digits of an AWS account, in quotes if one is a leading 0")
}

fn port_range(text: &str) -> Result<PortRange, &'static str> {
    let range = text.split_once('-').and_then(|(first, last)| {
        Some(PortRange { first: first.trim().parse().ok()?, last: last.trim().parse().ok()? })
    });
    range
        .filter(|range| 0 < range.first && range.first <= range.last)
        .ok_or("give the first and last port, such as 1024-65535")
}
