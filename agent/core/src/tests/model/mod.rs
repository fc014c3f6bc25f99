//! A model of one node with plain IPv4 pods. It stands in for the daemon and the plugin, and checks the node's
//! invariants after every event.

mod ec2;
mod host;
mod machine;
mod node;
mod startup;

pub use self::ec2::ADDRESSES_PER_ENI;
pub use self::host::Fault;
pub use self::node::{Node, namespace, sandbox};
pub use self::startup::{ADD_TIMEOUT, NODE, SLOTS};
