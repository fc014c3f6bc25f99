//! Security groups with rules.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use crate::rig::{Lab, assert_delivers, ok};
use crate::text;
use crate::wire::{Branch, Frame, Wire, checksum};

const DENIED: &str = "security_group";

fn icmp(from: &Branch, to: Ipv4Addr, kind: u8, rest: &[u8]) -> Frame {
    let sum = checksum(&[&[kind, 0], rest].concat());
    from.ip(to, 1, &[&[kind, 0], &sum, rest].concat())
}

#[test]
fn a_branchs_groups_let_through_what_a_rule_allows_and_its_answers() {
    let lab = Lab::of("groups", "trunk", &[]);
    let wire = Wire::on(&lab, "ens6");
    let server = Branch::add(&lab, &wire, "server", "sg-server,sg-closed");
    let client = Branch::add(&lab, &wire, "client", "sg-client");
    let stranger = Branch::add(&lab, &wire, "stranger", "sg-open");
    let passes = |frame: Frame, to: &Branch| {
        wire.send(&frame);
        assert_eq!(to.receive(&wire), frame.payload);
    };
    let denied = |frame: Frame| wire.assert_drops(&lab, &frame, DENIED);

    denied(server.udp(53, client.port(7), 8));
    denied(stranger.udp(7, server.port(53), 8));
    denied(client.udp(7, server.port(55), 8));
    let query = client.udp(7, server.port(53), 8);
    passes(query.clone(), &server);
    passes(server.udp(53, client.port(7), 8), &client);
    denied(server.udp(53, client.port(8), 8));

    let unreachable =
        |quoted: &Frame| icmp(&server, client.address, 3, &[&[0; 4], &quoted.payload[..28]].concat());
    passes(unreachable(&query), &client);
    denied(unreachable(&client.udp(7, stranger.port(53), 8)));

    passes(icmp(&client, stranger.address, 8, &[0, 1, 0, 1]), &stranger);
    passes(icmp(&stranger, client.address, 0, &[0, 1, 0, 1]), &client);
    denied(icmp(&stranger, client.address, 0, &[0, 2, 0, 1]));
    denied(icmp(&stranger, client.address, 8, &[0, 1, 0, 1]));

    // Its address goes to the next branch, and its flows and its place in the group do not.
    ok(&["pod", "del", &lab.0, "client"]);
    let heir = Branch::add(&lab, &wire, "heir", "sg-closed");
    assert_eq!(heir.address, client.address);
    denied(server.udp(53, heir.port(7), 8));
}

#[test]
fn an_enis_connections_outlast_a_change_of_its_groups() {
    let lab = Lab::of("regroup", "trunk", &[]);
    let state = lab.state();
    let primary = text(&state["interfaces"][0]["id"]);
    let join = |group| {
        lab.ec2(&format!(
            "ModifyNetworkInterfaceAttribute&NetworkInterfaceId={primary}&SecurityGroupId.1={group}"
        ))
    };
    let (node, peer) = (lab.socket("node1", "10.0.0.4"), lab.socket("peer", "10.0.0.100"));
    let listener = lab.within("node1", || TcpListener::bind("10.0.0.4:80")).unwrap();
    join("sg-server");
    lab.assert_drops(&node, &peer, DENIED);
    let mut client = lab.within("peer", || TcpStream::connect("10.0.0.4:80")).unwrap();
    let (mut server, _) = listener.accept().unwrap();

    join("sg-closed");
    client.write_all(b"?").unwrap();
    server.read_exact(&mut [0]).unwrap();
    server.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    lab.assert_drops(&peer, &node, DENIED);

    join("sg-client");
    assert_delivers(&node, &peer, 20_000);
    assert_delivers(&peer, &node, 20_000);
    join("sg-open");
    assert_delivers(&lab.socket("peer", "10.0.0.100"), &node, 8);
}
