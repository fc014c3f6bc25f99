//! How the rig sees packets and maps. A rare fault there would fail any other test at random.

use std::ffi::c_int;
use std::thread::{scope, sleep};
use std::time::Duration;

use eniac_e2e::wire::{UDP, Wire};
use eniac_e2e::{Datagrams, address_in, patience, receive, repeating};
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::datapath::Rig;

#[test]
fn a_wait_for_a_packet_outlasts_signals() {
    extern "C" fn do_nothing(_: c_int) {}
    let action = SigAction::new(SigHandler::Handler(do_nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing, and no other test uses the signal.
    let waiter = unsafe { sigaction(Signal::SIGUSR2, &action).map(|_| libc::pthread_self()) }.unwrap();

    let rig = Rig::new();
    let flow = Datagrams::open(&rig.pod, &rig.peer);
    let interrupt_then_send = || {
        for _ in 0..20 {
            // SAFETY: the thread is this test's, which waits for this one.
            assert_eq!(unsafe { libc::pthread_kill(waiter, libc::SIGUSR2) }, 0);
            sleep(Duration::from_millis(10));
        }
        flow.client.send(b"late").unwrap();
    };
    scope(|scope| {
        scope.spawn(interrupt_then_send);
        assert!(receive(&flow.server, patience()).is_some());
    });
    let mut wire = Wire::open(&rig.peer);
    scope(|scope| {
        scope.spawn(interrupt_then_send);
        wire.expect(UDP);
    });
}

#[test]
fn a_map_is_read_while_its_entries_come_and_go() {
    let rig = Rig::new();
    let _flow = Datagrams::open(&rig.pod, &rig.internet);
    rig.lab.kill_agent();
    let entry = format!("pinned /sys/fs/bpf/eniac/current/nat_shares key {}", "9 ".repeat(16));
    let round = format!("map update {entry} value 1 0 0 0 0 0 0 0\nmap delete {entry}");
    let churn = || drop(rig.node.run(&format!("yes '{round}' | head -n 20000 | bpftool batch file -")));
    repeating([churn], Duration::ZERO, || {
        for _ in 0..100 {
            assert!(
                rig.lab.map("nat_shares").iter().any(|share| address_in(&share["key"]) == rig.pod.address)
            );
        }
    });
}
