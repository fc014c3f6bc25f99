//! The block of entries that makes up a legacy iptables table, and cutting some out of it.

use std::ops::Range;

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
            let length = field(NEXT_OFFSET)?;
            let target = field(TARGET_OFFSET).filter(|at| *at >= ENTRY_LEN && at + TARGET_DATA <= length)?;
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
            |offset| self.0.binary_search_by_key(&offset, |it| it.offset).is_ok_and(|at| inside[at]);
        let entries = self.0.iter().zip(&inside);
        entries
            .map(|(entry, inside)| {
                *inside || is_its_rule(&entry.bytes) || entry.jump().is_some_and(leads_inside)
            })
            .collect()
    }

    /// The block without the entries that `is_gone` marks. Jumps lead where they did.
    pub fn without(&self, is_gone: &[bool]) -> (Vec<u8>, Cuts) {
        let marked =
            |mark| self.0.iter().zip(is_gone).filter(move |(_, gone)| **gone == mark).map(|(it, _)| it);
        let cuts = Cuts(marked(true).map(|it| it.offset..it.offset + it.bytes.len() as u32).collect());
        let mut block = Vec::new();
        for entry in marked(false) {
            let verdict = block.len() + entry.target + TARGET_DATA;
            block.extend(&entry.bytes);
            if let Some(jump) = entry.jump() {
                block[verdict..verdict + 4].copy_from_slice(&cuts.moved(jump).to_ne_bytes());
            }
        }
        (block, cuts)
    }
}

/// The parts of a block that were cut out.
pub struct Cuts(Vec<Range<u32>>);

impl Cuts {
    /// Where an offset is now. One inside a cut leads to what followed that.
    pub fn moved(&self, offset: u32) -> u32 {
        offset - self.0.iter().map(|cut| offset.clamp(cut.start, cut.end) - cut.start).sum::<u32>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: u32 = 152;

    fn rule(target: u16, jump: u32) -> Vec<u8> {
        let mut bytes = vec![0; LEN as usize];
        bytes[TARGET_OFFSET..][..2].copy_from_slice(&target.to_ne_bytes());
        bytes[NEXT_OFFSET..][..2].copy_from_slice(&(LEN as u16).to_ne_bytes());
        bytes[ENTRY_LEN + TARGET_DATA..][..4].copy_from_slice(&jump.to_ne_bytes());
        bytes
    }

    #[test]
    fn a_jump_to_or_into_a_cut_entry_leads_to_the_next() {
        for (jump, moved) in [(0, 0), (4, 0), (LEN, 0), (2 * LEN, LEN)] {
            let entries = Entries::split(&[rule(112, 0), rule(112, jump), rule(112, 0)].concat()).unwrap();
            assert_eq!(entries.without(&[true, false, false]).0, [rule(112, moved), rule(112, 0)].concat());
        }
    }

    #[test]
    fn a_target_outside_its_place_is_refused() {
        for target in [0, 56, 111, 121, u16::MAX] {
            assert!(Entries::split(&rule(target, 0)).is_none(), "{target}");
        }
    }
}
