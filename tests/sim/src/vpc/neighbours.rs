//! The routers' answers to neighbour solicitations.
//!
//! The kernel's proxy wants an entry for each address, which a /80 rules out. So the ports' rules let
//! solicitations up, and a thread of the server judges and answers them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv6Net};
use nix::libc;
use nix::net::if_::if_indextoname;
use nix::sys::socket::{LinkAddr, MsgFlags, recvfrom, sendto};

use super::ROUTER6;
use super::plan::Plan;
use crate::cloud::{block_of, link_local, mac_bytes};
use crate::os::netns::Netns;
use crate::os::packet;

const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
/// Shows that a message has crossed no router.
const HOP_LIMIT: u8 = 255;
const FLAG_ROUTER: u8 = 0x80;
const FLAGS_SOLICITED_OVERRIDE: u8 = 0x60;
const UNANSWERED: &str = "arp_unanswered";

#[derive(Clone, Default)]
pub struct Neighbours(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By the port's name.
    links: BTreeMap<String, Link>,
    dropped: BTreeMap<&'static str, u64>,
}

struct Link {
    mac: [u8; 6],
    router_mac: [u8; 6],
    subnet: Option<Ipv6Net>,
    owned: BTreeSet<IpNet>,
}

impl Link {
    fn owns(&self, address: Ipv6Addr) -> bool {
        [address.into(), block_of(address)].iter().any(|unit| self.owned.contains(&IpNet::V6(*unit)))
    }
}

impl Neighbours {
    /// The thread ends with the server.
    pub fn serve(&self, switch: &Netns) -> Result<()> {
        switch.within(|| {
            let (socket, neighbours) = (packet::open(None, libc::ETH_P_IPV6)?, self.clone());
            thread::spawn(move || {
                loop {
                    // A port can go away under a solicitation, and the others must still be served.
                    if let Err(error) = neighbours.serve_one(&socket) {
                        eprintln!("a neighbour solicitation is lost: {error:#}");
                    }
                }
            });
            Ok(())
        })
    }

    pub fn follow(&self, plan: &Plan) {
        let links = plan.ports.iter().filter(|_| plan.ipv6).map(|(name, port)| {
            let link = Link {
                mac: mac_bytes(&port.mac),
                router_mac: mac_bytes(&port.segment.router_mac),
                subnet: port.segment.ipv6_cidr,
                owned: port.owned.iter().copied().filter(|unit| unit.addr().is_ipv6()).collect(),
            };
            (name.clone(), link)
        });
        self.lock().links = links.collect();
    }

    pub fn dropped(&self) -> BTreeMap<&'static str, u64> {
        self.lock().dropped.clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve_one(&self, socket: &OwnedFd) -> Result<()> {
        let mut frame = [0; 1500];
        let (length, place) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut frame)?;
        let place = place.context("it came from no device")?;
        let port = if_indextoname(place.ifindex().try_into()?)?;
        let mut state = self.lock();
        match state.answer(&port.to_string_lossy(), &frame[..length]) {
            Ok(answer) => drop(sendto(socket.as_raw_fd(), &answer, &place, MsgFlags::MSG_DONTWAIT)?),
            Err(reason) => *state.dropped.entry(reason).or_default() += 1,
        }
        Ok(())
    }
}

impl State {
    /// The frame to send back, or the reason for the drop. The port's rules have checked the source MAC.
    fn answer(&self, port: &str, frame: &[u8]) -> Result<Vec<u8>, &'static str> {
        let link = self.links.get(port).ok_or(UNANSWERED)?;
        let Solicitation { to_mac, source, destination, target, source_mac } =
            Solicitation::parse(frame).ok_or(UNANSWERED)?;
        if (source != link_local(link.mac) && !link.owns(source))
            || source_mac.is_some_and(|mac| mac != link.mac)
        {
            return Err("source_check");
        }
        let [.., a, b, c] = target.octets();
        let group = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
        if to_mac != link.router_mac && (destination, to_mac) != (group, [0x33, 0x33, 0xff, a, b, c]) {
            return Err(if destination.is_multicast() { UNANSWERED } else { "wrong_router_mac" });
        }
        let is_neighbour = link.subnet.is_some_and(|subnet| subnet.contains(&target))
            && !link.owns(target)
            && self.links.values().any(|other| other.owns(target));
        if !(target == ROUTER6 || is_neighbour) || ![group, target].contains(&destination) {
            return Err(UNANSWERED);
        }

        let flags = FLAGS_SOLICITED_OVERRIDE | if target == ROUTER6 { FLAG_ROUTER } else { 0 };
        let start = [ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
        let mut message = [&start[..], &target.octets(), &[TARGET_MAC, 1], &link.router_mac].concat();
        let sum = checksum(target, source, &message);
        message[2..4].copy_from_slice(&sum.to_be_bytes());
        let header = [0x86, 0xdd, 0x60, 0, 0, 0, 0, message.len() as u8, ICMPV6, HOP_LIMIT];
        Ok([&link.mac[..], &link.router_mac, &header, &target.octets(), &source.octets(), &message].concat())
    }
}

struct Solicitation {
    to_mac: [u8; 6],
    source: Ipv6Addr,
    destination: Ipv6Addr,
    target: Ipv6Addr,
    source_mac: Option<[u8; 6]>,
}

impl Solicitation {
    /// None for what RFC 4861 has a node discard.
    fn parse(frame: &[u8]) -> Option<Self> {
        let (to_mac, packet) = (field(frame, 0)?, frame.get(14..)?);
        let (source, destination) = (field::<16>(packet, 8)?.into(), field::<16>(packet, 24)?.into());
        let message = packet.get(40..40 + usize::from(u16::from_be_bytes(field(packet, 4)?)))?;
        if field(packet, 6)? != [ICMPV6, HOP_LIMIT]
            || field(message, 0)? != [SOLICITATION, 0]
            || checksum(source, destination, message) != 0
        {
            return None;
        }
        let (mut options, mut source_mac) = (message.get(24..)?, None);
        while !options.is_empty() {
            let [kind, words] = field(options, 0).filter(|[_, words]| *words > 0)?;
            if kind == SOURCE_MAC {
                source_mac = Some(field(options, 2)?);
            }
            options = options.get(8 * usize::from(words)..)?;
        }
        Some(Self { to_mac, source, destination, target: field::<16>(message, 8)?.into(), source_mac })
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// 0 for a message that holds its right checksum.
fn checksum(source: Ipv6Addr, destination: Ipv6Addr, message: &[u8]) -> u16 {
    let words =
        message.chunks(2).map(|pair| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]));
    let header = source.segments().into_iter().chain(destination.segments());
    let all = header.chain([message.len() as u16, ICMPV6.into()]).chain(words);
    !all.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
