//! Starts and stops pods as kubelet does: a failed ADD is followed by a DEL, and a DEL is retried until it succeeds.

use std::fs;
use std::net::Ipv4Addr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::teams::Team;
use eniac_e2e::{Connection, wait_timeout};
use fastrand::Rng;
use ipnet::Ipv4Net;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::policy::Prober;
use crate::run::Run;

/// The limit for each churning thread. Together the threads need up to three ENIs, so ENIs are created and deleted
/// too.
const MAX_PODS: usize = 30;
/// The subnet of the default pool.
const POD_SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 16, 0), 20);

pub struct Pod {
    name: String,
    address: Ipv4Addr,
    /// One connection within the VPC, and one to the internet.
    connections: Vec<Connection>,
    prober: Prober,
}

/// The first of the pods is in `team`.
pub fn start_long_lived(run: &Run, count: usize, team: Team) -> Vec<Pod> {
    (0..count)
        .map(|number| start(run, format!("resident{number}"), (number == 0).then_some(team), None).unwrap())
        .collect()
}

/// Uses the long-lived pods' connections often enough for the flow cache to carry them.
pub fn keep_busy(run: &Run, mut long_lived: Vec<Pod>) {
    while run.is_running() {
        long_lived.iter_mut().for_each(|pod| pod.use_connections(run));
        run.receivers.check(run);
        sleep(Duration::from_millis(20));
    }
    long_lived.into_iter().for_each(|pod| pod.stop(run, None));
}

/// Starts and stops pods until the run ends, towards a pod count that changes at random. `number` identifies the
/// thread.
pub fn churn(run: &Run, number: usize, teams: &[Team], mut rng: Rng) {
    let mut pods = Vec::new();
    let mut desired = 0;
    let mut team = None;
    for serial in (0..).take_while(|_| run.is_running()) {
        // In one call out of 25, the plugin is killed within its first 8 ms.
        let kill_after = (rng.u8(..25) == 0).then(|| Duration::from_micros(rng.u64(..8000)));
        if pods.len() == desired {
            desired = rng.usize(..=MAX_PODS);
            team = rng.choice(teams).copied().filter(|_| rng.u8(..5) < 2);
        } else if pods.len() < desired {
            pods.extend(start(run, format!("pod{number}x{serial}"), team, kill_after));
        } else {
            pods.swap_remove(rng.usize(..pods.len())).stop(run, kill_after);
        }
        if let Some(pod) = rng.choice(&mut pods) {
            pod.use_connections(run);
        }
    }
    pods.into_iter().for_each(|pod| pod.stop(run, None));
}

fn start(run: &Run, name: String, team: Option<Team>, kill_after: Option<Duration>) -> Option<Pod> {
    let namespace = team.map_or("default".into(), Team::namespace);
    let output = call_plugin(run, "pod add", &[&name, "--namespace", &namespace], kill_after);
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
    if team.is_some() {
        run.count("pod_starts_in_teams");
    }
    if !team.map_or(POD_SUBNET, Team::cidr).contains(&address) {
        run.fail("wrong_pools", &format!("{name} of the Namespace {namespace} has {address}"));
    }
    let prober = Prober::new(&run.lab.host(&name), address);
    prober.probe(run);
    let open = |far: &str| {
        let connection = Connection::open(&run.lab.host(&name), &run.lab.host(far));
        let outside = team.map_or_else(|| run.lab.node().address(), Team::egress_address);
        assert_eq!(*connection.seen.ip(), if far == "peer" { address } else { outside }, "at {far}");
        connection
    };
    let connections =
        ["peer", "internet"].into_iter().filter_map(|far| unless_broken(run, &name, || open(far)));
    Some(Pod { connections: connections.collect(), name, address, prober })
}

impl Pod {
    fn use_connections(&mut self, run: &Run) {
        self.prober.probe(run);
        self.connections.retain_mut(|connection| {
            !run.has_broken() && unless_broken(run, &self.name, || connection.exchange()).is_some()
        });
    }

    /// The pod's connections are left open, as if the pod had been killed.
    fn stop(mut self, run: &Run, kill_after: Option<Duration>) {
        self.use_connections(run);
        run.holders.lock().unwrap().remove(&self.address);
        delete(run, &self.name, kill_after);
    }
}

/// The harness panics if a connection is reset, delivers wrong data, or times out. That counts as a broken
/// connection.
fn unless_broken<T>(run: &Run, pod: &str, work: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    if result.is_err() {
        run.fail("broken_connections", pod);
    }
    result.ok()
}

fn delete(run: &Run, name: &str, mut kill_after: Option<Duration>) {
    let deadline = Instant::now() + wait_timeout();
    loop {
        let output = call_plugin(run, "pod del", &[name], kill_after.take());
        if output.status.success() {
            return;
        }
        assert!(Instant::now() < deadline, "{name} cannot be deleted: {output:?}");
    }
}

/// Runs `eniac-sim VERB`, which calls the plugin as a runtime does. If `kill_after` is set, the plugin is killed that
/// long after its start.
fn call_plugin(run: &Run, verb: &str, arguments: &[&str], kill_after: Option<Duration>) -> Output {
    let mut command = run.lab.command(verb);
    let mut runtime = command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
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

/// The child process of `runtime` that runs the plugin, if there is one.
fn plugin_of(runtime: u32) -> Option<Pid> {
    let threads = fs::read_dir(format!("/proc/{runtime}/task")).ok()?.flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let is_plugin = |child: &&str| {
        fs::read_to_string(format!("/proc/{child}/comm")).is_ok_and(|name| name == "eniac-cni\n")
    };
    children.split_whitespace().find(is_plugin)?.parse().ok().map(Pid::from_raw)
}
