//! Turns an ordered list of rules into entries of a longest-prefix-match map, for one peer class.
//!
//! A *point* is a protocol and a port as one 24-bit number, with the protocol in the high byte.

use std::ops::RangeInclusive;

use eniac_model::datapath::Decision;
use eniac_model::policy::{PortProtocol, Tier};

pub const POINT_BITS: u32 = 24;
pub const ALL_POINTS: RangeInclusive<u32> = 0..=(1 << POINT_BITS) - 1;

pub fn points(protocol: PortProtocol, ports: &RangeInclusive<u16>) -> RangeInclusive<u32> {
    let point = |port: u16| (protocol as u32) << 16 | u32::from(port);
    point(*ports.start())..=point(*ports.end())
}

/// One range of a rule's ports.
pub struct PortRule {
    pub points: RangeInclusive<u32>,
    pub tier: Tier,
    /// `None` for the action Pass.
    pub decision: Option<Decision>,
}

/// The points whose first `length` bits equal those of `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PointPrefix {
    pub first: u32,
    pub length: u32,
}

/// The points from `first` up to the next span, all of which the rules treat alike.
struct Span {
    first: u32,
    decision: Option<Decision>,
    /// The last tier that has passed these points on.
    passed_by: Option<Tier>,
}

/// `rules` must be in the order of evaluation. A point that no rule decides is covered by no prefix.
pub fn compile(rules: &[PortRule]) -> Vec<(PointPrefix, Decision)> {
    let spans = decide_spans(rules);
    let ends = spans.iter().skip(1).map(|next| next.first).chain([ALL_POINTS.end() + 1]);
    // If every point is decided, one entry serves as the default for the others.
    let is_complete = spans.iter().all(|span| span.decision.is_some());
    let default = spans.last().and_then(|span| span.decision).filter(|_| is_complete);
    let mut entries = Vec::from_iter(default.map(|decision| (PointPrefix { first: 0, length: 0 }, decision)));
    for (span, end) in spans.iter().zip(ends) {
        if let Some(decision) = span.decision.filter(|_| span.decision != default) {
            entries.extend(prefixes(span.first, end).map(|prefix| (prefix, decision)));
        }
    }
    entries
}

fn decide_spans(rules: &[PortRule]) -> Vec<Span> {
    let bounds = rules.iter().flat_map(|rule| [*rule.points.start(), rule.points.end() + 1]);
    let mut firsts: Vec<_> = bounds.chain([0]).filter(|point| ALL_POINTS.contains(point)).collect();
    firsts.sort_unstable();
    firsts.dedup();
    let mut spans: Vec<_> =
        firsts.into_iter().map(|first| Span { first, decision: None, passed_by: None }).collect();
    for rule in rules {
        let start = spans.partition_point(|span| span.first < *rule.points.start());
        let covered = spans[start..].iter_mut().take_while(|span| rule.points.contains(&span.first));
        for span in covered.filter(|span| span.decision.is_none() && span.passed_by != Some(rule.tier)) {
            span.decision = rule.decision;
            span.passed_by = Some(rule.tier);
        }
    }
    spans.dedup_by_key(|span| span.decision);
    spans
}

/// Returns the fewest prefixes that cover the points from `first` up to, but not including, `end`.
fn prefixes(mut first: u32, end: u32) -> impl Iterator<Item = PointPrefix> {
    std::iter::from_fn(move || {
        let free_bits = first.trailing_zeros().min(end.checked_sub(first)?.checked_ilog2()?);
        let prefix = PointPrefix { first, length: POINT_BITS - free_bits };
        first += 1 << free_bits;
        Some(prefix)
    })
}
