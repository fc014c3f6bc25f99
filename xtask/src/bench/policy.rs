//! Measures what network policy costs an agent in a large cluster.

use std::path::Path;

use anyhow::{Context, Result};

use super::figures::{Figures, run_example};
use super::goals::Goal;
use super::goals::Limit::AtMost;
use crate::{dist, root, setup};

pub const GOALS: &[Goal] = &[
    Goal {
        key: "label_change_seconds",
        limit: AtMost(1.0),
        description: "The longest time until a change of a remote pod's label takes effect",
    },
    Goal { key: "rss_mib", limit: AtMost(200.0), description: "The agent's peak memory" },
    Goal {
        key: "add_vs_none",
        limit: AtMost(2.0),
        description: "Time of a warm ADD: with policies / without",
    },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    setup::kubernetes::install()?;
    dist::package(examples.parent().context("the examples are in no folder")?)?;
    run_example(
        "Filling a real API server with pods and policies",
        &mut root::command(examples.join("policy_scale")),
    )
}
