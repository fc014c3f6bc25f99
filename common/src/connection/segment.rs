//! A TCP segment, and what a connection record remembers of the segments that each end has sent.

/// The fields of a TCP header that the record tracks, in host byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledgement: u32,
    pub data_length: u32,
    pub window: u16,
    pub flags: u8,
}

impl Segment {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    #[inline(always)]
    pub fn has(&self, any_of: u8) -> bool {
        self.flags & any_of != 0
    }

    #[inline(always)]
    fn control_flags(&self) -> u8 {
        self.flags & (Self::FIN | Self::SYN | Self::RST | Self::ACK)
    }

    /// Whether this is a SYN without ACK, which is a connection's first segment.
    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        self.control_flags() == Self::SYN
    }

    /// Whether this is an ACK without SYN, FIN or RST. It may carry data.
    #[inline(always)]
    pub fn is_plain_ack(&self) -> bool {
        self.control_flags() == Self::ACK
    }

    /// Whether conntrack would create an entry for this segment. A plain ACK picks a connection up mid-stream, as in
    /// `tcp_new()` in net/netfilter/nf_conntrack_proto_tcp.c.
    #[inline(always)]
    pub fn can_open(&self) -> bool {
        self.is_bare_syn() || self.is_plain_ack()
    }

    #[inline(always)]
    pub(super) fn has_valid_flags(&self) -> bool {
        const SYN_ACK: u8 = Segment::SYN | Segment::ACK;
        const RST_ACK: u8 = Segment::RST | Segment::ACK;
        const FIN_ACK: u8 = Segment::FIN | Segment::ACK;
        matches!(self.control_flags(), Self::SYN | SYN_ACK | Self::RST | RST_ACK | FIN_ACK | Self::ACK)
    }

    /// Returns the sequence number that follows this segment.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.data_length).wrapping_add(self.has(Self::SYN | Self::FIN).into())
    }
}

/// The state of one end of a TCP connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpPeer {
    /// The sequence number that follows everything that this end has sent.
    pub end: u32,
    /// The last acknowledgement number that this end has sent.
    pub acked: u32,
    /// The window in this end's last segment, unscaled.
    pub window: u16,
    /// How often this end has repeated its last segment since the other end last sent a segment.
    pub repeats: u8,
    /// This end has sent at least one segment.
    pub seen: bool,
    pub sent_fin: bool,
    /// The other end has not yet acknowledged all of this end's data.
    pub unacknowledged: bool,
    /// This end has retransmitted, and the other end has sent nothing since.
    pub retransmitting: bool,
    /// This end's last segment closed its window, and the other end has sent nothing since.
    pub zero_window: bool,
}

impl TcpPeer {
    #[inline(always)]
    pub(super) fn stop_waiting(&mut self) {
        self.unacknowledged = false;
        self.retransmitting = false;
        self.zero_window = false;
    }

    /// Whether this end expects a segment soon. If none arrives, the other end is gone or unreachable.
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.unacknowledged | self.retransmitting | self.zero_window
    }
}
