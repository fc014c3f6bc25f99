//! Pods with GPUs on the cluster's p5, and the faults that its EFAs and ENIs can have.

use std::fs;
use std::path::PathBuf;

use eniac_e2e::Plan;
use serde_json::{Value, json};

use crate::{Cluster, NODES, Pod};

/// How a pod asks for its GPU.
#[derive(Clone, Copy, Debug)]
pub enum Allocator {
    DevicePlugin,
    Dra,
}

/// One fault, with the names under which the agent reports it.
pub struct Fault {
    pub label: &'static str,
    pub condition: &'static str,
    pub reason: &'static str,
    pub alert: &'static str,
}

const fn fault(
    label: &'static str,
    condition: &'static str,
    reason: &'static str,
    alert: &'static str,
) -> Fault {
    Fault { label, condition, reason, alert }
}

pub const FAULTS: [Fault; 7] = [
    fault("efa_driver_missing", "eniac.io/EFAUnavailable", "EFADriverMissing", "EniacEfaUnavailable"),
    fault("efa_device_missing", "eniac.io/EFAUnavailable", "EFADeviceMissing", "EniacEfaUnavailable"),
    fault("efa_port_down", "eniac.io/EFAUnavailable", "EFAPortDown", "EniacEfaUnavailable"),
    fault("efa_unresponsive", "eniac.io/EFAUnavailable", "EFAUnresponsive", "EniacEfaUnavailable"),
    fault("efa_errors", "eniac.io/NetworkDegraded", "EFAErrors", "EniacEfaErrors"),
    fault("allowance_exceeded", "eniac.io/NetworkDegraded", "ENAAllowanceExceeded", "EniacAllowanceExceeded"),
    fault("eni_down", "eniac.io/ENIUnavailable", "ENIDown", "EniacEniDown"),
];

/// The manifest of a striped pod with one GPU.
pub fn gpu_pod(name: &str, allocator: Allocator) -> Value {
    let mut pod = Pod::manifest(name, NODES[0]);
    pod["metadata"]["annotations"] = json!({ "eniac.io/stripe": "true" });
    pod["spec"]["containers"][0]["resources"] = match allocator {
        Allocator::DevicePlugin => json!({ "limits": { "nvidia.com/gpu": 1 } }),
        Allocator::Dra => {
            pod["spec"]["resourceClaims"] =
                json!([{ "name": "gpu", "resourceClaimTemplateName": "one-gpu" }]);
            json!({ "claims": [{ "name": "gpu" }] })
        }
    };
    pod
}

impl Cluster {
    /// A cluster that offers its GPUs and EFAs, where eniac has the placement `gpu`. The host `store` stands for S3, to
    /// which pods stripe and which they reach without SNAT.
    pub fn with_gpus() -> Self {
        let plan =
            Plan::new("cluster").add("host", "name = \"store\"\naddress = \"203.0.113.7\"\nrouted = true");
        let cluster = Self::on(plan, &["--devices"]);
        cluster.deploy(&[
            "--set=env.ENIAC_PLACEMENT=gpu",
            "--set=env.ENIAC_STRIPE_CIDRS=com.amazonaws.us-west-2.s3",
            "--set=env.AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=com.amazonaws.us-west-2.s3",
        ]);
        cluster.await_nodes();
        let requests = json!([{ "name": "gpu", "exactly": { "deviceClassName": "gpu.nvidia.com" } }]);
        let template = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": { "name": "one-gpu" },
            "spec": { "spec": { "devices": { "requests": requests } } },
        });
        cluster.apply(&template.to_string());
        cluster
    }

    /// Starts the pods `PREFIX0` to `PREFIX7` at once, each with one GPU.
    pub fn start_gpu_pods(&self, prefix: &str, allocator: Allocator) -> [Pod; 8] {
        self.start_pods(std::array::from_fn(|number| gpu_pod(&format!("{prefix}{number}"), allocator)))
    }

    /// Returns whether the pod's address is under the root of its GPU. The answer comes from the records of kubelet or
    /// the scheduler and from the simulator, and not from eniac.
    pub fn is_beside_its_gpu(&self, pod: &Pod, allocator: Allocator) -> bool {
        let object = self.get(&["pod", &pod.name]);
        let gpus = self.state()["gpus"][NODES[0]].take();
        let gpu = match allocator {
            Allocator::DevicePlugin => {
                let ids = self.allocated_ids(&object, "nvidia.com/gpu");
                gpus.as_array().unwrap().iter().find(|gpu| gpu["uuid"] == ids[0]).unwrap()
            }
            Allocator::Dra => {
                let claim =
                    object["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str().unwrap();
                let device = self.get(&["resourceclaim", claim])["status"]["allocation"]["devices"]["results"][0]["device"].take();
                &gpus[device.as_str().unwrap().strip_prefix("gpu-").unwrap().parse::<usize>().unwrap()]
            }
        };
        gpu["cards"].as_array().unwrap().contains(&self.card_of(pod.address).into())
    }

    /// Returns the ids of a pod's devices, from kubelet's checkpoint.
    fn allocated_ids(&self, pod: &Value, resource: &str) -> Vec<String> {
        let file = self.path("kubelet_roots").join("device-plugins/kubelet_internal_checkpoint");
        let checkpoint: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let mut entries = checkpoint["Data"]["PodDeviceEntries"].as_array().unwrap().iter();
        let entry = entries
            .find(|entry| entry["PodUID"] == pod["metadata"]["uid"] && entry["ResourceName"] == resource);
        let by_numa_node = entry.unwrap()["DeviceIDs"].as_object().unwrap().values();
        by_numa_node.flat_map(|ids| serde_json::from_value::<Vec<String>>(ids.clone()).unwrap()).collect()
    }

    /// Starts a pod with one GPU and one EFA, and a pod without devices. Returns what to break in order to affect the first.
    pub fn start_fault_victim(&self) -> Victim {
        let mut manifest = gpu_pod(Victim::NAME, Allocator::DevicePlugin);
        manifest["spec"]["containers"][0]["resources"]["limits"]["vpc.amazonaws.com/efa"] = 1.into();
        let [pod] = self.start_pods([manifest]);
        self.start_pods([Pod::manifest("bystander", NODES[0])]);
        let efa = self.allocated_ids(&self.get(&["pod", Victim::NAME]), "vpc.amazonaws.com/efa").remove(0);
        let cards = self.status_of(NODES[0])["cards"].take();
        let eni = self.eni_of(pod.address);
        Victim {
            efa_card: cards.as_array().unwrap().iter().position(|card| card["efa_device"] == efa).unwrap(),
            efa_counters: self.path("sysfs").join(format!("class/infiniband/{efa}/ports/1/hw_counters")),
            ena_counters: self.path("drivers").join("ena").join(eni.json["link"].as_str().unwrap()),
            eni: eni.id,
        }
    }

    /// Begins or ends one fault. A counter rises once, and needs no ending.
    pub fn set_fault(&self, fault: &Fault, victim: &Victim, is_on: bool) {
        let card = if is_on { victim.efa_card.to_string() } else { String::new() };
        match fault.label {
            "efa_driver_missing" => self.fault(&format!("efa-driver={}", !is_on)),
            "efa_device_missing" => self.fault(&format!("efa-missing={card}")),
            "efa_port_down" => self.fault(&format!("efa-port-down={card}")),
            // A plain file cannot fail a read, so it holds no number instead.
            "efa_unresponsive" => {
                for counter in fs::read_dir(&victim.efa_counters).unwrap() {
                    fs::write(counter.unwrap().path(), if is_on { "" } else { "0\n" }).unwrap();
                }
            }
            "efa_errors" => {
                fs::write(victim.efa_counters.join("unresponsive_remote_events"), "900000\n").unwrap()
            }
            "allowance_exceeded" => {
                fs::write(victim.ena_counters.join("pps_allowance_exceeded"), "900000\n").unwrap()
            }
            _ => drop(self.sim("link", &[&victim.eni, if is_on { "down" } else { "up" }])),
        }
    }

    /// Returns the type and the reason of each of the p5's conditions under `eniac.io` that is true.
    pub fn true_conditions(&self) -> Vec<(String, String)> {
        let node = self.get(&["node", NODES[0]]);
        let text = |condition: &Value, key: &str| condition[key].as_str().unwrap().to_owned();
        let conditions = node["status"]["conditions"].as_array().unwrap().iter();
        let ours = conditions.filter(|condition| {
            text(condition, "type").starts_with("eniac.io/") && condition["status"] == "True"
        });
        ours.map(|condition| (text(condition, "type"), text(condition, "reason"))).collect()
    }

    /// Returns the Events on pods that have this reason.
    pub fn pod_events(&self, reason: &str) -> Vec<Value> {
        self.list(&["events", &format!("--field-selector=involvedObject.kind=Pod,reason={reason}")])
    }
}

/// The devices of the pod that the faults are aimed at.
pub struct Victim {
    efa_card: usize,
    efa_counters: PathBuf,
    ena_counters: PathBuf,
    eni: String,
}

impl Victim {
    pub const NAME: &str = "trainer";
}
