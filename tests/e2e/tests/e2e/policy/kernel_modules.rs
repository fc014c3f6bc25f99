//! Network policy with the kernel's SCTP and GRE modules. These tests run only in the virtual machine, which has them.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use eniac_e2e::policy::{app, isolating, only};
use eniac_e2e::{Family, Host, eventually, quiet_period, wait_timeout};
use nix::libc::IPPROTO_SCTP;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::third_party_links::Tunnel;
use super::{CLOSED, SERVED, endpoint};
use crate::loading::attach_modes;

fn sctp_socket<A: Family>(host: &Host<A>) -> Socket {
    let domain = if A::IS_IPV6 { Domain::IPV6 } else { Domain::IPV4 };
    let socket = host.enter(|| Socket::new(domain, Type::STREAM, Some(IPPROTO_SCTP.into()))).unwrap();
    socket.set_read_timeout(Some(wait_timeout())).unwrap();
    socket
}

fn listen<A: Family>(host: &Host<A>) -> Socket {
    let listener = sctp_socket(host);
    listener.set_reuse_address(true).unwrap();
    if A::IS_IPV6 {
        listener.set_only_v6(true).unwrap();
    }
    listener.bind(&Into::<SocketAddr>::into(A::ANY.at(SERVED)).into()).unwrap();
    listener.listen(8).unwrap();
    listener
}

fn connect<A: Family>(client: &Host<A>, to: A::Endpoint, timeout: Duration) -> std::io::Result<Socket> {
    let socket = sctp_socket(client);
    // An association with several addresses would not pass NAT.
    socket.bind(&Into::<SocketAddr>::into(client.at(0)).into())?;
    socket.connect_timeout(&Into::<SocketAddr>::into(to).into(), timeout).map(|()| socket)
}

/// Whether one of the host's associations has a path to `peer` that has answered a heartbeat.
fn has_active_path<A: Family>(host: &Host<A>, peer: IpAddr) -> bool {
    const SCTP_ACTIVE: &str = "2";
    host.run("cat /proc/net/sctp/remaddr").lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[0].parse() == Ok(peer) && fields.last() == Some(&SCTP_ACTIVE)
    })
}

fn assert_sctp_is_judged_by_its_endpoint<A: Family>(tunnel: &Tunnel, backend: &Host) {
    let lab = &tunnel.lab;
    let [client, node, backend] = [&lab.host("web"), &tunnel.node, backend].map(Host::with_family::<A>);
    let service = endpoint::<A>("172.20.0.2:443", "[fd00:10:96::2]:443");
    let host_port = node.at(3868);
    let family = if A::IS_IPV6 { "ip6" } else { "ip" };
    node.run(&format!(
        "nft add rule inet services before {family} daddr {} sctp dport 443 dnat {family} to {}
        nft add rule inet services before {family} daddr {} sctp dport 3868 dnat {family} to {}",
        A::of(service),
        node.at(SERVED),
        node.address(),
        backend.at(SERVED)
    ));
    let allow = |peers: &[Value], port: u16| {
        let egress = json!([{ "to": peers, "ports": [{ "protocol": "SCTP", "port": port }] }]);
        lab.apply_policies(&[isolating("web", json!([]), egress)]);
    };
    let assert_denied = |to| {
        assert_eq!(connect(&client, to, quiet_period()).unwrap_err().kind(), ErrorKind::TimedOut, "{to}");
    };
    let open = |to, listener: &Socket| {
        let mut sender = connect(&client, to, wait_timeout()).unwrap();
        let (mut receiver, _) = listener.accept().unwrap();
        sender.write_all(b"ping").and_then(|()| receiver.read_exact(&mut [0; 4])).unwrap();
        (sender, receiver)
    };
    let other_path = endpoint::<A>("10.0.99.1:8080", "[2001:db8:98::1]:8080");
    let on_node = listen(&node);
    let on_backend = listen(&backend);

    allow(&[only(A::of(service))], 443);
    assert_denied(service);
    assert_denied(node.at(SERVED));
    assert_denied(node.at(CLOSED));

    allow(&[only(node.address())], CLOSED);
    let refused = connect(&client, node.at(CLOSED), wait_timeout());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);

    allow(&[only(node.address()), only(A::of(other_path))], SERVED);
    let [mut direct, mut through_service] = [node.at(SERVED), service].map(|to| open(to, &on_node));
    assert_denied(host_port);
    // The node lists all its addresses in its INIT ACK, and the client can use each as a path to the same socket.
    let other_path: SocketAddr = other_path.into();
    eventually("the other path is confirmed", || has_active_path(&client, other_path.ip()));

    allow(&[json!({ "podSelector": app("backend") })], SERVED);
    open(host_port, &on_backend);
    direct.0.send_to(b"lost", &other_path.into()).unwrap();
    for (sender, receiver) in [&mut direct, &mut through_service] {
        sender.write_all(b"lost").unwrap();
        receiver.set_read_timeout(Some(quiet_period())).unwrap();
        assert_eq!(receiver.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn sctp_to_the_node_and_an_endpoint_behind_a_gre_link_are_judged() {
    let tunnel = Tunnel::without_link(attach_modes()[0]);
    let backend = tunnel.lab.add_app("backend", &[]);
    tunnel.node.run(
        "ip link add other0 up type dummy
        ip address add 10.0.99.1 dev other0
        ip address add 2001:db8:98::1 dev other0 nodad",
    );
    assert_sctp_is_judged_by_its_endpoint::<Ipv4Addr>(&tunnel, &backend);
    assert_sctp_is_judged_by_its_endpoint::<Ipv6Addr>(&tunnel, &backend);

    tunnel.add_link(|local, remote| format!("type gre local {local} remote {remote}"));
    tunnel.assert_policy_holds::<Ipv4Addr>();
}
