//! Packets made and checked by hand, with checksum code that shares nothing with the programs'.

use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::{Host, patience};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0)));
    !((words.sum::<u64>() + 0xfffe) % 0xffff + 1) as u16
}

/// An IPv4 packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet(pub Vec<u8>);

impl Packet {
    pub fn ip(source: Ipv4Addr, destination: Ipv4Addr, protocol: u8, payload: &[u8]) -> Self {
        let header = [
            &[0x45, 0, 0, 0, 0x12, 0x34, 0, 0, 64, protocol, 0, 0][..],
            &source.octets(),
            &destination.octets(),
        ];
        Self([&header.concat(), payload].concat()).with_header(|_| {})
    }

    pub fn udp(from: SocketAddrV4, to: SocketAddrV4, data: &[u8]) -> Self {
        let header = [from.port(), to.port(), 8 + data.len() as u16, 0].map(u16::to_be_bytes).concat();
        Self::ip(*from.ip(), *to.ip(), UDP, &[&header, data].concat()).summed()
    }

    pub fn tcp(from: SocketAddrV4, to: SocketAddrV4, flags: u8, sequence: u32) -> Self {
        Self::segment(from, to, flags, [sequence, 1], &[])
    }

    /// `numbers` are the sequence number and the acknowledgement.
    pub fn segment(from: SocketAddrV4, to: SocketAddrV4, flags: u8, numbers: [u32; 2], data: &[u8]) -> Self {
        let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        let rest = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
        let segment = [&ports[..], &numbers.map(u32::to_be_bytes).concat(), &rest, data].concat();
        Self::ip(*from.ip(), *to.ip(), TCP, &segment).summed()
    }

    /// A host-unreachable from `sender`, quoting the header and so many bytes of `about`.
    pub fn unreachable(sender: Ipv4Addr, about: &Self, bytes: usize) -> Self {
        let message = [&[3, 1, 0, 0, 0, 0, 0, 0], &about.0[..about.header_length() + bytes]].concat();
        Self::ip(sender, *about.source().ip(), ICMP, &message).summed()
    }

    /// Changes the header, and mends its length and checksum.
    pub fn with_header(self, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut header = self.0[..self.header_length()].to_vec();
        change(&mut header);
        header[0] = 0x40 | (header.len() / 4) as u8;
        let length = (header.len() + self.payload().len()) as u16;
        header[2..4].copy_from_slice(&length.to_be_bytes());
        header[10..12].fill(0);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        Self([&header, self.payload()].concat())
    }

    pub fn with_payload(&self, payload: &[u8]) -> Self {
        Self([&self.0[..self.header_length()], payload].concat()).with_header(|_| {})
    }

    pub fn with_closed_window(&self) -> Self {
        self.with_payload(&[&self.payload()[..14], &[0; 4], &self.payload()[18..]].concat()).summed()
    }

    /// `size` is a multiple of 8.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Self> {
        let count = self.payload().len().div_ceil(size);
        let fragment = |(index, part): (usize, &[u8])| {
            let field = (index * size / 8) as u16 | if index + 1 < count { 0x2000 } else { 0 };
            self.with_payload(part).with_header(|header| {
                header[4..8].copy_from_slice(&[id, field].map(u16::to_be_bytes).concat())
            })
        };
        self.payload().chunks(size).enumerate().map(fragment).collect()
    }

    fn summed(mut self) -> Self {
        let offset = match self.protocol() {
            TCP => 16,
            UDP => 6,
            _ => 2,
        };
        let (sum, offset) = (self.transport_checksum(), self.header_length() + offset);
        self.0[offset..offset + 2].copy_from_slice(&if sum == 0 { 0xffff } else { sum }.to_be_bytes());
        self
    }

    fn transport_checksum(&self) -> u16 {
        let pseudo =
            [&self.0[12..20], &[0, self.protocol()], &(self.payload().len() as u16).to_be_bytes()].concat();
        checksum(&[if self.protocol() == ICMP { &[][..] } else { &pseudo }, self.payload()].concat())
    }

    pub fn header_is_sound(&self) -> bool {
        checksum(&self.0[..self.header_length()]) == 0
    }

    /// Whether both checksums are right.
    pub fn is_sound(&self) -> bool {
        self.header_is_sound() && self.transport_checksum() == 0
    }

    fn header_length(&self) -> usize {
        usize::from(self.0[0] & 0xf) * 4
    }

    pub fn payload(&self) -> &[u8] {
        &self.0[self.header_length()..]
    }

    pub fn protocol(&self) -> u8 {
        self.0[9]
    }

    pub fn ttl(&self) -> u8 {
        self.0[8]
    }

    /// The port is 0 where the packet has none.
    pub fn source(&self) -> SocketAddrV4 {
        self.endpoint(12, 0)
    }

    pub fn destination(&self) -> SocketAddrV4 {
        self.endpoint(16, 2)
    }

    fn endpoint(&self, address: usize, port: usize) -> SocketAddrV4 {
        let port = self.payload().get(port..port + 2).filter(|_| [TCP, UDP].contains(&self.protocol()));
        let address: [u8; 4] = self.0[address..address + 4].try_into().unwrap();
        SocketAddrV4::new(address.into(), port.map_or(0, |port| u16::from_be_bytes([port[0], port[1]])))
    }

    /// The packet that this ICMP error quotes.
    pub fn quote(&self) -> Self {
        Self(self.payload()[8..].to_vec())
    }
}

/// A new TUN device in this thread's namespace. What is written to it arrives there as an IP packet.
pub fn tun(name: &str) -> File {
    let device = File::options().write(true).open("/dev/net/tun").unwrap();
    // An `ifreq`: the name, then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the call reads and writes one `ifreq`, which is the buffer's size.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    device
}

/// Sees the IPv4 packets that reach a host, and sends packets from it as they are.
pub struct Wire {
    frames: Socket,
    raw: Socket,
    /// The link and the Ethernet header by which the last packet came.
    way_back: Option<(SockAddr, Vec<u8>)>,
}

impl Wire {
    pub fn open(host: &Host) -> Self {
        let ipv4 = Protocol::from(i32::from((libc::ETH_P_IP as u16).to_be()));
        let (frames, raw) = host.enter(|| {
            (
                Socket::new(Domain::PACKET, Type::RAW, Some(ipv4)),
                Socket::new(Domain::IPV4, Type::RAW, Some(libc::IPPROTO_RAW.into())),
            )
        });
        Self { frames: frames.unwrap(), raw: raw.unwrap(), way_back: None }
    }

    pub fn send(&self, packet: &Packet) {
        self.raw.send_to(&packet.0, &packet.destination().into()).unwrap();
    }

    /// Sends a frame back the way that the last packet came. Linux keeps only the Ethernet header of a
    /// frame of over a page in the linear area.
    pub fn send_back(&self, packet: &Packet) {
        let (link, header) = self.way_back.as_ref().unwrap();
        self.frames
            .send_to(&[&header[6..12], &header[..6], &header[12..], &packet.0].concat(), link)
            .unwrap();
    }

    /// The same, on a VLAN.
    pub fn send_back_tagged(&self, vlan: u16, packet: &Packet) {
        let (link, header) = self.way_back.as_ref().unwrap();
        let frame = [&header[6..12], &header[..6], &[0x81, 0], &vlan.to_be_bytes(), &header[12..], &packet.0]
            .concat();
        self.frames.send_to(&frame, link).unwrap();
    }

    /// The frames that have come and not been read, Ethernet header and all.
    pub fn frames(&mut self) -> Vec<Vec<u8>> {
        let mut frame = vec![0; 65600];
        let next = || {
            let length = recv(self.frames.as_raw_fd(), &mut frame, MsgFlags::MSG_DONTWAIT).ok()?;
            Some(frame[..length].to_vec())
        };
        std::iter::from_fn(next).collect()
    }

    #[track_caller]
    pub fn expect(&mut self, protocol: u8) -> Packet {
        self.next(protocol, patience()).unwrap_or_else(|| panic!("no packet of protocol {protocol} came"))
    }

    pub fn next(&mut self, protocol: u8, timeout: Duration) -> Option<Packet> {
        let deadline = Instant::now() + timeout;
        loop {
            let left = deadline.checked_duration_since(Instant::now())?;
            self.frames.set_read_timeout(Some(left.max(Duration::from_millis(1)))).unwrap();
            let link = self.frames.peek_sender().ok()?;
            let mut frame = vec![0; 65600];
            let length = (&self.frames).read(&mut frame).unwrap();
            let packet = Packet(frame[14..length].to_vec());
            if packet.protocol() == protocol {
                self.way_back = Some((link, frame[..14].to_vec()));
                return Some(packet);
            }
        }
    }
}
