//! Running a node's program on one frame, by `BPF_PROG_TEST_RUN`. Whatever the verdict, nothing is sent.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use eniac_e2e::Host;
use eniac_e2e::bpf::bpf;
use nix::libc;

const PROG_TEST_RUN: i32 = 10;
const PROG_GET_FD_BY_ID: i32 = 13;
/// With this flag the frame carries a checksum as from a device, and the run fails unless that checksum is still
/// valid afterwards.
const CHECKSUM_COMPLETE: u32 = 1 << 2;

/// Indices of words in `__sk_buff`.
const INGRESS_IFINDEX: usize = 9;
const IFINDEX: usize = 10;
const DATA_END: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
    Redirect,
}

#[derive(Clone, Copy)]
pub struct Link {
    index: u32,
    pub mac: [u8; 6],
}

impl Link {
    pub fn of(node: &Host, name: &str) -> Self {
        let shown = node.run(&format!("cd /sys/class/net/{name}; cat ifindex address"));
        let (index, mac) = shown.trim().split_once('\n').unwrap();
        let mac: Vec<_> = mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
        Self { index: index.parse().unwrap(), mac: mac.try_into().unwrap() }
    }
}

/// A loaded eBPF program. The kernel looks a link up in the caller's namespace, so a program must be run within
/// [`Host::enter`].
pub struct Program {
    pub name: &'static str,
    descriptor: OwnedFd,
    is_xdp: bool,
    /// The flags of each test run. Test runs can check a device's checksum since Linux 6.11.
    flags: u32,
    /// Whether test runs can build paged frames, which they can since Linux 6.19.
    can_page: bool,
}

/// The arguments of `BPF_PROG_TEST_RUN`, laid out as `test` in the kernel's `bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct TestRun {
    program: u32,
    verdict: i32,
    size_in: u32,
    size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat_and_duration: [u32; 2],
    context_size_in: u32,
    context_size_out: u32,
    context_in: u64,
    context_out: u64,
    flags: u32,
    cpu: u32,
}

impl Program {
    pub fn pinned(node: &Host, name: &'static str) -> Self {
        let shown =
            node.run(&format!("bpftool -j prog show pinned /sys/fs/bpf/eniac/current/programs/{name}"));
        let shown: serde_json::Value = serde_json::from_str(&shown).unwrap();
        let mut id = shown["id"].as_u64().unwrap() as u32;
        // SAFETY: the command takes an id, and returns a descriptor that nothing else owns.
        let descriptor = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut id).unwrap()) };
        let mut program =
            Self { name, descriptor, is_xdp: shown["type"] == "xdp", flags: 0, can_page: false };
        if !program.is_xdp {
            let takes = |context: &[u32], flags| match program.test_run(&[0; 64], context, flags) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => false,
                result => result.map(|_| true).unwrap(),
            };
            let (can_sum, can_page) =
                node.enter(|| (takes(&sk_buff(0, 0), CHECKSUM_COMPLETE), takes(&sk_buff(0, 32), 0)));
            program.flags = if can_sum { CHECKSUM_COMPLETE } else { 0 };
            program.can_page = can_page;
        }
        program
    }

    /// Returns the frame as the program left it. With `linear`, only that many bytes are in the linear area, and the
    /// rest are in a page.
    pub fn run(&self, link: Link, frame: &[u8], linear: Option<usize>) -> (Verdict, Vec<u8>) {
        let linear = linear.filter(|linear| self.can_page && *linear < frame.len()).unwrap_or(0);
        let result = if self.is_xdp {
            self.test_run(frame, &[0, frame.len() as u32, 0, link.index], 0)
        } else {
            self.test_run(frame, &sk_buff(link.index, linear), self.flags)
        };
        self.outcome_of(result)
    }

    /// Runs a tc program on a frame that the node forwards from the link `from` to the link `to`.
    pub fn run_forwarded(&self, from: Link, to: Link, frame: &[u8]) -> Verdict {
        let mut context = sk_buff(to.index, 0);
        context[INGRESS_IFINDEX] = from.index;
        self.outcome_of(self.test_run(frame, &context, 0)).0
    }

    fn outcome_of(&self, result: io::Result<(i32, Vec<u8>)>) -> (Verdict, Vec<u8>) {
        let (verdict, frame) = result.unwrap_or_else(|error| match error.raw_os_error() {
            Some(libc::EBADMSG) => panic!("{} left the device's sum of the packet wrong", self.name),
            _ => panic!("{} did not run: {error}", self.name),
        });
        // The values are `XDP_PASS` or `TC_ACT_UNSPEC`, then `XDP_DROP` or `TC_ACT_SHOT`, then `TC_ACT_REDIRECT`.
        let verdict = match (self.is_xdp, verdict) {
            (true, 2) | (false, -1) => Verdict::Pass,
            (true, 1) | (false, 2) => Verdict::Drop,
            (false, 7) => Verdict::Redirect,
            _ => panic!("{} returned {verdict}", self.name),
        };
        (verdict, frame)
    }

    fn test_run(&self, frame: &[u8], context: &[u32], flags: u32) -> io::Result<(i32, Vec<u8>)> {
        let mut after = vec![0; frame.len() + 64];
        let mut run = TestRun {
            program: self.descriptor.as_raw_fd() as u32,
            size_in: frame.len() as u32,
            size_out: after.len() as u32,
            data_in: frame.as_ptr() as u64,
            data_out: after.as_mut_ptr() as u64,
            context_size_in: size_of_val(context) as u32,
            context_in: context.as_ptr() as u64,
            flags,
            ..TestRun::default()
        };
        // SAFETY: each pointer is to a live buffer of the stated size, and only `after` is written.
        unsafe { bpf(PROG_TEST_RUN, &mut run) }?;
        after.truncate(run.size_out as usize);
        Ok((run.verdict, after))
    }
}

fn sk_buff(ifindex: u32, linear: usize) -> [u32; DATA_END + 1] {
    let mut context = [0; DATA_END + 1];
    context[IFINDEX] = ifindex;
    context[DATA_END] = linear as u32;
    context
}
