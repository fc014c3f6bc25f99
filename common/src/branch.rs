//! Pods with security groups of their own, whose ENIs are VLANs of the trunk.

/// VLAN ids are below this. The controller uses 1 to 120.
pub const MOST_VLANS: usize = 1024;

/// The bit of the packet mark that has a strict pod's packet routed to the trunk, wherever it is bound.
pub const STRICT_MARK: u32 = 0x40;

/// Part of a value of `pods`. All zero for a pod of any other kind.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Branch {
    pub vlan: u16,
    pub mac: [u8; 6],
    pub gateway: [u8; 4],
    /// The ifindex of the pod's veth in `strict` mode, else 0.
    pub strict_veth: u32,
}

/// A value of `vlan_routers`, which is indexed by VLAN id. The programs learn it by ARP.
#[repr(C, align(2))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VlanRouter {
    pub mac: [u8; 6],
    /// That of the branch for which it was learned. It holds for no later owner of the id.
    pub branch_mac: [u8; 6],
}
