//! A hash map that the programs change while the agent walks it. aya lacks the two calls that this needs.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use aya::Pod as Plain;
use aya::maps::MapData;
use nix::libc;

const LOOKUP: u32 = 1;
const UPDATE: u32 = 2;
const LOOKUP_AND_DELETE: u32 = 21;
const LOOKUP_BATCH: u32 = 24;
const NOEXIST: u64 = 1;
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
    pub fn new(data: MapData) -> io::Result<Self> {
        let info = data.info().map_err(io::Error::other)?;
        if (info.key_size() as usize, info.value_size() as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { data, capacity: info.max_entries(), types: PhantomData })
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

/// `Ok(false)` is ENOENT: no such entry, or no more of them.
///
/// # Safety
/// `arguments` must be what `command` expects, and its pointers valid for what the command does with them.
unsafe fn bpf<T>(command: u32, arguments: &mut T) -> io::Result<bool> {
    // SAFETY: passed on to the caller.
    if unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(arguments), size_of::<T>()) } >= 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::NotFound { Ok(false) } else { Err(error) }
}
