//! Turns samples into medians and ratios. A ratio compares two contenders (setups) in one case (a kind of destination),
//! and is left out if they did not run.

use serde_json::{Map, Value, json};

use crate::case::Case;
use crate::contender::Contender;
use crate::flow::Workload::{self, Bulk, Connect, ParallelConnect, ParallelRequest, Query, Request};
use crate::name::Name::{
    self, Bare, Cache, Iptables, Ipv6Bare, Ipv6Cache, Nftables, Policy, Rules, Services, Stack,
};
use crate::rounds::Series;
use crate::{kube_proxy, shared};

pub fn report(contenders: &[Contender], all: &[Series]) -> Value {
    let mut figures = shared::machine();
    figures["rounds"] = json!(all[0].samples.len());
    figures["by_case"] = json!({});
    for contender in contenders {
        figures["contenders"][contender.name.to_string()] = describe(contender, all);
    }
    let names = || contenders.iter().map(|contender| contender.name);
    // Two loads of the same programs can differ by 3%, so "the cache" is the median of the contenders that have the
    // cache on.
    let median_ratio = |is_cache: fn(&Name) -> bool, ratio_of: &dyn Fn(Name) -> Option<f64>| {
        let ratios: Vec<_> = names().filter(is_cache).filter_map(ratio_of).collect();
        (!ratios.is_empty()).then(|| quantile(&ratios, 0.5))
    };
    let of_cache =
        |ratio_of: &dyn Fn(Name) -> Option<f64>| median_ratio(|name| matches!(name, Cache(_)), ratio_of);
    for (key, workload) in [("ipv6_cache_vs_bare", Request), ("ipv6_connect_vs_bare", Connect)] {
        add_ratio(&mut figures, key, |case| {
            median_ratio(|name| matches!(name, Ipv6Cache(_)), &|cache| {
                ratio(all, workload, case, cache, Ipv6Bare)
            })
        });
    }
    for (key, workload) in [
        ("cache_vs_bare", Request),
        ("connect_vs_bare", Connect),
        ("query_vs_bare", Query),
        ("parallel_cache_vs_bare", ParallelRequest),
        ("parallel_connect_vs_bare", ParallelConnect),
    ] {
        add_ratio(&mut figures, key, |case| of_cache(&|cache| ratio(all, workload, case, cache, Bare)));
    }
    for (key, workload, rules) in [
        ("rules110_vs_cache", Request, Rules(110)),
        ("rules737_vs_cache", Request, Rules(737)),
        ("rules10_vs_connect", Connect, Rules(10)),
        ("rules110_vs_connect", Connect, Rules(110)),
        ("rules10_vs_query", Query, Rules(10)),
    ] {
        add_ratio(&mut figures, key, |case| of_cache(&|cache| ratio(all, workload, case, rules, cache)));
    }
    for (key, workload) in [("policy_request_vs_none", Request), ("policy_connect_vs_none", Connect)] {
        add_ratio(&mut figures, key, |case| {
            let against_cache = |policy| of_cache(&|cache| ratio(all, workload, case, policy, cache));
            median_ratio(|name| matches!(name, Policy(_)), &against_cache)
        });
    }
    let of_services =
        |ratio_of: &dyn Fn(Name) -> Option<f64>| median_ratio(|name| matches!(name, Services(_)), ratio_of);
    add_ratio(&mut figures, "services5000_vs_24", |case| {
        of_services(&|services| of_cache(&|cache| ratio(all, Connect, case, services, cache)))
    });
    for (key, rules) in [("iptables5000_vs_connect", Iptables(10)), ("nftables5000_vs_connect", Nftables(10))]
    {
        add_ratio(&mut figures, key, |case| of_services(&|eniac| ratio(all, Connect, case, rules, eniac)));
    }
    add_ratio(&mut figures, "rules110_vs_stack", |case| ratio(all, Request, case, Rules(110), Stack(110)));
    add_ratio(&mut figures, "cache737_vs_cache10", |case| ratio(all, Request, case, Cache(737), Cache(10)));
    add_ratio(&mut figures, "bulk_cache_vs_rules", |case| {
        let against = |rules| of_cache(&|cache| ratio(all, Bulk, case, cache, rules));
        names().filter(|name| matches!(name, Rules(_))).filter_map(against).min_by(f64::total_cmp)
    });
    figures
}

fn describe(contender: &Contender, all: &[Series]) -> Value {
    let (kind, pods) = contender.name.kind_and_pods();
    let version = contender.name.version();
    let invalid_drops =
        contender.node.as_ref().and_then(|node| kube_proxy::invalid_drops(contender.name, &node.namespace));
    let mut json = json!({ "kind": kind, "ip_version": version.pick(4, 6), "pods": pods, "invalid_drops": invalid_drops });
    for Series { workload, case, samples, .. } in all.iter().filter(|series| series.name == contender.name) {
        let [q1, median, q3] = [0.25, 0.5, 0.75].map(|fraction| quantile(samples, fraction));
        json[workload.to_string()][case.to_string()] = json!({ "median": median, "q1": q1, "q3": q3 });
    }
    json
}

/// Adds each case's ratio under `by_case`. If every case of `Case::IN_RATIOS` has a ratio, also adds their mean as
/// `key`.
fn add_ratio(figures: &mut Value, key: &str, of_case: impl Fn(Case) -> Option<f64>) {
    let known =
        Case::IN_RATIOS.into_iter().filter_map(|case| Some((case.to_string(), json!(of_case(case)?))));
    let known: Map<_, _> = known.collect();
    if known.len() == Case::IN_RATIOS.len() {
        figures[key] = json!(known.values().filter_map(Value::as_f64).sum::<f64>() / known.len() as f64);
    }
    if !known.is_empty() {
        figures["by_case"][key] = known.into();
    }
}

/// Divides the sample of `over` by the sample of `under` in each round, and returns the median. Slow changes in the
/// machine's speed cancel out within a round.
fn ratio(all: &[Series], workload: Workload, case: Case, over: Name, under: Name) -> Option<f64> {
    let samples = |name: Name| {
        let case = if name.has(case) { case } else { Case::Vpc };
        let found =
            all.iter().find(|series| (series.name, series.workload, series.case) == (name, workload, case));
        found.map(|series| &series.samples)
    };
    let ratios: Vec<_> =
        samples(over)?.iter().zip(samples(under)?).map(|(over, under)| over / under).collect();
    Some(quantile(&ratios, 0.5))
}

fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = fraction * (sorted.len() - 1) as f64;
    let below = sorted[position.floor() as usize];
    let above = sorted[position.ceil() as usize];
    below + (above - below) * position.fract()
}
