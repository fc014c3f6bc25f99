//! Counts the lines of `eniac flows --follow` while a pod opens 5,000 connections a second, for
//! `cargo xtask bench visibility`. Needs root, and prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

#[path = "shared/load.rs"]
mod load;
mod shared;

use std::io::{BufRead, BufReader};
use std::process::{ChildStdout, Stdio};
use std::time::Duration;
use std::{fs, thread};

use eniac_e2e::{Lab, Pod};
use load::Kind;
use serde_json::Value;
use shared::{interrupt, step};

const PER_SECOND: u32 = 5000;
const LENGTH: Duration = Duration::from_secs(60);
/// The log reports the end of a UDP flow after at most 30 idle seconds.
const TIME_TO_END: Duration = Duration::from_secs(32);
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Default)]
struct Lines {
    opened: u32,
    ended: u32,
    /// The packets that the ended connections have sent.
    sent_packets: u32,
}

fn main() {
    interrupt::defer();
    let lab = Lab::up("m5-routed-client");
    let pods = lab.add_pods(0..1);
    lab.await_veth_programs();
    let mut figures = shared::machine();
    let (mut lowest_rate, mut missing) = (f64::INFINITY, 0);
    for (name, kind) in [("tcp", Kind::Tcp), ("dns", Kind::Dns)] {
        let (attempts, lines, cores) = step(name, || measure(&lab, &pods, kind));
        lowest_rate = lowest_rate.min(f64::from(attempts) / LENGTH.as_secs_f64());
        // Two queries that happen to get the same port within seconds are one flow, of two packets.
        let logged = if matches!(kind, Kind::Tcp) { lines.ended } else { lines.sent_packets };
        missing += attempts.abs_diff(logged) + lines.opened.abs_diff(lines.ended);
        figures[format!("{name}_connections")] = attempts.into();
        figures[format!("{name}_reader_cores")] = cores.into();
    }
    figures["logged_per_second"] = lowest_rate.into();
    figures["missing_lines"] = missing.into();
    println!("{figures}");
}

/// Returns the number of connections, the lines about them, and the CPUs that the reader has used.
fn measure(lab: &Lab, pods: &[Pod], kind: Kind) -> (u32, Lines, f64) {
    let mut command = lab.node().command();
    command.args("eniac flows --follow --json --remote".split(' '));
    let mut reader =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(reader.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let output = reader.stdout.take().unwrap();
    let lines = thread::spawn(|| count(output));

    let internet = lab.host("internet");
    let outcome = internet.enter(|| load::run(kind, pods, internet.address(), PER_SECOND, LENGTH));
    assert_eq!(outcome.failures, 0, "connections have failed");
    let cores = cpu_seconds(reader.id()) / LENGTH.as_secs_f64();
    thread::sleep(TIME_TO_END);
    assert!(reader.wait().unwrap().success());
    (outcome.attempts, lines.join().unwrap(), cores)
}

fn count(output: ChildStdout) -> Lines {
    let mut lines = Lines::default();
    for line in BufReader::new(output).lines().map(Result::unwrap).filter(|line| !line.is_empty()) {
        let line: Value = serde_json::from_str(&line).unwrap();
        lines.opened += u32::from(line["event"] == "open");
        if line["event"] == "end" {
            lines.ended += 1;
            lines.sent_packets += line["sent_packets"].as_u64().unwrap() as u32;
        }
    }
    lines
}

fn cpu_seconds(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    assert!(stat.contains("(eniac)"), "{stat}");
    // These are utime and stime: see proc_pid_stat(5).
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / TICKS_PER_SECOND
}
