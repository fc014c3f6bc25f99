//! aws-node's rules in legacy iptables. The kernel gives and takes a table only whole, as one block of entries.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::marks::TABLES;
use super::xtables_entries::Entries;
use crate::error::{Doing, Error};

/// Which every `iptables` takes.
const LOCK: &str = "/run/xtables.lock";

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;
const COUNTERS_LEN: usize = 16;

/// `ipt_getinfo`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    /// Where each built-in chain begins, and then where its policy is.
    offsets: [u32; 10],
    entries: u32,
    size: u32,
}

struct Table {
    socket: OwnedFd,
    info: Info,
    entries: Entries,
}

impl Table {
    /// Asking for a table that is not in use would bring it into being.
    fn all() -> Result<Vec<Self>, Error> {
        let in_use = fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
        let names = in_use.lines().filter(|name| TABLES.contains(name));
        names.map(|name| Self::read(name).doing(format!("read the legacy iptables table {name}"))).collect()
    }

    fn read(name: &str) -> io::Result<Self> {
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        let mut info = Info::default();
        info.name[..name.len()].copy_from_slice(name.as_bytes());
        // SAFETY: `Info` is all numbers.
        unsafe { get(&socket, GET_INFO, std::slice::from_mut(&mut info)) }?;
        let header = [&info.name[..], &info.size.to_ne_bytes(), &[0; 4]].concat();
        let mut block = [header.clone(), vec![0; info.size as usize]].concat();
        // SAFETY: these are bytes.
        unsafe { get(&socket, GET_ENTRIES, &mut block) }?;
        let entries = Entries::split(&block[header.len()..]).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { socket, info, entries })
    }

    /// Returns how many entries went. The others keep their counters.
    fn remove_aws_node(&self) -> io::Result<usize> {
        let is_its = self.entries.ownership();
        let gone = is_its.iter().filter(|its| **its).count();
        if gone == 0 {
            return Ok(0);
        }
        let (block, cuts) = self.entries.without(&is_its);

        // `ipt_replace`. The kernel refuses it if the number of entries has changed since they were read.
        let Info { name, valid_hooks, offsets, entries, .. } = self.info;
        let (kept, mut counters) = (entries - gone as u32, vec![0u8; entries as usize * COUNTERS_LEN]);
        let is_used = |slot: usize| valid_hooks & 1 << (slot % 5) != 0;
        let offsets =
            offsets.iter().enumerate().map(|(slot, at)| if is_used(slot) { cuts.moved(*at) } else { *at });
        let words = [valid_hooks, kept, block.len() as u32].into_iter().chain(offsets).chain([entries]);
        let words: Vec<_> = words.flat_map(u32::to_ne_bytes).collect();
        let old_counters = (counters.as_mut_ptr() as u64).to_ne_bytes();
        // SAFETY: the one pointer is to `counters`, which has room for each old entry's.
        unsafe { set(&self.socket, REPLACE, &[&name[..], &words, &old_counters, &block].concat()) }?;

        let counts = counters.chunks(COUNTERS_LEN).zip(&is_its).filter(|(_, its)| !**its);
        let counts: Vec<_> = counts.flat_map(|(count, _)| count).copied().collect();
        // SAFETY: this request has no pointer.
        unsafe {
            set(&self.socket, ADD_COUNTERS, &[&name[..], &kept.to_ne_bytes(), &[0; 4], &counts].concat())
        }?;
        Ok(gone)
    }
}

pub fn has_aws_node() -> Result<bool, Error> {
    Ok(Table::all()?.iter().any(|table| table.entries.ownership().contains(&true)))
}

pub fn has_kube_proxy() -> Result<bool, Error> {
    Ok(Table::all()?.iter().any(|table| table.entries.has_chain("KUBE-POSTROUTING")))
}

pub fn remove_aws_node() -> Result<usize, Error> {
    if !has_aws_node()? {
        return Ok(0);
    }
    let lock = File::options().create(true).append(true).open(LOCK);
    let _lock = lock.and_then(|lock| lock.lock().map(|()| lock)).doing(format!("lock {LOCK}"))?;
    Table::all()?
        .iter()
        .map(|table| table.remove_aws_node().doing("remove aws-node's legacy iptables rules"))
        .sum()
}

/// # Safety
/// `T` must be valid for any bytes.
unsafe fn get<T: Copy>(socket: &OwnedFd, option: i32, buffer: &mut [T]) -> io::Result<()> {
    let mut length = size_of_val(buffer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which the buffer has.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            option,
            buffer.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    nix::Error::result(status).map(drop).map_err(io::Error::from)
}

/// # Safety
/// A pointer in the request must be to all the room that `option` writes there.
unsafe fn set(socket: &OwnedFd, option: i32, request: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel only reads the request. The rest is passed on to the caller.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            option,
            request.as_ptr().cast(),
            request.len() as _,
        )
    };
    nix::Error::result(status).map(drop).map_err(io::Error::from)
}
