//! Follows which links direct flows may use: those that the flow cache has admitted, since it has the same needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use eniac_common::LinkKind;
use nix::net::if_::if_indextoname;

use crate::cache::Control;

/// Any change of a link withdraws it until it has been inspected. Its open flows stay direct for this long.
const INSPECTION_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the cache has to admit the links after the agent's start.
const FIRST_INSPECTION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct UsableLinks {
    /// When the event loop was first seen to know the links.
    known_since: Option<Instant>,
    /// Whether a link that is not in `last_admitted` is known to be unusable.
    is_complete: bool,
    last_admitted: BTreeMap<u32, Instant>,
    eni_names: BTreeSet<String>,
}

impl UsableLinks {
    /// Returns whether open flows may be using a link that has just become unusable.
    pub fn refresh(&mut self, cache: &Control) -> bool {
        let Some(admitted) = cache.admitted() else { return false };
        let now = Instant::now();
        for (index, link) in admitted {
            self.last_admitted.insert(*index, now);
            if link.kind == LinkKind::Eni && !self.eni_names.contains(&link.name) {
                self.eni_names.insert(link.name.clone());
            }
        }
        let lost: Vec<_> =
            self.last_admitted.extract_if(.., |_, at| now - *at >= INSPECTION_TIMEOUT).collect();
        let was_complete = self.is_complete;
        self.is_complete = now - *self.known_since.get_or_insert(now) >= FIRST_INSPECTION_TIMEOUT;
        // A link may have been admitted and withdrawn between two calls.
        let is_unused = self.is_complete && self.last_admitted.is_empty() && cache.may_have_direct_flows;
        // The flows of a pod that has gone need no conntrack entries. Each leaves by itself if it has another packet.
        let has_lost_link = lost.iter().any(|(index, _)| if_indextoname(*index).is_ok());
        has_lost_link || self.is_complete != was_complete || is_unused
    }

    pub fn is_usable(&self, index: u32) -> bool {
        !self.is_complete || self.last_admitted.contains_key(&index)
    }

    /// Lets the flow cache turn itself off, if a review has just released every flow.
    pub fn note_review(&self, cache: &mut Control) {
        if self.is_complete
            && self.last_admitted.is_empty()
            && cache.admitted().is_some_and(BTreeMap::is_empty)
        {
            cache.may_have_direct_flows = false;
        }
    }

    /// The names of the ENIs that have been admitted at some time.
    pub fn eni_names(&self) -> &BTreeSet<String> {
        &self.eni_names
    }
}
