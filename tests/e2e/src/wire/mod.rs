//! Sends and captures raw packets.

mod packet;

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

pub use self::packet::*;
use crate::{Family, Host, retry_on_eintr, wait_timeout};

/// A new TUN device in this thread's namespace. What is written to it arrives there as an IP packet.
pub fn tun(name: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    // An `ifreq`: the name, then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the call reads and writes one `ifreq`, which is the buffer's size.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    device
}

/// Raw sockets that capture a host's incoming packets of one IP family, and send packets from the host unmodified.
pub struct Wire {
    /// A packet socket, which receives and sends whole Ethernet frames.
    frames: Socket,
    /// A raw IP socket, whose packets the host routes.
    raw: Socket,
    /// The link and the Ethernet header by which the last packet came.
    return_path: Option<(SockAddr, Vec<u8>)>,
}

impl Wire {
    pub fn open<A: Family>(host: &Host<A>) -> Self {
        let (ethertype, domain) =
            if A::IS_IPV6 { (libc::ETH_P_IPV6, Domain::IPV6) } else { (libc::ETH_P_IP, Domain::IPV4) };
        let ethertype = Protocol::from(i32::from((ethertype as u16).to_be()));
        let (frames, raw) = host.enter(|| {
            (
                Socket::new(Domain::PACKET, Type::RAW, Some(ethertype)),
                Socket::new(domain, Type::RAW, Some(libc::IPPROTO_RAW.into())),
            )
        });
        Self { frames: frames.unwrap(), raw: raw.unwrap(), return_path: None }
    }

    pub fn send(&self, packet: &Packet) {
        self.raw.send_to(&packet.0, &SocketAddr::new(packet.ends()[1].ip(), 0).into()).unwrap();
    }

    /// Sends a frame back the way that the last packet came. If the frame is larger than a memory page, Linux puts only
    /// its Ethernet header in the linear area of the skb.
    pub fn send_back(&self, packet: &Packet) {
        let (link, header) = self.return_path.as_ref().unwrap();
        self.frames
            .send_to(&[&header[6..12], &header[..6], &header[12..], &packet.0].concat(), link)
            .unwrap();
    }

    /// Like `send_back`, with a VLAN tag.
    pub fn send_back_tagged(&self, vlan: u16, packet: &Packet) {
        self.send_back_with_tags(&[vlan], packet);
    }

    /// Like `send_back`, with one tag for each of `vlans`.
    pub fn send_back_with_tags(&self, vlans: &[u16], packet: &Packet) {
        let (link, header) = self.return_path.as_ref().unwrap();
        // 0x8100 is the EtherType of an 802.1Q tag.
        let tags: Vec<_> = vlans.iter().flat_map(|vlan| [0x8100, *vlan]).flat_map(u16::to_be_bytes).collect();
        let frame = [&header[6..12], &header[..6], &tags, &header[12..], &packet.0].concat();
        self.frames.send_to(&frame, link).unwrap();
    }

    /// The frames that have arrived and not been read yet, including their Ethernet headers.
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
        self.next(protocol, wait_timeout()).unwrap_or_else(|| panic!("no packet of protocol {protocol} came"))
    }

    /// Waits for a packet of the IP protocol `protocol`, discards other packets, and records the return path.
    pub fn next(&mut self, protocol: u8, timeout: Duration) -> Option<Packet> {
        let deadline = Instant::now() + timeout;
        loop {
            let left = deadline.checked_duration_since(Instant::now())?;
            self.frames.set_read_timeout(Some(left.max(Duration::from_millis(1)))).unwrap();
            let link = retry_on_eintr(|| self.frames.peek_sender()).ok()?;
            let mut frame = vec![0; 65600];
            let length = (&self.frames).read(&mut frame).unwrap();
            let packet = Packet(frame[14..length].to_vec());
            if packet.protocol() == protocol {
                self.return_path = Some((link, frame[..14].to_vec()));
                return Some(packet);
            }
        }
    }
}
