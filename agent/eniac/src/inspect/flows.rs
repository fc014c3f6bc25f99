//! `eniac flows`: the NAT mappings and cache entries that are active. [`follow`](super::follow) prints the flow log.

use std::process::ExitCode;

use clap::{Args, ValueEnum};
use eniac_common::{Address, FlowKey, State};
use eniac_datapath::live::{CachedFlow, Live, Translation};
use eniac_model::Problem;
use eniac_output::PodFilter;
use serde::Serialize;

use super::follow::FollowFlags;
use super::{End, Node, VERSION, protocol_name};
use eniac_output::text::{self, sections, table};

const EXAMPLES: &str = "\
Examples:
  eniac flows
  eniac flows default/web --table nat
  eniac flows --json | jq -r '.nat[].pod' | sort | uniq -c | sort -n
  eniac flows --follow --namespace shop --port 5432
  eniac flows --follow --verdict denied,dropped --json

It exits with 0 if it has read the maps, and 2 if it could not.";

#[derive(Args, Default)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Show only this pod's flows: NAMESPACE/NAME, NAME or its address.
    pod: Option<String>,
    #[command(flatten)]
    pods: PodFilter,
    #[command(flatten)]
    follow: FollowFlags,
    /// Show only this table.
    #[arg(long, ignore_case = true, conflicts_with = "follow")]
    table: Option<Table>,
    /// Also show the node's own flows to outside the VPC. They take ports of the addresses that SNAT uses for pods.
    #[arg(long, conflicts_with_all = ["pod", "namespace", "pods", "follow"])]
    node: bool,
    /// Print JSON. With --follow, each line is one object.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    Nat,
    Cache,
}

#[derive(Serialize)]
pub struct Flows {
    version: u32,
    nat: Vec<Mapping>,
    cache: Vec<CacheEntry>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Mapping {
    /// The pod's name. It is null for a flow of the node, or of a pod that has been deleted.
    pod: Option<String>,
    of_node: bool,
    protocol: String,
    /// The local end before translation.
    inside: End,
    /// The local end after translation, as the remote end sees it.
    outside: End,
    remote: End,
    state: &'static str,
    idle_seconds: u32,
}

/// A flow cache entry, which covers one direction of a flow.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct CacheEntry {
    from_pod: Option<String>,
    to_pod: Option<String>,
    protocol: String,
    #[serde(rename = "comes")]
    incoming: PacketOnLink,
    #[serde(rename = "goes")]
    outgoing: PacketOnLink,
}

/// A packet's link and addresses, as it enters or leaves the node's forwarding path.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct PacketOnLink {
    link: String,
    source: End,
    destination: End,
}

impl Flags {
    pub async fn run(self) -> Result<ExitCode, Problem> {
        if self.follow.is_on() {
            self.follow.run(self.pods, self.pod.as_deref(), self.json).await?;
        } else {
            text::print_report(&self.read().await?, self.json, render)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    pub async fn read(&self) -> Result<Flows, Problem> {
        let live = super::open()?;
        let node = Node::read(&live).await?;
        let pods = node.select(self.pods.clone(), self.pod.as_deref())?;
        let (translations, cached) = self.entries(&live)?;

        let is_selected =
            |pod: &Option<String>| pods.is_everything() || pod.as_ref().is_some_and(|pod| pods.matches(pod));
        let nat = translations
            .iter()
            .filter(|flow| self.node || !flow.belongs_to_node)
            .map(|flow| mapping(flow, &node));
        let mut nat: Vec<_> = nat.filter(|entry| is_selected(&entry.pod)).collect();
        let cache = cached.iter().map(|entry| cache_entry(entry, &node));
        let mut cache: Vec<_> =
            cache.filter(|entry| is_selected(&entry.from_pod) || is_selected(&entry.to_pod)).collect();
        nat.sort();
        cache.sort();
        Ok(Flows { version: VERSION, nat, cache })
    }

    fn entries(&self, live: &Live) -> Result<(Vec<Translation>, Vec<CachedFlow>), eniac_linux::Error> {
        let wants = |table| self.table.is_none_or(|selected| selected == table);
        Ok((
            if wants(Table::Nat) { live.translations()? } else { Vec::new() },
            if wants(Table::Cache) { live.cached_flows()? } else { Vec::new() },
        ))
    }
}

fn mapping(translation: &Translation, node: &Node) -> Mapping {
    let Translation { inside, outside, .. } = translation;
    Mapping {
        pod: node.pod_at(inside.local).map(|pod| pod.name.clone()),
        of_node: translation.belongs_to_node,
        protocol: protocol_name(inside.protocol_number()),
        inside: End::new(inside.local, inside.local_port),
        outside: End::new(outside.local, outside.local_port),
        remote: End::new(outside.remote, if outside.protocol.has_ports() { outside.remote_port } else { 0 }),
        state: match translation.state {
            State::Opening => "opening",
            State::Established => "established",
            State::Retransmitting => "retransmitting",
            State::ClosedInside => "closed-inside",
            State::ClosedOutside => "closed-outside",
            State::Closed => "closed",
            State::Reset => "reset",
        },
        idle_seconds: translation.idle_seconds,
    }
}

fn cache_entry(CachedFlow { comes, goes, .. }: &CachedFlow, node: &Node) -> CacheEntry {
    let pod = |address, key: &FlowKey<Address>| {
        let pod = node.pod_at(address).filter(|pod| pod.veth == Some(key.ifindex));
        pod.map(|pod| pod.name.clone())
    };
    let on_link = |key: &FlowKey<Address>| PacketOnLink {
        link: node.link(key.ifindex),
        source: End::new(key.source, key.source_port),
        destination: End::new(key.destination, key.destination_port),
    };
    CacheEntry {
        from_pod: pod(comes.source, comes),
        to_pod: pod(goes.destination, goes),
        protocol: protocol_name(comes.protocol as u32),
        incoming: on_link(comes),
        outgoing: on_link(goes),
    }
}

fn render(flows: &Flows) -> String {
    let nat = flows.nat.iter().map(|entry| {
        let owner = entry.pod.as_deref().unwrap_or(if entry.of_node { "(node)" } else { "(gone)" });
        let ends = [entry.inside, entry.outside, entry.remote].map(|end| end.to_string());
        [
            &[owner.into(), entry.protocol.clone()][..],
            &ends,
            &[entry.state.into(), format!("{}s", entry.idle_seconds)],
        ]
        .concat()
    });
    let cache = flows.cache.iter().map(|CacheEntry { from_pod, to_pod, protocol, incoming, outgoing }| {
        let change = |before: End, after: End| {
            if before == after { before.to_string() } else { format!("{before} => {after}") }
        };
        vec![
            from_pod.as_ref().unwrap_or(&incoming.link).clone(),
            to_pod.as_ref().unwrap_or(&outgoing.link).clone(),
            protocol.clone(),
            change(incoming.source, outgoing.source),
            change(incoming.destination, outgoing.destination),
        ]
    });
    let titled = |title, count: usize, table: String| match count {
        0 => table,
        _ => format!("{}\n{table}", text::paint(anstyle::AnsiColor::Cyan, &format!("{title}: {count}"))),
    };
    let report = sections([
        titled(
            "NAT mappings",
            nat.len(),
            table("POD PROTOCOL INSIDE OUTSIDE REMOTE STATE IDLE", nat.collect()),
        ),
        titled("Cache entries", cache.len(), table("FROM TO PROTOCOL SOURCE DESTINATION", cache.collect())),
    ]);
    if report.is_empty() { "There are no such flows.\n".into() } else { report }
}
