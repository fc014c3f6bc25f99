//! The changes that the agent can make to a connection record.

use super::end::End;
use super::record::{Connection, Purpose};
use crate::{Flow, Owner, PolicyState, PolicyVerdict};

/// The agent's input to the program `edit_record`, which changes a record in place. A write from user space would
/// replace the whole record, and so could undo a concurrent packet's update.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EditRequest {
    pub flow: Flow,
    pub owner: Owner,
    pub edit: Edit,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Remove = 0,
    RemoveIfExpired = 1,
    /// The agent has prepared the conntrack entry, as the programs requested.
    AllowCaching = 2,
    /// The agent could not find the conntrack entry that it was asked to prepare.
    RefuseCaching = 3,
    /// The agent has closed the conntrack entry of a connection that was reset.
    ConfirmReset = 4,
    /// The programs of an earlier release have cached the connection, so its conntrack entry is already prepared.
    AdoptCached = 5,
    /// Removes the record if the connection has ended, and neither end waits for a last acknowledgement.
    RemoveIfFinished = 6,
    /// Network policy takes over the record of an open connection that a pod opened through an ENI.
    AdoptOutbound = 7,
    /// Like `AdoptOutbound`, for a connection to a pod.
    AdoptInbound = 8,
    /// Like `AdoptOutbound`, for a connection from a pod to the node.
    AdoptToNode = 9,
    /// Like `AdoptOutbound`, for a connection from the node to a pod.
    AdoptFromNode = 10,
    /// Marks an adopted record as having an entry in the map `policy_origins`.
    MarkOrigin = 11,
    /// Network policy no longer uses the record. It is removed unless SNAT or the flow cache uses it.
    ReleaseFromPolicy = 12,
    /// Conntrack has an entry for a direct flow, which takes the stack path from now on.
    LeaveDirectPath = 13,
    /// A direct flow must pass through the network stack, although conntrack has refused an entry for it.
    StartLeavingDirectPath = 14,
    /// The agent is about to create the conntrack entry of a flow that is leaving the direct path.
    StartMovingToConntrack = 15,
}

impl Connection {
    /// Applies one of the edits by which network policy takes over a record. Returns false for any other edit.
    #[inline(always)]
    pub fn adopt_for_policy(&mut self, edit: Edit) -> bool {
        let (opener, purpose, verdict) = match edit {
            Edit::AdoptOutbound => (End::Local, Purpose::PolicyOnEni, PolicyVerdict::Adopted),
            Edit::AdoptInbound => (End::Remote, Purpose::PolicyOnVeth, PolicyVerdict::Adopted),
            Edit::AdoptToNode => (End::Local, Purpose::PolicyOnVeth, PolicyVerdict::Adopted),
            Edit::AdoptFromNode => (End::Remote, Purpose::PolicyOnVeth, PolicyVerdict::FromNode),
            _ => return false,
        };
        self.set_policy(opener, purpose, PolicyState { generation: 0, verdict, has_origin: false });
        true
    }

    /// Stores network policy's view of the connection. The SNAT stages go on updating a record that they created.
    #[inline(always)]
    pub fn set_policy(&mut self, opener: End, purpose: Purpose, state: PolicyState) {
        // Only the record of a direct flow has seen the flow's first packet for certain.
        if !self.is_direct() {
            self.opener = opener;
        }
        if self.purpose != Purpose::Nat {
            self.purpose = purpose;
        }
        self.policy = state;
    }
}
