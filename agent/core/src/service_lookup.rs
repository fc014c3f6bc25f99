//! Answers `eniac explain`'s questions about Services.

use eniac_model::Problem;
use eniac_model::policy::{Policy, PolicyKind, PolicyMode};
use eniac_model::service_lookup::{ServiceDescription, ServiceQuery};

use crate::policy::namespace_of;
use crate::state::Core;

impl Core {
    /// Returns `None` only if it is certain that no Service matches.
    pub(crate) fn look_up_service(
        &self,
        query: &ServiceQuery,
    ) -> Result<Option<ServiceDescription>, Problem> {
        if !self.settings.direct_path {
            return Err(Problem::new(
                "the agent does not watch Services, because ENIAC_DIRECT_PATH is off",
                "Give one of the Service's endpoints as the destination.",
            ));
        }
        let found = self.cluster.store.services.look_up(query)?;
        Ok(found.map(|service| ServiceDescription {
            may_deny_ingress: self.may_deny_ingress(&service.name),
            other_enforcer: self.other_enforcer().map(String::from),
            ..service
        }))
    }

    /// The agent compiles policies only for its own pods. So any policy that reaches the Service's namespace counts.
    fn may_deny_ingress(&self, service: &str) -> bool {
        let in_namespace = |policy: &Policy| namespace_of(&policy.name) == namespace_of(service);
        self.policy_mode() == PolicyMode::Enforce
            && self.cluster.store.policy.policies().any(|policy| {
                policy.ingress.is_some() && (policy.kind != PolicyKind::Network || in_namespace(policy))
            })
    }
}
