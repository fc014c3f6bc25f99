//! Upgrades to a release with another map layout, and rolls back, under traffic. The other release is made up, and
//! has layout 99.

use std::path::{Path, PathBuf};
use std::time::Duration;

use eniac_e2e::{
    Connection, TracedProcess, assert_mentions, eventually, exchange_round, program, repeat_during,
};

use crate::datapath::Testbed;
use crate::ipv6;
use crate::loading::{attach_modes, program_id};

/// The eBPF object of the other release, which xtask/src/other_layout.rs builds.
pub fn other_object() -> PathBuf {
    program("examples").join("other-layout")
}

/// The command that upgrades the node to `object`, as map layout 99.
pub fn other_release(object: &Path) -> String {
    format!("{} {} 99", program("examples").join("other_release").display(), object.display())
}

/// The entries of eniac's bpffs folder, followed by the target of the symlink `current`.
fn folders(testbed: &Testbed) -> String {
    testbed.node.run("cd /sys/fs/bpf/eniac; echo * $(readlink current)").trim().into()
}

/// No packet of an old flow may be lost during `change`, and no connection that opens meanwhile may break.
fn assert_no_packet_loss(testbed: &Testbed, change: impl FnOnce()) {
    const PAUSE: Duration = Duration::from_micros(500);
    let listener = testbed.internet.listen(0);
    let mut opened = Vec::new();
    let target = testbed.internet.at(listener.local_addr().unwrap().port());
    let open = || {
        if opened.len() < 4000 {
            opened.push(Connection::through(&testbed.pod, 0, target, &listener));
        }
    };
    let ends = [
        (&*testbed.pod, &testbed.peer),
        (&*testbed.pod, &testbed.internet),
        (&testbed.node, &testbed.internet),
    ];
    repeat_during(ends.map(|(from, to)| exchange_round(from, to)), PAUSE, || {
        repeat_during([open], PAUSE, change)
    });
    opened.iter_mut().for_each(Connection::exchange);
    testbed.lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_changed_layout_is_applied_and_rolled_back_under_traffic() {
    for mode in attach_modes() {
        let testbed = Testbed::from(ipv6::dual_stack(Testbed::plan()).env(mode));
        let mut quiet = Connection::open(&testbed.pod, &testbed.internet);
        let mut ipv6 = Connection::open(&testbed.pod.ipv6(), &testbed.peer.ipv6());
        let mut works = || {
            quiet.exchange();
            ipv6.exchange();
            testbed.assert_pod_works();
        };
        let pods = testbed.lab.map("pods");
        let first_program = program_id(&testbed);
        let show =
            |map| testbed.node.run(&format!("bpftool map show pinned /sys/fs/bpf/eniac/current/{map}"));
        let id_of = |map| show(map).split(':').next().unwrap().to_owned();
        // This map's layout is the same in both releases.
        let shared = id_of("addresses");
        testbed.lab.kill_agent();

        assert_no_packet_loss(&testbed, || drop(testbed.node.run(&other_release(&other_object()))));
        assert_eq!(folders(&testbed), "current v99 v99");
        assert_mentions(&show("nat"), &["value 164B"]);
        assert_eq!(testbed.lab.map("pods")[0]["value"]["added"], 0);
        works();
        let second_program = program_id(&testbed);

        assert_no_packet_loss(&testbed, || testbed.lab.start_agent(&[]));
        assert_eq!(folders(&testbed), "current v8 v8");
        assert_eq!((id_of("addresses"), testbed.lab.map("pods").len()), (shared, pods.len()));
        works();
        assert!(
            testbed.lab.events("mapping_opened") >= testbed.lab.map("nat").len() as u64 / 2,
            "the counters were lost"
        );
        assert!(!testbed.lab.log().contains("left behind"));
        for id in [first_program, second_program] {
            eventually("the old programs are gone", || {
                !testbed.node.succeeds(&format!("bpftool prog show id {id}"))
            });
        }
    }
}

#[test]
fn programs_that_do_not_load_leave_the_old_ones_running() {
    let testbed = Testbed::new();
    testbed.lab.kill_agent();
    // Make every call of BPF helper 1 (`bpf_map_lookup_elem`) call a helper number that no kernel has.
    let mut object = std::fs::read(other_object()).unwrap();
    let call = [0x85, 0, 0, 0, 1, 0, 0, 0];
    // The BTF follows the code, and may have the same bytes.
    let btf = object.windows(8).position(|bytes| bytes == [0x9f, 0xeb, 1, 0, 24, 0, 0, 0]).unwrap();
    object[..btf].as_chunks_mut::<8>().0.iter_mut().filter(|it| **it == call).for_each(|it| it[6] = 0x7f);
    let broken = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&broken, object).unwrap();

    let before = (program_id(&testbed), folders(&testbed));
    assert_no_packet_loss(&testbed, || {
        let refusal = testbed.node.run(&format!("! {} 2>&1", other_release(broken.path())));
        assert_mentions(&refusal, &["could not load from_eni"]);
    });
    assert_eq!((program_id(&testbed), folders(&testbed)), before);
    testbed.assert_pod_works();
    testbed.lab.start_agent(&[]);
}

#[test]
fn a_layout_that_cannot_hold_an_open_flow_is_refused() {
    let testbed = Testbed::new();
    let mut quiet = Connection::open(&testbed.pod, &testbed.internet);
    quiet.exchange();
    testbed.lab.kill_agent();
    // Rename the state `Established` in the object's BTF, so that the new layout lacks it.
    let mut object = std::fs::read(other_object()).unwrap();
    let name = b"\0Established\0";
    while let Some(at) = object.windows(name.len()).position(|it| it == name) {
        object[at + 1] = b'X';
    }
    let incompatible = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&incompatible, object).unwrap();

    let refusal = testbed.node.run(&format!("! {} 2>&1", other_release(incompatible.path())));
    assert_mentions(&refusal, &["cannot hold", "of the open flows"]);
    assert_eq!(folders(&testbed), "current v8 v8");
    quiet.exchange();
    testbed.assert_pod_works();
}

#[test]
fn an_upgrade_that_is_killed_at_any_point_is_undone_by_the_next_start() {
    let testbed = Testbed::new();
    let mut quiet = Connection::open(&testbed.pod, &testbed.internet);
    // Each stage is a pin that has just appeared, and the target of `current` at that moment. The new release's
    // folder is first called `next`, then `passing0`, and finally `v99`. `draft` is the symlink that replaces
    // `current`.
    let stages = [
        ("next/nat", "v8"),
        ("next/programs/guard_eni", "v8"),
        ("passing0", "v8"),
        ("v99", "v8"),
        ("draft", "v8"),
        ("v99", "v99"),
    ];
    for (pin, current) in stages {
        testbed.lab.kill_agent();
        let line = format!("exec {}", other_release(&other_object()));
        let upgrade = TracedProcess::start(testbed.node.command().args(["sh", "-c", &line]));
        upgrade.run_until(|root| {
            let pins = root.join("sys/fs/bpf/eniac");
            pins.join(pin).exists() && pins.join("current").read_link().is_ok_and(|it| it == *current)
        });
        upgrade.kill();
        assert!(testbed.node.succeeds("[ -e /sys/fs/bpf/eniac/v8 ]"), "the upgrade ran to its end");
        quiet.exchange();
        testbed.lab.start_agent(&[]);
        assert_eq!(folders(&testbed), "current v8 v8", "{pin} with {current}");
        quiet.exchange();
        testbed.assert_pod_works();
    }
}

/// An upgrade pauses the creation of mappings with `nat_paused_until`, and creates the symlink `draft`.
#[test]
fn a_start_ends_the_pause_and_removes_the_link_that_a_killed_upgrade_left() {
    let testbed = Testbed::new();
    testbed.lab.kill_agent();
    testbed.node.run(
        "cd /sys/fs/bpf/eniac; ln -s v99 draft
         bpftool map update pinned current/nat_paused_until key 0 0 0 0 value 0 0 0 0 0 0 0 127",
    );
    testbed.lab.start_agent(&[]);
    assert_eq!(folders(&testbed), "current v8 v8");
    testbed.assert_pod_works();
    assert_eq!(testbed.lab.drops("nat_moving"), 0);
}

#[test]
fn the_nat_tables_grow_under_traffic_and_do_not_shrink() {
    let testbed = Testbed::from(Testbed::plan().env("ENIAC_NAT_ENTRIES=10000"));
    let capacity = || testbed.lab.status()["nat"]["pod_capacity"].take();
    assert_no_packet_loss(&testbed, || testbed.lab.restart_agent(&["ENIAC_NAT_ENTRIES=20000"]));
    assert_eq!((capacity(), folders(&testbed)), (20000.into(), "current v8 v8".into()));
    testbed.lab.restart_agent(&[]);
    assert_eq!(capacity(), 20000);
    assert_mentions(&testbed.node.run("eniac status"), &["keep their sizes of 20000"]);
}

/// Layout 1's meters were arrays, from which a meter that was never charged is not copied.
#[test]
fn an_upgrade_gives_each_budget_its_meter_before_any_agent_reconciles() {
    let testbed = Testbed::from(Testbed::plan().env("ENIAC_CARD_BUDGETS=0=10G"));
    let maps = ["egress_meters", "ingress_meters"];
    testbed.lab.kill_agent();
    for map in maps {
        testbed.node.run(&format!("bpftool map delete pinned /sys/fs/bpf/eniac/current/{map} key 0 0 0 0"));
    }
    testbed.node.run(&other_release(&other_object()));
    assert_eq!(maps.map(|map| testbed.lab.map(map).len()), [1, 1]);
}
