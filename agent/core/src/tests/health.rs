//! Which failures keep new pods from starting, and what the probes and the Node show meanwhile.

use eniac_model::PoolConfig;
use eniac_model::cluster::Availability;
use eniac_model::protocol::{Request, Response};

use super::model::{Fault, Node, sandbox};
use crate::{Effect, Event, Operation, RequestId};

#[test]
fn a_failure_that_would_leave_a_pod_without_a_network_refuses_adds_until_it_ends() {
    for fault in [Fault::Checkpoint, Fault::Maps, Fault::Links] {
        let mut node = Node::new(PoolConfig::default());
        node.host.faults.insert(fault);
        node.wait(30);
        let problem = node.host.check(fault).unwrap_err();
        assert_eq!(node.add(&sandbox(0, 0)), Err(problem.clone()));
        assert_eq!(node.ask(Request::Serving), Response::Refused(problem.clone()));
        assert_eq!(node.ask(Request::Live), Response::Done);
        assert_eq!(node.availability, Some(Availability::Unavailable(problem)));

        node.host.faults.clear();
        node.wait(30);
        assert!(node.add(&sandbox(0, 1)).is_ok(), "{fault:?}");
        assert_eq!(node.availability, Some(Availability::Available));
    }
}

#[test]
fn a_failure_to_list_veths_flush_or_write_aws_nodes_checkpoint_refuses_no_add() {
    for fault in [Fault::ListVeths, Fault::Flush, Fault::AwsNodeCheckpoint] {
        let mut node = Node::new(PoolConfig::default());
        node.host.faults.insert(fault);
        node.wait(30);
        assert!(node.add(&sandbox(0, 0)).is_ok(), "{fault:?}");
        assert_eq!(node.ask(Request::Serving), Response::Done);
    }
}

#[test]
fn an_agent_that_has_never_listed_the_veths_grants_nothing_and_leaves_running_pods_alone() {
    let mut node = Node::new(PoolConfig::default());
    let running = node.add(&sandbox(0, 0)).unwrap();
    node.host.faults.insert(Fault::ListVeths);
    node.restart_without_checkpoint();
    node.wait(300);
    assert_eq!(node.add(&sandbox(1, 0)), Err(node.host.check(Fault::ListVeths).unwrap_err()));

    node.host.faults.clear();
    node.wait(15);
    assert_ne!(node.add(&sandbox(1, 1)).unwrap(), running);
}

#[test]
fn a_status_that_follows_a_change_waits_for_the_checkpoint_and_the_maps() {
    let mut node = Node::new(PoolConfig::default());
    let change = Event::Request(RequestId(1001), Request::Collect);
    let mut events = vec![Event::Tick, Event::Request(RequestId(1002), Request::Status), change];
    let mut order = Vec::new();
    while let Some(event) = events.pop() {
        for effect in node.core.step(event, node.now) {
            match &effect {
                Effect::Run(Operation::SaveCheckpoint) => order.push("checkpoint"),
                Effect::Run(Operation::SyncMaps) => order.push("maps"),
                Effect::ReplyWithStatus(_) => order.push("status"),
                _ => {}
            }
            if let Effect::Run(operation) = effect {
                events.push(Event::Done(node.host.run(operation, &node.core, &node.ec2)));
            }
        }
    }
    assert_eq!(order, ["checkpoint", "maps", "status"]);
}
