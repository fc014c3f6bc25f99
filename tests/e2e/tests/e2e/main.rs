//! End-to-end tests, which run the shipped binaries in the simulator. The `kernel` suite of `cargo xtask test` runs some
//! of them again in a Linux 6.1 virtual machine. `vlan_devices` and `policy::kernel_modules` run only there.
#![expect(clippy::unwrap_used, reason = "tests and their helpers report failure by panicking")]

/// Declares a test for each family, from functions that are generic over it.
macro_rules! in_both_families {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn ipv4() {
                super::$test::<std::net::Ipv4Addr>();
            }

            #[test]
            fn ipv6() {
                super::$test::<std::net::Ipv6Addr>();
            }
        }
    )*};
}

mod accounting;
mod branches;
mod cache;
mod cards;
mod cni;
mod datapath;
mod direct;
mod handover;
mod harness;
mod instance_types;
mod ipv6;
mod layouts;
mod limits;
mod loading;
mod metrics;
mod mistakes;
mod neighbours;
mod operator;
mod packets;
mod policy;
mod pool;
mod real_aws_node;
mod repair;
mod restart;
mod scale;
mod snat;
mod teams;
mod tools;
mod upgrade;
mod vlan_devices;
