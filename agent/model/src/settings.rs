//! The settings on which the agent's decisions depend. `eniac-config` reads them, and docs/settings.md describes each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::datapath::Snat;
use crate::destinations::Destinations;
use crate::policy::PolicyMode;
use crate::{CardIndex, Cards, Families, PlacementPolicy, PoolConfig, Problem};

/// The settings that stay the same for as long as the agent runs.
#[derive(Clone, Debug)]
pub struct NodeSettings {
    pub node_name: Option<String>,
    pub object_source: ObjectSource,
    /// The keys of the Node's annotation and label that name its ENIConfig.
    pub eniconfig_annotation: String,
    pub eniconfig_label: String,
    /// Whether each pod's address is written to an annotation of the pod.
    pub annotates_pods: bool,
    /// Whether the pool grows and shrinks while the Node is cordoned.
    pub manages_cordoned: bool,
    /// The mode in which eniac applies network policy, unless another program enforces it.
    pub network_policy: PolicyMode,
    /// Whether flows may take the direct path where the node's rules allow it.
    pub direct_path: bool,
    /// Whether AWS's network policy agent enforces the policies. The daemon finds that out as it starts.
    pub has_policy_agent: bool,
    /// The mode of AWS's network policy agent, if it is to run beside eniac.
    pub policy_agent_mode: Option<PolicyAgentMode>,
    /// Whether the operator has set the mode `none`, and so allows a take-over to end network policy enforcement.
    pub policy_may_end: bool,
    pub stack: Stack,
    pub snat: Snat,
    /// The destinations outside the VPC that pods reach without SNAT.
    pub excluded_cidrs: Destinations,
    /// How often each managed prefix list is read.
    pub prefix_list_refresh: Duration,
    pub eni_mtu: u32,
    pub pod_mtu: u32,
    pub veth_prefix: String,
    /// Whether a pod may have an interface on each card.
    pub multi_nic: bool,
    /// Whether pods may have security groups of their own, on branch ENIs.
    pub pod_eni: bool,
    /// Whether new branch pods are in strict mode.
    pub is_strict: bool,
    /// How long an ADD waits for an address.
    pub add_timeout: Duration,
    /// The path of aws-node's checkpoint for card 0.
    pub aws_checkpoint: PathBuf,
}

impl NodeSettings {
    pub fn has_api_server(&self) -> bool {
        matches!(self.object_source, ObjectSource::Api(_))
    }
}

/// Where the Node, Pods and ENIConfigs come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectSource {
    Folder(PathBuf),
    Api(ApiAccess),
    Nowhere,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApiAccess {
    /// These files are merged in order. If there are none, the pod's service account is used.
    pub kubeconfigs: Vec<PathBuf>,
    /// A URL that replaces the API server's URL in the kubeconfig or the service account.
    pub endpoint: Option<String>,
}

/// The enforcing mode of AWS's network policy agent. It is unrelated to a branch pod's strict mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyAgentMode {
    Standard,
    Strict,
}

impl PolicyAgentMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Standard => "standard",
            Self::Strict => "strict",
        }
    }
}

/// The pods' IP stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stack {
    pub families: Families,
    /// Whether pods reach the family that they lack, translated to the node's address.
    pub egress: bool,
}

impl Stack {
    /// Whether pods send any IPv6.
    pub fn uses_ipv6(self) -> bool {
        self.families.has_ipv6() || self.egress
    }
}

/// The settings that the Node's annotations can override while the agent runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LiveSettings {
    pub pool: PoolConfig,
    pub flow_cache: bool,
    pub cards: CardRules,
    /// The mistakes in the annotations.
    pub problems: Vec<Problem>,
}

/// Bits a second for each card, where 0 means no limit.
pub type Budgets = BTreeMap<CardIndex, u64>;

/// The settings for the network cards that the Node's annotations can override.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardRules {
    pub placement: PlacementPolicy,
    pub reserved_cards: Cards,
    pub budgets: Budgets,
    /// The ingress budgets, which override `budgets` in that direction.
    pub ingress_budgets: Budgets,
    pub stripe_cidrs: Destinations,
    pub xdp_guard: bool,
}

impl CardRules {
    pub fn egress_budget(&self, card: CardIndex) -> Option<u64> {
        self.budgets.get(&card).copied().filter(|rate| *rate > 0)
    }

    pub fn ingress_budget(&self, card: CardIndex) -> Option<u64> {
        self.ingress_budgets.get(&card).or(self.budgets.get(&card)).copied().filter(|rate| *rate > 0)
    }
}
