//! The Node, the ENIConfigs and this node's Pods, and the settings that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use eniac_model::cluster::{
    ClusterEvent, ClusterSnapshot, EXTRA_SUBNETS_ANNOTATION, EniConfig, Kind, Node, Object, Pod,
};
use eniac_model::service::ServiceUpdate;
use eniac_model::settings::{CardRules, LiveSettings, NodeSettings, ObjectSource};
use eniac_model::team::{EniConfigTemplate, SNAT_ANNOTATION, TeamSnat};
use eniac_model::text::{did_you_mean, list};
use eniac_model::{GroupId, Network, PoolConfig, Problem, SubnetId};

use crate::namespaces::NamespaceStore;
use crate::policy::{PolicyObjects, namespace_of};
use crate::services::ServiceStore;

const EXTERNAL_ENICONFIG_LABEL: &str = "vpc.amazonaws.com/externalEniConfig";

/// The agent's cache of the Kubernetes objects that it watches.
#[derive(Debug, Default)]
pub struct ClusterStore {
    node: Option<Node>,
    eniconfigs: BTreeMap<String, EniConfig>,
    /// The last valid SNAT annotation of each ENIConfig. A typing mistake must not change running pods' addresses.
    team_snat: BTreeMap<String, TeamSnat>,
    /// The pods that are bound to this node, by `namespace/name`.
    pods: BTreeMap<String, Pod>,
    /// One problem for each object or manifest file that cannot be read.
    problems: Vec<Problem>,
    /// Why the objects of a kind may be out of date or missing.
    outages: BTreeMap<Kind, Problem>,
    pub(crate) namespaces: NamespaceStore,
    pub(crate) policy: PolicyObjects,
    pub(crate) services: ServiceStore,
}

/// The result of combining the agent's settings, the Node and its ENIConfig.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EffectiveSettings {
    pub pool: PoolConfig,
    pub flow_cache: bool,
    pub cards: CardRules,
    /// The name of the node's ENIConfig, under custom networking.
    pub eniconfig: Option<String>,
    /// Why the pods' subnet and security groups are unknown, if they are.
    pub no_network: Option<Problem>,
    /// The ENIConfigs that Namespaces choose, each with one of those Namespaces.
    pub teams: BTreeMap<EniConfigTemplate, String>,
    /// The SNAT that each ENIConfig chooses for its team, by the ENIConfig's name.
    pub team_snat: BTreeMap<String, TeamSnat>,
    /// The mistakes in the Namespaces' annotations.
    pub namespace_mistakes: Vec<Problem>,
    /// Why Namespaces may be missing.
    pub namespace_outage: Option<Problem>,
    /// Why ENIConfigs may be missing.
    pub eniconfig_outage: Option<Problem>,
    pub problems: Vec<Problem>,
}

impl ClusterStore {
    /// Returns whether the event may change [`Self::effective_settings`] or [`Self::snapshot`].
    pub fn apply(&mut self, event: ClusterEvent) -> bool {
        if event.is_for_services() {
            self.services.apply(event);
            return false;
        }
        let changes_namespaces = self.namespaces.apply(&event);
        let Some(event) = self.policy.apply(event) else { return changes_namespaces };
        match event {
            ClusterEvent::Applied(Object::Pod(pod)) => {
                let prefix = format!("{}/", namespace_of(&pod.name));
                let next = self.pods.range(prefix.clone()..).next();
                let is_first_of_namespace = next.is_none_or(|(name, _)| !name.starts_with(&prefix));
                self.pods.insert(pod.name.clone(), pod);
                return is_first_of_namespace;
            }
            ClusterEvent::Deleted(Kind::Pod, name) => {
                self.pods.remove(&name);
                return false;
            }
            ClusterEvent::Applied(Object::Node(node)) => self.node = Some(node),
            ClusterEvent::Deleted(Kind::Node, _) => {}
            ClusterEvent::Applied(Object::EniConfig(config)) => {
                if let Ok(snat) = TeamSnat::read(&config.annotations) {
                    self.team_snat.insert(config.name.clone(), snat);
                }
                self.eniconfigs.insert(config.name.clone(), config);
            }
            ClusterEvent::Deleted(Kind::EniConfig, name) => {
                self.eniconfigs.remove(&name);
                self.team_snat.remove(&name);
            }
            ClusterEvent::Applied(_) | ClusterEvent::Deleted(..) => return false,
            ClusterEvent::Outage(kind, Some(problem)) => {
                self.outages.insert(kind, problem);
            }
            ClusterEvent::Outage(kind, None) => {
                self.outages.remove(&kind);
            }
            ClusterEvent::ProblemFound(problem) => self.problems.push(problem),
            ClusterEvent::ProblemSolved(problem) => self.problems.retain(|other| *other != problem),
            ClusterEvent::RememberedNamespaces(_) => {}
        }
        true
    }

    pub(crate) fn take_service_update(&mut self, settings: &NodeSettings) -> Option<ServiceUpdate> {
        self.services.take_update(self.node.as_ref(), settings.has_api_server())
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    pub fn eniconfigs(&self) -> impl Iterator<Item = &EniConfig> {
        self.eniconfigs.values()
    }

    /// Returns what to store in `cluster.json`. `leased_pods` names the pods that have an address.
    pub fn snapshot<'a>(&'a self, leased_pods: impl Iterator<Item = &'a String>) -> Option<ClusterSnapshot> {
        Some(ClusterSnapshot {
            node: self.node.clone()?,
            eniconfigs: self.eniconfigs().cloned().collect(),
            namespaces: self
                .namespaces
                .snapshot(self.pods.keys().chain(leased_pods).map(|pod| namespace_of(pod))),
        })
    }

    /// Returns the names of the pods that have not started, and will need an address from the pool.
    pub fn pending_pods(&self) -> impl Iterator<Item = &String> {
        self.pods.values().filter(|pod| pod.is_pending && !pod.wants_branch).map(|pod| &pod.name)
    }

    /// Looks a pod up by `namespace/name`. If `uid` is given, an earlier pod of the same name does not match.
    pub fn pod(&self, name: &str, uid: Option<&str>) -> Option<&Pod> {
        let has_uid =
            |pod: &&Pod| pod.uids.is_empty() || uid.is_none_or(|uid| pod.uids.iter().any(|own| own == uid));
        self.pods.get(name).filter(has_uid)
    }

    pub(crate) fn pods(&self) -> &BTreeMap<String, Pod> {
        &self.pods
    }

    pub fn why_pods_are_unknown(&self) -> Option<&Problem> {
        self.outages.get(&Kind::Pod)
    }

    /// `live` holds the settings that can change while the agent runs. It must have been read from the annotations of
    /// [`Self::node`].
    pub fn effective_settings(&self, settings: &NodeSettings, live: &LiveSettings) -> EffectiveSettings {
        let LiveSettings { mut pool, flow_cache, cards, mut problems } = live.clone();
        pool.max_pods = self.node.as_ref().and_then(|node| node.pod_capacity);
        pool.cordoned = !settings.manages_cordoned && self.node.as_ref().is_some_and(|node| node.is_cordoned);
        // Under custom networking the settings leave the network unknown, for the ENIConfig to fill in.
        let is_custom = pool.network == Network::Unknown;
        let outages = self.outages.iter().filter(|(kind, _)| is_custom || **kind != Kind::EniConfig);
        problems.extend(outages.map(|(_, problem)| problem).chain(&self.problems).cloned());
        problems.extend(self.namespaces.outage().cloned());
        let teams = self.namespaces.teams();
        pool.team_count = teams.len();
        let usable = self.eniconfigs().filter(|config| snat_mistake(config).is_none());
        pool.eniconfigs = usable.map(|config| (config.name.clone(), network_of(config))).collect();
        if is_custom || !teams.is_empty() {
            problems.extend(self.eniconfigs().filter_map(snat_mistake));
            problems.extend(self.eniconfigs.values().flat_map(mistyped_annotations));
        }

        let mut eniconfig = None;
        // The Node's labels and annotations decide where pods go, so a guess could put them in the wrong subnet.
        let mut no_network = self.missing_node(settings, is_custom);
        if no_network.is_some() {
            pool.network = Network::Unknown;
        } else if is_custom {
            let (name, chosen_by) = self.eniconfig_name(settings);
            match self.eniconfigs.get(&name) {
                Some(config) => pool.network = network_of(config),
                None => no_network = Some(self.missing_eniconfig(&name, &chosen_by, settings)),
            }
            eniconfig = Some(name);
        }
        EffectiveSettings {
            pool,
            flow_cache,
            cards,
            eniconfig,
            no_network,
            teams,
            team_snat: self.team_snat.clone(),
            namespace_mistakes: self.namespaces.mistakes().cloned().collect(),
            namespace_outage: self.namespaces.outage().cloned(),
            eniconfig_outage: self.outages.get(&Kind::EniConfig).cloned(),
            problems,
        }
    }

    /// Returns why the Node object is missing, or `None` if it is present or not needed.
    fn missing_node(&self, settings: &NodeSettings, is_custom: bool) -> Option<Problem> {
        if self.node.is_some() {
            return None;
        }
        if let Some(problem) = self.outages.get(&Kind::Node).or(self.problems.first()) {
            return Some(problem.clone());
        }
        let (Some(name), ObjectSource::Folder(folder), true) =
            (&settings.node_name, &settings.object_source, is_custom)
        else {
            return None;
        };
        Some(Problem::new(
            format!("the Node {name:?}, whose labels choose the ENIConfig, is not in {}", folder.display()),
            "Add the Node's manifest to that folder. Or unset MY_NODE_NAME to use the ENIConfig \"default\" without a Node.",
        ))
    }

    /// Returns the name of the node's ENIConfig, and the reason for that choice. The precedence is the same as
    /// aws-node's (`GetNodeSpecificENIConfigName` in its pkg/eniconfig/eniconfig.go).
    pub fn eniconfig_name(&self, settings: &NodeSettings) -> (String, String) {
        let named = self.node.iter().flat_map(|node| {
            [
                ("label", &node.labels, EXTERNAL_ENICONFIG_LABEL),
                ("annotation", &node.annotations, &settings.eniconfig_annotation),
                ("label", &node.labels, &settings.eniconfig_label),
            ]
        });
        let mut named = named.filter_map(|(kind, values, key)| {
            Some((values.get(key)?.trim().to_lowercase(), format!("the Node's {kind} {key} names it")))
        });
        named.next().unwrap_or_else(|| {
            ("default".into(), format!("the Node has no label {}", settings.eniconfig_label))
        })
    }

    fn missing_eniconfig(&self, name: &str, chosen_by: &str, settings: &NodeSettings) -> Problem {
        let cause = format!(
            "custom networking is on, but there is no ENIConfig {name:?} (chosen because {chosen_by})"
        );
        let place = match (&settings.object_source, self.outages.get(&Kind::EniConfig)) {
            (_, Some(outage)) => return outage.clone(),
            (ObjectSource::Nowhere, _) => {
                return Problem::new(cause, "Run eniac in a pod, or pass --kubeconfig or --manifests.");
            }
            (ObjectSource::Folder(folder), _) => folder.display().to_string(),
            (ObjectSource::Api(_), _) => "the cluster".into(),
        };
        let others: Vec<_> = self.eniconfigs.keys().map(String::as_str).collect();
        let alternative = if others.is_empty() {
            String::new()
        } else {
            format!(", or point the Node at one that exists: {}", others.join(", "))
        };
        Problem::new(cause, format!("Create it in {place}, with a subnet in this node's zone{alternative}."))
    }
}

fn snat_mistake(config: &EniConfig) -> Option<Problem> {
    let expected = TeamSnat::read(&config.annotations).err()?;
    let cause = format!("the annotation {SNAT_ANNOTATION} of ENIConfig {:?} is invalid", config.name);
    Some(Problem::new(cause, format!("Set it to {expected}.")))
}

/// Reports each unknown annotation that starts with `eniac.io/`, or is within two edits of one of eniac's.
fn mistyped_annotations(config: &EniConfig) -> impl Iterator<Item = Problem> {
    const KNOWN: [&str; 2] = [EXTRA_SUBNETS_ANNOTATION, SNAT_ANNOTATION];
    config.annotations.keys().filter(|key| !KNOWN.contains(&key.as_str())).filter_map(|key| {
        let intended = did_you_mean(key, KNOWN, 2).map(str::to_owned);
        let intended = intended.or_else(|| key.starts_with("eniac.io/").then(|| KNOWN.join(" or ")))?;
        let cause =
            format!("the annotation {key:?} of ENIConfig {:?} is not an eniac annotation", config.name);
        Some(Problem::new(cause, format!("Did you mean {intended}?")))
    })
}

fn network_of(config: &EniConfig) -> Network {
    let extra = config.annotations.get(EXTRA_SUBNETS_ANNOTATION).into_iter().flat_map(|text| list(text));
    let mut seen = BTreeSet::new();
    let subnets = [config.subnet.as_str()].into_iter().chain(extra).map(str::to_lowercase);
    Network::Custom {
        subnets: subnets.filter(|id| seen.insert(id.clone())).map(SubnetId).collect(),
        groups: config.security_groups.iter().cloned().map(GroupId).collect(),
    }
}
