//! The `bpf` system call, for what aya lacks.

use std::io;

use aya::programs::TcAttachType;
use nix::libc;

const PROG_QUERY: u32 = 16;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;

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

/// How many tcx programs are on a hook. aya would open each of them.
pub(crate) fn count_tcx(ifindex: u32, hook: TcAttachType) -> io::Result<u32> {
    let hook = if matches!(hook, TcAttachType::Ingress) { TCX_INGRESS } else { TCX_EGRESS };
    let mut arguments = QueryArguments { ifindex, hook, ..QueryArguments::default() };
    // SAFETY: with no room for ids, the kernel writes only into the arguments themselves.
    let is_known = unsafe { bpf(PROG_QUERY, &mut arguments) }?;
    Ok(if is_known { arguments.count } else { 0 })
}

/// `Ok(false)` is ENOENT: no such entry, or no more of them.
///
/// # Safety
/// `arguments` must be what `command` expects, and its pointers valid for what the command does with them.
pub(crate) unsafe fn bpf<T>(command: u32, arguments: &mut T) -> io::Result<bool> {
    // SAFETY: passed on to the caller.
    if unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(arguments), size_of::<T>()) } >= 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::NotFound { Ok(false) } else { Err(error) }
}
