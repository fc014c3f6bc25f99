use eniac_model::cluster::Object;
use serde_json::{Value, json};

use super::*;

fn watch<K: ResourceKind>(remembered: &[&str]) -> (Watch<K>, mpsc::UnboundedReceiver<Vec<ClusterEvent>>) {
    let (changes, receiver) = mpsc::unbounded_channel();
    let output = Output { changes, node: watch::Sender::new(None), node_name: "node1".into() };
    let remembered = remembered.iter().map(ToString::to_string).collect();
    (Watch::new(&Api::new(Default::default()), Default::default(), &output, remembered), receiver)
}

fn list<K: ResourceKind>(watch: &mut Watch<K>, objects: &[Value]) {
    watch.apply(&Event::Init);
    objects.iter().for_each(|object| watch.apply(&Event::InitApply(object.clone().into())));
    watch.apply(&Event::InitDone);
}

/// Describes the changes that have been sent since the last call.
fn received(receiver: &mut mpsc::UnboundedReceiver<Vec<ClusterEvent>>) -> Vec<String> {
    let describe = |event| match event {
        ClusterEvent::Applied(Object::Pod(pod)) => format!("applied {}", pod.name),
        ClusterEvent::Applied(Object::PeerPod(pod)) => format!("peer {}", pod.name),
        ClusterEvent::Applied(_) => "applied".into(),
        ClusterEvent::Deleted(_, name) => format!("deleted {name}"),
        ClusterEvent::Outage(_, problem) => problem.map_or("no outage".into(), |problem| problem.cause),
        ClusterEvent::ProblemFound(_) => "problem".into(),
        ClusterEvent::ProblemSolved(_) => "solved".into(),
        ClusterEvent::RememberedNamespaces(_) => "remembered".into(),
    };
    std::iter::from_fn(|| receiver.try_recv().ok()).flatten().map(describe).collect()
}

fn pod(name: &str) -> Value {
    json!({ "metadata": { "name": name, "namespace": "n" }, "spec": { "nodeName": "node1" } })
}

#[test]
fn only_the_pods_that_differ_are_reported() {
    let (mut watch, mut receiver) = watch::<Pods>(&[]);
    list(&mut watch, &[pod("kept"), pod("missed")]);
    assert_eq!(received(&mut receiver), ["applied n/kept", "applied n/missed", "no outage"]);

    let mut annotated = pod("kept");
    annotated["metadata"]["annotations"] = json!({ "not": "read" });
    watch.apply(&Event::Apply(annotated.into()));
    assert_eq!(received(&mut receiver), [""; 0]);

    list(&mut watch, &[pod("kept"), pod("new")]);
    watch.apply(&Event::Delete(pod("new").into()));
    assert_eq!(received(&mut receiver), ["deleted n/missed", "applied n/new", "no outage", "deleted n/new"]);
}

#[test]
fn a_peer_is_a_running_pod_of_another_node() {
    let on = |name: &str, node: &str, phase: &str| {
        let mut pod = pod(name);
        pod["spec"]["nodeName"] = node.into();
        pod["status"] = json!({ "phase": phase, "podIP": "10.0.0.5" });
        pod
    };
    let (mut watch, mut receiver) = watch::<PeerPods>(&[]);
    list(
        &mut watch,
        &[on("own", "node1", "Running"), on("a", "node2", "Running"), on("b", "node2", "Running")],
    );
    assert_eq!(received(&mut receiver), ["peer n/a", "peer n/b", "no outage"]);
    watch.apply(&Event::Apply(on("a", "node2", "Succeeded").into()));
    list(&mut watch, &[]);
    assert_eq!(received(&mut receiver), ["deleted n/a", "deleted n/b", "no outage"]);
}

#[test]
fn an_eniconfig_that_cannot_be_read_is_a_problem_and_is_not_deleted() {
    let (mut watch, mut receiver) = watch::<EniConfigs>(&["default", "gone"]);
    list(&mut watch, &[json!({ "metadata": { "name": "default" }, "spec": {} })]);
    assert_eq!(received(&mut receiver), ["problem", "deleted gone", "no outage"]);
    watch
        .apply(&Event::Apply(json!({ "metadata": { "name": "default" }, "spec": { "subnet": "s" } }).into()));
    assert_eq!(received(&mut receiver), ["solved", "applied"]);
}

#[test]
fn a_list_alone_does_not_end_an_outage_since_the_watch_may_still_be_forbidden() {
    let (mut watch, mut receiver) = watch::<Pods>(&[]);
    watch.report_failure(Problem::new("forbidden", "").into());
    list(&mut watch, &[]);
    assert_eq!(received(&mut receiver), ["forbidden"]);
    watch.apply(&Event::Apply(pod("a").into()));
    assert_eq!(received(&mut receiver), ["applied n/a", "no outage"]);
}

#[tokio::test]
async fn the_first_changes_include_the_answer_for_every_kind() {
    let (sender, changes) = mpsc::unbounded_channel();
    let kinds = [Kind::Node, Kind::Pod, Kind::Policy(PolicyKind::Network)];
    let on_demand = mpsc::unbounded_channel().0;
    let mut watches = Watches { changes, on_demand, node: watch::channel(None).1, kinds: kinds.into() };
    let answers = kinds.map(|kind| ClusterEvent::Outage(kind, None));
    for answer in &answers {
        sender.send(vec![answer.clone()]).unwrap();
    }
    sender.send(vec![ClusterEvent::Deleted(Kind::Pod, "n/later".into())]).unwrap();
    assert!(watches.first_changes(Duration::MAX).await.ends_with(&answers));
}

#[test]
fn a_missing_node_is_an_outage_until_it_is_registered() {
    let (mut watch, mut receiver) = watch::<Nodes>(&[]);
    list(&mut watch, &[]);
    watch.apply(&Event::Apply(json!({ "metadata": { "name": "node1" } }).into()));
    assert_eq!(received(&mut receiver), [r#"the API server has no Node "node1""#, "applied", "no outage"]);
}
