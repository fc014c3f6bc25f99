//! What aws-node keeps in the kernel: removing it after a take-over, and restoring it for a hand-back.

mod marks;
mod nftables;
pub(crate) mod routing;
mod vlans;
mod xtables;

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

pub use vlans::FormerBranch;

use crate::conntrack::Conntrack;
use crate::error::{Doing, Error};
use crate::netlink::{Netlink, PodLink};
use crate::sysctl;

/// The node's links, before eniac has put anything on them.
pub struct Veths(Netlink);

impl Veths {
    pub fn open() -> Result<Self, Error> {
        Netlink::connect().map(Self)
    }

    pub async fn list(&self) -> Result<Vec<PodLink>, Error> {
        self.0.pod_links().await
    }

    pub async fn former_branches(&self) -> Result<Vec<FormerBranch>, Error> {
        vlans::find(&self.0).await
    }

    /// Whether aws-node has wired a branch pod that has IPv6.
    pub async fn has_ipv6_branch(&self) -> Result<bool, Error> {
        vlans::any_has_ipv6(&self.0).await
    }

    /// Makes one that another plugin wired like one of eniac's own.
    pub async fn adopt(&self, name: &str, alias: Option<&str>) -> Result<(), Error> {
        let Some(link) = self.0.link_named(name).await? else { return Ok(()) };
        sysctl::prepare_veth(name)?;
        match alias {
            Some(alias) => self.0.set_alias(&link, alias).await,
            None => Ok(()),
        }
    }
}

/// What tells aws-node's rules from those of others.
#[derive(Clone, Debug)]
pub struct Heritage {
    pub node_address: Ipv4Addr,
    /// The own addresses of the ENIs that eniac sets up.
    pub enis: HashSet<IpAddr>,
    pub pods: HashSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clearance {
    pub removed: usize,
    /// Netfilter still translates connections, and eniac keeps conntrack on for them until a later clearance.
    pub is_holding: bool,
}

/// Removes aws-node's rules, beside the event loop. The programs must be serving all pods by then.
///
/// Can be repeated, and cut short at any point. Each step leaves every packet a way.
pub async fn clear_aws_node(heritage: Heritage) -> Result<Clearance, Error> {
    // A socket runs one dump at a time, so this does not share the event loop's.
    let netlink = Netlink::connect()?;
    let look = || {
        let ruleset = nftables::Ruleset::read()?;
        Ok((ruleset.has_aws_node() || xtables::has_aws_node()?, ruleset))
    };
    let (has_rules, ruleset) = blocking(look).await?;
    let routing = routing::clear(&netlink, &heritage, has_rules).await? + vlans::clear(&netlink).await?;
    if !has_rules && !ruleset.has_hold() {
        return Ok(Clearance { removed: routing, is_holding: false });
    }
    let (rules, is_holding) = blocking(move || clear_netfilter(&ruleset, &heritage)).await?;
    Ok(Clearance { removed: routing + rules, is_holding })
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.doing("run a task")?
}

/// A translation lives in its conntrack entry, and outlasts the rule that made it. But conntrack itself stops
/// with the last rule that uses it. Where kube-proxy has none, eniac keeps one in a chain that no packet enters.
fn clear_netfilter(ruleset: &nftables::Ruleset, heritage: &Heritage) -> Result<(usize, bool), Error> {
    let may_need_hold = !ruleset.has_kube_proxy() && !xtables::has_kube_proxy()?;
    // While the rules stand, they may translate one more connection.
    if may_need_hold && !ruleset.has_hold() {
        nftables::hold_conntrack()?;
    }
    let removed = ruleset.remove_aws_node()? + xtables::remove_aws_node()?;
    let is_holding = may_need_hold && translates_for_pods(heritage)?;
    if !is_holding && (may_need_hold || ruleset.has_hold()) {
        nftables::release_conntrack()?;
    }
    Ok((removed, is_holding))
}

fn translates_for_pods(heritage: &Heritage) -> Result<bool, Error> {
    let mut found = false;
    Conntrack::for_each(|entry| {
        found |= entry.is_lasting()
            && entry.reply.destination == heritage.node_address
            && heritage.pods.contains(&entry.original.source);
    })
    .doing("read conntrack")?;
    Ok(found)
}

/// For an uninstall.
pub(crate) fn release_hold() -> Result<(), Error> {
    if nftables::Ruleset::read()?.has_hold() { nftables::release_conntrack() } else { Ok(()) }
}
