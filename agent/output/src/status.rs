//! Formatting `eniac status` for a terminal.

use std::collections::BTreeSet;

use eniac_model::ec2::BlockKind;
use eniac_model::status::{Budget, Card, Details, Eni, PcieRoot, Pod, Pool, Status, Unavailable};
use eniac_model::text::ranges;
use eniac_model::{EniKind, Slot};

use crate::text::{Rows, align, fold, pool_name, rate, remarks, sections, table};

pub fn render(status: &Status) -> String {
    let mut summary = vec![vec!["State".into(), if status.ready { "ready" } else { "NOT READY" }.to_owned()]];
    let mut tables = Vec::new();
    if let Some(details) = &status.details {
        summary.extend(overview(details));
        let pool = if has_teams(details) { " POOL" } else { "" };
        tables = vec![
            table("POOL SUBNETS GROUPS SNAT ENIS PODS FREE PENDING", pools(details)),
            table("CARD SLOTS DEVICES", cards(details)),
            table("CARDS IP NUMA PODS EFA LIMITS", bandwidth_groups(details)),
            table("ROOT NUMA CARDS DEVICES PODS", pcie_roots(details)),
            table(&format!("SLOT ENI TYPE LINK SUBNET PODS FREE STATE{pool}"), enis(details)),
            table(&format!("POD ADDRESS SLOT VETH CACHE{pool}"), pods(details)),
            table("STRIPED SOURCES", striped(details)),
            table("PREFIX-LIST RANGES", prefix_lists(details)),
            table("NOT-DIRECT RULE", exceptions(details)),
            table("UNAVAILABLE UNTIL WHY", unavailable(details)),
        ];
    }
    let head = [align(summary), remarks("Problem", &status.problems), remarks("Notice", &status.notices)];
    sections(head.into_iter().chain(tables))
}

fn overview(details: &Details) -> Rows {
    let Details { node, network, addresses, nat, flow_cache: cache, .. } = details;
    let origin = network.eniconfig.as_ref().map_or_else(String::new, |name| format!(" (ENIConfig {name})"));
    let drops = details
        .drops
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|(reason, count)| format!("{count} {reason}"));
    let translation =
        if nat.enabled { format!("{} of {} flows", nat.pod_flows, nat.pod_capacity) } else { "off".into() };
    let caching = if cache.enabled {
        format!(
            "{} of {} entries; {} hits, {} misses",
            cache.entries, cache.capacity, cache.hits, cache.misses
        )
    } else {
        "off".into()
    };
    let direct = &details.direct_path;
    let direct = if direct.enabled {
        format!("{} flows so far; {} Service ports", direct.opened, direct.service_ports)
    } else {
        "off".into()
    };
    let policy = &details.network_policy;
    let policies = match policy.mode.as_str() {
        "off" => "off".into(),
        mode => format!("{mode}; {} in the cluster, restricting {} pods here", policy.policies, policy.pods),
    };
    let lines = [
        (
            "Node",
            format!("{}, a {} in {}, at {}", node.instance_id, node.instance_type, node.zone, node.address),
        ),
        (
            "New pods",
            format!(
                "subnet {}, groups {}{origin}",
                join_or_none(&network.subnets),
                join_or_none(&network.security_groups)
            ),
        ),
        (
            "Addresses",
            format!(
                "{} in use, {} free, {} cooling; at most {}",
                addresses.assigned, addresses.free, addresses.cooling, addresses.capacity
            ),
        ),
        ("SNAT", translation),
        ("Cache", caching),
        ("Direct", direct),
        ("Policy", policies),
        ("Dropped", join_or_none(drops)),
    ];
    lines.into_iter().map(|(label, text)| vec![label.to_owned(), text]).collect()
}

fn has_teams(details: &Details) -> bool {
    details.pools.iter().any(|pool| pool.team.is_some())
}

/// Adds the cell of the column POOL, which only a node with teams has.
fn with_pool(mut row: Vec<String>, team: Option<&str>, details: &Details) -> Vec<String> {
    row.extend(has_teams(details).then(|| pool_name(team)));
    row
}

fn pools(details: &Details) -> Rows {
    let row = |pool: &Pool| {
        let names = [
            pool_name(pool.team.as_deref()),
            join_or_none(&pool.subnets),
            join_or_none(&pool.security_groups),
        ];
        let counts = [pool.enis, pool.pods, pool.free, pool.pending].map(|count| count.to_string());
        names.into_iter().chain([pool.snat.clone()]).chain(counts).collect()
    };
    details.pools.iter().filter(|_| has_teams(details)).map(row).collect()
}

/// Returns the rows of the cards. Neighbouring cards with equal cells share a row, since a p5's 32 cards would
/// otherwise fill the screen.
fn cards(details: &Details) -> Rows {
    let rows = details.cards.iter().map(|card| {
        let on_card = details.enis.iter().filter(|eni| eni.card == card.card);
        let devices = join_or_none(on_card.map(|eni| format!("{}: {}", eni.device, kind(eni))));
        let limit = if card.carries_ip { "" } else { ", no IP" };
        (card.card.0, [format!("{} of {}{limit}", card.slots_used, card.slots), devices])
    });
    fold(rows.collect(), ranges)
}

/// Returns one row for each group of cards that share their IP bandwidth.
fn bandwidth_groups(details: &Details) -> Rows {
    let row = |cards: &[Card]| {
        let nodes: BTreeSet<_> = cards.iter().filter_map(|card| card.numa_node).collect();
        let limits = fold(cards.iter().map(|card| (card.card.0, [limits(card, details)])).collect(), ranges);
        let limits =
            limits.iter().filter(|row| !row[1].is_empty()).map(|row| row.join(": ")).collect::<Vec<_>>();
        vec![
            ranges(cards.iter().map(|card| card.card.0)),
            if cards[0].ip_mbps == 0 { "-".into() } else { rate(u64::from(cards[0].ip_mbps) * 1_000_000) },
            if nodes.is_empty() { "-".into() } else { join_or_none(nodes) },
            cards.iter().map(|card| card.pods).sum::<usize>().to_string(),
            join_or_none(cards.iter().filter_map(|card| card.efa_device.as_ref())),
            if limits.is_empty() { "none".into() } else { limits.join("; ") },
        ]
    };
    details.cards.chunk_by(|a, b| a.group == b.group).map(row).collect()
}

/// Describes what restricts a card's IP traffic: its reservation, budgets and guards.
fn limits(card: &Card, details: &Details) -> String {
    let budget = |direction: &str, budget: &Budget| {
        Some(format!(
            "{} {direction}{}",
            rate(budget.bits_per_second?),
            if budget.paced { " (paced)" } else { "" }
        ))
    };
    let guards = details.enis.iter().filter(|eni| eni.card == card.card && eni.guard != "off");
    let guards: BTreeSet<_> = guards.map(|eni| format!("{} guard", eni.guard)).collect();
    let limits =
        [card.reserved.then(|| "reserved".into()), budget("out", &card.egress), budget("in", &card.ingress)];
    limits.into_iter().flatten().chain(guards).collect::<Vec<_>>().join(", ")
}

/// Returns one row for each PCIe root, with the pods that have its devices. A node that has only ENAs has no rows.
fn pcie_roots(details: &Details) -> Rows {
    let row = |root: &PcieRoot| {
        let counts = ["gpu", "neuron", "efa", "ena"].into_iter().filter_map(|kind| {
            let count = root.devices.iter().filter(|device| device.kind == kind).count();
            (count > 0).then(|| format!("{count} {kind}"))
        });
        let pods: BTreeSet<_> = root.devices.iter().flat_map(|device| &device.pods).collect();
        vec![
            root.name.clone(),
            root.numa_node.map_or("-".into(), |node| node.to_string()),
            if root.cards.is_empty() { "none".into() } else { ranges(root.cards.iter().map(|card| card.0)) },
            join_or_none(counts),
            join_or_none(pods),
        ]
    };
    let has_only_enas =
        details.pcie_roots.iter().flat_map(|root| &root.devices).all(|device| device.kind == "ena");
    details.pcie_roots.iter().filter(|_| !has_only_enas).map(row).collect()
}

fn prefix_lists(details: &Details) -> Rows {
    let lists = details.prefix_lists.iter();
    lists
        .map(|list| vec![list.name.clone(), list.ranges.map_or("not read".into(), |count| count.to_string())])
        .collect()
}

fn exceptions(details: &Details) -> Rows {
    let exceptions = details.direct_path.exceptions.iter();
    exceptions.map(|exception| vec![exception.traffic.clone(), exception.rule.clone()]).collect()
}

fn striped(details: &Details) -> Rows {
    details.pods.iter().filter_map(|pod| Some(vec![name(pod), join_or_none(pod.lanes.as_ref()?)])).collect()
}

fn name(pod: &Pod) -> String {
    if pod.name.is_empty() { pod.container_id.clone() } else { pod.name.clone() }
}

fn enis(details: &Details) -> Rows {
    let row = |eni: &Eni| {
        let cells = vec![
            slot(eni).to_string(),
            eni.id.to_string(),
            kind(eni).into(),
            join_or_none(&eni.link),
            eni.subnet.to_string(),
            eni.pods.to_string(),
            eni.free.to_string(),
            eni.state.clone(),
        ];
        with_pool(cells, eni.team.as_deref(), details)
    };
    details.enis.iter().filter(|eni| eni.kind != EniKind::EfaOnly).map(row).collect()
}

fn pods(details: &Details) -> Rows {
    let mut rows: Rows = details
        .pods
        .iter()
        .map(|pod| {
            let eni = details.enis.iter().find(|eni| Some(&eni.id) == pod.eni.as_ref());
            let cells = vec![
                name(pod),
                join_or_none(&pod.addresses),
                join_or_none(eni.map(slot))
                    + &pod.branch.map(|branch| format!(" VLAN {}", branch.vlan)).unwrap_or_default(),
                pod.veth.clone(),
                pod.flow_cache.clone(),
            ];
            with_pool(cells, pod.team.as_deref(), details)
        })
        .collect();
    rows.sort();
    rows
}

/// Returns rows for what EC2 has recently refused, each with the time until which eniac will not ask again.
fn unavailable(details: &Details) -> Rows {
    let (cards, others): (Vec<_>, Vec<_>) =
        details.unavailable.iter().partition(|failure| failure.card.is_some());
    let row = |what: String, failure: &Unavailable| {
        vec![what, format!("{:.0}", failure.until), format!("{}: {}", failure.code, failure.message)]
    };
    let cards = cards.chunk_by(|a, b| a.code == b.code).map(|run| {
        row(format!("card {}", ranges(run.iter().filter_map(|failure| Some(failure.card?.0)))), run[0])
    });
    let others = others.into_iter().map(|failure| {
        let what = match (failure.kind, &failure.eni) {
            _ if failure.trunk => "a trunk".into(),
            _ if let Some(team) = &failure.team => {
                format!("new ENIs of {team} in {}", join_or_none(&failure.subnet))
            }
            (_, Some(eni)) => format!("more addresses on {eni}"),
            (Some(BlockKind::Prefix), _) => format!("prefixes in {}", join_or_none(&failure.subnet)),
            (Some(BlockKind::Single), _) => format!("addresses in {}", join_or_none(&failure.subnet)),
            (None, None) => format!("new ENIs in {}", join_or_none(&failure.subnet)),
        };
        row(what, failure)
    });
    cards.chain(others).collect()
}

fn slot(eni: &Eni) -> Slot {
    Slot { card: eni.card, device: eni.device }
}

fn kind(eni: &Eni) -> &'static str {
    match eni.kind {
        EniKind::Interface => "interface",
        EniKind::Efa => "efa",
        EniKind::EfaOnly => "efa-only",
        EniKind::Trunk => "trunk",
        EniKind::Other => "other",
    }
}

fn join_or_none(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
