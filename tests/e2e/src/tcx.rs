//! Someone else's tcx program. Debian 12's tools cannot attach one.

use std::io;

use nix::libc;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const SCHED_CLS: u64 = 3;
const TCX_INGRESS: u64 = 46;

/// Attaches a program that drops everything, last on the link's ingress. It goes with the link.
pub fn deny_ingress(link: &str) -> io::Result<()> {
    // r0 = 2; exit
    let code = [0x2_0000_00b7_u64, 0x95];
    let program = bpf(PROG_LOAD, [SCHED_CLS | 2 << 32, code.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
    let index = nix::net::if_::if_nametoindex(link)?;
    bpf(PROG_ATTACH, [u64::from(index) | program << 32, TCX_INGRESS, 0]).map(drop)
}

fn bpf(command: i32, arguments: [u64; 3]) -> io::Result<u64> {
    // SAFETY: these commands only read the arguments, and what the caller keeps alive behind their pointers.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, arguments.as_ptr(), size_of_val(&arguments)) };
    u64::try_from(result).map_err(|_| io::Error::last_os_error())
}
