//! A lab on disk, and the commands that act on it.

pub mod agent;
mod branches;
pub mod cluster;
mod cni;
pub mod exec;
pub mod lifecycle;
mod manifests;
mod node;
pub mod pod;
pub mod reboot;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
pub use cni::Outcome;
pub use node::Node;
use serde::{Deserialize, Serialize};

use crate::cloud::Cloud;
use crate::os::netns::Netns;
use crate::os::process::Process;
use crate::os::{allow_missing, names_in};
use crate::scenario::{Scenario, check_name};

const LABS: &str = "/run/eniac-sim";

#[derive(Clone, Debug)]
pub struct Lab {
    name: String,
    folder: PathBuf,
}

/// What `up` was given, as it is kept in the lab's folder.
#[derive(Deserialize, Serialize)]
pub struct Recipe {
    pub scenario: String,
    pub env: Vec<(String, String)>,
    pub faults: Vec<(String, String)>,
}

pub struct Config {
    scenario: Scenario,
    recipe: Recipe,
}

impl Config {
    fn new(recipe: Recipe) -> Result<Self> {
        Ok(Self { scenario: Scenario::parse_with(&recipe.scenario, &recipe.env)?, recipe })
    }

    /// The cloud as the lab starts. Faults hold only from after the launch.
    pub fn launch(&self) -> Result<Cloud> {
        let mut cloud = Cloud::launch(&self.scenario, Instant::now())?;
        self.recipe.faults.iter().try_for_each(|(name, value)| cloud.faults.set(name, value))?;
        Ok(cloud)
    }
}

impl Lab {
    pub fn named(name: &str) -> Result<Self> {
        check_name("lab", name)?;
        Ok(Self { name: name.into(), folder: Path::new(LABS).join(name) })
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

    /// What the node's agent reads in place of /sys.
    pub fn sysfs(&self, node: &str) -> PathBuf {
        self.node_folder(node).join("sysfs")
    }

    fn recipe_file(&self) -> PathBuf {
        self.folder.join("lab.json")
    }

    /// Holds a record of every process that the lab started. `down` ends these and no others.
    fn processes(&self) -> PathBuf {
        self.folder.join("processes")
    }

    fn server_record(&self) -> PathBuf {
        self.processes().join("server")
    }

    /// Holds an empty file for every namespace that the lab made. Their names alone would not do,
    /// since lab `a` and lab `a-b` share a prefix.
    fn claims(&self) -> PathBuf {
        self.folder.join("namespaces")
    }

    pub fn config(&self) -> Result<Config> {
        self.check_exists()?;
        let file = self.recipe_file();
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

    pub fn nodes<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Node<'a>> {
        config.scenario.nodes.iter().map(move |spec| Node { lab: self, config, spec })
    }

    /// The named node, or else the first.
    fn node<'a>(&'a self, config: &'a Config, name: Option<&str>) -> Result<Node<'a>> {
        self.nodes(config).find(|node| name.is_none_or(|name| name == node.name())).with_context(|| {
            let known: Vec<_> = self.nodes(config).map(|node| node.name()).collect();
            format!(
                "lab {} has no node {}; use one of {}",
                self.name,
                name.unwrap_or_default(),
                known.join(", ")
            )
        })
    }

    pub fn namespace(&self, name: &str) -> Netns {
        Netns(format!("{}-{name}", self.name))
    }

    fn owns(&self, namespace: &Netns) -> bool {
        self.claims().join(&namespace.0).exists()
    }

    /// Makes the namespace, unless this lab already has it.
    pub fn create_namespace(&self, name: &str) -> Result<Netns> {
        let namespace = self.namespace(name);
        if namespace.exists() {
            ensure!(
                self.owns(&namespace),
                "the network namespace {} exists and is not this lab's; choose another name",
                namespace.0
            );
        } else {
            // Claimed first, so that `down` finds it after a crash at any point.
            fs::create_dir_all(self.claims())?;
            fs::write(self.claims().join(&namespace.0), "")?;
            namespace.create()?;
        }
        Ok(namespace)
    }

    /// Gives the calling thread's namespace a name, in place of any that this lab had under it.
    fn adopt_namespace(&self, name: &str) -> Result<()> {
        let namespace = self.namespace(name);
        let scenario = self.config()?.scenario;
        let mut machines =
            scenario.nodes.iter().map(|it| &it.name).chain(scenario.hosts.iter().map(|it| &it.name));
        ensure!(
            !machines.any(|it| it == name) && (self.owns(&namespace) || !namespace.exists()),
            "the network namespace {} is taken; choose another name",
            namespace.0
        );
        self.remove_namespace(&namespace)?;
        fs::write(self.claims().join(&namespace.0), "")?;
        namespace.attach()
    }

    fn remove_namespace(&self, namespace: &Netns) -> Result<()> {
        if self.owns(namespace) {
            namespace.remove()?;
            allow_missing(fs::remove_file(self.claims().join(&namespace.0)))?;
        }
        Ok(())
    }

    fn namespaces(&self) -> Vec<Netns> {
        names_in(&self.claims()).into_iter().map(Netns).collect()
    }
}

/// The folder of this program, where `eniac` and `eniac-cni` are too.
fn program_folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    Ok(program.parent().unwrap_or(Path::new("/")).into())
}

fn program_path() -> Result<String> {
    Ok(format!("{}:{}", program_folder()?.display(), crate::os::tools::search_path()))
}

fn sibling(name: &str) -> Result<PathBuf> {
    let path = program_folder()?.join(name);
    ensure!(path.is_file(), "{} is missing; `cargo xtask build` puts it beside eniac-sim", path.display());
    Ok(path)
}
