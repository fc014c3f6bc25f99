//! Checks the subnets and security groups of the default pool and of each team.

use std::collections::BTreeSet;

use eniac_cloud::Group;
use eniac_core::problems;
use eniac_ipam::{Ipam, Pool, Shortage};
use eniac_model::doctor::CheckResult;
use eniac_model::ec2::CallError;
use eniac_model::settings::ObjectSource;
use eniac_model::{Identity, Network, PoolId, Problem};

use super::context::DoctorContext;

impl DoctorContext {
    /// Checks that the subnets and security groups for new pods are usable.
    pub(super) fn eniconfig(
        &self,
        ipam: &Ipam,
        identity: &Identity,
        groups: &Result<Vec<Group>, CallError>,
    ) -> CheckResult {
        if self.effective.pool.network == Network::Unknown
            && self.settings.node.object_source == ObjectSource::Nowhere
        {
            return CheckResult::Skipped("custom networking is on: pass --kubeconfig or --manifests".into());
        }
        let subnets = ipam.default_pool().pod_subnets();
        let name = self.effective.eniconfig.as_deref();
        let mut problems = self.network_problems(ipam.default_pool(), identity, groups);
        problems.extend(problems::no_ipv6_egress(ipam));
        let is_listed = subnets.iter().all(|subnet| ipam.subnet(subnet).is_some());
        let subnets = subnets.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        match name {
            Some(_) if !is_listed && problems.is_empty() => {
                CheckResult::Skipped("it needs ec2:DescribeSubnets".into())
            }
            Some(name) => CheckResult::ok_unless(
                problems,
                format!("ENIConfig {name} names {subnets}, in this zone and VPC"),
            ),
            None => CheckResult::ok_unless(
                problems,
                format!("custom networking is off, and pods go to {subnets}"),
            ),
        }
    }

    /// The names of the ENIConfigs that Namespaces choose for a pod on this node.
    pub(super) fn team_names(&self, identity: &Identity) -> BTreeSet<String> {
        self.effective.teams.keys().map(|template| template.name_in(&identity.zone)).collect()
    }

    /// Checks that every team's pods could start on this node. A team's problem is a warning, since the node still works.
    pub(super) fn teams(
        &self,
        ipam: &Ipam,
        identity: &Identity,
        groups: &Result<Vec<Group>, CallError>,
    ) -> CheckResult {
        let names = self.team_names(identity);
        let pools = || names.iter().map(|name| ipam.pool(PoolId::Team(name)));
        let mut problems = self.effective.namespace_mistakes.clone();
        problems.extend(pools().flat_map(|pool| self.network_problems(pool, identity, groups)));
        if !problems.is_empty() {
            return CheckResult::Warnings(problems);
        }
        if let Some(outage) = &self.effective.namespace_outage {
            return CheckResult::Skipped(format!("some Namespaces may be missing: {}", outage.cause));
        }
        if names.is_empty() {
            return CheckResult::Ok("no Namespace chooses an ENIConfig".into());
        }
        if ipam.vpc_subnets().is_none() {
            return CheckResult::Skipped("it needs ec2:DescribeSubnets".into());
        }
        let with_eni = ipam.teams().count();
        let free_slots: usize = ipam.limits().cards.keys().map(|card| ipam.free_slots(*card).len()).sum();
        CheckResult::Ok(format!(
            "every chosen ENIConfig is usable here; chosen: {}, with an ENI: {with_eni}, free slots: {free_slots}",
            names.len()
        ))
    }

    fn network_problems(
        &self,
        pool: Pool<'_>,
        identity: &Identity,
        groups: &Result<Vec<Group>, CallError>,
    ) -> Vec<Problem> {
        let mut problems: Vec<_> =
            unusable_subnets(pool).iter().map(|shortage| self.explain(shortage, pool, identity)).collect();
        if let (Some(name), Ok(groups)) = (pool.id.team().or(self.effective.eniconfig.as_deref()), groups) {
            let missing = pool.pod_groups().iter().filter(|id| groups.iter().all(|group| group.id != **id));
            problems.extend(missing.map(|id| {
                Problem::new(
                    format!(
                        "ENIConfig {name:?} names {id}, which is not a security group of {}",
                        identity.vpc_id
                    ),
                    "Correct its spec.securityGroups.",
                )
            }));
        }
        problems
    }
}

/// Returns why each configured subnet is unusable. The agent silently skips such a subnet while it has a usable subnet.
fn unusable_subnets(pool: Pool<'_>) -> Vec<Shortage> {
    match pool.network() {
        _ if pool.is_irreversible() => vec![Shortage::Irreversible],
        Network::Custom { subnets, .. } => subnets.iter().filter_map(|id| pool.subnet_obstacle(id)).collect(),
        _ => Vec::from_iter(pool.shortage().filter(|_| pool.pod_subnets().is_empty()).cloned()),
    }
}
