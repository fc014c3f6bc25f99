//! The protocol of the agent's socket. Each connection carries one line of JSON in each direction.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::annotations::CardSelector;
use crate::branch::BranchEni;
use crate::service_lookup::ServiceQuery;
use crate::veth::VethOwner;

pub const SOCKET: &str = "/run/eniac/eniac.sock";
pub const VERSION: u32 = 1;
pub const MAX_REQUEST_BYTES: u64 = 16 << 10;
/// The agent grants or refuses an ADD within this time. By default kubelet gives the runtime four minutes to start a
/// sandbox, which is twice its `runtimeRequestTimeout` (`RunPodSandbox` in k8s.io/cri-client).
pub const MAX_ADD_WAIT: Duration = Duration::from_secs(100);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    /// Requests an address. The plugin creates the veth first, so a lease that has no veth belongs to a pod that has
    /// gone.
    Add {
        #[serde(rename = "claim")]
        owner: VethOwner,
        veth: String,
        #[serde(rename = "place", default, skip_serializing_if = "CardSelector::is_anywhere")]
        cards: CardSelector,
        /// The total number of interfaces of a multi-NIC pod.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        interfaces: Option<u16>,
        /// The pod's UID, which distinguishes its Pod object from that of an earlier pod with the same name.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        uid: Option<String>,
    },
    /// Announces that a repeated ADD is about to replace the sandbox's veth. The lease must be kept while there is no
    /// veth.
    Rewire {
        #[serde(rename = "claim")]
        owner: VethOwner,
    },
    /// Asks whether the pod gets a branch ENI. The answer may wait for the Pod object and the resource controller.
    Branch {
        pod: String,
        uid: Option<String>,
        /// The `pod-eni` annotation, as the runtime passed it.
        annotation: Option<String>,
    },
    /// Asks for the pod's annotations, if the runtime passed none. The answer may wait for the Pod object.
    Annotations {
        pod: String,
        uid: Option<String>,
    },
    /// Asks which cards the interfaces of a multi-NIC pod should be on.
    Nics {
        #[serde(rename = "place")]
        cards: CardSelector,
        /// `namespace/name`.
        #[serde(default)]
        pod: String,
    },
    Del {
        #[serde(rename = "claim")]
        owner: VethOwner,
    },
    Check {
        #[serde(rename = "claim")]
        owner: VethOwner,
    },
    /// Frees the addresses whose veths are gone.
    Collect,
    /// Asks whether an ADD would succeed.
    Ready,
    Status,
    /// Asks whether all of the agent's tasks are running. The agent answers even while it starts.
    Live,
    /// Asks whether the agent has started and its datapath is healthy, even if it has no free addresses.
    Serving,
    /// Runs the checks of `eniac doctor` that need the agent's settings and IAM role.
    Examine,
    /// Asks for a Service and its endpoints, for `eniac explain`.
    Service {
        query: ServiceQuery,
    },
    /// Asks which pods hold the EFAs, for `eniac top`.
    EfaHolders,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    Addresses(Addresses),
    Annotations(BTreeMap<String, String>),
    Branch(BranchEni),
    /// The acceptable cards for each interface.
    Nics(Vec<BTreeSet<u16>>),
    Done,
    Status(serde_json::Value),
    Refused(Problem),
}

/// The addresses of one pod interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// The addresses that the plugin reports to the runtime, IPv4 first.
    pub listed: Vec<IpAddr>,
    /// The egress-only address, with which the pod reaches the IP family that it lacks.
    pub egress: Option<IpAddr>,
}

impl Addresses {
    pub fn all(&self) -> impl Iterator<Item = IpAddr> {
        self.listed.iter().copied().chain(self.egress)
    }
}

impl Response {
    /// Wraps the answer to one of the command line's requests, such as [`Request::Status`].
    pub fn of_document(document: &impl Serialize) -> Self {
        match serde_json::to_value(document) {
            Ok(json) => Self::Status(json),
            Err(error) => Self::Refused(Problem::new(
                format!("the answer cannot be written: {error}"),
                "Report this as a bug.",
            )),
        }
    }

    /// Parses the answer to one of the command line's requests, such as [`Request::Status`].
    pub fn document<T: DeserializeOwned>(self) -> Result<T, Problem> {
        let unreadable = |reason| {
            Problem::new(
                format!("the agent's answer cannot be read: {reason}"),
                "Use the agent's own `eniac`.",
            )
        };
        match self {
            Self::Status(json) => serde_json::from_value(json).map_err(|error| unreadable(error.to_string())),
            Self::Refused(problem) => Err(problem),
            other => Err(unreadable(format!("{other:?}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_of_protocol_version_1_is_unchanged() {
        let line = r#"{"version":1,"command":"add","claim":{"container_id":"9f2c","interface":"eth0","pod":"default/web-0"},"veth":"eni0d7763386da"}"#;
        let envelope: Envelope = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&envelope).unwrap(), line);
        let addresses = Addresses { listed: vec![[10, 0, 0, 7].into()], egress: None };
        assert_eq!(
            serde_json::to_string(&Response::Addresses(addresses)).unwrap(),
            r#"{"addresses":{"listed":["10.0.0.7"],"egress":null}}"#
        );
    }
}
