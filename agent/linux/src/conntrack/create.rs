//! Creates the conntrack entry of a connection that is already open.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, Protocol};
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};

use super::{Conntrack, Ends, TcpChange, TcpFlags, TcpState, encode_request, ignore_not_found, tuple};
use crate::raw_netlink::{encode, nested};

// The attribute numbers, from `linux/netfilter/nfnetlink_conntrack.h`.
const CTA_STATUS: u16 = 3;
const CTA_NAT_SRC: u16 = 6;
const CTA_NAT_DST: u16 = 13;
const CTA_NAT_V4_MINIP: u16 = 1;
const CTA_NAT_PROTO: u16 = 3;
const CTA_NAT_V6_MINIP: u16 = 4;
const CTA_PROTONAT_PORT_MIN: u16 = 1;
// The bits of an entry's status, from `linux/netfilter/nf_conntrack_common.h`.
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const CONFIRMED: u32 = 1 << 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewEntry {
    /// The opener's packets as they arrive, and as they leave after any translation.
    pub original: Ends,
    pub translated: Ends,
    /// The state of a TCP connection, or `None` for UDP. Conntrack then accepts any sequence numbers.
    pub tcp: Option<TcpState>,
    pub has_seen_reply: bool,
    pub is_assured: bool,
    pub seconds_left: u32,
}

impl Conntrack {
    /// Replaces any entry that has the same addresses and ports in either direction.
    pub fn create(&self, entry: &NewEntry) -> io::Result<()> {
        match self.create_unless_present(entry) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let NewEntry { original, translated, .. } = entry;
        for (source, destination) in
            [(original.source, original.destination), (translated.destination, translated.source)]
        {
            let name = ConntrackAttribute::CtaTupleOrig(tuple(entry.protocol(), source, destination));
            ignore_not_found(self.exchange(ConntrackMessage::Delete(vec![name]), NLM_F_ACK, |_| {}))?;
        }
        self.create_unless_present(entry)
    }

    fn create_unless_present(&self, entry: &NewEntry) -> io::Result<()> {
        let Ends { source, destination } = entry.original;
        let mut attributes = vec![
            ConntrackAttribute::CtaTupleOrig(tuple(entry.protocol(), source, destination)),
            ConntrackAttribute::CtaTupleReply(tuple(entry.protocol(), destination, source)),
            ConntrackAttribute::CtaTimeout(entry.seconds_left),
        ];
        if let Some(state) = entry.tcp {
            attributes.push(
                TcpChange { state: Some(state), set: TcpFlags::BE_LIBERAL, ..TcpChange::NONE }
                    .protocol_info()?,
            );
        }
        let status = CONFIRMED
            | if entry.has_seen_reply { SEEN_REPLY } else { 0 }
            | if entry.is_assured { ASSURED } else { 0 };
        let mut more = vec![DefaultNla::new(CTA_STATUS, status.to_be_bytes().into())];
        // The source is given even if it stays the same, or the kernel would resolve a clash by changing its port: see
        // `nfnetlink_parse_nat_setup()` in net/netfilter/nf_nat_core.c.
        if entry.translated != entry.original {
            more.extend([
                nat(CTA_NAT_DST, entry.translated.destination),
                nat(CTA_NAT_SRC, entry.translated.source),
            ]);
        }
        let mut request =
            encode_request(ConntrackMessage::New(attributes), NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL);
        request.body.extend(encode(&more));
        self.0.exchange(&[request], |_, _| {})
    }
}

impl NewEntry {
    fn protocol(&self) -> Protocol {
        if self.tcp.is_some() { Protocol::Tcp } else { Protocol::Udp }
    }
}

fn nat(kind: u16, to: SocketAddr) -> DefaultNla {
    let address = match to.ip() {
        IpAddr::V4(address) => DefaultNla::new(CTA_NAT_V4_MINIP, address.octets().into()),
        IpAddr::V6(address) => DefaultNla::new(CTA_NAT_V6_MINIP, address.octets().into()),
    };
    let port = DefaultNla::new(CTA_PROTONAT_PORT_MIN, to.port().to_be_bytes().into());
    nested(kind, &[address, nested(CTA_NAT_PROTO, &[port])])
}
