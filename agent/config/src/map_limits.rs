//! The limits that the sizes of the eBPF maps put on settings.
//!
//! A larger value is refused when it is read, because a failed write to a map would stop every new pod.

/// Half of the map `addresses`. The other half is for the addresses that are in use or cooling.
pub const MAX_WARM_ADDRESSES: usize = 16_384;
/// A /28 prefix has 16 addresses.
pub const MAX_WARM_PREFIXES: usize = MAX_WARM_ADDRESSES / 16;

#[cfg(test)]
mod tests {
    use eniac_model::destinations::{MAX_EXCLUDED_RANGES, MAX_STRIPED_RANGES};
    use eniac_model::{MAX_IPV6_PODS, MAX_PODS};

    use super::*;

    /// The layout and capacity of each map. An end-to-end test checks that the real maps match the included file.
    const LAYOUTS: &str = include_str!("../../../tests/e2e/fixtures/maps-v8.txt");
    const MAX_ENIS: usize = 192;
    const MAX_VPC_RANGES: usize = 50;

    fn capacity(map: &str) -> usize {
        let line = LAYOUTS.lines().find(|line| line.split(' ').next() == Some(map)).unwrap();
        line.split(' ').skip_while(|word| *word != "entries").nth(1).unwrap().parse().unwrap()
    }

    #[test]
    fn the_largest_allowed_settings_fit_the_maps() {
        for (map, needed) in [
            ("pods", MAX_PODS.max(2 * MAX_IPV6_PODS)),
            ("veth_indexes", MAX_PODS.max(2 * MAX_IPV6_PODS)),
            ("veth_pods", MAX_PODS),
            ("nat_shares", MAX_PODS),
            ("lanes", MAX_ENIS),
            ("cache_links", MAX_PODS + MAX_ENIS),
            ("addresses", MAX_WARM_ADDRESSES + 2 * MAX_PODS + 2 * MAX_ENIS),
            ("direct", 2 * MAX_EXCLUDED_RANGES + MAX_VPC_RANGES),
            ("striped", 2 * MAX_STRIPED_RANGES),
        ] {
            assert!(needed <= capacity(map), "{map}");
        }
    }
}
