//! Says which tests run where. Each filter matches the tests whose names contain it.
//!
//! The *default run* is `cargo xtask test` without a suite, which CI runs. It leaves out some slow tests that differ
//! from another test only in their parameters. A run that names the suite has them all.

/// The end-to-end tests that the default run leaves out.
pub const E2E_VARIANTS: &[&str] = &[
    "instance_types::a_p5en_",
    "instance_types::a_p6_b200_",
    "instance_types::a_trn",
    "ipv6::addresses::a_p5_whose_card_0_is_full_holds_250_pods_with_ipv6_alone",
    "layouts::a_p5_with_a_free_slot",
];
/// The Kubernetes tests that the default run leaves out. The others still cover both modes of kube-proxy, and clusters
/// with IPv4, IPv6 and both.
pub const KUBERNETES_VARIANTS: &[&str] = &[
    "direct_path::services_have_the_same_outcomes_as_in_iptables_mode",
    "paths::network_policy_holds_in_a_dual_stack_cluster_in_iptables_mode",
    "paths::pods_and_services_work_beside_kube_proxy_in_nftables_mode",
];

/// The tests that the default run repeats on Linux 6.1, for each of two guests. Emulation is slow, so these are the
/// tests that depend most on the kernel. The second guest has less to do, because the guest with Linux 6.12 follows it.
pub const LINUX_6_1_SAMPLES: [&[&str]; 2] = [
    &[
        "cache::differential::receivers_get_the_same_frames",
        "cache::paths::every_path_is_cached_beside_iptables",
        "datapath::checksums::checksums_are_right",
        "policy::changes::open_connections",
        "snat::fragments::a_datagram_arrives_in_every_order_of_its_fragments::ipv6",
        GUEST_ONLY[0],
    ],
    &[
        "accounting::flow_log::a_direct_connection_is_logged_as_it_opens_and_ends::ipv4",
        "cards::guard::the_guard_runs_in_native_xdp",
        "direct::fallback::open_flows_move_to_the_stack_path_without_losing_a_packet::ipv4",
        "loading::a_foreign_filter",
        GUEST_ONLY[1],
    ],
];
/// The test that the default run repeats on Linux 6.12. It loads every program. That version lies between 6.1 and this
/// machine's kernel, which are both tested further.
pub const LINUX_6_12_SAMPLE: &[&str] = &["ipv6::egress::an_ipv4_pod"];
/// The tests that `cargo xtask test kernel` adds to [`LINUX_6_1_SAMPLES`] on both kernels.
pub const ON_BOTH_KERNELS: &[&str] = &[
    "accounting::counts::the_direct_path",
    "cache::batches::a_reset",
    "cache::differential::",
    "cache::neighbours::a_filter_that_comes_after",
    "cards::budgets::egress_is_paced",
    "cards::striping::a_lane_and",
    "datapath::fragments::big_datagrams",
    "datapath::icmp::an_upload",
    "datapath::ports::the_node_and_a_pod",
    "datapath::translation::the_vpc_sees",
    "direct::paths::no_packet_of_any_route_takes_the_stack_path_beside_nftables",
    "ipv6::egress::an_ipv4_pod",
    "ipv6::packets::a_pod_cannot_send",
    "loading::killing_and_restarting",
    "policy::paths::ipv6_fragments",
    "snat::capacity::closed_connections_are_evicted_without_the_agent::ipv4",
];
/// The other tests whose outcome depends on the kernel. `cargo xtask test kernel` runs them on Linux 6.1.
pub const ON_LINUX_6_1: &[&str] = &[
    "accounting::counts::",
    "cache::closing::ports_that_are_reused",
    "datapath::",
    "direct::",
    "ipv6::egress::",
    "ipv6::features::",
    "ipv6::packets::",
    "loading::",
    "operator::monitor::",
    "packets::",
    "policy::",
    "repair::",
    "snat::cache::conn",
    "snat::capacity::closed_",
    "snat::fragments::",
    "snat::ipsec::",
    "teams::isolation::",
    "snat::migration::",
    "snat::node::",
    "snat::ports::",
    "snat::protocols::",
    "upgrade::",
];
/// The tests that run only in a QEMU guest. They need modules that this machine may lack.
pub const GUEST_ONLY: [&str; 2] = ["vlan_devices::", "policy::kernel_modules::"];

/// The tests that need binaries built from aws-node's source.
pub const REAL_AWS_NODE: &str = "real_aws_node::";
/// The tests that mostly wait on the agent's timers, some for minutes.
pub const WAITING: &str = "pool::";
