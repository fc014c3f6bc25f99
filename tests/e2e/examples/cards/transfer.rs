//! Runs bulk TCP between pods and the host `store`, and counts the bytes at the receiver.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use eniac_e2e::{Connection, Host, Lab, retry_on_eintr, wait_timeout};
use socket2::SockRef;

use socket2::Domain;

use crate::shared::{interrupt, tcp_socket};

/// In this time the token buckets use up their bursts, and the flows become old enough to be cached.
const WARM_UP: Duration = Duration::from_secs(1);
/// The length of a run whose rate is compared with a limit.
pub const MEASURED: Duration = Duration::from_secs(8);
/// The length of a control run, which only has to show a rate far above a limit.
pub const BRIEF: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 128 * 1024;

#[derive(Clone, Copy)]
pub enum Direction {
    Download,
    Upload,
}

/// Mbit/s of payload, by the source address that the store saw.
pub struct Goodput(pub BTreeMap<Ipv4Addr, f64>);

impl Goodput {
    pub fn total(&self) -> f64 {
        self.0.values().sum()
    }
}

/// Each pod opens `each` connections, and all run at once.
pub fn run(
    lab: &Lab,
    pods: &[impl Deref<Target = Host>],
    each: usize,
    direction: Direction,
    length: Duration,
) -> Goodput {
    let connections = open(lab, pods, each);
    let counts: Vec<_> = connections.iter().map(|_| AtomicUsize::new(0)).collect();
    let read = || counts.iter().map(|count| count.load(Ordering::Relaxed)).collect::<Vec<_>>();
    let (before, after, seconds) = thread::scope(|scope| {
        for (Connection { client, server, .. }, count) in connections.iter().zip(&counts) {
            let (from, to) = match direction {
                Direction::Download => (server, client),
                Direction::Upload => (client, server),
            };
            scope.spawn(|| send(from));
            scope.spawn(|| receive(to, count));
        }
        thread::sleep(WARM_UP);
        let before = read();
        let start = Instant::now();
        thread::sleep(length);
        let measured = (before, read(), start.elapsed().as_secs_f64());
        connections.iter().flat_map(|connection| [&connection.client, &connection.server]).for_each(abort);
        measured
    });
    interrupt::check();
    lab.assert_vpc_dropped_nothing();

    let mut by_source = BTreeMap::new();
    for ((connection, before), after) in connections.iter().zip(before).zip(after) {
        // The factor converts bytes to megabits.
        *by_source.entry(*connection.seen.ip()).or_default() += 8e-6 * (after - before) as f64 / seconds;
    }
    Goodput(by_source)
}

fn open(lab: &Lab, pods: &[impl Deref<Target = Host>], each: usize) -> Vec<Connection> {
    let store = lab.host("store");
    let listener = store.enter(|| tcp_socket(Domain::IPV4)).unwrap();
    listener.bind(&SocketAddrV4::new(store.address(), 0).into()).unwrap();
    listener.listen(16).unwrap();
    let address = listener.local_addr().unwrap();
    let listener = TcpListener::from(listener);
    let connect = |pod: &Host| {
        let client = pod.enter(|| tcp_socket(Domain::IPV4)).unwrap();
        client.connect_timeout(&address, wait_timeout()).unwrap();
        Connection::accept(client.into(), &listener)
    };
    pods.iter().flat_map(|pod| (0..each).map(|_| connect(pod))).collect()
}

fn send(mut stream: &TcpStream) {
    let buffer = vec![0x5a; BUFFER_BYTES];
    while stream.write_all(&buffer).is_ok() {}
}

fn receive(mut stream: &TcpStream, count: &AtomicUsize) {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) = retry_on_eintr(|| stream.read(&mut buffer)) {
        count.fetch_add(length, Ordering::Relaxed);
    }
}

/// Ends the loops of [`send`] and [`receive`]. Unsent data is discarded with the socket, so it does not affect the next
/// measurement.
fn abort(stream: &TcpStream) {
    // Both calls fail only if the other end's reset arrived first.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
    let _ = stream.shutdown(Shutdown::Both);
}
