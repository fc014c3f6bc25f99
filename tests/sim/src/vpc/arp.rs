//! A branch's router asking who has the branch's address.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::sockopt::ReceiveTimeout;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, setsockopt, socket};
use nix::sys::time::TimeVal;

use super::plan::Plan;
use crate::os::netns::Netns;

const PATIENCE: Duration = Duration::from_secs(2);
/// The EtherType, then an ARP header for IPv4 over Ethernet up to the last byte of its operation.
const ARP: [u8; 9] = [8, 6, 0, 1, 8, 0, 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

pub struct Question {
    socket: OwnedFd,
    frame: Vec<u8>,
    address: Ipv4Addr,
}

impl Question {
    pub(super) fn new(switch: &Netns, plan: &Plan, address: Ipv4Addr) -> Result<Self> {
        let found =
            plan.ports.iter().find(|(_, port)| port.vlan().is_some() && port.owned.contains(&address));
        let (name, port) = found.with_context(|| {
            format!("no branch of an attached trunk has {address}; `eniac-sim state` lists them")
        })?;
        let mac = port.segment.router_mac.split(':').map(|byte| u8::from_str_radix(byte, 16));
        let (mac, router) = (mac.collect::<Result<Vec<_>, _>>()?, port.segment.router.octets());
        let frame = [&[0xff; 6][..], &mac, &ARP, &[REQUEST], &mac, &router, &[0; 6], &address.octets()];
        Ok(Self { socket: switch.within(|| open(name))?, frame: frame.concat(), address })
    }

    /// The MAC in the answer, which has passed the source check like any other frame.
    pub fn ask(self) -> Result<String> {
        let (socket, deadline) = (self.socket.as_raw_fd(), Instant::now() + PATIENCE);
        send(socket, &self.frame, MsgFlags::empty()).context("cannot ask; has the trunk carrier?")?;
        while Instant::now() < deadline {
            let mut frame = [0; 42];
            match recv(socket, &mut frame, MsgFlags::empty()) {
                Ok(_)
                    if frame[12..21] == ARP
                        && frame[21] == REPLY
                        && frame[28..32] == self.address.octets() =>
                {
                    let bytes: Vec<_> = frame[22..28].iter().map(|byte| format!("{byte:02x}")).collect();
                    return Ok(bytes.join(":"));
                }
                Ok(_) | Err(Errno::EAGAIN | Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot read the answer"),
            }
        }
        bail!("nothing answered for {} in {PATIENCE:?}; `eniac-sim state` counts wrong answers", self.address)
    }
}

/// Bound to ARP, and not to every protocol, it gets only what the port's rules accept.
fn open(device: &str) -> Result<OwnedFd> {
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&socket, ReceiveTimeout, &TimeVal::new(0, 100_000))?;
    let place = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ARP as u16).to_be(),
        sll_ifindex: if_nametoindex(device)?.try_into()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the kernel only reads the address, and is given its size.
    let bound =
        unsafe { libc::bind(socket.as_raw_fd(), (&raw const place).cast(), size_of_val(&place) as u32) };
    Errno::result(bound)?;
    Ok(socket)
}
