//! What the cluster says about this node, and the policy that follows from it.

mod folder;
mod objects;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use eniac_cni::protocol::Problem;
use eniac_ipam::{GroupId, Network, Policy, SubnetId};
pub use folder::Folder;
use objects::{EniConfig, Node, Pod};

use crate::settings::{self, Live, Settings, Values};

const EXTERNAL_ENICONFIG_LABEL: &str = "vpc.amazonaws.com/externalEniConfig";
const EXTRA_SUBNETS_ANNOTATION: &str = "eniac.io/extra-subnets";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    node: Option<Node>,
    eniconfigs: BTreeMap<String, EniConfig>,
    /// Those that are bound here, by `namespace/name`.
    pods: BTreeMap<String, Pod>,
    /// Objects that could not be read.
    problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Intent {
    pub policy: Policy,
    pub flow_cache: bool,
    /// The chosen one's name, under custom networking.
    pub eniconfig: Option<String>,
    /// Why the network is unknown, if it is.
    pub no_network: Option<Problem>,
    pub problems: Vec<Problem>,
}

impl Cluster {
    /// The pods that are not yet started, and will want an address.
    pub fn pending_pods(&self) -> impl Iterator<Item = &String> {
        self.pods.values().filter(|pod| pod.is_pending).map(|pod| &pod.name)
    }

    /// `None` if the pod's object is not known.
    pub fn opts_out_of_cache(&self, pod: &str) -> Option<bool> {
        self.pods.get(pod).map(|pod| pod.opts_out_of_cache)
    }

    pub fn intent(&self, settings: &Settings) -> Intent {
        let no_annotations = Values::new();
        let (Live { mut policy, flow_cache }, mut problems) =
            settings.live(self.node.as_ref().map_or(&no_annotations, |node| &node.annotations));
        policy.max_pods = self.node.as_ref().and_then(|node| node.pod_capacity);
        problems.extend(self.problems.iter().cloned());
        // The Node's labels and annotations decide where pods go, so guessing could put them in the wrong subnet.
        if let (None, Some(unreadable)) = (&self.node, self.problems.first()) {
            policy.network = Network::Unknown;
            return Intent {
                policy,
                flow_cache,
                eniconfig: None,
                no_network: Some(unreadable.clone()),
                problems,
            };
        }
        if policy.network != Network::Unknown {
            return Intent { policy, flow_cache, eniconfig: None, no_network: None, problems };
        }

        if let (None, Some(name), Some(folder)) = (&self.node, &settings.node_name, &settings.flags.manifests)
        {
            let cause = format!(
                "the Node {name:?}, whose labels choose the ENIConfig, is not in {}",
                folder.display()
            );
            let fix = "Put it there. Or unset MY_NODE_NAME, to use the ENIConfig \"default\" without a Node.";
            return Intent {
                policy,
                flow_cache,
                eniconfig: None,
                no_network: Some(Problem::new(cause, fix)),
                problems,
            };
        }

        let (name, chosen_by) = self.eniconfig_name(settings);
        let no_network = match self.eniconfigs.get(&name) {
            Some(config) => {
                policy.network = network_of(config);
                None
            }
            None => Some(self.missing_eniconfig(&name, &chosen_by, settings)),
        };
        Intent { policy, flow_cache, eniconfig: Some(name), no_network, problems }
    }

    /// In aws-node's order. Also says what chose it.
    fn eniconfig_name(&self, settings: &Settings) -> (String, String) {
        let named = self.node.iter().flat_map(|node| {
            [
                ("label", &node.labels, EXTERNAL_ENICONFIG_LABEL),
                ("annotation", &node.annotations, &settings.eniconfig_annotation),
                ("label", &node.labels, &settings.eniconfig_label),
            ]
        });
        let mut named = named.filter_map(|(kind, values, key)| {
            Some((values.get(key)?.clone(), format!("the Node's {kind} {key} names it")))
        });
        named.next().unwrap_or_else(|| {
            ("default".into(), format!("the Node has no label {}", settings.eniconfig_label))
        })
    }

    fn missing_eniconfig(&self, name: &str, chosen_by: &str, settings: &Settings) -> Problem {
        let cause = format!(
            "custom networking is on, but there is no ENIConfig {name:?} (chosen because {chosen_by})"
        );
        let Some(folder) = &settings.flags.manifests else {
            return Problem::new(
                cause,
                "eniac cannot read the API server yet. Put the ENIConfig in a folder, and pass it with --manifests.",
            );
        };
        let others: Vec<_> = self.eniconfigs.keys().map(String::as_str).collect();
        let alternative = match others.is_empty() {
            true => String::new(),
            false => format!(", or have the Node name one that exists: {}", others.join(", ")),
        };
        Problem::new(
            cause,
            format!("Create it in {}, with a subnet in this node's zone{alternative}.", folder.display()),
        )
    }
}

fn network_of(config: &EniConfig) -> Network {
    let extra =
        config.annotations.get(EXTRA_SUBNETS_ANNOTATION).into_iter().flat_map(|text| settings::list(text));
    let mut seen = BTreeSet::new();
    let subnets = [config.subnet.as_str()].into_iter().chain(extra).filter(|id| seen.insert(*id));
    Network::Custom {
        subnets: subnets.map(|id| SubnetId(id.into())).collect(),
        groups: config.security_groups.iter().cloned().map(GroupId).collect(),
    }
}
