//! Measures the node's traffic over one interval after another.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use eniac_common::{LoggedFlow, LoggedFlowKey};
use eniac_datapath::live::Live;
use eniac_datapath::{FlowLog, TrafficMaps, VethTraffic};
use eniac_linux::hardware::Sysfs;
use eniac_model::Problem;
use eniac_model::flow_log::{ConnectionId, connection_id};
use eniac_model::protocol::Request;
use eniac_model::status::EfaHolders;
use eniac_model::traffic::PodTraffic;
use eniac_output::top::{EfaUse, FlowUse, GroupUse, PodUse, Rates, Sample};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use super::cards;
use super::reading::{Interval, Reading};
use crate::agent::ask;
use crate::inspect::connections::Describer;
use crate::inspect::follow::POLL_INTERVAL;
use crate::inspect::{Node, Pod, VERSION, string};

const AGENT_TIMEOUT: Duration = Duration::from_secs(1);

type Flows = HashMap<ConnectionId, (LoggedFlowKey, LoggedFlow)>;

pub struct Sampler<'a> {
    maps: TrafficMaps,
    log: FlowLog,
    describer: Describer<'a>,
    /// The agent's last answer. Its default stands in while the agent is down.
    holders: EfaHolders,
    last_reading: Reading,
    last_flows: Flows,
}

impl<'a> Sampler<'a> {
    pub async fn start(live: &'a Live) -> Result<Self, Problem> {
        let describer = Describer::new(live).await?;
        let maps = TrafficMaps::find()?;
        let holders: EfaHolders = ask(Request::EfaHolders, AGENT_TIMEOUT).unwrap_or_default();
        let (log, _) = live.flow_log()?;
        let last_reading = Reading::take(&maps, &describer.node, &Sysfs(holders.sysfs.clone()))?;
        Ok(Self { last_flows: flows_in(&log).collect(), maps, log, describer, holders, last_reading })
    }

    pub fn node(&self) -> &Node {
        &self.describer.node
    }

    /// Waits until `length` has passed since the last sample.
    pub async fn next(&mut self, length: Duration) -> Result<Sample, Problem> {
        let deadline = Instant::from_std(self.last_reading.time) + length;
        let mut flows = Flows::new();
        loop {
            sleep_until(deadline.min(Instant::now() + POLL_INTERVAL)).await;
            self.log.poll()?;
            flows.extend(flows_in(&self.log));
            if Instant::now() >= deadline {
                break;
            }
        }
        let mut reading = Reading::take(&self.maps, self.node(), &Sysfs(self.holders.sysfs.clone()))?;
        for (index, veth) in &mut reading.veths {
            self.last_reading.veths.get(index).inspect(|earlier| veth.traffic.raise_to(&earlier.traffic));
        }
        let entries: Vec<_> = flows.values().copied().collect();
        self.describer.reread_node(&entries).await?;
        self.describer.prepare(&entries).await?;
        let notices = self.ask_for_holders().err().into_iter().collect();

        let interval = Interval { before: &self.last_reading, after: &reading };
        let pods = pods(&self.describer.node, &self.holders, &interval);
        let sample = Sample {
            version: VERSION,
            time: Timestamp::now(),
            interval_seconds: interval.seconds(),
            cards: cards::describe(&self.describer.node.tables, &pods, &interval),
            pods,
            flows: busy_flows(&mut self.describer, &self.last_flows, &flows, &interval),
            notices,
        };
        self.last_reading = reading;
        self.last_flows = flows;
        Ok(sample)
    }

    fn ask_for_holders(&mut self) -> Result<(), Problem> {
        if self.node().tables.cards.values().any(|card| card.has_efa) {
            self.holders = ask(Request::EfaHolders, AGENT_TIMEOUT).map_err(|problem| {
                Problem::new(
                    format!("the EFAs' pods may be out of date, because {}", problem.cause),
                    problem.fix,
                )
            })?;
        }
        Ok(())
    }
}

fn flows_in(log: &FlowLog) -> impl Iterator<Item = (ConnectionId, (LoggedFlowKey, LoggedFlow))> {
    log.entries().iter().map(|(key, entry)| (connection_id(key, entry), (*key, *entry)))
}

fn pods(node: &Node, holders: &EfaHolders, interval: &Interval<'_>) -> Vec<PodUse> {
    let names: HashMap<_, _> = node.pods.values().filter_map(|pod| Some((pod.veth?, &pod.name))).collect();
    // A multi-NIC pod has several veths.
    let mut traffic = BTreeMap::<&String, [PodTraffic; 2]>::new();
    for (index, VethTraffic { veth, traffic: after }) in &interval.after.veths {
        let sums = traffic.entry(names.get(index).copied().unwrap_or(veth)).or_default();
        interval.before.veths.get(index).inspect(|before| sums[0].add(&before.traffic));
        sums[1].add(after);
    }
    // A pod with hostNetwork has no veth, but can hold an EFA.
    for pod in holders.pods_by_device.values().flatten() {
        traffic.entry(pod).or_default();
    }
    let team_of = |pod: &Pod| node.tables.pods.get(&pod.address.into()).filter(|entry| entry.pool != 0);
    let teams: HashMap<_, _> =
        node.pods.values().filter_map(|pod| Some((&pod.name, string(&team_of(pod)?.team)))).collect();
    let describe = |(pod, [before, after]): (&String, [PodTraffic; 2])| {
        let groups = after.groups.iter().map(|(group, counts)| GroupUse {
            card: group.card.map(|card| card.0),
            destination: group.destination.label().into(),
            usage: interval.usage(before.groups.get(group).copied().unwrap_or_default(), *counts),
        });
        PodUse {
            node: None,
            pod: pod.clone(),
            team: teams.get(pod).cloned(),
            usage: interval.usage(before.total, after.total),
            groups: groups.collect(),
            efas: efas_of(pod, node, holders, interval),
        }
    };
    traffic.into_iter().map(describe).collect()
}

fn efas_of(pod: &String, node: &Node, holders: &EfaHolders, interval: &Interval<'_>) -> Vec<EfaUse> {
    let held = holders.pods_by_device.iter().filter(|(_, pods)| pods.contains(pod));
    let describe = |(device, _): (&String, _)| {
        let (card, _) = node.tables.cards.iter().find(|(_, card)| string(&card.efa_device) == *device)?;
        Some(EfaUse {
            device: device.clone(),
            card: *card as u16,
            counters: interval.after.efas.get(device).cloned().unwrap_or_default(),
            per_second: interval.efa_rates(device).unwrap_or_default(),
        })
    };
    held.filter_map(describe).collect()
}

fn busy_flows(
    describer: &mut Describer<'_>,
    before: &Flows,
    after: &Flows,
    interval: &Interval<'_>,
) -> Vec<FlowUse> {
    let rates = after.iter().map(|(id, (key, entry))| {
        let (sent, received) =
            before.get(id).map_or((0, 0), |(_, entry)| (entry.sent.bytes, entry.received.bytes));
        let per_second = Rates {
            sent_bytes: interval.rate(sent, entry.sent.bytes),
            received_bytes: interval.rate(received, entry.received.bytes),
        };
        (per_second, key, entry)
    });
    let mut busy: Vec<_> = rates.filter(|(per_second, ..)| per_second.both() > 0).collect();
    // The busiest flows come first, so that they get their Services' names before the time for that is used up.
    busy.sort_by_key(|(per_second, ..)| std::cmp::Reverse(per_second.both()));
    busy.into_iter()
        .map(|(per_second, key, entry)| FlowUse {
            node: None,
            connection: describer.describe(key, entry),
            per_second,
        })
        .collect()
}
