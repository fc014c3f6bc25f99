//! Writes network policy to the maps. `docs/internals/network-policy.md` describes the design.

mod adoption;
mod enforcers;
mod fallback_rule;
mod fallback_table;
mod node_hook;
mod rules;
mod third_party_links;

use std::collections::BTreeSet;

use aya::maps::{Array, MapData};
use eniac_common::{Address, ClusterPolicies, PolicyControl, PolicyLink, PolicyMode, PolicyPod, RuleSet};
use eniac_linux::{Context, Error};
use eniac_model::datapath::{DesiredPod, DesiredState, PolicyChanges, PreviousPolicy};

use self::adoption::{Adoption, ThirdPartyRouteCheck};
pub(crate) use self::enforcers::find_other_enforcer;
pub(crate) use self::fallback_rule::FallbackRule;
pub(crate) use self::fallback_table::{NAME as FALLBACK_TABLE, Sets as FallbackSets};
use self::node_hook::NodeHook;
pub(crate) use self::node_hook::PROGRAM as NODE_PROGRAM;
use self::rules::RuleMaps;
pub(crate) use self::third_party_links::{ThirdPartyLinkWatch, ThirdPartyLinks};
use crate::pins::Pins;
use crate::synced_map::SyncedMap;

pub(crate) struct PolicyMaps {
    control: Array<MapData, PolicyControl>,
    written: PolicyControl,
    links: SyncedMap<u32, PolicyLink>,
    pods: SyncedMap<Address, PolicyPod>,
    rules: RuleMaps,
    adoption: Adoption,
    node_hook: NodeHook,
    /// Whether the open connections have their records. An agent that was killed may have left some without one.
    has_adopted: bool,
}

impl PolicyMaps {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        let control: Array<_, PolicyControl> = pins.open_as("policy_control")?;
        let pods = SyncedMap::open(pins, "policy_pods")?;
        let maps = Self {
            written: control.get(&0, 0).context("read the map policy_control")?,
            control,
            links: SyncedMap::open(pins, "policy_links")?,
            has_adopted: pods.map.keys().next().is_some(),
            pods,
            rules: RuleMaps::open(pins)?,
            adoption: Adoption::open(pins)?,
            node_hook: NodeHook::open(pins)?,
        };
        maps.repair_node_hook()?;
        Ok(maps)
    }

    pub fn previous(&self) -> PreviousPolicy {
        PreviousPolicy {
            mode: self.written.mode,
            cluster: self.written.cluster,
            next_id: self.written.next_id,
        }
    }

    pub fn is_on(&self) -> bool {
        self.written.mode != PolicyMode::Off
    }

    /// Attaches or replaces the program `to_node` if policy is on, and returns whether it was missing.
    pub fn repair_node_hook(&self) -> Result<bool, Error> {
        if self.is_on() { self.node_hook.ensure() } else { Ok(false) }
    }

    /// `pods` are the pods whose veths have the programs.
    pub fn sync_links<'a>(&mut self, pods: impl Iterator<Item = &'a DesiredPod<'a>>) -> Result<(), Error> {
        self.links.sync(pods.filter_map(link_entry), |_| false)
    }

    pub fn add_link(&mut self, pod: &DesiredPod<'_>) -> Result<(), Error> {
        link_entry(pod).map_or(Ok(()), |(index, link)| self.links.write(index, link))
    }

    /// Returns the ifindexes of the veths that have the programs.
    pub fn veths(&self) -> impl Iterator<Item = u32> {
        self.links.keys()
    }

    /// Returns the ifindexes of the veths whose pods have egress rules that are enforced.
    pub fn restricted_veths(&self) -> BTreeSet<u32> {
        if self.written.mode != PolicyMode::Enforce {
            return BTreeSet::new();
        }
        let is_restricted = |index: &u32| {
            let pod = self.links.get(index).and_then(|link| self.pods.get(&link.ipv4));
            pod.is_some_and(|pod| pod.egress != RuleSet::OPEN)
        };
        self.veths().filter(is_restricted).collect()
    }

    /// Makes the programs follow every connection, and gives the open connections their records. The programs must be
    /// on every veth, and no pod is restricted until [`Self::apply`] runs.
    pub async fn turn_on(
        &mut self,
        mode: PolicyMode,
        desired: &DesiredState<'_>,
        leaves_by_third_party_link: impl ThirdPartyRouteCheck,
    ) -> Result<(), Error> {
        self.node_hook.ensure()?;
        self.write(PolicyControl { mode, cluster: ClusterPolicies::Present, ..self.written })?;
        self.adoption.adopt_open_connections(desired, leaves_by_third_party_link).await?;
        self.has_adopted = true;
        Ok(())
    }

    pub fn needs_turning_on(&self) -> bool {
        !self.is_on() || !self.has_adopted
    }

    pub fn turn_off(&mut self, cluster: ClusterPolicies) -> Result<(), Error> {
        // The mode is written last, so that an agent which is killed meanwhile finds that there is work left.
        if self.is_on() {
            self.has_adopted = false;
            self.pods.sync([], |_| false)?;
            self.rules.remove_below(u32::MAX)?;
            self.node_hook.detach()?;
        }
        let was_on = self.is_on();
        self.write(PolicyControl { mode: PolicyMode::Off, cluster, ..self.written })?;
        self.links.sync([], |_| false)?;
        if was_on { self.adoption.release_all() } else { Ok(()) }
    }

    /// Sets the mode, and makes the programs judge every connection again.
    pub fn begin_generation(&mut self, mode: PolicyMode) -> Result<(), Error> {
        self.write(PolicyControl {
            mode,
            generation: self.written.generation.wrapping_add(1),
            ..self.written
        })
    }

    /// Writes everything but the removals, which must wait for the next generation.
    pub fn apply(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        self.write(PolicyControl { next_id: changes.next_id, ..self.written })?;
        let pods = || changes.pods.iter().flatten().map(|(address, pod)| (Address::from(*address), *pod));
        for (address, new) in pods().filter(|(_, new)| new.ingress.is_closed() || new.egress.is_closed()) {
            if let Some(old) = self.pods.written(&address).copied().filter(|old| *old != new) {
                let pick = |old, new: RuleSet| if new.is_closed() { new } else { old };
                let entry = PolicyPod {
                    ingress: pick(old.ingress, new.ingress),
                    egress: pick(old.egress, new.egress),
                    ..old
                };
                self.pods.write(address, entry)?;
            }
        }
        self.rules.add(changes)?;
        if changes.pods.is_some() { self.pods.sync(pods(), |_| false) } else { Ok(()) }
    }

    pub fn remove_unused(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        self.rules.remove(changes)?;
        if changes.removes_earlier_tables { self.rules.remove_below(changes.peer_table) } else { Ok(()) }
    }

    /// Denies everything in each direction that has rules or was to get them, and empties the other maps. The rules
    /// cannot be trusted after `changes` has failed halfway.
    pub fn close_all(&mut self, changes: &PolicyChanges) -> Result<(), Error> {
        let pods: Vec<(Address, PolicyPod)> = match &changes.pods {
            Some(pods) => pods.iter().map(|(address, pod)| ((*address).into(), *pod)).collect(),
            None => self.pods.map.iter().collect::<Result<_, _>>().context("read the map policy_pods")?,
        };
        let close = |rules| if rules == RuleSet::OPEN { rules } else { RuleSet::closed(0) };
        let closed = pods.into_iter().map(|(address, pod)| {
            (address, PolicyPod { ingress: close(pod.ingress), egress: close(pod.egress), ..pod })
        });
        self.pods.sync(closed, |_| false)?;
        self.rules.remove_below(u32::MAX)
    }

    fn write(&mut self, control: PolicyControl) -> Result<(), Error> {
        if control != self.written {
            self.control.set(0, control, 0).context("write the map policy_control")?;
            self.written = control;
        }
        Ok(())
    }
}

fn link_entry(pod: &DesiredPod<'_>) -> Option<(u32, PolicyLink)> {
    let link = PolicyLink { ipv4: pod.address.into(), ipv6: pod.ipv6.map_or(Address::NONE, Address::from) };
    Some((pod.link?.index, link))
}
