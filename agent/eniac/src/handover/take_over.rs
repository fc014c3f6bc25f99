//! Making aws-node's pods eniac's. Once a veth has its alias, it is like any that the plugin wired.

use std::collections::HashMap;

use eniac_cni::branch::Branch;
use eniac_cni::protocol::Problem;
use eniac_cni::veth::{self, Claim};
use eniac_kernel::{FormerBranch, Veths};

use super::checkpoints;
use crate::daemon::kernel_problem;
use crate::settings::Settings;

/// Changes nothing if it refuses. Returns a notice for each checkpoint that it had to do without.
pub async fn adopt_pods(settings: &Settings) -> Result<Vec<Problem>, Problem> {
    let veths = Veths::open().map_err(|error| kernel_problem(&error))?;
    let links = veths.list().await.map_err(|error| kernel_problem(&error))?;
    let cannot = |what: String| {
        let fix = "Let aws-node run here again: eniac cannot serve such pods yet.";
        Problem::new(format!("this node cannot be taken over in place: {what}"), fix)
    };
    let branches = veths.former_branches().await.map_err(|error| kernel_problem(&error))?;
    if let Some(former) = branches.first().filter(|_| !settings.pod_eni) {
        let cause = format!(
            "the pod at {} has security groups of its own, and ENABLE_POD_ENI is off",
            former.address
        );
        return Err(Problem::new(cause, "Give eniac the settings that aws-node had."));
    }

    let (mut allocations, mut notices) = (HashMap::new(), Vec::new());
    for path in checkpoints::paths(&settings.aws_checkpoint) {
        match checkpoints::read(&path) {
            Ok(read) if read.iter().any(|allocation| !allocation.ipv6.is_empty()) => {
                return Err(cannot(format!("{} lists pods with IPv6 addresses", path.display())));
            }
            Ok(read) => allocations.extend(read.into_iter().filter_map(|it| Some((it.ipv4?, it)))),
            Err(fault) => notices.push(Problem::new(
                format!("aws-node's checkpoint {} cannot be used: {fault}", path.display()),
                "Its pods are found in the kernel and keep working, but eniac does not know their names.",
            )),
        }
    }

    for link in links.iter().filter(|link| link.alias.is_none()) {
        let listed = || allocations.get(&link.address?)?.claim_on(&link.name);
        let alias = branches
            .iter()
            .find(|it| it.veth == link.name)
            .map(claim_of)
            .or_else(listed)
            .map(|claim| claim.alias());
        if alias.is_some() || (link.address.is_some() && veth::is_name(&settings.veth_prefix, &link.name)) {
            veths.adopt(&link.name, alias.as_deref()).await.map_err(|error| kernel_problem(&error))?;
        }
    }
    Ok(notices)
}

fn claim_of(FormerBranch { veth, address, branch }: &FormerBranch) -> Claim {
    let eniac_ipam::Branch { vlan, mac, gateway, strict } = *branch;
    Claim {
        branch: Some(Branch { vlan: vlan.0, mac: mac.0, address: *address, gateway, strict }),
        ..Claim::unknown(veth)
    }
}
