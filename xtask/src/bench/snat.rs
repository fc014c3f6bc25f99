//! Measures whether more connections fail under eniac's SNAT than under netfilter's.

use std::path::Path;

use anyhow::Result;

use super::figures::{Figures, run_example};
use super::goals::Goal;
use super::goals::Limit::{AtLeast, AtMost};
use crate::{interrupt, root};

pub const GOALS: &[Goal] = &[
    Goal {
        key: "extra_failures",
        limit: AtMost(0.0),
        description: "Failures under eniac in excess of those under netfilter, for all loads",
    },
    Goal {
        key: "lowest_rate",
        limit: AtLeast(3960.0),
        description: "Attempts per second in the slowest load, which aims at 4,000",
    },
    Goal {
        key: "one_pod_rate",
        limit: AtLeast(9900.0),
        description: "Translated connections per second from one pod, which aims at 10,000",
    },
    Goal { key: "one_pod_failures", limit: AtMost(0.0), description: "Failures among those connections" },
];

pub fn measure(examples: &Path, seconds: u16) -> Result<Figures> {
    interrupt::defer()?;
    run_example(
        "Sending traffic from two simulated nodes",
        root::command(examples.join("snat")).arg(seconds.to_string()),
    )
}
