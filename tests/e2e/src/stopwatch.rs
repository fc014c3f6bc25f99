//! The measuring thread and its CPU time.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

/// The name of the measuring thread, by which a profiler can find it.
pub const THREAD: &str = "measure";

/// Runs `work` on a thread of its own, pinned to the last CPU that this process may use.
pub fn on_one_cpu<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        pin_to_cpu(0);
        work()
    };
    thread::scope(|scope| {
        thread::Builder::new().name(THREAD.into()).spawn_scoped(scope, pinned).unwrap().join()
    })
    .unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `work` while another CPU than that of [`on_one_cpu`] keeps repeating `step`.
pub fn beside<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let has_started = AtomicBool::new(false);
    thread::scope(|scope| {
        // A panic also drops the sender, which stops the other thread.
        let (_working, done) = mpsc::channel::<()>();
        let has_started = &has_started;
        let other = scope.spawn(move || {
            pin_to_cpu(1);
            while done.try_recv() == Err(TryRecvError::Empty) {
                step();
                has_started.store(true, Ordering::Relaxed);
            }
        });
        while !has_started.load(Ordering::Relaxed) && !other.is_finished() {
            thread::yield_now();
        }
        work()
    })
}

/// Pins this thread to one of the CPUs that the process may use, counted from the last.
fn pin_to_cpu(from_last: usize) {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cpu = (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu).unwrap()).nth_back(from_last);
    let mut only = CpuSet::new();
    only.set(cpu.expect("this process may use too few CPUs")).unwrap();
    sched_setaffinity(Pid::from_raw(0), &only).unwrap();
}

pub fn cpu_time(work: impl FnOnce()) -> Duration {
    let now = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let start = now();
    work();
    now() - start
}
