//! The size of the connection tables, and how pods share theirs.

use crate::Flow;

/// kube-proxy's defaults for the size of conntrack's table.
const ENTRIES_PER_CPU: u32 = 32_768;
const MIN_ENTRIES: u32 = 131_072;
pub const MAX_TABLE_ENTRIES: u32 = 1 << 24;

/// A pod with fewer records than this gets one for as long as the reserve has as many free.
const SMALL_SHARE: i64 = 256;

/// As many records as kube-proxy lets conntrack have on a node with so many CPUs.
pub fn default_host_entries(cpus: u32) -> u32 {
    cpus.saturating_mul(ENTRIES_PER_CPU).clamp(MIN_ENTRIES, MAX_TABLE_ENTRIES)
}

/// The same and the reserve, so that one pod alone can have as many connections as conntrack would allow it.
pub fn default_pod_entries(cpus: u32) -> u32 {
    (default_host_entries(cpus) / 8 * 9).min(MAX_TABLE_ENTRIES)
}

/// A value of `nat_load`, which is indexed by [`Owner`](crate::Owner).
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NatLoad {
    /// The programs count the records, and the agent corrects the count at each sweep.
    pub used: i64,
    /// The table's size, or 0 until the agent has written it.
    pub capacity: i64,
}

impl NatLoad {
    #[inline(always)]
    fn free(&self) -> u64 {
        (self.capacity - self.used).max(0).cast_unsigned()
    }

    /// Whether all but the last ninth of the table, which is its reserve, is in use.
    #[inline(always)]
    pub fn is_under_pressure(&self) -> bool {
        self.capacity != 0 && self.free() * 9 <= self.capacity.cast_unsigned()
    }

    /// Whether a pod that has `held` records may have one of the reserve.
    ///
    /// The bound falls as the reserve fills, so the largest users are refused first.
    #[inline(always)]
    pub fn is_within_share(&self, held: i64) -> bool {
        let free = self.free();
        held < (free / 16).cast_signed().max(SMALL_SHARE.min(free.cast_signed()))
    }

    /// How far a CPU's own count may run before the CPU adds it to `used`.
    ///
    /// On 192 CPUs the sum of these is about 1% of the table, and a ninth of the reserve.
    #[inline(always)]
    pub fn batch(&self) -> i64 {
        (self.capacity >> 14).max(1)
    }
}

/// A value of `nat_slots`: the keys of some records. A program cannot pick an entry of a hash map at random, but it
/// can pick a slot. That is how it finds a record to evict.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SlotPage {
    pub flows: [Flow; SlotPage::SLOTS as usize],
}

impl SlotPage {
    /// With so many, an entry just fits an allocation of 2 KiB.
    pub const SLOTS: u32 = 48;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets one pod take all that it may of a table in which nothing can be evicted.
    fn fill(load: &mut NatLoad) -> i64 {
        let mut held = 0;
        while !load.is_under_pressure() || load.is_within_share(held) {
            (held, load.used) = (held + 1, load.used + 1);
        }
        held
    }

    #[test]
    fn the_tables_are_sized_as_kube_proxy_sizes_conntrack() {
        assert_eq!([2, 4, 8, 192].map(default_host_entries), [131_072, 131_072, 262_144, 6_291_456]);
        assert_eq!([2, 192, 4096].map(default_pod_entries), [147_456, 7_077_888, 1 << 24]);
    }

    #[test]
    fn one_pod_gets_as_many_records_as_conntrack_has_entries() {
        assert_eq!(fill(&mut NatLoad { used: 0, capacity: default_pod_entries(2).into() }), 131_072);
    }

    #[test]
    fn after_thirty_greedy_pods_another_still_gets_two_hundred_records() {
        let mut load = NatLoad { used: 0, capacity: default_pod_entries(2).into() };
        (0..30).for_each(|_| _ = fill(&mut load));
        assert!(fill(&mut load) >= 200);
    }

    #[test]
    fn the_counts_that_192_cpus_hold_back_fit_in_the_reserve() {
        for capacity in [16, 100_000, default_pod_entries(192).into()] {
            let held_back = 192 * (NatLoad { used: 0, capacity }.batch() - 1);
            assert!(held_back <= capacity / 64, "{capacity}");
        }
    }
}
