//! `eniac monitor`: prints the packets that the eBPF programs drop, as the drops happen.

use std::process::ExitCode;
use std::time::Duration;

use anstyle::AnsiColor;
use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};
use eniac_common::{Address, DropReason, DroppedFlow, EniRole, Flow};
use eniac_datapath::live::{Dropped, Live, PolicyView};
use eniac_model::Problem;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::policy::RuleName;
use super::{End, Node, PROTOCOLS, Pod, VERSION, protocol_name, string};
use eniac_output::text::{self, printable};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SECOND: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  eniac monitor
  eniac monitor default/web --reason nat_ports_exhausted
  eniac monitor --reason policy_ingress,policy_egress
  eniac monitor --seconds 10 --json

Each line counts the packets of one flow that were dropped since that flow's previous line.
With --seconds it exits with 0 if it saw no drop, and 1 if it saw any. It exits with 2 if it cannot watch.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Show only packets from or to this pod: NAMESPACE/NAME, NAME or its address.
    pod: Option<String>,
    /// Show only drops for these reasons.
    #[arg(long, ignore_case = true, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(DropReason::ALL.iter().map(|reason| reason.label())))]
    reason: Vec<String>,
    /// The maximum number of flows to print in a second. The rest are summed up in one line.
    #[arg(long, default_value = "20", value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// Stop after this many seconds.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    seconds: Option<u32>,
    /// Print a JSON object on each line.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line {
    version: u32,
    time: Timestamp,
    #[serde(flatten)]
    event: Event,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
enum Event {
    Drop(FlowDrops),
    /// Connections that network policy would deny, and that were forwarded because its mode is `audit`.
    Audit(FlowDrops),
    /// The drops that are not shown. `beyond_rate` counts the packets of the flows that exceeded `--rate`. `unrecorded`
    /// counts the packets, of any pod and reason, whose flow did not fit in the eBPF map that records drops.
    Omitted {
        beyond_rate: u64,
        unrecorded: u64,
    },
}

/// The drops of one flow. The protocol and the addresses are null for a frame that is not IP.
#[derive(Serialize)]
struct FlowDrops {
    reason: &'static str,
    packets: u64,
    from_pod: Option<String>,
    to_pod: Option<String>,
    /// The link on which the packet was dropped. For `eni_down` it is the link that is down.
    link: String,
    #[serde(flatten)]
    dead_eni: Option<DeadEni>,
    protocol: Option<String>,
    source: Option<End>,
    destination: Option<End>,
    #[serde(flatten)]
    denied_by: Option<RuleName>,
}

#[derive(Serialize)]
struct DeadEni {
    eni: String,
    card: u16,
    /// This is `None` if the ENI has no link.
    #[serde(skip)]
    link: Option<String>,
}

impl Flags {
    pub async fn run(self) -> Result<ExitCode, Problem> {
        let live = super::open()?;
        let mut node = Node::read(&live).await?;
        let selected_pod =
            self.pod.as_deref().map(|pod| node.find(pod)).transpose()?.map(|pod| pod.name.clone());
        let policy = live.policy()?;
        let mut monitor = live.monitor()?;
        text::note("Watching for drops.");

        let began = Instant::now();
        let mut has_seen_any = false;
        let mut window_start = began;
        let mut lines_left = self.rate;
        let mut beyond_rate = 0;
        let mut unrecorded = 0;
        loop {
            sleep(POLL_INTERVAL).await;
            let is_over = self.seconds.is_some_and(|seconds| began.elapsed() >= SECOND * seconds);
            let drops = monitor.poll()?;
            if !drops.flows.is_empty() {
                node = Node::read(&live).await?;
            }
            let mut events = Vec::new();
            for dropped in &drops.flows {
                let drop = describe(dropped, &node, &live, &policy);
                if !self.is_selected(&drop, &selected_pod) {
                    continue;
                }
                has_seen_any = true;
                if lines_left == 0 {
                    beyond_rate += drop.packets;
                    continue;
                }
                lines_left -= 1;
                events.push(if dropped.flow.audited { Event::Audit(drop) } else { Event::Drop(drop) });
            }
            unrecorded += drops.unrecorded;
            if is_over || window_start.elapsed() >= SECOND {
                if beyond_rate + unrecorded > 0 {
                    events.push(Event::Omitted { beyond_rate, unrecorded });
                }
                window_start = Instant::now();
                lines_left = self.rate;
                beyond_rate = 0;
                unrecorded = 0;
            }
            let lines: String = events.into_iter().map(|event| self.line(event)).collect();
            let print = if self.json { text::print_data } else { text::print };
            if !print(&lines) || is_over {
                return Ok(if is_over && has_seen_any { ExitCode::FAILURE } else { ExitCode::SUCCESS });
            }
        }
    }

    fn is_selected(&self, drop: &FlowDrops, pod: &Option<String>) -> bool {
        (self.reason.is_empty() || self.reason.iter().any(|reason| reason.eq_ignore_ascii_case(drop.reason)))
            && (pod.is_none() || [&drop.from_pod, &drop.to_pod].contains(&pod))
    }

    fn line(&self, event: Event) -> String {
        let line = Line { version: VERSION, time: Timestamp::now(), event };
        if self.json {
            return text::json_line(&line);
        }
        let description = match line.event {
            Event::Drop(drop) => format!("{}  {}", text::paint(AnsiColor::Red, drop.reason), render(&drop)),
            Event::Audit(drop) => {
                format!("{} (audit)  {}", text::paint(AnsiColor::Yellow, drop.reason), render(&drop))
            }
            Event::Omitted { beyond_rate, unrecorded } => format!(
                "not shown: {beyond_rate} packets beyond --rate, and {unrecorded} whose flows did not fit in the map of drops"
            ),
        };
        format!("{:.3}  {description}\n", line.time)
    }
}

fn describe(Dropped { flow, packets }: &Dropped, node: &Node, live: &Live, policy: &PolicyView) -> FlowDrops {
    let is_ip = flow.source != Address::NONE;
    let source = (flow.source, flow.source_port);
    let destination = (flow.destination, flow.destination_port);
    let name = |pod: Option<&Pod>| pod.map(|pod| pod.name.clone());
    let receiver = pod_of(flow, destination, source, node, live);
    // A packet on a pod's veth is attributed to that pod, even if its source address is forged.
    let on_link = node
        .pod_behind(flow.ifindex)
        .filter(|pod| receiver.is_none_or(|receiver| receiver.address != pod.address));
    let dead_eni = dead_eni(flow, node);
    FlowDrops {
        reason: flow.reason.label(),
        packets: *packets,
        from_pod: name(on_link.or_else(|| pod_of(flow, source, destination, node, live))),
        to_pod: name(receiver),
        link: match &dead_eni {
            Some(dead) => dead.link.clone().unwrap_or_else(|| "no link".into()),
            None => node.link(flow.ifindex),
        },
        dead_eni,
        protocol: is_ip.then(|| protocol_name(flow.protocol)),
        source: is_ip.then(|| End::new(source.0, source.1)),
        destination: is_ip.then(|| End::new(destination.0, destination.1)),
        denied_by: flow.reason.is_policy().then(|| RuleName::of(policy, flow.rule)),
    }
}

/// Returns the ENI that a packet could not leave by. The programs drop such a packet on the link that it was routed to,
/// which is usually the primary ENI's.
fn dead_eni(flow: &DroppedFlow, node: &Node) -> Option<DeadEni> {
    if flow.reason != DropReason::EniDown {
        return None;
    }
    let tables = &node.tables;
    let pod = tables.pods.get(&flow.source);
    let of_source =
        pod.map(|pod| pod.eni_ifindex).or_else(|| Some(tables.addresses.get(&flow.source)?.eni_ifindex));
    if let Some(pod) = pod.filter(|pod| !tables.enis.contains_key(&pod.eni_ifindex)) {
        return Some(DeadEni { eni: string(&pod.eni), card: pod.card, link: None });
    }
    // A packet that was still to be translated needed the primary ENI, or a striped pod's lane.
    let candidates =
        of_source.into_iter().chain([tables.config.primary_ifindex]).chain(tables.enis.keys().copied());
    let mut enis = candidates.filter_map(|ifindex| tables.enis.get(&ifindex));
    let dead = enis.find(|eni| !eni.up && eni.role != EniRole::Foreign)?;
    Some(DeadEni { eni: string(&dead.id), card: dead.card, link: Some(string(&dead.link)) })
}

/// Returns the pod at the local end of a flow. After SNAT the packet has the node's address in place of the pod's.
fn pod_of<'a>(
    flow: &DroppedFlow,
    (local, local_port): (Address, u16),
    (remote, remote_port): (Address, u16),
    node: &'a Node,
    live: &Live,
) -> Option<&'a Pod> {
    node.pod_at(local).or_else(|| {
        node.tables.addresses.get(&local)?;
        let (protocol, _) = *PROTOCOLS.iter().find(|(protocol, _)| *protocol as u32 == flow.protocol)?;
        let inside = live.inside_of(&Flow { protocol, local, remote, local_port, remote_port }).ok()??;
        node.pod_at(inside.local)
    })
}

fn render(drop: &FlowDrops) -> String {
    let end = |end: Option<End>, pod: &Option<String>| {
        let pod = pod.as_deref().map(|pod| format!(" ({})", printable(pod))).unwrap_or_default();
        format!("{}{pod}", end.map_or("?".into(), |end| end.to_string()))
    };
    format!(
        "{} {} > {} on {}{}, {} packet{}{}",
        drop.protocol.as_deref().unwrap_or("not IP:"),
        end(drop.source, &drop.from_pod),
        end(drop.destination, &drop.to_pod),
        printable(&drop.link),
        drop.dead_eni.as_ref().map(|dead| format!(" ({}, card {})", dead.eni, dead.card)).unwrap_or_default(),
        drop.packets,
        if drop.packets == 1 { "" } else { "s" },
        drop.denied_by
            .as_ref()
            .and_then(RuleName::describe)
            .map(|rule| format!(" ({})", printable(&rule)))
            .unwrap_or_default(),
    )
}
