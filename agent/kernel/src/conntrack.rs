//! Reading, changing and removing netfilter's connection entries.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use eniac_common::{Flow, Protocol};
use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, TCPFlags,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_DUMP, NetlinkSerializable, Nla, NlasIterator, Parseable,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::raw_netlink::{RawNetlink, Request};

const TCP_CLOSE: u8 = 8;
/// With this flag on a closed connection, a SYN from either end begins a new one.
const CLOSE_INIT: u8 = 0x04;
/// `IPCTNL_MSG_CT_NEW`, which is 0, of its subsystem.
const MESSAGE_OF_AN_ENTRY: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const HEADER_LEN: usize = 4;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_TIMEOUT: u16 = 7;
const CTA_ZONE: u16 = 18;
const CTA_MARK_MASK: u16 = 21;

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuple {
    protocol: Option<Protocol>,
    pub source: IpAddr,
    pub destination: IpAddr,
    source_port: u16,
    pub destination_port: u16,
}

impl Tuple {
    fn parse(parts: &[conntrack::Tuple]) -> Self {
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        let mut tuple = Self {
            protocol: None,
            source: nowhere,
            destination: nowhere,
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
                    ProtoTuple::Protocol(conntrack::Protocol::Tcp) => tuple.protocol = Some(Protocol::Tcp),
                    ProtoTuple::Protocol(conntrack::Protocol::Udp) => tuple.protocol = Some(Protocol::Udp),
                    ProtoTuple::SourcePort(port) => tuple.source_port = *port,
                    ProtoTuple::DestinationPort(port) => tuple.destination_port = *port,
                    _ => {}
                }),
                _ => {}
            }
        }
        tuple
    }

    /// The TCP or UDP flow whose packets reach this node in this form.
    pub fn as_arriving_flow(&self) -> Option<Flow> {
        Some(Flow {
            protocol: self.protocol?,
            local: self.destination.into(),
            remote: self.source.into(),
            local_port: self.destination_port,
            remote_port: self.source_port,
        })
    }
}

pub(crate) struct Entry {
    pub original: Tuple,
    pub reply: Tuple,
    seconds_left: u32,
    /// The attributes that name it to the kernel.
    name: Vec<ConntrackAttribute>,
}

impl Entry {
    /// Reads only the attributes that it needs, so that no other can hide the entry.
    fn parse(message: &[u8]) -> Option<Self> {
        let (mut original, mut reply, mut seconds_left, mut name) = (None, None, 0, Vec::new());
        let all = NlasIterator::new(message.get(HEADER_LEN..)?).map_while(Result::ok);
        for raw in
            all.filter(|it| [CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_TIMEOUT, CTA_ZONE].contains(&it.kind()))
        {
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
        Some(Self { original: original?, reply: reply?, seconds_left, name })
    }

    /// Conntrack gives a connection that is opening or closing two minutes at most.
    pub fn is_lasting(&self) -> bool {
        self.seconds_left > 120 || self.original.protocol == Some(Protocol::Udp)
    }

    pub fn addresses(&self) -> [IpAddr; 4] {
        [self.original.source, self.original.destination, self.reply.source, self.reply.destination]
    }
}

pub(crate) struct Conntrack(RawNetlink);

impl Conntrack {
    /// A kernel without conntrack's netlink interface has no entries to show.
    pub fn for_each(mut visit: impl FnMut(&Entry)) -> io::Result<()> {
        let dump = Self::connect()
            .and_then(|it| it.exchange(ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, &mut visit));
        match dump.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL)) => Ok(()),
            _ => dump,
        }
    }

    pub fn remove_where(matches: impl Fn(&Entry) -> bool) -> io::Result<()> {
        // A deletion that named no tuple would flush the table; `Entry::parse` requires one.
        Self::act_where(matches, ConntrackMessage::Delete)
    }

    /// Sets the bits of `mark`, and leaves the others.
    pub fn mark_where(mark: u32, matches: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let mask = ConntrackAttribute::Other(DefaultNla::new(CTA_MARK_MASK, mark.to_be_bytes().into()));
        let change = [ConntrackAttribute::CtaMark(mark), mask];
        Self::act_where(matches, |name| ConntrackMessage::New([&name[..], &change].concat()))
    }

    fn act_where(
        matches: impl Fn(&Entry) -> bool,
        request: impl Fn(Vec<ConntrackAttribute>) -> ConntrackMessage,
    ) -> io::Result<()> {
        let mut names = Vec::new();
        Self::for_each(|entry| names.extend(matches(entry).then(|| entry.name.clone())))?;
        if names.is_empty() {
            return Ok(());
        }
        let conntrack = Self::connect()?;
        names
            .into_iter()
            .try_for_each(|name| unless_gone(conntrack.exchange(request(name), NLM_F_ACK, |_| {})))
    }

    pub fn connect() -> io::Result<Self> {
        RawNetlink::connect(NETLINK_NETFILTER).map(Self)
    }

    /// Fails on a kernel without conntrack's netlink interface.
    pub fn probe() -> io::Result<()> {
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        let flow =
            Flow { protocol: Protocol::Tcp, local: nowhere, remote: nowhere, local_port: 0, remote_port: 0 };
        Self::connect()?.seconds_left(&flow).map(drop)
    }

    /// How long the entry of a TCP flow will last, if there is one.
    pub fn seconds_left(&self, flow: &Flow) -> io::Result<Option<u32>> {
        let mut left = None;
        let request = ConntrackMessage::Get(vec![name_of(flow)]);
        unless_gone(self.exchange(request, NLM_F_ACK, |entry| left = Some(entry.seconds_left)))?;
        Ok(left)
    }

    pub fn set_seconds_left(&self, flow: &Flow, seconds: u32) -> io::Result<()> {
        self.change(vec![name_of(flow), ConntrackAttribute::CtaTimeout(seconds)])
    }

    /// The entry goes after a second of silence. Were it deleted now, packets in flight would be INVALID.
    pub fn close(&self, flow: &Flow) -> io::Result<()> {
        let flags = TCPFlags::parse(&[CLOSE_INIT, CLOSE_INIT]).map_err(io::Error::other)?;
        let state = ProtoInfo::TCP(vec![ProtoInfoTCP::State(TCP_CLOSE), ProtoInfoTCP::OriginalFlags(flags)]);
        self.change(vec![
            name_of(flow),
            ConntrackAttribute::CtaTimeout(1),
            ConntrackAttribute::CtaProtoInfo(vec![state]),
        ])
    }

    fn change(&self, attributes: Vec<ConntrackAttribute>) -> io::Result<()> {
        unless_gone(self.exchange(ConntrackMessage::New(attributes), NLM_F_ACK, |_| {}))
    }

    fn exchange(
        &self,
        request: ConntrackMessage,
        flags: u16,
        mut visit: impl FnMut(&Entry),
    ) -> io::Result<()> {
        let request = NetfilterMessage::new(NetfilterHeader::new(family_of(&request), 0, 0), request);
        let mut body = vec![0; NetlinkSerializable::buffer_len(&request)];
        request.serialize(&mut body);
        self.0.exchange(&[Request { kind: request.message_type(), flags, body }], |kind, body| {
            if kind == MESSAGE_OF_AN_ENTRY {
                Entry::parse(body).inspect(&mut visit);
            }
        })
    }
}

/// A TCP flow as its local end sends it. The kernel finds an entry by the tuple of either direction.
fn name_of(flow: &Flow) -> ConntrackAttribute {
    ConntrackAttribute::CtaTupleOrig(vec![
        conntrack::Tuple::Ip(vec![
            IPTuple::SourceAddress(flow.local.into()),
            IPTuple::DestinationAddress(flow.remote.into()),
        ]),
        conntrack::Tuple::Proto(vec![
            ProtoTuple::Protocol(conntrack::Protocol::Tcp),
            ProtoTuple::SourcePort(flow.local_port),
            ProtoTuple::DestinationPort(flow.remote_port),
        ]),
    ])
}

/// That of the tuple which it names. A dump names none, and is of both.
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

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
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
        let entry = Entry::parse(&message).unwrap();
        assert_eq!((entry.original.source, entry.reply.source, entry.seconds_left), (pod, pod, 300));
    }
}
