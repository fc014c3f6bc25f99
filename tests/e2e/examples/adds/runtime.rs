//! Calls plugins as a container runtime does, with a stopwatch. Runs in a node's namespaces.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use eniac_e2e::program;
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

const REFERENCE_PLUGINS: &str = "/usr/lib/cni";

/// A network namespace, which lasts as long as this does.
struct Sandbox {
    number: usize,
    namespace: File,
}

fn sandboxes(count: usize) -> Vec<Sandbox> {
    let make = |number| {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        Sandbox { number, namespace: File::open("/proc/thread-self/ns/net").unwrap() }
    };
    thread::spawn(move || (0..count).map(make).collect()).join().unwrap()
}

struct Plugin {
    program: PathBuf,
    config: String,
}

struct Add {
    start: Instant,
    end: Instant,
    /// The pod's address, or what the plugin said instead.
    outcome: Result<String, String>,
}

impl Plugin {
    /// With the config that the agent installed, but without the plugins chained after it.
    fn eniac(conflist: &Path) -> Self {
        let list: Value = serde_json::from_slice(&fs::read(conflist).unwrap()).unwrap();
        let mut config = list["plugins"][0].clone();
        for key in ["cniVersion", "name"] {
            config[key] = list[key].clone();
        }
        Self { program: program("eniac-cni"), config: config.to_string() }
    }

    fn ptp(data: &Path) -> Self {
        let ipam = json!({
            "type": "host-local", "subnet": "192.168.0.0/24", "routes": [{ "dst": "0.0.0.0/0" }], "dataDir": data,
        });
        let config =
            json!({ "cniVersion": "1.0.0", "name": "reference", "type": "ptp", "mtu": 9001, "ipam": ipam });
        Self { program: Path::new(REFERENCE_PLUGINS).join("ptp"), config: config.to_string() }
    }

    fn add(&self, sandbox: &Sandbox) -> Add {
        let Sandbox { number, namespace } = sandbox;
        let mut command = Command::new(&self.program);
        command
            .env("CNI_COMMAND", "ADD")
            .env("CNI_CONTAINERID", format!("{number:064x}"))
            .env("CNI_NETNS", format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd()))
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod{number}"))
            .env("CNI_PATH", REFERENCE_PLUGINS)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());

        let start = Instant::now();
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(self.config.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let end = Instant::now();

        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let address = result["ips"][0]["address"].as_str().filter(|_| output.status.success());
        let outcome = address.map(String::from).ok_or_else(|| String::from_utf8_lossy(&output.stdout).into());
        Add { start, end, outcome }
    }
}

fn median_ms(adds: &[Add]) -> f64 {
    let mut times: Vec<_> = adds.iter().map(|add| add.end - add.start).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

pub fn burst(conflist: &Path, count: usize) -> Value {
    let (plugin, sandboxes, gate) = (Plugin::eniac(conflist), sandboxes(count), Barrier::new(count));
    let add = |sandbox| {
        gate.wait();
        plugin.add(sandbox)
    };
    let adds: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = sandboxes.iter().map(|sandbox| scope.spawn(move || add(sandbox))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (first, last) = (adds.iter().map(|add| add.start).min(), adds.iter().map(|add| add.end).max());
    adds.iter()
        .filter_map(|add| add.outcome.as_ref().err())
        .for_each(|error| eprintln!("an ADD failed: {error}"));
    // An address that is given twice counts as a failure too.
    let addresses: BTreeSet<_> = adds.iter().filter_map(|add| add.outcome.as_ref().ok()).collect();
    json!({
        "burst_seconds": (last.unwrap() - first.unwrap()).as_secs_f64(),
        "burst_failed_adds": count - addresses.len(),
        "burst_median_ms": median_ms(&adds),
    })
}

/// The plugins take turns, so that a busy moment or a growing node costs both the same.
pub fn alternate(conflist: &Path, data: &Path, rounds: usize) -> Value {
    let plugins = [Plugin::eniac(conflist), Plugin::ptp(data)];
    let sandboxes = sandboxes(2 * (rounds + 1));
    let mut adds = [Vec::new(), Vec::new()];
    for sandbox in &sandboxes {
        let turn = sandbox.number % 2;
        let add = plugins[turn].add(sandbox);
        if let Err(error) = &add.outcome {
            panic!("{} failed: {error}", plugins[turn].program.display());
        }
        adds[turn].push(add);
    }
    // The first of each reads its binary from disk.
    let [eniac, ptp] = adds.map(|adds| median_ms(&adds[1..]));
    json!({ "add_vs_ptp": eniac / ptp, "add_ms": eniac, "ptp_ms": ptp })
}
