//! Short flows at a steady rate, each from a new socket.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use eniac_e2e::{Pod, retry_on_eintr};
use socket2::Domain;

use crate::shared::{interrupt, tcp_socket};

const FIRST_SERVER_PORT: u16 = 5300;
/// Each pair of a pod and a server port takes an equal share of the load. With fewer pairs, SNAT or a pod's own
/// TIME_WAIT sockets would use up the source ports.
const PAIRS: usize = 64;
/// The timeout is shorter than the second after which a lost SYN is sent again, so one lost packet is a failure.
const TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy)]
pub enum Kind {
    /// A connection with one request and one reply, which the client closes.
    Tcp,
    /// One datagram and its answer.
    Dns,
}

#[derive(Default)]
pub struct Outcome {
    pub attempts: u32,
    pub failures: u32,
}

struct Server {
    address: SocketAddr,
    listener: TcpListener,
    socket: UdpSocket,
}

/// The calling thread must be in the servers' namespace, and is left in a pod's.
pub fn run(kind: Kind, pods: &[Pod], address: Ipv4Addr, per_second: u32, length: Duration) -> Outcome {
    let ports = (FIRST_SERVER_PORT..).take(PAIRS / pods.len());
    let servers: Vec<_> = ports.map(|port| Server::bind((address, port).into()).unwrap()).collect();
    let mut pairs = servers.iter().flat_map(|server| pods.iter().map(move |pod| (pod, server))).cycle();
    let start = Instant::now();
    let mut outcome = Outcome::default();
    while start.elapsed() < length && Duration::from_secs(outcome.attempts.into()) / per_second < length {
        interrupt::check();
        let due = Duration::from_secs(outcome.attempts.into()) / per_second;
        if start.elapsed() < due {
            std::thread::sleep(Duration::from_millis(2));
            continue;
        }
        let (pod, server) = pairs.next().unwrap();
        pod.join();
        let result = match kind {
            Kind::Tcp => server.connect(),
            Kind::Dns => server.ask(outcome.attempts),
        };
        outcome.attempts += 1;
        outcome.failures += u32::from(result.is_err());
    }
    outcome
}

impl Server {
    fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = tcp_socket(Domain::IPV4)?;
        let socket = UdpSocket::bind(address)?;
        listener.set_read_timeout(Some(TIMEOUT))?;
        listener.bind(&address.into())?;
        listener.listen(128)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { address, listener: listener.into(), socket })
    }

    fn connect(&self) -> io::Result<()> {
        let client = tcp_socket(Domain::IPV4)?;
        client.set_read_timeout(Some(TIMEOUT))?;
        client.connect_timeout(&self.address.into(), TIMEOUT)?;
        let client = TcpStream::from(client);
        let (mut server, _) = self.listener.accept()?;
        for (mut from, mut to) in [(&client, &server), (&server, &client)] {
            from.write_all(b"data")?;
            to.read_exact(&mut [0; 4])?;
        }
        drop(client);
        retry_on_eintr(|| server.read(&mut [0])).map(drop)
    }

    fn ask(&self, number: u32) -> io::Result<()> {
        let client = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        let mut buffer = [0; 4];
        client.set_read_timeout(Some(TIMEOUT))?;
        client.connect(self.address)?;
        client.send(&number.to_be_bytes())?;
        let (_, seen) = retry_on_eintr(|| self.socket.recv_from(&mut buffer))?;
        self.socket.send_to(&buffer, seen)?;
        retry_on_eintr(|| client.recv(&mut buffer))?;
        if buffer == number.to_be_bytes() { Ok(()) } else { Err(ErrorKind::InvalidData.into()) }
    }
}
