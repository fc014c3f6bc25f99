//! Asks the pinned maps what network policy decides, with the same function as the programs.

use std::net::IpAddr;

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{HashMap, MapData};
use eniac_common::{
    Address, Decision, PeerKey, PolicyControl, PolicyDirection, PolicyMode, PolicyPod, PolicyQuery,
    PolicyTables, RuleKey, RuleName, characters, judge,
};
use eniac_linux::Error;
use eniac_model::datapath::RuleLabel;

use super::Live;

pub struct PolicyView {
    pub mode: PolicyMode,
    pods: HashMap<MapData, Address, PolicyPod>,
    peers: LpmTrie<MapData, PeerKey, u32>,
    rules: LpmTrie<MapData, RuleKey, Decision>,
    names: HashMap<MapData, u32, RuleName>,
}

impl Live {
    pub fn policy(&self) -> Result<PolicyView, Error> {
        Ok(PolicyView {
            mode: self.only_entry::<PolicyControl>("policy_control")?.mode,
            pods: self.pins.open_as("policy_pods")?,
            peers: self.pins.open_as("policy_peers")?,
            rules: self.pins.open_as("policy_rules")?,
            names: self.pins.open_as("policy_names")?,
        })
    }
}

impl PolicyTables for PolicyView {
    fn class_of(&self, peer: &PeerKey) -> Option<u32> {
        self.peers.get(&Key::new(PeerKey::BITS, *peer), 0).ok()
    }

    fn decision(&self, key: &RuleKey) -> Option<Decision> {
        self.rules.get(&Key::new(RuleKey::BITS, *key), 0).ok()
    }
}

impl PolicyView {
    /// Whether this is the address of a pod that some policy selects.
    pub fn selects(&self, address: IpAddr) -> bool {
        self.mode != PolicyMode::Off && self.pods.get(&address.into(), 0).is_ok()
    }

    /// Applies the client's egress rules or the server's ingress rules.
    pub fn decide(&self, direction: PolicyDirection, query: &PolicyQuery) -> Decision {
        let subject = if direction == PolicyDirection::Egress { &query.client } else { &query.server };
        self.pods.get(subject, 0).map_or(Decision::UNRESTRICTED, |pod| judge(self, &pod, direction, query))
    }

    /// Returns the policy and the rule that have the id `rule`. The policy is empty if eniac itself closed the pod.
    pub fn label(&self, rule: u32) -> Option<RuleLabel> {
        let name = self.names.get(&rule, 0).ok()?;
        Some(RuleLabel { policy: characters(&name.policy).collect(), rule: characters(&name.rule).collect() })
    }
}
