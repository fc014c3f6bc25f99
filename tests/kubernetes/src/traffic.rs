//! Traffic that goes on while a test does something else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

/// Calls `round` again and again until `work` is done, and once more. Returns how often.
pub fn under_traffic(mut round: impl FnMut() + Send, work: impl FnOnce()) -> usize {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let rounds = scope.spawn(|| {
            let mut count = 1;
            while !is_done.load(Ordering::Relaxed) {
                round();
                count += 1;
                thread::sleep(Duration::from_millis(20));
            }
            round();
            count
        });
        // Also if `work` panics, or the scope would never end.
        let stop = Stop(&is_done);
        work();
        drop(stop);
        rounds.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
