//! What pods' packets cost on eniac, under aws-node's rules and on a bare veth.

pub mod chart;
mod contenders;
pub mod tables;

use std::path::Path;

use anyhow::Result;

use super::Limit::{AtLeast, AtMost};
use super::{Bar, Figures, figures_of};
use crate::{interrupt, root};

pub const BARS: &[Bar] = &[
    Bar {
        key: "cache_vs_bare",
        limit: AtMost(1.15),
        what: "CPU for a request and reply: the flow cache over a bare veth",
    },
    Bar { key: "ipv6_cache_vs_bare", limit: AtMost(1.2), what: "The same with IPv6" },
    Bar {
        key: "rules110_vs_cache",
        limit: AtLeast(1.9),
        what: "aws-node's rules with 110 pods over the flow cache",
    },
    Bar { key: "rules737_vs_cache", limit: AtLeast(4.5), what: "The same with 737 pods" },
    Bar {
        key: "rules110_vs_stack",
        limit: AtLeast(1.35),
        what: "aws-node's rules over eniac with the cache off, with 110 pods",
    },
    Bar {
        key: "rules110_vs_connect",
        limit: AtLeast(1.3),
        what: "CPU for a new connection: aws-node's rules with 110 pods over eniac",
    },
    Bar {
        key: "bulk_cache_vs_rules",
        limit: AtLeast(1.0),
        what: "Bulk throughput: the flow cache over aws-node's rules at their best",
    },
];

pub fn measure(examples: &Path, options: &[String]) -> Result<Figures> {
    // Ctrl-C reaches the example too; outlive it, so that the prompt returns after its clean-up.
    interrupt::defer()?;
    figures_of("Timing packets", root::command(examples.join("datapath")).args(options))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn partial_run() -> Figures {
        let spread = |median: f64| json!({ "median": median, "q1": median - 1.0, "q3": median + 1.0 });
        let bare = json!({ "vpc": spread(9.0), "snat": spread(12.0) });
        let cache = json!({ "vpc": spread(20.0), "snat": spread(20.0), "service": spread(20.0) });
        let contenders = json!({
            "bare": { "kind": "bare", "ip_version": 4, "request": bare },
            "cache110": { "kind": "cache", "ip_version": 4, "pods": 110, "invalid_drops": 3, "request": cache },
        });
        serde_json::from_value(json!({ "cache_vs_bare": 2.0, "contenders": contenders })).unwrap()
    }

    #[test]
    fn only_a_partial_run_may_lack_a_ratio() {
        assert!(tables::render(&partial_run(), true).is_err());
        let text = tables::render(&partial_run(), false).unwrap();
        for part in ["≤ 1.15 NO", "9.00 (8.00–10.00)", "dropped 3 packets"] {
            assert!(text.contains(part), "{part:?} is not in:\n{text}");
        }
    }

    #[test]
    fn the_chart_counts_the_bare_veths_vpc_figure_twice() {
        let svg = chart::render(&partial_run()).unwrap();
        assert!(svg.contains(">10.0</text>") && svg.contains(r#"width="220""#), "{svg}");
    }
}
