//! The commands of the `bpf` system call that aya does not offer.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::libc;

use crate::tc::Direction;

// The commands, from `enum bpf_cmd` in `linux/bpf.h`.
const OBJ_PIN: u32 = 6;
const OBJ_GET: u32 = 7;
const PROG_TEST_RUN: u32 = 10;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const BTF_GET_FD_BY_ID: u32 = 19;
const LINK_CREATE: u32 = 28;
const LINK_UPDATE: u32 = 29;

/// The position of a new tcx program among the existing programs. The values are the kernel's flags.
#[derive(Clone, Copy)]
pub enum TcxOrder {
    First = 1 << 3,
    Last = 1 << 4,
}

/// Returns `BPF_TCX_INGRESS` or `BPF_TCX_EGRESS`, from `enum bpf_attach_type`.
fn tcx_hook(direction: Direction) -> u32 {
    match direction {
        Direction::Ingress => 46,
        Direction::Egress => 47,
    }
}

/// Returns the BPF link, which keeps the program attached for as long as the link is open or pinned.
pub fn attach_tcx(
    program: BorrowedFd<'_>,
    ifindex: u32,
    direction: Direction,
    order: TcxOrder,
) -> io::Result<OwnedFd> {
    // SAFETY: the arguments are four integers, and the kernel treats the omitted fields as zero.
    unsafe {
        open(LINK_CREATE, &mut [program.as_raw_fd() as u32, ifindex, tcx_hook(direction), order as u32])
    }
}

/// Attaches a program to the socket lookup of a network namespace, and returns the BPF link.
pub fn attach_socket_lookup(program: BorrowedFd<'_>, namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    /// `BPF_SK_LOOKUP`, from `enum bpf_attach_type`.
    const SOCKET_LOOKUP: i32 = 36;
    // SAFETY: the arguments are four integers, and the kernel treats the omitted fields as zero.
    unsafe { open(LINK_CREATE, &mut [program.as_raw_fd(), namespace.as_raw_fd(), SOCKET_LOOKUP, 0]) }
}

/// Replaces a BPF link's program atomically.
pub fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the arguments are two descriptors and two words of zero.
    unsafe { call(LINK_UPDATE, &mut [link.as_raw_fd(), program.as_raw_fd(), 0, 0]) }.map(drop)
}

/// `bpf_attr` as a query reads it. The kernel writes into the tail too.
#[repr(C)]
#[derive(Default)]
struct QueryArguments {
    ifindex: u32,
    hook: u32,
    flags: [u32; 2],
    program_ids: u64,
    count: u32,
    tail: [u32; 9],
}

/// Counts the tcx programs on a hook. aya would open each of them to do that.
pub fn count_tcx(ifindex: u32, direction: Direction) -> io::Result<u32> {
    let mut arguments = QueryArguments { ifindex, hook: tcx_hook(direction), ..QueryArguments::default() };
    // SAFETY: with no buffer for program ids, the kernel writes only into the arguments themselves.
    let is_known = unsafe { bpf(PROG_QUERY, &mut arguments) }?;
    Ok(if is_known { arguments.count } else { 0 })
}

/// Runs a tc program on a test frame, which is not sent, and returns the program's return value.
pub fn run_program(program: BorrowedFd<'_>, frame: &[u8]) -> io::Result<u32> {
    /// `bpf_attr` as a test run reads it. The kernel writes into the tail too.
    #[repr(C)]
    #[derive(Default)]
    struct Arguments {
        program: u32,
        result: u32,
        sizes: [u32; 2],
        frame: u64,
        tail: [u64; 7],
    }
    let program = program.as_raw_fd() as u32;
    let sizes = [frame.len() as u32, 0];
    let mut arguments = Arguments { program, sizes, frame: frame.as_ptr() as u64, ..Arguments::default() };
    // SAFETY: the kernel only reads the frame, and with no other pointer writes only into the arguments.
    unsafe { call(PROG_TEST_RUN, &mut arguments) }.map(|_| arguments.result)
}

/// Returns `Ok(false)` for ENOENT, which means that the entry does not exist or that no entries are left.
///
/// # Safety
/// `arguments` must be what `command` expects, and its pointers valid for what the command does with them.
pub unsafe fn bpf<T>(command: u32, arguments: &mut T) -> io::Result<bool> {
    // SAFETY: the caller guarantees that `arguments` suit `command`.
    match unsafe { call(command, arguments) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|_| true),
    }
}

/// `bpf_attr` as the commands on pins read it.
#[repr(C)]
struct PinArguments {
    path: u64,
    object: u32,
    flags: u32,
}

/// Opens a pinned map, program or link.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel only reads the path, which is terminated.
    unsafe { open(OBJ_GET, &mut PinArguments { path: path.as_ptr() as u64, object: 0, flags: 0 }) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let object = object.as_raw_fd() as u32;
    // SAFETY: as in `open_pin`.
    unsafe { call(OBJ_PIN, &mut PinArguments { path: path.as_ptr() as u64, object, flags: 0 }) }.map(drop)
}

/// Fills `info` with the first fields of the kernel's information about a map, program, link or BTF object.
///
/// # Safety
/// `T` must be valid for any bytes. A pointer in it must point to a buffer of the size that `info` states.
pub unsafe fn describe<T>(object: BorrowedFd<'_>, info: &mut T) -> io::Result<()> {
    #[repr(C)]
    struct Arguments(u32, u32, u64);
    let mut arguments =
        Arguments(object.as_raw_fd() as u32, size_of::<T>() as u32, std::ptr::from_mut(info) as u64);
    // SAFETY: the kernel writes no more than the given size. The caller guarantees that `T` and its pointers are valid.
    unsafe { call(OBJ_GET_INFO_BY_FD, &mut arguments) }.map(drop)
}

/// Whether a tcx or XDP link is still on its device, or a socket lookup's link on its network namespace.
pub fn is_attached(link: BorrowedFd<'_>) -> io::Result<bool> {
    // `bpf_link_info`: the fifth word is the ifindex, or the namespace's inode.
    let mut info = [0u32; 6];
    // SAFETY: `info` holds only integers.
    unsafe { describe(link, &mut info) }.map(|()| info[4] != 0)
}

/// The BTF that the kernel holds under an id.
pub fn btf(id: u32) -> io::Result<Vec<u8>> {
    #[repr(C)]
    struct Info {
        data: u64,
        size: u32,
        id: u32,
    }
    // SAFETY: the arguments are an id and two words of zero.
    let object = unsafe { open(BTF_GET_FD_BY_ID, &mut [id, 0, 0]) }?;
    let mut info = Info { data: 0, size: 0, id: 0 };
    // SAFETY: `Info` holds only integers, and its buffer size is zero.
    unsafe { describe(object.as_fd(), &mut info) }?;
    let mut data = vec![0; info.size as usize];
    info.data = data.as_mut_ptr() as u64;
    // SAFETY: `data` has the size that `info` states.
    unsafe { describe(object.as_fd(), &mut info) }.map(|()| data)
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn open<T>(command: u32, arguments: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees that `arguments` suit `command`. Nothing else has the descriptor yet.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, arguments)?)) }
}

/// # Safety
/// As for [`bpf`].
unsafe fn call<T>(command: u32, arguments: &mut T) -> io::Result<i32> {
    // SAFETY: the caller guarantees that `arguments` suit `command`.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(arguments), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
