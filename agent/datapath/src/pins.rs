//! The folders under `/sys/fs/bpf/eniac` in which the maps, programs and BPF links are pinned.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use aya::maps::{Map, MapData, MapError, MapInfo};
use eniac_common::{
    Address, CacheControl, CacheCounts, Card, Config, Connection, CpuTraffic, Decision, DestinationClass,
    Direct, DirectControl, DropStats, DroppedFlow, Eni, Exception, Families, Flow, FlowAction, FlowKey,
    Fragment, FragmentKey, HotFlow, IpsecControl, IpsecPolicy, LAYOUT_VERSION, Lanes, LinkHeader, LinkKind,
    Meter, NatLoad, Outside, OwnedAddress, PeerKey, Pod, PolicyControl, PolicyLink, PolicyPod, PolicyQuery,
    RuleKey, RuleName, ServiceKey, ServicePage, SlotPage, StackFlow, TeamDestination, TrafficCounts,
    TrafficKey, VlanGateway,
};
use eniac_linux::{Context, Error};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

const BPFFS: &str = "/sys/fs/bpf";
const CURRENT: &str = "current";
/// The temporary name of a pin that is about to replace another. bpffs does not allow a dot in a name (`bpf_lookup` in
/// kernel/bpf/inode.c).
const DRAFT_NAME: &str = "draft";
/// The folders of the BPF links that attach the programs to ENIs and to veths.
pub(crate) const ENI_LINKS: &str = "links";
pub(crate) const POD_LINKS: &str = "pod_links";
/// The folder of the BPF links that attach network policy's programs to the socket lookup and third-party links.
pub(crate) const NODE_LINKS: &str = "node_links";
pub(crate) const PROGRAMS: &str = "programs";

/// Each pinned map, with the sizes of its key and value.
pub(crate) const MAPS: [(&str, usize, usize); 59] = [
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
    layout::<u32, VlanGateway>("vlan_routers"),
    layout::<(u32, Address), Direct>("direct"),
    layout::<(u32, Address), u32>("striped"),
    layout::<(u32, TeamDestination), u32>("team_snat"),
    layout::<u32, Lanes>("lanes"),
    layout::<Flow, Connection>("nat"),
    layout::<Flow, Connection>("host_nat"),
    layout::<Flow, Outside>("nat_index"),
    layout::<u32, SlotPage>("nat_slots"),
    layout::<u32, u32>("nat_slot_counts"),
    layout::<Address, i64>("nat_shares"),
    layout::<u32, NatLoad>("nat_load"),
    layout::<u32, u64>("nat_paused_until"),
    layout::<Flow, Flow>("moved_ports"),
    layout::<u32, IpsecControl>("ipsec_control"),
    layout::<u32, IpsecPolicy>("ipsec_policies"),
    layout::<FragmentKey, Fragment>("fragments"),
    layout::<FlowKey, FlowAction>("flows"),
    layout::<u32, HotFlow>("hot_flows"),
    layout::<(), ()>("cache_requests"),
    layout::<u32, CacheControl>("cache_control"),
    layout::<u32, LinkKind>("cache_links"),
    layout::<u32, CacheCounts>("cache_counts"),
    layout::<u32, DirectControl>("direct_control"),
    layout::<u32, Exception>("direct_exceptions"),
    layout::<(), ()>("direct_requests"),
    layout::<Address, u32>("kube_proxy_addresses"),
    layout::<ServiceKey, ServicePage>("services"),
    layout::<Flow, StackFlow>("stack_flows"),
    layout::<u32, u32>("stack_flows_incomplete_until"),
    layout::<u32, PolicyControl>("policy_control"),
    layout::<u32, PolicyLink>("policy_links"),
    layout::<u32, LinkHeader>("third_party_links"),
    layout::<Address, PolicyPod>("policy_pods"),
    layout::<(u32, PeerKey), u32>("policy_peers"),
    layout::<(u32, RuleKey), Decision>("policy_rules"),
    layout::<u32, RuleName>("policy_names"),
    layout::<Flow, PolicyQuery>("policy_origins"),
    layout::<u32, u64>("drops"),
    layout::<u32, u64>("events"),
    layout::<u32, u64>("monitored_until"),
    layout::<DroppedFlow, DropStats>("dropped_flows"),
    layout::<Address, u32>("veth_indexes"),
    layout::<u32, Address>("veth_pods"),
    layout::<(u32, Address), DestinationClass>("destination_classes"),
    layout::<u32, CpuTraffic>("cpu_traffic"),
    layout::<TrafficKey, TrafficCounts>("pod_traffic"),
    layout::<u64, u32>("recent_flows"),
    layout::<u32, u32>("flow_log"),
];

/// The maps that are pinned only on a node that has had IPv6 since it booted.
pub(crate) const IPV6_MAPS: [(&str, usize, usize); 3] = [
    layout::<FlowKey<Address>, FlowAction<Address>>("ipv6_flows"),
    layout::<u32, HotFlow<Address>>("ipv6_hot_flows"),
    layout::<u32, Address>("ipv6_links"),
];

const fn layout<K, V>(name: &str) -> (&str, usize, usize) {
    (name, size_of::<K>(), size_of::<V>())
}

/// A folder in `/sys/fs/bpf/eniac`. The folder in use is `vN`, and the symbolic link `current` points to it.
#[derive(Clone, PartialEq)]
pub(crate) struct Pins(PathBuf);

impl Pins {
    pub fn root() -> PathBuf {
        Path::new(BPFFS).join("eniac")
    }

    pub fn of_layout(version: u32) -> Self {
        Self(Self::root().join(format!("v{version}")))
    }

    pub fn current() -> Option<Self> {
        let name = fs::read_link(Self::root().join(CURRENT)).ok()?;
        Some(Self(Self::root().join(name))).filter(|pins| pins.0.exists())
    }

    /// Fails if the pins in use have another map layout, since this release cannot read them.
    pub fn of_this_release() -> Result<Self, Error> {
        let pins = Self::of_layout(LAYOUT_VERSION);
        match Self::current() {
            Some(other) if other != pins => Err(Error::new(
                format!("the maps at {} are those of another release", other.0.display()),
                "Use the `eniac` of the release that ran last.",
            )),
            _ => Ok(pins),
        }
    }

    /// The folder in which an upgrade is prepared. No program in it is attached, so it can be removed at any time.
    pub fn draft() -> Self {
        Self(Self::root().join("next"))
    }

    /// Removes the temporary pin and the [`Self::draft`] folder, which an interrupted start of the agent may have left.
    pub fn discard_drafts() -> Result<(), Error> {
        remove_pin(&Self::root().join(DRAFT_NAME))?;
        Self::draft().remove()
    }

    /// Renames the [`Self::draft`] folder to the first unused `passingN` before its programs are attached, so that the
    /// agent's next start does not discard it. An earlier start may have left other `passingN` folders.
    pub fn rename_to_unused(self) -> Result<Self, Error> {
        let mut names = (0..u32::MAX).map(|number| Self::root().join(format!("passing{number}")));
        let renamed = Self(names.find(|folder| !folder.exists()).unwrap_or_default());
        self.rename_to(&renamed).map(|()| renamed)
    }

    /// Returns all the other folders in `/sys/fs/bpf/eniac`.
    pub fn others(&self) -> Vec<Self> {
        let entries = fs::read_dir(Self::root()).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| Self(entry.path())).filter(|other| other != self).collect()
    }

    pub fn create(&self) -> Result<(), Error> {
        require_bpffs()?;
        for folder in [ENI_LINKS, POD_LINKS, NODE_LINKS, PROGRAMS].map(|name| self.path(name)) {
            fs::create_dir_all(&folder).context(format!("create {}", folder.display()))?;
        }
        Ok(())
    }

    pub fn remove(self) -> Result<(), Error> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.context(format!("remove {}", self.0.display())),
        }
    }

    /// Renames this folder to `other` atomically. If `other` exists, the two folders exchange their names.
    pub fn rename_to(&self, other: &Self) -> Result<(), Error> {
        let flags = if other.0.exists() { RenameFlags::RENAME_EXCHANGE } else { RenameFlags::empty() };
        renameat2(AT_FDCWD, &self.0, AT_FDCWD, &other.0, flags)
            .context(format!("replace {}", other.0.display()))
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Lists the pins in a subfolder, or with `""` in the folder itself. The paths are relative to this folder.
    pub fn list(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let pins = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        pins.map(|entry| Path::new(folder).join(entry.file_name())).collect()
    }

    /// Returns the pin of the BPF link that attaches `program` to the device with the ifindex `index`.
    pub fn link(&self, folder: &str, index: u32, program: &str) -> PathBuf {
        self.path(folder).join(format!("{index}-{program}"))
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.path(PROGRAMS).join(name)
    }

    pub fn open(&self, map: &str) -> Result<MapData, Error> {
        MapData::from_pin(self.0.join(map)).context(format!("open the map {map}"))
    }

    /// Whether the symbolic link `current` points to this folder, which means that a start of the agent has put these
    /// maps into use.
    pub fn are_current(&self) -> bool {
        Self::current().as_ref() == Some(self)
    }

    /// Opens a map as one of aya's typed maps.
    pub fn open_as<T: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<T, Error> {
        Map::from_map_data(self.open(name)?).and_then(T::try_from).context(format!("open the map {name}"))
    }

    pub fn have_ipv6(&self) -> bool {
        self.path(IPV6_MAPS[0].0).exists()
    }

    pub fn make_current(&self) -> Result<(), Error> {
        let name = self.0.file_name().unwrap_or_default();
        let link = |draft: &Path| std::os::unix::fs::symlink(name, draft).context("link `current`");
        replace(&Self::root().join(CURRENT), link)
    }
}

/// Returns the ifindex in the name of a BPF link's pin.
pub(crate) fn device_of(pin: &Path) -> Option<u32> {
    pin.file_name()?.to_str()?.split('-').next()?.parse().ok()
}

fn require_bpffs() -> Result<(), Error> {
    if statfs(BPFFS).is_ok_and(|mount| mount.filesystem_type() == BPF_FS_MAGIC) {
        return Ok(());
    }
    Err(Error::new(
        format!("{BPFFS} is not a BPF file system"),
        format!(
            "Run `mount -t bpf bpf {BPFFS}` on the node. In a container, mount the node's {BPFFS} at the same path."
        ),
    ))
}

pub(crate) fn wrong_layout(pin: &Path) -> Error {
    Error::new(
        format!("the map pinned at {} is not of the layout that its folder is named for", pin.display()),
        "Remove that pin. If it is a NAT table, translated connections will break.",
    )
}

/// Checks that an agent of this release could pin its maps. This changes nothing.
pub fn check_pins() -> Result<(), Error> {
    require_bpffs()?;
    // Maps of another layout will be converted, so they need no check.
    let Ok(pins) = Pins::of_this_release() else { return Ok(()) };
    for (name, key, value) in MAPS.into_iter().chain(IPV6_MAPS) {
        let path = pins.path(name);
        let fits = |map: MapInfo| (map.key_size() as usize, map.value_size() as usize) == (key, value);
        // aya would reuse whatever is pinned there.
        if path.exists() && !MapInfo::from_pin(&path).is_ok_and(fits) {
            return Err(wrong_layout(&path));
        }
    }
    Ok(())
}

/// Creates a pin or symbolic link under a temporary name and renames it, so that `path` is never missing.
pub(crate) fn replace(path: &Path, make: impl FnOnce(&Path) -> Result<(), Error>) -> Result<(), Error> {
    let draft = path.with_file_name(DRAFT_NAME);
    remove_pin(&draft)?;
    make(&draft)?;
    fs::rename(&draft, path).context(format!("replace {}", path.display()))
}

pub(crate) fn remove_pin(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.context(format!("remove {}", path.display())),
    }
}
