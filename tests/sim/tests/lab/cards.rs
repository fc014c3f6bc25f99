//! Tests what sysfs and `state` show about a node's network cards.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::harness::{Lab, eventually, ok};
use crate::text;

#[test]
fn sysfs_shows_each_efa_unless_its_driver_is_missing() {
    let lab = Lab::up_with("efas", "p5", &[]);
    let listed =
        lab.sh("node1", "cd $ENIAC_SYSFS/class/infiniband; grep . */device/numa_node */ports/1/gids/0");
    assert_eq!(
        listed.lines().collect::<Vec<_>>(),
        [
            "rdmap181s0/device/numa_node:1",
            "rdmap96s0/device/numa_node:0",
            "rdmap181s0/ports/1/gids/0:fe80:0000:0000:0000:00e1:54ff:fef0:29fd",
            "rdmap96s0/ports/1/gids/0:fe80:0000:0000:0000:00e1:15ff:fe7c:4a7f",
        ]
    );
    let state = lab.state();
    assert_eq!(state["interfaces"][3]["mac"], "02:e1:54:f0:29:fd");

    let class = Path::new(text(&state["sysfs"]["node1"])).join("class/infiniband");
    let counter = class.join("rdmap96s0/ports/1/hw_counters/rdma_write_bytes");
    assert_eq!(fs::read_to_string(&counter).unwrap(), "0\n");
    fs::write(&counter, "7\n").unwrap();
    lab.ec2("CreateNetworkInterface&SubnetId=subnet-node");
    assert_eq!(fs::read_to_string(&counter).unwrap(), "7\n");

    ok(&["fault", &lab.0, "efa-driver=false"]);
    assert!(!class.exists());
}

#[test]
fn an_instance_with_one_card_reports_no_numa_node() {
    assert_eq!(Lab::up("numa").sh("node1", "cat $ENIAC_SYSFS/class/net/ens5/device/numa_node"), "-1\n");
}

#[test]
fn sysfs_and_the_state_reflect_an_attach_and_a_detach() {
    let lab = Lab::up_with("follow", "p5", &[]);
    lab.ec2("CreateNetworkInterface&SubnetId=subnet-node&ConnectionTrackingSpecification.UdpTimeout=45");
    let state = lab.state();
    let eni = &state["interfaces"][4];
    let instance = text(&state["instances"]["node1"]);
    assert_eq!(eni["ena_express"], "off");
    assert_eq!(eni["idle_timeouts"], json!({ "tcp_established": null, "udp_stream": null, "udp": 45 }));

    let reply = lab.ec2(&format!(
        "AttachNetworkInterface&NetworkInterfaceId={}&InstanceId={instance}&DeviceIndex=1&NetworkCardIndex=16\
         &EnaSrdSpecification.EnaSrdEnabled=true",
        text(&eni["id"])
    ));
    eventually("the device appears", || lab.sh("node1", "ls /sys/class/net").contains("ens9"));
    let entry = Path::new(text(&state["sysfs"]["node1"])).join("class/net/ens9");
    assert_eq!(fs::read_to_string(entry.join("device/numa_node")).unwrap(), "1\n");
    assert_eq!(lab.state()["interfaces"][4]["ena_express"], "tcp");

    let attachment = reply.split("attachmentId>").nth(1).unwrap().trim_end_matches("</");
    lab.ec2(&format!("DetachNetworkInterface&AttachmentId={attachment}"));
    eventually("the entry goes", || !entry.exists());
}
