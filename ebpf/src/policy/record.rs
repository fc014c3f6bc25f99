//! Finds and stores the verdict in the record of the connection that is being checked. Each function here borrows the
//! [`Check`].

use eniac_common::{
    Connection, DropReason, End, Owner, PolicyState, PolicyVerdict, Protocol, Purpose, State,
};

use super::check::{Check, Contents, Place, from_code, to_code};
use super::rules;
use crate::connections::new::{Insertion, Need, NewRecord};
use crate::maps::{self, POLICY_ORIGINS};
use crate::{clock, connections};

/// How a packet relates to the connections that network policy has allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// The packet belongs to no such connection, and must be judged as the first packet of a new connection.
    New = 0x100,
    /// The packet is from the client of an allowed connection.
    Request = 0x101,
    /// The packet is from the server of an allowed connection, or is an ICMP error about one.
    Reply = 0x102,
}

/// Finds the packet's connection and updates its record. If the policies have changed since its verdict, the
/// connection is judged again, and the function fails if it is no longer allowed.
#[inline(always)]
pub fn follow() -> Result<Relation, DropReason> {
    match follow_connection() {
        code if code == Relation::Request as u32 => Ok(Relation::Request),
        code if code == Relation::Reply as u32 => Ok(Relation::Reply),
        code if code == Relation::New as u32 => Ok(Relation::New),
        code => from_code(code).map(|()| Relation::New),
    }
}

/// The [global function](crate::verifier) behind [`follow`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_connection() -> u32 {
    find_relation().map_or_else(|reason| reason as u32, |relation| relation as u32)
}

#[inline(always)]
fn find_relation() -> Result<Relation, DropReason> {
    // SAFETY: the reference is not used once `renew_verdict` has run.
    let check = unsafe { Check::current() }?;
    check.has_allowed_last = false;
    check.is_untranslated = false;
    if check.contents == Contents::Flow && check.segment.is_bare_syn() {
        return Ok(Relation::New);
    }
    // SAFETY: this is the only record that the function borrows.
    let Some(record) = (unsafe { find(check) }) else { return Ok(Relation::New) };
    let verdict = record.policy.verdict;
    if verdict == PolicyVerdict::Unseen {
        return Ok(Relation::New);
    }
    if check.contents == Contents::Error {
        return Ok(if verdict == PolicyVerdict::Denied { Relation::New } else { Relation::Reply });
    }
    let is_reply = check.sender != record.opener;
    // Netfilter can give another client or server the record's key, by masquerading or by choosing a new endpoint for a
    // UDP Service. The node's address can be a masqueraded client's too. Such a request is judged again.
    let may_have_changed = check.state.has_origin
        || verdict == PolicyVerdict::FromNode
        || (record.policy.has_origin && check.flow.protocol == Protocol::Udp);
    if !is_reply && may_have_changed {
        check.state.verdict = verdict;
        return Ok(Relation::New);
    }
    // Without its record, an open connection to the node would not be judged before its packets arrive.
    let must_stay_denied =
        check.flow.protocol == Protocol::Tcp || (check.flow.protocol == Protocol::Sctp && !is_reply);
    if let Err(reason) = renew_verdict(check, record) {
        if must_stay_denied {
            record.keep_while_denied(clock::seconds());
        }
        return Err(reason);
    }
    // SAFETY: the earlier reference is no longer in use.
    let check = unsafe { Check::current() }?;
    track(check, record);
    check.is_untranslated = record.purpose == Purpose::PolicyOnEni;
    if is_reply {
        return Ok(Relation::Reply);
    }
    if check.place == Place::Veth && check.sender == End::Local && check.flow.protocol == Protocol::Tcp {
        allow_on_exit(check, record);
    }
    Ok(Relation::Request)
}

/// Lets a segment that `from_pod` has matched with an outbound connection leave without a second lookup. The segment is
/// tracked here in that case.
#[inline(always)]
fn allow_on_exit(check: &mut Check, record: &mut Connection) {
    if record.policy.has_origin || !matches!(record.purpose, Purpose::Nat | Purpose::PolicyOnEni) {
        return;
    }
    check.has_allowed_last = true;
    check.last_generation = record.policy.generation;
    if record.purpose == Purpose::PolicyOnEni {
        connections::track(record, Protocol::Tcp, End::Local, &check.segment);
    }
}

/// Judges the record's connection again, unless its verdict is of the current generation. A denied connection is judged
/// for each packet, so that every drop is reported with its rule.
#[inline(always)]
fn renew_verdict(check: &mut Check, record: &mut Connection) -> Result<(), DropReason> {
    let generation = maps::policy_control().ok_or(DropReason::RewriteFailed)?.generation;
    let state = record.policy;
    match state.verdict {
        PolicyVerdict::FromNode => return Ok(()),
        PolicyVerdict::Allowed | PolicyVerdict::Audited if state.generation == generation => return Ok(()),
        _ => {}
    }
    if state.has_origin {
        // SAFETY: the entry's memory is valid until the program returns.
        match unsafe { POLICY_ORIGINS.get(&check.key) } {
            Some(origin) => check.query = *origin,
            // The map was full. No later segment of a connection to the node shows its real server, so no rule can
            // allow it.
            None if record.purpose == Purpose::PolicyOnVeth && record.opener == End::Local => {
                check.query.set_from_record(&check.key, record);
                check.contents = Contents::Unreadable;
            }
            // The last verdict stands until the client's next packet, which shows the origin.
            None if state.verdict == PolicyVerdict::Denied => return Err(DropReason::PolicyEgress),
            None => return Ok(()),
        }
    } else {
        check.query.set_from_record(&check.key, record);
    }
    check.state = state;
    let outcome = rules::judge();
    // SAFETY: the caller does not use its own reference after this function.
    record.policy = unsafe { Check::current() }?.state;
    outcome
}

/// Judges the packet as the first of a new connection. If the connection is allowed, the caller must [`store`] it.
#[inline(always)]
pub fn judge_new() -> Result<(), DropReason> {
    let outcome = rules::judge();
    if outcome.is_err() {
        note_denial();
    }
    outcome
}

/// Updates any record of a connection that has just been denied. This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_denial() -> u32 {
    // SAFETY: nothing that this function calls borrows the check.
    if let Ok(check) = unsafe { Check::current() }
        && check.contents == Contents::Flow
        // SAFETY: this is the only record that the function borrows.
        && let Some(record) = unsafe { find(check) }
        && record.opener == check.sender
    {
        if record.policy.verdict != PolicyVerdict::Unseen {
            record.policy = PolicyState { has_origin: record.policy.has_origin, ..check.state };
            if check.flow.protocol == Protocol::Tcp && !check.segment.is_bare_syn() {
                record.keep_while_denied(clock::seconds());
            }
        } else if record.state == State::Opening {
            // `from_eni` created the record before policy saw the packet. A denied connection must hold no record.
            connections::remove(check.owner, &check.key, record);
        }
    }
    core::hint::black_box(0)
}

/// Stores `Check::state` in the record of a new connection, and creates the record if SNAT has not. Fails if there is
/// no space, and replies would be dropped without the record.
#[inline(always)]
pub fn store() -> Result<(), DropReason> {
    from_code(store_verdict())
}

/// The [global function](crate::verifier) behind [`store`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn store_verdict() -> u32 {
    // SAFETY: nothing that this function calls borrows the check.
    let Ok(check) = (unsafe { Check::current() }) else { return DropReason::RewriteFailed as u32 };
    match store_in_record(check) {
        Err(DropReason::NatTableFull | DropReason::NatShareSpent) if !check.is_restricted => 0,
        outcome => to_code(outcome),
    }
}

/// Does what [`store`] does, and gives the record the timeout of a connection whose server has just answered.
#[inline(always)]
pub fn store_as_answered() -> Result<(), DropReason> {
    store()?;
    from_code(track_answer())
}

/// This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn track_answer() -> u32 {
    // SAFETY: nothing that this function calls borrows the check.
    if let Ok(check) = unsafe { Check::current() }
        // SAFETY: this is the only record that the function borrows.
        && let Some(record) = unsafe { find(check) }
    {
        connections::track(record, check.flow.protocol, End::Remote, &check.segment);
    }
    core::hint::black_box(0)
}

#[inline(always)]
fn store_in_record(check: &mut Check) -> Result<(), DropReason> {
    if check.contents != Contents::Flow {
        return Ok(());
    }
    // SAFETY: the reference is not used once `create` has run.
    let record = match unsafe { find(check) } {
        Some(record)
            if record.purpose == Purpose::Nat || !record.is_replaced_by(check.sender, &check.segment) =>
        {
            record
        }
        found => {
            if let Some(record) = found {
                connections::remove_for_reuse(check.owner, &check.key, record)?;
            }
            if check.flow.protocol == Protocol::Tcp && !check.segment.can_open() {
                return Ok(());
            }
            // SAFETY: the earlier reference is no longer in use.
            unsafe { create(check) }?
        }
    };
    if check.state.has_origin {
        // `renew_verdict` handles a missing entry.
        let _ = POLICY_ORIGINS.insert(&check.key, &check.query, 0);
    } else if record.policy.has_origin {
        let _ = POLICY_ORIGINS.remove(&check.key);
    }
    record.set_policy(check.sender, check.place.purpose(), check.state);
    track(check, record);
    Ok(())
}

/// # Safety
/// As for [`connections::get`].
#[inline(always)]
unsafe fn create(check: &mut Check) -> Result<&'static mut Connection, DropReason> {
    let need = if check.is_restricted { Need::Required } else { Need::Optional };
    let new = NewRecord::prepare(&check.flow, check.owner, check.sender, check.place.purpose(), need)?;
    if new.insert() == Insertion::TableFull {
        return Err(DropReason::NatTableFull);
    }
    check.key = check.flow;
    // SAFETY: the caller rules out other references to the record.
    unsafe { connections::get(check.owner, &check.key) }.ok_or(DropReason::NatTableFull)
}

/// Returns the flow's record, and sets `Check::key`.
///
/// # Safety
/// As for [`connections::get`].
#[inline(always)]
unsafe fn find(check: &mut Check) -> Option<&'static mut Connection> {
    if matches!(check.contents, Contents::Other | Contents::Unreadable) {
        return None;
    }
    // SAFETY: only one lookup runs, and the caller rules out other references to the record.
    unsafe {
        if check.place != Place::EniIngress {
            return connections::by_inside(check.owner, &check.flow, &mut check.key);
        }
        check.key = check.flow;
        if check.owner == Owner::Pod {
            return connections::get_unexpired(check.owner, &check.key);
        }
        connections::by_outside(check.owner.other(), &check.key).map(|(_, record)| record)
    }
}

/// Updates the record if this is the place that does so. A packet passes several places, and must be counted once.
#[inline(always)]
fn track(check: &Check, record: &mut Connection) {
    if record.purpose == check.place.purpose() && check.place != Place::Socket {
        connections::track(record, check.flow.protocol, check.sender, &check.segment);
    }
}
