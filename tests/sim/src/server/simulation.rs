//! Holds all the state of a running lab behind one lock. Every method that changes the cloud updates IMDS,
//! sysfs and the VPC before it returns.

use std::net::Ipv4Addr;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use axum::http::{HeaderMap, Method, StatusCode};
use serde_json::{Value, json};

use super::sysfs::Sysfs;
use crate::cloud::instance_types::InstanceType;
use crate::cloud::pci::{Accelerator, AcceleratorKind};
use crate::cloud::{ApiError, Cloud, EnaExpress, Eni, Faults, PodResources};
use crate::controller::{self, ControllerCommand};
use crate::ec2::{self, Ec2};
use crate::imds::{self, Imds};
use crate::lab::control::Change;
use crate::scenario::Pairs;
use crate::vpc::Vpc;

pub struct Simulation {
    state: Mutex<State>,
    /// Wakes `run_timers` when a call may have set an earlier deadline.
    changed: Condvar,
    /// Wakes the calls that the `hold-reply` fault is blocking.
    faults_set: Condvar,
    /// A copy of the fault `pod-resources`. kubelet must not wait for `state`, which is locked while links are created.
    pod_resources: Mutex<PodResources>,
}

struct State {
    cloud: Cloud,
    vpc: Vpc,
    sysfs: Sysfs,
    ec2: Ec2,
    /// Each instance's IMDS, in the order of `Cloud::instances`.
    imds: Vec<Imds>,
    imds_requests: u64,
    calls_in_flight: u64,
    peak_concurrent_calls: u64,
}

impl Simulation {
    pub fn new(cloud: Cloud, vpc: Vpc, sysfs: Sysfs) -> Result<Self> {
        let imds = cloud.instances.iter().map(|instance| Imds::new(&cloud, instance)).collect();
        let mut state = State {
            ec2: Ec2::new(&cloud),
            cloud,
            vpc,
            sysfs,
            imds,
            imds_requests: 0,
            calls_in_flight: 0,
            peak_concurrent_calls: 0,
        };
        state.sync_all()?;
        let pod_resources = Mutex::new(state.cloud.faults.pod_resources);
        Ok(Self {
            pod_resources,
            state: Mutex::new(state),
            changed: Condvar::new(),
            faults_set: Condvar::new(),
        })
    }

    /// Locks the state, and first applies the delayed changes that are due.
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.apply_due_changes();
        state
    }

    /// Applies each delayed change, such as a device appearing, when it is due. This function never returns.
    pub fn run_timers(&self) {
        let mut state = self.lock();
        loop {
            state = match state.cloud.next_deadline() {
                Some(deadline) => {
                    let wait = deadline.saturating_duration_since(Instant::now());
                    self.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
            state.apply_due_changes();
        }
    }

    /// Handles an EC2 request. It blocks for the call's latency, but does not hold the lock meanwhile.
    pub fn ec2(&self, authorization: Option<&str>, form: &[u8]) -> ec2::Reply {
        let request = String::from_utf8_lossy(form);
        let call = {
            let state = &mut *self.lock();
            state.peak_concurrent_calls = state.peak_concurrent_calls.max(state.calls_in_flight + 1);
            match state.ec2.admit(&mut state.cloud, authorization, form) {
                Ok(call) => {
                    state.calls_in_flight += 1;
                    call
                }
                Err(reply) => {
                    log(&reply, &request);
                    return reply;
                }
            }
        };
        // The call takes effect halfway through its latency, so a test can kill the client either before the
        // effect or between the effect and the reply.
        let action = call.action;
        let due = Instant::now() + call.latency;
        sleep(call.latency / 2);
        let mut state = self.lock();
        let reply = state.perform(call);
        log(&reply, &request);
        self.changed.notify_one();
        drop(state);
        sleep(due.saturating_duration_since(Instant::now()));

        let state =
            self.faults_set.wait_while(self.lock(), |state| state.cloud.faults.hold_reply.contains(action));
        state.unwrap_or_else(PoisonError::into_inner).calls_in_flight -= 1;
        reply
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

    pub fn faults(&self) -> Faults {
        self.lock().cloud.faults.clone()
    }

    pub fn pod_resources(&self) -> PodResources {
        *self.pod_resources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn report(&self) -> Result<Value> {
        self.lock().report()
    }

    pub fn call_as_operator(&self, action: &str, params: Pairs) -> Result<ec2::Reply> {
        let request = format!("(operator) {action} {params:?}");
        let mut state = self.lock();
        let reply = ec2::call_as_operator(&mut state.cloud, action, params);
        log(&reply, &request);
        self.changed.notify_one();
        state.sync_all()?;
        Ok(reply)
    }

    pub fn run_controller_command(&self, command: ControllerCommand) -> Result<Value> {
        let mut state = self.lock();
        let before = state.cloud.enis.len();
        let reply = controller::execute(&mut state.cloud, command)?;
        // Comparing the number of ENIs detects any change, because no command both adds and deletes ENIs. The
        // check saves work, since the controller polls and most of its commands change nothing.
        if state.cloud.enis.len() != before {
            self.changed.notify_one();
            state.sync_all()?;
        }
        Ok(reply)
    }

    /// Sends an ARP request for a branch's address, and returns the MAC in the reply.
    pub fn arp(&self, address: Ipv4Addr) -> Result<String> {
        let request = self.lock().vpc.arp_request(address)?;
        request.send()
    }

    pub fn recreate_node_network(&self, node: &str) -> Result<()> {
        let state = &mut *self.lock();
        state.vpc.recreate_node_network(&state.cloud, node)
    }

    pub fn change(&self, change: Change) -> Result<()> {
        let mut state = self.lock();
        let State { cloud, vpc, .. } = &mut *state;
        match change {
            Change::Faults(settings) => {
                let mut faults = cloud.faults.clone();
                settings
                    .iter()
                    .try_for_each(|(name, value)| faults.set(name, value, &ec2::action_names()))?;
                vpc.check_kernel_support(&faults)?;
                cloud.faults = faults;
                *self.pod_resources.lock().unwrap_or_else(PoisonError::into_inner) =
                    cloud.faults.pod_resources;
                self.faults_set.notify_all();
            }
            Change::AddCidr(cidr) => cloud.add_cidr(cidr)?,
            Change::SetFree { subnet, free } => cloud.set_free(&subnet, free)?,
            Change::Fragment { subnet } => cloud.fragment(&subnet)?,
            Change::Carrier { eni: id, up } => {
                let eni = cloud.enis.iter_mut().find(|eni| eni.id == id && eni.kind.has_ip());
                let attachment = eni.and_then(|eni| eni.attachment.as_mut()).with_context(|| {
                    format!("{id} is not an attached interface with IP; `eniac-sim state` lists them")
                })?;
                attachment.carrier = up;
            }
        }
        state.sync_all()
    }
}

impl State {
    fn apply_due_changes(&mut self) {
        if self.cloud.advance(Instant::now())
            && let Err(error) = self.sync_all()
        {
            eprintln!("{error:#}");
        }
    }

    fn perform(&mut self, call: ec2::Call) -> ec2::Reply {
        let mutates = call.mutates();
        let reply = self.ec2.perform(&mut self.cloud, call);
        if mutates && let Err(error) = self.sync_all() {
            eprintln!("{error:#}");
            return self
                .ec2
                .refuse(&ApiError::new("InternalError", format!("The simulator failed: {error:#}")));
        }
        reply
    }

    /// Propagates the cloud's state to Describe calls, IMDS, sysfs and the VPC.
    fn sync_all(&mut self) -> Result<()> {
        self.ec2.sync(&mut self.cloud);
        for (imds, instance) in self.imds.iter_mut().zip(&self.cloud.instances) {
            imds.sync(&self.cloud, instance);
        }
        // Update sysfs before the VPC, so that a link has its sysfs entry by the time it appears.
        self.sysfs.sync(&self.cloud)?;
        self.vpc.sync(&self.cloud)
    }

    fn report(&self) -> Result<Value> {
        let instances =
            self.cloud.instances.iter().map(|instance| (instance.node.clone(), json!(instance.id)));
        let subnets = self.cloud.subnets.iter();
        let subnets =
            subnets.map(|subnet| (subnet.id.clone(), json!(self.cloud.allocator(subnet).available())));
        let gpus =
            self.cloud.instances.iter().map(|instance| (instance.node.clone(), gpus_json(&instance.limits)));
        Ok(json!({
            "gpus": Value::Object(gpus.collect()),
            "subnets": Value::Object(subnets.collect()),
            "peak_concurrent_calls": self.peak_concurrent_calls,
            "interfaces": self.cloud.enis.iter().map(|eni| eni_json(eni, &self.vpc)).collect::<Value>(),
            "instances": Value::Object(instances.collect()),
            "calls": self.ec2.calls,
            "refusals": self.ec2.refusals,
            "imds_requests": self.imds_requests,
            "dropped": self.vpc.dropped()?,
        }))
    }
}

fn log(reply: &ec2::Reply, request: &str) {
    eprintln!("{:.3} {} {request}", jiff::Timestamp::now(), reply.status);
}

fn gpus_json(limits: &InstanceType) -> Value {
    let describe = |Accelerator { kind, function, pcie_root, cards, uuid }| {
        json!({
            "kind": kind,
            "address": function.address,
            "uuid": (kind == AcceleratorKind::Gpu).then_some(uuid),
            "pcie_root": pcie_root,
            "numa_node": function.numa_node,
            "cards": cards,
        })
    };
    limits.accelerators().into_iter().map(describe).collect()
}

fn eni_json(eni: &Eni, vpc: &Vpc) -> Value {
    let attachment = eni.attachment.as_ref();
    json!({
        "id": eni.id,
        "node": attachment.map(|attachment| &attachment.node),
        "card": attachment.map(|attachment| attachment.card),
        "device": attachment.map(|attachment| attachment.device),
        "type": eni.kind,
        "trunk": eni.association.as_ref().map(|association| &association.trunk),
        "vlan": eni.association.as_ref().map(|association| association.vlan),
        "subnet": eni.subnet.id,
        "mac": eni.mac,
        "link": vpc.link_name(eni),
        "addresses": eni.addresses,
        "prefixes": eni.prefixes,
        "ipv6_addresses": eni.ipv6.addresses,
        "ipv6_prefixes": eni.ipv6.prefixes,
        "security_groups": eni.groups,
        "tags": eni.tags,
        "granted_to": eni.granted_to,
        "description": eni.description,
        "delete_on_termination": attachment.is_some_and(|attachment| attachment.delete_on_termination),
        "ena_express": attachment.map_or(EnaExpress::Off, |attachment| attachment.ena_express),
        "idle_timeouts": eni.tracking,
    })
}
