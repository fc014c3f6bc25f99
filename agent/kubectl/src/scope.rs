//! Turns targets, a namespace and selectors into the nodes to ask, and the pods to ask each about.

use std::collections::BTreeMap;
use std::str::FromStr;

use clap::Args;
use eniac_model::Problem;
use eniac_output::PodFilter;
use kube::api::ListParams;

use crate::agents::Agents;
use crate::cluster::{Cluster, Pod};
use crate::options::Options;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Node(String),
    Pod { namespace: Option<String>, name: String },
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let pod = |namespace: Option<&str>, name: &str| Self::Pod {
            namespace: namespace.map(String::from),
            name: name.into(),
        };
        let is_name = |part: &&str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        let parts: Vec<_> = text.split('/').collect();
        match parts[..] {
            _ if !parts.iter().all(is_name) => {}
            ["node" | "nodes" | "no", name] => return Ok(Self::Node(name.into())),
            ["pod" | "pods" | "po", name] | [name] => return Ok(pod(None, name)),
            [
                "deploy" | "deployment" | "daemonset" | "ds" | "statefulset" | "sts" | "job" | "svc"
                | "service",
                _,
            ] => {
                return Err("select a workload's pods with -l, or give one as pod/NAME");
            }
            [namespace, name] => return Ok(pod(Some(namespace), name)),
            _ => {}
        }
        Err("give pod/NAME, NAMESPACE/NAME or node/NAME")
    }
}

#[derive(Args)]
pub struct Targets {
    /// Pods (pod/NAME, NAME or NAMESPACE/NAME), or nodes (node/NAME).
    #[arg(value_name = "TARGET")]
    targets: Vec<Target>,
}

/// What a command covers if it is given no target, namespace or selector.
#[derive(Clone, Copy, PartialEq)]
pub enum DefaultScope {
    Cluster,
    /// The namespace of the kubeconfig's context, as for `kubectl get pods`.
    Namespace,
    /// Like `Namespace`, and also on the nodes where the namespace has no pod yet.
    NamespaceOnAllNodes,
}

pub struct Scope<'a> {
    pub agents: Agents<'a>,
    /// The nodes to ask, each with its pods of interest.
    pub nodes: BTreeMap<String, PodFilter>,
    /// Whether the scope is one target, and nothing else.
    pub is_single: bool,
    /// A remark on each named pod whose traffic is the node's own.
    pub host_network_problems: Vec<Problem>,
}

impl Targets {
    /// Whether nothing narrows a command whose default scope is the cluster.
    pub fn is_whole_cluster(&self, cluster: &Cluster) -> bool {
        let Options { namespace, selector, node_selector, .. } = &cluster.options;
        self.targets.is_empty() && [namespace, selector, node_selector].iter().all(|option| option.is_none())
    }

    pub async fn resolve<'a>(
        &self,
        cluster: &'a Cluster,
        default: DefaultScope,
    ) -> Result<Scope<'a>, Problem> {
        let options = &cluster.options;
        let agents = Agents::find(cluster, None).await?;
        let mut nodes = BTreeMap::new();
        let mut chosen_nodes = Vec::new();
        let mut host_network_problems = Vec::new();
        for target in &self.targets {
            match target {
                Target::Node(name) => chosen_nodes.push(name.clone()),
                Target::Pod { namespace, name } => {
                    let pod = cluster.pod(namespace.as_deref().unwrap_or(cluster.namespace()), name).await?;
                    add_pod(&mut nodes, node_of(&pod)?, &pod);
                    host_network_problems.extend(pod.spec.host_network.then(|| has_host_network(&pod)));
                }
            }
        }
        if let Some(selector) = &options.node_selector {
            chosen_nodes.extend(cluster.node_names(&ListParams::default().labels(selector)).await?);
        }
        let has_named_pods = !nodes.is_empty();
        let has_chosen_nodes = !chosen_nodes.is_empty() || options.node_selector.is_some();
        if has_named_pods && (has_chosen_nodes || options.selector.is_some()) {
            return Err(Problem::new(
                "a pod's name cannot be combined with a node or a selector",
                "Give only one kind.",
            ));
        }
        if !has_named_pods {
            let is_in_namespace = options.namespace.is_some()
                || (!has_chosen_nodes && (default != DefaultScope::Cluster || options.selector.is_some()));
            let namespace = (is_in_namespace && !options.all_namespaces).then(|| cluster.namespace());
            let candidates = if has_chosen_nodes { chosen_nodes } else { agents.nodes().cloned().collect() };
            let keeps_all = has_chosen_nodes || default == DefaultScope::NamespaceOnAllNodes;
            nodes = select_pods(cluster, namespace, candidates, keeps_all).await?;
        }
        Ok(Scope {
            agents,
            nodes,
            is_single: self.targets.len() == 1 && options.node_selector.is_none(),
            host_network_problems,
        })
    }
}

/// Returns those of the `candidates` that have a selected pod. With `keeps_all` and no selector, all are returned,
/// so that a pod which starts there later is covered too.
async fn select_pods(
    cluster: &Cluster,
    namespace: Option<&str>,
    candidates: Vec<String>,
    keeps_all: bool,
) -> Result<BTreeMap<String, PodFilter>, Problem> {
    let selector = &cluster.options.selector;
    let by_namespace = || PodFilter { namespace: namespace.map(String::from), pods: Vec::new() };
    let mut nodes = BTreeMap::new();
    if selector.is_none() && (namespace.is_none() || keeps_all) {
        nodes.extend(candidates.into_iter().map(|node| (node, by_namespace())));
    } else {
        for pod in cluster.selected_pods(namespace).await? {
            match pod.spec.node_name.as_ref().filter(|node| candidates.contains(node)) {
                Some(node) if selector.is_some() => add_pod(&mut nodes, node, &pod),
                Some(node) => drop(nodes.insert(node.clone(), by_namespace())),
                None => {}
            }
        }
    }
    if nodes.is_empty() {
        let place = namespace.map(|namespace| format!(" in the namespace {namespace}")).unwrap_or_default();
        return Err(Problem::new(
            format!("no node with eniac has a matching pod{place}"),
            "Check the selectors, or choose another namespace with -n or -A.",
        ));
    }
    Ok(nodes)
}

fn add_pod(nodes: &mut BTreeMap<String, PodFilter>, node: &str, pod: &Pod) {
    nodes.entry(node.into()).or_default().pods.push(pod.full_name());
}

fn has_host_network(pod: &Pod) -> Problem {
    Problem::new(
        format!("the pod {} has hostNetwork, so its IP traffic is the node's own", pod.full_name()),
        "See the node's cards in `kubectl eniac top node/NAME`.",
    )
}

pub fn node_of(pod: &Pod) -> Result<&str, Problem> {
    pod.spec.node_name.as_deref().ok_or_else(|| {
        Problem::new(
            format!("the pod {} is on no node yet", pod.full_name()),
            "`kubectl describe pod` says what it waits for.",
        )
    })
}

impl Scope<'_> {
    /// Returns the same command for each node.
    pub fn commands(&self, arguments: &[&str]) -> Vec<(&str, Vec<String>)> {
        self.nodes
            .keys()
            .map(|node| (node.as_str(), arguments.iter().map(ToString::to_string).collect()))
            .collect()
    }

    /// Like [`Self::commands`], with the options that select each node's pods.
    pub fn commands_for_pods(&self, arguments: &[String]) -> Vec<(&str, Vec<String>)> {
        self.nodes
            .iter()
            .map(|(node, pods)| (node.as_str(), [arguments, &pods.arguments()].concat()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_named_as_for_kubectl_or_eniac() {
        let pod = |namespace: Option<&str>| {
            Ok(Target::Pod { namespace: namespace.map(String::from), name: "web".into() })
        };
        assert_eq!(
            ["web", "pod/web", " Pods/web", "shop/web"].map(str::parse),
            [pod(None), pod(None), pod(None), pod(Some("shop"))]
        );
        assert_eq!(
            "node/ip-10-0-1-5.ec2.internal".parse(),
            Ok(Target::Node("ip-10-0-1-5.ec2.internal".into()))
        );
        for text in ["", "pod/", "deploy/web", "a/b/c", "web,spec.nodeName=x"] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
