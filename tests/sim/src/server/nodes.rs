//! What the server keeps alive for each node: its mounts, and EC2 and IMDS on its loopback.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::world::World;
use super::{EC2_ADDRESS, IMDS_ADDRESS, http};
use crate::lab::{Config, Lab, Node};
use crate::os::allow_missing;
use crate::os::mounts::{self, Backing};

pub struct Nodes {
    lab: Lab,
    config: Config,
    world: Arc<World>,
    runtime: Handle,
    /// By the instance's index in the cloud.
    booted: Mutex<BTreeMap<usize, Booted>>,
}

/// Dropping it ends both.
struct Booted {
    /// A descriptor keeps the namespace alive, so a crash leaves no mount behind on the host.
    _mounts: File,
    _services: JoinSet<std::io::Result<()>>,
}

impl Nodes {
    pub fn boot(lab: Lab, config: Config, world: Arc<World>, runtime: Handle) -> Result<Self> {
        let mut nodes = Self { lab, config, world, runtime, booted: Mutex::default() };
        let all = nodes.lab.nodes(&nodes.config).enumerate();
        let booted =
            all.map(|(index, node)| Ok((index, nodes.boot_one(index, &node)?))).collect::<Result<_>>()?;
        nodes.booted = Mutex::new(booted);
        Ok(nodes)
    }

    /// New namespaces, rather than cleaned ones, so that no kind of kernel state can be overlooked.
    pub fn reboot(&self, name: &str) -> Result<()> {
        let found = self.lab.nodes(&self.config).enumerate().find(|(_, node)| node.name() == name);
        let (index, node) = found.with_context(|| format!("there is no node {name}"))?;
        let mut booted = self.booted.lock().unwrap_or_else(PoisonError::into_inner);
        allow_missing(fs::remove_file(node.mounts_link()))?;
        booted.remove(&index);
        self.world.rewire(name)?;
        booted.insert(index, self.boot_one(index, &node)?);
        Ok(())
    }

    fn boot_one(&self, index: usize, node: &Node) -> Result<Booted> {
        let backing =
            Backing { lab: self.lab.folder(), state: &node.state_folder(), logs: &node.log_folder() };
        let mounts = mounts::create(&node.network(), &backing)?;
        symlink(format!("/proc/{}/fd/{}", std::process::id(), mounts.as_raw_fd()), node.mounts_link())?;

        let _context = self.runtime.enter();
        let mut services = JoinSet::new();
        for (address, router) in [
            (EC2_ADDRESS, http::ec2(self.world.clone())),
            (IMDS_ADDRESS, http::imds(self.world.clone(), index)),
        ] {
            let listener = tokio::net::TcpListener::from_std(listen(node, address)?)?;
            services.spawn(axum::serve(listener, router).into_future());
        }
        Ok(Booted { _mounts: mounts, _services: services })
    }
}

fn listen(node: &Node, address: SocketAddrV4) -> Result<TcpListener> {
    node.network().within(|| {
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    })
}
