//! Defines the command line. The doc comments in this file are the text of `--help`.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::Ipv4Net;

use crate::lab::sandbox::{PortMapping, Sandbox};
use crate::lab::{Lab, cluster};
use crate::scenario::parse_pair;

type Pair = (String, String);

/// Simulate EC2, IMDS and a VPC with network namespaces, to run eniac without AWS. A lab is one running
/// simulation.
#[derive(Parser)]
#[command(name = "eniac-sim", version)]
pub enum Cli {
    /// Build a lab, start its agents, and wait until each can serve a pod
    Up {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        /// The scenario, a TOML file that describes the VPC, its nodes and its hosts
        file: PathBuf,
        /// Set an environment variable on every node
        #[arg(long, value_name = "K=V", value_parser = parse_pair)]
        env: Vec<Pair>,
        /// Start with this fault set
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
        fault: Vec<Pair>,
        /// Build the lab without starting its agents
        #[arg(long)]
        no_agent: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Remove a lab, even one that has crashed
    Down {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
    },
    /// Add or delete a pod, as a container runtime would
    #[command(subcommand)]
    Pod(Pod),
    /// Run a command on a node, on a host or in a pod
    Exec {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        host: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Start, stop or kill agents
    #[command(subcommand)]
    Agent(Agent),
    /// Run a real Kubernetes cluster on the lab
    #[command(subcommand)]
    Cluster(Cluster),
    /// Set or clear faults, which inject failures and delays into EC2, IMDS and the VPC
    Fault {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_pair)]
        faults: Vec<Pair>,
    },
    /// Print ENIs, EC2 call counts, dropped packets and file paths as JSON
    State {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
    },
    /// Change the VPC
    #[command(subcommand)]
    Vpc(Vpc),
    /// Call EC2 as the account's operator, ignoring every fault, and print the reply
    Ec2 {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        action: String,
        /// Raw query parameters, not URL-encoded
        #[arg(value_name = "PARAM=VALUE", value_parser = parse_pair)]
        params: Vec<Pair>,
    },
    /// Reboot nodes, without starting their agents
    Reboot(NodeTarget),
    /// Set the carrier of an ENI's link up or down
    Link {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        eni: String,
        carrier: Carrier,
    },
    /// Send an ARP request for a branch ENI's address from its gateway, and print the MAC in the reply
    Arp {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        address: Ipv4Addr,
    },
    /// Run the lab's server (started by `up`)
    #[command(hide = true)]
    Serve {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
    },
}

#[derive(Subcommand)]
pub enum Pod {
    /// Run the CNI chain's ADD, print its result, and exit with its exit code
    Add {
        #[command(flatten)]
        target: PodTarget,
        /// The pod's Kubernetes namespace. A pod's name must still be unique in the lab [default: default]
        #[arg(long)]
        namespace: Option<String>,
        /// Label the pod
        #[arg(long, value_name = "K=V", value_parser = parse_pair)]
        label: Vec<Pair>,
        /// Annotate the pod
        #[arg(long, value_name = "K=V", value_parser = parse_pair)]
        annotation: Vec<Pair>,
        /// Map a port of the node to the pod
        #[arg(long, value_name = "HOST:POD[/udp]")]
        port: Vec<PortMapping>,
        /// Give the pod these GPUs or Neuron devices, numbered as `state` lists them
        #[arg(long, value_name = "N,…", value_delimiter = ',')]
        gpus: Vec<usize>,
        /// Give the pod the EFAs of these cards
        #[arg(long, value_name = "CARD,…", value_delimiter = ',')]
        efas: Vec<u32>,
        /// Ask the VPC resource controller for a branch ENI in these security groups
        #[arg(long, value_name = "GROUP,…", value_delimiter = ',')]
        security_groups: Vec<String>,
        /// Create the branch ENI this long after the CNI plugin starts, and annotate only the Pod's manifest
        #[arg(long, value_name = "N", conflicts_with = "bound_only")]
        branch_delay_ms: Option<u32>,
        /// Write the Pod's manifest in the Pending phase, without running the CNI chain
        #[arg(long, conflicts_with = "sandbox")]
        bound_only: bool,
    },
    /// Run the CNI chain's DEL, and exit with its exit code
    Del {
        #[command(flatten)]
        target: PodTarget,
        /// Pass an empty network namespace path to the plugins
        #[arg(long)]
        no_netns: bool,
    },
}

#[derive(Args)]
pub struct PodTarget {
    #[arg(value_parser = parse_lab)]
    pub lab: Lab,
    name: String,
    /// The node to act on [default: the pod's node, or else the first node]
    #[arg(long)]
    node: Option<String>,
    /// The container ID [default: derived from the name]
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
}

impl PodTarget {
    pub fn sandbox(&self) -> Sandbox {
        Sandbox {
            pod: self.name.clone(),
            id: self.sandbox.clone(),
            node: self.node.clone(),
            ..Sandbox::default()
        }
    }
}

#[derive(Subcommand)]
pub enum Agent {
    /// Start agents, and wait until each can serve a pod
    Start {
        #[command(flatten)]
        target: NodeTarget,
        /// Set an extra environment variable, for this start only
        #[arg(long, value_name = "K=V", value_parser = parse_pair)]
        env: Vec<Pair>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Send SIGTERM and wait for the agents to exit
    Stop(NodeTarget),
    /// Send SIGKILL and wait for the agents to exit
    Kill(NodeTarget),
}

#[derive(Subcommand)]
pub enum Cluster {
    /// Start the control plane on the host `control`, and join every node to it
    Up {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        #[command(flatten)]
        options: cluster::Options,
    },
    /// Give a running pod's network namespace the name LAB-POD, for `exec`
    Attach {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        pod: String,
    },
    /// Run a node's stand-in device plugins and DRA driver (started by `cluster up --devices`)
    #[command(hide = true)]
    Devices {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        node: String,
    },
    /// Run the simulated VPC resource controller (started by `cluster up --controller`)
    #[command(hide = true)]
    Control {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
    },
}

#[derive(Args)]
pub struct NodeTarget {
    #[arg(value_parser = parse_lab)]
    pub lab: Lab,
    /// The node to act on [default: every node]
    #[arg(long)]
    pub node: Option<String>,
}

#[derive(Args)]
pub struct Wait {
    /// How long an agent may take to become ready
    #[arg(long, value_name = "SECONDS", env = "ENIAC_SIM_TIMEOUT", default_value = "25", value_parser = parse_seconds)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Vpc {
    /// Associate another IPv4 range with the VPC
    AddCidr {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        cidr: Ipv4Net,
    },
    /// Use up or release addresses of a subnet until FREE addresses are free
    SetFree {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        subnet: String,
        free: usize,
    },
    /// Use up one address in every /28 of a subnet, so that no prefix can be assigned
    Fragment {
        #[arg(value_parser = parse_lab)]
        lab: Lab,
        subnet: String,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Carrier {
    Up,
    Down,
}

fn parse_lab(name: &str) -> anyhow::Result<Lab> {
    Lab::named(name)
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds, at most 86400".into())
}
