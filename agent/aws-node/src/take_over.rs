//! Adopts the pods that aws-node started. Once a veth has its alias, eniac treats it like a veth from its own plugin.

use std::collections::HashMap;
use std::net::IpAddr;

use eniac_datapath::{Installation, sysctls};
use eniac_linux::netlink::Netlink;
use eniac_model::Problem;
use eniac_model::branch::BranchEni;
use eniac_model::policy::PolicyMode;
use eniac_model::settings::{NodeSettings, ObjectSource};
use eniac_model::veth::{self, VethOwner};

use crate::checkpoints::{self, Allocation};
use crate::policy_agent::PolicyAgent;
use crate::vlans::{self, FormerBranch};

/// Adopts the running pods, or changes nothing if the node cannot be taken over. Returns a notice for each of
/// aws-node's checkpoints that could not be read.
pub async fn adopt_pods(settings: &NodeSettings) -> Result<Vec<Problem>, Problem> {
    check_enforcement_continues(settings)?;
    let netlink = Netlink::connect()?;
    let links = netlink.routed_links(&[]).await?;
    // eniac finds a branch's gateway by the branch's IPv4 address, which the kernel does not have for an IPv6 pod.
    if vlans::any_has_ipv6(&netlink).await? {
        let cause = "this node cannot be taken over in place: a pod has IPv6 and security groups of its own";
        return Err(Problem::new(
            cause,
            "Let aws-node run here again, and move such pods off the node first.",
        ));
    }
    let branches = vlans::find(&netlink).await?;
    if let Some(former) = branches.first()
        && !settings.pod_eni
    {
        let cause = format!(
            "the pod at {} has security groups of its own, and ENABLE_POD_ENI is off",
            former.address
        );
        return Err(Problem::new(cause, "Give eniac the settings that aws-node had."));
    }

    let is_ipv6 = |allocation: &Allocation| allocation.address().is_some_and(|address| address.is_ipv6());
    let mut allocations = HashMap::new();
    let mut notices = Vec::new();
    for path in checkpoints::paths(&settings.aws_checkpoint)
        .filter(|path| checkpoints::written_by_aws_node(path).is_some())
    {
        match checkpoints::read(&path) {
            Ok(read) if !settings.stack.families.has_ipv6() && read.iter().any(is_ipv6) => {
                let cause =
                    format!("{} lists pods with IPv6 addresses, and ENABLE_IPv6 is off", path.display());
                return Err(Problem::new(cause, "Give eniac the settings that aws-node had."));
            }
            Ok(read) => {
                allocations.extend(read.into_iter().filter_map(|entry| Some((entry.address()?, entry))))
            }
            Err(fault) => notices.push(Problem::new(
                format!("aws-node's checkpoint {} cannot be used: {fault}", path.display()),
                "Its pods are found by their veths and keep working, but eniac does not know their names.",
            )),
        }
    }

    for link in links.iter().filter(|link| link.alias.is_none()) {
        let address = link.address.map(IpAddr::V4).or(link.ipv6.map(IpAddr::V6));
        let listed = || allocations.get(&address?)?.owner_of_link(&link.name);
        let alias = branches
            .iter()
            .find(|branch| branch.veth == link.name)
            .map(owner_of_branch)
            .or_else(listed)
            .map(|owner| owner.alias());
        if alias.is_some() || (address.is_some() && veth::is_name(&settings.veth_prefix, &link.name)) {
            adopt_veth(&netlink, &link.name, alias.as_deref()).await?;
        }
    }
    Ok(notices)
}

/// Refuses a take-over that would end network policy enforcement unnoticed. The policy agent runs in aws-node's pod, so
/// it has stopped too, and its filters protect only the existing pods.
fn check_enforcement_continues(settings: &NodeSettings) -> Result<(), Problem> {
    let eniac_enforces =
        settings.network_policy == PolicyMode::Enforce && settings.object_source != ObjectSource::Nowhere;
    let is_decided = eniac_enforces
        || settings.policy_agent_mode.is_some()
        || settings.policy_may_end
        || Installation::exists();
    if is_decided || !PolicyAgent::has_enforced() {
        return Ok(());
    }
    Err(Problem::new(
        "AWS's network policy agent has been enforcing policy on this node, and a take-over would end that",
        "Let eniac enforce it, with ENIAC_NETWORK_POLICY=enforce and an API server. Or run that agent beside eniac, with \
         the chart's networkPolicyAgent.enabled. Or set NETWORK_POLICY_ENFORCING_MODE=none, and new pods start without \
         network policy.",
    ))
}

/// Gives a veth that another plugin created the sysctl and the alias that eniac's own veths have.
async fn adopt_veth(netlink: &Netlink, name: &str, alias: Option<&str>) -> Result<(), eniac_linux::Error> {
    let Some(link) = netlink.link_named(name).await? else { return Ok(()) };
    sysctls::prepare_veth(name)?;
    match alias {
        Some(alias) => netlink.set_alias(&link, alias).await,
        None => Ok(()),
    }
}

fn owner_of_branch(former: &FormerBranch) -> VethOwner {
    let branch = BranchEni { branch: former.branch, address: former.address, ipv6: None };
    VethOwner { branch: Some(branch), ..VethOwner::unknown(&former.veth) }
}
