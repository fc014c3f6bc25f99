//! udev gives new links a MAC of its own making, and a pod's entry for its gateway is permanent.

use super::Rig;

/// `MACAddressPolicy=persistent`, as systemd applies it: only a MAC that the kernel drew (type 1) is replaced.
const POLICY: &str = "for link in $(ip -brief link show type veth | cut -d@ -f1); do
    [ $(cat /sys/class/net/$link/addr_assign_type) != 1 ] || ip link set $link address 02:00:00:00:00:42
done";

#[test]
fn a_pod_reaches_its_gateway_and_peers_where_udev_rewrites_the_macs_of_new_veths() {
    let rig = Rig::new();
    let neighbour = rig.lab.add_pod("neighbour");
    rig.node.run(&format!("ip link add control0 type veth peer name control1\n{POLICY}"));
    assert_eq!(rig.node.run("cat /sys/class/net/control0/address").trim(), "02:00:00:00:00:42");
    assert_eq!([&rig.node, &neighbour].map(|other| rig.pod.seen_by(other)), [rig.pod.address; 2]);
    rig.assert_pod_works();
}
