//! One case of translation: a flow's well-formed packets there and back, and then odd ones around it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use eniac_e2e::wire::{ACK, ICMP, ICMPV6, Packet, SYN, TCP, UDP};
use fastrand::Rng;

use super::anatomy::{DESTINATION, ETHERNET, Flow, MOST_EXTENSIONS, SOURCE};
use super::cases::Case;
use super::damage;
use super::draw::{self, Message, one_in, pick};
use super::model::{Mapping, Model};
use super::translator::Translator;

const ODD_TURNS: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Request,
    Answer,
    /// From a router, about a request.
    ErrorIn,
    /// From the pod or the node, about an answer.
    ErrorOut,
}

impl Turn {
    const ALL: [Self; 4] = [Self::Request, Self::Answer, Self::ErrorIn, Self::ErrorOut];

    fn local(self) -> usize {
        if matches!(self, Self::Request | Self::ErrorOut) { SOURCE } else { DESTINATION }
    }

    /// Whether the flow's packet, be it only quoted, is on its way out.
    fn is_about_request(self) -> bool {
        matches!(self, Self::Request | Self::ErrorIn)
    }

    fn ends(self, local: SocketAddr, remote: SocketAddr) -> [SocketAddr; 2] {
        if self.is_about_request() { [local, remote] } else { [remote, local] }
    }

    /// The flow's local end in the packet, before and after translation.
    fn views(self, mapping: Mapping) -> [SocketAddr; 2] {
        let Mapping { flow, outside } = mapping;
        if self.local() == SOURCE { [flow.local, outside] } else { [outside, flow.local] }
    }
}

pub struct Conversation<'a> {
    translator: &'a mut Translator,
    case: Case,
    model: Model,
    remote: IpAddr,
    router: IpAddr,
}

impl<'a> Conversation<'a> {
    pub fn new(translator: &'a mut Translator, case: Case, goes_out_only: bool) -> Self {
        let [remote, router] =
            [0, 1].map(|index| stranger(2 * case.number + index, translator.node.is_ipv6()));
        Self { model: Model::new(translator.node, goes_out_only), translator, case, remote, router }
    }

    pub fn hold(mut self) {
        let flow = self.draw_flow(self.translator.pod);
        let pods = self.go_there_and_back(flow);
        if one_in(&mut self.case.rng, 4) {
            let nodes = self.go_there_and_back(Flow { local: pods.outside, ..flow });
            assert_ne!(nodes.outside, pods.outside);
            self.translator.tally.add("the node's flow moved");
        }
        (0..ODD_TURNS).for_each(|_| self.take_odd_turn());
    }

    fn draw_flow(&mut self, local: IpAddr) -> Flow {
        let rng = &mut self.case.rng;
        let protocol = pick(rng, &[TCP, UDP, if local.is_ipv6() { ICMPV6 } else { ICMP }]);
        let remote_port = if [TCP, UDP].contains(&protocol) { draw::number(rng) } else { 0 };
        Flow { protocol, local: (local, draw::number(rng)).into(), remote: (self.remote, remote_port).into() }
    }

    fn draw_message(&mut self, turn: Turn, mapping: Mapping, flags: u8) -> Message {
        let rng = &mut self.case.rng;
        let mut message = Message::draw(rng, mapping.flow.protocol, turn.is_about_request(), flags);
        if one_in(rng, 4) {
            message.balance(turn.ends(pick(rng, &turn.views(mapping)), mapping.flow.remote));
        }
        message
    }

    /// Apart from the model, each packet must become the one that is built from scratch for the other side.
    fn go_there_and_back(&mut self, flow: Flow) -> Mapping {
        let mut mapping = Mapping { flow, outside: flow.local };
        for (index, turn) in [Turn::Request].into_iter().chain(Turn::ALL).enumerate() {
            let message = self.draw_message(turn, mapping, if index == 0 { SYN } else { ACK });
            let (shape, router) = (self.case.rng.u64(..), self.router);
            let build =
                |local| well_formed(Rng::with_seed(shape), turn, &message, local, flow.remote, router);
            let passed: Vec<_> =
                build(turn.views(mapping)[0]).iter().map(|it| self.pass(turn, &it.0)).collect();
            mapping = *self.model.mappings.iter().find(|it| it.flow == flow).unwrap();
            for (passed, twin) in passed.iter().zip(build(turn.views(mapping)[1])) {
                if with_one_zero(&passed[ETHERNET..]) != with_one_zero(&twin.0) {
                    self.case.note("built from scratch", &twin.0);
                    panic!("a well-formed packet did not become its twin");
                }
            }
        }
        mapping
    }

    fn take_odd_turn(&mut self) {
        let (pod, node, is_ipv6) = (self.translator.pod, self.translator.node, self.remote.is_ipv6());
        let mut mapping = pick(&mut self.case.rng, &self.model.mappings);
        if one_in(&mut self.case.rng, 4) {
            let owner = pick(&mut self.case.rng, &[pod, pod, node]);
            let flow = self.draw_flow(owner);
            mapping = Mapping { flow, outside: (node, flow.local.port()).into() };
        }
        let (turn, any_flags) = (pick(&mut self.case.rng, &Turn::ALL), self.case.rng.u8(..));
        let flags = pick(&mut self.case.rng, &[SYN, ACK, any_flags]);
        let ends = turn.ends(turn.views(mapping)[0], mapping.flow.remote);
        let mut packet = self.draw_message(turn, mapping, flags).between(ends);
        let rng = &mut self.case.rng;
        match turn {
            Turn::ErrorIn => packet = odd_error(rng, self.router, node, packet),
            Turn::ErrorOut => {
                let (from, to) =
                    (pick(rng, &[pod, node]), if one_in(rng, 8) { self.router } else { self.remote });
                packet = odd_error(rng, from, to, packet);
            }
            _ => {}
        }
        let mut pieces = if one_in(rng, 4) { draw::fragments(rng, &packet, 8) } else { vec![packet] };
        if one_in(rng, 3) {
            rng.shuffle(&mut pieces);
        }
        for piece in pieces {
            let rng = &mut self.case.rng;
            let mut packet = draw::options(rng, piece, MOST_EXTENSIONS + 1).0;
            if rng.bool() {
                damage::packet(rng, &mut packet, is_ipv6);
            }
            let mut frame = draw::frame(self.translator.primary, is_ipv6, &packet);
            if one_in(rng, 30) {
                damage::frame(rng, &mut frame);
            }
            self.translator.pass(&mut self.case, &mut self.model, turn.local(), &frame);
        }
    }

    fn pass(&mut self, turn: Turn, packet: &[u8]) -> Vec<u8> {
        let frame = draw::frame(self.translator.primary, self.remote.is_ipv6(), packet);
        self.translator.pass(&mut self.case, &mut self.model, turn.local(), &frame)
    }
}

/// An address outside the VPC. No two differ in one byte alone, so damage does not lead to another case's flows.
fn stranger(number: u64, is_ipv6: bool) -> IpAddr {
    let bits =
        (11 + number % 101) << 24 | (number / 10_000) << 16 | (number / 100 % 100) << 8 | (number % 100);
    match is_ipv6 {
        true => Ipv6Addr::from_bits(0x2001_0db8_ffff << 80 | u128::from(bits)).into(),
        false => Ipv4Addr::from_bits(bits as u32).into(),
    }
}

/// The same draws give the same packets, whichever the `local` end.
fn well_formed(
    mut rng: Rng,
    turn: Turn,
    message: &Message,
    local: SocketAddr,
    remote: SocketAddr,
    router: IpAddr,
) -> Vec<Packet> {
    let rng = &mut rng;
    let packet = message.between(turn.ends(local, remote)).with_tos(rng.u8(..)).with_id(rng.u16(..));
    let mut error = |from, to| {
        let about = draw::options(rng, packet.clone(), MOST_EXTENSIONS);
        let quote = draw::quote_of(rng, &about);
        vec![draw::error(rng, from, to, &quote)]
    };
    let pieces = match turn {
        Turn::ErrorIn => error(router, local.ip()),
        Turn::ErrorOut => error(local.ip(), remote.ip()),
        _ => match one_in(rng, 3) {
            true => draw::fragments(rng, &packet, 24),
            false => vec![packet],
        },
    };
    pieces.into_iter().map(|piece| draw::options(rng, piece, MOST_EXTENSIONS - 1)).collect()
}

/// Its quote may be of a fragment or of another error, damaged, or cut anywhere.
fn odd_error(rng: &mut Rng, from: IpAddr, to: IpAddr, mut about: Packet) -> Packet {
    let [source, destination] = about.ends().map(|end| end.ip());
    match rng.u8(..8) {
        0 => about = draw::error(rng, source, destination, &about.0),
        1 => {
            let fragments = draw::fragments(rng, &about, 8);
            about = rng.choice(fragments).unwrap();
        }
        _ => {}
    }
    let about = draw::options(rng, about, MOST_EXTENSIONS + 1);
    let (header, mut quote) = (about.0.len() - about.payload().len(), about.0);
    if one_in(rng, 3) {
        damage::packet(rng, &mut quote, from.is_ipv6());
    }
    match rng.u8(..6) {
        0 => quote.truncate(rng.usize(..=header)),
        1..4 => quote.truncate(header + rng.usize(..24)),
        _ => {}
    }
    draw::error(rng, from, to, &quote)
}

/// Ones' complement has two zeros. Where only one of them will do is for the model to judge.
fn with_one_zero(packet: &[u8]) -> Vec<&[u8]> {
    packet.chunks(2).map(|word| if word == [0xff, 0xff] { &[0, 0] } else { word }).collect()
}
