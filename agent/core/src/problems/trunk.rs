//! Why pods cannot have security groups of their own.

use std::net::IpAddr;

use eniac_ipam::{Ipam, TrunkState};
use eniac_model::datapath::BranchFault;
use eniac_model::{Problem, Time, Trunking};

pub(super) const CONTROLLER_FIX: &str = "If this persists, attach the IAM policy AmazonEKSVPCResourceController to the cluster's role, or unset ENABLE_POD_ENI.";

pub fn pod_eni_is_off() -> Problem {
    let cause = "the pod asks for security groups of its own, but ENABLE_POD_ENI is off on this node";
    Problem::new(cause, "Set it to true, or run the pod on another node.")
}

/// Returns why a pod cannot have a branch ENI, or `None` if the node has a trunk or expects one.
pub fn no_trunk(ipam: &Ipam, now: Time) -> Option<Problem> {
    const FREE_SLOT: &str = "Launch the node with a slot for the controller's trunk: `eniac plan --trunk --efa free-slot \
                             --interfaces LAUNCHER` prints such a layout.";
    const OWN_TRUNK: &str = "Or set ENIAC_CREATE_TRUNK=true, after `eniac verify` has confirmed that it works (docs/security-groups.md).";
    let (reason, fix) = match ipam.trunk_state(now) {
        _ if ipam.config().trunking == Trunking::Off => return None,
        TrunkState::Attached(_) => {
            let cause = format!(
                "eniac cannot grant the resource controller permission on the trunk ({})",
                ipam.trunk_grant_refusal()?
            );
            return Some(Problem::new(cause, "Check ENIAC_TRUNK_GRANT_ACCOUNT. eniac keeps trying."));
        }
        TrunkState::LeftToController(_) | TrunkState::Coming => return None,
        TrunkState::Unsupported => (
            "this instance type does not support trunks".into(),
            "Run such pods on a Nitro instance type that is not burstable.".into(),
        ),
        TrunkState::NotAllowed => {
            ("no resource controller can attach one to this node".into(), format!("{FREE_SLOT} {OWN_TRUNK}"))
        }
        TrunkState::Refused(error) => (format!("EC2 refuses one ({error})"), FREE_SLOT.into()),
        TrunkState::NoSlot => ("no card has a slot for one".into(), FREE_SLOT.into()),
        TrunkState::PoolFrozen => (
            "the node is cordoned, or eniac is not allowed to change its ENIs".into(),
            "Uncordon the node, or attach a trunk yourself.".to_owned(),
        ),
    };
    let cause = format!("pods with security groups of their own need a trunk, but {reason}");
    Some(Problem::new(cause, format!("{fix} Other pods are not affected.")))
}

/// Returns the lack of a trunk as a problem of the node. ENABLE_POD_ENI is set for a whole cluster, so an instance type
/// without trunk support is a notice, not a problem.
pub fn trunk_problem(ipam: &Ipam, now: Time) -> Option<Problem> {
    no_trunk(ipam, now).filter(|_| ipam.trunk_state(now) != TrunkState::Unsupported)
}

pub fn trunk_notice(ipam: &Ipam, now: Time) -> Option<Problem> {
    match ipam.trunk_state(now) {
        TrunkState::Unsupported => no_trunk(ipam, now),
        TrunkState::LeftToController(slot) => Some(Problem::new(
            format!("slot {slot} is kept for the trunk that the resource controller is to attach"),
            CONTROLLER_FIX,
        )),
        _ => None,
    }
}

pub fn branch_fault(address: IpAddr, fault: &BranchFault) -> Problem {
    match fault {
        BranchFault::NoGateway => Problem::new(
            format!("the gateway of the branch ENI with {address} does not answer on its VLAN"),
            "Check that the branch still exists, and is associated with this node's trunk. If not, delete the pod.",
        ),
        BranchFault::CannotSendArp(error) => Problem::new(
            format!("ARP cannot be sent for the branch ENI with {address}: {error}"),
            "The trunk's link must be up, and eniac must have CAP_NET_RAW.",
        ),
        BranchFault::NoSourceCheck(Problem { cause, fix }) => Problem::new(
            format!("the programs that check the packets of the pod at {address} cannot be set up: {cause}"),
            fix,
        ),
    }
}
