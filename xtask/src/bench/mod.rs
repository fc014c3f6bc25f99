//! Runs the benchmarks. A benchmark is a few cargo examples that print figures as JSON, plus goals for those
//! figures.

mod cards;
pub mod chaos;
mod datapath;
mod figures;
mod goals;
mod gpu;
mod ipam;
mod policy;
mod scale;
mod snat;
mod visibility;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use figures::{print, run_example};
use goals::table;

use crate::{aws_node, cargo, root, setup};

#[derive(Subcommand)]
pub enum Suite {
    /// Time a burst of pods, an ADD that gets a warm address, and a fleet of nodes that boot together
    Ipam,
    /// Time a burst of pods and an ADD that gets a warm address, under the real aws-node and under eniac
    AwsNode {
        /// The folder that holds aws-node's aws-k8s-agent and aws-cni
        #[arg(long, value_name = "DIR")]
        binaries: PathBuf,
    },
    /// Measure the CPU cost of pods' packets, compared with aws-node's rules and a bare veth
    Datapath {
        /// Also draw the cost of a request and reply, as SVG
        #[arg(long, value_name = "FILE")]
        chart: Option<PathBuf>,
        /// Options that select part of the run: --quick, --contenders LIST, --workloads LIST, --cases LIST, --rounds N,
        /// --loop SECONDS
        #[arg(last = true, value_name = "OPTION")]
        options: Vec<String>,
    },
    /// Measure how traffic spreads over a p5's cards, and how much traffic a card's budget allows
    Cards,
    /// Measure the rates of pods beside their GPUs on a real cluster, and how soon faults of EFAs and ENIs are reported
    Gpu,
    /// Compare a node of 2,500 pods and 200,000 flows with a node a tenth that size, and run 10,000 pod starts
    Scale,
    /// Measure network policy against a real API server with 50,000 pods and 5,000 policies
    Policy,
    /// Count the new connections and DNS queries that fail under eniac's SNAT and under netfilter's
    Snat {
        /// How long each of the four loads runs
        #[arg(long, default_value_t = 180, value_parser = clap::value_parser!(u16).range(1..=3600))]
        seconds: u16,
    },
    /// Follow 5,000 connections a second in the flow log, and time `kubectl eniac status` with 1,000 agents
    Visibility,
}

/// Builds the examples, and returns their folder.
fn build_examples() -> Result<PathBuf> {
    root::require_namespaces("to build the labs")?;
    setup::all()?;
    Ok(cargo::build()?.join("examples"))
}

pub fn run(suite: Suite, json: bool) -> Result<()> {
    let examples = build_examples()?;
    match suite {
        Suite::Ipam => {
            let figures = ipam::measure(&examples)?;
            print(&figures, table(&figures, ipam::GOALS)?, json);
        }
        Suite::AwsNode { binaries } => {
            let mut command =
                aws_node::command(&aws_node::check_binaries(&binaries)?, &examples.join("adds"));
            let figures = run_example("Timing both agents' ADDs in the simulator", command.arg("aws-node"))?;
            print(&figures, table(&figures, &[])?, json);
        }
        Suite::Cards => {
            let figures = cards::measure(&examples)?;
            print(&figures, table(&figures, cards::GOALS)?, json);
        }
        Suite::Gpu => {
            let figures = gpu::measure(&examples)?;
            print(&figures, table(&figures, gpu::GOALS)?, json);
        }
        Suite::Policy => {
            let figures = policy::measure(&examples)?;
            print(&figures, table(&figures, policy::GOALS)?, json);
        }
        Suite::Scale => {
            let figures = scale::measure(&examples)?;
            print(&figures, table(&figures, scale::GOALS)?, json);
        }
        Suite::Snat { seconds } => {
            let figures = snat::measure(&examples, seconds)?;
            print(&figures, table(&figures, snat::GOALS)?, json);
        }
        Suite::Visibility => {
            let figures = visibility::measure(&examples)?;
            print(&figures, table(&figures, visibility::GOALS)?, json);
        }
        Suite::Datapath { chart, options } => {
            let figures = datapath::measure(&examples, &options)?;
            print(&figures, datapath::tables::render(&figures, options.is_empty())?, json);
            if let Some(file) = chart {
                fs::write(&file, datapath::chart::render(&figures)?)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
        }
    }
    Ok(())
}
