//! What network policy decides for a connection. The answer comes from the rules in the maps, read by the same function
//! that the programs use.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use eniac_common::{Decision, PolicyAction, PolicyDirection, PolicyMode, PolicyQuery, Protocol};
use eniac_datapath::live::PolicyView;
use eniac_model::Problem;
use serde::Serialize;

use super::{ICMPV6, Node, protocol_name};

/// How many ranges of allowed ports a message lists.
const MAX_LISTED_RANGES: usize = 8;

/// A connection from the client's real address to the endpoint's address.
pub struct Attempt {
    pub client: IpAddr,
    pub server: IpAddr,
    pub protocol: Protocol,
    pub port: Option<u16>,
}

/// The policy and the rule behind a decision. `policy` is null if eniac itself denies everything, and `rule` says why.
#[derive(Debug, Default, Serialize)]
pub struct RuleName {
    pub policy: Option<String>,
    pub rule: Option<String>,
}

/// The decision of the client's egress rules, or of the server's ingress rules.
#[derive(Debug, Serialize)]
pub struct Verdict {
    #[serde(serialize_with = "direction_label")]
    pub direction: PolicyDirection,
    pod: String,
    pub action: Action,
    #[serde(flatten)]
    name: RuleName,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Allow,
    Deny,
    /// The connection is forwarded, and would be denied in the mode `enforce`.
    Audit,
}

fn direction_label<S: serde::Serializer>(direction: &PolicyDirection, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(direction.label())
}

impl RuleName {
    pub fn of(view: &PolicyView, rule: u32) -> Self {
        view.label(rule).map_or_else(Self::default, |label| Self {
            policy: Some(label.policy).filter(|policy| !policy.is_empty()),
            rule: Some(label.rule),
        })
    }

    pub fn describe(&self) -> Option<String> {
        let rule = self.rule.as_deref()?;
        Some(self.policy.as_ref().map_or_else(|| rule.to_owned(), |policy| format!("{policy}: {rule}")))
    }
}

impl Verdict {
    pub fn sentence(&self) -> String {
        let verb = match self.action {
            Action::Allow => "allows",
            Action::Deny => "denies",
            Action::Audit => "only audits, and would otherwise deny,",
        };
        let cause = self.name.describe().unwrap_or_else(|| match self.action {
            Action::Allow => "no rule restricts it".into(),
            Action::Deny | Action::Audit => "`eniac status` has the cause".into(),
        });
        format!("Network policy {verb} this {} of {} ({cause}).", self.direction.label(), self.pod)
    }
}

/// Returns a verdict for each end that is a pod of this node and that a policy selects, the client's first.
pub fn judge(view: &PolicyView, node: &Node, attempt: &Attempt) -> Result<Vec<Verdict>, Problem> {
    let ends = [(PolicyDirection::Egress, attempt.client), (PolicyDirection::Ingress, attempt.server)];
    let mut verdicts = Vec::new();
    for (direction, address) in ends.into_iter().filter(|(_, address)| view.selects(*address)) {
        let pod = node.pods.get(&address).map_or_else(|| address.to_string(), |pod| pod.name.clone());
        let decision = decide(view, direction, attempt).map_err(|allowed| {
            Problem::new(
                format!(
                    "network policy allows this {} of {pod} only to the {} ports {}",
                    direction.label(),
                    protocol_name(attempt.protocol as u32),
                    list(&allowed)
                ),
                "Add :PORT to the destination.",
            )
        })?;
        let action = match decision.action {
            PolicyAction::Allow => Action::Allow,
            PolicyAction::Deny if view.mode == PolicyMode::Audit => Action::Audit,
            PolicyAction::Deny => Action::Deny,
        };
        verdicts.push(Verdict { direction, pod, action, name: RuleName::of(view, decision.rule) });
        if action == Action::Deny {
            break;
        }
    }
    Ok(verdicts)
}

/// Fails with the allowed ports if the attempt has no port, and the decision depends on it.
fn decide(
    view: &PolicyView,
    direction: PolicyDirection,
    attempt: &Attempt,
) -> Result<Decision, Vec<RangeInclusive<u16>>> {
    let is_icmpv6 = attempt.protocol == Protocol::Icmp && attempt.server.is_ipv6();
    let decide_port = |server_port| {
        let query = PolicyQuery {
            client: attempt.client.into(),
            server: attempt.server.into(),
            client_port: 0,
            server_port,
            protocol: if is_icmpv6 { ICMPV6 } else { attempt.protocol as u32 },
        };
        view.decide(direction, &query)
    };
    if !attempt.protocol.has_ports() {
        return Ok(decide_port(0));
    }
    if let Some(port) = attempt.port {
        return Ok(decide_port(port));
    }
    let mut allowed: Vec<RangeInclusive<u16>> = Vec::new();
    for port in (1..=u16::MAX).filter(|port| decide_port(*port).action == PolicyAction::Allow) {
        match allowed.last_mut() {
            Some(last) if *last.end() == port - 1 => *last = *last.start()..=port,
            _ => allowed.push(port..=port),
        }
    }
    if allowed.first().is_none_or(|first| *first == (1..=u16::MAX)) {
        Ok(decide_port(1))
    } else {
        Err(allowed)
    }
}

fn list(ranges: &[RangeInclusive<u16>]) -> String {
    let listed = ranges.iter().take(MAX_LISTED_RANGES).map(|range| match range.clone().into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    let rest = if ranges.len() > MAX_LISTED_RANGES { " and more" } else { "" };
    listed.collect::<Vec<_>>().join(", ") + rest
}
