//! Explaining why a node has no slot for another ENI, and which launch layout would provide one.

use std::collections::BTreeMap;

use eniac_ipam::{AttachedEni, EniExclusion, Ipam, Pool, Scope, TrunkState};
use eniac_model::ec2::CallError;
use eniac_model::{CardIndex, EniKind, PoolId, Problem, Slot, Time};
use serde_json::json;

use super::cards::card_names;
use super::teams;
use super::trunk::CONTROLLER_FIX;

/// kubelet's default for `maxPods`.
pub const DEFAULT_MAX_PODS: usize = 110;

pub fn explain(pool: Pool<'_>, now: Time) -> Problem {
    let ipam: &Ipam = &pool;
    let mut refusals: BTreeMap<&str, (Vec<CardIndex>, &CallError)> = BTreeMap::new();
    for (scope, failure) in ipam.recent_failures(now) {
        if let Scope::Card(card) = scope {
            refusals.entry(&failure.error.code).or_insert((Vec::new(), &failure.error)).0.push(*card);
        }
    }
    let (with_ip, without_ip): (Vec<_>, Vec<_>) =
        ipam.limits().cards.keys().partition(|card| ipam.limits().cards[card].carries_ip);
    // `reach` excludes the cards that aws-node does not use, if ENIAC_REVERSIBLE is set.
    let (with_ip, excluded): (Vec<_>, Vec<_>) =
        with_ip.into_iter().partition(|card| ipam.config().usable_slots.includes(*card));
    let (reserved, with_ip): (Vec<_>, Vec<_>) =
        with_ip.into_iter().partition(|card| ipam.config().reserved.contains(card));
    let full: Vec<_> = with_ip.into_iter().filter(|card| ipam.free_slots(*card).is_empty()).collect();

    let mut states = Vec::new();
    states.extend(describe_cards(&full, "is full", "are full"));
    states.extend(describe_cards(&reserved, "is reserved", "are reserved"));
    states.extend(describe_cards(&without_ip, "carries no IP", "carry no IP"));
    states.extend(describe_cards(&excluded, "is not used by aws-node", "are not used by aws-node"));
    for (refusing, error) in refusals.values() {
        states.extend(
            describe_cards(refusing, "refused one", "refused one").map(|state| format!("{state} ({error})")),
        );
    }
    if !pool.is_default() {
        return teams::no_slot(pool, &states.join("; "));
    }
    let team_enis: usize = ipam.teams().map(|team| team.own_enis().count()).sum();
    states.extend((team_enis > 0).then(|| format!("teams' pools have {team_enis} of the ENIs")));
    Problem::new(
        format!("no network card can take another ENI for pods: {}", states.join("; ")),
        how_to_get_a_slot(ipam, now),
    )
}

/// Returns a phrase such as "cards 4-7 are full", or `None` if there are no cards.
fn describe_cards(indices: &[CardIndex], singular: &str, plural: &str) -> Option<String> {
    if indices.is_empty() {
        return None;
    }
    let state = if indices.len() == 1 { singular } else { plural };
    Some(format!("{} {state}", card_names(indices.iter().copied())))
}

fn how_to_get_a_slot(ipam: &Ipam, now: Time) -> String {
    if let TrunkState::LeftToController(slot) = ipam.trunk_state(now) {
        return format!(
            "Slot {slot} is reserved for the resource controller's trunk, which will also hold plain pods. {CONTROLLER_FIX}"
        );
    }
    let is_limited_by_reversible = ipam
        .limits()
        .cards
        .iter()
        .any(|(card, limits)| limits.carries_ip && !ipam.config().usable_slots.includes(*card))
        || ipam.enis().any(|attached| ipam.exclusion(attached) == Some(EniExclusion::Irreversible));
    if is_limited_by_reversible {
        return "Unset ENIAC_REVERSIBLE. Some pods then cannot be handed back to aws-node.".into();
    }
    let is_usable = |card: &CardIndex| ipam.limits().cards.get(card).is_some_and(|limits| limits.carries_ip);
    if ipam.config().reserved.iter().any(is_usable) {
        return "Reserve fewer cards, in ENIAC_RESERVED_CARDS or the Node's annotation eniac.io/reserved-cards.".into();
    }
    let max_enis = ipam
        .config()
        .max_enis_per_card
        .filter(|max| ipam.limits().cards.values().any(|card| card.slots > *max));
    if let Some(max) = max_enis {
        return format!("Raise MAX_ENI, which now allows {max} ENIs on each card.");
    }
    if ipam.enis().any(|attached| {
        ipam.exclusion(attached).is_some()
            && attached.pool() == PoolId::Default
            && ipam.created(&attached.eni)
            && ipam.pods_on(&attached.eni.id) > 0
    }) {
        return "Restart the pods that are still in the previous subnet or security groups, so that eniac can replace their ENIs."
            .into();
    }

    // The remaining fix is to launch the node with the pods' ENIs, because AWS documents some combinations of
    // interfaces only at launch. That EC2 may refuse them later is an assumption. Empty slots are listed first, since
    // using them replaces no ENI.
    let empty =
        ipam.limits().cards.keys().flat_map(|card| ipam.free_slots(*card)).map(|slot| (slot, "interface"));
    let mut replaceable: Vec<_> = ipam.enis().filter_map(|attached| replacement(ipam, attached)).collect();
    replaceable.sort();
    let missing_addresses =
        ipam.config().max_pods.unwrap_or(DEFAULT_MAX_PODS).saturating_sub(ipam.default_pool().capacity());
    let subnets = ipam.default_pool().pod_subnets();
    let other_subnet =
        subnets.first().filter(|subnet| ipam.primary().is_none_or(|primary| primary.eni.subnet != **subnet));
    let enis_needed = missing_addresses.div_ceil(ipam.limits().blocks_per_eni().max(1)).max(1);
    let entries: Vec<_> = empty
        .chain(replaceable)
        .take(enis_needed)
        .map(|(slot, kind)| {
            let mut entry = json!({
                "NetworkCardIndex": slot.card,
                "DeviceIndex": slot.device,
                "InterfaceType": kind,
                "Groups": ipam.default_pool().pod_groups(),
                "DeleteOnTermination": true,
            });
            if let Some(subnet) = other_subnet {
                entry["SubnetId"] = json!(subnet);
            }
            entry
        })
        .collect();
    if entries.is_empty() {
        let prefixes = if ipam.config().prefixes || !ipam.limits().is_nitro {
            ""
        } else {
            ", set ENABLE_PREFIX_DELEGATION=true"
        };
        let capacity = ipam.default_pool().capacity();
        return format!(
            "This node can address {capacity} pods. Lower kubelet's maxPods to match{prefixes}, or use a larger instance type."
        );
    }
    format!(
        "Replace the node. With Karpenter or a managed node group, use the layout that `eniac plan --interfaces \
         karpenter` or `managed-node-group` prints for its type, which leaves card 0 a slot, and set \
         ENABLE_PREFIX_DELEGATION=true. With a launch template of your own, attach the pods' ENIs at launch, and eniac \
         adopts them. Put these entries in its NetworkInterfaces, in place of any with the same card and device: {}",
        json!(entries)
    )
}

/// For an ENI that pods cannot use, returns its slot and the interface type to launch there instead. An EFA stays an
/// EFA.
fn replacement(ipam: &Ipam, attached: &AttachedEni) -> Option<(Slot, &'static str)> {
    let carries_ip = ipam.limits().cards.get(&attached.slot().card)?.carries_ip;
    let kind = match (ipam.exclusion(attached)?, attached.eni.kind) {
        (EniExclusion::Unmanaged | EniExclusion::Primary, _) => return None,
        (_, EniKind::Efa | EniKind::EfaOnly) => "efa",
        (_, EniKind::Interface) => "interface",
        (_, EniKind::Trunk | EniKind::Other) => return None,
    };
    (carries_ip && !attached.is_primary() && attached.pool() == PoolId::Default)
        .then_some((attached.slot(), kind))
}
