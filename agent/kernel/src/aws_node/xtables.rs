//! aws-node's rules in legacy iptables. The kernel gives and takes a table only whole, as one block of entries.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::{TABLES, is_its_chain, is_its_rule};
use crate::error::{Doing, Error};

/// Which every `iptables` takes.
const LOCK: &str = "/run/xtables.lock";

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;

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

/// Within an `ipt_entry`, and within its target.
const TARGET_OFFSET: usize = 88;
const NEXT_OFFSET: usize = 90;
const ENTRY_LEN: usize = 112;
const TARGET_NAME: usize = 2;
const TARGET_DATA: usize = 32;
const COUNTERS_LEN: usize = 16;

struct Entry {
    offset: u32,
    bytes: Vec<u8>,
    target: usize,
}

impl Entry {
    fn text_at(&self, start: usize) -> &str {
        let text = self.bytes.get(start..).and_then(|bytes| bytes.split(|byte| *byte == 0).next());
        text.and_then(|text| str::from_utf8(text).ok()).unwrap_or_default()
    }

    /// The name of the chain that this entry heads. One named `ERROR` ends the table.
    fn heads(&self) -> Option<&str> {
        (self.text_at(self.target + TARGET_NAME) == "ERROR").then(|| self.text_at(self.target + TARGET_DATA))
    }

    /// The offset at which it goes on. A rule with no target has that of the next.
    fn jump(&self) -> Option<u32> {
        let verdict = i32::from_ne_bytes(*self.bytes.get(self.target + TARGET_DATA..)?.first_chunk()?);
        verdict.try_into().ok().filter(|_| self.text_at(self.target + TARGET_NAME).is_empty())
    }
}

struct Table {
    socket: OwnedFd,
    info: Info,
    entries: Vec<Entry>,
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
        get(&socket, GET_INFO, std::slice::from_mut(&mut info))?;
        let header = [&info.name[..], &info.size.to_ne_bytes(), &[0; 4]].concat();
        let mut block = [header.clone(), vec![0; info.size as usize]].concat();
        get(&socket, GET_ENTRIES, &mut block)?;
        let entries = split(&block[header.len()..]).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { socket, info, entries })
    }

    /// For each entry, whether it is aws-node's.
    fn ownership(&self) -> Vec<bool> {
        let mut is_inside = false;
        let mut in_its_chain = |entry: &Entry| {
            is_inside = entry.heads().map_or(is_inside, is_its_chain);
            is_inside
        };
        let inside: Vec<_> = self.entries.iter().map(&mut in_its_chain).collect();
        let leads_inside =
            |offset| self.entries.iter().zip(&inside).any(|(it, inside)| *inside && it.offset == offset);
        let its_chains_exist = inside.contains(&true);
        let entries = self.entries.iter().zip(&inside);
        entries
            .map(|(entry, inside)| {
                *inside
                    || is_its_rule(&entry.bytes)
                    || (its_chains_exist && entry.jump().is_some_and(leads_inside))
            })
            .collect()
    }

    /// Returns how many entries went. The others keep their counters.
    fn remove_aws_node(&self) -> io::Result<usize> {
        let is_its = self.ownership();
        let gone: Vec<_> =
            self.entries.iter().zip(&is_its).filter(|(_, its)| **its).map(|(it, _)| it).collect();
        if gone.is_empty() {
            return Ok(0);
        }
        let moved = |offset: u32| {
            offset - gone.iter().filter(|it| it.offset < offset).map(|it| it.bytes.len() as u32).sum::<u32>()
        };
        let mut block = Vec::new();
        for (entry, _) in self.entries.iter().zip(&is_its).filter(|(_, its)| !**its) {
            let verdict = block.len() + entry.target + TARGET_DATA;
            block.extend(&entry.bytes);
            if let Some(jump) = entry.jump() {
                block[verdict..verdict + 4].copy_from_slice(&moved(jump).to_ne_bytes());
            }
        }

        // `ipt_replace`. The kernel refuses it if the number of entries has changed since they were read.
        let Info { name, valid_hooks, offsets, entries, .. } = self.info;
        let (kept, mut counters) = (entries - gone.len() as u32, vec![0u8; entries as usize * COUNTERS_LEN]);
        let is_used = |slot: usize| valid_hooks & 1 << (slot % 5) != 0;
        let offsets =
            offsets.iter().enumerate().map(|(slot, at)| if is_used(slot) { moved(*at) } else { *at });
        let words = [valid_hooks, kept, block.len() as u32].into_iter().chain(offsets).chain([entries]);
        let words: Vec<_> = words.flat_map(u32::to_ne_bytes).collect();
        let old_counters = (counters.as_mut_ptr() as u64).to_ne_bytes();
        set(&self.socket, REPLACE, &[&name[..], &words, &old_counters, &block].concat())?;

        let counts = counters.chunks(COUNTERS_LEN).zip(&is_its).filter(|(_, its)| !**its);
        let counts: Vec<_> = counts.flat_map(|(count, _)| count).copied().collect();
        set(&self.socket, ADD_COUNTERS, &[&name[..], &kept.to_ne_bytes(), &[0; 4], &counts].concat())?;
        Ok(gone.len())
    }
}

fn split(block: &[u8]) -> Option<Vec<Entry>> {
    let (mut entries, mut offset) = (Vec::new(), 0);
    while offset < block.len() {
        let field = |at| Some(usize::from(u16::from_ne_bytes(*block.get(offset + at..)?.first_chunk()?)));
        let (target, length) =
            (field(TARGET_OFFSET)?, field(NEXT_OFFSET).filter(|length| *length >= ENTRY_LEN)?);
        entries.push(Entry {
            offset: offset as u32,
            bytes: block.get(offset..offset + length)?.to_vec(),
            target,
        });
        offset += length;
    }
    Some(entries)
}

pub fn has_aws_node() -> Result<bool, Error> {
    Ok(Table::all()?.iter().any(|table| table.ownership().contains(&true)))
}

pub fn has_kube_proxy() -> Result<bool, Error> {
    let has_it = |table: &Table| table.entries.iter().any(|entry| entry.heads() == Some("KUBE-POSTROUTING"));
    Ok(Table::all()?.iter().any(has_it))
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

/// `T` must be valid for any bytes.
fn get<T: Copy>(socket: &OwnedFd, option: i32, buffer: &mut [T]) -> io::Result<()> {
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

fn set(socket: &OwnedFd, option: i32, request: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads the request. A replacement also points to a buffer with room for every old counter.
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
