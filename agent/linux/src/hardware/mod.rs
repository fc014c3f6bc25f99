//! Information and counters from the node's devices. The counters come from firmware, so reading them may block.

mod ethtool;
mod files;
mod nvidia;
mod sysfs;

use std::collections::BTreeMap;
use std::path::PathBuf;

use eniac_model::hardware::Counters;

pub use ethtool::driver_counters;
pub use nvidia::identify_next_gpu;
pub use sysfs::Sysfs;

/// The sources of the devices' counters.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub sysfs: Sysfs,
    /// A folder that replaces the links' drivers as the source of their counters. The simulator's links have no ENA
    /// driver.
    pub driver_counters: Option<PathBuf>,
}

impl Hardware {
    pub fn link_counters(&self, link: &str) -> Counters {
        match &self.driver_counters {
            Some(folder) => files::counters(&folder.join(link), |_| true),
            None => driver_counters(link).unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
}

/// Returns each link's received and sent traffic, by the link's name.
pub fn link_traffic() -> BTreeMap<String, [Traffic; 2]> {
    let row = |line: &str| {
        let (name, numbers) = line.split_once(':')?;
        let numbers: Vec<u64> = numbers.split_whitespace().map_while(|number| number.parse().ok()).collect();
        let from = |column: usize| {
            Some(Traffic { bytes: *numbers.get(column)?, packets: *numbers.get(column + 1)? })
        };
        // In /proc/net/dev, the received bytes and packets start at column 0, and the sent ones at column 8.
        Some((name.trim().to_owned(), [from(0)?, from(8)?]))
    };
    std::fs::read_to_string("/proc/net/dev").unwrap_or_default().lines().filter_map(row).collect()
}
