//! A lab of the simulator, driven through its command line and removed when dropped.

use std::collections::BTreeMap;
use std::env;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::probe;
use crate::process::{self, Background, Run};

pub struct Lab<'a> {
    sim: &'a Path,
    name: String,
    removed: bool,
}

#[derive(Deserialize)]
pub struct State {
    pub interfaces: Vec<Interface>,
    pub dropped: Dropped,
    /// Each node's agent's pid, while it runs.
    pub agents: BTreeMap<String, Option<u32>>,
}

#[derive(Deserialize)]
pub struct Interface {
    // A detached interface has no place, and an efa-only one no address.
    pub card: Option<u32>,
    pub device: Option<u32>,
    pub subnet: Option<String>,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
}

#[derive(Deserialize)]
pub struct Dropped {
    pub source_check: u64,
}

impl<'a> Lab<'a> {
    pub fn up(sim: &'a Path, scenario: &Path) -> Result<Self> {
        // Made first, because a failed `up` leaves its lab behind.
        let lab = Self { sim, name: format!("demo{}", std::process::id()), removed: false };
        lab.sim(&["up"]).arg(scenario).read()?;
        Ok(lab)
    }

    pub fn down(&mut self) -> Result<()> {
        self.removed = true;
        // In a process group of its own, a second Ctrl-C cannot cut it short.
        let removal = self.sim(&["down"]).process_group(0).read();
        removal.map(drop).with_context(|| format!("the lab {} may be left behind", self.name))
    }

    /// Returns the pod's address.
    pub fn add_pod(&self, pod: &str) -> Result<IpAddr> {
        let text = self.sim(&["pod", "add"]).arg(pod).read()?;
        let address = |result: Value| result["ips"][0]["address"].as_str()?.split('/').next()?.parse().ok();
        let address = serde_json::from_str(&text).ok().and_then(address);
        address.with_context(|| format!("the CNI result for {pod} holds no address: {text}"))
    }

    pub fn state(&self) -> Result<State> {
        serde_json::from_str(&self.sim(&["state"]).read()?).context("cannot read the simulator's state")
    }

    /// A command on `host`, to which the caller adds the program and its arguments.
    pub fn exec(&self, host: &str) -> Command {
        let mut command = self.sim(&["exec"]);
        command.args([host, "--"]);
        command
    }

    /// Starts [`probe::reflect`] on `host`, and waits until it listens.
    pub fn reflect(&self, host: &str, address: SocketAddr, connections: usize) -> Result<Background> {
        let mut server = self
            .exec(host)
            .arg(env::current_exe()?)
            .args(["reflect", &address.to_string(), &connections.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .background()?;
        let mut line = String::new();
        BufReader::new(server.0.stdout.take().context("the listener has no output")?).read_line(&mut line)?;
        ensure!(line.trim() == probe::READY, "the listener on {host} did not start");
        Ok(server)
    }

    /// The source address that the listener at `address` sees when `pod` connects.
    pub fn seen_as(&self, pod: &str, address: SocketAddr) -> Result<IpAddr> {
        let answer = process::command("ip")
            .args(["netns", "exec", &format!("{}-{pod}", self.name)])
            .arg(env::current_exe()?)
            .args(["ask", &address.to_string()])
            .read()?;
        answer.trim().parse().with_context(|| format!("{address} answered {answer:?}, not an address"))
    }

    fn sim(&self, subcommand: &[&str]) -> Command {
        let mut command = process::command(self.sim);
        command.args(subcommand).arg(&self.name);
        command
    }
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        if !self.removed
            && let Err(error) = self.down()
        {
            eprintln!("error: {error:#}");
        }
    }
}
