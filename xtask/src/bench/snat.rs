//! Whether eniac's SNAT loses any connection that netfilter's does not.

use std::path::Path;

use anyhow::Result;

use super::Limit::{AtLeast, AtMost};
use super::{Bar, Figures, figures_of};
use crate::{interrupt, root};

pub const BARS: &[Bar] = &[
    Bar {
        key: "extra_failures",
        limit: AtMost(0.0),
        what: "eniac's failures beyond netfilter's, over all loads",
    },
    Bar {
        key: "lowest_rate",
        limit: AtLeast(3960.0),
        what: "Attempts a second of the slowest load, of 4,000",
    },
];

pub fn measure(examples: &Path, seconds: u16) -> Result<Figures> {
    interrupt::defer()?;
    figures_of("Loading two simulated nodes", root::command(examples.join("snat")).arg(seconds.to_string()))
}
