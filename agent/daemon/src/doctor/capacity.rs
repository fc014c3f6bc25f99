//! Checking whether the node can give addresses to more pods, using the agent's own `ipam`. The changes that `ipam`
//! plans are never made.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use eniac_cloud::{Ec2, Interfaces};
use eniac_core::problems;
use eniac_ipam::{Instance, Ipam, Record, Shortage};
use eniac_model::doctor::CheckResult;
use eniac_model::ec2::{Action, Request};
use eniac_model::{Eni, Identity, Lease, PoolId, Problem, Subnet};
use ipnet::Ipv4Net;

use super::context::{DoctorContext, skipped_for_failed_call};
use crate::clock::Clock;
use crate::instance_limits;

/// Builds an `Ipam` from what EC2 shows now.
pub async fn load_ipam(context: &DoctorContext, ec2: &Ec2, identity: &Identity) -> Result<Ipam, Problem> {
    let (limits, _) = instance_limits::of(Some(ec2), &identity.instance_type).await?;
    let instance = Instance { id: identity.instance_id.clone(), zone: identity.zone.clone() };
    let now = Clock::start().now();
    // The 0 is the seed for `ipam`'s random numbers.
    let mut ipam = Ipam::new(instance, limits, context.effective.pool.clone(), Record::default(), 0, now);
    for read in ipam
        .plan(now)
        .into_iter()
        .filter(|request| matches!(request, Request::DescribeEnis | Request::ListSubnets))
    {
        let result = ec2.execute(read.clone()).await;
        ipam.finish(read, result, now);
    }
    if let Some((action, error)) = ipam.faults().find(|(action, error)| problems::matters(*action, error)) {
        return Err(problems::failed_call(action, error));
    }
    if ipam.primary().is_none() {
        let cause = format!("{} shows no ENI of {}", Action::DescribeNetworkInterfaces, identity.instance_id);
        return Err(Problem::new(
            cause,
            "Check that the credentials and AWS_REGION are those of the node's account and Region.",
        ));
    }
    for address in &context.in_use {
        ipam.adopt(*address, Lease::placeholder(address), now);
    }
    ipam.plan(now);
    Ok(ipam)
}

/// Checks that the node's slots allow more pod addresses than are in use.
pub fn slots(context: &DoctorContext, ipam: &Ipam, identity: &Identity) -> CheckResult {
    let capacity = ipam.default_pool().capacity();
    let in_use = context.in_use.len();
    if capacity > in_use {
        return CheckResult::Ok(format!("the node can address {capacity} pods, and {in_use} are running"));
    }
    let shortage = if ipam.config().provisioning { Shortage::NoSlot } else { Shortage::ProvisioningOff };
    CheckResult::Errors(vec![context.explain(&shortage, ipam.default_pool(), identity)])
}

/// Returns the subnets for new pods, or `None` if EC2 has not listed all of them.
fn subnets(ipam: &Ipam) -> Option<Vec<&Subnet>> {
    ipam.default_pool().pod_subnets().iter().map(|id| ipam.subnet(id)).collect()
}

/// Counts the addresses that the node holds for pods, in use or not.
fn pool_size(ipam: &Ipam) -> usize {
    let serving = ipam.default_pool().own_enis().filter(|attached| ipam.exclusion(attached).is_none());
    serving.map(|attached| ipam.size_of(attached)).sum()
}

/// Checks that the pods' subnets have enough free addresses for the node's maximum number of pods.
pub fn addresses(context: &DoctorContext, ipam: &Ipam, identity: &Identity) -> CheckResult {
    let Some(subnets) = subnets(ipam) else {
        return CheckResult::Skipped("it needs ec2:DescribeSubnets".into());
    };
    let free: usize = subnets.iter().map(|subnet| subnet.free_addresses as usize).sum();
    let summary: Vec<_> =
        subnets.iter().map(|subnet| format!("{} has {} free", subnet.id, subnet.free_addresses)).collect();
    let summary = summary.join(", ");
    let max_pods =
        ipam.default_pool().capacity().min(ipam.config().max_pods.unwrap_or(problems::DEFAULT_MAX_PODS));
    let needed = match (ipam.config().provisioning, ipam.config().families.has_ipv4()) {
        (true, true) => max_pods.saturating_sub(pool_size(ipam)),
        // An ENI needs an IPv4 address of its own, even if its pods have only IPv6.
        (true, false) => {
            usize::from(ipam.default_pool().own_enis().all(|attached| ipam.exclusion(attached).is_some()))
        }
        (false, _) => 0,
    };
    if free >= needed {
        return CheckResult::Ok(summary);
    }
    let problem = Problem::new(
        format!("{summary}, and this node may need {needed} more addresses for its {max_pods} pods"),
        problems::more_addresses(PoolId::Default, &context.effective, &identity.zone),
    );
    // A new ENI takes one address for itself, so a pod needs two to be free.
    if free < 2 { CheckResult::Errors(vec![problem]) } else { CheckResult::Warning(problem) }
}

/// Checks that the pods' subnets have a free prefix, if the node needs prefixes.
pub async fn prefixes(context: &DoctorContext, ipam: &Ipam, ec2: &Ec2) -> CheckResult {
    if !ipam.config().families.has_ipv4() {
        return CheckResult::Ok("each ENI needs one /80, and a subnet has thousands".into());
    }
    if !ipam.config().prefixes {
        return CheckResult::Ok("prefix delegation is off".into());
    }
    if let Some(notice) = context.prefix_notices.iter().cloned().chain(problems::prefix_notices(ipam)).next()
    {
        return CheckResult::Warning(notice);
    }
    let Some(subnets) = subnets(ipam) else {
        return CheckResult::Skipped("it needs ec2:DescribeSubnets".into());
    };
    let mut free = 0;
    for subnet in &subnets {
        match ec2.list(Interfaces::InSubnet(&subnet.id)).await {
            Ok(enis) => free += free_prefixes(subnet, enis.iter().map(|(eni, _)| eni)),
            Err(error) => return skipped_for_failed_call("DescribeNetworkInterfaces", &error),
        }
    }
    let names = subnets.iter().map(|subnet| subnet.id.to_string()).collect::<Vec<_>>().join(", ");
    if free == 0 {
        CheckResult::Warning(Problem::new(format!("no /28 is free in {names}"), problems::NO_PREFIX_FIX))
    } else {
        CheckResult::Ok(format!("at most {free} prefixes are free in {names}"))
    }
}

/// Counts the /28s of `subnet` in which no address is taken. The count is an upper bound, since EC2 does not list the
/// ENIs of other accounts.
fn free_prefixes<'a>(subnet: &Subnet, enis: impl Iterator<Item = &'a Eni>) -> usize {
    let taken = enis.flat_map(|eni| eni.blocks.iter().map(Ipv4Net::addr).chain(eni.address));
    let reserved = [subnet.cidr.network(), subnet.cidr.broadcast()];
    let occupied: BTreeSet<_> =
        taken.chain(reserved).map(|address: Ipv4Addr| address.to_bits() >> 4).collect();
    let all = 1usize << 28u8.saturating_sub(subnet.cidr.prefix_len());
    all.saturating_sub(occupied.len()).min(subnet.free_addresses as usize / 16)
}
