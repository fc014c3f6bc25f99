//! Describes one node of a lab: its folders, its environment, and how to enter its namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Config, Lab, path_with_programs};
use crate::os::netns::Netns;
use crate::os::{mounts, on_new_thread};
use crate::scenario;

/// The address of EC2 on each node's loopback.
pub const EC2_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8773);
/// The address of IMDS on each node's loopback.
pub const IMDS_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1338);
/// The path of STS, which shares EC2's address.
pub const STS_PATH: &str = "/sts/";

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub(super) lab: &'a Lab,
    pub(super) config: &'a Config,
    pub(super) spec: &'a scenario::Node,
}

impl Lab {
    pub fn nodes<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Node<'a>> {
        config.scenario.nodes.iter().map(move |spec| Node { lab: self, config, spec })
    }

    /// The named node, or the first node if `name` is `None`.
    pub(super) fn node<'a>(&'a self, config: &'a Config, name: Option<&str>) -> Result<Node<'a>> {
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
}

impl<'a> Node<'a> {
    pub fn name(&self) -> &'a str {
        &self.spec.name
    }

    pub fn network(&self) -> Netns {
        self.lab.namespace(self.name())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.lab.node_folder(self.name()).join(name)
    }

    /// The folder that is mounted on the node's /var/lib/eniac.
    pub fn state_folder(&self) -> PathBuf {
        self.path("state")
    }

    /// The folder that is mounted on the node's /var/log.
    pub fn log_folder(&self) -> PathBuf {
        self.path("log")
    }

    /// A symlink to the file descriptor with which the lab's server keeps the node's mount namespace open.
    pub fn mounts_link(&self) -> PathBuf {
        self.path("mounts")
    }

    pub(super) fn manifests(&self) -> PathBuf {
        self.path("manifests")
    }

    pub(super) fn read_manifest(&self, stem: &str) -> Result<Value> {
        let file = self.manifests().join(format!("{stem}.yaml"));
        let read = || -> Result<Value> { Ok(serde_saphyr::from_slice(&fs::read(&file)?)?) };
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    pub(super) fn cni_bin_folder(&self) -> PathBuf {
        self.path("cni/bin")
    }

    pub(super) fn cni_config_folder(&self) -> PathBuf {
        self.path("cni/net.d")
    }

    pub(super) fn agent_log(&self) -> PathBuf {
        self.path("agent.log")
    }

    /// The file that identifies the process of the node's agent.
    pub(super) fn agent_record(&self) -> PathBuf {
        self.lab.processes().join(format!("agent-{}", self.name()))
    }

    pub(super) fn create_folders(&self) -> Result<()> {
        [
            self.state_folder(),
            self.log_folder(),
            self.manifests(),
            self.cni_bin_folder(),
            self.cni_config_folder(),
        ]
        .iter()
        .try_for_each(|path| {
            fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))
        })
    }

    /// Builds a command with the node's environment. It inherits only PATH, so the caller's AWS settings
    /// cannot leak in.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", path_with_programs()?)
            .env("AWS_ENDPOINT_URL_EC2", format!("http://{EC2_ADDRESS}"))
            .env("AWS_ENDPOINT_URL_STS", format!("http://{EC2_ADDRESS}{STS_PATH}"))
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{IMDS_ADDRESS}"))
            .env("AWS_ACCESS_KEY_ID", "simulated")
            .env("AWS_SECRET_ACCESS_KEY", "simulated")
            .env("MY_NODE_NAME", self.name())
            .env("HOST_CNI_BIN_PATH", self.cni_bin_folder())
            .env("HOST_CNI_CONFDIR_PATH", self.cni_config_folder())
            .env("ENIAC_SYSFS", self.lab.sysfs(self.name()))
            .env("ENIAC_DRIVER_COUNTERS", self.lab.drivers(self.name()).join("ena"))
            .env("ENIAC_NVIDIA_PROCFS", self.lab.drivers(self.name()).join("nvidia"))
            .env("ENIAC_POD_RESOURCES_SOCKET", self.lab.pod_resources_socket(self.name()))
            .envs(&self.spec.env)
            .envs(self.config.up_args.env.iter().cloned());
        Ok(command)
    }

    /// Moves the calling thread permanently into the node's network and mount namespaces.
    pub(super) fn enter(&self) -> Result<()> {
        // The symlink contains the server's process ID, which another process may reuse after the server
        // exits.
        self.lab.check_running()?;
        let namespace = File::open(self.mounts_link())
            .with_context(|| format!("node {} is not built yet; wait for `up` to return", self.name()))?;
        self.network().enter()?;
        mounts::enter(&namespace)
    }

    /// Runs `work` in the node's namespaces, on a new thread.
    pub(super) fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            self.enter()?;
            work()
        })
    }
}
