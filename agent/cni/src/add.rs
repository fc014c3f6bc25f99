//! ADD: creating a pod's veth, getting its addresses from the agent, and configuring them.
//!
//! The veth is created first. So the agent knows that a lease without a veth belongs to a pod that has gone, and a DEL
//! works without the agent.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::Problem;
use eniac_model::annotations::{CardRequest, CardSelector};
use eniac_model::branch::{BranchEni, POD_ENI};
use eniac_model::protocol::{Addresses, MAX_ADD_WAIT, Request, Response};
use serde_json::Value;

use crate::client::{self, Client, REPLY_TIMEOUT};
use crate::error::{Code, Error};
use crate::input::{Config, Environment, Target};
use crate::wiring::Wiring;
use crate::{netns, output};

/// The timeout for a request that the agent may keep waiting.
const WAIT_TIMEOUT: Duration = MAX_ADD_WAIT.saturating_add(REPLY_TIMEOUT);
/// The longest `pod-eni` annotation that is forwarded to the agent, which accepts only short requests. It is ten times
/// the length of the annotation that the resource controller writes.
const MAX_POD_ENI_BYTES: usize = 2048;

pub async fn add(environment: &Environment, config: &mut Config) -> Result<Value, Error> {
    let target = Target::read(environment, config)?;
    let mtu = config.mtu()?;
    // A bad namespace is the runtime's mistake, so it is reported before any error from the agent.
    netns::connect_inside(&target.netns)?;
    if !config.has_runtime_annotations && !target.owner.pod.is_empty() {
        config.annotations = ask_for_annotations(&target)?;
    }
    let (targets, selectors) = plan_interfaces(Target::read(environment, config)?, config)?;
    let wirings = targets.iter().map(Wiring::open).collect::<Result<Vec<_>, _>>()?;
    for wiring in &wirings {
        wiring
            .remove_old_veth(|| client::notify(Request::Rewire { owner: wiring.target.owner.clone() }))
            .await?;
    }

    let mut created = 0;
    let wire = async {
        let mut veths = Vec::new();
        for wiring in &wirings {
            wiring.create_veth(mtu).await?;
            created += 1;
            veths.push(wiring.prepare_veth().await?);
        }
        let addresses = ask_for_addresses(&targets, selectors).map_err(try_later)?;
        let mut interfaces = Vec::new();
        for ((wiring, veth), addresses) in wirings.iter().zip(veths).zip(addresses) {
            for address in addresses.all() {
                wiring.configure(&veth, address).await?;
            }
            interfaces.push((wiring.target, veth, addresses.listed));
        }
        Ok(output::added(config, &interfaces))
    };
    let result = wire.await;
    if result.is_err() {
        for wiring in wirings[..created].iter().rev() {
            // If the removal fails too, the lease stays until the runtime's DEL. The first error is the one to report.
            if wiring.remove().await.is_ok() {
                client::notify(Request::Del { owner: wiring.target.owner.clone() });
            }
        }
    }
    result
}

/// Returns the pod's interfaces, and for each interface the cards from which it may get its address.
fn plan_interfaces(mut first: Target, config: &Config) -> Result<(Vec<Target>, Vec<CardSelector>), Error> {
    let requested = CardRequest::read(&config.annotations)
        .map_err(|problem| Error { code: Code::InvalidConfig, problem })?;
    first.owner.striped = requested.striped;
    if requested.striped {
        first.owner.lane_cards = requested.place.clone();
    }
    first.owner.multi_nic = requested.multi_nic;
    // Every ADD asks the agent about a branch first. So if the agent is down, the ADD fails before it changes a veth.
    first.owner.branch = ask_for_branch(&first, config)?;
    if first.owner.branch.is_some() && requested != CardRequest::default() {
        let cause = "the pod has security groups of its own, so it can run only on the trunk's card";
        let fix = "Remove the pod's annotations for card selection, striping and multi-NIC.";
        return Err(Error::new(Code::InvalidConfig, cause, fix));
    }
    if first.owner.is_strict() {
        first = first.strict();
    }
    let selectors =
        if requested.multi_nic { ask_for_nics(&first, requested.place)? } else { vec![requested.place] };
    let targets = (0..=u8::MAX).take(selectors.len()).map(|number| first.nic(number)).collect();
    Ok((targets, selectors))
}

/// Sends all of a multi-NIC pod's requests before it waits for a reply. The pod's network policy is on every veth only
/// when all the requests are answered.
fn ask_for_addresses(targets: &[Target], selectors: Vec<CardSelector>) -> Result<Vec<Addresses>, Problem> {
    let is_multi_nic = targets.first().is_some_and(|first| first.owner.multi_nic);
    let interfaces = is_multi_nic.then_some(targets.len() as u16);
    let mut pending = Vec::new();
    for (target, cards) in targets.iter().zip(selectors) {
        let request = Request::Add {
            owner: target.owner.clone(),
            veth: target.veth.clone(),
            cards,
            interfaces,
            uid: target.pod_uid.clone(),
        };
        pending.push(Client::connect()?.send(request, WAIT_TIMEOUT)?);
    }
    let addresses = pending.into_iter().map(|pending| match pending.wait()? {
        Response::Addresses(addresses) => Ok(addresses),
        other => Err(problem_in(other)),
    });
    addresses.collect()
}

fn ask_for_annotations(target: &Target) -> Result<BTreeMap<String, String>, Error> {
    let request = Request::Annotations { pod: target.owner.pod.clone(), uid: target.pod_uid.clone() };
    match client::ask(request, WAIT_TIMEOUT).map_err(try_later)? {
        Response::Annotations(annotations) => Ok(annotations),
        other => Err(try_later(problem_in(other))),
    }
}

/// Returns the acceptable cards for each interface of a multi-NIC pod.
fn ask_for_nics(first: &Target, cards: CardSelector) -> Result<Vec<CardSelector>, Error> {
    match client::ask(Request::Nics { cards, pod: first.owner.pod.clone() }, REPLY_TIMEOUT)
        .map_err(try_later)?
    {
        Response::Nics(nics) if !nics.is_empty() => {
            Ok(nics.into_iter().map(|cards| CardSelector { cards: Some(cards), numa_node: None }).collect())
        }
        other => Err(try_later(problem_in(other))),
    }
}

/// Returns the pod's branch ENI, or `None` for a plain pod.
fn ask_for_branch(target: &Target, config: &Config) -> Result<Option<BranchEni>, Error> {
    let annotation = config.annotations.get(POD_ENI).cloned();
    if annotation.as_ref().is_some_and(|text| text.len() > MAX_POD_ENI_BYTES) {
        let cause = format!("the pod's annotation {POD_ENI} is longer than {MAX_POD_ENI_BYTES} bytes");
        let fix = "Remove the annotation. Only the VPC resource controller should write it.";
        return Err(Error::new(Code::InvalidConfig, cause, fix));
    }
    let request = Request::Branch { pod: target.owner.pod.clone(), uid: target.pod_uid.clone(), annotation };
    match client::ask(request, WAIT_TIMEOUT).map_err(try_later)? {
        Response::Branch(branch) => Ok(Some(branch)),
        Response::Done => Ok(None),
        other => Err(try_later(problem_in(other))),
    }
}

/// Converts a refusal, or a response of the wrong kind, into a problem.
fn problem_in(response: Response) -> Problem {
    match response {
        Response::Refused(problem) => problem,
        other => Problem::new(
            format!("the agent sent an unexpected response: {other:?}"),
            "Restart the agent, so that it installs the plugin of its own release.",
        ),
    }
}

fn try_later(problem: Problem) -> Error {
    Error { code: Code::TryAgainLater, problem }
}
