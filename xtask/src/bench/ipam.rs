//! How fast pods get addresses, and at what cost in EC2 calls.

use std::path::Path;

use anyhow::Result;

use super::Limit::AtMost;
use super::{Bar, Figures, figures_of};
use crate::{process, root};

pub const BARS: &[Bar] = &[
    Bar {
        key: "burst_seconds",
        limit: AtMost(4.0),
        what: "100 ADDs at once on an idle p5, until the last is answered",
    },
    Bar { key: "burst_failed_adds", limit: AtMost(0.0), what: "Those of them that failed" },
    Bar { key: "burst_mutating_calls", limit: AtMost(12.0), what: "The mutating EC2 calls that they cost" },
    Bar {
        key: "add_vs_ptp",
        limit: AtMost(1.0),
        what: "The median warm ADD, over that of ptp with host-local",
    },
    Bar {
        key: "fleet_vs_limit",
        limit: AtMost(1.2),
        what: "1,000 nodes' boot, over the least that the throttle allows",
    },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    let mut figures = figures_of("Timing ADDs in the simulator", &mut root::command(examples.join("adds")))?;
    figures.extend(figures_of(
        "Booting a fleet in virtual time",
        &mut process::command(examples.join("fleet")),
    )?);
    Ok(figures)
}
