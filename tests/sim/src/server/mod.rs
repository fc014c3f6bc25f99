//! A lab's one long-lived process. It builds the lab, holds the nodes' mounts, and serves EC2 and IMDS.

pub mod control;
mod http;
mod world;

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use world::World;

use crate::lab::{Lab, Node};
use crate::os::mounts::{self, Backing};
use crate::vpc::Vpc;

pub const EC2_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8773);
pub const IMDS_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1338);

pub fn run(lab: &Lab) -> Result<()> {
    let config = lab.config()?;
    let cloud = config.launch()?;
    let vpc = Vpc::build(lab, &cloud)?;
    // From here on, no thread of this process is in the host's network.
    vpc.switch().enter()?;
    let world = Arc::new(World::new(cloud, vpc)?);

    let mut held_mounts = Vec::new();
    let mut services = Vec::new();
    for (instance, node) in lab.nodes(&config).enumerate() {
        held_mounts.push(hold_mounts(lab, &node)?);
        services.push((listen(&node, EC2_ADDRESS)?, http::ec2(world.clone())));
        services.push((listen(&node, IMDS_ADDRESS)?, http::imds(world.clone(), instance)));
    }

    // `up` takes the socket's appearance to mean that the lab is built, so it must be listening by then.
    let unannounced = lab.socket().with_extension("new");
    let commands = UnixListener::bind(&unannounced).context("cannot open the control socket")?;
    fs::rename(unannounced, lab.socket())?;
    let clock = world.clone();
    thread::spawn(move || clock.keep_time());
    thread::spawn(move || control::serve(&commands, &world));

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut servers = JoinSet::new();
        for (listener, router) in services {
            servers.spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, router).into_future());
        }
        while let Some(ended) = servers.join_next().await {
            ended??;
        }
        Ok(())
    })
}

/// A descriptor keeps the namespace alive, so a crash leaves no mount behind on the host.
fn hold_mounts(lab: &Lab, node: &Node) -> Result<File> {
    let backing = Backing { lab: lab.folder(), state: &node.state_folder(), logs: &node.log_folder() };
    let namespace = mounts::create(&node.network(), &backing)?;
    symlink(format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd()), node.mounts_link())?;
    Ok(namespace)
}

fn listen(node: &Node, address: SocketAddrV4) -> Result<TcpListener> {
    node.network().within(|| {
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    })
}
