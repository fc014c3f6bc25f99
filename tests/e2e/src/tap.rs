//! Capturing what leaves a node, on all of its links at once.

use std::collections::HashMap;
use std::io::Read;
use std::net::Ipv4Addr;

use nix::libc;
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::Host;
use crate::wire::Packet;

pub struct Tap {
    socket: Socket,
    host: Host,
}

impl Tap {
    pub fn open(host: &Host) -> Self {
        let socket = host.enter(packet_socket);
        socket.set_recv_buffer_size(4 << 20).unwrap();
        Self { socket, host: host.clone() }
    }

    /// The packets that have been sent to `destination`, each with the name of its link. They are captured after the tc
    /// egress programs have run.
    pub fn sent_to(&self, destination: Ipv4Addr) -> Vec<(String, Packet)> {
        let links: serde_json::Value = serde_json::from_str(&self.host.run("ip -json link")).unwrap();
        let named = |link: &serde_json::Value| {
            (link["ifindex"].as_i64().unwrap(), link["ifname"].as_str().unwrap().to_owned())
        };
        let names: HashMap<_, _> = links.as_array().unwrap().iter().map(named).collect();
        let mut sent = Vec::new();
        while let Ok(link) = self.socket.peek_sender() {
            let link = link_of(&link);
            let mut bytes = vec![0; 256];
            let length = (&self.socket).read(&mut bytes).unwrap();
            let packet = Packet(bytes[..length].to_vec());
            let is_ipv4 = link.sll_protocol == (libc::ETH_P_IP as u16).to_be();
            if is_ipv4
                && link.sll_pkttype == libc::PACKET_OUTGOING
                && *packet.destination().ip() == destination
            {
                sent.push((names[&link.sll_ifindex.into()].clone(), packet));
            }
        }
        sent
    }
}

/// Opens a socket that receives the packets of all links without their Ethernet headers, and does not block.
pub(crate) fn packet_socket() -> Socket {
    let all = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(all)).unwrap()
}

pub(crate) fn link_of(sender: &SockAddr) -> libc::sockaddr_ll {
    // SAFETY: the storage is large enough and aligned for any address, and every bit pattern is a `sockaddr_ll`.
    unsafe { *sender.as_ptr().cast() }
}
