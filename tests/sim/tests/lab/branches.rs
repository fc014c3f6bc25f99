//! Branches of a trunk: their frames, and the controller that makes them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::{Value, json};

use crate::bpf::{self, Instruction};
use crate::ipv6::ON;
use crate::ipv6_branches::assert_carries_ipv6;
use crate::rig::{Lab, assert_delivers, ok, receive, sim};
use crate::text;
use crate::wire::{self, ARP, Branch, Frame, POD_ENI, ROUTER, Wire, annotation};

fn assert_carries_vlans(lab: &Lab) {
    let wire = Wire::on(lab, "ens6");
    let [one, two] = ["one", "two"].map(|pod| Branch::add(lab, &wire, pod, "sg-open"));
    let peer = lab.socket("peer", "10.0.0.100");
    for other in [&peer, &lab.socket("node1", "10.0.0.4")] {
        wire.send(&one.udp(7, other.local_addr().expect("bound"), 8973));
        assert_eq!(receive(other), (8973, one.port(7)));
        other.send_to(&[0; 8973], two.port(7)).expect("sent");
        assert_eq!(two.receive(&wire).len(), 9001);
    }
    let across = one.udp(7, two.port(7), 8);
    wire.send(&across);
    assert_eq!(two.receive(&wire), across.payload);
    let trunk = lab.socket("node1", "10.0.0.5");
    assert_delivers(&trunk, &peer, 8);
    assert_delivers(&peer, &trunk, 8);

    let stolen = Branch { address: two.address, ..one };
    let twice = [&[0, 2, 8, 0][..], &across.payload].concat();
    for (frame, reason) in [
        (Frame { vlan: Some(two.vlan), ..across.clone() }, "source_check"),
        (Frame { vlan: None, ..across.clone() }, "source_check"),
        (stolen.udp(7, two.port(7), 8), "source_check"),
        (stolen.arp(1, [0; 6]), "source_check"),
        (Frame { to: two.mac, ..across.clone() }, "wrong_router_mac"),
        (Frame { vlan: Some(3), ..across.clone() }, "unknown_vlan"),
        (Frame { kind: 0x8100, payload: twice, ..across.clone() }, "unknown_vlan"),
    ] {
        wire.assert_drops(lab, &frame, reason);
    }
    Wire::on(lab, "ens5").assert_drops(lab, &across, "unknown_vlan");

    thread::scope(|scope| {
        let asking = scope.spawn(|| ok(&["arp", &lab.0, &two.address.to_string()]));
        let question = wire.receive();
        assert_eq!((question.vlan, question.kind, question.from), (Some(two.vlan), ARP, two.router_mac));
        assert_eq!(question.payload[14..18], ROUTER.octets());
        wire.send(&two.arp(2, two.router_mac));
        let details = annotation(lab, "two").expect("a branch");
        assert_eq!(asking.join().expect("an answer").trim(), details["ifAddress"]);
    });

    // The VLAN id's next owner is another interface.
    ok(&["pod", "del", &lab.0, "one"]);
    wire.assert_drops(lab, &across, "unknown_vlan");
    ok(&["pod", "add", &lab.0, "one", "--bound-only", "--security-groups", "sg-open"]);
    wire.assert_drops(lab, &across, "source_check");

    assert_carries_bulk_tcp(lab, &two);
    ok(&["reboot", &lab.0]);
    assert_eq!(branches(lab), [Value::Null; 0]);
}

/// Makes the node's end of the trunk the branch's alone, and sends both ways with segmentation offloaded.
fn assert_carries_bulk_tcp(lab: &Lab, branch: &Branch) {
    let (vlan_push, vlan_pop, pass) = (18, 19, || Instruction::set(0, 0));
    let pop = [Instruction::call(vlan_pop), pass(), Instruction::EXIT];
    let push = [
        Instruction::set(2, 0x8100u16.to_be().into()),
        Instruction::set(3, branch.vlan.into()),
        Instruction::call(vlan_push),
        pass(),
        Instruction::EXIT,
    ];
    lab.within("node1", || bpf::attach("ens6", &pop, &push)).expect("the programs attach");
    let (mac, address) = (branch.mac.map(|byte| format!("{byte:02x}")).join(":"), branch.address);
    lab.sh(
        "node1",
        &format!(
            "ip link set ens6 address {mac}; ip address add {address}/24 dev ens6
             ip route add 10.0.0.100 via {ROUTER} src {address}"
        ),
    );
    let listener = lab.within("peer", || TcpListener::bind("10.0.0.100:80")).expect("bound");
    let client = lab.within("node1", || TcpStream::connect("10.0.0.100:80")).expect("connected");
    let (server, from) = listener.accept().expect("accepted");
    assert_eq!(from.ip(), address);
    for (mut sender, mut receiver) in [(&client, &server), (&server, &client)] {
        thread::scope(|scope| {
            scope.spawn(move || sender.write_all(&vec![0; 4 << 20]).expect("sent"));
            receiver.read_exact(&mut vec![0; 4 << 20]).expect("it arrives");
        });
    }
}

fn branches(lab: &Lab) -> Vec<Value> {
    let state = lab.state();
    state["interfaces"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|eni| eni["type"] == "branch")
        .cloned()
        .collect()
}

#[test]
fn a_tag_makes_a_frame_a_branchs() {
    assert_carries_vlans(&Lab::of("vlans", "trunk", &[]));
}

#[test]
fn the_kernels_vlan_devices_do_the_same_or_are_refused() {
    let lab = Lab::of("vlandev", "trunk", &[]);
    let fault = sim(&["fault", &lab.0, "vlan-devices=true"]);
    if lab.sh("peer", "ip link add link eth0 name probe type vlan id 1 || echo none").is_empty() {
        assert!(fault.status.success());
        assert_carries_vlans(&lab);
        assert_carries_ipv6(&Lab::of(
            "sixvlandev",
            "trunk",
            &[&ON[..], &["--fault", "vlan-devices=true"]].concat(),
        ));
    } else {
        assert!(String::from_utf8_lossy(&fault.stderr).contains("needs a kernel with 8021q"));
    }
}

#[test]
fn the_controller_gives_a_pod_one_branch_for_its_life() {
    let lab = Lab::of("controller", "trunk", &[]);
    wire::install_echo(&lab);
    // What the runtime passed to the plugin.
    let add = |pod, more: &[&str]| {
        let input = ok(&[&["pod", "add", &lab.0, pod, "--security-groups", "sg-open"], more].concat());
        let input: Value = serde_json::from_str(&input).unwrap();
        let passed = input["runtimeConfig"]["io.kubernetes.cri.pod-annotations"][POD_ENI].as_str();
        passed.map(|value| serde_json::from_str::<Value>(value).unwrap()[0].take())
    };
    let first = add("a", &[]).unwrap();
    let (branch, state) = (branches(&lab).remove(0), lab.state());
    assert_eq!(annotation(&lab, "a").unwrap(), first);
    assert_eq!(wire::manifest(&lab, "a")["spec"]["containers"][0]["resources"]["limits"][POD_ENI], "1");
    assert_eq!((&first["eniId"], &first["ifAddress"]), (&branch["id"], &branch["mac"]));
    assert_eq!((&first["vlanId"], &first["subnetCidr"]), (&json!(1), &json!("10.0.1.0/24")));
    assert_eq!((&branch["trunk"], &branch["vlan"]), (&state["interfaces"][1]["id"], &json!(1)));
    assert_eq!(branch["tags"]["vpcresources.k8s.aws/trunk-eni-id"], branch["trunk"]);
    let instance = text(&state["instances"]["node1"]);
    let attached = lab.ec2(&format!(
        "DescribeNetworkInterfaces&Filter.1.Name=attachment.instance-id&Filter.1.Value.1={instance}"
    ));
    assert!(attached.contains(text(&branch["trunk"])) && !attached.contains(text(&branch["id"])));

    assert_eq!(add("a", &["--sandbox", "next"]).unwrap(), first);
    ok(&["pod", "del", &lab.0, "a"]);
    assert_eq!(add("b", &["--branch-delay-ms", "20"]), None);
    assert_eq!(annotation(&lab, "b").unwrap()["vlanId"], 2);
    ok(&["pod", "del", &lab.0, "a", "--sandbox", "next"]);

    ok(&["fault", &lab.0, "controller=false"]);
    assert_eq!((add("c", &[]), annotation(&lab, "c")), (None, None));
    ok(&["fault", &lab.0, "controller=true"]);
    let vlans = ["c", "d", "e", "f"].map(|pod| add(pod, &[]).and_then(|details| details["vlanId"].as_u64()));
    assert_eq!(vlans, [Some(1), Some(3), Some(4), None]);
    assert_eq!(branches(&lab).len(), 4);
}
