//! A model of the state on the node that outlives the agent: the veths, the maps and the files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::{Core, Operation, Outcome};
use eniac_ipam::Record;
use eniac_model::datapath::{BranchFaults, Guard, HostReport, LinkReport, LinksReport};
use eniac_model::link::{LinkId, RoutedLink};
use eniac_model::veth::VethOwner;
use eniac_model::{EniId, Lease, Problem};

use super::ec2::Ec2;
use super::machine::function_beside;
use crate::policy::tests::maps::Maps;

/// An operation that a test can make fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Checkpoint,
    Maps,
    Links,
    ListVeths,
    Flush,
    AwsNodeCheckpoint,
}

pub struct Veth {
    pub owner: VethOwner,
    pub index: u32,
    /// The address that the plugin has routed to the veth.
    pub address: Option<Ipv4Addr>,
}

#[derive(Default)]
pub struct Host {
    pub veths: BTreeMap<String, Veth>,
    /// The `pods` map, which gives the veth of each address.
    pub pods_map: BTreeMap<Ipv4Addr, String>,
    pub policy: Maps,
    pub checkpoint: Record,
    /// The leases in `checkpoint`.
    pub saved_leases: BTreeMap<Ipv4Addr, Lease>,
    pub has_cni_config: bool,
    pub faults: BTreeSet<Fault>,
    pub enis_without_carrier: BTreeSet<EniId>,
}

impl Host {
    /// Fails if the test has injected `fault`.
    pub fn check(&self, fault: Fault) -> Result<(), Problem> {
        if self.faults.contains(&fault) {
            return Err(Problem::new(format!("{fault:?} has failed"), "End the fault."));
        }
        Ok(())
    }

    pub fn run(&mut self, operation: Operation, core: &Core, ec2: &Ec2) -> Outcome {
        match operation {
            Operation::NameLinks(links) => {
                let name_of =
                    |index| Some(self.veths.iter().find(|(_, veth)| veth.index == index)?.0.clone());
                let named =
                    links.into_iter().filter_map(|(index, part)| Some((name_of(index)?, index, part)));
                Outcome::LinksNamed(named.collect())
            }
            Operation::ListLinks { .. } => {
                Outcome::LinksListed(self.check(Fault::ListVeths).map(|()| self.list_veths()))
            }
            Operation::InspectHost => Outcome::HostInspected(Ok(HostReport {
                addresses: BTreeSet::new(),
                policy_enforcer: Ok(None),
            })),
            Operation::ReconcileLinks => Outcome::LinksReconciled(self.reconcile_links(core, ec2)),
            Operation::SaveCheckpoint => Outcome::CheckpointSaved(self.save_checkpoint(core)),
            Operation::AddPods(_) if self.faults.contains(&Fault::Maps) => Outcome::PodsAdded(Vec::new()),
            Operation::AddPods(addresses) => {
                let pods = addresses.iter().filter_map(|address| core.desired_pod(*address));
                self.pods_map.extend(pods.map(|pod| (pod.address, pod.veth.to_owned())));
                Outcome::PodsAdded(addresses)
            }
            Operation::FindVeths(veths) => {
                let find = |name: &String| {
                    Ok(self.veths.get(name).map(|veth| LinkId { index: veth.index, peer_netns: None }))
                };
                Outcome::VethsFound(veths.into_iter().map(|(id, name)| (id, find(&name))).collect())
            }
            Operation::UpdatePolicy(update) => {
                self.policy.update(&update, |_| ());
                Outcome::PolicyUpdated(Ok(()))
            }
            Operation::SyncMaps => Outcome::MapsSynced(self.sync_maps(core)),
            Operation::WriteAwsCheckpoint => {
                Outcome::AwsCheckpointWritten(self.check(Fault::AwsNodeCheckpoint))
            }
            Operation::ReconcileCniConfig { create } => {
                self.has_cni_config |= create;
                Outcome::CniConfigReconciled(self.has_cni_config.then_some(Ok(())))
            }
            Operation::MoveSourceCheck { request, .. } if core.ipam().teams().next().is_some() => {
                Outcome::SourceCheckMoved(request, Ok(()))
            }
            other => panic!("plain IPv4 pods do not need {other:?}"),
        }
    }

    fn list_veths(&self) -> Vec<RoutedLink> {
        let describe = |(name, veth): (&String, &Veth)| RoutedLink {
            name: name.clone(),
            alias: Some(veth.owner.alias()),
            address: veth.address,
            ipv6: None,
            id: LinkId { index: veth.index, peer_netns: None },
        };
        self.veths.iter().map(describe).collect()
    }

    fn save_checkpoint(&mut self, core: &Core) -> Result<(), Problem> {
        self.check(Fault::Checkpoint)?;
        self.checkpoint = core.ipam().record().clone();
        self.saved_leases = core.ipam().leases().clone();
        Ok(())
    }

    fn sync_maps(&mut self, core: &Core) -> Result<BranchFaults, Problem> {
        self.check(Fault::Maps)?;
        self.pods_map =
            core.desired_state().pods.iter().map(|pod| (pod.address, pod.veth.to_owned())).collect();
        Ok(BranchFaults::new())
    }

    /// An ENI's link appears as soon as the ENI is attached.
    fn reconcile_links(&mut self, core: &Core, ec2: &Ec2) -> Result<LinksReport, Problem> {
        self.check(Fault::Links)?;
        self.sync_maps(core)?;
        let mut report = LinksReport::default();
        for (index, desired) in (2..).zip(core.desired_state().enis) {
            if ec2.attached().any(|eni| eni.id == desired.eni.id) {
                let is_set_up = desired.subnet.is_some();
                let link = LinkReport {
                    name: format!("ens{index}"),
                    index,
                    is_set_up,
                    is_ready: is_set_up && !self.enis_without_carrier.contains(&desired.eni.id),
                    error: None,
                    guard: Guard::Off,
                    pci: Some(function_beside(desired.slot.card.0, desired.slot.device.0)),
                };
                report.links.insert(desired.eni.id.clone(), link);
            }
        }
        Ok(report)
    }
}
