//! In place of `rtnetlink::sys`: a socket that is none, and answers with the fuzzer's bytes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::LazyLock;

use netlink_packet_core::NLMSG_DONE;

pub mod protocols {
    pub const NETLINK_ROUTE: isize = 0;
    pub const NETLINK_XFRM: isize = 6;
    pub const NETLINK_NETFILTER: isize = 12;
}

thread_local! {
    static ANSWERS: RefCell<VecDeque<Vec<u8>>> = RefCell::default();
    static SENT: RefCell<Vec<Vec<u8>>> = RefCell::default();
}

/// One datagram for each of the next sockets.
pub fn answer(datagrams: &[&[u8]]) {
    ANSWERS.set(datagrams.iter().map(|datagram| datagram.to_vec()).collect());
    SENT.take();
}

pub fn sent() -> Vec<Vec<u8>> {
    SENT.take()
}

pub struct SocketAddr;

impl SocketAddr {
    pub fn new(_port: u32, _groups: u32) -> Self {
        Self
    }
}

/// Holds what is yet to be received.
pub struct Socket(RefCell<VecDeque<Vec<u8>>>);

impl Socket {
    pub fn new(_protocol: isize) -> io::Result<Self> {
        Ok(Self(RefCell::new(ANSWERS.with_borrow_mut(VecDeque::pop_front).into_iter().collect())))
    }

    pub fn bind_auto(&mut self) -> io::Result<()> {
        Ok(())
    }

    pub fn connect(&self, _: &SocketAddr) -> io::Result<()> {
        Ok(())
    }

    pub fn add_membership(&self, _group: u32) -> io::Result<()> {
        Ok(())
    }

    /// Every request succeeds.
    pub fn send(&self, request: &[u8], _flags: i32) -> io::Result<usize> {
        SENT.with_borrow_mut(|sent| sent.push(request.into()));
        self.0
            .borrow_mut()
            .push_back([&20u32.to_ne_bytes()[..], &NLMSG_DONE.to_ne_bytes(), &[0; 14]].concat());
        Ok(request.len())
    }

    pub fn recv(&self, buffer: &mut Vec<u8>, _flags: i32) -> io::Result<usize> {
        *buffer = self.0.borrow_mut().pop_front().ok_or(io::ErrorKind::WouldBlock)?;
        Ok(buffer.len())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        static NULL: LazyLock<File> = LazyLock::new(|| File::open("/dev/null").unwrap());
        NULL.as_fd()
    }
}
