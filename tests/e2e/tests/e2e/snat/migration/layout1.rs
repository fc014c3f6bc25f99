//! The pinned maps of layout 1. bpftool cannot give a map the BTF by which its entries are converted, so the types
//! of the converted maps are written out here. They must never change.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use eniac_e2e::bpf::bpf;
use eniac_e2e::{Host, Lab};

const LAYOUTS: &str = include_str!("../../../../fixtures/maps-v1.txt");
const FOLDER: &str = "/sys/fs/bpf/eniac/v1";
/// These maps have different contents in layout 4.
const CHANGED: &[&str] = &[
    "cache_counts",
    "config",
    "drops",
    "egress_meters",
    "flows",
    "fragments",
    "host_nat",
    "ingress_meters",
    "nat",
    "nat_index",
    "nat_load",
    "vlan_routers",
];

// Values of the kernel's `enum bpf_map_type`.
const HASH: u32 = 1;
const ARRAY: u32 = 2;
const PERCPU_HASH: u32 = 5;

pub struct Layout1(Host);

impl Layout1 {
    /// Replaces the node's pinned maps by those of layout 1. The tcx links and the maps that both layouts share are
    /// kept. The programs that run do not see the new maps.
    pub fn in_place_of_current(lab: &Lab) -> Self {
        let node = lab.node();
        let layouts = || LAYOUTS.lines().map(|line| line.split_once(' ').unwrap());
        let kept: Vec<_> = layouts().map(|it| it.0).filter(|name| !CHANGED.contains(name)).collect();
        node.run(&format!(
            "cd /sys/fs/bpf/eniac; mv v8 v1; rm current; ln -s v1 current; cd v1
             for pin in *; do [ -d $pin ] || case $pin in {}|families|ipv6_programs) ;; *) rm $pin;; esac; done",
            kept.join("|")
        ));
        let (btf, types) = load_types();
        for (name, layout) in layouts() {
            let (kind, key_and_value) = match name {
                "nat" | "host_nat" => (HASH, types.nat),
                "nat_index" => (HASH, types.nat_index),
                "drops" => (PERCPU_HASH, types.drops),
                "egress_meters" | "ingress_meters" => (ARRAY, types.meters),
                "vlan_routers" => (ARRAY, types.vlan_routers),
                _ => {
                    node.run(&format!(
                        "cd {FOLDER}; [ -e {name} ] || bpftool map create $PWD/{name} {layout} name {name}"
                    ));
                    continue;
                }
            };
            let numbers: Vec<u32> = layout.split(' ').filter_map(|word| word.parse().ok()).collect();
            let map = create_map(kind, &numbers, &btf, key_and_value);
            let about =
                std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", map.as_raw_fd())).unwrap();
            let id = about.lines().find_map(|line| line.strip_prefix("map_id:")).unwrap();
            node.run(&format!("bpftool map pin id {id} {FOLDER}/{name}"));
        }
        Self(node)
    }

    pub fn put(&self, map: &str, key: &[u8], value: &[u8]) {
        let [key, value] =
            [key, value].map(|bytes| bytes.iter().map(|byte| format!(" {byte}")).collect::<String>());
        self.0.run(&format!("bpftool map update pinned {FOLDER}/{map} key{key} value{value}"));
    }
}

fn address(endpoint: SocketAddr) -> [u8; 16] {
    match endpoint.ip() {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// An address and a port, encoded as in layout 1.
pub fn endpoint(endpoint: SocketAddr) -> Vec<u8> {
    [&address(endpoint)[..], &endpoint.port().to_ne_bytes()].concat()
}

/// A key of the NAT tables, encoded as in layout 1.
pub fn flow(protocol: u32, local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let ports = [local, remote].map(|end| end.port().to_ne_bytes()).concat();
    [&protocol.to_ne_bytes()[..], &address(local), &address(remote), &ports].concat()
}

/// The BTF ids of each map's key and value.
struct Types {
    nat: [u32; 2],
    nat_index: [u32; 2],
    drops: [u32; 2],
    meters: [u32; 2],
    vlan_routers: [u32; 2],
}

/// Returns the loaded BTF, and the ids of its types.
fn load_types() -> (OwnedFd, Types) {
    let mut btf = Btf { types: Vec::new(), names: vec![0], count: 0 };
    let [u8, u16, u32, u64] = [1, 2, 4, 8].map(|size| btf.add(Btf::INT, 0, size, &[8 * size]));
    let [two, four, six, twelve] = [2, 4, 6, 12].map(|count| btf.add(Btf::ARRAY, 0, 0, &[u8, u32, count]));
    let address = btf.structure(16, &[("ipv6_head", twelve, 0), ("ipv4", four, 12)]);
    let protocol = btf.enumeration(4, &[("Icmp", 1), ("Tcp", 6), ("Udp", 17)]);
    let states = ["Opening", "Established", "ClosedInside", "ClosedOutside", "Closed", "Reset"];
    let state = btf.enumeration(2, &states.into_iter().zip(0..).collect::<Vec<_>>());
    let [flow, mapping, outside] = [
        btf.structure(
            40,
            &[
                ("protocol", protocol, 0),
                ("local", address, 4),
                ("remote", address, 20),
                ("local_port", u16, 36),
                ("remote_port", u16, 38),
            ],
        ),
        btf.structure(
            28,
            &[
                ("inside", address, 0),
                ("inside_port", u16, 16),
                ("state", state, 18),
                ("last_seen", u32, 20),
                ("acked", u32, 24),
            ],
        ),
        btf.structure(20, &[("local", address, 0), ("local_port", u16, 16), ("_pad", two, 18)]),
    ];
    let reason = btf.enumeration(4, &[("NoPod", 1), ("EniDown", 2), ("NatTableFull", 3)]);
    let padding = btf.add(Btf::ARRAY, 0, 0, &[u64, u32, 6]);
    let meter = btf.structure(64, &[("busy_until_ns", u64, 0), ("dropped", u64, 8), ("_pad", padding, 16)]);
    let gateway = btf.structure(12, &[("mac", six, 0), ("branch_mac", six, 6)]);
    let types = Types {
        nat: [flow, mapping],
        nat_index: [flow, outside],
        drops: [reason, u64],
        meters: [u32, meter],
        vlan_routers: [u32, gateway],
    };
    (btf.load(), types)
}

struct Btf {
    types: Vec<u32>,
    names: Vec<u8>,
    count: u32,
}

impl Btf {
    const INT: u32 = 1;
    const ARRAY: u32 = 3;
    const STRUCT: u32 = 4;
    const ENUM: u32 = 6;

    /// Adds a type without a name, and returns its id.
    fn add(&mut self, kind: u32, members: usize, size: u32, details: &[u32]) -> u32 {
        self.types.extend([0, kind << 24 | members as u32, size].iter().chain(details));
        self.count += 1;
        self.count
    }

    fn name(&mut self, name: &str) -> u32 {
        let offset = self.names.len() as u32;
        self.names.extend(name.bytes().chain([0]));
        offset
    }

    /// A field is its name, its type and its offset in bytes.
    fn structure(&mut self, size: u32, fields: &[(&str, u32, u32)]) -> u32 {
        let details: Vec<_> =
            fields.iter().flat_map(|(name, id, at)| [self.name(name), *id, 8 * at]).collect();
        self.add(Self::STRUCT, fields.len(), size, &details)
    }

    fn enumeration(&mut self, size: u32, variants: &[(&str, u32)]) -> u32 {
        let details: Vec<_> = variants.iter().flat_map(|(name, number)| [self.name(name), *number]).collect();
        self.add(Self::ENUM, variants.len(), size, &details)
    }

    fn load(self) -> OwnedFd {
        const BPF_BTF_LOAD: i32 = 18;
        const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
        let length = 4 * self.types.len() as u32;
        let header = [MAGIC_AND_VERSION, 24, 0, length, length, self.names.len() as u32];
        let words = header.iter().chain(&self.types).flat_map(|word| word.to_ne_bytes());
        let data: Vec<u8> = words.chain(self.names).collect();
        // SAFETY: the command takes a pointer to the data, one to a log, and the data's length. Nothing else
        // owns the descriptor that it returns.
        unsafe {
            OwnedFd::from_raw_fd(
                bpf(BPF_BTF_LOAD, &mut [data.as_ptr() as u64, 0, data.len() as u64]).unwrap(),
            )
        }
    }
}

/// `numbers` are the sizes of key and value, the entries and the flags.
fn create_map(kind: u32, numbers: &[u32], btf: &OwnedFd, [key, value]: [u32; 2]) -> OwnedFd {
    const BPF_MAP_CREATE: i32 = 0;
    let mut arguments = [&[kind], numbers, &[0; 7], &[btf.as_raw_fd() as u32, key, value]].concat();
    // SAFETY: these arguments hold no pointer, and nothing else owns the new descriptor.
    unsafe { OwnedFd::from_raw_fd(bpf(BPF_MAP_CREATE, &mut arguments[..]).unwrap()) }
}
