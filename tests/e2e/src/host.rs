//! A node, a host or a pod: commands on it, and sockets in its namespace.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::lab::stdout_of;
use crate::{patience, program, v4};

#[derive(Clone, Debug)]
pub struct Host {
    lab: String,
    pub name: String,
}

impl Host {
    pub(crate) fn new(lab: &str, name: &str) -> Self {
        Self { lab: lab.into(), name: name.into() }
    }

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
    pub fn address(&self) -> Ipv4Addr {
        let socket = self.udp(0);
        socket.connect("198.51.100.1:9").unwrap();
        *v4(socket.local_addr().unwrap()).ip()
    }

    pub fn at(&self, port: u16) -> SocketAddrV4 {
        SocketAddrV4::new(self.address(), port)
    }

    /// Port 0 is any.
    pub fn udp(&self, port: u16) -> UdpSocket {
        let socket = self.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket
    }

    pub fn listen(&self, port: u16) -> TcpListener {
        let socket = self.tcp(port);
        socket.listen(4096).unwrap();
        socket.into()
    }

    pub fn dial(&self, from_port: u16, to: SocketAddrV4, timeout: Duration) -> io::Result<TcpStream> {
        let socket = self.tcp(from_port);
        socket.connect_timeout(&to.into(), timeout)?;
        Ok(socket.into())
    }

    /// Accepted connections inherit the timeouts.
    fn tcp(&self, port: u16) -> Socket {
        let socket = self.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket.set_write_timeout(Some(patience())).unwrap();
        socket.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port).into()).unwrap();
        socket
    }

    /// `options` are ping's.
    pub fn pings(&self, target: Ipv4Addr, options: &str) -> bool {
        self.succeeds(&format!(
            "ping -c 1 -W {} {options} {target}",
            4 * crate::moment().as_millis().div_ceil(1000)
        ))
    }

    /// The address from which `other` sees this host's TCP and UDP come. Both must get an answer.
    #[track_caller]
    pub fn seen_by(&self, other: &Self) -> Ipv4Addr {
        let (tcp, udp) =
            (crate::Connection::open(self, other).seen, crate::Datagrams::open(self, other).seen);
        assert_eq!(tcp.ip(), udp.ip(), "TCP and UDP from {} differ", self.name);
        *tcp.ip()
    }
}
