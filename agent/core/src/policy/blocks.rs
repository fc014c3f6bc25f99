//! The address blocks that rules select, each of which is a range without its exceptions.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

/// The number by which a rule set refers to one of its selectors.
pub type SelectorId = u32;

#[derive(Debug, Default)]
pub struct Blocks {
    /// Every range that is a block or an exception. An address is treated like the narrowest of them that contains it.
    ranges: BTreeMap<IpNet, Uses>,
}

#[derive(Debug, Default)]
struct Uses {
    block_of: BTreeSet<SelectorId>,
    exception_of: BTreeSet<SelectorId>,
}

impl Blocks {
    pub fn add(&mut self, id: SelectorId, range: IpNet, except: &[IpNet]) {
        self.ranges.entry(range).or_default().block_of.insert(id);
        for exception in except {
            self.ranges.entry(*exception).or_default().exception_of.insert(id);
        }
    }

    pub fn remove(&mut self, id: SelectorId, range: IpNet, except: &[IpNet]) {
        for range in except.iter().chain([&range]) {
            let Some(uses) = self.ranges.get_mut(range) else { continue };
            uses.block_of.remove(&id);
            uses.exception_of.remove(&id);
            if uses.block_of.is_empty() && uses.exception_of.is_empty() {
                self.ranges.remove(range);
            }
        }
    }

    pub fn has_range(&self, range: IpNet) -> bool {
        self.ranges.contains_key(&range)
    }

    /// Returns the ranges that `outer` contains, including itself.
    pub fn ranges_within(&self, outer: IpNet) -> impl Iterator<Item = IpNet> {
        // Ranges are ordered by their first address, and then from wide to narrow.
        self.ranges.range(outer..).map(|(range, _)| *range).take_while(move |range| outer.contains(range))
    }

    /// Returns the blocks that contain `range` outside their exceptions.
    pub fn containing(&self, range: IpNet) -> impl Iterator<Item = SelectorId> {
        let start = if self.ranges.is_empty() { None } else { Some(range) };
        let wider: Vec<_> = std::iter::successors(start, IpNet::supernet)
            .filter_map(|range| self.ranges.get(&range))
            .collect();
        let blocks: Vec<_> = wider.iter().flat_map(|uses| &uses.block_of).copied().collect();
        blocks.into_iter().filter(move |id| wider.iter().all(|uses| !uses.exception_of.contains(id)))
    }
}
