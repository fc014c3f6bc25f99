//! The resource controller's part in a real cluster: a process that polls the API server.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::Cluster;
use crate::controller::{ENICONFIG_LABEL, Order, POD_ENI, Placement, named_in};
use crate::lab::Lab;
use crate::server::control::{self, Request};

const PROCESS: &str = "resource-controller";
const INTERVAL: Duration = Duration::from_millis(500);
const TRUNK_LABEL: &str = "vpc.amazonaws.com/has-trunk-attached";
/// A pod's annotation, in place of a SecurityGroupPolicy.
const GROUPS: &str = "eniac-sim/security-groups";

pub(super) fn start(cluster: &Cluster) -> Result<()> {
    create(cluster, include_str!("cninode-crd.yaml"))?;
    cluster.await_success("kube-apiserver", &["get", "cninodes"])?;
    let mut command = cluster.command(&env::current_exe()?.to_string_lossy());
    command.args(["cluster", "control", &cluster.lab.name]);
    cluster.lab.namespace(super::CONTROL).within(|| cluster.spawn(PROCESS, &mut command))
}

/// Ends only with the lab.
pub fn run(lab: &Lab) -> Result<Infallible> {
    let mut controller =
        Controller { cluster: Cluster::of(lab), trunks: BTreeMap::new(), complaints: BTreeMap::new() };
    loop {
        lab.check_running()?;
        let outcome = controller.pass();
        controller.note("the controller", outcome);
        sleep(INTERVAL);
    }
}

struct Controller<'a> {
    cluster: Cluster<'a>,
    /// By the CNINode's UID: how many branches its trunk takes, or None where the controller gave up.
    trunks: BTreeMap<String, Option<u64>>,
    /// The last of each subject, so that it is logged once.
    complaints: BTreeMap<String, String>,
}

impl Controller<'_> {
    fn pass(&mut self) -> Result<()> {
        self.order(Order::Attend)?;
        let listing = self.get(&["nodes,cninodes,pods", "--all-namespaces"])?;
        let all = |kind: &'static str| items(&listing["items"]).filter(move |object| object["kind"] == kind);
        let finished = |pod: &Value| ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]));
        let pods = || all("Pod").filter(|pod| !finished(pod));

        let named = pods().filter_map(|pod| named_in(pod["metadata"]["annotations"][POD_ENI].as_str()?));
        self.order(Order::ReleaseAllBut(named.collect()))?;
        for node in all("Node") {
            let waiting = pods().filter(|pod| pod["spec"]["nodeName"] == name(node) && lacks_branch(pod));
            let outcome = match all("CNINode").find(|cninode| name(cninode) == name(node)) {
                Some(cninode) => self.serve(node, cninode, waiting),
                None => self.create_cninode(node),
            };
            self.note(&format!("node {}", name(node)), outcome);
        }
        Ok(())
    }

    fn create_cninode(&self, node: &Value) -> Result<()> {
        let object = json!({
            "apiVersion": "vpcresources.k8s.aws/v1alpha1",
            "kind": "CNINode",
            "metadata": { "name": name(node) },
            "spec": {},
        });
        create(&self.cluster, &object.to_string())
    }

    fn serve<'a>(
        &mut self,
        node: &Value,
        cninode: &Value,
        pods: impl Iterator<Item = &'a Value>,
    ) -> Result<()> {
        let labels = &node["metadata"]["labels"];
        let feature =
            |name: &str| items(&cninode["spec"]["features"]).find(|feature| feature["name"] == name);
        if feature("SecurityGroupsForPods").is_none() && labels[TRUNK_LABEL].is_null() {
            return Ok(());
        }
        let eniconfig = feature("CustomNetworking").and_then(|feature| feature["value"].as_str());
        let eniconfig = labels[ENICONFIG_LABEL].as_str().or(eniconfig);

        let uid = text(&cninode["metadata"]["uid"]);
        if !self.trunks.contains_key(uid) {
            let order = Order::Trunk { node: name(node).into(), placement: self.placement(eniconfig)? };
            self.trunks.insert(uid.into(), self.order(order)?.as_u64());
        }
        let Some(limit) = self.trunks[uid] else {
            bail!("gave up on a trunk; server.log says why. Delete the CNINode for another try");
        };
        let limit = limit.to_string();
        if node["status"]["capacity"][POD_ENI] != limit {
            let patch =
                json!({ "status": { "capacity": { POD_ENI: limit }, "allocatable": { POD_ENI: limit } } });
            self.patch(&["node", name(node), "--subresource=status"], &patch)?;
        }
        for pod in pods {
            let outcome = self.annotate(pod, eniconfig);
            self.note(&format!("pod {}", name(pod)), outcome);
        }
        Ok(())
    }

    /// If the patch fails, no pod names the branch, and the next pass deletes it.
    fn annotate(&self, pod: &Value, eniconfig: Option<&str>) -> Result<()> {
        let metadata = &pod["metadata"];
        let groups = text(&metadata["annotations"][GROUPS]).split(',').map(str::trim);
        let groups = groups.filter(|group| !group.is_empty()).map(String::from).collect();
        let placement = Placement { groups, ..self.placement(eniconfig)? };
        let branch = self.order(Order::Branch { node: text(&pod["spec"]["nodeName"]).into(), placement })?;
        let patch = json!({ "metadata": { "uid": metadata["uid"], "annotations": { POD_ENI: branch } } });
        self.patch(&["pod", name(pod), "--namespace", text(&metadata["namespace"])], &patch)
    }

    fn placement(&self, eniconfig: Option<&str>) -> Result<Placement> {
        let Some(name) = eniconfig else { return Ok(Placement::default()) };
        let spec = &self.get(&[&format!("eniconfigs.crd.k8s.amazonaws.com/{name}")])?["spec"];
        let subnet =
            spec["subnet"].as_str().with_context(|| format!("the ENIConfig {name} has no subnet"))?;
        let groups = items(&spec["securityGroups"]).map(|group| text(group).into()).collect();
        Ok(Placement { subnet: Some(subnet.into()), groups })
    }

    fn order(&self, order: Order) -> Result<Value> {
        control::ask(self.cluster.lab, &Request::Controller(order))
    }

    fn get(&self, what: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.cluster.kubectl(&[&["get", "--output=json"], what].concat())?)?)
    }

    fn patch(&self, what: &[&str], patch: &Value) -> Result<()> {
        self.cluster
            .kubectl(&[&["patch", "--type=merge", "--patch", &patch.to_string()], what].concat())
            .map(drop)
    }

    fn note(&mut self, subject: &str, outcome: Result<()>) {
        let Err(error) = outcome else {
            self.complaints.remove(subject);
            return;
        };
        let complaint = format!("{error:#}");
        if self.complaints.insert(subject.into(), complaint.clone()).as_ref() != Some(&complaint) {
            eprintln!("{:.3} {subject}: {complaint}", jiff::Timestamp::now());
        }
    }
}

fn create(cluster: &Cluster, object: &str) -> Result<()> {
    let file = tempfile::NamedTempFile::new_in(&cluster.folder)?;
    fs::write(&file, object)?;
    cluster.kubectl(&["create", "--validate=false", "--filename", &file.path().to_string_lossy()]).map(drop)
}

/// Only the first container's limit counts.
fn lacks_branch(pod: &Value) -> bool {
    !pod["spec"]["containers"][0]["resources"]["limits"][POD_ENI].is_null()
        && pod["metadata"]["annotations"][POD_ENI].is_null()
        && pod["metadata"]["deletionTimestamp"].is_null()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
