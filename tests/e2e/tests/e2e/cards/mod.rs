//! Nodes with several network cards.

pub mod budgets;
mod failures;
mod faults;
mod gpus;
mod guard;
mod hardware;
pub mod nics;
mod placement;
mod prefix_lists;
mod striping;

use eniac_e2e::{Lab, Plan, Pod};

use crate::datapath::Testbed;

/// Four cards, each a bandwidth group of its own, with an EFA on all but the first.
pub fn p4d() -> Plan {
    let interfaces = r#"[{ cards = "0", device = 0 }, { cards = "1-3", device = 0, type = "efa-only" }]"#;
    Testbed::plan().set("node", 0, &format!("type = \"p4d.24xlarge\"\ninterfaces = {interfaces}"))
}

/// A p5 whose card 0 is full, with an EFA on every card.
pub fn p5() -> Plan {
    Plan::new("p5-card0-full").add("host", "name = \"client\"\naddress = \"203.0.113.7\"\nrouted = true")
}

/// Adds a pod with one annotation. `annotation` is `KEY=VALUE`, without the key's `eniac.io/`.
#[track_caller]
pub fn pod_with(lab: &Lab, name: &str, annotation: &str) -> Pod {
    lab.try_add_pod(name, &["--annotation", &format!("eniac.io/{annotation}")]).unwrap()
}
