//! A run of the example `chaos`, which fails if anything was lost.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Limit::{AtLeast, AtMost};
use super::{Bar, examples, figures_of, print, table};
use crate::{interrupt, root};

const BARS: &[Bar] = &[
    Bar { key: "pod_starts", limit: AtLeast(1.0), what: "ADDs that succeeded" },
    Bar { key: "kills", limit: AtLeast(1.0), what: "SIGKILLs of the agent or the plugin" },
    Bar { key: "duplicates", limit: AtMost(0.0), what: "Addresses that two pods had at once" },
    Bar {
        key: "leaks",
        limit: AtMost(0.0),
        what: "Addresses, ENIs, links, routes and map entries left at the end",
    },
    Bar {
        key: "broken_connections",
        limit: AtMost(0.0),
        what: "Connections that were reset, or silent for 30 s",
    },
    Bar { key: "crashes", limit: AtMost(0.0), what: "Times that the agent ended by itself" },
];

pub fn run(seed: u64, minutes: u16, json: bool) -> Result<()> {
    let mut example = root::command(examples()?.join("chaos"));
    interrupt::defer()?;
    let figures = figures_of("Making trouble", example.args([seed.to_string(), minutes.to_string()]))?;
    print(&figures, table(&figures, BARS)?, json);
    let is_met =
        |bar: &Bar| figures.get(bar.key).and_then(Value::as_f64).is_some_and(|it| bar.limit.allows(it));
    ensure!(BARS.iter().all(is_met), "the run with the seed {seed} failed");
    Ok(())
}
