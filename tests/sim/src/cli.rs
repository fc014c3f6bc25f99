//! The command line.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::Ipv4Net;

use crate::lab::pod::{PortMapping, Sandbox};
use crate::lab::{Lab, cluster};
use crate::scenario::check_variable;

type Pair = (String, String);

/// EC2, IMDS and a VPC made of network namespaces, for running eniac without AWS.
#[derive(Parser)]
#[command(name = "eniac-sim", version)]
pub enum Cli {
    /// Build a lab, start its agents, and wait until each can serve a pod
    Up {
        #[arg(value_parser = lab)]
        lab: Lab,
        /// The scenario
        file: PathBuf,
        /// Set a variable on every node
        #[arg(long, value_name = "K=V", value_parser = pair)]
        env: Vec<Pair>,
        /// Start with this fault set
        #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
        fault: Vec<Pair>,
        /// Build the lab only
        #[arg(long)]
        no_agent: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Remove a lab, also after a crash
    Down {
        #[arg(value_parser = lab)]
        lab: Lab,
    },
    /// Add or delete a pod, as a container runtime would
    #[command(subcommand)]
    Pod(Pod),
    /// Run a command on a node, on a host or in a pod
    Exec {
        #[arg(value_parser = lab)]
        lab: Lab,
        host: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Start or end agents
    #[command(subcommand)]
    Agent(Agent),
    /// Run a real Kubernetes on the lab
    #[command(subcommand)]
    Cluster(Cluster),
    /// Make the cloud misbehave, or behave again
    Fault {
        #[arg(value_parser = lab)]
        lab: Lab,
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = pair)]
        faults: Vec<Pair>,
    },
    /// Print interfaces, call counts, drops and paths as JSON
    State {
        #[arg(value_parser = lab)]
        lab: Lab,
    },
    /// Change the VPC
    #[command(subcommand)]
    Vpc(Vpc),
    /// Call EC2 as the account's operator, past every fault, and print the reply
    Ec2 {
        #[arg(value_parser = lab)]
        lab: Lab,
        action: String,
        /// Raw query parameters, not URL-encoded
        #[arg(value_name = "PARAM=VALUE", value_parser = pair)]
        params: Vec<Pair>,
    },
    /// Reboot nodes, without starting their agents
    Reboot(NodeTarget),
    /// Give an interface carrier, or take it away
    Link {
        #[arg(value_parser = lab)]
        lab: Lab,
        eni: String,
        carrier: Carrier,
    },
    /// Have a branch's router ask who has its address, and print the MAC that answers
    Arp {
        #[arg(value_parser = lab)]
        lab: Lab,
        address: Ipv4Addr,
    },
    /// The lab's server, which `up` starts
    #[command(hide = true)]
    Serve {
        #[arg(value_parser = lab)]
        lab: Lab,
    },
}

#[derive(Subcommand)]
pub enum Pod {
    /// Run the CNI chain's ADD, print its result, and exit as it did
    Add {
        #[command(flatten)]
        target: PodTarget,
        /// Annotate the pod
        #[arg(long, value_name = "K=V", value_parser = pair)]
        annotation: Vec<Pair>,
        /// Map a port of the node to the pod
        #[arg(long, value_name = "HOST:POD[/udp]")]
        port: Vec<PortMapping>,
        /// Ask the controller for a branch ENI in these groups
        #[arg(long, value_name = "GROUP,…", value_delimiter = ',')]
        security_groups: Vec<String>,
        /// Start the plugin first, and annotate only the manifest, this much later
        #[arg(long, value_name = "N", conflicts_with = "bound_only")]
        branch_delay_ms: Option<u32>,
        /// Only write the Pending Pod's manifest
        #[arg(long, conflicts_with = "sandbox")]
        bound_only: bool,
    },
    /// Run the CNI chain's DEL, and exit as it did
    Del {
        #[command(flatten)]
        target: PodTarget,
        /// Pass an empty namespace path
        #[arg(long)]
        no_netns: bool,
    },
}

#[derive(Args)]
pub struct PodTarget {
    #[arg(value_parser = lab)]
    pub lab: Lab,
    name: String,
    /// [default: the pod's node, or else the first]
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
        /// Add a variable to the lab's, for this start only
        #[arg(long, value_name = "K=V", value_parser = pair)]
        env: Vec<Pair>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Send SIGTERM and wait for the exit
    Stop(NodeTarget),
    /// Send SIGKILL and wait for the exit
    Kill(NodeTarget),
}

#[derive(Subcommand)]
pub enum Cluster {
    /// Start the control plane on the host `control`, and join every node to it
    Up {
        #[arg(value_parser = lab)]
        lab: Lab,
        #[command(flatten)]
        options: cluster::Options,
    },
    /// Give a running pod's network namespace the name LAB-POD, for `exec`
    Attach {
        #[arg(value_parser = lab)]
        lab: Lab,
        pod: String,
    },
    /// The resource controller, which `cluster up --controller` starts
    #[command(hide = true)]
    Control {
        #[arg(value_parser = lab)]
        lab: Lab,
    },
}

#[derive(Args)]
pub struct NodeTarget {
    #[arg(value_parser = lab)]
    pub lab: Lab,
    /// [default: every node]
    #[arg(long)]
    pub node: Option<String>,
}

#[derive(Args)]
pub struct Wait {
    /// How long an agent may take to become ready
    #[arg(long, value_name = "SECONDS", env = "ENIAC_SIM_TIMEOUT", default_value = "25", value_parser = seconds)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Vpc {
    /// Associate another IPv4 range
    AddCidr {
        #[arg(value_parser = lab)]
        lab: Lab,
        cidr: Ipv4Net,
    },
    /// Have others take or give back addresses until so many are free
    SetFree {
        #[arg(value_parser = lab)]
        lab: Lab,
        subnet: String,
        free: usize,
    },
    /// Have others take an address in every /28
    Fragment {
        #[arg(value_parser = lab)]
        lab: Lab,
        subnet: String,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Carrier {
    Up,
    Down,
}

fn lab(name: &str) -> anyhow::Result<Lab> {
    Lab::named(name)
}

pub fn pair(text: &str) -> Result<Pair, String> {
    let pair = text.split_once('=').filter(|(name, value)| check_variable(name, value).is_ok());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "write NAME=VALUE".into())
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds, at most 86400".into())
}
