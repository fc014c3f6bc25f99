//! Formats a sample as tables that fit 80 columns.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use eniac_model::text::json_name;
use eniac_model::traffic::DestinationClass;

use super::sample::{CardUse, FlowUse, PodUse, Sample};
use super::view::View;
use crate::text::{Rows, amount, compact_table, pool_name, printable, sections};

/// A table's blank line and headings.
const LINES_ABOVE_TABLE: usize = 2;
/// The lines of a screen that are not rows, with the title and the three tables that every node has.
const FIXED_LINES: usize = 1 + 3 * LINES_ABOVE_TABLE;
/// A screen shows at most this many notices.
const MAX_NOTICES: usize = 2;

#[derive(Clone, Copy)]
pub enum Length {
    /// The text is the live view, and has at most this many lines.
    Screen(usize),
    /// Each table has at most this many rows.
    Rows(usize),
}

/// Formats the sample, within `width` if that is given.
pub fn render(sample: &Sample, view: &View, width: Option<usize>, length: Length) -> String {
    let has_efas = sample.cards.iter().any(|card| card.efa_per_second.is_some());
    let is_in_use = |card: &&CardUse| {
        card.pods > 0 || card.per_second.both() + card.efa_per_second.unwrap_or_default().both() > 0
    };
    let mut pods: Rows = sample.pods.iter().map(|pod| pod_row(pod, has_efas)).collect();
    let mut cards: Rows =
        sample.cards.iter().filter(is_in_use).map(|card| card_row(card, has_efas)).collect();
    let mut flows: Rows = sample.flows.iter().map(flow_row).collect();
    let mut pools = pool_rows(&sample.pods);
    let mut notices: Vec<_> =
        sample.notices.iter().map(|notice| format!("Notice: {}\n", printable(&notice.to_string()))).collect();
    match length {
        Length::Rows(rows) => {
            [&mut pods, &mut pools, &mut cards, &mut flows].into_iter().for_each(|table| table.truncate(rows))
        }
        Length::Screen(height) => {
            notices.truncate(MAX_NOTICES);
            let rows = height.saturating_sub(FIXED_LINES + notices.len());
            pools.truncate(rows / 4);
            let rows =
                rows.saturating_sub(if pools.is_empty() { 0 } else { pools.len() + LINES_ABOVE_TABLE });
            cards.truncate((rows / 4).max(rows.saturating_sub(pods.len() + flows.len())));
            flows.truncate((rows / 4).max(rows.saturating_sub(pods.len() + cards.len())));
            pods.truncate(rows.saturating_sub(cards.len() + flows.len()));
        }
    }
    let node = if sample.pods.iter().any(|pod| pod.node.is_some())
        || sample.cards.iter().any(|card| card.node.is_some())
    {
        "NODE "
    } else {
        ""
    };
    let efa = if has_efas { " EFA" } else { "" };
    // With a column for the node, the pod's name would be too short to recognise if every column were kept.
    let outside = if node.is_empty() { " OUTSIDE" } else { "" };
    sections([
        title(sample, view, matches!(length, Length::Screen(_))) + &notices.concat(),
        compact_table(&format!("{node}POD CARD SENT RECV{outside}{efa} CONN DROP TOTAL"), pods, width),
        compact_table("POOL PODS SENT RECV OUTSIDE TOTAL", pools, width),
        compact_table(&format!("{node}CARD SENT RECV{efa} OF-LINK OF-BUDGET BUSIEST"), cards, width),
        compact_table(&format!("{node}FLOW PEER CARD SENT RECV"), flows, width),
    ])
}

fn title(sample: &Sample, view: &View, takes_keys: bool) -> String {
    let only: Vec<_> =
        view.destination.iter().cloned().chain(view.card.map(|card| format!("card {card}"))).collect();
    let only = if only.is_empty() { String::new() } else { format!(", {} only", only.join(" ")) };
    let keys = if takes_keys { "  s:sort q:quit" } else { "" };
    let time = sample.time.strftime("%H:%M:%SZ");
    let pods = if sample.pods.len() == 1 { "1 pod".into() } else { format!("{} pods", sample.pods.len()) };
    format!("{time}  {pods} by {}{only}, rates in bit/s{keys}\n", json_name(view.sort))
}

fn bits(bytes_per_second: u64) -> String {
    amount(bytes_per_second.saturating_mul(8))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// The bytes a second between a pod and outside the VPC.
fn outside_rate(pod: &PodUse) -> u64 {
    let outside = pod.groups.iter().filter(|group| group.destination == DestinationClass::Outside.label());
    outside.fold(0, |sum: u64, group| sum.saturating_add(group.usage.per_second.bytes()))
}

/// Sums the pods by pool, busiest pool first. There are no rows unless a pod is a team's.
fn pool_rows(pods: &[PodUse]) -> Rows {
    if pods.iter().all(|pod| pod.team.is_none()) {
        return Rows::new();
    }
    let mut pools = BTreeMap::<_, [u64; 5]>::new();
    for pod in pods {
        let rate = pod.usage.per_second;
        let values = [1, rate.sent_bytes, rate.received_bytes, outside_rate(pod), pod.usage.counts.bytes()];
        for (sum, value) in pools.entry(pod.team.as_deref()).or_default().iter_mut().zip(values) {
            *sum = sum.saturating_add(value);
        }
    }
    let mut pools: Vec<_> = pools.into_iter().collect();
    pools.sort_by_key(|(_, [_, sent, received, ..])| Reverse(sent.saturating_add(*received)));
    let row = |(team, [pods, sent, received, outside, total]): (_, [u64; 5])| {
        vec![
            pool_name(team),
            pods.to_string(),
            bits(sent),
            bits(received),
            bits(outside),
            amount(total) + "B",
        ]
    };
    pools.into_iter().map(row).collect()
}

fn pod_row(pod: &PodUse, has_efas: bool) -> Vec<String> {
    let rate = pod.usage.per_second;
    let mut row: Vec<_> = pod.node.iter().cloned().collect();
    row.extend([pod.pod.clone(), busiest_card(pod), bits(rate.sent_bytes), bits(rate.received_bytes)]);
    row.extend(pod.node.is_none().then(|| bits(outside_rate(pod))));
    row.extend(has_efas.then(|| or_dash((!pod.efas.is_empty()).then(|| bits(pod.efa_bytes_per_second())))));
    row.extend([amount(rate.connections()), amount(rate.drops()), amount(pod.usage.counts.bytes()) + "B"]);
    row
}

/// Returns the card that carries most of the pod's traffic, and how many others carry some, as in `4+7`.
fn busiest_card(pod: &PodUse) -> String {
    let of_ip = pod
        .groups
        .iter()
        .filter_map(|group| Some((group.card?, group.usage.per_second.bytes(), group.usage.counts.bytes())));
    let of_efas = pod.efas.iter().map(|efa| (efa.card, efa.per_second.both(), 0));
    let mut cards = BTreeMap::<u16, [u64; 2]>::new();
    for (card, rate, total) in of_ip.chain(of_efas) {
        let sums = cards.entry(card).or_default();
        *sums = [sums[0].saturating_add(rate), sums[1].saturating_add(total)];
    }
    let busiest = cards.iter().min_by_key(|(_, sums)| Reverse(**sums)).map(|(card, _)| card);
    match cards.values().filter(|[rate, _]| *rate > 0).count() {
        0 | 1 => or_dash(busiest),
        in_use => format!("{}+{}", or_dash(busiest), in_use - 1),
    }
}

fn card_row(card: &CardUse, has_efas: bool) -> Vec<String> {
    let percent = |percent: Option<f64>| or_dash(percent.map(|percent| format!("{percent:.0}%")));
    let mut row: Vec<_> = card.node.iter().cloned().collect();
    row.extend([
        card.card.to_string(),
        bits(card.per_second.sent_bytes),
        bits(card.per_second.received_bytes),
    ]);
    row.extend(has_efas.then(|| or_dash(card.efa_per_second.map(|rates| bits(rates.both())))));
    row.extend([
        percent(card.bandwidth_percent),
        percent(card.budget_percent),
        or_dash(card.busiest_pod.as_ref()),
    ]);
    row
}

fn flow_row(FlowUse { node, connection, per_second }: &FlowUse) -> Vec<String> {
    let peer = format!("{}/{}", connection.peer_name(), connection.protocol);
    let cells = [connection.pod.clone(), peer, or_dash(connection.card)];
    node.iter()
        .cloned()
        .chain(cells)
        .chain([per_second.sent_bytes, per_second.received_bytes].map(bits))
        .collect()
}

#[cfg(test)]
mod tests {
    use eniac_model::traffic::Counts;
    use jiff::Timestamp;
    use textwrap::core::display_width;

    use super::*;
    use crate::top::view::Order;
    use crate::top::{Rates, Usage};

    const VIEW: View = View { destination: Vec::new(), card: None, sort: Order::Rate, interval: 1 };

    /// Returns a sample of a full p5 in which every cell is as wide as it can be.
    fn widest_sample(node: Option<&str>) -> Sample {
        let name = format!("{}/\x1b[2J日本{}", "n".repeat(63), "p".repeat(250));
        let counts = Counts::default().combine(Counts::default(), |_, _| 12_300_000_000);
        let rates = Rates { sent_bytes: counts.sent_bytes, received_bytes: counts.received_bytes };
        let node = node.map(String::from);
        let usage = Usage { counts, per_second: counts };
        let pod = PodUse { node: node.clone(), pod: name.clone(), usage, ..PodUse::default() };
        let card = CardUse {
            node,
            per_second: rates,
            efa_per_second: Some(rates),
            busiest_pod: Some(name),
            ..CardUse::default()
        };
        let in_team =
            |number| PodUse { team: Some(format!("{}{}", "t".repeat(250), number % 20)), ..pod.clone() };
        let (pods, cards) = ((0..250).map(in_team).collect(), vec![card; 32]);
        Sample {
            version: 1,
            time: Timestamp::UNIX_EPOCH,
            interval_seconds: 1.0,
            pods,
            cards,
            flows: vec![],
            notices: vec![],
        }
    }

    #[test]
    fn a_full_node_with_the_longest_names_fits_80_by_24() {
        for node in [None, Some("ip-10-100-200-250.ap-southeast-2.compute.internal")] {
            let screen = render(&widest_sample(node), &VIEW, Some(80), Length::Screen(24));
            assert!(screen.lines().count() <= 24 && screen.contains("BUSIEST"), "{screen}");
            assert!(
                screen.lines().all(|line| display_width(line) <= 80 && !line.contains('\x1b')),
                "{screen}"
            );
        }
    }
}
