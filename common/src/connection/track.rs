//! Updates a connection record for a packet of any protocol.

use super::end::End;
use super::record::{Connection, Now, State};
use super::segment::Segment;
use crate::Protocol;

/// Conntrack treats a UDP flow as a stream once it has had a reply and is still in use after this long. See
/// `nf_conntrack_udp_packet()` in net/netfilter/nf_conntrack_proto_udp.c.
const STREAM_AGE_MS: u32 = 2000;

impl Connection {
    /// Updates the record for a packet that the end `from` has sent. `segment` is read only for TCP.
    #[inline(always)]
    pub fn track(&mut self, protocol: Protocol, from: End, segment: &Segment, now: Now) {
        if protocol != Protocol::Tcp {
            self.track_datagram(protocol, from, now);
        } else if self.sees_only_samples(now) {
            self.track_sample(from, segment);
        } else if !self.track_segment(from, segment, now) {
            return;
        }
        if self.last_seen < now.seconds {
            self.last_seen = now.seconds;
        }
    }

    #[inline(always)]
    fn track_datagram(&mut self, protocol: Protocol, from: End, now: Now) {
        if self.state == State::Opening {
            if from != self.opener {
                self.state = State::Established;
            }
        } else if self.unassured && protocol != Protocol::Icmp {
            self.unassured =
                protocol == Protocol::Udp && now.milliseconds.wrapping_sub(self.opened_ms) <= STREAM_AGE_MS;
        }
    }
}
