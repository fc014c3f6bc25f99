//! How long calls take under the `latency` fault. docs/simulator.md says which figures users reported.

use std::time::Duration;

pub fn draw(action: &str) -> Duration {
    Duration::from_millis(fastrand::u64(match action {
        "CreateNetworkInterface" | "DeleteNetworkInterface" | "DetachNetworkInterface" => 200..=400,
        "AssignPrivateIpAddresses" | "UnassignPrivateIpAddresses" => 400..=600,
        "AssignIpv6Addresses" | "UnassignIpv6Addresses" => 400..=600,
        "AttachNetworkInterface" => 500..=700,
        _ => 100..=200,
    }))
}
