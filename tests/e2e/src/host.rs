//! A node, a host or a pod: commands on it, and sockets in its namespace.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::lab::stdout_of;
use crate::{Family, patience, program};

/// Its sockets and its address are of the family `A`.
#[derive(Clone, Debug)]
pub struct Host<A = Ipv4Addr> {
    lab: String,
    pub name: String,
    family: PhantomData<A>,
}

impl Host {
    pub(crate) fn new(lab: &str, name: &str) -> Self {
        Self { lab: lab.into(), name: name.into(), family: PhantomData }
    }

    pub fn over<A: Family>(&self) -> Host<A> {
        Host { lab: self.lab.clone(), name: self.name.clone(), family: PhantomData }
    }

    pub fn ipv6(&self) -> Host<Ipv6Addr> {
        self.over()
    }
}

impl<A: Family> Host<A> {
    pub fn netns(&self) -> String {
        format!("/run/netns/{}-{}", self.lab, self.name)
    }

    /// Takes the program and its arguments.
    pub fn command(&self) -> Command {
        let mut command = Command::new(program("eniac-sim"));
        command.args(["exec", &self.lab, &self.name, "--"]);
        command
    }

    /// Runs a shell script, every line of which must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        stdout_of(script, self.command().args(["sh", "-ec", script]).output().unwrap())
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.command().args(["sh", "-ec", script]).output().unwrap().status.success()
    }

    /// Moves the calling thread into the host's network namespace for good.
    pub fn join(&self) {
        setns(File::open(self.netns()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Sockets that `work` opens stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.join();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// The source of its packets to the internet. Connecting a UDP socket sends nothing.
    pub fn address(&self) -> A {
        let socket = self.udp(0);
        socket.connect(A::FAR.at(9).into()).unwrap();
        A::of(A::endpoint(socket.local_addr().unwrap()))
    }

    pub fn at(&self, port: u16) -> A::Endpoint {
        self.address().at(port)
    }

    /// Port 0 is any.
    pub fn udp(&self, port: u16) -> UdpSocket {
        let socket = self.enter(|| UdpSocket::bind(A::ANY.at(port).into())).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket
    }

    pub fn listen(&self, port: u16) -> TcpListener {
        let socket = self.tcp(port);
        socket.listen(4096).unwrap();
        socket.into()
    }

    pub fn dial(&self, from_port: u16, to: A::Endpoint, timeout: Duration) -> io::Result<TcpStream> {
        let socket = self.tcp(from_port);
        socket.connect_timeout(&to.into().into(), timeout)?;
        Ok(socket.into())
    }

    /// Accepted connections inherit the timeouts.
    fn tcp(&self, port: u16) -> Socket {
        let own: SocketAddr = A::ANY.at(port).into();
        let socket = self.enter(|| Socket::new(Domain::for_address(own), Type::STREAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket.set_write_timeout(Some(patience())).unwrap();
        socket.bind(&own.into()).unwrap();
        socket
    }

    /// `options` are ping's.
    pub fn pings(&self, target: A, options: &str) -> bool {
        self.succeeds(&format!(
            "ping -c 1 -W {} {options} {target}",
            4 * crate::moment().as_millis().div_ceil(1000)
        ))
    }

    /// The address from which `other` sees this host's TCP and UDP come. Both must get an answer.
    #[track_caller]
    pub fn seen_by(&self, other: &Self) -> A {
        let (tcp, udp) =
            (crate::Connection::open(self, other).seen, crate::Datagrams::open(self, other).seen);
        assert_eq!(A::of(tcp), A::of(udp), "TCP and UDP from {} differ", self.name);
        A::of(tcp)
    }
}
