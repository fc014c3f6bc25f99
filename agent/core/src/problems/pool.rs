//! Why the pool cannot grow, and why an EC2 call fails.

use std::collections::BTreeMap;
use std::fmt::Display;

use eniac_ipam::{Ipam, Pool, Shortage};
use eniac_model::ec2::{Action, CallError, Failure};
use eniac_model::{Identity, PoolId, Problem, Time};

use super::{no_slot, teams};
use crate::cluster::EffectiveSettings;

/// The error code of a call that was not made, because the checkpoint could not record it.
pub const NOT_SENT: &str = "NotSent";
/// The fix for a subnet that has no free /28.
pub const NO_PREFIX_FIX: &str = "eniac falls back to single addresses, so the node holds fewer pods. Create a subnet CIDR reservation for prefixes, or use a new subnet.";

const AWS_NODE_ROLE_HINT: &str = "If aws-node had a role of its own, by IRSA or Pod Identity, that role trusts only the service \
                              account aws-node: add eniac's service account to its trust policy, and give the role to eniac (docs/migration.md).";

/// Returns the cause and the fix of a shortage, which is a lasting reason why the pool cannot grow.
pub fn shortage(
    shortage: &Shortage,
    pool: Pool<'_>,
    settings: &EffectiveSettings,
    identity: &Identity,
    now: Time,
) -> Problem {
    let name = pool.id.team().or(settings.eniconfig.as_deref()).unwrap_or_default();
    let eniconfig = format!("ENIConfig {name:?}");
    let Identity { zone, vpc_id, .. } = identity;
    match shortage {
        Shortage::NoNetwork if !pool.is_default() => teams::missing_eniconfig(name, settings, zone),
        Shortage::Irreversible => teams::irreversible(name),
        Shortage::NoNetwork => settings
            .no_network
            .clone()
            .unwrap_or_else(|| Problem::new(format!("{eniconfig} names no subnet"), "Set its spec.subnet.")),
        Shortage::SubnetMissing(subnet) => Problem::new(
            format!("{eniconfig} names {subnet}, which is not a subnet of {vpc_id}"),
            format!("Set its spec.subnet to a subnet of {vpc_id} in {zone}."),
        ),
        Shortage::SubnetInOtherZone { subnet, zone: other } => Problem::new(
            format!("{eniconfig} names {subnet}, which is in {other}, but this node is in {zone}"),
            format!(
                "Name a subnet in {zone}. With several zones, name one ENIConfig after each and {}.",
                match pool.id {
                    PoolId::Default => "set ENI_CONFIG_LABEL_DEF=topology.kubernetes.io/zone",
                    PoolId::Team(_) =>
                        "write {zone} for the zone in the Namespace's annotation eniac.io/eniconfig",
                }
            ),
        ),
        Shortage::SubnetWithoutIpv6(subnet) => Problem::new(
            format!("IPv6 is enabled for pods, but {subnet} has no IPv6 range"),
            "Add a range with `aws ec2 associate-subnet-cidr-block`, or put pods in another subnet.",
        ),
        Shortage::NotNitro => Problem::new(
            format!("IPv6 is enabled for pods, but {} does not support prefixes", identity.instance_type),
            "Use a Nitro instance type.",
        ),
        Shortage::NoPrefix(eni, error) => Problem::new(
            format!("EC2 refuses to assign an IPv6 prefix to {eni} ({error})"),
            "Check that its subnet has an IPv6 range with a free /80. eniac keeps trying.",
        ),
        Shortage::NoSubnetDiscovered => Problem::new(
            format!(
                "the tags of this node's subnet exclude it for pods, and no other subnet in {zone} is tagged for them"
            ),
            format!(
                "Tag a subnet in {zone} with kubernetes.io/role/cni=1, and leave ENABLE_SUBNET_DISCOVERY on."
            ),
        ),
        Shortage::ProvisioningOff if pool.config().families.has_ipv6() => Problem::new(
            "no ENI has both a free address and an IPv6 prefix, and eniac is not allowed to ask EC2 for them",
            "Assign a /80 to each of the pods' ENIs yourself, and addresses if pods have IPv4, or unset \
             DISABLE_NETWORK_RESOURCE_PROVISIONING and ENABLE_IMDS_ONLY_MODE.",
        ),
        Shortage::ProvisioningOff => Problem::new(
            "no address is free, and eniac is not allowed to ask EC2 for more",
            "Assign addresses to this node's ENIs yourself, or unset DISABLE_NETWORK_RESOURCE_PROVISIONING and \
             ENABLE_IMDS_ONLY_MODE.",
        ),
        Shortage::Cordoned => Problem::new(
            "no address is free, and the pool of a cordoned node does not grow",
            "Uncordon the node, or set AWS_MANAGE_ENIS_NON_SCHEDULABLE=true.",
        ),
        Shortage::Denied(action, error) => failed_call(*action, error),
        Shortage::Subnets(errors) => {
            let causes = errors.iter().map(|(subnet, error)| match error.failure {
                Failure::Exhausted => format!("{subnet} has run out of addresses ({error})"),
                _ => format!("EC2 refuses a new ENI in {subnet} ({error})"),
            });
            let fix = if errors.iter().all(|(_, error)| error.failure == Failure::Exhausted) {
                more_addresses(pool.id, settings, zone)
            } else {
                "Check that the subnet and the security groups exist in this VPC, and check the account's ENI quota.".into()
            };
            let team = if pool.is_default() { String::new() } else { format!("for {eniconfig}, ") };
            Problem::new(team + &causes.collect::<Vec<_>>().join("; "), format!("{fix} eniac keeps trying."))
        }
        Shortage::NoSlot => no_slot::explain(pool, now),
    }
}

/// Returns the fix for subnets that have too few free addresses.
pub fn more_addresses(pool: PoolId<'_>, settings: &EffectiveSettings, zone: &str) -> String {
    match pool.team().or(settings.eniconfig.as_deref()) {
        Some(name) => format!(
            "Free addresses there, or list more subnets in ENIConfig {name:?}'s annotation eniac.io/extra-subnets."
        ),
        None => {
            format!("Free addresses there, or tag another subnet in {zone} with kubernetes.io/role/cni=1.")
        }
    }
}

pub fn no_ipv6_egress(ipam: &Ipam) -> Option<Problem> {
    let is_enabled = ipam.config().egress && !ipam.config().families.has_ipv6() && ipam.primary().is_some();
    if !is_enabled || ipam.node_ipv6_address().is_some() {
        return None;
    }
    Some(Problem::new(
        "ENABLE_V6_EGRESS is on, but the primary ENI has no IPv6 address, so new pods get no IPv6",
        "Launch the node with an IPv6 address, in a subnet that has an IPv6 range.",
    ))
}

/// Returns a notice if some of the pool's addresses are configured on the node's own links, so that no pod gets them.
pub fn withheld_addresses(ipam: &Ipam) -> Option<Problem> {
    let addresses: Vec<_> = ipam.withheld_addresses().map(|address| address.to_string()).collect();
    if addresses.is_empty() {
        return None;
    }
    let cause = format!(
        "no pod gets these addresses, since the node has them on its own links: {}",
        addresses.join(", ")
    );
    let fix = "No action is needed if that is intended. Otherwise `eniac doctor` names the network manager that added them.";
    Some(Problem::new(cause, fix))
}

/// Returns the reasons that eniac uses single addresses although prefix delegation is on.
pub fn prefix_notices(ipam: &Ipam) -> Vec<Problem> {
    if ipam.config().prefixes && ipam.config().families.has_ipv4() && !ipam.limits().is_nitro {
        let cause = "ENABLE_PREFIX_DELEGATION is on, but this instance type does not support prefixes";
        return vec![Problem::new(
            cause,
            "eniac uses single addresses. For prefixes, use a Nitro instance type.",
        )];
    }
    let notice = |(subnet, error)| {
        Problem::new(format!("{subnet} had no free /28 at the last attempt ({error})"), NO_PREFIX_FIX)
    };
    let subnets: BTreeMap<_, _> = ipam.pools().flat_map(|pool| pool.subnets_without_prefixes()).collect();
    subnets.into_iter().map(notice).collect()
}

pub fn failed_call(action: impl Display, error: &CallError) -> Problem {
    match error.failure {
        Failure::Denied if error.is_denied_by_iam() => Problem::new(
            format!("IAM denies ec2:{action} ({error})"),
            if ["Ipv6", "Permission", "PrefixList"].iter().any(|word| action.to_string().contains(word)) {
                format!(
                    "Allow ec2:{action} for eniac's role; AmazonEKS_CNI_Policy does not include it. eniac keeps trying."
                )
            } else {
                format!(
                    "Allow ec2:{action} for eniac's role; AmazonEKS_CNI_Policy includes it. {AWS_NODE_ROLE_HINT} eniac keeps trying."
                )
            },
        ),
        Failure::Denied => Problem::new(
            format!("EC2 does not accept eniac's credentials for {action} ({error})"),
            format!(
                "Give the node or eniac's service account an IAM role, and check the node's clock. {AWS_NODE_ROLE_HINT} eniac keeps trying."
            ),
        ),
        Failure::Throttled => Problem::new(
            format!("EC2 is throttling {action} ({error})"),
            "eniac retries with backoff. If this persists, ask AWS to raise the account's rate limit.",
        ),
        _ => Problem::new(
            format!("{action} fails ({error})"),
            "Check that this node can reach the EC2 endpoint, through the proxy in HTTPS_PROXY if that is set. eniac keeps trying, and serves pods from the addresses it has.",
        ),
    }
}

/// Whether a failed call should be reported as a problem. eniac works around a denied DescribeSubnets.
pub fn matters(action: Action, error: &CallError) -> bool {
    action != Action::DescribeSubnets || error.failure != Failure::Denied
}
