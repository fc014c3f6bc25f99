//! The faults of EFAs and ENIs. Messages omit counter values, so that they stay the same while a fault lasts.

use eniac_model::{CardIndex, Cards, Eni, Problem, Slot};

use super::cards::card_names;

pub fn efa_driver_missing(cards: &Cards) -> Problem {
    Problem::new(
        format!(
            "the node has EFAs on {}, but the efa driver is not loaded",
            card_names(cards.iter().copied())
        ),
        "Run `modprobe efa` on the node, or use an image that has the driver, such as the EKS-optimized accelerated AMI.",
    )
}

pub fn efa_device_missing(card: CardIndex, eni: &Eni) -> Problem {
    Problem::new(
        format!("the EFA {} on card {card} is attached, but no RDMA device has its MAC {}", eni.id, eni.mac),
        "Check the kernel log for errors from the efa driver. Reboot the node, and replace it if this persists.",
    )
}

pub fn efa_port_down(card: CardIndex, device: &str) -> Problem {
    Problem::new(
        format!("the port of the EFA {device} on card {card} is down"),
        "Check the kernel log for errors from the efa driver, and replace the node if this persists.",
    )
}

pub fn efa_unresponsive(card: CardIndex, device: &str) -> Problem {
    Problem::new(
        format!("the EFA {device} on card {card} does not answer requests for its counters"),
        "Check the kernel log for errors from the efa driver. Reboot the node, and replace it if this persists.",
    )
}

pub fn efa_errors(card: CardIndex, device: &str, counter: &str) -> Problem {
    Problem::new(
        format!("the counter {counter} of the EFA {device} on card {card} is rising"),
        "If many nodes report this, look for one failed peer, and check that the security group allows all traffic to and \
         from itself. If only this node does, replace it.",
    )
}

pub fn allowance_exceeded(card: CardIndex, link: &str, counter: &str) -> Problem {
    let fix = match counter.trim_end_matches("_allowance_exceeded") {
        "conntrack" => "Use security group rules that need no tracking, or shorten ENIAC_ENI_TCP_TIMEOUT.",
        "linklocal" => {
            "Send fewer requests to the VPC's DNS, IMDS and NTP, for example with a DNS cache on the node."
        }
        _ => "Spread the traffic over more cards or nodes, or use a larger instance type.",
    };
    Problem::new(
        format!("EC2 is queueing or dropping packets of {link} on card {card}: {counter} is rising"),
        fix,
    )
}

/// `link` is the name of the ENI's link, if it has one.
pub fn eni_down(eni: &Eni, slot: Slot, link: Option<&str>) -> Problem {
    let fault = match link {
        None => format!("has no link with its MAC {}", eni.mac),
        Some(link) => format!("has no carrier on {link}"),
    };
    Problem::new(
        format!("on card {}, {} in slot {slot} {fault}", slot.card, eni.id),
        "New pods go to other ENIs. Check the kernel log for errors from the ENA driver, and replace the node if this persists.",
    )
}
