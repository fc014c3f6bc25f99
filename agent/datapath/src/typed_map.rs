//! A [`ByteMap`] with typed keys and values. An entry whose bytes are not a valid key and value is treated as absent.

use std::io;
use std::marker::PhantomData;

use aya::Pod as Plain;
use eniac_linux::bpf::byte_map::{ByteMap, When};
use eniac_linux::{Context, Error};

use crate::from_bytes::{FromBytes, from_bytes};
use crate::pins::{Pins, wrong_layout};

pub(crate) struct TypedMap<K, V> {
    map: ByteMap,
    types: PhantomData<(K, V)>,
}

impl<K: Plain + FromBytes, V: Plain + FromBytes> TypedMap<K, V> {
    /// Fails if the map's key or value has another size than `K` or `V`.
    pub fn open(pins: &Pins, name: &str) -> Result<Self, Error> {
        let map = ByteMap::open(&pins.path(name)).context(format!("open the map {name}"))?;
        if (map.info.key_size as usize, map.value_length) != (size_of::<K>(), size_of::<V>()) {
            return Err(wrong_layout(&pins.path(name)));
        }
        Ok(Self { map, types: PhantomData })
    }

    pub fn capacity(&self) -> u32 {
        self.map.info.capacity
    }

    /// Visits each entry once.
    pub fn for_each(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.map.for_each(|key, value| {
            if let (Some(key), Some(value)) = (from_bytes(key), from_bytes(value)) {
                visit(&key, &value);
            }
        })
    }

    /// Like [`Self::for_each`], but stops at the first error.
    pub fn try_for_each(&self, mut visit: impl FnMut(&K, &V) -> io::Result<()>) -> io::Result<()> {
        let mut outcome = Ok(());
        self.for_each(|key, value| {
            if outcome.is_ok() {
                outcome = visit(key, value);
            }
        })?;
        outcome
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        Ok(self.map.get(bytes_of(key))?.and_then(|value| from_bytes(&value)))
    }

    /// Removes the entry if `should_remove` is true for it. This is safe although the programs may replace the entry at
    /// any moment.
    ///
    /// The entry is removed atomically and then checked again. If it turns out to belong to a new flow, it is put back
    /// at once.
    pub fn remove_if(&self, key: &K, should_remove: impl Fn(&V) -> bool) -> io::Result<()> {
        if !self.get(key)?.is_some_and(|value| should_remove(&value)) {
            return Ok(());
        }
        match self.map.take(bytes_of(key))?.and_then(|value| from_bytes(&value)) {
            Some(taken) if !should_remove(&taken) => self.insert_new(key, &taken),
            _ => Ok(()),
        }
    }

    /// Removes the matching entries. This can also remove a newer entry with the same key, so use it only where that is
    /// harmless.
    pub fn remove_where(&self, mut should_remove: impl FnMut(&K, &V) -> bool) -> io::Result<()> {
        let mut keys = Vec::new();
        self.for_each(|key, value| {
            if should_remove(key, value) {
                keys.push(*key);
            }
        })?;
        keys.iter().try_for_each(|key| self.remove(key))
    }

    /// Does nothing if the entry does not exist.
    pub fn remove(&self, key: &K) -> io::Result<()> {
        self.map.remove(bytes_of(key))
    }

    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        self.map.put(bytes_of(key), bytes_of(value), When::Always)
    }

    /// Does nothing if the entry does not exist.
    pub fn replace(&self, key: &K, value: &V) -> io::Result<()> {
        self.map.put(bytes_of(key), bytes_of(value), When::Present)
    }

    /// Does nothing if the entry already exists.
    pub fn insert_new(&self, key: &K, value: &V) -> io::Result<()> {
        self.map.put(bytes_of(key), bytes_of(value), When::Absent)
    }
}

pub(crate) fn bytes_of<T: Plain>(value: &T) -> &[u8] {
    // SAFETY: a `Plain` type has no padding, so all of its bytes are initialised.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of::<T>()) }
}
