//! The tables of legacy iptables. The kernel reads and replaces a table only as a whole, as one buffer of entries,
//! which this module calls a *block*.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::xtables_entries::{Entries, Family};

// The socket options `IPT_SO_GET_*` and `IPT_SO_SET_*`, from `linux/netfilter_ipv4/ip_tables.h`.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;
/// The size of one entry's packet and byte counters.
const COUNTERS_LEN: usize = 16;
/// The number of netfilter hooks, from PREROUTING to POSTROUTING.
const HOOKS: usize = 5;

/// `ipt_getinfo`, which is the same in both families.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    /// The offset of each built-in chain's first entry, followed by the offset of each chain's default verdict.
    offsets: [u32; 2 * HOOKS],
    entries: u32,
    size: u32,
}

/// A table without its entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    pub family: Family,
    info: Info,
}

impl Summary {
    /// Lists only the tables that are in use, because asking the kernel for another table would create it: see
    /// `xt_find_table_lock()` in net/netfilter/x_tables.c.
    pub fn list_tables(family: Family, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<Self>> {
        let list =
            if family == Family::Ipv4 { "/proc/net/ip_tables_names" } else { "/proc/net/ip6_tables_names" };
        let read = |name: &str| {
            let mut info = Info::default();
            info.name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
            // SAFETY: `Info` holds only integers.
            unsafe { Socket::open(family)?.get(GET_INFO, std::slice::from_mut(&mut info)) }?;
            Ok(Self { family, info })
        };
        fs::read_to_string(list)
            .unwrap_or_default()
            .lines()
            .filter(|name| is_wanted(name))
            .map(read)
            .collect()
    }

    pub fn name(&self) -> String {
        String::from_utf8_lossy(&self.info.name).trim_end_matches('\0').into()
    }

    fn has_hook(&self, hook: usize) -> bool {
        self.info.valid_hooks & 1 << hook != 0
    }

    /// The name of each built-in chain that a forwarded packet passes, with the offsets of its first entry and of its
    /// policy.
    pub fn forwarding_chains(&self) -> impl Iterator<Item = (&'static str, u32, u32)> {
        let hooks = [
            ("PREROUTING", libc::NF_INET_PRE_ROUTING as usize),
            ("FORWARD", libc::NF_INET_FORWARD as usize),
            ("POSTROUTING", libc::NF_INET_POST_ROUTING as usize),
        ];
        let hooks = hooks.into_iter().filter(|(_, hook)| self.has_hook(*hook));
        hooks.map(|(name, hook)| (name, self.info.offsets[hook], self.info.offsets[HOOKS + hook]))
    }
}

pub struct Table {
    pub summary: Summary,
    pub entries: Entries,
}

impl Table {
    /// Fails if the table's size has changed since `summary` was read.
    pub fn read(summary: &Summary) -> io::Result<Self> {
        let Summary { family, info } = *summary;
        let header = [&info.name[..], &info.size.to_ne_bytes(), &[0; 4]].concat();
        let mut block = [header.clone(), vec![0; info.size as usize]].concat();
        // SAFETY: any value is valid for a byte.
        unsafe { Socket::open(family)?.get(GET_ENTRIES, &mut block) }?;
        let entries = Entries::split(family, &block[header.len()..]).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { summary: *summary, entries })
    }

    /// Removes the entries that `should_remove` marks, and returns how many. The others keep their counters.
    pub fn remove(&self, should_remove: &[bool]) -> io::Result<usize> {
        let gone = should_remove.iter().filter(|gone| **gone).count();
        if gone == 0 {
            return Ok(0);
        }
        let socket = Socket::open(self.summary.family)?;
        let (block, cuts) = self.entries.without(should_remove);

        // Build an `ipt_replace` request. The kernel refuses it if the number of entries has changed since they were
        // read: see `xt_replace_table()` in net/netfilter/x_tables.c.
        let Info { name, valid_hooks, offsets, entries, .. } = self.summary.info;
        let kept = entries - gone as u32;
        let mut counters = vec![0u8; entries as usize * COUNTERS_LEN];
        let new_offset = |(slot, at): (usize, &u32)| {
            if self.summary.has_hook(slot % HOOKS) { cuts.new_offset(*at) } else { *at }
        };
        let offsets = offsets.iter().enumerate().map(new_offset);
        let words = [valid_hooks, kept, block.len() as u32].into_iter().chain(offsets).chain([entries]);
        let words: Vec<_> = words.flat_map(u32::to_ne_bytes).collect();
        let old_counters = (counters.as_mut_ptr() as u64).to_ne_bytes();
        // SAFETY: the only pointer is to `counters`, which has space for the counters of every old entry.
        unsafe { socket.set(REPLACE, &[&name[..], &words, &old_counters, &block].concat()) }?;

        let counts = counters.chunks(COUNTERS_LEN).zip(should_remove).filter(|(_, gone)| !**gone);
        let counts: Vec<_> = counts.flat_map(|(count, _)| count).copied().collect();
        // SAFETY: this request has no pointer.
        unsafe { socket.set(ADD_COUNTERS, &[&name[..], &kept.to_ne_bytes(), &[0; 4], &counts].concat()) }?;
        Ok(gone)
    }
}

/// A socket, and the level of its options for the tables of its family.
struct Socket(OwnedFd, i32);

impl Socket {
    fn open(family: Family) -> io::Result<Self> {
        let (domain, level) = match family {
            Family::Ipv4 => (AddressFamily::Inet, libc::IPPROTO_IP),
            Family::Ipv6 => (AddressFamily::Inet6, libc::IPPROTO_IPV6),
        };
        Ok(Self(socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?, level))
    }

    /// # Safety
    /// `T` must be valid for any bytes.
    unsafe fn get<T: Copy>(&self, option: i32, buffer: &mut [T]) -> io::Result<()> {
        let mut length = size_of_val(buffer) as libc::socklen_t;
        let buffer = buffer.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes, which the buffer has.
        let status = unsafe { libc::getsockopt(self.0.as_raw_fd(), self.1, option, buffer, &raw mut length) };
        nix::Error::result(status).map(drop).map_err(io::Error::from)
    }

    /// # Safety
    /// A pointer in the request must point to a buffer that is large enough for what `option` writes there.
    unsafe fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        let length = request.len() as libc::socklen_t;
        let request = request.as_ptr().cast();
        // SAFETY: the kernel only reads the request. The caller guarantees that any pointer in it is valid.
        let status = unsafe { libc::setsockopt(self.0.as_raw_fd(), self.1, option, request, length) };
        nix::Error::result(status).map(drop).map_err(io::Error::from)
    }
}
