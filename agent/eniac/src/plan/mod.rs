//! `eniac plan`: reading the flags or a fleet file, printing the plan, and choosing the exit code.
//!
//! A *fleet* is a set of subnets and groups of identical nodes.

mod render;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use eniac_model::{Families, InstanceType, Problem, Targets};
use eniac_plan::{Fleet, Group, Launch, Launcher, Layout, Node, ParseValue, Subnet, read_fleet};
use ipnet::Ipv4Net;
use serde_json::json;

use eniac_output::text;

const EXAMPLES: &str = "\
Examples:
  eniac plan --instance-type p5.48xlarge --efa current --custom-networking
  eniac plan --instance-type p5.48xlarge --efa current --interfaces launch-template
  eniac plan --instance-type m5.xlarge --nodes 40 --pods-per-node 20 --subnet 10.0.0.0/22
  eniac plan --fleet fleet.yaml --json

It exits with 0 if the plan works, 1 if it does not, and 2 on bad input.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// A YAML or JSON file of subnets and groups of nodes, or - for standard input.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["NodeFlags", "FleetFlags", "interfaces"])]
    fleet: Option<PathBuf>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Print only the node's list of interfaces.
    #[arg(long, value_name = "FOR", ignore_case = true, conflicts_with_all = ["FleetFlags", "json"])]
    interfaces: Option<LauncherName>,
    /// Keep the layout of --efa, even if it may hold no pods.
    #[arg(long, requires = "interfaces")]
    exact_layout: bool,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    group: FleetFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum LauncherName {
    LaunchTemplate,
    ManagedNodeGroup,
    RunInstances,
    Karpenter,
}

impl From<LauncherName> for Launcher {
    fn from(name: LauncherName) -> Self {
        match name {
            LauncherName::LaunchTemplate => Self::LaunchTemplate,
            LauncherName::ManagedNodeGroup => Self::ManagedNodeGroup,
            LauncherName::RunInstances => Self::RunInstances,
            LauncherName::Karpenter => Self::Karpenter,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "A node")]
struct NodeFlags {
    /// The instance type, such as p5.48xlarge.
    #[arg(long, value_name = "TYPE", value_parser = InstanceType::read, required_unless_present = "fleet")]
    instance_type: Option<InstanceType>,
    /// The layout of the node's EFAs: none (the default), current, current-with-enas, free-slot, old or karpenter.
    #[arg(long, value_name = "LAYOUT", value_parser = Layout::read)]
    efa: Option<Layout>,
    /// Pods are in an ENIConfig's subnet.
    #[arg(long)]
    custom_networking: bool,
    /// ENIs hold prefixes of 16 addresses.
    #[arg(long)]
    prefixes: bool,
    /// The node has a trunk, for pods with security groups.
    #[arg(long)]
    trunk: bool,
    /// The pods' address family: ipv4 (the default), ipv6 or dual.
    #[arg(long, value_name = "FAMILY", value_parser = Families::read)]
    ip_family: Option<Families>,
}

#[derive(Args)]
#[command(next_help_heading = "A fleet of one group")]
#[group(requires_all = ["nodes", "pods_per_node", "subnet"])]
struct FleetFlags {
    /// The number of nodes.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    nodes: Option<u32>,
    /// The number of pods on each node, not counting pods with hostNetwork.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    pods_per_node: Option<u32>,
    /// The nodes' subnet.
    #[arg(long, value_name = "CIDR", value_parser = Ipv4Net::read)]
    subnet: Option<Ipv4Net>,
    /// The ENIConfig's subnet. It implies --custom-networking.
    #[arg(long, value_name = "CIDR", value_parser = Ipv4Net::read)]
    pod_subnet: Option<Ipv4Net>,
    /// Ranges that no subnet may overlap, such as the Service range and peered VPCs.
    #[arg(long, value_name = "CIDRS", value_parser = Ipv4Net::read, value_delimiter = ',')]
    other_ranges: Vec<Ipv4Net>,
    /// kubelet's maxPods, if it differs from the recommended value.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    max_pods: Option<u32>,
    /// WARM_IP_TARGET. With no target, the pool sizes itself.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    warm_ip_target: Option<u32>,
    /// MINIMUM_IP_TARGET.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    minimum_ip_target: Option<u32>,
    /// WARM_PREFIX_TARGET.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    warm_prefix_target: Option<u32>,
    /// WARM_ENI_TARGET.
    #[arg(long, value_name = "N", value_parser = u32::read)]
    warm_eni_target: Option<u32>,
    /// How many more ENIs the account may have in the Region [default: 5000].
    #[arg(long, value_name = "N", value_parser = u32::read)]
    eni_quota: Option<u32>,
    /// Compare with a fixed range of this prefix length for each node [default: 24].
    #[arg(long, value_name = "LENGTH", value_parser = u32::read)]
    block: Option<u32>,
}

impl Flags {
    pub fn run(self) -> ExitCode {
        let print = if self.json || self.interfaces.is_some() { text::print_data } else { text::print };
        match self.report() {
            Ok((report, works)) => {
                print(&report);
                if works { ExitCode::SUCCESS } else { ExitCode::FAILURE }
            }
            Err(problem) => {
                text::print_error(&problem);
                ExitCode::from(2)
            }
        }
    }

    /// Returns the text to print, and whether the plan works.
    fn report(self) -> Result<(String, bool), Problem> {
        let fleet = match (self.fleet, self.node.node()) {
            (Some(path), _) => load(&path)?,
            (None, Some(node)) => match self.group.fleet(&node)? {
                Some(fleet) => fleet,
                None => {
                    if let Some(launcher) = self.interfaces.map(Launcher::from) {
                        let launch = node.launch(launcher, !self.exact_layout)?;
                        text::note(&text::remarks("Notice", &launch.notices));
                        return Ok((interfaces(&launch, launcher)?, launch.plan.pod_addresses > 0));
                    }
                    let plan = node.plan()?;
                    let report = if self.json { format!("{:#}\n", json!(plan)) } else { render::node(&plan) };
                    return Ok((report, plan.pod_addresses > 0));
                }
            },
            (None, None) => {
                return Err(Problem::new("there is nothing to plan", "Give --instance-type or --fleet."));
            }
        };
        let plan = fleet.plan()?;
        Ok((if self.json { format!("{:#}\n", json!(plan)) } else { render::fleet(&plan) }, plan.fits))
    }
}

impl NodeFlags {
    fn node(self) -> Option<Node> {
        let Self { instance_type, efa, custom_networking, prefixes, trunk, ip_family } = self;
        Some(Node {
            instance_type: instance_type?,
            efa: efa.unwrap_or_default(),
            custom_networking,
            prefixes,
            trunk,
            families: ip_family.unwrap_or_default(),
            targets: Targets::default(),
        })
    }
}

impl FleetFlags {
    fn fleet(self, node: &Node) -> Result<Option<Fleet>, Problem> {
        let (Some(nodes), Some(pods_per_node), Some(cidr)) = (self.nodes, self.pods_per_node, self.subnet)
        else {
            return Ok(None);
        };
        if node.custom_networking && self.pod_subnet.is_none() {
            return Err(Problem::new(
                "with custom networking, pods have a subnet of their own",
                "Give it with --pod-subnet.",
            ));
        }
        let count = |target: Option<u32>| target.map(|count| count as usize);
        let targets = Targets {
            warm_ips: count(self.warm_ip_target).unwrap_or(0),
            minimum_ips: count(self.minimum_ip_target).unwrap_or(0),
            warm_prefixes: count(self.warm_prefix_target).unwrap_or(0),
            warm_enis: count(self.warm_eni_target),
        };
        let named = |name: &str, cidr| Subnet { name: name.into(), cidr, used: 0 };
        let mut subnets = vec![named("nodes", cidr)];
        if let Some(pod_cidr) = self.pod_subnet
            && pod_cidr != cidr
        {
            subnets.push(named("pods", pod_cidr));
        }
        let group = Group {
            name: node.instance_type.name.into(),
            node: Node { targets, custom_networking: self.pod_subnet.is_some(), ..node.clone() },
            nodes,
            pods_per_node,
            max_pods: self.max_pods,
            subnet: subnets[0].name.clone(),
            pod_subnet: self.pod_subnet.and(subnets.last()).map(|subnet| subnet.name.clone()),
        };
        let Self { other_ranges, eni_quota, block, .. } = self;
        Ok(Some(Fleet { subnets, other_ranges, groups: vec![group], eni_quota, block }))
    }
}

fn load(path: &Path) -> Result<Fleet, Problem> {
    let fleet = match path.to_str() {
        Some("-") => read_fleet(std::io::stdin()),
        _ => File::open(path).map_err(|error| error.to_string()).and_then(read_fleet),
    };
    fleet.map_err(|fault| {
        let cause = text::printable(&format!("{} cannot be used: {fault}", path.display()));
        Problem::new(cause, "Correct the file. docs/planning.md describes the format.")
    })
}

/// Formats the node's network interfaces for the launcher: as YAML for Karpenter, and otherwise as EC2's JSON.
fn interfaces(launch: &Launch, launcher: Launcher) -> Result<String, Problem> {
    if launcher != Launcher::Karpenter {
        let data = json!({"InstanceType": launch.plan.instance_type, "NetworkInterfaces": launch.interfaces});
        return Ok(format!("{data:#}\n"));
    }
    let spec = json!({"kubelet": {"maxPods": launch.max_pods}, "networkInterfaces": launch.interfaces});
    serde_saphyr::to_string(&json!({ "spec": spec }))
        .map_err(|error| Problem::new(error.to_string(), "Use --json."))
}
