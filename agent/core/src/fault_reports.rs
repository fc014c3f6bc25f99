//! Reports the faults of the node's EFAs and ENIs, as Node conditions and as Events on the pods that they affect.

use std::collections::BTreeMap;

use eniac_model::EniId;
use eniac_model::cluster::PodEvent;
use eniac_model::fault::{Fault, Finding};

use crate::effect::Effect;
use crate::faults::key_of;
use crate::state::Core;
use crate::topology::PodDevices;

impl Core {
    pub(crate) fn check_for_faults(&mut self) {
        if self.host.links.is_empty() {
            return;
        }
        self.faults.observe(self.symptoms(), self.now);
        if self.settings.has_api_server() {
            self.notify_pods();
        }
    }

    /// Each affected pod gets one Event when a fault begins to affect it, and one when the fault clears.
    fn notify_pods(&mut self) {
        let mut earlier = std::mem::take(&mut self.faults.notified);
        let mut notified = BTreeMap::new();
        let mut events = Vec::new();
        for finding in self.faults.findings() {
            let (_, mut pods) = earlier.remove(&key_of(finding)).unwrap_or_default();
            pods.retain(|(pod, uid)| self.has_pod(pod) && self.uid_of(pod) == *uid);
            for pod in self.pods_affected_by(finding) {
                if pods.insert((pod.clone(), self.uid_of(pod))) {
                    events.push(self.pod_event(
                        pod,
                        true,
                        finding.fault.reason(),
                        finding.problem.to_string(),
                    ));
                }
            }
            notified.insert(key_of(finding), (finding.problem.cause.clone(), pods));
        }
        for (cause, pods) in earlier.into_values() {
            let message = format!("This fault has ended: {cause}.");
            let running = pods.iter().map(|(pod, _)| pod).filter(|pod| self.has_pod(pod));
            events
                .extend(running.map(|pod| self.pod_event(pod, false, "NetworkFaultEnded", message.clone())));
        }
        self.faults.notified = notified;
        self.effects.extend(events.into_iter().map(Effect::CreatePodEvent));
    }

    fn has_pod(&self, pod: &str) -> bool {
        self.allocations.by_pod.contains_key(pod)
            || self.cluster.store.pod(pod, None).is_some()
            || self.ipam.leases().values().any(|lease| lease.pod == pod)
    }

    fn pods_affected_by(&self, finding: &Finding) -> Vec<&String> {
        if matches!(finding.fault, Fault::EniDown | Fault::AllowanceExceeded) {
            return self.pods_using_eni(finding.device.clone().map(EniId).as_ref(), finding);
        }
        let uses_efa = |pod: &PodDevices| match finding.card {
            None => true,
            Some(_) if pod.has_unknown_efa && finding.fault == Fault::EfaDeviceMissing => true,
            // A privileged pod can open the EFAs without asking kubelet for them. NCCL then takes the nearest ones.
            Some(card) if pod.efa_cards.is_empty() => self.topology.cards_under_roots(pod).contains(&card),
            Some(card) => pod.efa_cards.contains(&card),
        };
        self.allocations.by_pod.iter().filter(|(_, devices)| uses_efa(devices)).map(|(pod, _)| pod).collect()
    }

    /// `eni` is `None` for an ENI that has been detached.
    fn pods_using_eni(&self, eni: Option<&EniId>, finding: &Finding) -> Vec<&String> {
        // Every pod's translated flows leave by the primary ENI.
        let cuts_off_all = finding.fault == Fault::EniDown
            && self.settings.snat.enabled
            && self.ipam.primary().is_some_and(|primary| Some(&primary.eni.id) == eni);
        let leases = self.ipam.leases().iter().filter(|(key, lease)| {
            cuts_off_all
                || lease.eni.as_ref() == eni
                || eni.is_some_and(|eni| self.ipam.may_stripe_over(**key, eni))
        });
        leases.map(|(_, lease)| &lease.pod).filter(|pod| !pod.is_empty()).collect()
    }

    pub(crate) fn pod_event(
        &self,
        pod: &str,
        is_warning: bool,
        reason: &'static str,
        message: String,
    ) -> PodEvent {
        PodEvent { pod: pod.into(), uid: self.uid_of(pod), is_warning, reason, message }
    }

    fn uid_of(&self, pod: &str) -> Option<String> {
        self.cluster.store.pod(pod, None)?.uids.first().cloned()
    }
}
