//! Builds and checks raw packets. The checksum code is independent of the eBPF programs' code.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use crate::v4;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;
pub const HOP_BY_HOP: u8 = 0;
pub const FRAGMENT: u8 = 44;
pub const DESTINATION_OPTIONS: u8 = 60;
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0)));
    // Only all-zero data sums to 0, and a receiver accepts no sum other than 0xffff.
    !words.sum::<u64>().checked_sub(1).map_or(0, |sum| sum % 0xffff + 1) as u16
}

/// An SCTP INIT or an INIT ACK, with a parameter that pads it to `length` bytes.
pub fn sctp_handshake(ports: [u16; 2], is_answer: bool, length: u16) -> Vec<u8> {
    let [high, low] = (length - 12).to_be_bytes();
    let chunk = [1 + u8::from(is_answer), 0, high, low, 0, 0, 0, 77, 0, 0, 255, 255, 0, 1, 0, 1, 0, 0, 0, 1];
    let tag = [0, 0, 0, if is_answer { 77 } else { 0 }];
    let mut packet = [&ports.map(u16::to_be_bytes).concat()[..], &tag, &[0; 4], &chunk, &[0x80, 5]].concat();
    packet.extend((length - 32).to_be_bytes());
    packet.resize(length.into(), 0x5a);
    // SCTP's checksum is CRC-32C, with this polynomial in reversed bit order.
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    let crc = !packet.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift));
    packet[8..12].copy_from_slice(&crc.to_le_bytes());
    packet
}

/// An IP packet. Its header includes any options or extension headers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet(pub Vec<u8>);

impl Packet {
    pub fn ip(
        source: impl Into<IpAddr>,
        destination: impl Into<IpAddr>,
        protocol: u8,
        payload: &[u8],
    ) -> Self {
        // The TTL is 64, and the IPv4 id or IPv6 flow label is 0x1234. `with_header` fills in the length and checksum.
        let header = match (source.into(), destination.into()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                [&[0x45, 0, 0, 0, 0x12, 0x34, 0, 0, 64, protocol, 0, 0][..], &from.octets(), &to.octets()]
                    .concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                [&[0x60, 0, 0x12, 0x34, 0, 0, protocol, 64][..], &from.octets(), &to.octets()].concat()
            }
            ends => panic!("{ends:?} are of two families"),
        };
        Self([&header, payload].concat()).with_header(|_| {})
    }

    pub fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, data: &[u8]) -> Self {
        let from = from.into();
        let to = to.into();
        let header = [from.port(), to.port(), 8 + data.len() as u16, 0].map(u16::to_be_bytes).concat();
        Self::ip(from.ip(), to.ip(), UDP, &[&header, data].concat()).with_transport_checksum()
    }

    pub fn tcp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, flags: u8, sequence: u32) -> Self {
        Self::segment(from, to, flags, [sequence, 1], &[])
    }

    /// `numbers` are the sequence number and the acknowledgement.
    pub fn segment(
        from: impl Into<SocketAddr>,
        to: impl Into<SocketAddr>,
        flags: u8,
        numbers: [u32; 2],
        data: &[u8],
    ) -> Self {
        let from = from.into();
        let to = to.into();
        let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        // The data offset (5 words), the flags, the largest window, the checksum and the urgent pointer.
        let rest = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
        let segment = [&ports[..], &numbers.map(u32::to_be_bytes).concat(), &rest, data].concat();
        Self::ip(from.ip(), to.ip(), TCP, &segment).with_transport_checksum()
    }

    /// An ICMP or ICMPv6 packet, depending on the addresses. The checksum field of `message` must be zero.
    pub fn icmp(source: IpAddr, destination: IpAddr, message: &[u8]) -> Self {
        Self::ip(source, destination, if source.is_ipv6() { ICMPV6 } else { ICMP }, message)
            .with_transport_checksum()
    }

    /// A host-unreachable from `sender`, quoting the header and `bytes` more bytes of `about`.
    pub fn unreachable(sender: Ipv4Addr, about: &Self, bytes: usize) -> Self {
        let message = [&[3, 1, 0, 0, 0, 0, 0, 0], &about.0[..about.header_length() + bytes]].concat();
        Self::icmp(sender.into(), about.ends()[0].ip(), &message)
    }

    /// Changes the header, and updates its length and checksum.
    pub fn with_header(self, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut header = self.0[..self.header_length()].to_vec();
        change(&mut header);
        if self.is_ipv6() {
            let length = (header.len() - 40 + self.payload().len()) as u16;
            header[4..6].copy_from_slice(&length.to_be_bytes());
            return Self([&header, self.payload()].concat());
        }
        header[0] = 0x40 | (header.len() / 4) as u8;
        let length = (header.len() + self.payload().len()) as u16;
        header[2..4].copy_from_slice(&length.to_be_bytes());
        header[10..12].fill(0);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        Self([&header, self.payload()].concat())
    }

    pub fn with_ttl(self, ttl: u8) -> Self {
        let at = if self.is_ipv6() { 7 } else { 8 };
        self.with_header(|header| header[at] = ttl)
    }

    /// In IPv6, this sets the traffic class.
    pub fn with_tos(self, tos: u8) -> Self {
        if self.is_ipv6() {
            self.with_header(|header| {
                header[0] = 0x60 | tos >> 4;
                header[1] = tos << 4;
            })
        } else {
            self.with_header(|header| header[1] = tos)
        }
    }

    /// IPv6 has no id, so there this sets the flow label.
    pub fn with_id(self, id: u16) -> Self {
        let at = if self.is_ipv6() { 2 } else { 4 };
        self.with_header(|header| header[at..at + 2].copy_from_slice(&id.to_be_bytes()))
    }

    /// Puts an IPv6 extension header before any others. `body` is all but its first two bytes.
    pub fn with_extension(self, kind: u8, body: &[u8]) -> Self {
        self.with_header(|header| {
            let next = std::mem::replace(&mut header[6], kind);
            header.splice(40..40, [&[next, (body.len() / 8) as u8], body].concat());
        })
    }

    pub fn with_payload(&self, payload: &[u8]) -> Self {
        Self([&self.0[..self.header_length()], payload].concat()).with_header(|_| {})
    }

    /// Sets a TCP segment's window to zero.
    pub fn with_closed_window(&self) -> Self {
        self.with_payload(&[&self.payload()[..14], &[0; 4], &self.payload()[18..]].concat())
            .with_transport_checksum()
    }

    /// Splits the packet into fragments of `size` payload bytes, which must be a multiple of 8.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Self> {
        let count = self.payload().len().div_ceil(size);
        let fragment = |(index, part): (usize, &[u8])| {
            if self.is_ipv6() {
                let field = (index * size) as u16 | u16::from(index + 1 < count);
                return self
                    .with_payload(part)
                    .with_extension(FRAGMENT, &[field, 0, id].map(u16::to_be_bytes).concat());
            }
            // The field holds the offset in units of 8 bytes, and 0x2000 is the flag "more fragments".
            let field = (index * size / 8) as u16 | if index + 1 < count { 0x2000 } else { 0 };
            self.with_payload(part).with_header(|header| {
                header[4..8].copy_from_slice(&[id, field].map(u16::to_be_bytes).concat())
            })
        };
        self.payload().chunks(size).enumerate().map(fragment).collect()
    }

    fn with_transport_checksum(mut self) -> Self {
        // The offset of the checksum field in the TCP, UDP or ICMP header.
        let offset = match self.protocol() {
            TCP => 16,
            UDP => 6,
            _ => 2,
        };
        let sum = self.transport_checksum();
        let offset = self.header_length() + offset;
        self.0[offset..offset + 2].copy_from_slice(&if sum == 0 { 0xffff } else { sum }.to_be_bytes());
        self
    }

    fn transport_checksum(&self) -> u16 {
        let pseudo =
            [self.addresses(), &[0, self.protocol()], &(self.payload().len() as u16).to_be_bytes()].concat();
        checksum(&[if self.protocol() == ICMP { &[][..] } else { &pseudo }, self.payload()].concat())
    }

    pub fn has_valid_header_checksum(&self) -> bool {
        self.is_ipv6() || checksum(&self.0[..self.header_length()]) == 0
    }

    /// Whether both checksums are right.
    pub fn has_valid_checksums(&self) -> bool {
        self.has_valid_header_checksum() && self.transport_checksum() == 0
    }

    pub fn is_ipv6(&self) -> bool {
        self.0[0] >> 4 == 6
    }

    fn addresses(&self) -> &[u8] {
        if self.is_ipv6() { &self.0[8..40] } else { &self.0[12..20] }
    }

    /// The header's length, and the protocol that follows the header.
    fn layout(&self) -> (usize, u8) {
        if !self.is_ipv6() {
            return (usize::from(self.0[0] & 0xf) * 4, self.0[9]);
        }
        let mut length = 40;
        let mut next = self.0[6];
        while [HOP_BY_HOP, FRAGMENT, DESTINATION_OPTIONS].contains(&next) {
            next = self.0[length];
            length += 8 + 8 * usize::from(self.0[length + 1]);
        }
        (length, next)
    }

    fn header_length(&self) -> usize {
        self.layout().0
    }

    pub fn payload(&self) -> &[u8] {
        &self.0[self.header_length()..]
    }

    pub fn protocol(&self) -> u8 {
        self.layout().1
    }

    /// Whether this is a fragment without the transport header. In IPv6 the fragment header must come first.
    pub fn is_later_fragment(&self) -> bool {
        let field = |at: usize| u16::from_be_bytes([self.0[at], self.0[at + 1]]);
        if self.is_ipv6() { self.0[6] == FRAGMENT && field(42) >> 3 != 0 } else { field(6) & 0x1fff != 0 }
    }

    pub fn ttl(&self) -> u8 {
        self.0[if self.is_ipv6() { 7 } else { 8 }]
    }

    pub fn source(&self) -> SocketAddrV4 {
        v4(self.ends()[0])
    }

    pub fn destination(&self) -> SocketAddrV4 {
        v4(self.ends()[1])
    }

    /// The source and the destination. The port is 0 if the packet has none.
    pub fn ends(&self) -> [SocketAddr; 2] {
        [0, 1].map(|end| {
            let port =
                self.payload().get(2 * end..2 * end + 2).filter(|_| [TCP, UDP].contains(&self.protocol()));
            let address = if self.is_ipv6() {
                IpAddr::from(self.addresses().as_chunks::<16>().0[end])
            } else {
                IpAddr::from(self.addresses().as_chunks::<4>().0[end])
            };
            SocketAddr::new(address, port.map_or(0, |port| u16::from_be_bytes([port[0], port[1]])))
        })
    }

    /// The packet that this ICMP error quotes.
    pub fn quote(&self) -> Self {
        Self(self.payload()[8..].to_vec())
    }
}
