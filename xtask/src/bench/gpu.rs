//! Measures the placement `gpu` and the reports of faults, on a real cluster.

use std::path::Path;

use anyhow::{Context, Result};

use super::figures::{Figures, run_example};
use super::goals::Goal;
use super::goals::Limit::{AtLeast, AtMost};
use crate::{dist, interrupt, root, setup};

pub const GOALS: &[Goal] = &[
    Goal {
        key: "plugin_beside_gpu",
        limit: AtLeast(8.0),
        description: "Pods under the root of their GPU from a device plugin",
    },
    Goal { key: "dra_beside_gpu", limit: AtLeast(8.0), description: "The same from a DRA driver" },
    Goal {
        key: "plugin_vs_group",
        limit: AtLeast(7.0),
        description: "Download rate of the eight pods / one group's limit",
    },
    Goal { key: "dra_vs_group", limit: AtLeast(7.0), description: "The same from a DRA driver" },
    Goal {
        key: "plugin_slowdown",
        limit: AtMost(0.1),
        description: "The most that one of four pods loses to pods without GPUs",
    },
    Goal { key: "dra_slowdown", limit: AtMost(0.1), description: "The same from a DRA driver" },
    Goal {
        key: "report_seconds",
        limit: AtMost(15.0),
        description: "The longest time until a fault's condition, Event and metric",
    },
    Goal { key: "clear_seconds", limit: AtMost(75.0), description: "The longest time until all three clear" },
    Goal {
        key: "add_seconds",
        limit: AtMost(1.0),
        description: "The longest ADD while kubelet is absent, slow or refusing",
    },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    setup::kubernetes::install()?;
    dist::package(examples.parent().context("the examples are in no folder")?)?;
    interrupt::defer()?;
    run_example("Running pods with GPUs on a simulated p5", &mut root::command(examples.join("gpu")))
}
