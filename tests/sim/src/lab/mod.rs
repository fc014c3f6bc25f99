//! Manages a lab's files and network namespaces. The submodules implement the commands that act on a lab.

pub mod agent;
mod branches;
mod cgroups;
pub mod cluster;
mod cni;
pub mod control;
pub mod exec;
pub mod lifecycle;
mod manifests;
mod node;
pub mod pod;
pub mod reboot;
pub mod sandbox;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
pub use cni::CniOutcome;
pub use node::{EC2_ADDRESS, IMDS_ADDRESS, Node, STS_PATH};
use serde::{Deserialize, Serialize};

use crate::cloud::Cloud;
use crate::ec2;
use crate::os::netns::Netns;
use crate::os::process::Process;
use crate::os::{file_names_in, ignore_not_found};
use crate::scenario::{Scenario, check_name};

const LABS_FOLDER: &str = "/run/eniac-sim";

#[derive(Clone, Debug)]
pub struct Lab {
    name: String,
    folder: PathBuf,
}

/// The arguments of `up`, which are saved in the lab's folder for the server and later commands.
#[derive(Deserialize, Serialize)]
pub struct UpArgs {
    /// The text of the scenario file.
    pub scenario: String,
    pub env: Vec<(String, String)>,
    pub faults: Vec<(String, String)>,
}

/// The arguments of `up`, with the scenario parsed.
pub struct Config {
    scenario: Scenario,
    up_args: UpArgs,
}

impl Config {
    fn new(up_args: UpArgs) -> Result<Self> {
        Ok(Self { scenario: Scenario::parse_with(&up_args.scenario, &up_args.env)?, up_args })
    }

    /// Builds the lab's initial cloud. The faults are set after the launch, so they do not affect it.
    pub fn launch(&self) -> Result<Cloud> {
        let mut cloud = Cloud::launch(&self.scenario, Instant::now())?;
        self.up_args
            .faults
            .iter()
            .try_for_each(|(name, value)| cloud.faults.set(name, value, &ec2::action_names()))?;
        Ok(cloud)
    }
}

impl Lab {
    pub fn named(name: &str) -> Result<Self> {
        check_name("lab", name)?;
        Ok(Self { name: name.into(), folder: Path::new(LABS_FOLDER).join(name) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join("control.sock")
    }

    pub fn server_log(&self) -> PathBuf {
        self.folder.join("server.log")
    }

    fn node_folder(&self, node: &str) -> PathBuf {
        self.folder.join("nodes").join(node)
    }

    /// The folder that the node's agent reads in place of /sys.
    pub fn sysfs(&self, node: &str) -> PathBuf {
        self.node_folder(node).join("sysfs")
    }

    /// The folder with the files that the node's agent reads in place of the ENA and NVIDIA drivers.
    pub fn drivers(&self, node: &str) -> PathBuf {
        self.node_folder(node).join("drivers")
    }

    pub fn pod_resources_listener(&self, node: &str) -> PathBuf {
        self.node_folder(node).join("listener.sock")
    }

    /// The agent's link to the listener. The fault `pod-resources=absent` removes it.
    pub fn pod_resources_socket(&self, node: &str) -> PathBuf {
        self.node_folder(node).join("kubelet.sock")
    }

    fn up_args_file(&self) -> PathBuf {
        self.folder.join("lab.json")
    }

    /// The folder with a record of every process that the lab started. `down` kills these processes and no
    /// others.
    fn processes(&self) -> PathBuf {
        self.folder.join("processes")
    }

    fn server_record(&self) -> PathBuf {
        self.processes().join("server")
    }

    /// The folder with an empty file for every network namespace that the lab created. Namespace names alone
    /// cannot identify the owner, because the labs `a` and `a-b` share a prefix.
    fn namespace_records(&self) -> PathBuf {
        self.folder.join("namespaces")
    }

    pub fn config(&self) -> Result<Config> {
        self.check_exists()?;
        let file = self.up_args_file();
        let read = || -> Result<Config> { Config::new(serde_json::from_slice(&fs::read(&file)?)?) };
        read().with_context(|| format!("cannot read {}; take the lab down and up again", file.display()))
    }

    fn check_exists(&self) -> Result<()> {
        ensure!(
            self.folder.exists(),
            "there is no lab {0}; start it with `eniac-sim up {0} FILE`",
            self.name
        );
        Ok(())
    }

    pub fn check_running(&self) -> Result<()> {
        self.check_exists()?;
        ensure!(
            Process::recorded(&self.server_record()).is_some(),
            "the server of lab {0} has died (see {1}); run `eniac-sim down {0}`, then `up` again",
            self.name,
            self.server_log().display()
        );
        Ok(())
    }

    pub fn namespace(&self, name: &str) -> Netns {
        Netns(format!("{}-{name}", self.name))
    }

    fn owns(&self, namespace: &Netns) -> bool {
        self.namespace_records().join(&namespace.0).exists()
    }

    /// Creates the namespace, unless this lab already has it.
    pub fn create_namespace(&self, name: &str) -> Result<Netns> {
        let namespace = self.namespace(name);
        if namespace.exists() {
            ensure!(
                self.owns(&namespace),
                "the network namespace {} exists and is not this lab's; choose another name",
                namespace.0
            );
        } else {
            // Record the namespace before creating it, so that `down` finds it after a crash at any point.
            fs::create_dir_all(self.namespace_records())?;
            fs::write(self.namespace_records().join(&namespace.0), "")?;
            namespace.create()?;
        }
        Ok(namespace)
    }

    /// Names the calling thread's network namespace, replacing any namespace of this lab that had the name.
    fn adopt_namespace(&self, name: &str) -> Result<()> {
        let namespace = self.namespace(name);
        let scenario = self.config()?.scenario;
        let mut machines =
            scenario.nodes.iter().map(|node| &node.name).chain(scenario.hosts.iter().map(|host| &host.name));
        ensure!(
            !machines.any(|machine| machine == name) && (self.owns(&namespace) || !namespace.exists()),
            "the network namespace {} is taken; choose another name",
            namespace.0
        );
        self.remove_namespace(&namespace)?;
        fs::write(self.namespace_records().join(&namespace.0), "")?;
        namespace.attach()
    }

    fn remove_namespace(&self, namespace: &Netns) -> Result<()> {
        if self.owns(namespace) {
            namespace.remove()?;
            ignore_not_found(fs::remove_file(self.namespace_records().join(&namespace.0)))?;
        }
        Ok(())
    }

    fn namespaces(&self) -> Vec<Netns> {
        file_names_in(&self.namespace_records()).into_iter().map(Netns).collect()
    }
}

/// The folder of this executable, which also holds `eniac` and `eniac-cni`.
fn program_folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    Ok(program.parent().unwrap_or(Path::new("/")).into())
}

/// A PATH that finds `eniac` and `eniac-cni` first.
fn path_with_programs() -> Result<String> {
    Ok(format!("{}:{}", program_folder()?.display(), crate::os::tools::search_path()))
}

fn sibling_program(name: &str) -> Result<PathBuf> {
    let path = program_folder()?.join(name);
    ensure!(path.is_file(), "{} is missing; `cargo xtask build` puts it beside eniac-sim", path.display());
    Ok(path)
}
