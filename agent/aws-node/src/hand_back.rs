//! Leaving a node: adding what aws-node needs to take the running pods back, and removing eniac.

use std::path::Path;

use eniac_datapath::{EmptyClsact, Installation, InstalledPod};
use eniac_linux::conntrack::Conntrack;
use eniac_linux::{Context, Error, in_flight};
use eniac_model::veth::VethOwner;
use eniac_model::{CardIndex, Problem};

use crate::checkpoints::{self, Allocation};
use crate::{nftables, routing};

/// The connection mark by which aws-node routes a connection's replies out of the primary ENI (`defaultConnmark` in
/// pkg/networkutils/network.go).
const PRIMARY_MARK: u32 = 0x80;

pub fn write_checkpoints(pods: &[InstalledPod], path: &Path) -> Result<(), Problem> {
    let allocation = |pod: &InstalledPod| {
        let card = pod.eni.as_ref().map_or(CardIndex(0), |eni| eni.slot.card);
        let owner = pod.link.alias.as_deref().and_then(VethOwner::from_alias);
        (card, Allocation::new(pod.address, &pod.link.name, owner, jiff::Timestamp::now()))
    };
    let allocations: Vec<_> =
        pods.iter().filter(|pod| pod.branch.is_none() && pod.team.is_none()).map(allocation).collect();
    checkpoints::write(path, allocations.iter()).map_err(|error| {
        let cause = format!("aws-node's checkpoint {} cannot be written: {error}", path.display());
        Problem::new(cause, "Make that folder writable, and run this again. The pods still work.")
    })
}

/// Adds the ip rules, routes, VLAN links and connection marks that aws-node would have made for the running pods.
pub async fn prepare(installation: &Installation) -> Result<(), Error> {
    routing::restore(&installation.netlink, &installation.enis, &installation.pods).await?;
    // Packets that were routed before these ip rules existed still need eniac's programs.
    in_flight::await_packets();
    if installation.pods.iter().any(|pod| pod.branch.is_some()) {
        installation.stop_vlan_tagging().await?;
    }
    // Mark the connections that came in through a NodePort or a host port.
    let node = installation.node_address;
    Conntrack::mark_where(PRIMARY_MARK, |entry| {
        entry.original.destination == node && entry.reply.source != node
    })
    .context("mark connections for aws-node")
}

/// Removes eniac from the kernel, with the netfilter rule that a take-over may have added to keep conntrack running.
pub async fn remove(installation: Installation, empty_clsact: EmptyClsact) -> Result<(), Error> {
    installation.remove(empty_clsact, release_conntrack_hold).await
}

fn release_conntrack_hold() -> Result<(), Error> {
    if nftables::Ruleset::read()?.has_hold() { nftables::release_conntrack() } else { Ok(()) }
}
