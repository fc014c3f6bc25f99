//! Follows the managed prefix lists that the settings name, and combines their ranges with the settings' own.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::datapath::PreviousRanges;
use eniac_model::destinations::{
    Destinations, MAX_EXCLUDED_RANGES, MAX_STRIPED_RANGES, PrefixList, PrefixListError,
};
use eniac_model::{Problem, Time, status};
use ipnet::Ipv4Net;

use crate::problems;

/// The delay before a failed read is retried. It doubles up to the usual interval.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct ListState {
    /// The ranges that were last read. They stay in force while the list cannot be read.
    ranges: Option<Vec<Ipv4Net>>,
    problem: Option<Problem>,
    failures: u32,
    next_read: Time,
    is_being_read: bool,
}

/// The ranges of one setting.
pub struct Ranges {
    pub in_force: Vec<Ipv4Net>,
    /// The setting's name, and how many ranges the maps hold for it.
    setting: &'static str,
    max: usize,
    /// Whether `in_force` has ever had the ranges of all of the setting's lists, under this agent or an earlier one.
    is_known: bool,
    overflow: Option<Problem>,
}

impl Ranges {
    fn new(setting: &'static str, max: usize, previous: Vec<Ipv4Net>) -> Self {
        Self { is_known: !previous.is_empty(), in_force: previous, setting, max, overflow: None }
    }

    /// While a list has never been read, no range is taken away, since it may belong to that list.
    fn update(&mut self, destinations: &Destinations, lists: &BTreeMap<PrefixList, ListState>) {
        self.overflow = None;
        if destinations.prefix_lists.is_empty() {
            self.in_force.clone_from(&destinations.ranges);
            self.is_known = true;
            return;
        }
        let of_lists: Vec<_> =
            destinations.prefix_lists.iter().map(|list| lists.get(list)?.ranges.as_ref()).collect();
        let is_complete = of_lists.iter().all(Option::is_some);
        let kept = (!is_complete).then_some(&self.in_force);
        let all = of_lists.into_iter().chain([kept, Some(&destinations.ranges)]).flatten().flatten();
        let all = Ipv4Net::aggregate(&all.copied().collect());
        if all.len() > self.max {
            self.overflow = Some(problems::too_many_ranges(self.setting, all.len(), self.max));
            return;
        }
        self.in_force = all;
        self.is_known |= is_complete;
    }
}

pub struct PrefixLists {
    lists: BTreeMap<PrefixList, ListState>,
    pub striped: Ranges,
    pub excluded: Ranges,
    random: fastrand::Rng,
}

impl PrefixLists {
    pub fn new(previous: PreviousRanges, seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            lists: BTreeMap::new(),
            striped: Ranges::new("ENIAC_STRIPE_CIDRS", MAX_STRIPED_RANGES, previous.striped),
            excluded: Ranges::new(
                "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
                MAX_EXCLUDED_RANGES,
                previous.excluded,
            ),
        }
    }

    /// Whether the exclusions from SNAT are known. Until they are, the programs would translate flows that must keep their
    /// address.
    pub fn knows_exclusions(&self) -> bool {
        self.excluded.is_known
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        let overflows = [&self.striped, &self.excluded].map(|ranges| &ranges.overflow);
        self.lists.values().map(|state| &state.problem).chain(overflows).flatten()
    }

    pub fn status(&self) -> Vec<status::PrefixList> {
        let describe = |(list, state): (&PrefixList, &ListState)| status::PrefixList {
            name: list.to_string(),
            ranges: state.ranges.as_ref().map(Vec::len),
        };
        self.lists.iter().map(describe).collect()
    }

    /// Recomputes the ranges. Returns an error if the exclusions from SNAT are not known because of a failure.
    pub fn update(&mut self, to_stripe: &Destinations, to_exclude: &Destinations) -> Result<(), Problem> {
        let named = &to_stripe.prefix_lists | &to_exclude.prefix_lists;
        self.lists.retain(|list, _| named.contains(list));
        for list in named {
            self.lists.entry(list).or_default();
        }
        self.striped.update(to_stripe, &self.lists);
        self.excluded.update(to_exclude, &self.lists);

        let unread = to_exclude.prefix_lists.iter().find_map(|list| self.lists.get(list)?.problem.as_ref());
        let obstacle = unread.or(self.excluded.overflow.as_ref()).filter(|_| !self.knows_exclusions());
        obstacle.cloned().map_or(Ok(()), Err)
    }

    /// Returns the lists that are due to be read. The caller must pass each result to [`Self::finish_read`].
    pub fn begin_reads(&mut self, now: Time) -> Vec<PrefixList> {
        let mut due = Vec::new();
        for (list, state) in
            self.lists.iter_mut().filter(|(_, state)| !state.is_being_read && now >= state.next_read)
        {
            state.is_being_read = true;
            due.push(list.clone());
        }
        due
    }

    pub fn finish_read(
        &mut self,
        list: &PrefixList,
        result: Result<Vec<Ipv4Net>, PrefixListError>,
        interval: Duration,
        now: Time,
    ) {
        let Some(state) = self.lists.get_mut(list) else { return };
        // The jitter keeps nodes that started together from calling EC2 together.
        let jitter = 1.0 - self.random.f64() / 4.0;
        match result {
            Ok(mut ranges) => {
                ranges.sort();
                if state.ranges.as_ref() != Some(&ranges) {
                    tracing::info!("the prefix list {list} has {} ranges", ranges.len());
                }
                *state = ListState {
                    ranges: Some(ranges),
                    next_read: now + interval.mul_f64(jitter),
                    ..ListState::default()
                };
            }
            Err(error) => {
                let delay = FIRST_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(state.failures));
                state.next_read = now + interval.min(delay).mul_f64(jitter);
                state.failures = state.failures.saturating_add(1);
                state.problem = Some(problems::unreadable_prefix_list(list, &error));
                state.is_being_read = false;
            }
        }
    }
}
