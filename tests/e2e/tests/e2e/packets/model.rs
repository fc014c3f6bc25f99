//! What translation must do to each packet between one pod, its node and the outside.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use eniac_e2e::wire::{ACK, FIN, RST, SYN, TCP};

use super::anatomy::{DESTINATION, Flow, Layer, Piece, SOURCE, Subject, word};
use super::expected::{Expected, set_address, set_endpoint};

pub enum Fate {
    Unchanged,
    /// With the reason under which it is counted.
    Dropped(&'static str),
    Translated(Expected),
}

/// A flow as its owner sees it, and its local end as the outside does.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub flow: Flow,
    pub outside: SocketAddr,
}

pub struct Model {
    node: IpAddr,
    /// The pod's address is of the family that it lacks, and must never be seen outside.
    goes_out_only: bool,
    pub mappings: Vec<Mapping>,
    /// The local address with which each first fragment went on.
    datagrams: HashMap<(IpAddr, IpAddr, u32, u8), IpAddr>,
}

impl Model {
    pub fn new(node: IpAddr, goes_out_only: bool) -> Self {
        Self { node, goes_out_only, mappings: Vec::new(), datagrams: HashMap::new() }
    }

    /// Ports are drawn at random, so that of a new flow is read from the frame that `left`.
    pub fn outbound(&mut self, ip: &Layer, left: &[u8]) -> Fate {
        let source = ip.address(SOURCE);
        let is_pods = source != self.node;
        let fate = match ip.piece {
            Piece::Later if !is_pods => Fate::Unchanged,
            Piece::Later => self.follow_first(ip, SOURCE).unwrap_or(Fate::Dropped("orphan_fragment")),
            _ => {
                let change = ip.subject(SOURCE).and_then(|subject| {
                    let known = self.mappings.iter().find(|it| it.flow == subject.flow).map(|it| it.outside);
                    let outside = match subject.quote {
                        // The node may speak for a pod, but a pod only for itself.
                        Some(_) => known.filter(|_| !is_pods || subject.flow.local.ip() == source),
                        None => known.or_else(|| self.open(ip, subject.flow, left)),
                    };
                    Some((subject, outside?))
                });
                self.translate(ip, SOURCE, change)
            }
        };
        match fate {
            Fate::Unchanged if is_pods && self.goes_out_only => Fate::Dropped("egress_only"),
            fate => fate,
        }
    }

    /// For a packet to the node's address.
    pub fn inbound(&mut self, ip: &Layer) -> Fate {
        if ip.piece == Piece::Later {
            return self.follow_first(ip, DESTINATION).unwrap_or(Fate::Unchanged);
        }
        let change = ip.subject(DESTINATION).and_then(|subject| {
            let inside = self.owner_of(subject.flow)?;
            Some((subject, inside))
        });
        self.translate(ip, DESTINATION, change)
    }

    fn owner_of(&self, seen: Flow) -> Option<SocketAddr> {
        self.mappings.iter().find(|it| Flow { local: it.outside, ..it.flow } == seen).map(|it| it.flow.local)
    }

    fn open(&mut self, ip: &Layer, flow: Flow, left: &[u8]) -> Option<SocketAddr> {
        let is_nodes = flow.local.ip() == self.node;
        if flow.protocol == TCP {
            let flags = ip.frame[ip.payload + 13] & (FIN | SYN | RST | ACK);
            if flags & RST != 0 || (!is_nodes && flags != SYN) {
                return None;
            }
        }
        let mut outside = flow.local;
        if !is_nodes || self.owner_of(flow).is_some() {
            let port = word(left, ip.port_field(SOURCE));
            outside = (self.node, port).into();
            assert!(port >= 1024 && !(30000..=32767).contains(&port), "a new flow left from port {port}");
            assert_eq!(self.owner_of(Flow { local: outside, ..flow }), None, "port {port} was taken");
        }
        self.mappings.push(Mapping { flow, outside });
        Some(outside)
    }

    fn translate(&mut self, ip: &Layer, local: usize, change: Option<(Subject, SocketAddr)>) -> Fate {
        let change = change.filter(|(subject, to)| subject.flow.local != *to);
        if ip.piece == Piece::First {
            self.datagrams.insert(datagram(ip), change.as_ref().map_or(ip.address(local), |(_, to)| to.ip()));
        }
        let Some((subject, to)) = change else { return Fate::Unchanged };
        Fate::Translated(match subject.quote {
            None => Expected::after(&[*ip], |frame| set_endpoint(frame, ip, local, to)),
            Some(quote) => Expected::after(&[quote, *ip], |frame| {
                set_endpoint(frame, &quote, 1 - local, to);
                set_address(frame, ip, local, to.ip());
            }),
        })
    }

    fn follow_first(&self, ip: &Layer, local: usize) -> Option<Fate> {
        let address = *self.datagrams.get(&datagram(ip))?;
        Some(match address == ip.address(local) {
            true => Fate::Unchanged,
            false => {
                Fate::Translated(Expected::after(&[*ip], |frame| set_address(frame, ip, local, address)))
            }
        })
    }
}

fn datagram(ip: &Layer) -> (IpAddr, IpAddr, u32, u8) {
    (ip.address(SOURCE), ip.address(DESTINATION), ip.id, if ip.is_ipv6 { 0 } else { ip.protocol })
}
