//! All of the agent's settings, read from its flags and from aws-node's environment variables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use eniac_common::Timeouts;
use eniac_model::cluster::Values;
use eniac_model::datapath::Snat;
use eniac_model::destinations::{Destinations, MAX_EXCLUDED_RANGES};
use eniac_model::settings::{NodeSettings, PolicyAgentMode};
use eniac_model::{Families, Problem, aws_node, veth};
use ipnet::Ipv4Net;

use crate::flags::{DirectPath, Flags};
use crate::introspection::{self, Bind};
use crate::source::Source;
use crate::{families, kubernetes, parsers, pool, unneeded};

const ENICONFIG_KEY: &str = "k8s.amazonaws.com/eniConfig";

#[derive(Clone, Debug)]
pub struct Settings {
    pub flags: Flags,
    pub node: NodeSettings,
    pub introspection: Option<Bind>,
    /// Whether the CNI config chains the `bandwidth` plugin.
    pub chains_bandwidth: bool,
    pub disables_pod_ipv6: bool,
    pub cni_bin_dir: PathBuf,
    pub cni_config_dir: PathBuf,
    /// Whether the agent reads its ENIs from IMDS, and makes no EC2 calls.
    pub imds_only: bool,
    pub ec2_endpoint: Option<String>,
    pub ec2_timeout: Duration,
    pub serves_metrics: bool,
    pub log_level: &'static str,
    /// The settings that can be read but will not have the effect that their author probably expects.
    pub notices: Vec<Problem>,
    pub(crate) cluster: Option<String>,
    pub(crate) environment: Values,
}

impl Settings {
    /// Reads the settings, and returns a problem for each invalid setting. An invalid setting gets its default value,
    /// so settings that come with problems are suitable only for reporting the problems.
    pub fn read_with_mistakes(flags: Flags, environment: Values) -> (Self, Vec<Problem>) {
        let no_annotations = Values::new();
        let mut source = Source::new(&environment, &no_annotations);
        let mut settings = Self::from_source(flags, &mut source);
        settings.notices.extend(source.misspelt_variables(&Flags::variables()));
        let mistakes = source.problems;
        (Self { environment, ..settings }, mistakes)
    }

    pub fn read(flags: Flags, environment: Values) -> Result<Self, Vec<Problem>> {
        let (settings, mistakes) = Self::read_with_mistakes(flags, environment);
        if mistakes.is_empty() { Ok(settings) } else { Err(mistakes) }
    }

    pub(crate) fn from_source(flags: Flags, source: &mut Source<'_>) -> Self {
        // The pool's settings are only validated here. `Self::live` reads them again, with the Node's annotations.
        pool::read(source);
        let stack = families::read(source);
        if flags.node_ports.contains(flags.snat_ports.first)
            && flags.node_ports.contains(flags.snat_ports.last)
        {
            let cause = "every port of ENIAC_SNAT_PORTS is in ENIAC_NODE_PORTS";
            source
                .problems
                .push(Problem::new(cause, "Give translated flows ports outside the NodePort range."));
        }
        let eni_mtu = source.number("AWS_VPC_ENI_MTU", 576..=9001).unwrap_or(9001);
        let pod_mtu = source.number("POD_MTU", 576..=9001).unwrap_or(eni_mtu);
        let disables_pod_ipv6 = source.flag("DISABLE_POD_V6").unwrap_or(false);
        source.problems.extend(families::conflicts(stack, eni_mtu.min(pod_mtu), disables_pod_ipv6));
        let veth_prefix = |prefix: &str| veth::check_prefix(prefix).map(|()| prefix.to_owned());
        let log_level =
            source.choice("AWS_VPC_K8S_CNI_LOGLEVEL", &["debug", "info", "warn", "error", "fatal"]);
        let veth_prefix =
            source.parse("AWS_VPC_K8S_CNI_VETHPREFIX", veth_prefix).unwrap_or_else(|| "eni".into());
        let object_source = kubernetes::object_source(&flags, source);
        let annotates_pods = source.flag("ANNOTATE_POD_IP").unwrap_or(false);
        let policy_name = source.choice("NETWORK_POLICY_ENFORCING_MODE", &["standard", "strict", "none"]);
        let policy_agent_mode = [PolicyAgentMode::Standard, PolicyAgentMode::Strict]
            .into_iter()
            .find(|mode| Some(mode.name()) == policy_name);
        if policy_agent_mode.is_some() && stack.families == Families::Dual {
            source.problems.push(Problem::new(
                "AWS's network policy agent enforces one IP family and lets the other through, but pods are configured to have both",
                "Turn off ENABLE_IPv4 or ENABLE_IPv6, or set NETWORK_POLICY_ENFORCING_MODE=none.",
            ));
        }
        let multi_nic = source.flag("ENABLE_MULTI_NIC").unwrap_or(false);
        unneeded::read(source);
        let mut notices = kubernetes::notices(&object_source, annotates_pods);
        if policy_agent_mode.is_some() && veth_prefix != "eni" {
            let cause =
                format!("AWS's network policy agent cannot find veths with the prefix {veth_prefix:?}");
            notices.push(Problem::new(cause, "Unset AWS_VPC_K8S_CNI_VETHPREFIX."));
        }
        let excluded_cidrs = excluded_cidrs(source, &mut notices);
        let node = NodeSettings {
            node_name: source.text("MY_NODE_NAME").map(|name| name.to_lowercase()),
            object_source,
            eniconfig_annotation: source
                .text("ENI_CONFIG_ANNOTATION_DEF")
                .unwrap_or_else(|| ENICONFIG_KEY.into()),
            eniconfig_label: source.text("ENI_CONFIG_LABEL_DEF").unwrap_or_else(|| ENICONFIG_KEY.into()),
            annotates_pods,
            manages_cordoned: source.flag("AWS_MANAGE_ENIS_NON_SCHEDULABLE").unwrap_or(false),
            network_policy: flags.network_policy.into(),
            direct_path: flags.direct_path == DirectPath::Auto,
            has_policy_agent: policy_agent_mode.is_some(),
            policy_agent_mode,
            policy_may_end: policy_name == Some("none"),
            stack,
            snat: Snat {
                enabled: !source.flag("AWS_VPC_K8S_CNI_EXTERNALSNAT").unwrap_or(false),
                keep_port: source.choice("AWS_VPC_K8S_CNI_RANDOMIZESNAT", &["prng", "hashrandom", "none"])
                    == Some("none"),
                ports: flags.snat_ports,
                node_ports: flags.node_ports,
                timeouts: Timeouts { tcp: flags.nat_tcp_timeout, udp: flags.nat_udp_timeout },
            },
            excluded_cidrs,
            prefix_list_refresh: Duration::from_secs(flags.prefix_list_refresh),
            eni_mtu,
            pod_mtu,
            veth_prefix,
            multi_nic,
            pod_eni: source.flag("ENABLE_POD_ENI").unwrap_or(false),
            is_strict: source.choice("POD_SECURITY_GROUP_ENFORCING_MODE", &["strict", "standard"])
                != Some("standard"),
            add_timeout: Duration::from_secs(flags.add_timeout),
            aws_checkpoint: source
                .text("AWS_VPC_K8S_CNI_BACKING_STORE")
                .unwrap_or_else(|| aws_node::DEFAULT_CHECKPOINT.into())
                .into(),
        };
        Self {
            node,
            introspection: introspection::read(source),
            chains_bandwidth: source.flag("ENABLE_BANDWIDTH_PLUGIN").unwrap_or(false),
            disables_pod_ipv6,
            cni_bin_dir: source
                .text("HOST_CNI_BIN_PATH")
                .map_or_else(|| on_host("opt/cni/bin"), PathBuf::from),
            cni_config_dir: source
                .text("HOST_CNI_CONFDIR_PATH")
                .map_or_else(|| on_host("etc/cni/net.d"), PathBuf::from),
            imds_only: source.flag("ENABLE_IMDS_ONLY_MODE").unwrap_or(false),
            ec2_endpoint: source.parse("AWS_EC2_ENDPOINT", url),
            ec2_timeout: Duration::from_secs(source.number("HTTP_TIMEOUT", 0..=3600).unwrap_or(0).max(10)),
            serves_metrics: !source.flag("DISABLE_METRICS").unwrap_or(false),
            log_level: log_level.map_or("info", |level| if level == "fatal" { "error" } else { level }),
            notices,
            cluster: source.text("CLUSTER_NAME"),
            environment: Values::new(),
            flags,
        }
    }
}

/// Reads the ranges that are excluded from SNAT. A range with host bits gives a notice and not an error, because
/// aws-node ignores host bits (`parseCIDRString` in its pkg/networkutils/network.go), and such a range must not stop a
/// take-over.
fn excluded_cidrs(source: &mut Source<'_>, notices: &mut Vec<Problem>) -> Destinations {
    const NAME: &str = "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS";
    let bounded = |text: &str| match parsers::destinations(text)? {
        Destinations { ranges, .. } if ranges.len() > MAX_EXCLUDED_RANGES => {
            Err(format!("at most {MAX_EXCLUDED_RANGES} ranges, in place of {}", ranges.len()))
        }
        destinations => Ok(destinations),
    };
    let Destinations { ranges, prefix_lists } = source.parse(NAME, bounded).unwrap_or_default();
    notices.extend(ranges.iter().filter_map(|range| {
        let cause = format!("{range} in {NAME} has host bits set, and is read as {}", range.trunc());
        Some(Problem::new(cause, format!("Write {}.", parsers::meanings_of(*range)?)))
    }));
    Destinations { ranges: ranges.iter().map(Ipv4Net::trunc).collect(), prefix_lists }
}

/// Returns the node's folder `path`: under /host, where aws-node's manifest mounts it, or else under /.
fn on_host(path: &str) -> PathBuf {
    let mounted = Path::new("/host").join(path);
    if mounted.is_dir() { mounted } else { Path::new("/").join(path) }
}

fn url(text: &str) -> Result<String, String> {
    let parts = text.split_once("://").map(|(scheme, rest)| (scheme.to_lowercase(), rest));
    match parts {
        Some((scheme, rest)) if ["https", "http"].contains(&scheme.as_str()) && !rest.is_empty() => {
            Ok(format!("{scheme}://{rest}"))
        }
        _ => Err("a URL that begins with https://".into()),
    }
}
