//! The block of entries that makes up a legacy iptables table, and cutting some out of it.

use super::marks::{is_its_chain, is_its_rule};

/// Within an `ipt_entry`, and within its target.
const TARGET_OFFSET: usize = 88;
const NEXT_OFFSET: usize = 90;
const ENTRY_LEN: usize = 112;
const TARGET_NAME: usize = 2;
const TARGET_DATA: usize = 32;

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

pub struct Entries(Vec<Entry>);

impl Entries {
    pub fn split(block: &[u8]) -> Option<Self> {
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
        Some(Self(entries))
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.0.iter().any(|entry| entry.heads() == Some(name))
    }

    /// For each entry, whether it is aws-node's.
    pub fn ownership(&self) -> Vec<bool> {
        let mut is_inside = false;
        let mut in_its_chain = |entry: &Entry| {
            is_inside = entry.heads().map_or(is_inside, is_its_chain);
            is_inside
        };
        let inside: Vec<_> = self.0.iter().map(&mut in_its_chain).collect();
        let leads_inside =
            |offset| self.0.iter().zip(&inside).any(|(it, inside)| *inside && it.offset == offset);
        let its_chains_exist = inside.contains(&true);
        let entries = self.0.iter().zip(&inside);
        entries
            .map(|(entry, inside)| {
                *inside
                    || is_its_rule(&entry.bytes)
                    || (its_chains_exist && entry.jump().is_some_and(leads_inside))
            })
            .collect()
    }

    /// Where an offset is once the entries that `is_gone` marks are cut out.
    pub fn moved(&self, offset: u32, is_gone: &[bool]) -> u32 {
        let before = self.0.iter().zip(is_gone).filter(|(it, gone)| **gone && it.offset < offset);
        offset - before.map(|(it, _)| it.bytes.len() as u32).sum::<u32>()
    }

    /// The block without those entries. Jumps lead where they did.
    pub fn without(&self, is_gone: &[bool]) -> Vec<u8> {
        let mut block = Vec::new();
        for (entry, _) in self.0.iter().zip(is_gone).filter(|(_, gone)| !**gone) {
            let verdict = block.len() + entry.target + TARGET_DATA;
            block.extend(&entry.bytes);
            if let Some(jump) = entry.jump() {
                block[verdict..verdict + 4].copy_from_slice(&self.moved(jump, is_gone).to_ne_bytes());
            }
        }
        block
    }
}
