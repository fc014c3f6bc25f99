//! Measures a pod's traffic with a packet socket, as tcpdump in the pod would.

use std::io::Read;

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use crate::tap::{link_of, packet_socket};
use crate::{Family, Host};

/// The socket holds every packet until it is read, so a test may move a few tens of megabytes.
const BUFFER_BYTES: usize = 256 << 20;
const ETHERNET_HEADER_BYTES: usize = 14;

/// IP packets and the bytes of their frames, each as `[sent, received]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Captured {
    pub bytes: [u64; 2],
    pub packets: [u64; 2],
}

pub struct Capture(Socket);

impl Capture {
    pub fn start<A: Family>(pod: &Host<A>) -> Self {
        let socket = pod.enter(packet_socket);
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES).unwrap();
        Self(socket)
    }

    /// Returns what has passed since the last call.
    pub fn take(&self) -> Captured {
        let mut captured = Captured::default();
        let mut buffer = vec![0; 1 << 20];
        while let Ok(sender) = self.0.peek_sender() {
            let link = link_of(&sender);
            let length = (&self.0).read(&mut buffer).unwrap();
            if [libc::ETH_P_IP, libc::ETH_P_IPV6].contains(&u16::from_be(link.sll_protocol).into()) {
                let direction = usize::from(link.sll_pkttype != libc::PACKET_OUTGOING);
                captured.bytes[direction] += (ETHERNET_HEADER_BYTES + length) as u64;
                captured.packets[direction] += 1;
            }
        }
        captured
    }
}
