//! Reading and removing netfilter's IPv4 connection entries.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use eniac_common::{Flow, Protocol};
use netlink_packet_netfilter::conntrack::{self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::libc;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload, Nla,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{Socket, SocketAddr};

const CTA_ZONE: u16 = 18;

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuple {
    protocol: Option<Protocol>,
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    source_port: u16,
    destination_port: u16,
}

impl Tuple {
    fn parse(parts: &[conntrack::Tuple]) -> Self {
        let nowhere = Ipv4Addr::UNSPECIFIED;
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
                    IPTuple::SourceAddress(IpAddr::V4(address)) => tuple.source = *address,
                    IPTuple::DestinationAddress(IpAddr::V4(address)) => tuple.destination = *address,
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
    fn parse(attributes: Vec<ConntrackAttribute>) -> Option<Self> {
        let (mut original, mut reply, mut seconds_left, mut name) = (None, None, 0, Vec::new());
        for attribute in attributes {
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

    pub fn addresses(&self) -> [Ipv4Addr; 4] {
        [self.original.source, self.original.destination, self.reply.source, self.reply.destination]
    }
}

pub(crate) struct Conntrack(Socket);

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
        let mut names = Vec::new();
        Self::for_each(|entry| names.extend(matches(entry).then(|| entry.name.clone())))?;
        if names.is_empty() {
            return Ok(());
        }
        let conntrack = Self::connect()?;
        // A deletion that named no tuple would flush the table; `Entry::parse` requires one.
        names.into_iter().try_for_each(|name| {
            match conntrack.exchange(ConntrackMessage::Delete(name), NLM_F_ACK, |_| {}) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                result => result,
            }
        })
    }

    fn connect() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    fn exchange(
        &self,
        request: ConntrackMessage,
        flags: u16,
        mut visit: impl FnMut(&Entry),
    ) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let body = NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0), request);
        let mut message = NetlinkMessage::new(header, NetlinkPayload::from(body));
        message.finalize();
        let mut buffer = vec![0; message.buffer_len()];
        message.serialize(&mut buffer);
        self.0.send(&buffer, 0)?;

        // The kernel puts at most 32 KiB into one datagram.
        buffer.reserve(1 << 16);
        loop {
            buffer.clear();
            self.0.recv(&mut buffer, 0)?;
            let mut rest = &buffer[..];
            while let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length) as usize) {
                // An entry with an attribute that cannot be parsed is passed over.
                match NetlinkMessage::<NetfilterMessage>::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::Done(_)) => return Ok(()),
                    Ok(NetlinkPayload::Error(reply)) => {
                        return reply.code.map_or(Ok(()), |_| Err(reply.to_io()));
                    }
                    Ok(NetlinkPayload::InnerMessage(message)) => {
                        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) =
                            message.inner
                        {
                            Entry::parse(attributes).inspect(&mut visit);
                        }
                    }
                    _ => {}
                }
                rest = rest.get(length.max(1).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
