//! Reads Kubernetes objects from the API server or from a folder of manifests: the Node, the ENIConfigs, this node's
//! Pods, the Namespaces, the Services with their EndpointSlices, and the network policies with what they select.
//!
//! It also makes eniac's few writes to the API server. Each task reports through a callback, and knows nothing of the
//! event loop.
#![forbid(unsafe_code)]

mod api;
mod backoff;
pub mod cni_node;
mod conditions;
mod events;
mod folder;
mod identity;
mod known;
pub mod manifest;
mod node_status;
mod node_view;
mod objects;
mod pod_address;
mod policy;
mod reporter;
mod scalars;
mod services;
mod slim;
mod watch;

pub use api::{Api, node_name};
pub use backoff::backoff;
pub use folder::Folder;
pub use node_status::NodeStatusPublisher;
pub use reporter::Reporter;
pub use watch::{OptionalWatches, Watches};
