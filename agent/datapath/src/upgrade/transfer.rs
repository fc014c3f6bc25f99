//! Copies a map's entries into the map that replaces it, while programs change both maps.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use eniac_linux::bpf::btf::Btf;
use eniac_linux::bpf::byte_map::{ByteMap, When};
use eniac_linux::bpf::shape::Shape;
use eniac_linux::bpf::syscall;

use crate::map_types::MapType;

/// A map, with the layouts of its key and value.
pub struct DescribedMap {
    map: ByteMap,
    key: Shape,
    value: Shape,
}

impl DescribedMap {
    /// The types are asked of the kernel only if they are not `stored`. A map without BTF consists of plain bytes.
    pub fn open(pin: &Path, stored: Option<&MapType>) -> io::Result<Self> {
        let map = ByteMap::open(pin)?;
        if let Some(MapType { key, value }) = stored.filter(|_| map.info.value_type != 0).cloned() {
            return Ok(Self { map, key, value });
        }
        let data = if map.info.value_type == 0 { Vec::new() } else { syscall::btf(map.info.btf)? };
        let btf = Btf::parse(&data);
        let shape =
            |id, size| btf.as_ref().and_then(|btf| btf.shape(id)).unwrap_or(Shape::bytes(size as usize));
        let key = shape(map.info.key_type, map.info.key_size);
        let value = shape(map.info.value_type, map.info.value_size);
        Ok(Self { map, key, value })
    }

    /// Whether programs that were built for `new` can use this map as it is.
    pub fn is_compatible_with(&self, new: &Self) -> bool {
        let info = &self.map.info;
        let new_info = &new.map.info;
        // If the map has no BTF, only its sizes can be compared.
        let has_same_shapes = info.value_type == 0 || (self.key == new.key && self.value == new.value);
        (info.kind, info.key_size, info.value_size) == (new_info.kind, new_info.key_size, new_info.value_size)
            && info.capacity >= new_info.capacity
            && has_same_shapes
    }

    /// A ring buffer has no keys, and cannot be iterated.
    pub fn has_keys(&self) -> bool {
        self.map.info.key_size > 0
    }

    /// Whether `value` only fills an unused index of an array, and so has no place in `new`.
    fn is_unused_index(&self, value: &[u8], new: &Self) -> bool {
        self.map.is_array() && !new.map.is_array() && value.iter().all(|byte| *byte == 0)
    }

    fn convert_key(&self, key: &[u8], new: &Self) -> Option<Vec<u8>> {
        let mut zeros = vec![0; new.map.info.key_size as usize];
        self.key.convert(key, &new.key, &mut zeros).map(|()| zeros)
    }

    fn convert_value(&self, value: &[u8], new: &Self) -> Option<Vec<u8>> {
        let mut zeros = vec![0; new.map.value_length];
        let stride = |map: &ByteMap| (map.value_length / map.copies).max(1);
        for (copy, zeros) in value.chunks(stride(&self.map)).zip(zeros.chunks_mut(stride(&new.map))) {
            self.value.convert(copy, &new.value, zeros)?;
        }
        Some(zeros)
    }
}

type Bytes = Box<[u8]>;

/// The copying of one map. Each call of [`Self::catch_up`] is one *round*.
pub struct Transfer {
    pub name: String,
    old: DescribedMap,
    new: DescribedMap,
    /// The old map's entries, each with the number of the last round that saw it.
    seen: HashMap<Bytes, (Bytes, u8)>,
    round: u8,
    /// The number of entries that the new map cannot represent or is too full to hold.
    pub lost_entries: usize,
}

impl Transfer {
    pub fn new(name: String, old: DescribedMap, new: DescribedMap) -> Self {
        Self { name, old, new, seen: HashMap::new(), round: 0, lost_entries: 0 }
    }

    /// Applies the old map's changes since the last round to the new map.
    pub fn catch_up(&mut self) -> io::Result<()> {
        self.round += 1;
        let mut changes = Vec::new();
        self.old.map.for_each(|key, value| match self.seen.get_mut(key) {
            Some((known, round)) if **known == *value => *round = self.round,
            _ => {
                let before = self.seen.insert(key.into(), (value.into(), self.round));
                changes.push((Box::from(key), before.map(|(value, _)| value), Some(Box::from(value))));
            }
        })?;
        let gone = self.seen.extract_if(|_, (_, round)| *round != self.round);
        // Removals come first, to free space in the new map.
        let gone: Vec<_> = gone.map(|(key, (before, _))| (key, Some(before), None)).collect();
        gone.iter()
            .chain(&changes)
            .try_for_each(|(key, before, now)| self.apply_change(key, before.as_deref(), now.as_deref()))
    }

    /// `before` and `now` are the entry's values in the old map at the last round and at this round. `None` means
    /// absent.
    fn apply_change(&mut self, key: &[u8], before: Option<&[u8]>, now: Option<&[u8]>) -> io::Result<()> {
        let Self { old, new, .. } = self;
        let [before, now] = [before, now].map(|value| value.filter(|value| !old.is_unused_index(value, new)));
        let converted = |value| old.convert_value(value, new);
        let (Some(key), value @ (None | Some(Some(_)))) = (old.convert_key(key, new), now.map(converted))
        else {
            self.lost_entries += usize::from(before.is_none());
            return Ok(());
        };
        // Keep an entry that the new programs have changed, since it is newer than any change by the old programs.
        if self.round > 1 && new.map.get(&key)? != before.and_then(converted) {
            return Ok(());
        }
        let written = match value.flatten() {
            Some(value) => new.map.put(&key, &value, When::Always),
            None => new.map.remove(&key),
        };
        match written {
            // This is E2BIG, which means that the map is full.
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => self.lost_entries += 1,
            written => written?,
        }
        Ok(())
    }
}
