//! Counting what is put back after the host has undone it.

mod disturbances;
mod notification;
mod part;
mod pins;

use std::collections::BTreeMap;

pub use disturbances::Disturbances;
pub use notification::Disturbance;
pub use part::Part;
pub(crate) use pins::HeldPins;

/// How often each part had to be changed.
#[derive(Clone, Debug, Default)]
pub struct Changes(BTreeMap<Part, u64>);

impl Changes {
    pub(crate) fn of(part: Part, has_changed: bool) -> Self {
        Self(has_changed.then_some((part, 1)).into_iter().collect())
    }

    pub(crate) fn note(&mut self, part: Part, has_changed: bool) {
        if has_changed {
            *self.0.entry(part).or_default() += 1;
        }
    }

    /// Takes changes that were made to something which had been in order.
    pub(crate) fn add_repairs(&mut self, changes: Self, place: &str) {
        for (part, count) in changes.0 {
            tracing::warn!(place, part = part.label(), "put back what something had undone");
            *self.0.entry(part).or_default() += count;
        }
    }

    pub fn by_part(&self) -> impl Iterator<Item = (Part, u64)> {
        Part::ALL.into_iter().map(|part| (part, self.0.get(&part).copied().unwrap_or(0)))
    }
}
