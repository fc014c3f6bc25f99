//! The rules of one direction of a pod, from which the map entries for any peer class can be computed.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use eniac_model::datapath::{Decision, PolicyAction, RuleLabel};
use eniac_model::policy::{Action, PeerSelector, PolicyDirection, PortProtocol, PortSelector, Rule, Tier};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::blocks::SelectorId;
use super::peers::{Match, Peers, Question};
use super::ports::{self, ALL_POINTS, PointPrefix, PortRule};
use super::selection::Selection;

#[derive(Debug)]
pub struct Rules {
    /// The rules, in the order of evaluation.
    rules: Vec<CompiledRule>,
    /// The indexes of the rules that have each peer selector.
    by_selector: HashMap<SelectorId, Vec<usize>>,
    /// The indexes of the NetworkPolicy rules that allow every peer. They are evaluated after all others, so that their
    /// entries need not be repeated for each class.
    for_any_peer: Vec<usize>,
    /// The decision for a connection that no rule matches.
    pub default: Decision,
}

#[derive(Debug)]
struct CompiledRule {
    tier: Tier,
    /// `None` for the action Pass.
    decision: Option<Decision>,
    points: Vec<RangeInclusive<u32>>,
    /// The named ports that each peer resolves for itself, with the protocol that they must have.
    peer_ports: Vec<(SelectorId, Option<PortProtocol>)>,
}

impl Rules {
    /// `name_id` returns the id of a rule's name.
    pub fn compile(
        selection: &Selection,
        peers: &mut Peers,
        mut name_id: impl FnMut(RuleLabel) -> u32,
    ) -> Self {
        let default = match isolation_label(selection) {
            Some(label) => Decision { rule: name_id(label), action: PolicyAction::Deny },
            None => Decision::UNRESTRICTED,
        };
        let mut compiled =
            Self { rules: Vec::new(), by_selector: HashMap::new(), for_any_peer: Vec::new(), default };
        for (policy, rule) in selection.rules() {
            let action = match rule.action {
                Action::Allow => Some(PolicyAction::Allow),
                Action::Deny => Some(PolicyAction::Deny),
                Action::Pass => None,
            };
            let label = RuleLabel { policy: policy.title(), rule: rule.name.clone() };
            let decision = action.map(|action| Decision { rule: name_id(label), action });
            compiled.add(CompiledRule::new(rule, policy.tier, decision, selection, peers), rule, peers);
        }
        compiled
    }

    fn add(&mut self, compiled: CompiledRule, rule: &Rule, peers: &mut Peers) {
        let index = self.rules.len();
        let everywhere = [IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())]
            .map(|range| PeerSelector::Block { range, except: Vec::new() });
        if rule.peers.is_none() && compiled.tier == Tier::NetworkPolicy && compiled.peer_ports.is_empty() {
            self.for_any_peer.push(index);
        } else {
            for peer in rule.peers.as_deref().unwrap_or(&everywhere) {
                self.by_selector.entry(peers.register(Question::Peer(peer.clone()))).or_default().push(index);
            }
        }
        self.rules.push(compiled);
    }

    pub fn selectors(&self) -> impl Iterator<Item = SelectorId> {
        let port_names = self.rules.iter().flat_map(|rule| &rule.peer_ports).map(|(id, _)| *id);
        self.by_selector.keys().copied().chain(port_names)
    }

    pub fn name_ids(&self) -> impl Iterator<Item = u32> {
        self.rules.iter().filter_map(|rule| rule.decision).chain([self.default]).map(|decision| decision.rule)
    }

    /// Returns the entries of the class that has this signature.
    pub fn entries_for(&self, signature: &[Match]) -> Vec<(PointPrefix, Decision)> {
        let matching = signature.iter().filter_map(|found| self.by_selector.get(&found.selector));
        let mut indexes: Vec<_> = matching.flatten().copied().collect();
        indexes.sort_unstable();
        indexes.dedup();
        self.entries_of(&indexes, signature)
    }

    /// Returns the entries that apply where a class has none of its own.
    pub fn entries_for_any_peer(&self) -> Vec<(PointPrefix, Decision)> {
        self.entries_of(&self.for_any_peer, &[])
    }

    fn entries_of(&self, indexes: &[usize], signature: &[Match]) -> Vec<(PointPrefix, Decision)> {
        let mut port_rules = Vec::new();
        for rule in indexes.iter().map(|index| &self.rules[*index]) {
            let points = rule.points.iter().cloned().chain(rule.peer_points(signature));
            port_rules.extend(points.map(|points| PortRule {
                points,
                tier: rule.tier,
                decision: rule.decision,
            }));
        }
        if port_rules.is_empty() { Vec::new() } else { ports::compile(&port_rules) }
    }
}

impl CompiledRule {
    fn new(
        rule: &Rule,
        tier: Tier,
        decision: Option<Decision>,
        selection: &Selection,
        peers: &mut Peers,
    ) -> Self {
        let mut compiled = Self { tier, decision, points: Vec::new(), peer_ports: Vec::new() };
        let Some(selectors) = &rule.ports else {
            compiled.points.push(ALL_POINTS);
            return compiled;
        };
        for selector in selectors {
            match selector {
                PortSelector::Range(protocol, range) => compiled.points.push(ports::points(*protocol, range)),
                PortSelector::Named(protocol, name) if selection.direction == PolicyDirection::Egress => {
                    compiled.peer_ports.push((peers.register(Question::PortName(name.clone())), *protocol));
                }
                PortSelector::Named(protocol, name) => {
                    let own = selection.ports.iter().filter(|port| port.name == *name);
                    compiled
                        .points
                        .extend(own.filter_map(|port| named_point(*protocol, (port.protocol, port.number))));
                }
            }
        }
        compiled
    }

    fn peer_points(&self, signature: &[Match]) -> impl Iterator<Item = RangeInclusive<u32>> {
        self.peer_ports.iter().flat_map(|(selector, protocol)| {
            let answers = signature.iter().filter(|found| found.selector == *selector);
            answers.filter_map(|found| named_point(*protocol, found.port?))
        })
    }
}

/// Returns the point of a container port, unless a rule that names the port wants another protocol.
fn named_point(
    wanted: Option<PortProtocol>,
    (protocol, number): (PortProtocol, u16),
) -> Option<RangeInclusive<u32>> {
    wanted.is_none_or(|wanted| wanted == protocol).then(|| ports::points(protocol, &(number..=number)))
}

/// Names the NetworkPolicies that isolate the pod, if there are any.
fn isolation_label(selection: &Selection) -> Option<RuleLabel> {
    let mut isolating = selection.policies().filter(|policy| policy.tier == Tier::NetworkPolicy);
    let policy = isolating.next()?.title();
    let direction = selection.direction.label();
    let rule = match isolating.count() {
        0 => format!("it isolates the pod, and none of its {direction} rules matches"),
        others => {
            format!("it and {others} more isolate the pod, and none of their {direction} rules matches")
        }
    };
    Some(RuleLabel { policy, rule })
}
