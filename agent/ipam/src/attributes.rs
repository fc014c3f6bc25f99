//! Reconciles the tags and attributes of ENIs. No pod waits for these calls.

use eniac_model::ec2::{CallError, Failure, Reply, Request};
use eniac_model::{EniId, EniKind, Families, Network, Time};

use crate::scheduler::Subject;
use crate::{AttachedEni, EniExclusion, Ipam};

impl Ipam {
    pub(crate) fn plan_attribute_updates(&mut self, now: Time) {
        for request in self
            .record
            .enis
            .values()
            .flat_map(|attached| self.attribute_updates(attached))
            .collect::<Vec<_>>()
        {
            // The call may take effect even if its reply is lost, so the recorded security groups are no longer
            // reliable.
            if self.scheduler.try_schedule(request.clone(), now)
                && let Request::SetGroups { eni, .. } = request
                && let Some(attached) = self.record.enis.get_mut(&eni)
            {
                attached.eni.groups.clear();
            }
        }
    }

    /// Whether the ENI is closed to new pods only until a call in flight has updated its security groups.
    pub(crate) fn is_changing_groups(&self, attached: &AttachedEni) -> bool {
        let request = self.scheduler.in_flight(&Subject::Attributes(attached.eni.id.clone()));
        matches!(request, Some(Request::SetGroups { groups, .. }) if groups == self.default_pool().pod_groups())
            && self.exclusion(attached) == Some(EniExclusion::OtherGroups)
    }

    /// Returns the calls that would give the ENI its desired tags, attributes and permissions.
    fn attribute_updates(&self, attached: &AttachedEni) -> Vec<Request> {
        let mut requests = Vec::new();
        if attached.eni.kind == EniKind::Trunk {
            requests.extend(self.missing_grant());
        }
        if !self.manages(attached) {
            return requests;
        }
        let eni = || attached.eni.id.clone();
        let is_ours = self.created(&attached.eni);
        // The attach call cannot set DeleteOnTermination, and without it the ENI would outlive the instance.
        if self.is_labelled_ours(&attached.eni) && !attached.attachment.delete_on_termination {
            requests.push(Request::DeleteOnTermination {
                eni: eni(),
                attachment: attached.attachment.id.clone(),
            });
        }
        let pool = self.pool(attached.pool());
        if (is_ours || attached.served)
            && matches!(pool.network(), Network::Node { .. })
            && self.exclusion(attached) == Some(EniExclusion::OtherGroups)
        {
            requests.push(Request::SetGroups { eni: eni(), groups: pool.pod_groups().clone() });
        }
        // After a hand-back, aws-node cannot set up an ENI that has a prefix and no address of its own (`setupENI` in
        // its pkg/ipamd/ipamd.go).
        if self.config.families == Families::Ipv6
            && !attached.is_primary()
            && !attached.eni.ipv6_prefixes.is_empty()
            && attached.eni.ipv6_address.is_none()
        {
            requests.push(Request::AssignIpv6Address { eni: eni() });
        }
        // The resource controller manages a trunk's tags.
        if (attached.served || attached.is_primary()) && attached.eni.kind != EniKind::Trunk {
            let mut tags = pool.desired_tags();
            tags.retain(|key, value| attached.eni.tags.get(key) != Some(value));
            if !tags.is_empty() {
                requests.push(Request::Tag { eni: eni(), tags });
            }
        }
        requests
    }

    pub(crate) fn on_attribute_update_finished(
        &mut self,
        request: &Request,
        eni: &EniId,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        match (result, self.record.enis.get_mut(eni)) {
            (Ok(Reply::AssignedIpv6Address(address)), Some(attached)) => {
                attached.eni.ipv6_address = Some(address);
                attached.changed_at = now;
            }
            (Ok(_), _) if matches!(request, Request::Grant { .. }) => self.granted_trunk = Some(eni.clone()),
            (Ok(_), Some(attached)) => {
                match request {
                    Request::SetGroups { groups, .. } => attached.eni.groups.clone_from(groups),
                    Request::Tag { tags, .. } => attached.eni.tags.extend(tags.clone()),
                    _ => attached.attachment.delete_on_termination = true,
                }
                attached.changed_at = now;
            }
            (Err(error), Some(attached)) if error.failure == Failure::Uncertain => {
                attached.changed_at = now;
                // A retry would add a second address, unless a listing shows the first address in time.
                if matches!(request, Request::AssignIpv6Address { .. }) {
                    self.reads.request_eni_listing();
                }
            }
            (Err(error), _) if !error.failure.is_general() => {
                self.scheduler.retry_later(request, &error, now);
            }
            _ => {}
        }
    }
}
