//! The facts about the node that `eniac doctor` gathers before its checks call AWS.

use std::net::{IpAddr, Ipv4Addr};

use eniac_config::Settings;
use eniac_core::{Core, EffectiveSettings, problems};
use eniac_datapath::live::Tables;
use eniac_ipam::{Pool, Shortage};
use eniac_model::doctor::CheckResult;
use eniac_model::ec2::CallError;
use eniac_model::{Identity, Problem};

use crate::clock::Clock;
use crate::cluster;

/// The node's settings and pods, as the running agent sees them or as an agent would if it started now.
pub struct DoctorContext {
    pub settings: Settings,
    /// The result of combining `settings` with the Node and its ENIConfig.
    pub effective: EffectiveSettings,
    /// The pool's addresses that pods hold.
    pub in_use: Vec<Ipv4Addr>,
    /// The notices about prefixes that the running agent has derived from EC2's errors.
    pub prefix_notices: Vec<Problem>,
}

impl DoctorContext {
    pub(crate) fn of_agent(core: &Core, settings: &Settings) -> Self {
        let in_pool = core.ipam().leases().iter().filter(|(_, lease)| lease.branch.is_none());
        Self {
            settings: settings.clone(),
            effective: core.effective_settings().clone(),
            in_use: in_pool.map(|(address, _)| *address).collect(),
            prefix_notices: problems::prefix_notices(core.ipam()),
        }
    }

    /// Reads the cluster's objects as an agent would. `tables` are the eBPF maps that an earlier agent left, if any.
    pub async fn without_agent(settings: &Settings, tables: Option<&Tables>) -> Self {
        let store = cluster::read_once(settings).await;
        let pods = tables.into_iter().flat_map(|tables| &tables.pods);
        let in_pool = pods.filter(|(address, pod)| pod.branch.vlan == 0 && IpAddr::from(**address).is_ipv4());
        Self {
            settings: settings.clone(),
            effective: store.effective_settings(&settings.node, &cluster::live_settings(settings, &store)),
            in_use: in_pool.map(|(address, _)| address.ipv4.into()).collect(),
            prefix_notices: Vec::new(),
        }
    }

    pub(super) fn explain(&self, shortage: &Shortage, pool: Pool<'_>, identity: &Identity) -> Problem {
        problems::shortage(shortage, pool, &self.effective, identity, Clock::start().now())
    }
}

/// Skips a check whose EC2 call failed. eniac's role is not required to allow every call that `eniac doctor` makes.
pub fn skipped_for_failed_call(action: &str, error: &CallError) -> CheckResult {
    CheckResult::Skipped(format!("it needs ec2:{action} ({})", error.code))
}
