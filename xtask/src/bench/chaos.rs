//! Implements `cargo xtask chaos`. It runs the cargo example `chaos`, which starts and stops pods while it injects
//! faults, and fails if any of its figures misses its goal.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::build_examples;
use super::figures::{print, run_example};
use super::goals::Limit::{AtLeast, AtMost};
use super::goals::{Goal, table};
use crate::{interrupt, root};

const GOALS: &[Goal] = &[
    Goal { key: "pod_starts", limit: AtLeast(1.0), description: "ADDs that succeeded" },
    Goal { key: "pod_starts_in_teams", limit: AtLeast(1.0), description: "Those in the pool of a team" },
    Goal { key: "wrong_pools", limit: AtMost(0.0), description: "Pods that got an address of another pool" },
    Goal { key: "kills", limit: AtLeast(1.0), description: "SIGKILLs of the agent or the plugin" },
    Goal { key: "duplicates", limit: AtMost(0.0), description: "Addresses that two pods had at once" },
    Goal {
        key: "leaks",
        limit: AtMost(0.0),
        description: "Addresses, ENIs, links, routes and map entries left at the end",
    },
    Goal {
        key: "broken_connections",
        limit: AtMost(0.0),
        description: "Connections that were reset, or silent for 30 s",
    },
    Goal { key: "policy_changes", limit: AtLeast(1.0), description: "Changes of the network policies" },
    Goal {
        key: "denied_packets_sent",
        limit: AtLeast(1.0),
        description: "Datagrams that every policy denies",
    },
    Goal { key: "packets_let_through", limit: AtMost(0.0), description: "Those datagrams that arrived" },
    Goal { key: "crashes", limit: AtMost(0.0), description: "Unexpected exits of the agent" },
    Goal {
        key: "false_faults",
        limit: AtMost(0.0),
        description: "Faults that the agent reported for healthy EFAs and ENIs",
    },
];

pub fn run(seed: u64, minutes: u16, json: bool) -> Result<()> {
    let mut example = root::command(build_examples()?.join("chaos"));
    interrupt::defer()?;
    let figures = run_example(
        "Starting and stopping pods while injecting faults",
        example.args([seed.to_string(), minutes.to_string()]),
    )?;
    print(&figures, table(&figures, GOALS)?, json);
    let is_met = |goal: &Goal| {
        figures.get(goal.key).and_then(Value::as_f64).is_some_and(|value| goal.limit.allows(value))
    };
    ensure!(GOALS.iter().all(is_met), "the run with the seed {seed} failed");
    Ok(())
}
