//! A branch's router asking who has the branch's address.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::sockopt::ReceiveTimeout;
use nix::sys::socket::{MsgFlags, recv, send, setsockopt};
use nix::sys::time::TimeVal;

use super::plan::Plan;
use crate::cloud::{mac_bytes, unit};
use crate::os::netns::Netns;
use crate::os::packet;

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
            plan.ports.iter().find(|(_, port)| port.vlan().is_some() && port.owned.contains(&unit(address)));
        let (name, port) = found.with_context(|| {
            format!("no branch of an attached trunk has {address}; `eniac-sim state` lists them")
        })?;
        let (mac, router) = (mac_bytes(&port.segment.router_mac), port.segment.router.octets());
        let frame = [&[0xff; 6][..], &mac, &ARP, &[REQUEST], &mac, &router, &[0; 6], &address.octets()];
        let socket = switch.within(|| packet::open(Some(name), libc::ETH_P_ARP))?;
        setsockopt(&socket, ReceiveTimeout, &TimeVal::new(0, 100_000))?;
        Ok(Self { socket, frame: frame.concat(), address })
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
