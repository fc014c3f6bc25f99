//! Measures the flow log at a high rate of connections, and the kubectl plugin in a large cluster.

use std::path::Path;

use anyhow::{Context, Result};

use super::figures::{Figures, run_example};
use super::goals::Goal;
use super::goals::Limit::{AtLeast, AtMost};
use crate::{dist, interrupt, root, setup};

pub const GOALS: &[Goal] = &[
    Goal {
        key: "logged_per_second",
        limit: AtLeast(4950.0),
        description: "Connections per second in the slower load, which aims at 5,000",
    },
    Goal {
        key: "missing_lines",
        limit: AtMost(0.0),
        description: "Their openings and endings that were not printed",
    },
    Goal {
        key: "status_seconds",
        limit: AtMost(10.0),
        description: "The slowest `kubectl eniac status` of 1,000 agents, of which 50 hang",
    },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    setup::kubernetes::install()?;
    dist::package(examples.parent().context("the examples are in no folder")?)?;
    interrupt::defer()?;
    let mut figures =
        run_example("Following a busy pod's connections", &mut root::command(examples.join("flow_log")))?;
    figures.extend(run_example(
        "Asking 1,000 agents for their status",
        &mut root::command(examples.join("plugin_scale")),
    )?);
    Ok(figures)
}
