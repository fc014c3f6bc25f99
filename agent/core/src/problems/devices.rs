//! Why a pod is not on the card that suits its devices.

use std::time::Duration;

use eniac_model::{CardIndex, Cards, Problem};

use super::cards::card_names;

const RESTART_FIX: &str = "The pod works, but may have less bandwidth. Restart it to place it again.";

pub fn kubelet_is_slow(timeout: Duration) -> Problem {
    Problem::new(
        format!(
            "kubelet's PodResources API takes more than {timeout:?} to answer, which is too slow for new pods"
        ),
        "Check kubelet's load and its log.",
    )
}

pub fn placed_without_devices(card: CardIndex, reason: Option<Problem>) -> Problem {
    let reason = reason.map_or("kubelet has not answered in time".into(), |problem| problem.cause);
    Problem::new(format!("the pod is on card {card}, and its devices were not known: {reason}"), RESTART_FIX)
}

/// `best` are the cards nearest to the pod's devices, and `reason` is why they cannot give it an address.
pub fn placed_far_from_devices(card: CardIndex, best: &Cards, reason: Option<Problem>) -> Problem {
    if best.is_empty() {
        return Problem::new(
            format!(
                "the pod is on card {card}, because no card is known to share a PCIe root or a NUMA node with its devices"
            ),
            "`eniac status` on the node shows the devices that eniac has recognised.",
        );
    }
    let reason = reason.map_or("no address was free there in time".into(), |problem| problem.cause);
    let best = card_names(best.iter().copied());
    Problem::new(
        format!("the pod is on card {card}, but its devices are beside {best}: {reason}"),
        RESTART_FIX,
    )
}

pub fn placed_beside_foreign_efa(card: CardIndex) -> Problem {
    Problem::new(
        format!(
            "the pod is on card {card}, whose EFA is allocated to another pod, because no other card is as near to its devices"
        ),
        "The two pods share that card's bandwidth. Give each pod all the accelerators of a PCIe root to avoid this.",
    )
}

pub fn placed_on_busy_card(card: CardIndex) -> Problem {
    Problem::new(
        format!(
            "the pod is on card {card}, whose bandwidth a pod with accelerators uses, because no other card had an address"
        ),
        "Its traffic can slow that pod. Run it on another node if it moves much data.",
    )
}

pub fn claims_are_not_listed(card: CardIndex) -> Problem {
    Problem::new(
        format!("the pod is on card {card}, and kubelet lists no device for its ResourceClaims"),
        "Before Kubernetes 1.34, turn on kubelet's feature gate KubeletPodResourcesDynamicResources.",
    )
}

pub fn translated_flows_ignore_placement() -> Problem {
    Problem::new(
        "pods' flows to S3 and other hosts outside the VPC are translated, so they leave by card 0 unless they are striped",
        "Add S3's prefix list to AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS, or set AWS_VPC_K8S_CNI_EXTERNALSNAT (docs/efa.md).",
    )
}
