//! The `eniac_` series. Their names and labels are stable.

use std::collections::BTreeMap;

use eniac_linux::hardware::Hardware;
use eniac_model::ec2::BlockKind;
use eniac_model::status::{Details, DirectPath, FlowCache, NetworkPolicy, Pool, Status, Unavailable};
use eniac_model::traffic::PodTraffic;

use crate::cards::Readings;
use crate::counts::Counts;
use crate::page::{Labels, Page, by, or_empty};

/// The values of the label `scope` of `offerings_unavailable`, which says what is marked as failing.
const SCOPES: [&str; 6] = ["card", "addresses", "prefixes", "new_eni", "eni", "trunk"];

/// `pods` is each pod's traffic by `namespace/name`, if the series may name pods.
pub fn page(
    status: &Status,
    counts: &Counts,
    pods: Option<&BTreeMap<String, PodTraffic>>,
    hardware: &Hardware,
) -> Page {
    let mut page = Page { prefix: "eniac_", ..Page::default() };
    page.gauges("build_info", "The agent's version", [(by("version", &env!("CARGO_PKG_VERSION")), 1)]);
    page.gauge("ready", "Whether a pod would get an address now", status.ready.into());
    page.gauge("problems", "Problems that `eniac status` lists", status.problems.len());
    page.adds_and_calls(counts);
    if let Some(details) = &status.details {
        page.pool(details);
        page.pools(&details.pools);
        let readings = Readings::take(details, hardware);
        page.cards(details, &readings);
        page.traffic(details);
        page.pod_traffic(details, pods, &readings);
        page.topology(details);
        page.faults(details);
        page.datapath(details);
        page.flow_cache(&details.flow_cache);
        page.direct_path(&details.direct_path);
        page.network_policy(&details.network_policy);
    }
    page
}

impl Page {
    fn adds_and_calls(&mut self, Counts { granted, refused, invalid, calls, .. }: &Counts) {
        let adds = [("granted", granted.get_sample_count()), ("refused", *refused), ("invalid", *invalid)];
        let adds = adds.map(|(result, count)| (by("result", &result), count));
        self.counters("adds_total", "Requests for a pod address that were answered", adds);
        self.histogram(
            "add_duration_seconds",
            "How long the agent took to grant a pod address",
            Labels::new(),
            granted,
        );
        let ended = calls.ended.iter().map(|((action, code), total)| {
            ([by("action", action), by("code", &code.as_deref().unwrap_or("OK"))].concat(), total.count)
        });
        self.counters("ec2_calls_total", "EC2 calls, by action and by error code or OK", ended);
        self.counters_by("ec2_failures_total", "EC2 calls that failed", "kind", &calls.failures);
    }

    fn pools(&mut self, pools: &[Pool]) {
        let labels = |pool: &Pool| by("team", &or_empty(pool.team.as_ref()));
        let each = |value: fn(&Pool) -> usize| pools.iter().map(move |pool| (labels(pool), value(pool)));
        let addresses = pools.iter().flat_map(|pool| {
            let states = [("assigned", pool.pods), ("free", pool.free), ("cooling", pool.cooling)];
            states.map(|(state, count)| ([labels(pool), by("state", &state)].concat(), count))
        });
        self.gauges("pool_addresses", "Pod addresses in a pool, by state", addresses);
        self.gauges("pool_enis", "ENIs of a pool", each(|pool| pool.enis));
        self.gauges(
            "pool_pending_pods",
            "Pods that are bound to the node and have no address yet",
            each(|pool| pool.pending),
        );
        self.gauges(
            "pool_blocked",
            "Whether something keeps a pool's pending pods from an address",
            each(|pool| pool.problem.is_some().into()),
        );
    }

    fn pool(&mut self, Details { addresses, unavailable, enis, .. }: &Details) {
        let states =
            [("assigned", addresses.assigned), ("free", addresses.free), ("cooling", addresses.cooling)];
        self.gauges(
            "addresses",
            "Pod addresses in the pool, by state",
            states.map(|(state, count)| (by("state", &state), count)),
        );
        self.gauge(
            "address_capacity",
            "Pod addresses that this node's ENI slots could hold",
            addresses.capacity,
        );
        self.gauge(
            "addresses_remaining",
            "Additional pods that can get an address at present",
            addresses.remaining,
        );
        self.gauge("adds_waiting", "Pods that are waiting for an address", addresses.waiting);
        let count_in = |scope| unavailable.iter().filter(|offering| scope_of(offering) == scope).count();
        let counts = SCOPES.map(|scope| (by("scope", &scope), count_in(scope)));
        self.gauges("offerings_unavailable", "Cards, subnets and ENIs that are marked as failing", counts);
        let pods = enis.iter().filter(|eni| eni.address.is_some()).map(|eni| {
            ([by("eni", &eni.id), by("card", &eni.card), by("device", &eni.device)].concat(), eni.pods)
        });
        self.gauges("eni_pods", "Pods on an ENI", pods);
    }

    fn datapath(&mut self, Details { nat, drops, events, repairs, .. }: &Details) {
        let nat_tables = |pods, host| tables([("pods", pods), ("host", host)]);
        self.gauges(
            "nat_flows",
            "Flows in a NAT table at the last sweep",
            nat_tables(nat.pod_flows, nat.host_flows),
        );
        self.gauges(
            "nat_established_flows",
            "Flows in a NAT table that cannot be evicted, at the last sweep",
            nat_tables(nat.pod_established, nat.host_established),
        );
        self.gauges(
            "nat_capacity",
            "Flows that a NAT table can hold",
            nat_tables(nat.pod_capacity, nat.host_capacity),
        );
        self.counters_by("dropped_packets_total", "Packets that the eBPF programs dropped", "reason", drops);
        self.counters_by(
            "datapath_events_total",
            "Events other than drops that the eBPF programs count",
            "event",
            events,
        );
        self.counters_by(
            "repairs_total",
            "Kernel objects that eniac restored after another program changed them",
            "part",
            repairs,
        );
    }

    fn network_policy(&mut self, policy: &NetworkPolicy) {
        let modes = ["enforce", "audit", "off"].map(|mode| (by("mode", &mode), (policy.mode == mode).into()));
        self.gauges("network_policy_mode", "Whether eniac applies network policy in this mode", modes);
        self.gauge("network_policies", "Network policies in the cluster", policy.policies);
        self.gauge("network_policy_pods", "Pods of this node that a network policy restricts", policy.pods);
        self.gauge("network_policy_entries", "Entries of the compiled rules", policy.entries);
        self.gauge("network_policy_capacity", "Entries that the rules in use may have", policy.capacity);
    }

    fn direct_path(&mut self, direct: &DirectPath) {
        self.gauge(
            "direct_path_enabled",
            "Whether new flows may take the direct path",
            direct.enabled.into(),
        );
        self.gauge(
            "direct_path_exceptions",
            "Rules of the node that keep traffic on the stack path",
            direct.exceptions.len(),
        );
        self.gauge(
            "direct_path_service_ports",
            "Service ports whose endpoints eniac picks",
            direct.service_ports,
        );
        self.counter("direct_path_flows_total", "New flows that took the direct path", direct.opened);
        self.counter(
            "direct_path_packets_total",
            "Packets of direct flows that had no cache entry",
            direct.packets,
        );
        self.counter(
            "direct_path_released_total",
            "Direct flows that were given to conntrack",
            direct.released,
        );
    }

    fn flow_cache(&mut self, cache: &FlowCache) {
        self.gauge("flow_cache_enabled", "Whether flows are being cached", cache.enabled.into());
        // The label value `once_cached` stands for the connections that the flow cache tracks.
        let cache_tables = |flows, connections| tables([("flows", flows), ("once_cached", connections)]);
        let entries = cache_tables(cache.entries, cache.connections);
        let capacity = cache_tables(cache.capacity, cache.connection_capacity);
        self.gauges("flow_cache_entries", "Live flow cache entries at the last sweep", entries);
        self.gauges("flow_cache_capacity", "Entries that the flow cache can hold", capacity);
        self.counter("flow_cache_hits_total", "Packets that the cache forwarded", cache.hits);
        self.counter("flow_cache_misses_total", "Packets that the cache left to the stack", cache.misses);
        self.counter("flow_cache_learned_total", "Misses that made or renewed an entry", cache.learned);
        self.counters_by(
            "flow_cache_not_cached_total",
            "Misses that made no entry",
            "reason",
            &cache.not_cached,
        );
    }
}

fn tables(sizes: [(&str, u32); 2]) -> [(Labels, usize); 2] {
    sizes.map(|(table, size)| (by("table", &table), size as usize))
}

fn scope_of(offering: &Unavailable) -> &'static str {
    match offering {
        Unavailable { card: Some(_), .. } => "card",
        Unavailable { kind: Some(BlockKind::Single), .. } => "addresses",
        Unavailable { kind: Some(BlockKind::Prefix), .. } => "prefixes",
        Unavailable { subnet: Some(_), .. } => "new_eni",
        Unavailable { eni: Some(_), .. } => "eni",
        Unavailable { .. } => "trunk",
    }
}
