//! What the direct path's steps return in place of a tc action.

/// The packet belongs to no direct flow.
pub const NOT_DIRECT: i32 = -2;
/// The packet has no record, and could open a flow.
pub const MAY_OPEN: i32 = -3;
/// The record's hops or its verdict are out of date.
pub const NEEDS_RECHECK: i32 = -4;
/// The record is ready, and the packet must be forwarded by it.
pub const READY: i32 = -5;
/// The packet is unusual, or is not plain TCP or UDP.
pub const UNUSUAL: i32 = -6;
