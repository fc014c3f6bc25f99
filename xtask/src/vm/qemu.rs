//! Starts QEMU and its file server, and relays the console.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};

use super::console::Console;
use crate::architecture::Architecture;
use crate::interrupt;
use crate::process::{self, Background, Run, step};

pub const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
const MEMORY: &str = "3G";
/// Kernel parameters that turn off hardening, which only slows down a test guest. With address randomisation, QEMU
/// would translate a program again at every start.
const NO_HARDENING: &str = "mitigations=off norandmaps init_on_alloc=0";
/// Where /dev/kvm opens but does not work, as inside some VMs, the guest hangs with no output.
const KVM_BOOT_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Machine<'a> {
    pub architecture: Architecture,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub scratch: &'a Path,
}

#[derive(Clone, Copy, PartialEq)]
enum Accelerator {
    Kvm,
    Emulation,
}

impl Machine<'_> {
    pub fn run(&self, timeout: Duration) -> Result<Console> {
        if !self.architecture.is_foreign() && File::options().read(true).write(true).open("/dev/kvm").is_ok()
        {
            step("Booting with KVM");
            let console = self.boot(Accelerator::Kvm, timeout)?;
            if console.booted {
                return Ok(console);
            }
        }
        step("Booting under emulation, as KVM cannot run this guest here");
        self.boot(Accelerator::Emulation, timeout)
    }

    fn boot(&self, accelerator: Accelerator, timeout: Duration) -> Result<Console> {
        let _files = self.serve_files()?;
        let mut qemu = self.start(accelerator)?;
        let lines = spawn_line_reader(qemu.0.stdout.take().context("cannot read QEMU's output")?);
        let started = Instant::now();
        let mut console = Console::default();
        loop {
            interrupt::check()?;
            match lines.recv_timeout(POLL_INTERVAL) {
                Ok(line) => {
                    writeln!(io::stdout(), "{line}")?;
                    console.parse_line(&line);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    interrupt::check()?;
                    return Ok(console);
                }
            }
            if accelerator == Accelerator::Kvm && !console.booted && started.elapsed() > KVM_BOOT_TIMEOUT {
                return Ok(console);
            }
            if started.elapsed() > timeout {
                drop(qemu);
                // An unfinished line may name the test that hung.
                lines.iter().for_each(|line| println!("{line}"));
                bail!(
                    "the guest was stopped after {} s; ENIAC_VM_TIMEOUT sets that limit",
                    timeout.as_secs()
                );
            }
        }
    }

    /// Debian's cloud kernel has no 9p, so the files are shared with virtiofs. Each guest needs a new server.
    fn serve_files(&self) -> Result<Background> {
        let socket = self.scratch.join("files");
        let _ = fs::remove_file(&socket);
        // The server logs to a file, because it reports even a clean power-off as an error.
        let log = self.scratch.join("files.log");
        let mut server = with_priority(VIRTIOFSD)
            .arg(format!("--socket-path={}", socket.display()))
            // With the chroot sandbox the server is a single process, so one kill stops it.
            .args(["-o", "source=/,sandbox=chroot,cache=always,log_level=err"])
            // By default the server raises its limit on open files, and exits where that is forbidden.
            .arg(format!("--rlimit-nofile={}", open_files_limit()?))
            .stdin(Stdio::null())
            .stderr(File::create(&log)?)
            .background()?;
        let started = Instant::now();
        while !socket.exists() {
            interrupt::check()?;
            ensure!(
                server.0.try_wait()?.is_none(),
                "virtiofsd stopped: {}",
                fs::read_to_string(&log)?.trim()
            );
            ensure!(started.elapsed() < Duration::from_secs(30), "virtiofsd did not open its socket");
            thread::sleep(POLL_INTERVAL);
        }
        Ok(server)
    }

    fn start(&self, accelerator: Accelerator) -> Result<Background> {
        // With a newer CPU, libc picks vector instructions that are slow to emulate. The Neoverse N1 is Graviton2's core.
        let (machine, emulated_cpu, console) = match self.architecture {
            Architecture::Amd64 => ("pc", "Nehalem", "ttyS0"),
            Architecture::Arm64 => ("virt,gic-version=max", "neoverse-n1", "ttyAMA0"),
        };
        let accelerator = match accelerator {
            Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // With a thread for each CPU, one can run stale code while the other patches the kernel's text, and the guest
            // panics with "Oops: int3". QEMU's commit deba78709ae8 narrows that race, but Debian 12's QEMU is older.
            Accelerator::Emulation => ["-accel", "tcg,thread=single", "-cpu", emulated_cpu],
        };
        with_priority(&format!("qemu-system-{}", self.architecture.cpu()))
            .current_dir(self.scratch)
            .args(["-machine", machine])
            .args(accelerator)
            .args(["-smp", "2", "-m", MEMORY, "-nic", "none"])
            .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
            // virtiofsd reads and writes the guest's memory directly.
            .args(["-object", &format!("memory-backend-memfd,id=memory,size={MEMORY},share=on")])
            .args(["-numa", "node,memdev=memory", "-chardev", "socket,id=files,path=files"])
            // Under emulation, a notification between the guest and virtiofsd is sometimes lost. With `event_idx`, no
            // later one is sent, and every access to a file hangs.
            .args(["-device", "vhost-user-fs-pci,chardev=files,tag=host,event_idx=off"])
            .arg("-kernel")
            .arg(&self.kernel)
            .arg("-initrd")
            .arg(&self.initramfs)
            // With -no-reboot, an oops or a panic ends QEMU.
            .args(["-append", &format!("console={console} quiet oops=panic panic=-1 {NO_HARDENING}")])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .background()
    }
}

/// Builds a command that the scheduler prefers to the machine's other work. The guest's clock goes on while
/// QEMU waits for a CPU, so such a wait uses up the timeouts of the programs in the guest.
fn with_priority(program: &str) -> Command {
    let mut nice = process::command("nice");
    nice.args(["-n", "-10", program]);
    nice
}

fn open_files_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(hard.min(1_000_000))
}

/// Reads lines on a separate thread, so that a silent guest cannot block the timeout.
fn spawn_line_reader(output: impl io::Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).replace('\r', "")))
    });
    receiver
}
