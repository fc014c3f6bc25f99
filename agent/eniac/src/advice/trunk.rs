//! Why pods cannot have security groups of their own.

use std::net::IpAddr;

use eniac_cni::protocol::Problem;
use eniac_ipam::{Ipam, Time, TrunkState, Trunking};
use eniac_kernel::BranchFault;
use serde_json::json;

pub fn pod_eni_is_off() -> Problem {
    let cause = "the pod asks for security groups of its own, but ENABLE_POD_ENI is off on this node";
    Problem::new(cause, "Set it to true, or run the pod on another node.")
}

/// `None` while there is a trunk, or one can be expected.
pub fn no_trunk(ipam: &Ipam, now: Time) -> Option<Problem> {
    let reason = match ipam.trunk_state(now) {
        _ if ipam.policy().trunking == Trunking::Off => return None,
        TrunkState::Attached(_) | TrunkState::LeftToController(_) | TrunkState::Coming => return None,
        TrunkState::Refused(error) => format!("EC2 refuses one ({error})"),
        TrunkState::NoSlot => "no card can take one".into(),
        TrunkState::Barred => "the node is cordoned, or eniac may not change its ENIs".into(),
    };
    // The pods' own ENIs are the last to be given a slot, so one of theirs will do too.
    let free = ipam.limits().cards.keys().flat_map(|card| ipam.free_slots(*card));
    let slot = free.chain(ipam.enis().filter(|held| ipam.created(&held.eni)).map(|held| held.slot())).next();
    let (subnets, groups) = ipam.pod_network();
    let fix = slot.map_or("Launch the node with a slot to spare. Other pods are not affected.".into(), |slot| {
        let entry = json!({ "NetworkCardIndex": slot.card, "DeviceIndex": slot.device, "SubnetId": subnets.first(), "Groups": groups });
        format!(
            "Attach one at launch, and eniac adopts it: create it with `aws ec2 create-network-interface \
             --interface-type trunk`, and give the instance {entry}. Other pods are not affected."
        )
    });
    Some(Problem::new(format!("pods with security groups of their own need a trunk, and {reason}"), fix))
}

pub fn trunk_notice(ipam: &Ipam, now: Time) -> Option<Problem> {
    let TrunkState::LeftToController(slot) = ipam.trunk_state(now) else { return None };
    let fix = "After two minutes eniac attaches one itself. The controller needs the policy AmazonEKSVPCResourceController.";
    Some(Problem::new(
        format!("slot {slot} is kept for the trunk that the resource controller is to attach"),
        fix,
    ))
}

pub fn branch_fault(address: IpAddr, fault: &BranchFault) -> Problem {
    match fault {
        BranchFault::NoRouter => Problem::new(
            format!("the router of the branch ENI with {address} does not answer on its VLAN"),
            "Check that the branch still exists, and is associated with this node's trunk. If not, delete the pod.",
        ),
        BranchFault::CannotAsk(error) => Problem::new(
            format!("ARP cannot be sent for the branch ENI with {address}: {error}"),
            "The trunk's link must be up, and eniac must have CAP_NET_RAW.",
        ),
        BranchFault::Unfenced { cause, fix } => {
            Problem::new(format!("what the pod at {address} sends cannot be checked: {cause}"), fix)
        }
    }
}
