//! The tag, by which one program passes information about a packet to a later program. It is stored in `skb->tc_index`,
//! which survives forwarding. It is unrelated to a VLAN tag.

use aya_ebpf::programs::TcContext;

use crate::packet;

/// The bits that every tag has. Another tc classifier may store a class id in the same field, so tags use a range
/// that class ids are unlikely to use.
const MAGIC: u16 = 0xe800;
/// Set if network policy has already allowed the packet, so that the link by which it leaves need not judge it.
const ALLOWED_BY_POLICY: u16 = 0x1000;
/// The bits that hold the [`Stage`].
const STAGE_MASK: u16 = 0x0600;
/// Set if the packet missed the flow cache. The tag then has the serial number of its ingress snapshot: the saved
/// headers with which the packet came in.
const HAS_SNAPSHOT: u16 = 0x0100;
pub const SERIAL_MASK: u8 = 0x7f;
/// Set if the link by which the packet came in has [counted](crate::accounting) it. This bit is not part of a [`Tag`],
/// and is valid without one.
const COUNTED: u16 = 0x0080;

/// How far a packet has got, and so what `to_eni` still has to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The kernel has routed the packet, and `to_eni` has not seen it yet.
    Routed = 0,
    /// The packet has been redirected to the right ENI, and must be translated there.
    Redirected = 0x0200,
    /// The packet has been redirected to the right ENI, and needs no translation.
    Steered = 0x0400,
    /// The packet is ready to send, as after a cache hit. Only the budget and the VLAN tag remain.
    Hit = 0x0600,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(u16);

impl Tag {
    pub const NONE: Self = Self(0);
    pub const HIT: Self = Self(MAGIC | Stage::Hit as u16);
    /// Like [`Self::HIT`], for a packet to which the kernel has given the MACs of the ENI's gateway.
    pub const VIA_GATEWAY: Self = Self(Self::HIT.0 | 1);
    /// The tag of a packet from an ENI that needs no further pass through the VPC. For a strict-mode pod, it came in on the
    /// pod's VLAN. For a team's pod, it was addressed to the pod or answers a translated flow.
    pub const PASSED_GROUPS: Self = Self(MAGIC | Stage::Steered as u16);
    /// The tag of a packet that a strict-mode pod of this node has sent to the node through the VPC.
    pub const FROM_STRICT_POD: Self = Self(MAGIC | 1);
    /// The tag of a packet that a team's pod has addressed to the node.
    pub const FROM_TEAM_TO_NODE: Self = Self(MAGIC | 3);
    /// The tags of an IPv6 fragment from an ENI and from a pod, with network policy or teams. When the kernel has
    /// reassembled a datagram and fragments it again, it may lose the link on which the datagram came in, but keeps the
    /// tag: see `ip6_copy_metadata()` in net/ipv6/ip6_output.c.
    pub const FRAGMENT_FROM_ENI: Self = Self(MAGIC);
    pub const FRAGMENT_FROM_POD: Self = Self(MAGIC | 2);
    /// This replaces [`Self::FRAGMENT_FROM_POD`] if the pod is a team's, and the fragment must not be masqueraded.
    pub const FRAGMENT_FROM_TEAM: Self = Self(MAGIC | 4);

    #[inline(always)]
    pub fn is_fragment_from_pod(self) -> bool {
        self == Self::FRAGMENT_FROM_POD || self == Self::FRAGMENT_FROM_TEAM
    }

    #[inline(always)]
    pub fn with_snapshot(self, serial: u8) -> Self {
        Self(self.0 | MAGIC | HAS_SNAPSHOT | u16::from(serial))
    }

    /// Whether the tag is [`Self::PASSED_GROUPS`], which shares its bits with [`Stage::Steered`].
    #[inline(always)]
    pub fn has_passed_groups(self) -> bool {
        self.is_at(Stage::Steered)
    }

    #[inline(always)]
    pub fn from_bits(bits: u16) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub fn bits(self) -> u16 {
        self.0
    }

    /// Returns the packet's tag and removes it, so that no later program or filter sees it.
    #[inline(always)]
    pub fn take_from(ctx: &TcContext) -> Self {
        let skb = packet::skb(ctx);
        let found = skb.tc_index() as u16;
        if found & MAGIC != MAGIC {
            return Self::NONE;
        }
        skb.set_tc_index(0);
        Self(found & !COUNTED)
    }

    #[inline(always)]
    pub fn is_counted(ctx: &TcContext) -> bool {
        packet::skb(ctx).tc_index() as u16 & COUNTED != 0
    }

    /// Putting a tag on the packet undoes this, so it must come last.
    #[inline(always)]
    pub fn set_counted(ctx: &TcContext, is_counted: bool) {
        let skb = packet::skb(ctx);
        skb.set_tc_index(skb.tc_index() & !u32::from(COUNTED) | if is_counted { COUNTED.into() } else { 0 });
    }

    #[inline(always)]
    pub fn put_on(self, ctx: &TcContext) {
        packet::skb(ctx).set_tc_index(self.0.into());
    }

    /// Like [`Self::put_on`], but keeps what network policy has decided about the packet.
    #[inline(always)]
    pub fn replace_on(self, ctx: &TcContext) {
        Self(self.0 | Self::take_from(ctx).0 & ALLOWED_BY_POLICY).put_on(ctx);
    }

    /// Adds to the packet's tag that network policy has allowed the packet.
    #[inline(always)]
    pub fn add_allowed_by_policy(ctx: &TcContext) {
        Self(Self::take_from(ctx).0 | MAGIC | ALLOWED_BY_POLICY).put_on(ctx);
    }

    /// Adds [`Self::PASSED_GROUPS`] to the packet's tag.
    #[inline(always)]
    pub fn add_passed_groups(ctx: &TcContext) {
        Self::take_from(ctx).with_stage(Stage::Steered).put_on(ctx);
    }

    /// Gives the packet the tag [`Self::FRAGMENT_FROM_ENI`], unless it has a tag.
    #[inline(always)]
    pub fn ensure_on(ctx: &TcContext) {
        Self(Self::take_from(ctx).0 | MAGIC).put_on(ctx);
    }

    #[inline(always)]
    pub fn is_allowed_by_policy(self) -> bool {
        self.0 & ALLOWED_BY_POLICY != 0
    }

    #[inline(always)]
    pub fn with_policy(self) -> Self {
        Self(self.0 | ALLOWED_BY_POLICY)
    }

    #[inline(always)]
    pub fn without_policy(self) -> Self {
        Self(self.0 & !ALLOWED_BY_POLICY)
    }

    #[inline(always)]
    pub fn with_stage(self, stage: Stage) -> Self {
        Self(self.0 & !STAGE_MASK | MAGIC | stage as u16)
    }

    #[inline(always)]
    pub fn is_at(self, stage: Stage) -> bool {
        self.0 & STAGE_MASK == stage as u16
    }

    /// Returns the serial number of the packet's ingress snapshot, if the packet missed the flow cache.
    #[inline(always)]
    pub fn snapshot_serial(self) -> Option<u8> {
        (self.0 & HAS_SNAPSHOT != 0).then_some(self.0 as u8)
    }
}
