//! Loading the programs, over the pinned maps of an earlier run if there was one.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use aya::maps::{MapData, MapInfo, ProgramArray};
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use aya_log::{EbpfLogger, Level};
use eniac_common::{
    Address, CacheControl, Card, Config, Crossing, Direct, DroppedFlow, Eni, Families, Flow, Fragment,
    FragmentKey, LAYOUT_VERSION, Lanes, LinkKind, Mapping, Meter, OnceCached, Outside, OwnedAddress, Pod,
    Shortcut, Tally, Timeouts, VlanRouter, YoungFlow,
};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::attach::Programs;
use crate::error::{Doing, Error};
use crate::maps::typed;
use crate::{AttachMode, guard};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/eniac.o"));

const HAS_IPV6: &str = "HAS_IPV6";
const BPFFS: &str = "/sys/fs/bpf";
/// Where the links of the programs on ENIs are pinned.
pub(crate) const ENI_LINKS: &str = "links";
const PROGRAMS: [Programs; 2] = [Programs::OF_ENIS, Programs::OF_PODS];
/// In the order of `ipv6_programs`, by which the others hand them their packets.
const IPV6_PROGRAMS: [&str; 4] = ["from_eni_ipv6", "to_eni_ipv6", "from_pod_ipv6", "to_pod_ipv6"];

/// Each pinned map, with the sizes of its key and value.
const MAPS: [(&str, usize, usize); 30] = [
    layout::<u32, Config>("config"),
    layout::<u32, Families>("families"),
    layout::<u32, u32>("ipv6_programs"),
    layout::<u32, Card>("cards"),
    layout::<u32, Meter>("egress_meters"),
    layout::<u32, Meter>("ingress_meters"),
    layout::<u32, Eni>("enis"),
    layout::<Address, OwnedAddress>("addresses"),
    layout::<Address, Pod>("pods"),
    layout::<u32, Address>("strict_links"),
    layout::<u32, VlanRouter>("vlan_routers"),
    layout::<(u32, Address), Direct>("direct"),
    layout::<(u32, Address), u32>("striped"),
    layout::<u32, Lanes>("lanes"),
    layout::<Flow, Mapping>("nat"),
    layout::<Flow, Mapping>("host_nat"),
    layout::<Flow, Outside>("nat_index"),
    layout::<Flow, u32>("inbound"),
    layout::<FragmentKey, Fragment>("fragments"),
    layout::<Crossing, Shortcut>("flows"),
    layout::<Flow, YoungFlow>("young_flows"),
    layout::<Flow, OnceCached>("once_cached"),
    layout::<(), ()>("resets"),
    layout::<u32, CacheControl>("cache_control"),
    layout::<u32, LinkKind>("cache_links"),
    layout::<u32, u64>("cache_counts"),
    layout::<u32, u64>("drops"),
    layout::<u32, u64>("events"),
    layout::<u32, u64>("monitored_until"),
    layout::<DroppedFlow, Tally>("dropped_flows"),
];

/// Pinned only on a node that has had IPv6 since it booted.
const IPV6_MAPS: [(&str, usize, usize); 2] =
    [layout::<Crossing<Address>, Shortcut<Address>>("ipv6_flows"), layout::<u32, Address>("ipv6_links")];

const fn layout<K, V>(name: &str) -> (&str, usize, usize) {
    (name, size_of::<K>(), size_of::<V>())
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub attach: AttachMode,
    /// The tables' sizes apply when they are first made; pinned ones keep theirs.
    pub nat_entries: u32,
    pub host_nat_entries: u32,
    pub nat_timeouts: Timeouts,
    pub log_drops: bool,
    pub ipv6: bool,
}

/// `/sys/fs/bpf/eniac/vN`, and the `current` link beside it.
#[derive(Clone)]
pub(crate) struct Pins(PathBuf);

impl Pins {
    pub fn root() -> PathBuf {
        Path::new(BPFFS).join("eniac")
    }

    /// Refuses pins that another layout's release is using, since it cannot read them.
    pub fn of_this_release() -> Result<Self, Error> {
        let pins = Self(Self::root().join(format!("v{LAYOUT_VERSION}")));
        match fs::canonicalize(Self::root().join("current")) {
            Ok(other) if other != pins.0 => Err(Error::OtherRelease(other)),
            _ => Ok(pins),
        }
    }

    pub fn create() -> Result<Self, Error> {
        require_bpffs()?;
        let pins = Self(Self::root().join(format!("v{LAYOUT_VERSION}")));
        for folder in PROGRAMS.iter().map(|kind| pins.path(kind.folder)).chain([pins.programs()]) {
            fs::create_dir_all(&folder).doing(format!("create {}", folder.display()))?;
        }
        Ok(pins)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// The pin of the link that holds `program` on a device.
    pub fn link(&self, folder: &str, index: u32, program: &str) -> PathBuf {
        self.path(folder).join(format!("{index}-{program}"))
    }

    pub fn programs(&self) -> PathBuf {
        self.0.join("programs")
    }

    pub fn open(&self, map: &str) -> Result<MapData, Error> {
        MapData::from_pin(self.0.join(map)).doing(format!("open the map {map}"))
    }

    /// Whether these maps have been in use since an earlier start.
    pub fn are_current(&self) -> bool {
        fs::canonicalize(self.0.with_file_name("current")).is_ok_and(|target| target == self.0)
    }

    pub fn have_ipv6(&self) -> bool {
        self.path(IPV6_MAPS[0].0).exists()
    }

    pub fn make_current(&self) -> Result<(), Error> {
        let link = |draft: &Path| {
            std::os::unix::fs::symlink(format!("v{LAYOUT_VERSION}"), draft).doing("link `current`")
        };
        replace(&self.0.with_file_name("current"), link)
    }
}

fn require_bpffs() -> Result<(), Error> {
    match statfs(BPFFS).is_ok_and(|mount| mount.filesystem_type() == BPF_FS_MAGIC) {
        true => Ok(()),
        false => Err(Error::NoBpffs(BPFFS.into())),
    }
}

/// Whether an agent of this release could pin its maps. It changes nothing.
pub fn check_pins() -> Result<(), Error> {
    require_bpffs()?;
    let pins = Pins::of_this_release()?;
    MAPS.iter().chain(&IPV6_MAPS).try_for_each(|map| check_pin(&pins, *map).map(drop))
}

/// aya would reuse whatever is pinned there.
fn check_pin(pins: &Pins, (name, key, value): (&str, usize, usize)) -> Result<PathBuf, Error> {
    let path = pins.path(name);
    if !path.exists() {
        return Ok(path);
    }
    match MapInfo::from_pin(&path) {
        Ok(map) if (map.key_size() as usize, map.value_size() as usize) == (key, value) => Ok(path),
        _ => Err(Error::ForeignPin(path)),
    }
}

/// Whether the kernel takes the programs. They get small maps of their own, and are gone when this returns.
pub fn try_programs(with_ipv6: bool) -> Result<(), Error> {
    let (mut loader, has_ipv6) = (EbpfLoader::new(), u8::from(with_ipv6));
    loader.btf(None).override_global(HAS_IPV6, &has_ipv6, true);
    for name in ["addresses", "inbound", "fragments", "flows", "ipv6_flows", "young_flows", "once_cached"] {
        loader.map_max_entries(name, 1);
    }
    verify(&mut loader.load(OBJECT).doing("create the maps")?, with_ipv6)
}

/// Makes an entry under another name and renames it, so that `path` is never missing.
fn replace(path: &Path, make: impl FnOnce(&Path) -> Result<(), Error>) -> Result<(), Error> {
    // bpffs allows no dot in a name.
    let draft = path.with_file_name("draft");
    remove_pin(&draft)?;
    make(&draft)?;
    fs::rename(&draft, path).doing(format!("replace {}", path.display()))
}

pub(crate) fn remove_pin(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.doing(format!("remove {}", path.display())),
    }
}

/// Whatever is attached keeps running until [`crate::attach`] swaps these in, so a failure here harms nothing.
pub(crate) fn load(pins: &Pins, options: Options) -> Result<(), Error> {
    // Pods that have it may still run.
    let with_ipv6 = options.ipv6 || pins.have_ipv6();
    let has_ipv6 = u8::from(with_ipv6);
    let level = if options.log_drops { Level::Debug as u8 } else { 0 };
    let mut loader = EbpfLoader::new();
    // The programs use no kernel types, so the kernel's own BTF is not needed.
    loader
        .btf(None)
        .override_global(aya_log::LEVEL, &level, true)
        .override_global(HAS_IPV6, &has_ipv6, true)
        .map_max_entries("nat", options.nat_entries)
        .map_max_entries("host_nat", options.host_nat_entries)
        .map_max_entries("nat_index", options.nat_entries.saturating_add(options.host_nat_entries));
    for map in MAPS {
        loader.map_pin_path(map.0, check_pin(pins, map)?);
    }
    for map in IPV6_MAPS {
        match with_ipv6 {
            true => loader.map_pin_path(map.0, check_pin(pins, map)?),
            false => loader.map_max_entries(map.0, 1),
        };
    }
    let mut ebpf = loader.load(OBJECT).doing("create the maps")?;
    verify(&mut ebpf, with_ipv6)?;
    if with_ipv6 {
        let mut table: ProgramArray<_> = typed(pins, "ipv6_programs")?;
        for (index, name) in (0..).zip(IPV6_PROGRAMS) {
            let loaded = program(&mut ebpf, name)?.fd().doing(format!("find {name}"))?;
            table.set(index, loaded, 0).doing("write the map ipv6_programs")?;
        }
    }
    for name in program_names() {
        let program = program(&mut ebpf, name)?;
        replace(&pins.programs().join(name), |draft| program.pin(draft).doing(format!("pin {name}")))?;
    }
    if options.log_drops {
        forward_log(&mut ebpf)?;
    }
    Ok(())
}

fn program_names() -> impl Iterator<Item = &'static str> {
    PROGRAMS.into_iter().flat_map(|kind| kind.names).chain([guard::PROGRAM])
}

fn verify(ebpf: &mut Ebpf, with_ipv6: bool) -> Result<(), Error> {
    for name in program_names().chain(IPV6_PROGRAMS.into_iter().filter(|_| with_ipv6)) {
        let loaded = match program(ebpf, name)? {
            Program::SchedClassifier(program) => program.load(),
            Program::Xdp(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        match loaded {
            Err(ProgramError::LoadError { io_error, verifier_log }) => {
                // The log can run to megabytes, and gives the reason at its end.
                let log = verifier_log.to_string();
                let end: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(12)).collect();
                return Err(Error::Failed {
                    action: format!("load {name}"),
                    reason: format!("{io_error}\n{}", end.join("\n")),
                });
            }
            loaded => loaded.doing(format!("load {name}"))?,
        }
    }
    Ok(())
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program, Error> {
    ebpf.program_mut(name).ok_or(std::io::Error::from(ErrorKind::NotFound)).doing(format!("find {name}"))
}

fn forward_log(ebpf: &mut Ebpf) -> Result<(), Error> {
    let logger = EbpfLogger::init(ebpf).doing("open the programs' log")?;
    // SAFETY: the logger owns its descriptor, and keeps the same one until it is dropped.
    let logger = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) };
    let mut logger = logger.map_err(std::io::Error::from).doing("watch the programs' log")?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}
