//! Applies the rules in the maps to the connection that is being checked.

use aya_ebpf::btf_maps::lpm_trie::Key;
use eniac_common::{
    Decision, DropReason, Event, PeerKey, PolicyAction, PolicyDirection, PolicyMode, PolicyTables,
    PolicyVerdict, RuleKey, RuleSet,
};

use super::check::{Check, Contents, from_code, to_code};
use crate::maps::{self, POLICY_PEERS, POLICY_RULES};
use crate::{accounting, monitor};

struct Maps;

impl PolicyTables for Maps {
    #[inline(always)]
    fn class_of(&self, peer: &PeerKey) -> Option<u32> {
        POLICY_PEERS.get(&Key::new(PeerKey::BITS, *peer)).copied()
    }

    #[inline(always)]
    fn decision(&self, key: &RuleKey) -> Option<Decision> {
        POLICY_RULES.get(&Key::new(RuleKey::BITS, *key)).copied()
    }
}

/// Judges `Check::query` by the client's egress rules and the server's ingress rules, and puts the verdict in
/// `Check::state`. Fails if the packet must be dropped. This borrows the [`Check`].
#[inline(always)]
pub fn judge() -> Result<(), DropReason> {
    from_code(judge_connection())
}

/// The [global function](crate::verifier) behind [`judge`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn judge_connection() -> u32 {
    // SAFETY: nothing that this function calls borrows the check.
    to_code(unsafe { Check::current() }.and_then(judge_both_directions))
}

#[inline(always)]
fn judge_both_directions(check: &mut Check) -> Result<(), DropReason> {
    let control = maps::policy_control().ok_or(DropReason::RewriteFailed)?;
    // The agent writes the rules first and the generation last, so the generation must be read first.
    check.state.generation = core::hint::black_box(control.generation);
    let is_audit = control.mode == PolicyMode::Audit;
    let mut reason = DropReason::PolicyEgress;
    let mut decision = decide(check, PolicyDirection::Egress);
    if decision.action == PolicyAction::Allow {
        reason = DropReason::PolicyIngress;
        decision = decide(check, PolicyDirection::Ingress);
    }
    check.is_restricted &= !is_audit;
    if decision.action == PolicyAction::Allow {
        check.state.verdict = PolicyVerdict::Allowed;
        return Ok(());
    }
    if is_audit && check.state.verdict == PolicyVerdict::Audited {
        return Ok(());
    }
    monitor::record_denial(&check.query, check.ifindex, reason, decision.rule, is_audit);
    accounting::drops::note_denial(&check.query, decision.rule, is_audit);
    if !is_audit {
        check.state.verdict = PolicyVerdict::Denied;
        return Err(reason);
    }
    check.state.verdict = PolicyVerdict::Audited;
    maps::count(if reason == DropReason::PolicyEgress {
        Event::PolicyEgressAudited
    } else {
        Event::PolicyIngressAudited
    });
    Ok(())
}

#[inline(always)]
fn decide(check: &mut Check, direction: PolicyDirection) -> Decision {
    let is_egress = direction == PolicyDirection::Egress;
    let Some(pod) = maps::policy_pod(if is_egress { &check.query.client } else { &check.query.server })
    else {
        return Decision::UNRESTRICTED;
    };
    // The entry is copied, so that the decision uses one version of the pod's policy.
    let pod = core::hint::black_box(*pod);
    check.is_restricted = true;
    let rules = if is_egress { pod.egress } else { pod.ingress };
    if check.contents == Contents::Unreadable && rules.id != 0 {
        return RuleSet::closed(0).default;
    }
    eniac_common::judge(&Maps, &pod, direction, &check.query)
}
