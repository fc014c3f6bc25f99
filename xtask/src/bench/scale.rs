//! What ten times the pods and flows cost, and what pods that come and go leave behind.

use std::path::Path;

use anyhow::Result;

use super::Limit::AtMost;
use super::{Bar, Figures, figures_of};
use crate::{interrupt, root};

pub const BARS: &[Bar] = &[
    Bar {
        key: "add_ratio",
        limit: AtMost(1.5),
        what: "A warm ADD: 2,500 pods and 200,000 flows over a tenth of each",
    },
    Bar { key: "cached_packet_ratio", limit: AtMost(1.5), what: "The same for a cached request and reply" },
    Bar { key: "stack_packet_ratio", limit: AtMost(1.5), what: "The same on the stack path" },
    Bar { key: "rss_ratio", limit: AtMost(10.0), what: "The same for the agent's memory" },
    Bar { key: "maps_ratio", limit: AtMost(10.0), what: "The same for that of the maps" },
    Bar { key: "restart_ratio", limit: AtMost(10.0), what: "The same for a restart" },
    Bar {
        key: "repair_seconds",
        limit: AtMost(2.0),
        what: "The longest that a route, filter or qdisc stayed away",
    },
    Bar {
        key: "churn_rss_ratio",
        limit: AtMost(1.05),
        what: "The agent's memory after 10,000 pod starts, over that before",
    },
    Bar { key: "churn_new_descriptors", limit: AtMost(0.0), what: "Descriptors that they left open" },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    interrupt::defer()?;
    figures_of("Filling two simulated nodes", &mut root::command(examples.join("scale")))
}
