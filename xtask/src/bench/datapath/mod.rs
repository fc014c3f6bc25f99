//! Measures the CPU cost of pods' packets under eniac, under aws-node's rules and on a bare veth.

pub mod chart;
mod contenders;
pub mod tables;

use std::path::Path;

use anyhow::Result;

use super::figures::{Figures, run_example};
use super::goals::Goal;
use super::goals::Limit::{AtLeast, AtMost};
use crate::{interrupt, root};

pub const GOALS: &[Goal] = &[
    Goal {
        key: "cache_vs_bare",
        limit: AtMost(1.12),
        description: "CPU for a request and reply: flow cache / bare veth",
    },
    Goal {
        key: "ipv6_cache_vs_bare",
        limit: AtMost(1.2),
        description: "CPU for an IPv6 request and reply: flow cache / bare veth",
    },
    Goal {
        key: "rules110_vs_cache",
        limit: AtLeast(1.9),
        description: "CPU for a request and reply, with 110 pods: aws-node's rules / flow cache",
    },
    Goal {
        key: "rules737_vs_cache",
        limit: AtLeast(4.5),
        description: "CPU for a request and reply, with 737 pods: aws-node's rules / flow cache",
    },
    Goal {
        key: "rules110_vs_stack",
        limit: AtLeast(1.35),
        description: "CPU for a request and reply, with 110 pods: aws-node's rules / eniac with the cache off",
    },
    Goal {
        key: "connect_vs_bare",
        limit: AtMost(1.35),
        description: "CPU for a new connection: eniac / bare veth",
    },
    Goal {
        key: "rules10_vs_connect",
        limit: AtLeast(1.3),
        description: "CPU for a new connection, with 10 pods: aws-node's rules / eniac",
    },
    Goal {
        key: "rules110_vs_connect",
        limit: AtLeast(1.6),
        description: "CPU for a new connection, with 110 pods: aws-node's rules / eniac",
    },
    Goal {
        key: "services5000_vs_24",
        limit: AtMost(1.05),
        description: "CPU for a new connection under eniac: 5,000 Services / 24 Services",
    },
    Goal {
        key: "policy_request_vs_none",
        limit: AtMost(1.03),
        description: "CPU for a request and reply: 1,000 rules of network policy / no policy",
    },
    Goal {
        key: "policy_connect_vs_none",
        limit: AtMost(1.1),
        description: "CPU for a new connection: 1,000 rules of network policy / no policy",
    },
    Goal {
        key: "bulk_cache_vs_rules",
        limit: AtLeast(1.0),
        description: "Bulk throughput: flow cache / the best result of aws-node's rules",
    },
];

pub fn measure(examples: &Path, options: &[String]) -> Result<Figures> {
    // Ctrl-C also reaches the benchmark program. Keep running, so that the prompt returns only after that program has
    // cleaned up.
    interrupt::defer()?;
    run_example("Timing packets", root::command(examples.join("datapath")).args(options))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn partial_run() -> Figures {
        let quartiles = |median: f64| json!({ "median": median, "q1": median - 1.0, "q3": median + 1.0 });
        let bare = json!({ "vpc": quartiles(9.0), "snat": quartiles(12.0) });
        let cache = json!({ "vpc": quartiles(20.0), "snat": quartiles(20.0), "service": quartiles(20.0) });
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
        for part in ["≤ 1.12 NO", "9.00 (8.00–10.00)", "dropped 3 packets"] {
            assert!(text.contains(part), "{part:?} is not in:\n{text}");
        }
    }

    #[test]
    fn the_chart_counts_the_bare_veths_vpc_figure_twice() {
        let svg = chart::render(&partial_run()).unwrap();
        assert!(svg.contains(">10.0</text>") && svg.contains(r#"width="220""#), "{svg}");
    }
}
