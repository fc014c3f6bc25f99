//! Implements the commands `up`, `down` and `state`, which build a lab, remove it, and report on it.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::control::{self, Request};
use super::{Config, LABS_FOLDER, Lab, UpArgs, cgroups, manifests};
use crate::cloud::Cloud;
use crate::os::process::{Process, log_tail, spawn_detached};
use crate::os::{file_names_in, ignore_not_found, write_atomically};

/// How long the lab's server may take to build the lab, even a large lab on an emulated machine.
const BUILD_TIMEOUT: Duration = Duration::from_secs(600);

/// Builds the lab without starting its agents. If the build fails, the partial lab is removed.
pub fn up(lab: &Lab, file: &Path, env: Vec<(String, String)>, faults: Vec<(String, String)>) -> Result<()> {
    let scenario = fs::read_to_string(file)
        .with_context(|| format!("cannot read the scenario {}; give a TOML file in UTF-8", file.display()))?;
    let config =
        Config::new(UpArgs { scenario, env, faults }).with_context(|| format!("in {}", file.display()))?;
    let cloud = config.launch()?;

    fs::create_dir_all(LABS_FOLDER).with_context(|| format!("cannot make {LABS_FOLDER}"))?;
    match fs::create_dir(&lab.folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("lab {0} exists; run `eniac-sim down {0}` first, or choose another name", lab.name)
        }
        result => result.with_context(|| format!("cannot make {}", lab.folder.display()))?,
    }
    let result = build(lab, &config, &cloud);
    if result.is_err()
        && let Err(error) = down(lab)
    {
        eprintln!("eniac-sim: {error:#}");
    }
    result
}

fn build(lab: &Lab, config: &Config, cloud: &Cloud) -> Result<()> {
    write_atomically(&lab.up_args_file(), &serde_json::to_string(&config.up_args)?)?;
    for (node, instance) in lab.nodes(config).zip(&cloud.instances) {
        node.create_folders()?;
        manifests::write_node_and_eniconfigs(&node, cloud, instance)?;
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

/// Removes the lab, continuing after a failed step. The lab's folder is removed last, and only if every other
/// step succeeded, so that `down` can be run again.
pub fn down(lab: &Lab) -> Result<()> {
    let mut results = Vec::new();
    for name in file_names_in(&lab.processes()) {
        if let Some(process) = Process::recorded(&lab.processes().join(name))
            && u32::try_from(process.pid) != Ok(std::process::id())
        {
            results.push(process.stop(Signal::SIGKILL));
        }
    }
    results.push(cgroups::remove(lab));
    results.extend(lab.namespaces().iter().map(|namespace| lab.remove_namespace(namespace)));
    let failures: Vec<_> =
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(
        failures.is_empty(),
        "lab {} was not completely removed; run `down` again:\n{}",
        lab.name,
        failures.join("\n")
    );
    ignore_not_found(fs::remove_dir_all(&lab.folder))
        .with_context(|| format!("cannot remove {}", lab.folder.display()))
}

pub fn state(lab: &Lab) -> Result<Value> {
    let mut state = control::call(lab, &Request::State)?;
    for node in lab.nodes(&lab.config()?) {
        state["manifests"][node.name()] = json!(node.manifests());
        state["cni_configs"][node.name()] = json!(node.cni_config_folder());
        state["logs"][node.name()] = json!(node.agent_log());
        state["state_dirs"][node.name()] = json!(node.state_folder());
        state["sysfs"][node.name()] = json!(lab.sysfs(node.name()));
        state["drivers"][node.name()] = json!(lab.drivers(node.name()));
        state["agents"][node.name()] = json!(Process::recorded(&node.agent_record()).map(|agent| agent.pid));
    }
    Ok(state)
}
