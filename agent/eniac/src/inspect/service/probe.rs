//! Finds out whether an endpoint listens, by one TCP handshake or one empty datagram from the node.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use eniac_model::policy::PortProtocol;
use serde::Serialize;
use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};

const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Probe {
    Accepted,
    Refused,
    NoAnswer,
    /// A UDP server need not answer an empty datagram, but a closed port causes an ICMP error.
    NotRefused,
    NotSent,
}

impl Probe {
    pub async fn send(endpoint: SocketAddr, protocol: PortProtocol) -> Self {
        let (result, silence) = match protocol {
            PortProtocol::Tcp => {
                let connect = async { TcpStream::connect(endpoint).await.map(drop) };
                (tokio::time::timeout(TIMEOUT, connect).await, Self::NoAnswer)
            }
            PortProtocol::Udp => (tokio::time::timeout(TIMEOUT, exchange(endpoint)).await, Self::NotRefused),
            PortProtocol::Sctp => return Self::NotSent,
        };
        match result {
            Ok(Ok(())) => Self::Accepted,
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Self::Refused,
            Ok(Err(_)) => Self::NoAnswer,
            Err(_) => silence,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Refused => "refused",
            Self::NoAnswer => "no answer",
            Self::NotRefused => "not refused",
            Self::NotSent => "not sent",
        }
    }
}

async fn exchange(endpoint: SocketAddr) -> io::Result<()> {
    let any: IpAddr =
        if endpoint.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(endpoint).await?;
    socket.send(&[]).await?;
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    socket.take_error()?.map_or(Ok(()), Err)
}
