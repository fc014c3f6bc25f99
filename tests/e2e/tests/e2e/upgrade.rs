//! Going to a release whose maps are laid out otherwise, and back, under traffic.

use std::path::{Path, PathBuf};
use std::time::Duration;

use eniac_e2e::{Connection, Stepped, assert_mentions, eventually, exchanges, program, repeating};

use crate::datapath::Rig;
use crate::ipv6;
use crate::loading::{modes, program_id};

fn other_object() -> PathBuf {
    program("examples").join("other-layout")
}

fn other_release(object: &Path) -> String {
    format!("{} {} 99", program("examples").join("other_release").display(), object.display())
}

fn folders(rig: &Rig) -> String {
    rig.node.run("cd /sys/fs/bpf/eniac; echo * $(readlink current)").trim().into()
}

/// No packet of an old flow may be lost during `change`, and no connection that opens meanwhile may break.
fn losing_nothing(rig: &Rig, change: impl FnOnce()) {
    const PAUSE: Duration = Duration::from_micros(500);
    let (listener, mut opened) = (rig.internet.listen(0), Vec::new());
    let target = rig.internet.at(listener.local_addr().unwrap().port());
    let open = || {
        if opened.len() < 4000 {
            opened.push(Connection::through(&rig.pod, 0, target, &listener));
        }
    };
    let ends = [(&*rig.pod, &rig.peer), (&*rig.pod, &rig.internet), (&rig.node, &rig.internet)];
    repeating(ends.map(|(from, to)| exchanges(from, to)), PAUSE, || repeating([open], PAUSE, change));
    opened.iter_mut().for_each(Connection::exchange);
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_changed_layout_is_taken_up_and_rolled_back_under_traffic() {
    for mode in modes() {
        let rig = Rig::from(ipv6::dual(Rig::plan()).env(mode));
        let mut quiet = Connection::open(&rig.pod, &rig.internet);
        let mut ipv6 = Connection::open(&rig.pod.ipv6(), &rig.peer.ipv6());
        let mut works = || {
            quiet.exchange();
            ipv6.exchange();
            rig.assert_pod_works();
        };
        let (pods, first_program) = (rig.lab.map("pods"), program_id(&rig));
        let show = |map| rig.node.run(&format!("bpftool map show pinned /sys/fs/bpf/eniac/current/{map}"));
        let id_of = |map| show(map).split(':').next().unwrap().to_owned();
        // Its layout is the same in both.
        let shared = id_of("addresses");
        rig.lab.kill_agent();

        losing_nothing(&rig, || drop(rig.node.run(&other_release(&other_object()))));
        assert_eq!(folders(&rig), "current v99 v99");
        assert_mentions(&show("nat"), &["value 100B"]);
        assert_eq!(rig.lab.map("pods")[0]["value"]["added"], 0);
        works();
        let second_program = program_id(&rig);

        losing_nothing(&rig, || rig.lab.start_agent(&[]));
        assert_eq!(folders(&rig), "current v2 v2");
        assert_eq!((id_of("addresses"), rig.lab.map("pods").len()), (shared, pods.len()));
        works();
        assert!(
            rig.lab.events("mapping_opened") >= rig.lab.map("nat").len() as u64 / 2,
            "the counters were lost"
        );
        assert!(!rig.lab.log().contains("left behind"));
        for id in [first_program, second_program] {
            eventually("the old programs are gone", || {
                !rig.node.succeeds(&format!("bpftool prog show id {id}"))
            });
        }
    }
}

#[test]
fn programs_that_do_not_load_leave_the_old_ones_running() {
    let rig = Rig::new();
    rig.lab.kill_agent();
    // Every call of the helper that looks up a map becomes one of a helper that no kernel has.
    let (mut object, call) = (std::fs::read(other_object()).unwrap(), [0x85, 0, 0, 0, 1, 0, 0, 0]);
    object.as_chunks_mut::<8>().0.iter_mut().filter(|it| **it == call).for_each(|it| it[6] = 0x7f);
    let broken = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&broken, object).unwrap();

    let before = (program_id(&rig), folders(&rig));
    losing_nothing(&rig, || {
        let refusal = rig.node.run(&format!("! {} 2>&1", other_release(broken.path())));
        assert_mentions(&refusal, &["could not load from_eni"]);
    });
    assert_eq!((program_id(&rig), folders(&rig)), before);
    rig.assert_pod_works();
    rig.lab.start_agent(&[]);
}

#[test]
fn a_layout_that_cannot_hold_an_open_flow_is_refused() {
    let rig = Rig::new();
    let mut quiet = Connection::open(&rig.pod, &rig.internet);
    quiet.exchange();
    rig.lab.kill_agent();
    // Its BTF now lacks that state.
    let (mut object, name) = (std::fs::read(other_object()).unwrap(), b"\0Established\0");
    while let Some(at) = object.windows(name.len()).position(|it| it == name) {
        object[at + 1] = b'X';
    }
    let poorer = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&poorer, object).unwrap();

    let refusal = rig.node.run(&format!("! {} 2>&1", other_release(poorer.path())));
    assert_mentions(&refusal, &["cannot hold", "of the open flows"]);
    assert_eq!(folders(&rig), "current v2 v2");
    quiet.exchange();
    rig.assert_pod_works();
}

#[test]
fn an_upgrade_that_is_killed_at_any_point_is_undone_by_the_next_start() {
    let rig = Rig::new();
    let mut quiet = Connection::open(&rig.pod, &rig.internet);
    // A pin that has just appeared, and where `current` points.
    let stages = [
        ("next/nat", "v2"),
        ("next/programs/guard_eni", "v2"),
        ("passing0", "v2"),
        ("v99", "v2"),
        ("draft", "v2"),
        ("v99", "v99"),
    ];
    for (pin, current) in stages {
        rig.lab.kill_agent();
        let line = format!("exec {}", other_release(&other_object()));
        let upgrade = Stepped::start(rig.node.command().args(["sh", "-c", &line]));
        upgrade.run_until(|root| {
            let pins = root.join("sys/fs/bpf/eniac");
            pins.join(pin).exists() && pins.join("current").read_link().is_ok_and(|it| it == *current)
        });
        upgrade.kill();
        assert!(rig.node.succeeds("[ -e /sys/fs/bpf/eniac/v2 ]"), "the upgrade ran to its end");
        quiet.exchange();
        rig.lab.start_agent(&[]);
        assert_eq!(folders(&rig), "current v2 v2", "{pin} with {current}");
        quiet.exchange();
        rig.assert_pod_works();
    }
}

#[test]
fn a_start_ends_the_pause_and_removes_the_link_that_a_killed_upgrade_left() {
    let rig = Rig::new();
    rig.lab.kill_agent();
    rig.node.run(
        "cd /sys/fs/bpf/eniac; ln -s v99 draft
         bpftool map update pinned current/nat_paused_until key 0 0 0 0 value 0 0 0 0 0 0 0 127",
    );
    rig.lab.start_agent(&[]);
    assert_eq!(folders(&rig), "current v2 v2");
    rig.assert_pod_works();
    assert_eq!(rig.lab.drops("nat_moving"), 0);
}

#[test]
fn the_nat_tables_grow_under_traffic_and_do_not_shrink() {
    let rig = Rig::from(Rig::plan().env("ENIAC_NAT_ENTRIES=10000"));
    let capacity = || rig.lab.status()["nat"]["pod_capacity"].take();
    losing_nothing(&rig, || rig.lab.restart_agent(&["ENIAC_NAT_ENTRIES=20000"]));
    assert_eq!((capacity(), folders(&rig)), (20000.into(), "current v2 v2".into()));
    rig.lab.restart_agent(&[]);
    assert_eq!(capacity(), 20000);
    assert_mentions(&rig.node.run("eniac status"), &["keep their sizes of 20000"]);
}
