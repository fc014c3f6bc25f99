//! Single packets whose right value is known.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use eniac_e2e::Family;
use eniac_e2e::wire::Packet;

use super::anatomy::ETHERNET;
use super::draw;
use super::program::{Program, Verdict};
use super::translator::Translator;
use crate::datapath::Rig;

fn through(rig: &Rig, translator: &Translator, program: &Program, packet: &Packet) -> Packet {
    let frame = draw::frame(translator.primary, packet.is_ipv6(), &packet.0);
    let (verdict, after) = rig.node.enter(|| program.run(translator.primary, &frame, None));
    assert_eq!(verdict, Verdict::Pass, "{packet:?}");
    Packet(after[ETHERNET..].to_vec())
}

#[test]
fn an_echo_reply_of_nothing_but_zeros_gets_the_checksum_ffff() {
    let rig = Rig::new();
    let (it, far) = (Translator::of::<Ipv4Addr>(&rig), Ipv4Addr::FAR.into());
    let request = through(&rig, &it, &it.to_eni, &Packet::icmp(it.pod, far, &[8, 0, 0, 0, 0, 0, 0, 0]));
    let reply = Packet::icmp(far, it.node, &[&[0; 4], &request.payload()[4..]].concat());
    assert_eq!(through(&rig, &it, &it.from_eni, &reply).payload(), [0, 0, 0xff, 0xff, 0, 0, 0, 0]);
}

/// Both families share a table, in which IPv4 has its mapped form.
#[test]
fn an_ipv6_error_that_quotes_mapped_addresses_is_of_no_ipv4_flow() {
    let rig = Rig::from(Rig::plan().env("ENABLE_V6_EGRESS=true"));
    let it = Translator::of::<Ipv4Addr>(&rig);
    let request = through(&rig, &it, &it.to_eni, &Packet::udp((it.pod, 5000), Ipv4Addr::FAR.at(53), b"xy"));
    assert_eq!(request.ends()[0].ip(), it.node);
    let [from, to] = [request.source(), request.destination()]
        .map(|end| SocketAddr::from((end.ip().to_ipv6_mapped(), end.port())));
    let message = [&[1, 0, 0, 0, 0, 0, 0, 0], &Packet::udp(from, to, b"xy").0[..]].concat();
    let error = Packet::icmp(Ipv6Addr::FAR.into(), IpAddr::V6(rig.node.ipv6().address()), &message);
    assert_eq!(through(&rig, &it, &it.from_eni, &error), error);
}
