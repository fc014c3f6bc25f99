//! Calls plugins as a container runtime does, and times the calls. The caller must be in a node's namespaces.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::thread;
use std::time::Instant;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::gettid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::stdout_of;
use crate::program;

const REFERENCE_PLUGINS: &str = "/usr/lib/cni";

/// A network namespace that exists until this value is dropped.
pub struct Sandbox {
    pub number: usize,
    namespace: File,
}

impl Sandbox {
    /// Moves the calling thread into the namespace permanently.
    pub fn join(&self) {
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

pub fn sandboxes(numbers: Range<usize>) -> Vec<Sandbox> {
    let make = |number| {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        Sandbox { number, namespace: File::open("/proc/thread-self/ns/net").unwrap() }
    };
    thread::spawn(move || numbers.map(make).collect()).join().unwrap()
}

/// Moves the calling thread into the namespaces of a process.
pub fn join_namespaces(process: u64) {
    unshare(CloneFlags::CLONE_FS).unwrap();
    let open = |kind| File::open(format!("/proc/{process}/ns/{kind}")).unwrap();
    let mounts = open("mnt");
    let network = open("net");
    setns(mounts, CloneFlags::CLONE_NEWNS).unwrap();
    setns(network, CloneFlags::CLONE_NEWNET).unwrap();
}

pub struct Plugin {
    pub program: PathBuf,
    config: String,
}

pub struct Add {
    pub start: Instant,
    pub end: Instant,
    /// The pod's address, or the plugin's output if the ADD failed.
    pub outcome: Result<String, String>,
}

impl Plugin {
    /// The first plugin of the config that the agent installed, without the plugins chained after it.
    pub fn installed(conflist: &Path) -> Self {
        let list: Value = serde_json::from_slice(&fs::read(conflist).unwrap()).unwrap();
        let mut config = list["plugins"][0].clone();
        for key in ["cniVersion", "name"] {
            config[key] = list[key].clone();
        }
        // containerd passes the pod's annotations in this way.
        config["runtimeConfig"] = json!({ "io.kubernetes.cri.pod-annotations": {} });
        let programs = conflist.parent().unwrap().with_file_name("bin");
        Self { program: programs.join(config["type"].as_str().unwrap()), config: config.to_string() }
    }

    /// The reference plugin `ptp` with `host-local`, which keeps its addresses in the folder `data`.
    pub fn ptp(data: &Path) -> Self {
        let ipam = json!({
            "type": "host-local", "subnet": "192.168.0.0/24", "routes": [{ "dst": "0.0.0.0/0" }], "dataDir": data,
        });
        let config =
            json!({ "cniVersion": "1.0.0", "name": "reference", "type": "ptp", "mtu": 9001, "ipam": ipam });
        Self { program: Path::new(REFERENCE_PLUGINS).join("ptp"), config: config.to_string() }
    }

    fn call(&self, verb: &str, sandbox: &Sandbox) -> (Instant, Output) {
        let Sandbox { number, namespace } = sandbox;
        let mut command = Command::new(&self.program);
        command
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", format!("{number:064x}"))
            .env("CNI_NETNS", format!("/proc/{}/fd/{}", gettid(), namespace.as_raw_fd()))
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod{number}"))
            .env("CNI_PATH", REFERENCE_PLUGINS)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());

        let start = Instant::now();
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(self.config.as_bytes()).unwrap();
        (start, child.wait_with_output().unwrap())
    }

    pub fn del(&self, sandbox: &Sandbox) {
        stdout_of("DEL", self.call("DEL", sandbox).1);
    }

    pub fn add(&self, sandbox: &Sandbox) -> Add {
        let (start, output) = self.call("ADD", sandbox);
        let end = Instant::now();
        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let address = result["ips"][0]["address"].as_str().filter(|_| output.status.success());
        let outcome = address.map(String::from).ok_or_else(|| String::from_utf8_lossy(&output.stdout).into());
        Add { start, end, outcome }
    }
}

pub fn median_ms(adds: &[Add]) -> f64 {
    let mut times: Vec<_> = adds.iter().map(|add| add.end - add.start).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

/// Returns a state folder on a real disk, and the type of its file system. A lab's own folders are in /run, where a
/// sync costs nothing.
pub fn folder_on_disk() -> (TempDir, String) {
    let folder = TempDir::new_in(program("eniac").parent().unwrap()).unwrap();
    let mut findmnt = Command::new("findmnt");
    let found =
        findmnt.args(["--noheadings", "--output=FSTYPE", "--target"]).arg(folder.path()).output().unwrap();
    let kind = String::from_utf8_lossy(&found.stdout).lines().last().unwrap().to_owned();
    assert!(!["tmpfs", "ramfs"].contains(&kind.as_str()), "the target folder is on {kind}; build on a disk");
    (folder, kind)
}
