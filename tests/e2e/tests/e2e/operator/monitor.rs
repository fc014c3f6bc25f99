//! `eniac monitor`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};

use eniac_e2e::{Lab, assert_mentions, eventually, patience};
use serde_json::{Value, json};

use super::run;
use crate::cards::p4d;
use crate::datapath::Rig;

struct Monitor {
    process: Child,
    lines: Receiver<String>,
}

impl Monitor {
    /// Returns once it is watching.
    fn start(lab: &Lab, arguments: &str) -> Self {
        let mut command = lab.node().command();
        command.args(["eniac", "monitor"]).args(arguments.split_whitespace());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        assert_mentions(&greeting, &["Watching"]);
        let ((sender, lines), out) = (channel(), BufReader::new(process.stdout.take().unwrap()));
        std::thread::spawn(move || out.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { process, lines }
    }

    fn line(&self) -> String {
        self.lines.recv_timeout(patience()).unwrap()
    }

    fn event(&self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Passes over the lines that sum up.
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
    let rig = Rig::new();
    let lab = &rig.lab;
    let gone = lab.add_pod("gone").at(9);
    lab.del_pod("gone");
    let send = |port| {
        let before = lab.drops("no_pod");
        rig.pod.udp(port).send_to(b"x", gone).unwrap();
        eventually("it is counted", || lab.drops("no_pod") > before);
    };
    send(1000);
    assert_eq!(lab.map("dropped_flows"), [] as [Value; 0]);
    assert_eq!(run(lab, "eniac monitor --seconds 1").code, 0);

    let monitors = [Monitor::start(lab, "--json"), Monitor::start(lab, "web --reason NO_POD,fenced")];
    rig.peer.udp(1001).send_to(b"x", gone).unwrap();
    let of_peer = monitors[0].next_drop();
    assert_eq!((&of_peer["from_pod"], &of_peer["source"]["port"]), (&Value::Null, &json!(1001)));
    send(1002);
    let mut of_pod = monitors[0].next_drop();
    of_pod["time"].take();
    let expected = json!({
        "version": 1, "time": null, "event": "drop", "reason": "no_pod", "packets": 1, "protocol": "udp",
        "from_pod": "default/web", "to_pod": null, "link": lab.primary().link,
        "source": { "address": rig.pod.address, "port": 1002 }, "destination": { "address": gone.ip(), "port": 9 },
    });
    assert_eq!(of_pod, expected);
    let line =
        std::iter::repeat_with(|| monitors[1].line()).find(|line| !line.contains("not shown")).unwrap();
    assert_mentions(&line, &[&format!("no_pod  udp {}:1002 (default/web) > {gone}", rig.pod.address)]);

    drop(monitors);
    let mut port = 2000;
    eventually("the killed monitors' lease has run out", || {
        port += 1;
        send(port);
        lab.map("dropped_flows").iter().all(|entry| entry["key"]["source_port"] != port)
    });
}

#[test]
fn a_flood_is_summed_up_and_nothing_goes_uncounted() {
    let rig = Rig::new();
    let lab = &rig.lab;
    let gone = lab.add_pod("gone").address;
    lab.del_pod("gone");
    rig.assert_pod_works();
    let (monitor, sender) = (Monitor::start(lab, "--json --rate 5"), rig.pod.udp(0));
    (1..=3000).for_each(|port| assert_eq!(sender.send_to(b"x", (gone, port)).unwrap(), 1));
    eventually("all are counted", || lab.drops("no_pod") == 3000);

    let (mut packets, mut in_this_second) = (0, 0);
    while packets < 3000 {
        let event = monitor.event();
        packets += ["packets", "beyond_rate", "unrecorded"]
            .iter()
            .filter_map(|key| event[key].as_u64())
            .sum::<u64>();
        in_this_second = if event["event"] == "drop" { in_this_second + 1 } else { 0 };
        // A second in which nothing was left out has no line to end it.
        assert!(in_this_second <= 10, "{event}");
    }
    assert!(lab.map("dropped_flows").len() <= 1024);
}

#[test]
fn it_sees_the_guard_in_xdp_and_knows_the_pod_behind_a_translated_packet() {
    let rig = Rig::from(p4d().env("ENIAC_XDP_GUARD=true"));
    let lab = &rig.lab;
    let gone = lab.try_add_pod("gone", &["--annotation", "eniac.io/card=1"]).unwrap().at(9);
    lab.del_pod("gone");
    eventually("XDP guards it", || super::items(&lab.status()["enis"]).any(|eni| eni["guard"] == "xdp"));
    let monitor = Monitor::start(lab, "--json");
    rig.peer.udp(1001).send_to(b"x", gone).unwrap();
    let unheld = monitor.next_drop();
    assert_eq!((&unheld["reason"], &unheld["link"]), (&json!("unheld"), &json!(lab.eni_of(*gone.ip()).link)));
    assert_eq!(unheld["source"], json!({ "address": rig.peer.address(), "port": 1001 }));

    lab.annotate("card-budgets", "0=2M");
    let monitor = Monitor::start(lab, "web --json --reason over_budget");
    let (sender, far) = (rig.pod.udp(0), rig.internet.at(9));
    eventually("the budget is spent", || {
        (0..200).for_each(|_| drop(sender.send_to(&[0; 1400], far)));
        lab.drops("over_budget") > 0
    });
    let spent = monitor.next_drop();
    assert_eq!(
        (&spent["from_pod"], &spent["source"]["address"]),
        (&json!("default/web"), &json!(rig.node.address()))
    );
}
