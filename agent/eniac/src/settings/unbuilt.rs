//! aws-node's settings that eniac accepts without acting on them.

use eniac_cni::protocol::Problem;

use super::source::Source;

/// Checks them all, and returns a notice for each that asks for something which eniac lacks.
pub fn read(source: &mut Source<'_>) -> Vec<Problem> {
    let mut notices = Vec::new();
    let mut lacks = |name: &str, feature: &str| {
        let fix = "eniac runs without it. Keep aws-node on the nodes that need it, or remove the setting.";
        notices.push(Problem::new(format!("{name} asks for {feature}, which eniac does not have yet"), fix));
    };
    for (name, feature) in [("ENABLE_IPv6", "IPv6 pod addresses"), ("ENABLE_V6_EGRESS", "IPv6 egress")] {
        if source.flag(name) == Some(true) {
            lacks(name, feature);
        }
    }

    // These only qualify a feature above, or steer rules that eniac does not need.
    for name in ["ENABLE_V4_EGRESS", "DISABLE_TCP_EARLY_DEMUX", "AWS_VPC_CNI_NODE_PORT_SUPPORT"] {
        source.flag(name);
    }
    source.cidrs("AWS_EXTERNAL_SERVICE_CIDRS");
    notices
}
