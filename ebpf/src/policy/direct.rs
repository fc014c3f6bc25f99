//! Network policy for direct flows. They pass no hook on their way out, so they are judged where they come in.

use eniac_common::{
    Connection, DropReason, End, Flow, PolicyMode, PolicyState, PolicyVerdict, Protocol, Purpose,
};

use super::check::{Check, Contents};
use super::rules;
use crate::{clock, maps};

/// Judges a new connection. `flow` has the client as its local end, and any Service's endpoint as its remote end.
#[inline(always)]
pub fn judge_new(flow: &Flow, ifindex: u32) -> Result<PolicyState, DropReason> {
    // SAFETY: the reference is not used once `judge` has run.
    let query = &mut unsafe { prepare(ifindex, PolicyState::default()) }?.query;
    query.client = flow.local;
    query.server = flow.remote;
    query.client_port = flow.local_port;
    query.server_port = flow.remote_port;
    query.protocol = flow.protocol as u32;
    rules::judge()?;
    // SAFETY: the borrow lasts for one read.
    Ok(unsafe { Check::current() }?.state)
}

/// Whether the flow's packets may pass without [`judge_again`].
#[inline(always)]
pub fn is_allowed(record: &Connection) -> bool {
    let PolicyState { generation, verdict, .. } = record.policy;
    maps::policy_control().is_none_or(|control| {
        control.mode == PolicyMode::Off
            || (generation == control.generation
                && matches!(verdict, PolicyVerdict::Allowed | PolicyVerdict::Audited))
    })
}

/// Judges an open flow by the current policies, and stores the verdict. `key` is the record's key.
#[inline(always)]
pub fn judge_again(key: &Flow, record: &mut Connection, ifindex: u32) -> Result<(), DropReason> {
    // SAFETY: the reference is not used once `judge` has run.
    unsafe { prepare(ifindex, record.policy) }?.query.set_from_record(key, record);
    let outcome = rules::judge();
    // SAFETY: the borrow lasts for one read.
    record.set_policy(record.opener, purpose(record.opener), unsafe { Check::current() }?.state);
    if outcome.is_err() && key.protocol == Protocol::Tcp {
        record.keep_while_denied(clock::seconds());
    }
    outcome
}

/// Returns the purpose that network policy gives the record of a flow that `opener` has opened.
#[inline(always)]
pub fn purpose(opener: End) -> Purpose {
    if opener == End::Local { Purpose::PolicyOnEni } else { Purpose::PolicyOnVeth }
}

/// # Safety
/// As for [`Check::current`].
#[inline(always)]
unsafe fn prepare(ifindex: u32, state: PolicyState) -> Result<&'static mut Check, DropReason> {
    // SAFETY: the caller follows the borrowing rule.
    let check = unsafe { Check::current() }?;
    check.ifindex = ifindex;
    check.state = state;
    check.contents = Contents::Flow;
    Ok(check)
}
