//! Which ranges are in force while a prefix list changes, fails or is too long.

use std::net::Ipv4Addr;

use eniac_model::PoolConfig;
use eniac_model::datapath::PreviousRanges;
use eniac_model::destinations::{MAX_STRIPED_RANGES, PrefixList, PrefixListError};
use ipnet::Ipv4Net;

use super::model::Node;
use crate::Event;
use crate::prefix_lists::PrefixLists;

fn s3() -> PrefixList {
    PrefixList::Name("s3".into())
}

/// Returns ranges of which no two can be merged.
fn ranges(numbers: impl IntoIterator<Item = u32>) -> Vec<Ipv4Net> {
    numbers.into_iter().map(|number| Ipv4Net::new_assert(Ipv4Addr::from_bits(number << 9), 24)).collect()
}

/// Returns a node that stripes to range 1 and to the list. An earlier agent has left `previous` in the maps.
fn striping(previous: Vec<Ipv4Net>) -> Node {
    let mut node = Node::new(PoolConfig::default());
    node.core.prefix_lists = PrefixLists::new(PreviousRanges { striped: previous, excluded: Vec::new() }, 1);
    let mut settings = node.core.cluster.live_settings.clone();
    settings.cards.stripe_cidrs.ranges = ranges([1]);
    settings.cards.stripe_cidrs.prefix_lists = [s3()].into();
    node.send(Event::Settings(settings));
    node
}

#[test]
fn a_list_that_cannot_be_read_keeps_its_last_ranges_even_across_a_restart() {
    let mut node = striping(ranges([1, 2]));
    for (result, in_force, problems) in [
        (Err(PrefixListError::NotFound), ranges([1, 2]), 1),
        (Ok(ranges([3, 4])), ranges([1, 3, 4]), 0),
        (Err(PrefixListError::NotFound), ranges([1, 3, 4]), 1),
        (Ok(ranges([4])), ranges([1, 4]), 0),
    ] {
        node.send(Event::PrefixListRead(s3(), result));
        assert_eq!(
            (node.core.desired_state().striped, node.core.problems().len()),
            (&in_force[..], problems)
        );
    }
}

#[test]
fn a_list_that_outgrows_the_map_is_reported_and_changes_nothing() {
    let mut node = striping(Vec::new());
    let fitting = ranges(1..=MAX_STRIPED_RANGES as u32);
    node.send(Event::PrefixListRead(s3(), Ok(fitting.clone())));
    node.send(Event::PrefixListRead(s3(), Ok(ranges(0..=MAX_STRIPED_RANGES as u32))));
    assert_eq!(node.core.desired_state().striped, fitting);
    assert!(node.core.problems()[0].cause.starts_with("ENIAC_STRIPE_CIDRS has 1025 ranges"));
    assert!(node.core.is_ready());
}

#[test]
fn the_pool_stays_as_it_is_while_the_exclusions_cannot_be_read() {
    let mut node = Node::new(PoolConfig::default());
    node.restart_without_checkpoint();
    node.core.settings.excluded_cidrs.prefix_lists = [s3()].into();
    node.core.prefix_lists = PrefixLists::new(PreviousRanges::default(), 1);
    node.core.update_ranges();
    node.send(Event::PrefixListRead(s3(), Err(PrefixListError::NotFound)));
    let enis = node.ec2.attached().count();
    node.wait(600);
    assert_eq!((node.ec2.attached().count(), node.core.is_ready()), (enis, false));

    node.send(Event::PrefixListRead(s3(), Ok(ranges([1]))));
    node.wait(5);
    assert_eq!((node.ec2.attached().count(), node.core.is_ready()), (enis, true));
}
