//! Following a flow's life, closely enough to know how long its port must be kept.

use eniac_common::{Flow, Mapping, Protocol, State};

use super::now;
use crate::transport::Control;

/// How far past the last acknowledgement a FIN or RST from outside is believed.
pub const PLAUSIBLE_IN_FLIGHT: u32 = 1 << 26;

/// The state that a flow's first packet gives it. The node's own flows may be met half way.
#[inline(always)]
pub fn first(flow: &Flow, control: &Control) -> State {
    if flow.protocol != Protocol::Tcp || control.has(Control::SYN) {
        State::Opening
    } else if control.has(Control::FIN) {
        State::Closed
    } else {
        State::Established
    }
}

#[inline(always)]
pub fn sent(mapping: &mut Mapping, control: &Control) {
    if control.has(Control::ACK) {
        mapping.acked = control.acknowledgement();
    }
    let state = match mapping.state {
        _ if control.has(Control::RST) => State::Reset,
        _ if control.has(Control::SYN) => State::Opening,
        State::Opening | State::Established if control.has(Control::FIN) => State::ClosedInside,
        State::ClosedOutside if control.has(Control::FIN) => State::Closed,
        // The inside did not believe the reset.
        State::Reset => State::Established,
        state => state,
    };
    update(mapping, state);
}

#[inline(always)]
pub fn received(mapping: &mut Mapping, protocol: Protocol, control: &Control) {
    let ends = control.has(Control::FIN | Control::RST);
    let is_plausible = mapping.state == State::Opening
        || control.sequence().wrapping_sub(mapping.acked) < PLAUSIBLE_IN_FLIGHT;
    // A stray or forged segment must not cut short the mapping of a quiet connection.
    if ends && !is_plausible {
        return;
    }
    let state = match mapping.state {
        _ if control.has(Control::RST) => State::Reset,
        State::Opening | State::Established if ends => State::ClosedOutside,
        State::ClosedInside if ends => State::Closed,
        State::Opening if protocol != Protocol::Tcp || control.has(Control::ACK) => State::Established,
        state => state,
    };
    update(mapping, state);
}

/// Writes only what changes, so that a packet on one CPU does not undo a FIN on another.
#[inline(always)]
fn update(mapping: &mut Mapping, state: State) {
    let now = now();
    if mapping.last_seen < now {
        mapping.last_seen = now;
    }
    if mapping.state != state {
        mapping.state = state;
    }
}
