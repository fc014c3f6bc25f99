//! Parses the buffer of entries (the *block*) that makes up a legacy iptables table, and removes entries from it.

use std::ops::Range;

/// The offsets of the name and the data within a match or a target.
const EXTENSION_NAME: usize = 2;
const EXTENSION_REVISION: usize = 31;
const EXTENSION_DATA: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn program(self) -> &'static str {
        if self == Self::Ipv4 { "iptables-legacy" } else { "ip6tables-legacy" }
    }

    /// The position of `target_offset` in an `ipt_entry` or an `ip6t_entry`. `next_offset` follows it.
    fn target_field(self) -> usize {
        if self == Self::Ipv4 { 88 } else { 140 }
    }

    /// Where an entry's matches begin.
    fn header_len(self) -> usize {
        if self == Self::Ipv4 { 112 } else { 168 }
    }
}

/// One entry of a table. `offset` is its position in the block. `matches` and `target` are positions in `bytes`.
pub struct Entry {
    pub offset: u32,
    bytes: Vec<u8>,
    matches: usize,
    target: usize,
}

impl Entry {
    fn text_at(&self, start: usize) -> &str {
        let text = self.bytes.get(start..).and_then(|bytes| bytes.split(|byte| *byte == 0).next());
        text.and_then(|text| str::from_utf8(text).ok()).unwrap_or_default()
    }

    /// Returns an empty name for a verdict or a jump.
    pub fn target_name(&self) -> &str {
        self.text_at(self.target + EXTENSION_NAME)
    }

    /// The bytes before the matches, which begin with the addresses, links and protocol that the entry requires.
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.matches]
    }

    /// The names of the entry's matches and of its target.
    pub fn extensions(&self) -> impl Iterator<Item = &str> {
        self.extension_offsets().map(|start| self.text_at(start + EXTENSION_NAME))
    }

    /// The name and revision of each match, with the bytes from its data on.
    pub fn matches(&self) -> impl Iterator<Item = (&str, u8, &[u8])> {
        self.extension_offsets().filter(|start| *start < self.target).filter_map(|start| {
            let revision = *self.bytes.get(start + EXTENSION_REVISION)?;
            Some((self.text_at(start + EXTENSION_NAME), revision, self.bytes.get(start + EXTENSION_DATA..)?))
        })
    }

    fn extension_offsets(&self) -> impl Iterator<Item = usize> {
        let next = |start: &usize| {
            let size = usize::from(u16::from_ne_bytes(*self.bytes.get(*start..)?.first_chunk()?));
            Some(start + size).filter(|next| size != 0 && *next <= self.target)
        };
        std::iter::successors(Some(self.matches), next)
    }

    /// Returns the name of the chain that this entry starts, if it starts one. The name `ERROR` marks the end of the
    /// table.
    fn chain_name(&self) -> Option<&str> {
        (self.target_name() == "ERROR").then(|| self.text_at(self.target + EXTENSION_DATA))
    }

    /// Returns the offset that this entry jumps to. A rule with no target jumps to the next entry.
    fn jump(&self) -> Option<u32> {
        self.verdict()?.try_into().ok()
    }

    /// Returns the offset of a jump, or a negative verdict. An entry whose target is an extension has neither.
    pub fn verdict(&self) -> Option<i32> {
        let verdict = i32::from_ne_bytes(*self.bytes.get(self.target + EXTENSION_DATA..)?.first_chunk()?);
        self.target_name().is_empty().then_some(verdict)
    }
}

pub struct Entries(Vec<Entry>);

impl Entries {
    pub fn split(family: Family, block: &[u8]) -> Option<Self> {
        let mut entries = Vec::new();
        let mut offset = 0;
        while offset < block.len() {
            let field = |at| Some(usize::from(u16::from_ne_bytes(*block.get(offset + at..)?.first_chunk()?)));
            let length = field(family.target_field() + 2)?;
            let matches = family.header_len();
            let target =
                field(family.target_field()).filter(|at| *at >= matches && at + EXTENSION_DATA <= length)?;
            entries.push(Entry {
                offset: offset as u32,
                bytes: block.get(offset..offset + length)?.to_vec(),
                matches,
                target,
            });
            offset += length;
        }
        Some(Self(entries))
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.0.iter().any(|entry| entry.chain_name() == Some(name))
    }

    pub fn starting_at(&self, offset: u32) -> impl Iterator<Item = &Entry> {
        self.0[self.0.partition_point(|entry| entry.offset < offset)..].iter()
    }

    /// The rules of a chain that is not built in.
    pub fn of_chain(&self, name: &str) -> impl Iterator<Item = &Entry> {
        let rules = self.0.iter().skip_while(move |entry| entry.chain_name() != Some(name)).skip(1);
        rules.take_while(|entry| entry.chain_name().is_none())
    }

    /// Returns the name of the chain whose first rule is at `offset`, unless that chain is built in.
    pub fn chain_at(&self, offset: u32) -> Option<&str> {
        let index = self.0.binary_search_by_key(&offset, |entry| entry.offset).ok()?;
        self.0[index.checked_sub(1)?].chain_name()
    }

    /// The entries that a packet can reach from built-in chains, each given by its first offset and its last.
    pub fn reachable_from(&self, chains: impl Iterator<Item = (u32, u32)>) -> Vec<&Entry> {
        let mut unread: Vec<_> = chains.collect();
        let mut is_reached = vec![false; self.0.len()];
        while let Some((first, last)) = unread.pop() {
            let start = self.0.partition_point(|entry| entry.offset < first);
            for (index, entry) in self.0.iter().enumerate().skip(start) {
                if entry.offset > last
                    || entry.chain_name().is_some()
                    || std::mem::replace(&mut is_reached[index], true)
                {
                    break;
                }
                // A rule with no target leads to the next entry, which this loop reaches anyway.
                let next = entry.offset + entry.bytes.len() as u32;
                unread.extend(entry.jump().filter(|jump| *jump != next).map(|jump| (jump, u32::MAX)));
            }
        }
        self.0.iter().zip(is_reached).filter_map(|(entry, is_reached)| is_reached.then_some(entry)).collect()
    }

    /// Returns, for each entry, whether it is a selected rule, is in a selected chain, or jumps to a selected chain.
    pub fn select(
        &self,
        is_selected_chain: fn(&str) -> bool,
        is_selected_rule: fn(&[u8]) -> bool,
    ) -> Vec<bool> {
        let mut is_inside = false;
        let mut in_selected_chain = |entry: &Entry| {
            is_inside = entry.chain_name().map_or(is_inside, is_selected_chain);
            is_inside
        };
        let inside: Vec<_> = self.0.iter().map(&mut in_selected_chain).collect();
        let leads_inside =
            |offset| self.0.binary_search_by_key(&offset, |entry| entry.offset).is_ok_and(|at| inside[at]);
        let entries = self.0.iter().zip(&inside);
        entries
            .map(|(entry, inside)| {
                *inside || is_selected_rule(&entry.bytes) || entry.jump().is_some_and(leads_inside)
            })
            .collect()
    }

    /// Returns the block without the entries that `should_remove` marks. Jumps are adjusted so that they keep their targets.
    pub fn without(&self, should_remove: &[bool]) -> (Vec<u8>, Cuts) {
        let marked = |mark| {
            self.0.iter().zip(should_remove).filter(move |(_, gone)| **gone == mark).map(|(entry, _)| entry)
        };
        let cuts =
            Cuts(marked(true).map(|entry| entry.offset..entry.offset + entry.bytes.len() as u32).collect());
        let mut block = Vec::new();
        for entry in marked(false) {
            let verdict = block.len() + entry.target + EXTENSION_DATA;
            block.extend(&entry.bytes);
            if let Some(jump) = entry.jump() {
                block[verdict..verdict + 4].copy_from_slice(&cuts.new_offset(jump).to_ne_bytes());
            }
        }
        (block, cuts)
    }
}

/// The byte ranges of the entries that were removed from a block.
pub struct Cuts(Vec<Range<u32>>);

impl Cuts {
    /// Converts an offset in the old block to the new block. An offset inside a removed entry becomes the offset of the
    /// entry that followed it.
    pub fn new_offset(&self, offset: u32) -> u32 {
        offset - self.0.iter().map(|cut| offset.clamp(cut.start, cut.end) - cut.start).sum::<u32>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: u32 = 152;
    const TARGET_OFFSET: usize = 88;
    const NEXT_OFFSET: usize = 90;
    const ENTRY_LEN: usize = 112;

    fn rule(target: u16, jump: u32) -> Vec<u8> {
        let mut bytes = vec![0; LEN as usize];
        bytes[TARGET_OFFSET..][..2].copy_from_slice(&target.to_ne_bytes());
        bytes[NEXT_OFFSET..][..2].copy_from_slice(&(LEN as u16).to_ne_bytes());
        bytes[ENTRY_LEN + EXTENSION_DATA..][..4].copy_from_slice(&jump.to_ne_bytes());
        bytes
    }

    #[test]
    fn a_jump_to_or_into_a_removed_entry_leads_to_the_next_entry() {
        for (jump, new_offset) in [(0, 0), (4, 0), (LEN, 0), (2 * LEN, LEN)] {
            let entries =
                Entries::split(Family::Ipv4, &[rule(112, 0), rule(112, jump), rule(112, 0)].concat())
                    .unwrap();
            assert_eq!(
                entries.without(&[true, false, false]).0,
                [rule(112, new_offset), rule(112, 0)].concat()
            );
        }
    }

    #[test]
    fn an_entry_whose_target_overlaps_its_header_or_its_end_is_refused() {
        for target in [0, 56, 111, 121, u16::MAX] {
            assert!(Entries::split(Family::Ipv4, &rule(target, 0)).is_none(), "{target}");
        }
    }
}
