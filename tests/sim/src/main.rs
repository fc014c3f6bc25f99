//! `eniac-sim` simulates EC2, IMDS and a VPC with network namespaces, so that eniac can run without AWS.
//! docs/internals/simulator.md is the manual.
//!
//! These terms appear throughout:
//!
//! - A *lab* is one running simulation, and its *scenario* is the TOML file that describes it.
//! - A *node* is a simulated EC2 instance. A *host* is any other machine, inside or outside the VPC.
//! - A *fault* is a setting that injects a failure, or selects a behaviour that AWS does not document.
//! - The *operator* is an administrator of the AWS account, whose EC2 calls ignore every fault.
//!
//! `cloud` is the model of the account, and enforces AWS's rules. `ec2` and `imds` answer API requests from
//! the model, and `vpc` configures the kernel to match it. All four run in the lab's long-lived `server`
//! process. The commands in `lab` are short-lived processes that send requests to that server.

mod cli;
mod cloud;
mod controller;
mod credentials;
mod ec2;
#[expect(clippy::allow_attributes_without_reason, reason = "the code is generated")]
mod grpc;
mod imds;
mod lab;
mod os;
mod scenario;
mod server;
mod vpc;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use cli::{Agent, Carrier, Cli, Cluster, Pod, Vpc};
use lab::control::{self, Change, Request};
use lab::sandbox::Sandbox;
use lab::{CniOutcome, agent, cluster, exec, lifecycle, pod, reboot};
use nix::sys::signal::Signal;

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("eniac-sim: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "a lab is made of namespaces, which need root; run this with sudo"
    );
    match cli {
        Cli::Up { lab, file, env, fault, no_agent, wait } => {
            lifecycle::up(&lab, &file, env, fault)?;
            if !no_agent {
                agent::start(&lab, None, &[], wait.timeout)?;
            }
        }
        Cli::Down { lab } => lifecycle::down(&lab)?,
        Cli::Pod(Pod::Add {
            target,
            namespace,
            label,
            annotation,
            port,
            gpus,
            efas,
            security_groups,
            branch_delay_ms,
            bound_only,
        }) => {
            let sandbox = Sandbox {
                namespace,
                labels: label.into_iter().collect(),
                annotations: annotation.into_iter().collect(),
                ports: port,
                gpus,
                efas,
                ..target.sandbox()
            };
            if !bound_only {
                let delay = branch_delay_ms.map(|delay| Duration::from_millis(delay.into()));
                return print_cni_outcome(pod::add(&target.lab, sandbox, &security_groups, delay)?);
            }
            pod::bind(&target.lab, &sandbox, &security_groups)?;
        }
        Cli::Pod(Pod::Del { target, no_netns }) => {
            return print_cni_outcome(pod::del(&target.lab, target.sandbox(), !no_netns)?);
        }
        Cli::Exec { lab, host, command } => match exec::exec(&lab, &host, &command)? {},
        Cli::Agent(Agent::Start { target, env, wait }) => {
            agent::start(&target.lab, target.node.as_deref(), &env, wait.timeout)?;
        }
        Cli::Agent(Agent::Stop(target)) => agent::stop(&target.lab, target.node.as_deref(), Signal::SIGTERM)?,
        Cli::Agent(Agent::Kill(target)) => agent::stop(&target.lab, target.node.as_deref(), Signal::SIGKILL)?,
        Cli::Cluster(Cluster::Up { lab, options }) => cluster::up(&lab, &options)?,
        Cli::Cluster(Cluster::Attach { lab, pod }) => cluster::pods::attach(&lab, &pod)?,
        Cli::Cluster(Cluster::Control { lab }) => match cluster::controller::run(&lab)? {},
        Cli::Cluster(Cluster::Devices { lab, node }) => cluster::devices::run(&lab, &node)?,
        Cli::Fault { lab, faults } => control::change(&lab, Change::Faults(faults))?,
        Cli::State { lab } => {
            let mut state = lifecycle::state(&lab)?;
            state["kubelet_roots"] = cluster::kubelet_roots(&lab)?;
            print(&format!("{state:#}"))?;
        }
        Cli::Vpc(Vpc::AddCidr { lab, cidr }) => control::change(&lab, Change::AddCidr(cidr))?,
        Cli::Vpc(Vpc::SetFree { lab, subnet, free }) => {
            control::change(&lab, Change::SetFree { subnet, free })?
        }
        Cli::Vpc(Vpc::Fragment { lab, subnet }) => control::change(&lab, Change::Fragment { subnet })?,
        Cli::Ec2 { lab, action, params } => {
            let request = Request::Ec2 { action, params: params.into_iter().collect() };
            let reply: ec2::Reply = serde_json::from_value(control::call(&lab, &request)?)?;
            print(&reply.body)?;
            return Ok(if reply.status == 200 { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Cli::Reboot(target) => reboot::reboot(&target.lab, target.node.as_deref())?,
        Cli::Link { lab, eni, carrier } => {
            control::change(&lab, Change::Carrier { eni, up: carrier == Carrier::Up })?;
        }
        Cli::Arp { lab, address } => {
            print(control::call(&lab, &Request::Arp(address))?.as_str().unwrap_or_default())?;
        }
        Cli::Serve { lab } => server::run(&lab)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints the CNI chain's result or error, and returns the chain's exit code.
fn print_cni_outcome(outcome: CniOutcome) -> Result<ExitCode> {
    match outcome {
        CniOutcome::Done(result) => {
            if let Some(result) = result {
                print(&format!("{result:#}"))?;
            }
            Ok(ExitCode::SUCCESS)
        }
        CniOutcome::Failed { code, output } => {
            print(output.trim_end())?;
            Ok(ExitCode::from(code))
        }
    }
}

/// Prints a line. A broken pipe is not an error, because a reader such as `head` may exit early.
fn print(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
