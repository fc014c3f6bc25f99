//! The commands in a pseudo-terminal.

use std::time::Duration;

use eniac_e2e::{Connection, Lab, Terminal, assert_mentions, repeat_during};

use crate::cards::{p5, pod_with};
use crate::datapath::Testbed;

fn start(lab: &Lab, script: &str, columns: u16, rows: u16) -> Terminal {
    let mut command = lab.node().command();
    command.args(["sh", "-c", script]);
    Terminal::start(command, columns, rows)
}

fn first_pod(screen: &str) -> Option<&str> {
    screen.lines().skip_while(|line| !line.starts_with("POD")).nth(1)?.split(' ').next()
}

#[test]
fn top_is_live_takes_keys_follows_the_size_and_restores_the_terminal() {
    let Testbed { lab, pod, peer, internet, .. } = Testbed::new();
    let loader = lab.add_pod("loader");
    lab.add_pods(0..22);
    let mut terminal = start(&lab, "echo before; exec eniac top", 80, 24);
    let mut upload = Connection::open(&pod, &internet);
    let mut download = Connection::open(&loader, &peer);

    repeat_during([|| upload.upload(1)], Duration::from_millis(50), || {
        let screen = terminal.await_text("the uploader is first", |screen| {
            first_pod(screen) == Some("default/web") && screen.contains("198.51.100.10")
        });
        assert_mentions(&screen, &["24 pods by rate", "OF-LINK", "FLOW"]);
        assert!(terminal.screen().alternate_screen() && !terminal.echoes_input());
        assert_eq!(terminal.overflowing_rows(), [""; 0]);
    });
    repeat_during([|| download.download(1)], Duration::from_millis(50), || {
        terminal.await_text("the downloader is first", |screen| first_pod(screen) == Some("default/loader"));
    });
    terminal.press("s");
    terminal.await_text("the order has changed", |screen| screen.contains("pods by sent"));
    terminal.resize(80, 50);
    terminal.await_text("every pod has a row", |screen| screen.matches("default/pod").count() == 22);

    terminal.press("q");
    assert!(terminal.wait().success());
    let screen = terminal.screen();
    assert!(!screen.alternate_screen() && !screen.hide_cursor() && terminal.echoes_input());
    assert_eq!(screen.contents().trim(), "before");
}

#[test]
fn every_commands_output_fits_the_terminal() {
    let lab = p5().env("ENIAC_CARD_BUDGETS=1=20G").up();
    let name = "resnet-finetune-2027-01-02-worker-group-large-7f9c6d5b8-x2k4q";
    let pod = pod_with(&lab, name, "card=22");
    let mut connection = Connection::open(&pod, &lab.host("client"));
    let subcommands =
        ["run", "status", "plan", "doctor", "explain", "top", "flows", "monitor", "verify", "uninstall"];
    let commands = [
        "status".into(),
        "doctor".into(),
        "plan --instance-type p5.48xlarge --efa current --nodes 300 --pods-per-node 30 --subnet 10.0.0.0/16"
            .into(),
        "plan --instance-type p5.48xlarge --efa current".into(),
        "plan --instance-type no-such-type".into(),
        format!("explain {name} 203.0.113.7:443"),
        "top --once".into(),
        "flows".into(),
        "flows --follow --seconds 1".into(),
        "monitor --seconds 1".into(),
        "verify --yes".into(),
        "uninstall --dry-run".into(),
        "--help".into(),
    ];
    let commands: Vec<String> =
        commands.into_iter().chain(subcommands.map(|name| format!("{name} --help"))).collect();
    repeat_during([|| connection.exchange()], Duration::from_millis(20), || {
        for (command, columns) in commands.iter().flat_map(|command| [(command, 80), (command, 60)]) {
            let mut terminal = start(&lab, &format!("eniac {command}"), columns, 1000);
            terminal.wait();
            let text = terminal.screen().contents();
            assert!(!text.is_empty() && !text.contains("unexpected argument"), "{command}: {text}");
            assert_eq!(terminal.overflowing_rows(), [""; 0], "{command}, in {columns} columns");
        }
    });
}
