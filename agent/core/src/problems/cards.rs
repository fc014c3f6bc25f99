//! Why a pod cannot use the cards that it requests, and the notices about lanes and ENA Express.

use std::collections::BTreeMap;

use eniac_ipam::{CardObstacle, Ipam};
use eniac_model::hardware::NumaNode;
use eniac_model::text::ranges;
use eniac_model::{CardIndex, Cards, EnaExpress, Limits, Problem, Time};

/// The largest MTU at which ENA Express is used ("Improve network performance between EC2 instances with ENA Express"
/// in the EC2 User Guide).
const MAX_EXPRESS_MTU: u32 = 8900;

/// Formats cards as "card 4" or "cards 4-7".
pub fn card_names(cards: impl IntoIterator<Item = CardIndex>) -> String {
    let cards: Vec<_> = cards.into_iter().map(|card| card.0).collect();
    format!("card{} {}", if cards.len() == 1 { "" } else { "s" }, ranges(cards))
}

/// Explains why a pod can use none of its cards. `obstacles` has the reason for each card.
pub fn unusable_cards(obstacles: Vec<(CardIndex, CardObstacle)>, limits: &Limits) -> Problem {
    let reason = |obstacle: &CardObstacle| match obstacle {
        CardObstacle::NoSuchCard => {
            format!("this node has only {}", card_names(limits.cards.keys().copied()))
        }
        CardObstacle::NoIp => "it carries no IP".into(),
        CardObstacle::Reserved => "it is reserved by ENIAC_RESERVED_CARDS or eniac.io/reserved-cards".into(),
        CardObstacle::Irreversible => "ENIAC_REVERSIBLE does not allow pods on it".into(),
        CardObstacle::Refused(error) => format!("EC2 refused it an ENI ({error})"),
        CardObstacle::LinkDown => "its link is down".into(),
        CardObstacle::Full => "it has no free address, and no free slot for an ENI".into(),
        CardObstacle::Pool(_) => "the pool cannot grow".into(),
    };
    let reasons = group_by_key(obstacles.iter().map(|(card, obstacle)| (reason(obstacle), *card)));
    let reasons: Vec<_> =
        reasons.map(|(reason, cards)| format!("on {}, because {reason}", card_names(cards))).collect();
    Problem::new(
        format!("the pod cannot have an address {}", reasons.join("; nor ")),
        "Request other cards, or remove the request. `eniac status` on the node lists the cards.",
    )
}

/// Explains that no card is on the NUMA node that a pod requests. `named` are the cards that the pod also requests, and
/// `known` has each card's NUMA node.
pub fn no_card_near(node: NumaNode, named: Option<&Cards>, known: &BTreeMap<CardIndex, NumaNode>) -> Problem {
    let among =
        named.map_or_else(String::new, |cards| format!(" among {}", card_names(cards.iter().copied())));
    let known = group_by_key(known.iter().map(|(card, node)| (node.0, *card)));
    let known: Vec<_> = known.map(|(node, cards)| format!("node {node} has {}", card_names(cards))).collect();
    let fix = if known.is_empty() {
        "Remove the pod's annotation eniac.io/numa-node: sysfs reports no NUMA node for any card.".into()
    } else {
        format!(
            "Ask for another: {}. A card's NUMA node is known once the card has an ENI or an EFA.",
            known.join(", ")
        )
    };
    Problem::new(format!("no card{among} is known to be on NUMA node {}", node.0), fix)
}

pub fn lane_notice(ipam: &Ipam, now: Time) -> Option<Problem> {
    let should_have_lane = |card: &CardIndex| {
        !matches!(
            ipam.default_pool().card_obstacle(*card, now),
            Some(CardObstacle::NoIp | CardObstacle::Reserved | CardObstacle::Irreversible)
        )
    };
    let cards: Vec<_> = ipam.cards_without_lane(now).into_iter().filter(should_have_lane).collect();
    let fix = "A lane needs a link that is up, and an ENI in the pod's subnet and security groups. If EC2 refuses the ENI, attach it at launch.";
    if cards.is_empty() {
        return None;
    }
    Some(Problem::new(format!("a striped pod has no lane on {}", card_names(cards)), fix))
}

/// Returns the ENA Express mode that this instance can use, and a notice if the setting will not have its full effect.
pub fn ena_express(requested: EnaExpress, limits: &Limits, pod_mtu: u32) -> (EnaExpress, Option<Problem>) {
    if requested == EnaExpress::Off {
        (requested, None)
    } else if !limits.has_ena_express {
        let cause = "ENIAC_ENA_EXPRESS is set, but this instance type has no ENA Express";
        (EnaExpress::Off, Some(Problem::new(cause, "eniac attaches ENIs without it.")))
    } else {
        let cause =
            format!("ENA Express needs an MTU of at most {MAX_EXPRESS_MTU}, but the pods' MTU is {pod_mtu}");
        (
            requested,
            (pod_mtu > MAX_EXPRESS_MTU)
                .then(|| Problem::new(cause, format!("Set POD_MTU={MAX_EXPRESS_MTU}."))),
        )
    }
}

fn group_by_key<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> impl Iterator<Item = (K, Vec<V>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().push(value);
    }
    groups.into_iter()
}
