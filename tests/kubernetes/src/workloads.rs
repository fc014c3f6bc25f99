//! Pods and Services. A pod's container only answers kubelet's probes; tests open sockets in its namespace.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Deref;

use eniac_e2e::Host;
use serde_json::{Value, json};

use crate::cluster::is_ready;
use crate::{Cluster, eventually};

/// The port of a pod that Services and host ports lead to.
pub const PORT: u16 = 9000;

pub struct Pod {
    host: Host,
    pub address: Ipv4Addr,
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Pod {
    /// Labelled `app=NAME`. It is Ready only while kubelet can reach it.
    pub fn manifest(name: &str, node: &str) -> Value {
        let probe = json!({
            "httpGet": { "port": 8080, "path": "/etc/hostname" },
            "periodSeconds": 1,
            // On a busy machine, the server may be seconds late in starting.
            "timeoutSeconds": 10,
            "failureThreshold": 10,
        });
        let container = json!({
            "name": "main",
            "image": "localhost/busybox:1",
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", "trap 'exit 0' TERM; httpd -f -p 8080 & wait"],
            "readinessProbe": probe,
            "livenessProbe": probe,
        });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "labels": { "app": name } },
            "spec": {
                "nodeSelector": { "kubernetes.io/hostname": node },
                "terminationGracePeriodSeconds": 1,
                "containers": [container],
            },
        })
    }
}

pub struct Service {
    pub cluster_ip: SocketAddrV4,
    pub node_port: u16,
}

impl Cluster {
    /// Creates the pods, and waits until each is Ready.
    #[track_caller]
    pub fn start_pods<const N: usize>(&self, manifests: [Value; N]) -> [Pod; N] {
        self.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": &manifests[..] }).to_string());
        manifests.map(|manifest| self.await_pod(manifest["metadata"]["name"].as_str().unwrap()))
    }

    #[track_caller]
    pub fn await_pod(&self, name: &str) -> Pod {
        let mut pod = Value::Null;
        eventually(&format!("pod {name} is Ready"), || {
            pod = self.get(&["pod", name]);
            is_ready(&pod)
        });
        self.sim("cluster attach", &[name]);
        Pod { host: self.host(name), address: pod["status"]["podIP"].as_str().unwrap().parse().unwrap() }
    }

    /// A NodePort Service for the pod's [`PORT`], whose external traffic policy is `Cluster` or `Local`. Returns
    /// once both nodes' kube-proxy know of the pod.
    #[track_caller]
    pub fn expose(&self, pod: &Pod, policy: &str) -> Service {
        let name = format!("{}-{}", pod.name, policy.to_lowercase());
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({ "name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": PORT })
        });
        let spec = json!({
            "type": "NodePort", "externalTrafficPolicy": policy, "selector": { "app": pod.name }, "ports": ports,
        });
        let service =
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec });
        self.apply(&service.to_string());
        let endpoint = format!("default/{name}[:/]tcp.*{}", pod.address);
        for node in crate::NODES {
            eventually(&format!("{node} has rules for {name}"), || {
                self.host(node).succeeds(&format!("(iptables-save; nft list ruleset) | grep -q '{endpoint}'"))
            });
        }
        let spec = &self.get(&["service", &name])["spec"];
        Service {
            cluster_ip: SocketAddrV4::new(spec["clusterIP"].as_str().unwrap().parse().unwrap(), 80),
            node_port: serde_json::from_value(spec["ports"][0]["nodePort"].clone()).unwrap(),
        }
    }
}
