//! Loading the programs, over the pinned maps of an earlier run if there was one.

use std::io::ErrorKind;

use aya::maps::ProgramArray;
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use aya_log::{EbpfLogger, Level};
use eniac_common::{LAYOUT_VERSION, SlotPage, Timeouts};
use eniac_linux::{Context, Error};
use eniac_model::datapath::AttachMode;
use nix::errno::Errno;
use nix::libc;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::kernel_layout::KERNEL_LAYOUT;
use crate::pins::{self, IPV6_MAPS, MAPS, Pins};
use crate::programs::{Programs, guard};
use crate::{map_types, policy, records};

/// The most entries that `nat_index` gets for the node's own flows whose source port had to be changed.
const MAX_MOVED_HOST_FLOWS: u32 = 65_536;
const MIN_STACK_FLOWS: u32 = 1024;
const PROGRAMS: [Programs; 3] = [Programs::FOR_ENIS, Programs::FOR_PODS, Programs::FOR_THIRD_PARTY_LINKS];
/// The IPv6 programs, in the order of the map `ipv6_programs`, through which the other programs tail-call them.
const IPV6_PROGRAMS: [&str; 4] = ["from_eni_ipv6", "to_eni_ipv6", "from_pod_ipv6", "to_pod_ipv6"];

/// Compiled programs, and the version of their maps' layout.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    pub elf: &'a [u8],
    pub layout: u32,
}

impl Object<'_> {
    /// This is not a constant, because the executable would have a copy of that for each place where it is used.
    #[inline(never)]
    pub(crate) fn built_in() -> Self {
        Self {
            elf: aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/eniac.o")),
            layout: LAYOUT_VERSION,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub attach: AttachMode,
    /// The sizes of the pods' and the node's NAT tables. Pinned tables grow to these sizes, but do not shrink.
    pub nat_entries: u32,
    pub host_nat_entries: u32,
    pub nat_timeouts: Timeouts,
    pub log_drops: bool,
    pub ipv6: bool,
    pub direct_path: bool,
}

/// Checks that the kernel accepts the programs. They are loaded with small maps of their own, and unloaded before this
/// returns.
pub fn try_programs(with_ipv6: bool) -> Result<(), Error> {
    let mut loader = loader(with_ipv6, false);
    loader.map_max_entries("addresses", 1);
    verify(&mut load_object(&mut loader, Object::built_in())?, with_ipv6)
}

/// Returns a loader that sets the programs' global variables.
fn loader(has_ipv6: bool, logs_drops: bool) -> EbpfLoader<'static> {
    let mut loader = EbpfLoader::new();
    // The programs have no relocations against kernel types, so aya need not parse the kernel's BTF.
    loader
        .btf(None)
        .override_global(aya_log::LEVEL, if logs_drops { &(Level::Debug as u8) } else { &0 }, true)
        .override_global("HAS_IPV6", if has_ipv6 { &1_u8 } else { &0 }, true)
        .override_global("XFRM_LAYOUT", &KERNEL_LAYOUT.xfrm, true)
        .override_global("CHECKSUM_STATE_FIELD", &KERNEL_LAYOUT.checksum_state, true);
    loader
}

/// Creates the object's maps. Its programs are not yet given to the kernel.
fn load_object(loader: &mut EbpfLoader<'_>, object: Object<'_>) -> Result<Ebpf, Error> {
    let loaded = loader.load(&KERNEL_LAYOUT.link(object.elf)).context("create the maps");
    release_built_in_object();
    loaded
}

/// Returns the number of online CPUs, including any that the agent may not run on.
pub fn cpu_count() -> u32 {
    aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u32)
}

/// Returns the capacity of each map whose capacity depends on the settings and the number of CPUs.
fn map_sizes(Options { nat_entries, host_nat_entries, .. }: Options, cpus: u32) -> [(&'static str, u32); 12] {
    // Each CPU reserves up to 128 free entries of an LRU map (`LOCAL_FREE_TARGET` in kernel/bpf/bpf_lru_list.c). In a
    // small map, one CPU would evict live entries while other CPUs still have free entries.
    let lru = |min: u32, per_cpu: u32| min.max(cpus.saturating_mul(per_cpu));
    // `nat_slots` holds the key of each connection record, in pages of `SlotPage::SLOTS` keys. It has a spare key for
    // each CPU, since CPUs that add a key at the same moment may go past the NAT table's size.
    let pages = |entries: u32| (entries + cpus).div_ceil(SlotPage::SLOTS);
    [
        ("nat", nat_entries),
        ("host_nat", host_nat_entries),
        // A flow of the node has an entry in `nat_index` only if its source port had to be changed.
        ("nat_index", nat_entries + host_nat_entries.min(MAX_MOVED_HOST_FLOWS)),
        ("nat_slots", pages(nat_entries) + pages(host_nat_entries)),
        ("moved_ports", lru(4096, 256)),
        // Few connections need an entry, and a missing entry matters only for a connection to the node.
        ("policy_origins", nat_entries.div_ceil(5)),
        // While this map is full, only flows to Services and TCP connections take the direct path.
        ("stack_flows", (nat_entries / 9).max(MIN_STACK_FLOWS)),
        // kube-proxy serves the Services that do not fit.
        ("services", (nat_entries / 9).clamp(16_384, 65_536)),
        ("fragments", lru(8192, 256)),
        ("flows", lru(32_768, 512)),
        ("ipv6_flows", lru(24_576, 512)),
        ("recent_flows", lru(4096, 256)),
    ]
}

/// Creates and pins the maps that `pins` lacks.
pub(crate) fn create_maps(object: Object<'_>, pins: &Pins, options: Options) -> Result<Ebpf, Error> {
    pins.create()?;
    let mut loader = loader(options.ipv6, options.log_drops);
    for (name, entries) in map_sizes(options, cpu_count()) {
        loader.map_max_entries(name, entries);
    }
    for (name, ..) in MAPS {
        loader.map_pin_path(name, pins.path(name));
    }
    for (name, ..) in IPV6_MAPS {
        if options.ipv6 {
            loader.map_pin_path(name, pins.path(name));
        } else {
            loader.map_max_entries(name, 1);
        }
    }
    map_types::store(object.elf, pins)?;
    load_object(&mut loader, object)
}

/// Lets the kernel reclaim the pages of the built-in object file, which would add 5 MiB to the agent's RSS.
fn release_built_in_object() {
    // This is a multiple of every page size.
    const ALIGNMENT: usize = 1 << 16;
    let elf = Object::built_in().elf;
    let Some(pages) = elf.get(elf.as_ptr().align_offset(ALIGNMENT)..) else { return };
    // SAFETY: the range is within a constant of the executable, which the kernel reads again on the next access.
    unsafe {
        libc::madvise(
            pages.as_ptr().cast_mut().cast(),
            pages.len() / ALIGNMENT * ALIGNMENT,
            libc::MADV_DONTNEED,
        )
    };
}

/// Loads and pins the programs. The attached programs keep running until [`crate::programs`] replaces them, so a
/// failure here does not affect traffic.
pub(crate) fn load(object: Object<'_>, pins: &Pins, options: Options) -> Result<(), Error> {
    let mut ebpf = create_maps(object, pins, options)?;
    verify(&mut ebpf, options.ipv6)?;
    if options.ipv6 {
        let mut table: ProgramArray<_> = pins.open_as("ipv6_programs")?;
        for (index, name) in (0..).zip(IPV6_PROGRAMS) {
            let loaded = program(&mut ebpf, name)?.fd().context(format!("find {name}"))?;
            table.set(index, loaded, 0).context("write the map ipv6_programs")?;
        }
    }
    for name in program_names() {
        let program = program(&mut ebpf, name)?;
        pins::replace(&pins.program(name), |temporary_path| {
            program.pin(temporary_path).context(format!("pin {name}"))
        })?;
    }
    if options.log_drops {
        forward_log(&mut ebpf)?;
    }
    Ok(())
}

fn program_names() -> impl Iterator<Item = &'static str> {
    PROGRAMS.into_iter().flat_map(|kind| kind.names).chain([
        guard::PROGRAM,
        records::EDIT_PROGRAM,
        policy::NODE_PROGRAM,
    ])
}

fn verify(ebpf: &mut Ebpf, with_ipv6: bool) -> Result<(), Error> {
    for name in program_names().chain(IPV6_PROGRAMS.into_iter().filter(|_| with_ipv6)) {
        let loaded = match program(ebpf, name)? {
            Program::SchedClassifier(program) => program.load(),
            Program::Xdp(program) => program.load(),
            Program::SkLookup(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        match loaded {
            Err(ProgramError::LoadError { io_error, verifier_log }) => {
                // The log can run to megabytes, and gives the reason at its end, before any statistics.
                let log = verifier_log.to_string();
                let lines: Vec<_> = log.lines().filter(|line| !line.starts_with("subprog ")).collect();
                let end = &lines[lines.len().saturating_sub(12)..];
                // The verifier rejects a program with EACCES, which then says nothing about privileges.
                let errno = io_error.raw_os_error().map(Errno::from_raw);
                let errno = errno.filter(|errno| log.is_empty() || *errno == Errno::ENOMEM);
                let reason = format!("{io_error}\n{}", end.join("\n"));
                return Err(Error::failed(&format!("load {name}"), &reason, errno));
            }
            loaded => loaded.context(format!("load {name}"))?,
        }
    }
    Ok(())
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program, Error> {
    ebpf.program_mut(name).ok_or(std::io::Error::from(ErrorKind::NotFound)).context(format!("find {name}"))
}

fn forward_log(ebpf: &mut Ebpf) -> Result<(), Error> {
    let logger = EbpfLogger::init(ebpf).context("open the programs' log")?;
    // SAFETY: the logger owns its descriptor, and keeps the same one until it is dropped.
    let logger = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) };
    let mut logger = logger.map_err(std::io::Error::from).context("watch the programs' log")?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}
