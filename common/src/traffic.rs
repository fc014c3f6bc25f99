//! The counts of pods' traffic. `docs/internals/accounting.md` describes where a packet is counted.

/// Where the other end of a pod's traffic is.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DestinationClass {
    /// The traffic crosses no ENI.
    SameNode = 0,
    SameZone = 1,
    /// The rest of the VPC.
    OtherZone = 2,
    /// A private address outside the VPC's ranges, such as in a peered VPC.
    PrivateNetwork = 3,
    /// A public address outside the VPC's ranges.
    Outside = 4,
}

impl DestinationClass {
    pub const ALL: [Self; 5] =
        [Self::SameNode, Self::SameZone, Self::OtherZone, Self::PrivateNetwork, Self::Outside];

    /// The name in metrics and in JSON.
    pub const fn label(self) -> &'static str {
        match self {
            Self::SameNode => "same_node",
            Self::SameZone => "same_zone",
            Self::OtherZone => "other_zone",
            Self::PrivateNetwork => "private_network",
            Self::Outside => "outside",
        }
    }
}

/// The size of the map `destination_classes`.
pub const MAX_CLASSIFIED_RANGES: usize = 2048;

/// Packets, and their bytes from the Ethernet header on. As in a link's own counters, a GSO packet counts once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    pub packets: u64,
    pub bytes: u64,
}

impl Volume {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            packets: self.packets.saturating_sub(earlier.packets),
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }
}

/// What happened to a packet. The values are the positions of the first fields of [`TrafficCounts`].
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketCount {
    Sent = 0,
    ReceivedByVeth = 1,
    ReceivedPastVeth = 2,
    SentAndDropped = 3,
    ReceivedAndDropped = 4,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficCounts {
    pub sent: Volume,
    pub received_by_veth: Volume,
    /// The packets that were delivered straight into the pod, and that the host veth's own counters therefore miss.
    pub received_past_veth: Volume,
    /// The packets from the pod that the programs dropped.
    pub sent_and_dropped: Volume,
    /// The packets to the pod that the programs dropped.
    pub received_and_dropped: Volume,
    /// The TCP connections and UDP flows that the pod began.
    pub opened: u64,
    /// The TCP connections and UDP flows that a peer began.
    pub accepted: u64,
}

impl TrafficCounts {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    /// Returns the volumes, indexed by [`PacketCount`].
    #[inline(always)]
    pub fn volumes_mut(&mut self) -> &mut [Volume; 5] {
        // SAFETY: the struct has a C layout, and starts with five volumes.
        unsafe { &mut *core::ptr::from_mut(self).cast() }
    }

    #[inline(always)]
    pub fn words_mut(&mut self) -> &mut [u64; Self::WORDS] {
        // SAFETY: the struct has a C layout, and consists of `u64`s.
        unsafe { &mut *core::ptr::from_mut(self).cast() }
    }

    pub fn add(&mut self, mut other: Self) {
        for (sum, word) in self.words_mut().iter_mut().zip(other.words_mut()) {
            *sum = sum.wrapping_add(*word);
        }
    }
}

/// The key of the map `pod_traffic`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TrafficKey {
    /// The ifindex of the pod's host veth.
    pub veth_ifindex: u32,
    /// The card that the traffic crosses, or -1 for none.
    pub card: i16,
    pub destination: DestinationClass,
    pub _pad: u8,
}

impl TrafficKey {
    /// Returns the key under which the agent stores a veth's own counters if the pod is older than the counting.
    pub const fn of_earlier_traffic(veth_ifindex: u32) -> Self {
        Self { veth_ifindex, card: -2, destination: DestinationClass::SameNode, _pad: 0 }
    }
}

/// The counts of one key that a CPU has not yet added to the map `pod_traffic`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingTraffic {
    /// The `veth_ifindex` is 0 in a free slot.
    pub key: TrafficKey,
    /// The ifindex of the ENI on `key.card`, or 0 for none.
    pub eni_ifindex: u32,
    pub _pad: u32,
    pub counts: TrafficCounts,
}

/// One CPU's counts. This is the only entry of the map `cpu_traffic`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuTraffic {
    /// The traffic of all pods that have ever run on the node, indexed by [`DestinationClass`].
    pub totals: [TrafficCounts; DestinationClass::ALL.len()],
    pub pending: [PendingTraffic; CpuTraffic::SLOTS],
}

impl CpuTraffic {
    /// This is a power of two.
    pub const SLOTS: usize = 128;

    /// Returns the index in `pending` of a veth's traffic of one class through one ENI.
    #[inline(always)]
    pub fn slot(veth_ifindex: u32, eni_ifindex: u32, class: u32) -> usize {
        let mixed = (veth_ifindex << 3 | class).wrapping_add(eni_ifindex << 16);
        (mixed.wrapping_mul(0x9e37_79b9) >> (u32::BITS - Self::SLOTS.ilog2())) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_packet_count_selects_the_field_of_its_name() {
        let mut counts = TrafficCounts::default();
        for (volume, packets) in counts.volumes_mut().iter_mut().zip(0..) {
            volume.packets = packets;
        }
        for (volume, count) in [
            (counts.sent, PacketCount::Sent),
            (counts.received_by_veth, PacketCount::ReceivedByVeth),
            (counts.received_past_veth, PacketCount::ReceivedPastVeth),
            (counts.sent_and_dropped, PacketCount::SentAndDropped),
            (counts.received_and_dropped, PacketCount::ReceivedAndDropped),
        ] {
            assert_eq!(volume.packets, count as u64);
        }
    }
}
