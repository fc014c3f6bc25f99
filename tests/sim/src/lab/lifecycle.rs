//! `up`, `down` and `state`.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cgroups;
use super::{Config, LABS, Lab, Recipe, manifests};
use crate::cloud::Cloud;
use crate::os::process::{Process, log_tail, spawn_detached};
use crate::os::{allow_missing, names_in, write_atomically};
use crate::server::control::{self, Request};

/// Long enough for a large lab on an emulated machine.
const BUILD_TIMEOUT: Duration = Duration::from_secs(600);

/// Builds the lab, without agents. If that fails, nothing of it stays.
pub fn up(lab: &Lab, file: &Path, env: Vec<(String, String)>, faults: Vec<(String, String)>) -> Result<()> {
    let scenario = fs::read_to_string(file)
        .with_context(|| format!("cannot read the scenario {}; give a TOML file in UTF-8", file.display()))?;
    let config =
        Config::new(Recipe { scenario, env, faults }).with_context(|| format!("in {}", file.display()))?;
    let cloud = config.launch()?;

    fs::create_dir_all(LABS).with_context(|| format!("cannot make {LABS}"))?;
    match fs::create_dir(&lab.folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("lab {0} exists; run `eniac-sim down {0}` first, or choose another name", lab.name)
        }
        made => made.with_context(|| format!("cannot make {}", lab.folder.display()))?,
    }
    build(lab, &config, &cloud).inspect_err(|_| {
        if let Err(error) = down(lab) {
            eprintln!("eniac-sim: {error:#}");
        }
    })
}

fn build(lab: &Lab, config: &Config, cloud: &Cloud) -> Result<()> {
    write_atomically(&lab.recipe_file(), &serde_json::to_string(&config.recipe)?)?;
    for (node, instance) in lab.nodes(config).zip(&cloud.instances) {
        node.create_folders()?;
        manifests::write_cluster(&node, cloud, instance)?;
    }
    let mut command = Command::new(env::current_exe()?);
    let mut server =
        spawn_detached(command.args(["serve", &lab.name]), &lab.server_log(), &lab.server_record())?;
    let deadline = Instant::now() + BUILD_TIMEOUT;
    while !lab.socket().exists() {
        ensure!(server.try_wait()?.is_none(), "cannot build the lab:\n{}", log_tail(&lab.server_log(), 0));
        ensure!(
            Instant::now() < deadline,
            "the lab was not built in {BUILD_TIMEOUT:?}; is the machine overloaded?"
        );
        sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Carries on past a failure. The folder goes last, and only if all else went, so that it can be run again.
pub fn down(lab: &Lab) -> Result<()> {
    let mut results = Vec::new();
    for name in names_in(&lab.processes()) {
        let process = Process::recorded(&lab.processes().join(name));
        let others = process.filter(|process| u32::try_from(process.pid) != Ok(std::process::id()));
        results.extend(others.map(|process| process.end(Signal::SIGKILL)));
    }
    results.push(cgroups::remove(lab));
    results.extend(lab.namespaces().iter().map(|namespace| lab.remove_namespace(namespace)));
    let failures: Vec<_> =
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(
        failures.is_empty(),
        "lab {} is not all gone; run `down` again:\n{}",
        lab.name,
        failures.join("\n")
    );
    allow_missing(fs::remove_dir_all(&lab.folder))
        .with_context(|| format!("cannot remove {}", lab.folder.display()))
}

pub fn state(lab: &Lab) -> Result<Value> {
    let mut state = control::ask(lab, &Request::State)?;
    for node in lab.nodes(&lab.config()?) {
        state["manifests"][node.name()] = json!(node.manifests());
        state["cni_configs"][node.name()] = json!(node.cni_configs());
        state["logs"][node.name()] = json!(node.agent_log());
        state["state_dirs"][node.name()] = json!(node.state_folder());
        state["sysfs"][node.name()] = json!(lab.sysfs(node.name()));
        state["agents"][node.name()] = json!(Process::recorded(&node.agent_record()).map(|agent| agent.pid));
    }
    Ok(state)
}
