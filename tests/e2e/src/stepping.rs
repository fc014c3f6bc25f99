//! Killing a program at an exact point of its work. A watcher that polls misses it on a busy machine.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::{Host, uninterrupted};

impl Host {
    /// Runs a command one system call at a time, and kills it as soon as `is_reached`, which gets the command's `/`.
    #[track_caller]
    pub fn kill_on_the_way(&self, line: &str, mut is_reached: impl FnMut(&Path) -> bool) {
        let mut command = self.command();
        command.args(["sh", "-c", &format!("exec {line}")]);
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        let mut child = unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) }.spawn().unwrap();
        let pid = Pid::from_raw(child.id().try_into().unwrap());
        let next_stop = || uninterrupted(|| Ok(waitpid(pid, None)?)).unwrap();

        next_stop();
        let options =
            Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL;
        ptrace::setoptions(pid, options).unwrap();
        let (root, mut signal) = (PathBuf::from(format!("/proc/{pid}/root")), None);
        while !is_reached(&root) {
            ptrace::syscall(pid, signal.take()).unwrap();
            match next_stop() {
                WaitStatus::PtraceSyscall(_) | WaitStatus::PtraceEvent(..) => {}
                WaitStatus::Stopped(_, received) => signal = Some(received),
                end => panic!("`{line}` ended before it was to be killed: {end:?}"),
            }
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
}
