//! Tests `eniac monitor`, which shows dropped packets as they happen.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};

use eniac_e2e::{Lab, assert_mentions, eventually, wait_timeout};
use serde_json::{Value, json};

use super::run;
use crate::cards::p4d;
use crate::datapath::Testbed;

pub struct Monitor {
    process: Child,
    lines: Receiver<String>,
}

impl Monitor {
    /// Returns once the monitor is watching.
    pub fn start(lab: &Lab, arguments: &str) -> Self {
        Self::of_command(lab, &format!("monitor {arguments}"), "Watching")
    }

    /// Runs `eniac` with these arguments, and returns once it has printed the word `ready` to standard error.
    pub fn of_command(lab: &Lab, arguments: &str, ready: &str) -> Self {
        let mut command = lab.node().command();
        command.arg("eniac").args(arguments.split_whitespace());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        assert_mentions(&greeting, &[ready]);
        let (sender, lines) = channel();
        let out = BufReader::new(process.stdout.take().unwrap());
        std::thread::spawn(move || out.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { process, lines }
    }

    pub fn line(&self) -> String {
        self.lines.recv_timeout(wait_timeout()).unwrap()
    }

    pub fn event(&self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Returns the events until the command ends.
    pub fn remaining_events(&self) -> impl Iterator<Item = Value> {
        self.lines.iter().map(|line| serde_json::from_str(&line).unwrap())
    }

    /// Waits until the command has failed, and returns its error.
    pub fn failure(&mut self) -> String {
        eventually("the command fails", || {
            self.process.try_wait().unwrap().is_some_and(|exit| !exit.success())
        });
        std::io::read_to_string(self.process.stderr.take().unwrap()).unwrap()
    }

    /// Skips the summary lines.
    fn next_drop(&self) -> Value {
        std::iter::repeat_with(|| self.event()).find(|event| event["event"] == "drop").unwrap()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn drops_are_recorded_only_while_someone_watches() {
    let testbed = Testbed::new();
    let lab = &testbed.lab;
    let gone = lab.add_pod("gone").at(9);
    lab.del_pod("gone");
    let send = |port| {
        let before = lab.drops("no_pod");
        testbed.pod.udp(port).send_to(b"x", gone).unwrap();
        eventually("the drop is counted", || lab.drops("no_pod") > before);
    };
    send(1000);
    assert_eq!(lab.map("dropped_flows"), [] as [Value; 0]);
    assert_eq!(run(lab, "eniac monitor --seconds 1").code, 0);

    let monitors = [Monitor::start(lab, "--json"), Monitor::start(lab, "web --reason NO_POD,fenced")];
    testbed.peer.udp(1001).send_to(b"x", gone).unwrap();
    let peer_drop = monitors[0].next_drop();
    assert_eq!((&peer_drop["from_pod"], &peer_drop["source"]["port"]), (&Value::Null, &json!(1001)));
    send(1002);
    let mut pod_drop = monitors[0].next_drop();
    pod_drop["time"].take();
    let expected = json!({
        "version": 1, "time": null, "event": "drop", "reason": "no_pod", "packets": 1, "protocol": "udp",
        "from_pod": "default/web", "to_pod": null, "link": lab.primary().link,
        "source": { "address": testbed.pod.address, "port": 1002 }, "destination": { "address": gone.ip(), "port": 9 },
    });
    assert_eq!(pod_drop, expected);
    let line =
        std::iter::repeat_with(|| monitors[1].line()).find(|line| !line.contains("not shown")).unwrap();
    assert_mentions(&line, &[&format!("no_pod  udp {}:1002 (default/web) > {gone}", testbed.pod.address)]);

    drop(monitors);
    let mut port = 2000;
    eventually("recording has stopped after the monitors were killed", || {
        port += 1;
        send(port);
        lab.map("dropped_flows").iter().all(|entry| entry["key"]["source_port"] != port)
    });
}

#[test]
fn a_flood_is_summarized_and_every_drop_is_counted() {
    let testbed = Testbed::new();
    let lab = &testbed.lab;
    let gone = lab.add_pod("gone").address;
    lab.del_pod("gone");
    testbed.assert_pod_works();
    let monitor = Monitor::start(lab, "--json --rate 5");
    let sender = testbed.pod.udp(0);
    for port in 1..=3000 {
        assert_eq!(sender.send_to(b"x", (gone, port)).unwrap(), 1);
    }
    eventually("all drops are counted", || lab.drops("no_pod") == 3000);

    let mut packets = 0;
    let mut in_this_second = 0;
    while packets < 3000 {
        let event = monitor.event();
        packets += ["packets", "beyond_rate", "unrecorded"]
            .iter()
            .filter_map(|key| event[key].as_u64())
            .sum::<u64>();
        in_this_second = if event["event"] == "drop" { in_this_second + 1 } else { 0 };
        // The rate is 5 drops a second. A second in which no drop was left out has no summary line, so two seconds'
        // drops can be adjacent.
        assert!(in_this_second <= 10, "{event}");
    }
    assert!(lab.map("dropped_flows").len() <= 1024);
}

#[test]
fn monitor_shows_xdp_drops_and_the_pod_behind_a_translated_packet() {
    let testbed = Testbed::from(p4d().env("ENIAC_XDP_GUARD=true"));
    let lab = &testbed.lab;
    let gone = lab.try_add_pod("gone", &["--annotation", "eniac.io/card=1"]).unwrap().at(9);
    lab.del_pod("gone");
    eventually("an ENI has the guard in XDP", || {
        super::items(&lab.status()["enis"]).any(|eni| eni["guard"] == "xdp")
    });
    let monitor = Monitor::start(lab, "--json");
    testbed.peer.udp(1001).send_to(b"x", gone).unwrap();
    // `unheld` is the guard's reason for dropping a packet whose destination no pod has.
    let unheld = monitor.next_drop();
    assert_eq!((&unheld["reason"], &unheld["link"]), (&json!("unheld"), &json!(lab.eni_of(*gone.ip()).link)));
    assert_eq!(unheld["source"], json!({ "address": testbed.peer.address(), "port": 1001 }));

    lab.annotate("card-budgets", "0=2M");
    let monitor = Monitor::start(lab, "web --json --reason over_budget");
    let sender = testbed.pod.udp(0);
    let far = testbed.internet.at(9);
    eventually("the budget is spent", || {
        for _ in 0..200 {
            let _ = sender.send_to(&[0; 1400], far);
        }
        lab.drops("over_budget") > 0
    });
    let spent = monitor.next_drop();
    assert_eq!(
        (&spent["from_pod"], &spent["source"]["address"]),
        (&json!("default/web"), &json!(testbed.node.address()))
    );
}
