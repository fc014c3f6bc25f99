//! Traffic that goes on while a test does something else.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use crate::{Connection, Datagrams, Host};

/// Repeats each of `rounds` on a thread of its own, `pause` apart, until `work` is done, and then once more.
pub fn repeating<T>(
    rounds: impl IntoIterator<Item = impl FnMut() + Send>,
    pause: Duration,
    work: impl FnOnce() -> T,
) -> T {
    std::thread::scope(|scope| {
        // A panic drops these too, so a failure does not hang.
        let mut working = Vec::new();
        for mut round in rounds {
            let (sender, done) = channel::<()>();
            working.push(sender);
            scope.spawn(move || {
                round();
                while done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                    round();
                }
                round();
            });
        }
        work()
    })
}

/// Runs `work` while every flow is busy. UDP is not sent again, so a gap of one packet fails this.
pub fn under_traffic(tcp: &mut [Connection], udp: &[Datagrams], work: impl FnOnce()) {
    let round = || {
        tcp.iter_mut().for_each(Connection::exchange);
        udp.iter().for_each(|flow| flow.exchange(100));
    };
    repeating([round], Duration::from_micros(200), work);
}

/// Opens a TCP connection and a UDP flow, and returns a round of one exchange on each.
pub fn exchanges(from: &Host, to: &Host) -> impl FnMut() + Send + use<> {
    let (mut tcp, udp) = (Connection::open(from, to), Datagrams::open(from, to));
    move || {
        tcp.exchange();
        udp.exchange(100);
    }
}
