//! A model of the maps of network policy, which applies an update one write at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use eniac_common::{PeerKey, PolicyQuery, PolicyTables, judge};
use eniac_model::datapath::{
    ClusterPolicies, Decision, PolicyAction, PolicyChanges, PolicyPod, PolicyUpdate, PreviousPolicy, RuleKey,
    RulePrefix,
};
use eniac_model::policy::{PolicyDirection, PolicyMode};
use ipnet::IpNet;

use super::cluster::Probe;

#[derive(Default)]
pub struct Maps {
    pub control: PreviousPolicy,
    pub pods: BTreeMap<IpAddr, PolicyPod>,
    peers: BTreeMap<(u32, IpNet), u32>,
    /// The key is the rule set, the class, the prefix's length and its protocol and port.
    rules: BTreeMap<(u32, u32, u32, u32), Decision>,
    names: BTreeSet<u32>,
}

fn rule_key(RulePrefix { key, length }: &RulePrefix) -> (u32, u32, u32, u32) {
    let point = u32::from_be_bytes([0, key.protocol, key.port[0], key.port[1]]);
    (key.rule_set, key.class, *length, point >> (RuleKey::BITS - length))
}

impl PolicyTables for Maps {
    fn class_of(&self, peer: &PeerKey) -> Option<u32> {
        let mut ranges =
            std::iter::successors(Some(IpNet::from(IpAddr::from(peer.address))), IpNet::supernet);
        ranges.find_map(|range| self.peers.get(&(peer.table, range)).copied())
    }

    fn decision(&self, key: &RuleKey) -> Option<Decision> {
        (64..=RuleKey::BITS)
            .rev()
            .find_map(|length| self.rules.get(&rule_key(&RulePrefix { key: *key, length })).copied())
    }
}

impl Maps {
    pub fn decide(&self, probe: &Probe) -> PolicyAction {
        let Some(pod) = self.pods.get(&probe.pod) else { return PolicyAction::Allow };
        let is_ingress = probe.direction == PolicyDirection::Ingress;
        let query = PolicyQuery {
            client: if is_ingress { probe.peer } else { probe.pod }.into(),
            server: if is_ingress { probe.pod } else { probe.peer }.into(),
            client_port: 0,
            server_port: probe.port,
            protocol: probe.protocol.into(),
        };
        let decision = judge(self, pod, probe.direction, &query);
        assert!(decision.rule == 0 || self.names.contains(&decision.rule), "{decision:?} has no name");
        decision.action
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    pub fn name_count(&self) -> usize {
        self.names.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.peers.is_empty() && self.rules.is_empty() && self.names.is_empty()
    }

    /// Calls `check` after each write that a packet could notice.
    pub fn update(&mut self, update: &PolicyUpdate, check: impl Fn(&Self)) {
        match update {
            PolicyUpdate::Off(cluster) => {
                let control = PreviousPolicy { mode: PolicyMode::Off, cluster: *cluster, ..self.control };
                *self = Self { control, ..Self::default() };
            }
            PolicyUpdate::KeepPrevious(mode) => self.control.mode = *mode,
            PolicyUpdate::Apply(changes) => self.apply(changes, &check),
        }
        check(self);
    }

    fn apply(&mut self, changes: &PolicyChanges, check: &impl Fn(&Self)) {
        self.control = PreviousPolicy {
            mode: changes.mode,
            cluster: ClusterPolicies::Present,
            next_id: changes.next_id,
        };
        self.names.extend(changes.names.iter().map(|(id, _)| id));
        for (prefix, decision) in &changes.rules {
            assert!(self.rules.insert(rule_key(prefix), *decision).is_none(), "{prefix:?} was written twice");
        }
        for (range, class) in &changes.peers {
            check(self);
            match class {
                Some(class) => self.peers.insert((changes.peer_table, *range), *class),
                None => self.peers.remove(&(changes.peer_table, *range)),
            };
        }
        if let Some(pods) = &changes.pods {
            check(self);
            self.pods = pods.iter().copied().collect();
        }
        for prefix in &changes.removed_rules {
            assert!(self.rules.remove(&rule_key(prefix)).is_some(), "{prefix:?} was never written");
        }
        self.names.retain(|id| !changes.removed_names.contains(id));
        if changes.removes_earlier_tables {
            self.rules.retain(|key, _| key.0 >= changes.peer_table);
            self.peers.retain(|key, _| key.0 >= changes.peer_table);
            self.names.retain(|id| *id >= changes.peer_table);
        }
    }
}
