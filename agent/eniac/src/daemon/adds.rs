//! The plugin's requests, and the ADDs that wait for the pool to grow.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_cni::protocol::{Problem, Request, Response};
use eniac_cni::veth::Claim;
use eniac_ipam::{Demand, Grant, Sandbox, Time};
use tokio::sync::oneshot;

use super::{Daemon, report};

pub struct Waiter {
    pub(super) claim: Claim,
    veth: String,
    since: Time,
    reply: oneshot::Sender<Response>,
}

pub fn sandbox(claim: &Claim) -> Sandbox {
    Sandbox { container_id: claim.container_id.clone(), interface: claim.interface.clone() }
}

impl Daemon {
    pub(super) async fn answer(&mut self, request: Request, reply: oneshot::Sender<Response>, now: Time) {
        let response = match request {
            Request::Add { claim, veth } => {
                // The pod's previous sandbox has just lost its veth to this one.
                if self.ipam.leases().values().any(|lease| lease.veth == veth) {
                    self.reconcile_pods(now).await;
                }
                self.added_uncached.extend(claim.uncached.then(|| sandbox(&claim)));
                self.waiters.push_back(Waiter { claim, veth, since: now, reply });
                return;
            }
            // Answered before the checkpoint has it: the veth is gone, and a restart would find that.
            Request::Del { claim } => {
                self.waiters.retain(|waiter| !waiter.claim.is_same_sandbox(&claim));
                if let Some(address) = self.release(&sandbox(&claim), &claim.pod, now) {
                    tracing::info!(pod = ?claim.pod, %address, "released");
                }
                Response::Done
            }
            Request::Check { claim } => {
                self.ipam.address_of(&sandbox(&claim)).map_or(Response::Done, Response::Address)
            }
            Request::Collect => {
                self.reconcile_pods(now).await;
                Response::Done
            }
            Request::Ready if self.can_serve() => Response::Done,
            Request::Ready => Response::Refused(self.obstacle(now).unwrap_or_else(report::starting)),
            Request::Live => Response::Done,
            Request::Serving => self.why_not_serving(now).map_or(Response::Done, Response::Refused),
            Request::Status => report::as_response(&self.status()),
        };
        // A client that has gone needs no answer.
        let _ = reply.send(response);
    }

    /// `pod` may be empty, where the lease has the name.
    pub(super) fn release(&mut self, sandbox: &Sandbox, pod: &str, now: Time) -> Option<Ipv4Addr> {
        let lease = self.ipam.leases().get(&self.ipam.address_of(sandbox)?)?;
        let pod = if pod.is_empty() { lease.pod.clone() } else { pod.to_owned() };
        let address = self.ipam.release(sandbox, now)?;
        self.dismiss(&pod, address);
        Some(address)
    }

    /// The policy agent goes by name, so a call for a past sandbox would strip the present one of its policy.
    fn dismiss(&mut self, pod: &str, address: Ipv4Addr) {
        if self.ipam.leases().values().all(|lease| lease.pod != pod) {
            self.admission.dismiss(pod, address);
        }
    }

    /// First come, first served. Tells `ipam` of the demand that is left.
    pub(super) fn grant_addresses(&mut self, now: Time) -> Vec<(Waiter, Grant)> {
        let mut granted = Vec::new();
        for waiter in std::mem::take(&mut self.waiters).into_iter().filter(|waiter| !waiter.reply.is_closed())
        {
            match self.ipam.grant(&sandbox(&waiter.claim), &waiter.claim.pod, &waiter.veth, now) {
                Some(grant) => granted.push((waiter, grant)),
                None => self.waiters.push_back(waiter),
            }
        }
        let started: HashSet<_> = self.ipam.leases().values().map(|lease| &lease.pod).collect();
        let expected = self.cluster.pending_pods().filter(|pod| !started.contains(pod)).count();
        let is_starved = self.herald.as_ref().is_some_and(|herald| herald.is_starved);
        self.ipam.set_demand(Demand { waiting: self.waiters.len().max(is_starved.into()), expected });
        granted
    }

    pub(super) fn answer_granted(&mut self, granted: Vec<(Waiter, Grant)>, now: Time) {
        for (waiter, grant) in granted {
            let obstacle = self.concerns.unsafe_to_grant().cloned();
            if obstacle.is_some() && grant.is_new {
                self.ipam.revoke(grant.address);
            }
            match obstacle {
                None if self.admission.is_needed() => self.admission.admit(waiter, grant),
                _ => self.end(waiter, obstacle.map_or(Ok(grant.address), Err), now),
            }
        }
    }

    pub(super) fn admitted(
        &mut self,
        waiter: Waiter,
        grant: Grant,
        mut outcome: Result<(), Problem>,
        now: Time,
    ) {
        if self.ipam.address_of(&sandbox(&waiter.claim)) != Some(grant.address) {
            outcome = Err(Problem::new("the sandbox was removed while it was being added", "Add it again."));
        } else if outcome.is_err() && grant.is_new && !waiter.reply.is_closed() {
            // The pod never had the address, and cooling one for each of kubelet's tries would drain the pool.
            // A plugin that has gone may have been run again, and have this address by now.
            self.ipam.revoke(grant.address);
            self.dismiss(&waiter.claim.pod, grant.address);
        }
        self.end(waiter, outcome.map(|()| grant.address), now);
    }

    /// Refuses at once the ADDs that no growth or cooling will serve in time, and those whose time is up.
    pub(super) fn refuse_hopeless(&mut self, now: Time) {
        if self.waiters.is_empty() {
            return;
        }
        let patience = Duration::from_secs(self.settings.flags.add_timeout);
        let mut promised = self.ipam.promised(now);
        let mut cooling = self.ipam.cooling_ends().into_iter().peekable();
        for waiter in std::mem::take(&mut self.waiters) {
            let deadline = waiter.since + patience;
            if now < deadline && (promised > 0 || cooling.next_if(|end| *end < deadline).is_some()) {
                promised = promised.saturating_sub(1);
                self.waiters.push_back(waiter);
                continue;
            }
            let problem = self.obstacle(now).unwrap_or_else(|| {
                Problem::new(
                    format!("no address came within {patience:?}"),
                    "`eniac status` on the node shows what eniac is waiting for.",
                )
            });
            if let Some(herald) = &mut self.herald {
                herald.is_starved = true;
            }
            self.end(waiter, Err(problem), now);
        }
    }

    fn end(&self, waiter: Waiter, outcome: Result<Ipv4Addr, Problem>, now: Time) {
        self.metrics.add_ended(outcome.is_ok(), now.since(waiter.since));
        match &outcome {
            Ok(address) => tracing::info!(pod = ?waiter.claim.pod, %address, "granted"),
            Err(problem) => tracing::warn!(pod = ?waiter.claim.pod, "refused an address: {}", problem.cause),
        }
        // Should the plugin have gone, its veth goes with the sandbox, and the lease with the veth.
        let _ = waiter.reply.send(outcome.map_or_else(Response::Refused, Response::Address));
    }
}
