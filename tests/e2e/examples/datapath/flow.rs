//! The workloads. One thread drives both ends, so a packet has arrived by the time its sending returns.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Instant;

use eniac_e2e::wait_timeout;
use socket2::{Domain, Socket, Type};

use crate::contender::Path;
use crate::shared::tcp_socket;

const MESSAGE: [u8; 64] = [0x5a; 64];
/// The number of bytes that one step of `Bulk` carries.
const BULK_BYTES: usize = 256 * 1024;

/// The kind of traffic that is timed. Each variant describes one *step*, the unit that is repeated. Short flows are
/// last, since the table entries that they leave behind would slow the other workloads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workload {
    /// A TCP request and its reply, on an open connection.
    Request,
    /// One datagram from the client.
    Udp,
    /// An upload of [`BULK_BYTES`] on an open connection.
    Bulk,
    /// Like `Request`, while another CPU does the same through the same pod.
    ParallelRequest,
    /// A new TCP connection, which carries one request and its reply and is then closed.
    Connect,
    /// A datagram from a new socket and its reply, as in a DNS lookup.
    Query,
    /// Like `Connect`, while another CPU does the same through the same pod.
    ParallelConnect,
}

impl Workload {
    pub const ALL: [Self; 7] = [
        Self::Request,
        Self::Udp,
        Self::Bulk,
        Self::ParallelRequest,
        Self::Connect,
        Self::Query,
        Self::ParallelConnect,
    ];

    /// The number of steps that are timed together as one sample. A sample takes a millisecond or two, because a shared
    /// machine changes speed many times a second.
    pub const fn steps_per_sample(self) -> usize {
        match self {
            Self::Request | Self::ParallelRequest => 100,
            Self::Udp => 150,
            Self::Bulk => 12,
            Self::Connect | Self::Query | Self::ParallelConnect => 12,
        }
    }

    pub fn is_long_lived(self) -> bool {
        self < Self::Connect
    }

    pub fn is_parallel(self) -> bool {
        matches!(self, Self::ParallelRequest | Self::ParallelConnect)
    }

    /// Converts the time of a step to the reported unit: Gbit/s for `Bulk`, and otherwise µs.
    pub fn figure(self, seconds_per_step: f64) -> f64 {
        match self {
            Self::Bulk => (8 * BULK_BYTES) as f64 / seconds_per_step / 1e9,
            _ => seconds_per_step * 1e6,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Request => "request",
            Self::Udp => "udp",
            Self::Bulk => "bulk",
            Self::ParallelRequest => "parallel-request",
            Self::Connect => "connect",
            Self::Query => "query",
            Self::ParallelConnect => "parallel-connect",
        })
    }
}

pub struct Flow<'a> {
    pub path: Path<'a>,
    sockets: Sockets,
}

enum Sockets {
    Request(Connection),
    Udp { client: UdpSocket, server: UdpSocket },
    Bulk(Connection, Vec<u8>),
    Connect(TcpListener),
    Query(UdpSocket),
}

impl<'a> Flow<'a> {
    /// Like `enter`, leaves the calling thread in the client's namespace.
    pub fn open(workload: Workload, path: Path<'a>) -> io::Result<Self> {
        let sockets = match workload {
            Workload::Request | Workload::ParallelRequest => Sockets::Request(Connection::long_lived(&path)?),
            Workload::Udp => {
                let server = bind(&path)?;
                // Conntrack and NAT soon expire a flow that was never answered.
                let client = query(&path, &server)?;
                Sockets::Udp { client, server }
            }
            Workload::Bulk => {
                let connection = Connection::long_lived(&path)?;
                connection.client.set_nonblocking(true)?;
                connection.server.set_nonblocking(true)?;
                Sockets::Bulk(connection, vec![0x5a; BULK_BYTES])
            }
            Workload::Connect | Workload::ParallelConnect => Sockets::Connect(listen(&path)?),
            Workload::Query => Sockets::Query(bind(&path)?),
        };
        Ok(Self { path, sockets })
    }

    /// Call this before `run`, so that new connections start from the pod.
    pub fn enter(&self) {
        self.path.client.join();
    }

    pub fn run(&mut self, steps: usize) -> io::Result<()> {
        (0..steps).try_for_each(|_| match &mut self.sockets {
            Sockets::Request(connection) => connection.exchange(),
            Sockets::Udp { client, server } => pass_datagram(client, server, &self.path).map(drop),
            Sockets::Bulk(connection, buffer) => connection.upload(buffer),
            Sockets::Query(server) => query(&self.path, server).map(drop),
            Sockets::Connect(listener) => {
                let mut connection = Connection::open(&self.path, listener)?;
                connection.exchange()?;
                connection.close()
            }
        })
    }
}

fn check_source(seen: SocketAddr, path: &Path) -> io::Result<()> {
    if seen.ip() == path.source {
        Ok(())
    } else {
        Err(io::Error::other(format!("the server saw {seen}, not {}", path.source)))
    }
}

/// Accepted connections inherit the listener's options.
fn listen(path: &Path) -> io::Result<TcpListener> {
    path.server.join();
    let listener = tcp_socket(Domain::for_address(path.dialled))?;
    path.client.join();
    listener.set_reuse_address(true)?;
    listener.bind(&path.served.into())?;
    listener.listen(16)?;
    Ok(listener.into())
}

fn bind(path: &Path) -> io::Result<UdpSocket> {
    path.server.join();
    let server = UdpSocket::bind(path.served)?;
    path.client.join();
    server.set_read_timeout(Some(wait_timeout()))?;
    Ok(server)
}

/// Sends a datagram from a new socket, answers it, and returns that socket.
fn query(path: &Path, server: &UdpSocket) -> io::Result<UdpSocket> {
    let client = Socket::new(Domain::for_address(path.dialled), Type::DGRAM, None)?;
    client.connect(&path.dialled.into())?;
    client.set_read_timeout(Some(wait_timeout()))?;
    let client = client.into();
    server.send_to(&MESSAGE, pass_datagram(&client, server, path)?)?;
    client.recv(&mut [0; MESSAGE.len()])?;
    Ok(client)
}

fn pass_datagram(client: &UdpSocket, server: &UdpSocket, path: &Path) -> io::Result<SocketAddr> {
    client.send(&MESSAGE)?;
    let (_, seen) = server.recv_from(&mut [0; MESSAGE.len()])?;
    check_source(seen, path).map(|()| seen)
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open(path: &Path, listener: &TcpListener) -> io::Result<Self> {
        let client = tcp_socket(Domain::for_address(path.dialled))?;
        client.connect(&path.dialled.into())?;
        let (server, seen) = listener.accept()?;
        check_source(seen, path)?;
        Ok(Self { client: client.into(), server })
    }

    fn long_lived(path: &Path) -> io::Result<Self> {
        let connection = Self::open(path, &listen(path)?)?;
        connection.client.set_nodelay(true)?;
        connection.server.set_nodelay(true)?;
        Ok(connection)
    }

    fn exchange(&mut self) -> io::Result<()> {
        let mut message = MESSAGE;
        self.client.write_all(&message)?;
        self.server.read_exact(&mut message)?;
        self.server.write_all(&message)?;
        self.client.read_exact(&mut message)
    }

    /// Spins rather than sleeps, so that a stall shows as CPU time.
    fn upload(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let progress = |result: io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            other => other,
        };
        let mut sent = 0;
        let mut received = 0;
        let deadline = Instant::now() + wait_timeout();
        while received < buffer.len() {
            if sent < buffer.len() {
                sent += progress(self.client.write(&buffer[sent..]))?;
            }
            received += progress(self.server.read(&mut buffer[received..]))?;
            if Instant::now() > deadline {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }

    /// Closes the client's side and then the server's. Each side must see the other's FIN.
    fn close(self) -> io::Result<()> {
        for (from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.shutdown(Shutdown::Write)?;
            if to.read(&mut [0])? != 0 {
                return Err(io::Error::other("data came instead of a FIN"));
            }
        }
        Ok(())
    }
}
