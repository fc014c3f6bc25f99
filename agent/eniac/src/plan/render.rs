//! Formatting plans for a terminal.

use anstyle::AnsiColor;
use eniac_model::text::ranges;
use eniac_model::{EniKind, Slot};
use eniac_plan::{FleetPlan, GroupPlan, Limit, NodePlan, SlotPlan, StartupDelay, SubnetPlan, TeamPlan};

use eniac_output::text::{align, fold, paint, remarks, sections, table};

pub fn node(plan: &NodePlan) -> String {
    let summary = [
        ("Node", format!("{}, with the EFA layout {}", plan.instance_type, plan.efa)),
        ("Addresses", format!("{} for pods", plan.pod_addresses)),
        ("Most pods", format!("{}, where aws-node has {}", plan.max_pods, plan.aws_node_max_pods)),
        ("maxPods", format!("set kubelet's to {}", plan.max_pods_to_set)),
        ("Teams", teams(&plan.teams)),
    ];
    let cards = plan.slots.chunk_by(|a, b| a.card == b.card).map(|slots| (slots[0].card.0, [devices(slots)]));
    sections([
        align(summary.map(|(label, text)| vec![label.into(), text]).into()),
        table("CARD DEVICES", fold(cards.collect(), ranges)),
        remarks("Notice", &plan.notices),
    ])
}

fn teams(TeamPlan { most_teams, pods_per_team, default_pod_addresses }: &TeamPlan) -> String {
    if *most_teams == 0 {
        return "none, since no slot is left".into();
    }
    format!("{most_teams} of up to {pods_per_team} pods each, beside {default_pod_addresses} other pods")
}

/// Describes one card's slots. Neighbouring device indexes that have the same description are merged.
fn devices(slots: &[SlotPlan]) -> String {
    let runs = fold(slots.iter().map(|slot| (slot.device.0, [describe_slot(slot)])).collect(), ranges);
    runs.iter().map(|run| format!("[{}]", run.join(": "))).collect::<Vec<_>>().join(" ")
}

fn describe_slot(slot: &SlotPlan) -> String {
    let is_primary = Slot { card: slot.card, device: slot.device } == Slot::PRIMARY;
    let kind = match slot.kind {
        None | Some(EniKind::Other) => Some("empty"),
        Some(EniKind::Interface) => (slot.at_launch && !is_primary).then_some("interface"),
        Some(EniKind::Efa) => Some("efa"),
        Some(EniKind::EfaOnly) => Some("efa-only"),
        Some(EniKind::Trunk) => Some("trunk"),
    };
    let words = [is_primary.then_some("primary"), kind, slot.holds_pods.then_some("pods")];
    words.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn fleet(plan: &FleetPlan) -> String {
    let (colour, verdict) =
        if plan.fits { (AnsiColor::Green, "It fits.") } else { (AnsiColor::Red, "It does not fit.") };
    let mut summary = format!("{} The first to run out: {}.\n", paint(colour, verdict), plan.runs_out_first);
    summary.extend(plan.overlaps.iter().map(|[one, other]| format!("These overlap: {one} and {other}.\n")));
    summary += &start(&plan.start);
    sections([
        summary,
        table("LIMIT NEEDED AVAILABLE", plan.limits.iter().map(limit).collect()),
        table(
            "SUBNET CIDR IDLE SMALLEST MOST-NODES",
            plan.subnets.iter().map(|entry| subnet(entry, plan.block)).collect(),
        ),
        table("GROUP TYPE NODES PODS ENIS ADDRESSES MAXPODS", plan.groups.iter().map(group).collect()),
        remarks("Notice", &plan.notices),
    ])
}

/// Says how long EC2's API rate limits would delay the fleet if all its nodes started at once.
fn start(start: &StartupDelay) -> String {
    let Some(action) = &start.throttled_by else { return "It starts within EC2's throttles.\n".into() };
    let time = match (start.seconds / 60, start.seconds % 60) {
        (0, seconds) => format!("{seconds} s"),
        (minutes, seconds) => format!("{minutes} min {seconds} s"),
    };
    format!("Starting it all at once takes at least {time}, by EC2's throttle on {action}.\n")
}

/// Returns the table row that compares what the fleet needs with one limit.
fn limit(limit: &Limit) -> Vec<String> {
    let short =
        if limit.holds() { String::new() } else { format!(", {} short", limit.needed - limit.available) };
    vec![limit.what.clone(), limit.needed.to_string(), format!("{}{short}", limit.available)]
}

/// Returns a subnet's table row. For comparison, the row also says how many nodes would fit if each had a fixed range
/// of prefix length `block`.
fn subnet(subnet: &SubnetPlan, block: u8) -> Vec<String> {
    let fixed =
        subnet.most_nodes_with_fixed_blocks.map(|nodes| format!(", or {nodes} with a /{block} for each"));
    vec![
        subnet.name.clone(),
        subnet.cidr.to_string(),
        subnet.idle.to_string(),
        subnet.smallest_prefix_length.map_or_else(|| "over a /16".into(), |length| format!("/{length}")),
        subnet.most_nodes.map_or_else(|| "-".into(), |nodes| format!("{nodes}{}", fixed.unwrap_or_default())),
    ]
}

fn group(group: &GroupPlan) -> Vec<String> {
    let each = [group.pods_per_node.into(), group.enis_per_node, group.addresses_per_node];
    let head = [group.name.clone(), group.node.instance_type.into(), group.nodes.to_string()];
    head.into_iter()
        .chain(each.map(|count| format!("{count} each")))
        .chain([group.max_pods.to_string()])
        .collect()
}
