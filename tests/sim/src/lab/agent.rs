//! Starting and ending the nodes' agents.

use std::fs;
use std::io::{Read, Seek};
use std::process::Stdio;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::signal::Signal;
use serde::Deserialize;

use super::{Config, Lab, Node, sibling};
use crate::os::process::{Process, log_tail, spawn_detached};

/// The part of `eniac status --json` that tells whether a pod can be served.
#[derive(Deserialize)]
struct Status {
    ready: bool,
    #[serde(default)]
    problems: Vec<Problem>,
}

#[derive(Deserialize)]
struct Problem {
    cause: String,
    fix: String,
}

/// Starts the agent of one node or of all, and waits until each is ready. One that is not stays running.
pub fn start(lab: &Lab, node: Option<&str>, env: &[(String, String)], timeout: Duration) -> Result<()> {
    let config = lab.config()?;
    let nodes = chosen(lab, &config, node)?;
    let failures: Vec<_> = thread::scope(|scope| {
        let starts: Vec<_> =
            nodes.iter().map(|node| scope.spawn(move || start_one(node, env, timeout))).collect();
        let results =
            starts.into_iter().map(|start| start.join().unwrap_or_else(|_| Err(anyhow!("a start panicked"))));
        results.filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// An agent that is not running is no failure.
pub fn end(lab: &Lab, node: Option<&str>, signal: Signal) -> Result<()> {
    let config = lab.config()?;
    let nodes = chosen(lab, &config, node)?;
    nodes
        .iter()
        .filter_map(|node| Process::recorded(&node.agent_record()))
        .try_for_each(|agent| agent.end(signal))
}

pub(super) fn chosen<'a>(lab: &'a Lab, config: &'a Config, name: Option<&str>) -> Result<Vec<Node<'a>>> {
    Ok(if name.is_some() { vec![lab.node(config, name)?] } else { lab.nodes(config).collect() })
}

fn start_one(node: &Node, env: &[(String, String)], timeout: Duration) -> Result<()> {
    let (name, log) = (node.name(), node.agent_log());
    if let Some(agent) = Process::recorded(&node.agent_record()) {
        bail!("the agent of {name} is already running, as process {}; stop it first", agent.pid);
    }
    let log_start = fs::metadata(&log).map_or(0, |log| log.len());
    let mut command = node.command(sibling("eniac")?)?;
    command.arg("run").arg("--manifests").arg(node.manifests()).envs(env.iter().cloned());
    node.enter()?;
    let mut agent = spawn_detached(&mut command, &log, &node.agent_record())?;

    let deadline = Instant::now() + timeout;
    let mut last = Err("`eniac status --json` did not answer".to_owned());
    loop {
        let mut exited = None;
        let answer = ask_status(node, env, || {
            exited = agent.try_wait().ok().flatten();
            exited.is_some() || Instant::now() >= deadline
        })?;
        if let Some(status) = exited.or(agent.try_wait()?) {
            bail!("the agent of {name} exited ({status}):\n{}", log_tail(&log, log_start));
        }
        last = answer.unwrap_or(last);
        if last.as_ref().is_ok_and(|status| status.ready) {
            return Ok(());
        }
        if Instant::now() >= deadline {
            break;
        }
        sleep(Duration::from_millis(50));
    }
    let reasons = match last {
        Ok(Status { problems, .. }) if !problems.is_empty() => problems
            .iter()
            .map(|p| format!("cause: {}\nfix: {}", p.cause, p.fix))
            .collect::<Vec<_>>()
            .join("\n"),
        Ok(_) => format!("it names no problem, so try a longer --timeout\n{}", log_tail(&log, log_start)),
        Err(failure) => format!("{failure}\n{}", log_tail(&log, log_start)),
    };
    bail!("the agent of {name} is not ready after {timeout:?} (its log is {}):\n{reasons}", log.display())
}

/// The status, or why there is none. None if `give_up` said so first.
fn ask_status(
    node: &Node,
    env: &[(String, String)],
    mut give_up: impl FnMut() -> bool,
) -> Result<Option<Result<Status, String>>> {
    // Files, unlike pipes, never fill up and stall a program that is only being polled.
    let mut outputs = [tempfile::tempfile_in(node.lab.folder())?, tempfile::tempfile_in(node.lab.folder())?];
    let mut command = node.command(sibling("eniac")?)?;
    command.args(["status", "--json"]).envs(env.iter().cloned()).stdin(Stdio::null());
    let mut child = command.stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?).spawn()?;
    let exit = loop {
        if let Some(exit) = child.try_wait()? {
            break exit;
        }
        if give_up() {
            child.kill()?;
            child.wait()?;
            return Ok(None);
        }
        sleep(Duration::from_millis(5));
    };
    let (output, mut bytes) = (&mut outputs[usize::from(!exit.success())], Vec::new());
    output.rewind()?;
    output.read_to_end(&mut bytes)?;
    Ok(Some(if exit.success() {
        serde_json::from_slice(&bytes)
            .map_err(|error| format!("`eniac status --json` is unreadable: {error}"))
    } else {
        Err(format!("`eniac status --json` failed: {}", String::from_utf8_lossy(&bytes).trim()))
    }))
}
