//! All of a running lab's state. Whatever changes the cloud passes it on to IMDS and the VPC before returning.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use axum::http::{HeaderMap, Method, StatusCode};
use serde_json::{Value, json};

use super::control::Request;
use crate::cloud::{Cloud, Eni, Refusal};
use crate::ec2::{self, Ec2};
use crate::imds::{self, Imds};
use crate::vpc::Vpc;

pub struct World {
    state: Mutex<State>,
    /// Wakes the clock when a call may have set an earlier deadline.
    changed: Condvar,
}

struct State {
    cloud: Cloud,
    vpc: Vpc,
    ec2: Ec2,
    /// In the order of the cloud's instances.
    imds: Vec<Imds>,
    imds_requests: u64,
}

impl World {
    pub fn new(cloud: Cloud, vpc: Vpc) -> Result<Self> {
        let imds = cloud.instances.iter().map(|instance| Imds::new(&cloud, instance)).collect();
        let mut state = State { cloud, vpc, ec2: Ec2::default(), imds, imds_requests: 0 };
        state.publish()?;
        Ok(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.tick();
        state
    }

    /// Plugs and unplugs devices as their delays run out. Never returns.
    pub fn keep_time(&self) {
        let mut state = self.lock();
        loop {
            state = match state.cloud.next_deadline() {
                Some(deadline) => {
                    let wait = deadline.saturating_duration_since(Instant::now());
                    self.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
            state.tick();
        }
    }

    pub fn ec2(&self, authorization: Option<&str>, form: &[u8]) -> ec2::Reply {
        let state = &mut *self.lock();
        let reply = state.ec2.call(&mut state.cloud, authorization, form);
        eprintln!("{:.3} {} {}", jiff::Timestamp::now(), reply.status, String::from_utf8_lossy(form));
        self.changed.notify_one();
        match state.publish() {
            Ok(()) => reply,
            Err(error) => {
                eprintln!("{error:#}");
                state.ec2.refuse(&Refusal::new("InternalError", format!("The simulator failed: {error:#}")))
            }
        }
    }

    pub fn imds(
        &self,
        instance: usize,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<imds::Reply, StatusCode> {
        let mut state = self.lock();
        state.imds_requests += 1;
        state.imds[instance].request(Instant::now(), method, path, headers)
    }

    pub fn control(&self, request: Request) -> Result<Value> {
        let mut state = self.lock();
        let cloud = &mut state.cloud;
        match request {
            Request::State => return state.report(),
            Request::Faults(settings) => {
                let mut faults = cloud.faults.clone();
                settings.iter().try_for_each(|(name, value)| faults.set(name, value))?;
                cloud.faults = faults;
            }
            Request::AddCidr(cidr) => cloud.add_cidr(cidr)?,
            Request::Carrier { eni: id, up } => {
                let eni = cloud.enis.iter_mut().find(|eni| eni.id == id && eni.kind.has_ip());
                let attachment = eni.and_then(|eni| eni.attachment.as_mut()).with_context(|| {
                    format!("{id} is not an attached interface with IP; `eniac-sim state` lists them")
                })?;
                attachment.carrier = up;
            }
        }
        state.publish()?;
        Ok(Value::Null)
    }
}

impl State {
    fn tick(&mut self) {
        if self.cloud.advance(Instant::now())
            && let Err(error) = self.publish()
        {
            eprintln!("{error:#}");
        }
    }

    fn publish(&mut self) -> Result<()> {
        for (imds, instance) in self.imds.iter_mut().zip(&self.cloud.instances) {
            imds.follow(&self.cloud, instance);
        }
        self.vpc.follow(&self.cloud)
    }

    fn report(&self) -> Result<Value> {
        let instances =
            self.cloud.instances.iter().map(|instance| (instance.node.clone(), json!(instance.id)));
        Ok(json!({
            "interfaces": self.cloud.enis.iter().map(describe).collect::<Value>(),
            "instances": Value::Object(instances.collect()),
            "calls": self.ec2.calls,
            "refusals": self.ec2.refusals,
            "imds_requests": self.imds_requests,
            "dropped": self.vpc.dropped()?,
        }))
    }
}

fn describe(eni: &Eni) -> Value {
    let attachment = eni.attachment.as_ref();
    json!({
        "id": eni.id,
        "node": attachment.map(|a| &a.node),
        "card": attachment.map(|a| a.card),
        "device": attachment.map(|a| a.device),
        "type": eni.kind,
        "subnet": eni.subnet.id,
        "mac": eni.mac,
        "link": eni.link(),
        "addresses": eni.addresses,
        "prefixes": eni.prefixes,
        "security_groups": eni.groups,
        "tags": eni.tags,
        "description": eni.description,
        "delete_on_termination": attachment.is_some_and(|a| a.delete_on_termination),
    })
}
