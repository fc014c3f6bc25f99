//! Pods that come and go as under kubelet, which answers a failed ADD with a DEL, and repeats a DEL until it works.

use std::fs;
use std::net::Ipv4Addr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::{Connection, patience};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::run::Run;

/// For each churner. Together they need up to three ENIs, so those come and go too.
const MOST_PODS: usize = 30;

pub struct Pod {
    name: String,
    address: Ipv4Addr,
    /// One within the VPC, and one that is translated.
    connections: Vec<Connection>,
}

pub fn start_residents(run: &Run, count: usize) -> Vec<Pod> {
    (0..count).map(|number| start(run, format!("resident{number}"), None).unwrap()).collect()
}

/// Often enough for the flow cache to carry their connections.
pub fn keep_busy(run: &Run, mut residents: Vec<Pod>) {
    while run.goes_on() {
        residents.iter_mut().for_each(|pod| pod.talk(run));
        sleep(Duration::from_millis(20));
    }
    residents.into_iter().for_each(|pod| pod.stop(run, None));
}

pub fn churn(run: &Run, number: usize, mut rng: Rng) {
    let (mut pods, mut wanted) = (Vec::new(), 0);
    for serial in (0..).take_while(|_| run.goes_on()) {
        let kill_after = (rng.u8(..25) == 0).then(|| Duration::from_micros(rng.u64(..8000)));
        if pods.len() == wanted {
            wanted = rng.usize(..=MOST_PODS);
        } else if pods.len() < wanted {
            pods.extend(start(run, format!("pod{number}x{serial}"), kill_after));
        } else {
            pods.swap_remove(rng.usize(..pods.len())).stop(run, kill_after);
        }
        rng.choice(&mut pods).into_iter().for_each(|pod| pod.talk(run));
    }
    pods.into_iter().for_each(|pod| pod.stop(run, None));
}

fn start(run: &Run, name: String, kill_after: Option<Duration>) -> Option<Pod> {
    let output = call_plugin(run, "pod add", &name, kill_after);
    if !output.status.success() {
        run.count("failed_adds");
        delete(run, &name, None);
        sleep(Duration::from_millis(200));
        return None;
    }
    run.count("pod_starts");
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let address: Ipv4Addr =
        result["ips"][0]["address"].as_str().unwrap().trim_end_matches("/32").parse().unwrap();
    if let Some(other) = run.holders.lock().unwrap().insert(address, name.clone()) {
        run.fail("duplicates", &format!("{name} and {other} have {address}"));
    }
    let open = |far: &str| {
        let connection = Connection::open(&run.lab.host(&name), &run.lab.host(far));
        assert_eq!(*connection.seen.ip() == address, far == "peer", "{far} sees {}", connection.seen);
        connection
    };
    let connections =
        ["peer", "internet"].into_iter().filter_map(|far| unless_broken(run, &name, || open(far)));
    Some(Pod { connections: connections.collect(), name, address })
}

impl Pod {
    fn talk(&mut self, run: &Run) {
        self.connections
            .retain_mut(|it| !run.has_broken() && unless_broken(run, &self.name, || it.exchange()).is_some());
    }

    /// Its connections are left open, as those of a pod that is killed.
    fn stop(mut self, run: &Run, kill_after: Option<Duration>) {
        self.talk(run);
        run.holders.lock().unwrap().remove(&self.address);
        delete(run, &self.name, kill_after);
    }
}

/// The rig panics if a connection is reset, says something else, or is silent for too long.
fn unless_broken<T>(run: &Run, pod: &str, work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| run.fail("broken_connections", pod)).ok()
}

fn delete(run: &Run, name: &str, mut kill_after: Option<Duration>) {
    let deadline = Instant::now() + patience();
    loop {
        let output = call_plugin(run, "pod del", name, kill_after.take());
        if output.status.success() {
            return;
        }
        assert!(Instant::now() < deadline, "{name} cannot be deleted: {output:?}");
    }
}

/// `kill_after` counts from the plugin's start.
fn call_plugin(run: &Run, verb: &str, name: &str, kill_after: Option<Duration>) -> Output {
    let mut command = run.lab.command(verb);
    let mut runtime = command.arg(name).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    while let Some(delay) = kill_after
        && runtime.try_wait().unwrap().is_none()
    {
        if let Some(plugin) = plugin_of(runtime.id()) {
            sleep(delay);
            if plugin_of(runtime.id()) == Some(plugin) && kill(plugin, Signal::SIGKILL).is_ok() {
                run.count("kills");
                run.count("kills_of_the_plugin");
            }
            break;
        }
        sleep(Duration::from_micros(200));
    }
    runtime.wait_with_output().unwrap()
}

/// The child of this very process that is the plugin.
fn plugin_of(runtime: u32) -> Option<Pid> {
    let threads = fs::read_dir(format!("/proc/{runtime}/task")).ok()?.flatten();
    let children: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    let is_plugin =
        |child: &&str| fs::read_to_string(format!("/proc/{child}/comm")).is_ok_and(|it| it == "eniac-cni\n");
    children.split_whitespace().find(is_plugin)?.parse().ok().map(Pid::from_raw)
}
