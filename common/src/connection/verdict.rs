//! What network policy has decided about a connection.

/// Network policy's part of a connection record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PolicyState {
    /// The generation in the map `policy_control` when the verdict was reached.
    pub generation: u16,
    pub verdict: PolicyVerdict,
    /// Netfilter has translated the connection, so the record does not show its real client or server. The map
    /// `policy_origins` has them.
    pub has_origin: bool,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PolicyVerdict {
    /// Network policy has not seen the connection, and does not trust the record's `opener`.
    #[default]
    Unseen = 0,
    /// The connection is older than the node's first policy. Its next packet gets a verdict.
    Adopted = 1,
    Allowed = 2,
    /// Policy denies the connection, but the mode is `audit`.
    Audited = 3,
    /// The connection was allowed earlier, and is now denied.
    Denied = 4,
    /// The node itself opened the connection to a pod, which is always allowed.
    FromNode = 5,
}
