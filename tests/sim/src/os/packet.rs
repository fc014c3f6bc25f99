//! Packet sockets.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

/// For whole frames on one device of the calling thread's namespace, or else on all.
/// Bound to one EtherType, and not to every one, it gets only what the ingress rules accept.
pub fn open(device: Option<&str>, ether_type: i32) -> Result<OwnedFd> {
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
    let place = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (ether_type as u16).to_be(),
        sll_ifindex: device.map_or(Ok(0), if_nametoindex)?.try_into()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the kernel only reads the address, and is given its size.
    let bound =
        unsafe { libc::bind(socket.as_raw_fd(), (&raw const place).cast(), size_of_val(&place) as u32) };
    Errno::result(bound)?;
    Ok(socket)
}
