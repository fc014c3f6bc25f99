//! The typed objects that kube-runtime watches and stores.
//!
//! Each object is reduced to the fields that eniac uses while it is parsed, since hundreds of whole Pods would take
//! more memory than the rest of the agent.

use std::borrow::Cow;
use std::marker::PhantomData;

use eniac_model::cluster::{Kind, Object};
use eniac_model::policy::PolicyKind::{Cluster, EksCluster, Network};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use serde::Deserialize;
use serde_json::Value;

use crate::node_view::NodeView;
use crate::objects;

/// Where the API server serves a kind of object.
pub trait ResourceKind: Clone + std::fmt::Debug + Send + Sync + 'static {
    const KIND: Kind;
    const GROUP: &str;
    const VERSION: &str;
    const PLURAL: &str;
    /// Whether a large cluster has so many objects of this kind that they are listed in pages, and not stored twice.
    const IS_NUMEROUS: bool =
        matches!(Self::KIND, Kind::PeerPod | Kind::PeerNode | Kind::Service | Kind::EndpointSlice);
}

macro_rules! resource_kinds {
    ($($name:ident: $kind:expr, $plural:literal, $group:expr, $version:expr;)*) => {$(
        #[derive(Clone, Debug)]
        pub struct $name;

        impl ResourceKind for $name {
            const KIND: Kind = $kind;
            const GROUP: &str = $group;
            const VERSION: &str = $version;
            const PLURAL: &str = $plural;
        }
    )*};
}

resource_kinds! {
    Nodes: Kind::Node, "nodes", "", "v1";
    Pods: Kind::Pod, "pods", "", "v1";
    EniConfigs: Kind::EniConfig, "eniconfigs", "crd.k8s.amazonaws.com", "v1alpha1";
    Namespaces: Kind::Namespace, "namespaces", "", "v1";
    PeerNodes: Kind::PeerNode, "nodes", "", "v1";
    PeerPods: Kind::PeerPod, "pods", "", "v1";
    Services: Kind::Service, "services", "", "v1";
    EndpointSlices: Kind::EndpointSlice, "endpointslices", "discovery.k8s.io", "v1";
    NetworkPolicies: Kind::Policy(Network), "networkpolicies", Network.group(), Network.version();
    ClusterPolicies: Kind::Policy(Cluster), "clusternetworkpolicies", Cluster.group(), Cluster.version();
    EksClusterPolicies: Kind::Policy(EksCluster), "clusternetworkpolicies", EksCluster.group(), EksCluster.version();
}

/// A Kubernetes object of kind `K`, reduced to the fields that eniac uses.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value", bound = "K: ResourceKind")]
pub struct Slim<K> {
    /// Only the name, the namespace and the resource version are kept.
    metadata: ObjectMeta,
    /// The object, or why it cannot be read. One bad object must not fail the whole list. A pod that needs no address
    /// is `None`.
    pub object: Result<Option<Object>, String>,
    /// The parts of a Node that eniac writes.
    pub node_view: Option<Box<NodeView>>,
    kind: PhantomData<K>,
}

impl<K> Slim<K> {
    /// Returns the name, after the namespace if there is one.
    pub fn key(&self) -> String {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        match &self.metadata.namespace {
            Some(namespace) => format!("{namespace}/{name}"),
            None => name.to_owned(),
        }
    }
}

impl<K: ResourceKind> From<Value> for Slim<K> {
    fn from(value: Value) -> Self {
        let field = |name: &str| value["metadata"][name].as_str().map(String::from);
        Self {
            metadata: ObjectMeta {
                name: field("name"),
                namespace: field("namespace"),
                resource_version: field("resourceVersion"),
                ..ObjectMeta::default()
            },
            object: objects::read(K::KIND, &value),
            node_view: (K::KIND == Kind::Node).then(|| Box::new(NodeView::read(&value))),
            kind: PhantomData,
        }
    }
}

impl<K: ResourceKind> Resource for Slim<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        K::KIND.name().into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        K::GROUP.into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        K::VERSION.into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        K::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
