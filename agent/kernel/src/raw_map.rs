//! A hash map that the programs change while the agent walks it. aya lacks the calls that this needs.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use aya::Pod as Plain;
use aya::maps::MapData;

use crate::error::{Doing, Error};
use crate::load::Pins;
use crate::syscall::bpf;

const LOOKUP: u32 = 1;
const UPDATE: u32 = 2;
const DELETE: u32 = 3;
const LOOKUP_AND_DELETE: u32 = 21;
const LOOKUP_BATCH: u32 = 24;
const NOEXIST: u64 = 1;
const EXIST: u64 = 2;
const BATCH: usize = 4096;

/// `bpf_attr` as the commands on one element read it.
#[repr(C)]
struct ElementArguments {
    map: u32,
    pad: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// `bpf_attr` as the batch commands read it.
#[repr(C)]
struct BatchArguments {
    resume_from: u64,
    stopped_at: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

pub(crate) struct RawMap<K, V> {
    data: MapData,
    capacity: u32,
    types: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> RawMap<K, V> {
    /// Refuses a map of other sizes, which is what makes the calls below sound.
    pub fn open(pins: &Pins, name: &str) -> Result<Self, Error> {
        let data = pins.open(name)?;
        let info = data.info().doing(format!("open the map {name}"))?;
        if (info.key_size() as usize, info.value_size() as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(Error::ForeignPin(pins.path(name)));
        }
        Ok(Self { data, capacity: info.max_entries(), types: PhantomData })
    }

    /// A key as a program has sent it.
    pub fn key_from(&self, bytes: &[u8]) -> Option<K> {
        // SAFETY: the length is right, and the programs send whole keys.
        (bytes.len() == size_of::<K>()).then(|| unsafe { bytes.as_ptr().cast::<K>().read_unaligned() })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Visits each entry once, which a walk by next key does not do while entries are being removed.
    pub fn for_each(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let (mut keys, mut values) = (Vec::<K>::with_capacity(BATCH), Vec::<V>::with_capacity(BATCH));
        let mut bucket = 0u32;
        let bucket = &raw mut bucket as u64;
        loop {
            let mut arguments = BatchArguments {
                resume_from: bucket,
                stopped_at: bucket,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: BATCH as u32,
                map: self.descriptor(),
                element_flags: 0,
                flags: 0,
            };
            // SAFETY: the buffers have room for `count` entries, and the kernel fills as many as it reports.
            let has_more = unsafe {
                let has_more = bpf(LOOKUP_BATCH, &mut arguments)?;
                keys.set_len(arguments.count as usize);
                values.set_len(arguments.count as usize);
                has_more
            };
            keys.iter().zip(&values).for_each(|(key, value)| visit(key, value));
            if !has_more {
                return Ok(());
            }
        }
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        self.read(LOOKUP, key)
    }

    /// Removes the entry if `is_dead` holds for it, though the programs may replace it at any moment.
    ///
    /// The entry is taken out in one step and judged again. If a new flow's was taken, it goes straight back.
    pub fn remove_if(&self, key: &K, is_dead: impl Fn(&V) -> bool) -> io::Result<()> {
        if !self.get(key)?.is_some_and(|value| is_dead(&value)) {
            return Ok(());
        }
        match self.read(LOOKUP_AND_DELETE, key)? {
            Some(taken) if !is_dead(&taken) => self.insert_new(key, &taken),
            _ => Ok(()),
        }
    }

    /// For a table in which losing a newer entry of the same key does no harm.
    pub fn remove_where(&self, mut is_dead: impl FnMut(&K, &V) -> bool) -> io::Result<()> {
        let mut dead = Vec::new();
        self.for_each(|key, value| dead.extend(is_dead(key, value).then_some(*key)))?;
        dead.iter().try_for_each(|key| {
            // SAFETY: the kernel only reads the key, which is of the map's size.
            unsafe { bpf(DELETE, &mut self.element(key, std::ptr::null(), 0)) }.map(drop)
        })
    }

    /// Does nothing if the entry has gone.
    pub fn replace(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the kernel only reads the key and the value, which are of the map's sizes.
        unsafe { bpf(UPDATE, &mut self.element(key, std::ptr::from_ref(value), EXIST)) }.map(drop)
    }

    /// Leaves an entry that is there already.
    pub fn insert_new(&self, key: &K, value: &V) -> io::Result<()> {
        let mut arguments = self.element(key, std::ptr::from_ref(value), NOEXIST);
        // SAFETY: the kernel only reads the key and the value, which are of the map's sizes.
        match unsafe { bpf(UPDATE, &mut arguments) } {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    fn read(&self, command: u32, key: &K) -> io::Result<Option<V>> {
        let mut value = MaybeUninit::<V>::uninit();
        let mut arguments = self.element(key, value.as_mut_ptr(), 0);
        // SAFETY: the key and the value are of the map's sizes, and on success the kernel has filled the value.
        unsafe { Ok(bpf(command, &mut arguments)?.then(|| value.assume_init())) }
    }

    fn element(&self, key: &K, value: *const V, flags: u64) -> ElementArguments {
        ElementArguments {
            map: self.descriptor(),
            pad: 0,
            key: std::ptr::from_ref(key) as u64,
            value: value as u64,
            flags,
        }
    }

    fn descriptor(&self) -> u32 {
        self.data.fd().as_fd().as_raw_fd() as u32
    }
}
