//! Reading, changing and removing netfilter's connection entries.

mod create;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, TCPFlags,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_DUMP, NetlinkSerializable, Nla, NlasIterator, Parseable,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

pub use self::create::NewEntry;
use crate::raw_netlink::{RawNetlink, Request, encode, nested};

/// The message type of an entry: `IPCTNL_MSG_CT_NEW`, which is 0, in the conntrack subsystem.
const ENTRY_MESSAGE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
/// The size of `nfgenmsg`, which comes before a message's attributes.
const HEADER_LEN: usize = 4;
// The attribute numbers, from `linux/netfilter/nfnetlink_conntrack.h`.
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_ZONE: u16 = 18;
const CTA_MARK_MASK: u16 = 21;
const CTA_FILTER: u16 = 25;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
/// The flag that makes a dump list only the entries of one protocol.
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// The attributes for the flags of the original direction and of the reply direction.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

/// A value of the kernel's `enum tcp_conntrack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub struct TcpState(u8);

impl TcpState {
    pub const SYN_SENT: Self = Self(1);
    pub const ESTABLISHED: Self = Self(3);
    pub const CLOSE_WAIT: Self = Self(5);
    pub const LAST_ACK: Self = Self(6);
    pub const CLOSE: Self = Self(8);
}

/// The kernel's `IP_CT_TCP_FLAG_*`, which it keeps for each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpFlags(u8);

impl TcpFlags {
    pub const NONE: Self = Self(0);
    /// On a closed connection, this lets a SYN from either end begin a new one: see `nf_conntrack_tcp_packet()` in
    /// net/netfilter/nf_conntrack_proto_tcp.c.
    const CLOSE_INIT: Self = Self(0x04);
    /// A segment outside the window is accepted rather than marked INVALID.
    pub const BE_LIBERAL: Self = Self(0x08);
    pub const DATA_UNACKNOWLEDGED: Self = Self(0x10);
    /// A reset is checked against the highest acknowledgement that conntrack has seen.
    pub const MAXACK_SET: Self = Self(0x20);

    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, any_of: Self) -> bool {
        self.0 & any_of.0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpEntry {
    pub state: TcpState,
    pub seconds_left: u32,
    pub flags: [TcpFlags; 2],
}

impl TcpEntry {
    fn parse(protocol_info: &[u8], seconds_left: u32) -> Option<Self> {
        let find = |attributes: &[u8], kind| {
            let found = NlasIterator::new(attributes)
                .map_while(Result::ok)
                .find(|attribute| attribute.kind() == kind);
            found.map(|attribute| attribute.value().to_vec())
        };
        let tcp = find(protocol_info, CTA_PROTOINFO_TCP)?;
        let byte = |kind| find(&tcp, kind)?.first().copied();
        let [original, reply] = CTA_PROTOINFO_TCP_FLAGS.map(|kind| byte(kind).map(TcpFlags));
        Some(Self {
            state: TcpState(byte(CTA_PROTOINFO_TCP_STATE)?),
            seconds_left,
            flags: [original?, reply?],
        })
    }
}

/// A change to one entry. The flags are set or cleared in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpChange {
    pub state: Option<TcpState>,
    pub seconds_left: Option<u32>,
    pub set: TcpFlags,
    pub clear: TcpFlags,
}

impl TcpChange {
    pub const NONE: Self =
        Self { state: None, seconds_left: None, set: TcpFlags::NONE, clear: TcpFlags::NONE };
    /// Makes the entry expire after one idle second. If it were deleted at once, packets in flight would be INVALID.
    pub const CLOSE: Self =
        Self { state: Some(TcpState::CLOSE), seconds_left: Some(1), set: TcpFlags::CLOSE_INIT, ..Self::NONE };

    fn protocol_info(&self) -> io::Result<ConntrackAttribute> {
        let flags = || TCPFlags::parse(&[self.set.0, self.set.union(self.clear).0]).map_err(io::Error::other);
        let mut tcp = vec![ProtoInfoTCP::OriginalFlags(flags()?), ProtoInfoTCP::ReplyFlags(flags()?)];
        tcp.extend(self.state.map(|state| ProtoInfoTCP::State(state.0)));
        Ok(ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(tcp)]))
    }
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Tuple {
    /// The IP protocol number.
    pub protocol: u8,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: u16,
    pub destination_port: u16,
}

impl Tuple {
    fn parse(parts: &[conntrack::Tuple]) -> Self {
        let unspecified = Ipv4Addr::UNSPECIFIED.into();
        let mut tuple = Self {
            protocol: 0,
            source: unspecified,
            destination: unspecified,
            source_port: 0,
            destination_port: 0,
        };
        for part in parts {
            match part {
                conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                    IPTuple::SourceAddress(address) => tuple.source = *address,
                    IPTuple::DestinationAddress(address) => tuple.destination = *address,
                    _ => {}
                }),
                conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                    ProtoTuple::Protocol(protocol) => tuple.protocol = (*protocol).into(),
                    ProtoTuple::SourcePort(port) => tuple.source_port = *port,
                    ProtoTuple::DestinationPort(port) => tuple.destination_port = *port,
                    _ => {}
                }),
                _ => {}
            }
        }
        tuple
    }
}

/// The addresses and ports of one direction. The kernel finds an entry by those of either direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub struct Entry {
    pub original: Tuple,
    pub reply: Tuple,
    pub tcp: Option<TcpEntry>,
    pub seconds_left: u32,
    /// The attributes that identify the entry to the kernel: its original tuple and its zone.
    name: Vec<ConntrackAttribute>,
}

impl Entry {
    /// Parses the body of a netlink message of the type `kind`. Returns `None` if the message is not a conntrack entry.
    ///
    /// Only the needed attributes are parsed, so that an unknown or malformed attribute cannot hide the entry.
    pub fn parse(kind: u16, message: &[u8]) -> Option<Self> {
        if kind != ENTRY_MESSAGE {
            return None;
        }
        let mut original = None;
        let mut reply = None;
        let mut seconds_left = 0;
        let mut name = Vec::new();
        let attributes = message.get(HEADER_LEN..)?;
        let all = || NlasIterator::new(attributes).map_while(Result::ok);
        for raw in all().filter(|attribute| {
            [CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_TIMEOUT, CTA_ZONE].contains(&attribute.kind())
        }) {
            let attribute = ConntrackAttribute::parse(&raw).ok()?;
            match &attribute {
                ConntrackAttribute::CtaTupleOrig(parts) => {
                    original = Some(Tuple::parse(parts));
                    name.push(attribute);
                }
                ConntrackAttribute::CtaTupleReply(parts) => reply = Some(Tuple::parse(parts)),
                ConntrackAttribute::CtaTimeout(seconds) => seconds_left = *seconds,
                other if other.kind() == CTA_ZONE => name.push(attribute),
                _ => {}
            }
        }
        let tcp = all()
            .find(|attribute| attribute.kind() == CTA_PROTOINFO)
            .and_then(|attribute| TcpEntry::parse(attribute.value(), seconds_left));
        Some(Self { original: original?, reply: reply?, tcp, seconds_left, name })
    }

    /// Returns the request that deletes this entry.
    pub fn delete_request(&self) -> Request {
        // A request without a tuple would flush the whole table (`ctnetlink_del_conntrack()` in
        // net/netfilter/nf_conntrack_netlink.c). `Entry::parse` makes sure that there is a tuple.
        encode_request(ConntrackMessage::Delete(self.name.clone()), NLM_F_ACK)
    }

    /// Returns false for a TCP connection that is opening or closing. Conntrack gives such connections a timeout of at
    /// most two minutes.
    pub fn is_lasting(&self) -> bool {
        self.seconds_left > 120 || self.original.protocol != libc::IPPROTO_TCP as u8
    }

    pub fn addresses(&self) -> [IpAddr; 4] {
        [self.original.source, self.original.destination, self.reply.source, self.reply.destination]
    }
}

pub struct Conntrack(RawNetlink);

impl Conntrack {
    /// Visits every entry. On a kernel without conntrack's netlink interface, this succeeds and visits nothing.
    pub fn for_each(mut visit: impl FnMut(&Entry)) -> io::Result<()> {
        let dump = Self::connect().and_then(|conntrack| {
            conntrack.exchange(ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, &mut visit)
        });
        match dump.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL)) => Ok(()),
            _ => dump,
        }
    }

    /// Like [`Self::try_for_each`], for UDP flows. The kernel leaves out the others, which is much quicker than parsing
    /// them.
    pub fn try_for_each_udp(&self, visit: impl FnMut(&Entry) -> io::Result<()>) -> io::Result<()> {
        until_error(visit, |visit| self.for_each_udp(visit))
    }

    fn for_each_udp(&self, mut visit: impl FnMut(&Entry)) -> io::Result<()> {
        let flags = DefaultNla::new(CTA_FILTER_ORIG_FLAGS, FILTER_BY_PROTOCOL.to_ne_bytes().into());
        let protocol = vec![conntrack::Tuple::Proto(vec![ProtoTuple::Protocol(conntrack::Protocol::Udp)])];
        for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6] {
            let filter = vec![ConntrackAttribute::CtaTupleOrig(protocol.clone())];
            let mut request = encode_request(ConntrackMessage::Get(filter), NLM_F_DUMP);
            request.body[0] = family as u8;
            request.body.extend(encode(&[nested(CTA_FILTER, std::slice::from_ref(&flags))]));
            self.0.exchange(&[request], |kind, body| Entry::parse(kind, body).iter().for_each(&mut visit))?;
        }
        Ok(())
    }

    /// Like [`Self::for_each`], but stops at the first error.
    pub fn try_for_each(visit: impl FnMut(&Entry) -> io::Result<()>) -> io::Result<()> {
        until_error(visit, |visit| Self::for_each(visit))
    }

    pub fn remove_where(matches: impl Fn(&Entry) -> bool) -> io::Result<()> {
        Self::send_for_each_match(matches, Entry::delete_request)
    }

    /// Sets the bits of `mark` in each matching entry's mark, and keeps the other bits.
    pub fn mark_where(mark: u32, matches: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let mask = ConntrackAttribute::Other(DefaultNla::new(CTA_MARK_MASK, mark.to_be_bytes().into()));
        let change = [ConntrackAttribute::CtaMark(mark), mask];
        Self::send_for_each_match(matches, |entry| {
            encode_request(ConntrackMessage::New([&entry.name[..], &change].concat()), NLM_F_ACK)
        })
    }

    fn send_for_each_match(
        matches: impl Fn(&Entry) -> bool,
        request_for: impl Fn(&Entry) -> Request,
    ) -> io::Result<()> {
        let mut requests = Vec::new();
        Self::for_each(|entry| {
            if matches(entry) {
                requests.push(request_for(entry));
            }
        })?;
        if requests.is_empty() {
            return Ok(());
        }
        let conntrack = Self::connect()?;
        requests
            .into_iter()
            .try_for_each(|request| ignore_not_found(conntrack.0.exchange(&[request], |_, _| {})))
    }

    pub fn connect() -> io::Result<Self> {
        RawNetlink::connect(NETLINK_NETFILTER).map(Self)
    }

    /// Fails on a kernel without conntrack's netlink interface.
    pub fn probe() -> io::Result<()> {
        let unspecified = (Ipv4Addr::UNSPECIFIED, 0).into();
        let ends = Ends { source: unspecified, destination: unspecified };
        Self::connect()?.tcp_entry(ends).map(drop)
    }

    pub fn tcp_entry(&self, ends: Ends) -> io::Result<Option<TcpEntry>> {
        let mut found = None;
        let request = ConntrackMessage::Get(vec![original_tuple(ends)]);
        ignore_not_found(self.exchange(request, NLM_F_ACK, |entry| found = entry.tcp))?;
        Ok(found)
    }

    /// Does nothing if there is no such entry.
    pub fn change_tcp(&self, ends: Ends, change: TcpChange) -> io::Result<()> {
        let mut attributes = vec![original_tuple(ends), change.protocol_info()?];
        attributes.extend(change.seconds_left.map(ConntrackAttribute::CtaTimeout));
        ignore_not_found(self.exchange(ConntrackMessage::New(attributes), NLM_F_ACK, |_| {}))
    }

    fn exchange(
        &self,
        request: ConntrackMessage,
        flags: u16,
        mut visit: impl FnMut(&Entry),
    ) -> io::Result<()> {
        self.0.exchange(&[encode_request(request, flags)], |kind, body| {
            if let Some(entry) = Entry::parse(kind, body) {
                visit(&entry);
            }
        })
    }
}

fn encode_request(message: ConntrackMessage, flags: u16) -> Request {
    let message = NetfilterMessage::new(NetfilterHeader::new(family_of(&message), 0, 0), message);
    let mut body = vec![0; NetlinkSerializable::buffer_len(&message)];
    message.serialize(&mut body);
    Request { kind: message.message_type(), flags, body }
}

fn original_tuple(ends: Ends) -> ConntrackAttribute {
    ConntrackAttribute::CtaTupleOrig(tuple(conntrack::Protocol::Tcp, ends.source, ends.destination))
}

fn tuple(
    protocol: conntrack::Protocol,
    source: SocketAddr,
    destination: SocketAddr,
) -> Vec<conntrack::Tuple> {
    vec![
        conntrack::Tuple::Ip(vec![
            IPTuple::SourceAddress(source.ip()),
            IPTuple::DestinationAddress(destination.ip()),
        ]),
        conntrack::Tuple::Proto(vec![
            ProtoTuple::Protocol(protocol),
            ProtoTuple::SourcePort(source.port()),
            ProtoTuple::DestinationPort(destination.port()),
        ]),
    ]
}

/// Returns the address family of the request's tuple. A dump has no tuple, and covers both families.
fn family_of(request: &ConntrackMessage) -> NetfilterProtoFamily {
    let (ConntrackMessage::Get(attributes)
    | ConntrackMessage::New(attributes)
    | ConntrackMessage::Delete(attributes)) = request
    else {
        return NetfilterProtoFamily::Unspec;
    };
    let named = attributes.iter().find_map(|attribute| match attribute {
        ConntrackAttribute::CtaTupleOrig(parts) => Some(Tuple::parse(parts).source),
        _ => None,
    });
    named.map_or(NetfilterProtoFamily::Unspec, |source| match source {
        IpAddr::V4(_) => NetfilterProtoFamily::IPv4,
        IpAddr::V6(_) => NetfilterProtoFamily::IPv6,
    })
}

/// Passes the entries of `dump` to `visit` until that fails.
fn until_error(
    mut visit: impl FnMut(&Entry) -> io::Result<()>,
    dump: impl FnOnce(&mut dyn FnMut(&Entry)) -> io::Result<()>,
) -> io::Result<()> {
    let mut outcome = Ok(());
    dump(&mut |entry| {
        if outcome.is_ok() {
            outcome = visit(entry);
        }
    })?;
    outcome
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use rtnetlink::packet_core::Emitable;

    use super::*;

    #[test]
    fn an_attribute_that_cannot_be_parsed_does_not_hide_its_entry() {
        const CTA_MARK: u16 = 8;
        let pod = IpAddr::from([10, 0, 16, 5]);
        let tuple = vec![conntrack::Tuple::Ip(vec![IPTuple::SourceAddress(pod)])];
        let attributes = [
            ConntrackAttribute::CtaTupleOrig(tuple.clone()),
            ConntrackAttribute::Other(DefaultNla::new(CTA_MARK, vec![1])),
            ConntrackAttribute::CtaTupleReply(tuple),
            ConntrackAttribute::CtaTimeout(300),
        ];
        let mut message = vec![0; HEADER_LEN + attributes.as_slice().buffer_len()];
        attributes.as_slice().emit(&mut message[HEADER_LEN..]);
        let entry = Entry::parse(ENTRY_MESSAGE, &message).unwrap();
        assert_eq!((entry.original.source, entry.reply.source, entry.seconds_left), (pod, pod, 300));
    }
}
