//! The node's own connections keep their ports, whatever fills their table.

use eniac_e2e::{Connection, Family};

use super::Snat;

in_both_families! {
    connections_from_outside_do_not_crowd_out_the_nodes_own,
    a_connection_without_a_record_keeps_its_port_too,
}

const FEW_PORTS: &str = "ENIAC_SNAT_PORTS=20000-20063";

/// Opens connections of the node from most of the ports that pods are given, and has a pod use the rest over and over.
fn assert_node_keeps_its_ports<A: Family>(rig: &Snat<A>) {
    let server = rig.listen(443);
    let open = |port| Connection::through(&rig.node, port, server.1, &server.0);
    let mut held: Vec<_> = (20_000..20_040).map(open).collect();
    rig.churn(&rig.pod, 100, &server);
    held.iter_mut().for_each(Connection::exchange);
    rig.assert_refused_nothing();
}

fn connections_from_outside_do_not_crowd_out_the_nodes_own<A: Family>() {
    let rig = Snat::<A>::new(&["ENIAC_HOST_NAT_ENTRIES=90", FEW_PORTS]);
    // One is a NodePort, and the other is not.
    for port in [31_500, 8080] {
        rig.churn(&rig.internet, 300, &(rig.node.listen(port), rig.node.at(port)));
    }
    assert_node_keeps_its_ports(&rig);
    assert_eq!(rig.lab.events("host_flow_untracked"), 0);
}

fn a_connection_without_a_record_keeps_its_port_too<A: Family>() {
    let rig = Snat::<A>::new(&["ENIAC_HOST_NAT_ENTRIES=16", FEW_PORTS]);
    assert_node_keeps_its_ports(&rig);
    assert!(rig.lab.events("host_flow_untracked") >= 24);
}
