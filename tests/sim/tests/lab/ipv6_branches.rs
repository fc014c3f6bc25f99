//! IPv6 under a branch's tag, and through security groups.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};

use crate::ipv6::{NODE, ON, PEER, claim};
use crate::rig::{Lab, assert_delivers};
use crate::text;
use crate::wire::{Branch, Frame, Mac, Wire, annotation, checksum};

const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const ROUTER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0xec2, 0, 0, 0, 0, 0, 1);
const DENIED: &str = "security_group";

#[derive(Clone, Copy)]
struct Pod {
    branch: Branch,
    address: Ipv6Addr,
}

impl Pod {
    fn add(lab: &Lab, wire: &Wire, name: &str, groups: &str) -> Self {
        let branch = Branch::add(lab, wire, name, groups);
        let details = annotation(lab, name).expect("a branch");
        assert_eq!(details["subnetV6Cidr"], "2001:db8:0:a01::/64");
        Self { branch, address: text(&details["ipv6Addr"]).parse().expect("an address") }
    }

    fn ip(&self, to: Ipv6Addr, next: u8, payload: &[u8]) -> Frame {
        let [high, low] = (payload.len() as u16).to_be_bytes();
        let start = [0x60, 0, 0, 0, high, low, next, 255];
        self.branch.frame(IPV6, [&start[..], &self.address.octets(), &to.octets(), payload].concat())
    }

    fn udp(&self, from: u16, to: &Self, port: u16) -> Frame {
        self.ip(to.address, UDP, [from, port, 8, 1].map(u16::to_be_bytes).as_flattened())
    }

    fn icmp(&self, to: Ipv6Addr, kind: u8, rest: &[u8]) -> Frame {
        let pseudo =
            [&self.address.octets()[..], &to.octets(), &[0, 4 + rest.len() as u8, 0, ICMPV6]].concat();
        let sum = checksum(&[&pseudo[..], &[kind, 0], rest].concat());
        self.ip(to, ICMPV6, &[&[kind, 0], &sum, rest].concat())
    }

    fn solicit(&self, to: Ipv6Addr, target: Ipv6Addr, own: Mac) -> Frame {
        self.icmp(to, 135, &[&[0; 4][..], &target.octets(), &[1, 1], &own].concat())
    }

    /// Checks that the next tagged frame is for this pod, and returns its packet.
    #[track_caller]
    fn receive(&self, wire: &Wire) -> Vec<u8> {
        self.branch.receive_kind(wire, IPV6)
    }

    #[track_caller]
    fn assert_gets(&self, wire: &Wire, frame: &Frame) {
        wire.send(frame);
        assert_eq!(self.receive(wire), frame.payload);
    }
}

pub fn assert_carries_ipv6(lab: &Lab) {
    let wire = Wire::on(lab, "ens6");
    let [closed, one, two] = [("closed", "sg-closed"), ("one", "sg-open"), ("two", "sg-open")]
        .map(|(name, groups)| Pod::add(lab, &wire, name, groups));
    let (mac, [a, b, c, d, e, f]) = (closed.branch.mac, closed.branch.mac);
    let local =
        Pod { address: [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into(), ..closed };
    let group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 1);
    let multicast = |frame| Frame { to: [0x33, 0x33, 0xff, 0, 0, 1], ..frame };
    for (frame, target) in [
        (multicast(closed.solicit(group, ROUTER, mac)), ROUTER),
        (local.solicit(ROUTER, ROUTER, mac), ROUTER),
        (closed.solicit(two.address, two.address, mac), two.address),
    ] {
        wire.send(&frame);
        let answer = closed.receive(&wire);
        assert_eq!((answer[40], &answer[48..64]), (136, &target.octets()[..]));
        assert_eq!(answer[66..], closed.branch.router_mac);
    }

    // Destination options, and a fragment that is not the first.
    let across = one.udp(7, &two, 7);
    two.assert_gets(&wire, &across);
    for (next, header) in [(60, [UDP, 0, 1, 4, 0, 0, 0, 0]), (44, [UDP, 0, 0, 8, 0, 0, 0, 1])] {
        two.assert_gets(&wire, &one.ip(two.address, next, &[&header, &across.payload[40..]].concat()));
    }

    let stolen = Pod { address: two.address, ..closed };
    let probe = Pod { address: Ipv6Addr::UNSPECIFIED, ..closed };
    let (peer, asking) = (PEER.parse().expect("an address"), closed.solicit(ROUTER, ROUTER, mac));
    for (frame, reason) in [
        (Frame { vlan: Some(two.branch.vlan), ..across.clone() }, "source_check"),
        (Frame { vlan: None, ..across.clone() }, "source_check"),
        (Frame { from: mac, ..across.clone() }, "source_check"),
        (stolen.udp(7, &one, 7), "source_check"),
        (local.udp(7, &one, 7), "source_check"),
        (stolen.solicit(ROUTER, ROUTER, mac), "source_check"),
        (closed.solicit(ROUTER, ROUTER, two.branch.mac), "source_check"),
        (Frame { to: two.branch.mac, ..across.clone() }, "wrong_router_mac"),
        (Frame { to: two.branch.mac, ..asking }, "wrong_router_mac"),
        (closed.solicit(closed.address, closed.address, mac), "arp_unanswered"),
        (closed.solicit(peer, peer, mac), "arp_unanswered"),
        (closed.icmp(ROUTER, 135, &[&[0; 4][..], &ROUTER.octets(), &[1, 0]].concat()), "arp_unanswered"),
        (Frame { vlan: Some(9), ..across.clone() }, "unknown_vlan"),
    ] {
        wire.assert_drops(lab, &frame, reason);
    }
    let before = lab.dropped("source_check");
    wire.assert_drops(lab, &multicast(probe.solicit(group, ROUTER, mac)), "not_ipv4");
    assert_eq!(lab.dropped("source_check"), before);
}

#[test]
fn a_branch_has_ipv6_under_its_tag() {
    assert_carries_ipv6(&Lab::of("sixvlans", "trunk", &ON));
}

#[test]
fn groups_judge_ipv6_by_its_own_rules_and_track_it() {
    let lab = Lab::of("sixgroups", "trunk", &[&ON[..], &["--fault", "group-mbps=1000"]].concat());
    let wire = Wire::on(&lab, "ens6");
    let [server, client, stranger] = [("server", "sg-server"), ("client", "sg-client"), ("other", "sg-open")]
        .map(|(name, groups)| Pod::add(&lab, &wire, name, groups));
    let denied = |frame: Frame| wire.assert_drops(&lab, &frame, DENIED);
    denied(server.udp(53, &client, 7));
    denied(stranger.udp(7, &server, 53));
    let query = client.udp(7, &server, 53);
    server.assert_gets(&wire, &query);
    client.assert_gets(&wire, &server.udp(53, &client, 7));
    denied(server.udp(53, &client, 8));
    let behind_options = |port| {
        let datagram = client.udp(7, &server, port).payload;
        client.ip(server.address, 60, &[&[UDP, 0, 1, 4, 0, 0, 0, 0], &datagram[40..]].concat())
    };
    server.assert_gets(&wire, &behind_options(54));
    denied(behind_options(55));

    let too_big =
        |quoted: &Frame| stranger.icmp(client.address, 2, &[&[0, 0, 5, 0], &quoted.payload[..]].concat());
    client.assert_gets(&wire, &too_big(&query));
    denied(too_big(&client.udp(7, &stranger, 53)));
    stranger.assert_gets(&wire, &client.icmp(stranger.address, 128, &[0, 1, 0, 1]));
    client.assert_gets(&wire, &stranger.icmp(client.address, 129, &[0, 1, 0, 1]));
    denied(stranger.icmp(client.address, 129, &[0, 2, 0, 1]));
    denied(stranger.icmp(server.address, 128, &[0, 1, 0, 1]));

    // An ENI's prefixes are in its groups.
    let primary = text(&lab.state()["interfaces"][0]["id"]).to_owned();
    let call = |action, rest| lab.ec2(&format!("{action}&NetworkInterfaceId={primary}&{rest}"));
    call("AssignIpv6Addresses", "Ipv6PrefixCount=1");
    call("ModifyNetworkInterfaceAttribute", "SecurityGroupId.1=sg-client");
    let (inside, peer) = (claim(&lab, "2001:db8:0:a00:1::9"), lab.socket("peer", PEER));
    inside.send_to(b"?", (server.address, 53)).unwrap();
    assert_eq!(server.receive(&wire).last(), Some(&b'?'));
    lab.assert_drops(&peer, &inside, DENIED);
    assert_delivers(&inside, &peer, 20_000);
    assert_delivers(&peer, &inside, 20_000);

    call("ModifyNetworkInterfaceAttribute", "SecurityGroupId.1=sg-six");
    lab.sh("peer", &format!("ping -c1 {NODE}"));
    lab.assert_drops(&lab.socket("peer", "10.0.0.100"), &lab.socket("node1", "10.0.0.4"), DENIED);
    lab.assert_drops(&peer, &lab.socket("node1", NODE), DENIED);
    let listener = lab.within("node1", || TcpListener::bind((NODE, 80))).unwrap();
    let mut caller = lab.within("peer", || TcpStream::connect((NODE, 80))).unwrap();
    listener.accept().unwrap().0.write_all(b"!").unwrap();
    caller.read_exact(&mut [0]).unwrap();
}
