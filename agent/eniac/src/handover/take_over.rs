//! Making aws-node's pods eniac's. Once a veth has its alias, it is like any that the plugin wired.

use std::collections::HashMap;

use eniac_cni::protocol::Problem;
use eniac_cni::veth;
use eniac_kernel::Veths;

use super::checkpoints;
use crate::daemon::kernel_problem;
use crate::settings::Settings;

/// What aws-node calls the link of a pod with security groups of its own.
const BRANCH_LINK: &str = "vlan.eth.";

/// Changes nothing if it refuses. Returns a notice for each checkpoint that it had to do without.
pub async fn adopt_pods(settings: &Settings) -> Result<Vec<Problem>, Problem> {
    let veths = Veths::open().map_err(|error| kernel_problem(&error))?;
    let links = veths.list().await.map_err(|error| kernel_problem(&error))?;
    let cannot = |what: String| {
        let fix = "Let aws-node run here again: eniac cannot serve such pods yet.";
        Problem::new(format!("this node cannot be taken over in place: {what}"), fix)
    };
    if let Some(link) = links.iter().find(|link| link.name.starts_with(BRANCH_LINK)) {
        return Err(cannot(format!("{} belongs to a pod with security groups of its own", link.name)));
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
        let Some(address) = link.address else { continue };
        let alias =
            allocations.get(&address).and_then(|it| it.claim_on(&link.name)).map(|claim| claim.alias());
        if alias.is_some() || veth::is_name(&settings.veth_prefix, &link.name) {
            veths.adopt(&link.name, alias.as_deref()).await.map_err(|error| kernel_problem(&error))?;
        }
    }
    Ok(notices)
}
