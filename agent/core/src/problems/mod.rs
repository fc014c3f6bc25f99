//! The wording of the core's problems and notices. Each names a cause and a fix.

mod adds;
mod cards;
mod devices;
mod faults;
mod no_slot;
mod pool;
mod prefix_lists;
mod teams;
mod trunk;

pub use adds::starting;
pub(crate) use adds::{
    add_repeated, check_room_for_pod, no_stripe_destinations, sandbox_removed, timed_out, veth_gone,
};
pub use cards::ena_express;
pub(crate) use cards::{lane_notice, no_card_near, unusable_cards};
pub(crate) use devices::{
    claims_are_not_listed, kubelet_is_slow, placed_beside_foreign_efa, placed_far_from_devices,
    placed_on_busy_card, placed_without_devices, translated_flows_ignore_placement,
};
pub(crate) use faults::{
    allowance_exceeded, efa_device_missing, efa_driver_missing, efa_errors, efa_port_down, efa_unresponsive,
    eni_down,
};
pub use no_slot::DEFAULT_MAX_PODS;
pub use pool::{
    NO_PREFIX_FIX, failed_call, matters, more_addresses, no_ipv6_egress, prefix_notices, shortage,
};
pub(crate) use pool::{NOT_SENT, withheld_addresses};
pub(crate) use prefix_lists::{too_many_ranges, unreadable_prefix_list};
pub(crate) use teams::branch_in_team;
pub use trunk::trunk_problem;
pub(crate) use trunk::{branch_fault, no_trunk, pod_eni_is_off, trunk_notice};
