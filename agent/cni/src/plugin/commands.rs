//! The five operations.

use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_cni::protocol::{Client, LONGEST_WAIT, Problem, Request, Response};
use serde_json::Value;

use crate::error::{Code, Error};
use crate::input::{Config, Target};
use crate::netlink::Netlink;
use crate::output;
use crate::wiring::Wiring;

/// For requests that wait on nothing.
const PROMPT: Duration = Duration::from_secs(5);

pub async fn add(config: &Config) -> Result<Value, Error> {
    let (target, mtu) = (Target::from_env(config)?, config.mtu()?);
    refuse_unsupported(config)?;
    let wiring = Wiring::open(&target)?;
    // Before anything is touched, so that nothing is while the agent is down.
    let agent = Client::connect().map_err(try_later)?;
    wiring.make_way().await?;
    wiring.create(mtu).await?;

    let wired = async {
        let veth = wiring.claim().await?;
        let request = Request::Add { claim: target.claim.clone(), veth: target.veth.clone() };
        let address = address_in(agent.ask(request, LONGEST_WAIT + PROMPT)).map_err(try_later)?;
        wiring.configure(&veth, address).await?;
        Ok(output::added(config, &target, &veth, address))
    };
    let result = wired.await;
    // Should the removal fail too, the lease stays until the runtime's DEL, and the first error says more.
    if result.is_err() && wiring.remove().await.is_ok() {
        tell_agent(Request::Del { claim: target.claim.clone() });
    }
    result
}

/// Starting such a pod as a plain one would silently put it in the wrong security groups, or on one card.
fn refuse_unsupported(config: &Config) -> Result<(), Error> {
    let annotation = |key: &str| config.annotations.get(key).map(String::as_str);
    let feature = if annotation("vpc.amazonaws.com/pod-eni").is_some() {
        "security groups of its own"
    } else if annotation("k8s.amazonaws.com/nicConfig") == Some("multi-nic-attachment") {
        "an interface on each card"
    } else {
        return Ok(());
    };
    let cause = format!("the pod asks for {feature}, which eniac does not provide yet");
    Err(Error::new(Code::UnsupportedField, cause, "Run it on a node with aws-node."))
}

pub async fn del(config: &Config) -> Result<(), Error> {
    let target = Target::from_env(config).ok();
    let claim = target.as_ref().map_or_else(Target::sandbox_from_env, |target| Ok(target.claim.clone()))?;
    let node = Netlink::here()?;
    let mut link = None;
    if let Some(target) = &target {
        link = node.link(&target.veth).await?.filter(|link| link.belongs_to(&claim));
    }
    // The prefix may have changed since the ADD, or the runtime may have forgotten the pod's name.
    if link.is_none() {
        link = node.links().await?.into_iter().find(|link| link.belongs_to(&claim));
    }
    if let Some(link) = link {
        node.delete(&link).await?;
    }
    tell_agent(Request::Del { claim });
    Ok(())
}

pub async fn check(config: &Config) -> Result<(), Error> {
    let target = Target::from_env(config)?;
    let Some(address) = config.previous.as_ref().and_then(|result| output::addresses_in(result).pop()) else {
        let fix = "The runtime must pass the result of the ADD as prevResult.";
        return Err(Error::new(Code::InvalidConfig, "CHECK was given no address to check", fix));
    };
    let failed = |fault| {
        Error::new(
            Code::CheckFailed,
            format!("the pod at {address} is not as it was added: {fault}"),
            "Restart the pod.",
        )
    };
    if let Some(fault) = Wiring::open(&target)?.fault(address).await? {
        return Err(failed(fault));
    }
    // A pod works while the agent is down or starting, so only a contradiction counts.
    match Client::connect().and_then(|agent| agent.ask(Request::Check { claim: target.claim }, PROMPT)) {
        Ok(Response::Done) => Err(failed("the agent has no address for it")),
        Ok(Response::Address(leased)) if leased != address => {
            Err(failed("the agent has another address for it"))
        }
        _ => Ok(()),
    }
}

pub async fn gc(config: &Config) -> Result<(), Error> {
    let valid = config.valid_attachments()?;
    let node = Netlink::here()?;
    let mut outcome = Ok(());
    for link in node.links().await? {
        if link.claim.is_some() && !valid.iter().any(|claim| link.belongs_to(claim)) {
            outcome = outcome.and(node.delete(&link).await);
        }
    }
    tell_agent(Request::Collect);
    outcome
}

pub fn status() -> Result<(), Error> {
    match Client::connect().and_then(|agent| agent.ask(Request::Ready, PROMPT)) {
        Ok(Response::Refused(problem)) | Err(problem) => Err(Error { code: Code::NotAvailable, problem }),
        Ok(_) => Ok(()),
    }
}

/// An agent that misses this finds the veth gone, and frees the address by itself.
fn tell_agent(request: Request) {
    let _ = Client::connect().and_then(|agent| agent.ask(request, PROMPT));
}

fn address_in(response: Result<Response, Problem>) -> Result<Ipv4Addr, Problem> {
    match response? {
        Response::Address(address) => Ok(address),
        Response::Refused(problem) => Err(problem),
        other => Err(Problem::new(
            format!("the agent answered {other:?}"),
            "Restart it, so that it installs its own plugin.",
        )),
    }
}

fn try_later(problem: Problem) -> Error {
    Error { code: Code::TryAgainLater, problem }
}
