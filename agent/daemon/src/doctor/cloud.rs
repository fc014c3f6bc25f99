//! The checks of IMDS, IAM and the security groups. A running agent performs them, since they must use its IAM role.

use std::collections::BTreeSet;

use eniac_cloud::{Ec2, Group, Imds};
use eniac_core::problems;
use eniac_ipam::Ipam;
use eniac_model::cluster::Values;
use eniac_model::doctor::{CheckResult, Examination, Report, Subject};
use eniac_model::ec2::{Action, CallError, Failure};
use eniac_model::{GroupId, Identity, PoolId, Problem};
use futures::future::join_all;

use super::capacity;
use super::context::{DoctorContext, skipped_for_failed_call};

/// The checks that this file reports on.
const SUBJECTS: [Subject; 9] = [
    Subject::Imds,
    Subject::HopLimit,
    Subject::Iam,
    Subject::Eniconfig,
    Subject::Teams,
    Subject::Slots,
    Subject::Addresses,
    Subject::Prefixes,
    Subject::EfaGroup,
];

/// Returns a report in which every check of AWS is skipped for `reason`.
pub fn not_examined(reason: &str) -> Examination {
    let mut report = Report::default();
    report.skip(&SUBJECTS, reason);
    Examination { report, settings: Values::new() }
}

impl DoctorContext {
    pub async fn examine(self) -> Examination {
        let mut report = Report::default();
        if let Err(reason) = self.examine_into(&mut report).await {
            report.skip(&SUBJECTS, &reason);
        }
        Examination { report, settings: self.settings.shareable() }
    }

    /// Fails with the reason why the remaining checks must be skipped.
    async fn examine_into(&self, report: &mut Report) -> Result<(), String> {
        let identity = match Imds::default().identity().await {
            Ok(identity) => identity,
            Err(error) => {
                report.add(Subject::Imds, CheckResult::Errors(vec![Problem::from(error)]));
                return Err("it needs IMDS".into());
            }
        };
        let Identity { instance_id, instance_type, zone, .. } = &identity;
        report.add(Subject::Imds, CheckResult::Ok(format!("{instance_id}, a {instance_type} in {zone}")));
        if self.settings.imds_only {
            return Err("ENABLE_IMDS_ONLY_MODE forbids calls to EC2".into());
        }

        let ec2 =
            Ec2::connect(identity.clone(), self.settings.ec2_endpoint.clone(), self.settings.ec2_timeout)
                .await;
        let ipam = match capacity::load_ipam(self, &ec2, &identity).await {
            Ok(ipam) => ipam,
            Err(problem) => {
                report.add(Subject::Iam, CheckResult::Errors(vec![problem]));
                return Err("it needs the node's ENIs from EC2".into());
            }
        };
        let efa_groups = ipam
            .enis()
            .filter(|attached| attached.eni.kind.is_efa())
            .flat_map(|attached| &attached.eni.groups);
        let teams = self.team_names(&identity);
        let team_groups = teams.iter().flat_map(|team| ipam.pool(PoolId::Team(team)).pod_groups());
        let named: BTreeSet<_> =
            efa_groups.chain(ipam.default_pool().pod_groups()).chain(team_groups).cloned().collect();
        let groups = async { if named.is_empty() { Ok(Vec::new()) } else { ec2.groups(&named).await } };
        let (hop_limit, iam, groups) = futures::join!(ec2.hop_limit(), iam(&ec2, &ipam), groups);
        report.add(Subject::HopLimit, check_hop_limit(hop_limit, instance_id));
        report.add(Subject::Iam, iam);
        report.add(Subject::EfaGroup, efa_group(&ipam, &groups));

        report.add(Subject::Eniconfig, self.eniconfig(&ipam, &identity, &groups));
        report.add(Subject::Teams, self.teams(&ipam, &identity, &groups));
        if ipam.default_pool().pod_subnets().is_empty() {
            return Err("the pods' subnet is not known".into());
        }
        report.add(Subject::Slots, capacity::slots(self, &ipam, &identity));
        report.add(Subject::Addresses, capacity::addresses(self, &ipam, &identity));
        report.add(Subject::Prefixes, capacity::prefixes(self, &ipam, &ec2).await);
        Ok(())
    }
}

fn check_hop_limit(limit: Result<i32, CallError>, instance: &str) -> CheckResult {
    match limit {
        Ok(..2) => CheckResult::Warning(Problem::new(
            "IMDS's hop limit is 1, so only pods with hostNetwork, such as eniac's, can get an IMDS token",
            format!(
                "No action is needed if that is intended. If other pods need IMDS, run `aws ec2 modify-instance-metadata-options \
                 --instance-id {instance} --http-put-response-hop-limit 2`, and set the same limit in the launch template."
            ),
        )),
        Ok(limit) => CheckResult::Ok(format!("the limit is {limit}, so pods can reach IMDS")),
        Err(error) => skipped_for_failed_call("DescribeInstances", &error),
    }
}

/// Checks the IAM role's permissions with a dry run of each EC2 call that changes something.
async fn iam(ec2: &Ec2, ipam: &Ipam) -> CheckResult {
    let Some(primary) = ipam.primary().filter(|_| ipam.config().provisioning) else {
        return CheckResult::Ok(
            "read calls are allowed, and no others are needed while provisioning is off".into(),
        );
    };
    let tags = ipam.default_pool().desired_tags();
    let subnet = ipam.default_pool().pod_subnets().first().unwrap_or(&primary.eni.subnet);
    let primary = (primary.eni.clone(), primary.attachment.clone());
    let dry_runs = Action::ALL.into_iter().filter(|action| action.mutates()).filter_map(|action| {
        let call = ec2.dry_run(action, &primary, subnet, &tags)?;
        Some(async move { (action, call.await) })
    });
    let failed: Vec<_> = join_all(dry_runs)
        .await
        .into_iter()
        .filter_map(|(action, result)| Some((action, result.err()?)))
        .collect();

    // Creating an ENI with tags is also denied when CreateTags is missing, and the message then says so. Only the
    // denial of CreateTags itself is reported.
    let is_reported_denial = |action: Action, error: &CallError| {
        error.failure == Failure::Denied
            && (action == Action::CreateTags
                || !(error.message.contains("ec2:CreateTags")
                    && failed.iter().any(|(other, _)| *other == Action::CreateTags)))
    };
    let denied = failed.iter().filter(|(action, error)| is_reported_denial(*action, error));
    let problems: Vec<_> = denied.map(|(action, error)| problems::failed_call(action, error)).collect();
    match failed.first() {
        Some((action, error)) if problems.is_empty() => {
            CheckResult::Skipped(format!("the dry run of {action} was inconclusive ({})", error.code))
        }
        _ => CheckResult::ok_unless(
            problems,
            "every dry run passes; EC2 has no dry run for assigning or unassigning addresses",
        ),
    }
}

/// Checks that each EFA's security groups allow all traffic from and to their own members, as RDMA requires.
fn efa_group(ipam: &Ipam, groups: &Result<Vec<Group>, CallError>) -> CheckResult {
    let efas = ipam.enis().filter(|attached| attached.eni.kind.is_efa());
    let memberships: BTreeSet<_> = efas.map(|attached| &attached.eni.groups).collect();
    let groups = match groups {
        _ if memberships.is_empty() => return CheckResult::Ok("the node has no EFA".into()),
        Ok(groups) => groups,
        Err(error) => return skipped_for_failed_call("DescribeSecurityGroups", error),
    };
    let problem = |own: &BTreeSet<GroupId>| {
        let allows = |peers: fn(&Group) -> &BTreeSet<GroupId>| {
            groups.iter().any(|group| own.contains(&group.id) && !peers(group).is_disjoint(own))
        };
        let direction = match (allows(|group| &group.all_from), allows(|group| &group.all_to)) {
            (true, true) => return None,
            (true, false) => "outbound",
            (false, true) => "inbound",
            (false, false) => "inbound and outbound",
        };
        let first = own.first()?;
        let names = own.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Some(Problem::new(
            format!(
                "the EFAs' security groups ({names}) do not allow all {direction} traffic within themselves, so RDMA hangs"
            ),
            format!(
                "Allow all {direction} traffic in {first}, with {first} as the source or destination. A rule for a CIDR does not cover EFA."
            ),
        ))
    };
    CheckResult::ok_unless(
        memberships.into_iter().filter_map(problem).collect(),
        "the EFAs' security groups allow all traffic within themselves",
    )
}
