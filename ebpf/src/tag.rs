//! What one hook tells a later one about a packet. It rides in `tc_index`, which survives forwarding.

use aya_ebpf::programs::TcContext;

use crate::packet;

/// A foreign classifier may leave a class's number in the same field, so ours are of an unlikely range.
const OURS: u16 = 0xe800;
const OURS_MASK: u16 = 0xf800;
const HIT: u16 = 0x0400;
const STEERED: u16 = 0x0200;
/// The low byte is then the note's serial number.
const NOTED: u16 = 0x0100;

#[derive(Clone, Copy)]
pub struct Tag(u16);

impl Tag {
    /// The cache has done everything.
    pub const HIT: Self = Self(OURS | HIT);

    #[inline(always)]
    pub fn noted(serial: u8) -> Self {
        Self(OURS | NOTED | u16::from(serial))
    }

    /// Removes the tag, so that it goes no further than it is meant to.
    #[inline(always)]
    pub fn take_from(ctx: &TcContext) -> Self {
        let skb = packet::skb(ctx);
        let found = skb.tc_index as u16;
        if found & OURS_MASK != OURS {
            return Self(0);
        }
        skb.tc_index = 0;
        Self(found)
    }

    #[inline(always)]
    pub fn put_on(self, ctx: &TcContext) {
        if self.0 != 0 {
            packet::skb(ctx).tc_index = self.0.into();
        }
    }

    /// Adds that the packet is on its way to the right ENI, where nothing is left to do.
    #[inline(always)]
    pub fn steered(self) -> Self {
        Self(self.0 | OURS | STEERED)
    }

    #[inline(always)]
    pub fn is_hit(self) -> bool {
        self.0 & HIT != 0
    }

    #[inline(always)]
    pub fn is_steered(self) -> bool {
        self.0 & STEERED != 0
    }

    #[inline(always)]
    pub fn note(self) -> Option<u8> {
        (self.0 & NOTED != 0).then_some(self.0 as u8)
    }
}
