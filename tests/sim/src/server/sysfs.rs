//! Writes plain files and links that imitate what the kernel and the ENA, EFA and NVIDIA drivers show of each node's
//! devices.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cloud::pci::{Accelerator, AcceleratorKind, Function};
use crate::cloud::{Cloud, Eni, Instance, PodResources, link_local, mac_bytes};
use crate::lab::Lab;
use crate::os::{ignore_not_found, write_atomically};

/// The files in an EFA's `hw_counters` folder.
const EFA_COUNTERS: [&str; 17] = [
    "impaired_remote_conn_events",
    "lifespan",
    "rdma_read_bytes",
    "rdma_read_wr_err",
    "rdma_read_wrs",
    "rdma_write_bytes",
    "rdma_write_wr_err",
    "rdma_write_wrs",
    "retrans_bytes",
    "retrans_pkts",
    "retrans_timeout_events",
    "rx_bytes",
    "rx_drops",
    "rx_pkts",
    "tx_bytes",
    "tx_pkts",
    "unresponsive_remote_events",
];

/// The ENA driver's counters for EC2's allowances.
const ENA_COUNTERS: [&str; 5] = [
    "bw_in_allowance_exceeded",
    "bw_out_allowance_exceeded",
    "conntrack_allowance_exceeded",
    "linklocal_allowance_exceeded",
    "pps_allowance_exceeded",
];

// The PCI vendor, device and class of each kind of function.
const ENA: [u32; 3] = [0x1d0f, 0xec20, 0x02_0000];
const EFA: [u32; 3] = [0x1d0f, 0xefa1, 0x02_0000];
const GPU: [u32; 3] = [0x10de, 0x20b0, 0x03_0200];
const NEURON: [u32; 3] = [0x1d0f, 0x7164, 0x08_8000];

pub struct Sysfs {
    lab: Lab,
    written: BTreeSet<Entry>,
}

/// One thing in the tree. Entries are created in this order, so that links come after the files that they lead to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Entry {
    Folder(PathBuf),
    File(PathBuf, String),
    /// A symbolic link and its target. The target is relative, so the tree can be mounted elsewhere.
    Link(PathBuf, PathBuf),
}

impl Sysfs {
    pub fn new(lab: &Lab) -> Self {
        Self { lab: lab.clone(), written: BTreeSet::new() }
    }

    /// Writes new entries and removes old ones. Other entries are left alone, so what a test wrote to them stays.
    pub fn sync(&mut self, cloud: &Cloud) -> Result<()> {
        let entries = cloud
            .instances
            .iter()
            .flat_map(|instance| Tree::of(&self.lab, cloud, instance).entries)
            .collect();
        let obsolete: Vec<_> = self.written.difference(&entries).collect();
        obsolete.into_iter().rev().try_for_each(Entry::remove)?;
        entries.difference(&self.written).try_for_each(Entry::create)?;
        self.written = entries;
        Ok(())
    }
}

impl Entry {
    fn path(&self) -> &Path {
        let (Self::Folder(path) | Self::File(path, _) | Self::Link(path, _)) = self;
        path
    }

    fn create(&self) -> Result<()> {
        match self {
            Self::Folder(path) => fs::create_dir_all(path),
            Self::File(path, value) => return write_atomically(path, &format!("{value}\n")),
            Self::Link(path, target) => {
                fs::create_dir_all(path.with_file_name("")).and_then(|()| symlink(target, path))
            }
        }
        .with_context(|| format!("cannot create {}", self.path().display()))
    }

    fn remove(&self) -> Result<()> {
        let removal = if let Self::Folder(path) = self {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(self.path())
        };
        ignore_not_found(removal).with_context(|| format!("cannot remove {}", self.path().display()))
    }
}

/// The entries of one node.
struct Tree {
    sysfs: PathBuf,
    drivers: PathBuf,
    entries: Vec<Entry>,
}

impl Tree {
    fn of(lab: &Lab, cloud: &Cloud, instance: &Instance) -> Self {
        let node = &instance.node;
        let faults = &cloud.faults;
        let mut tree = Self { sysfs: lab.sysfs(node), drivers: lab.drivers(node), entries: Vec::new() };
        tree.entries.push(Entry::Folder(tree.drivers.clone()));
        if faults.pod_resources != PodResources::Absent {
            tree.entries.push(Entry::Link(lab.pod_resources_socket(node), lab.pod_resources_listener(node)));
        }
        for (minor, accelerator) in instance.limits.accelerators().iter().enumerate() {
            tree.add_accelerator(accelerator, minor);
        }
        let roots = instance.limits.pcie_roots();
        for (eni, attachment) in cloud.attached_to(&instance.id) {
            let card = attachment.card;
            let Some(root) = roots.iter().find(|root| root.cards.contains(&card)) else { continue };
            if let Some(link) = eni.link() {
                tree.add_ena(&root.ena(card, attachment.device), &link);
            }
            if !eni.kind.has_efa() {
                continue;
            }
            tree.add_function(&root.efa(card), EFA);
            if faults.efa_driver {
                tree.entries.extend(
                    ["bus/pci/drivers/efa", "class/infiniband"]
                        .map(|path| Entry::Folder(tree.sysfs.join(path))),
                );
                if !faults.efa_missing.contains(&card) {
                    tree.add_rdma_device(&root.efa(card), eni, faults.efa_port_down.contains(&card));
                }
            }
        }
        tree
    }

    /// Adds a file below /sys.
    fn add_file(&mut self, path: String, value: impl ToString) {
        self.entries.push(Entry::File(self.sysfs.join(path), value.to_string()));
    }

    /// Adds a link. Both paths are relative to /sys.
    fn add_link(&mut self, path: String, target: &str) {
        let to_root = "../".repeat(path.matches('/').count());
        self.entries.push(Entry::Link(self.sysfs.join(path), (to_root + target).into()));
    }

    /// Returns the function's folder, relative to /sys.
    fn add_function(&mut self, function: &Function, [vendor, device, class]: [u32; 3]) -> String {
        let folder = format!("devices/{}", function.path);
        self.entries.push(Entry::Folder(self.sysfs.join(&folder)));
        self.add_file(format!("{folder}/vendor"), format!("{vendor:#06x}"));
        self.add_file(format!("{folder}/device"), format!("{device:#06x}"));
        self.add_file(format!("{folder}/class"), format!("{class:#08x}"));
        self.add_file(format!("{folder}/numa_node"), function.numa_node.map_or(-1, i64::from));
        self.add_link(format!("bus/pci/devices/{}", function.address), &folder);
        folder
    }

    /// Binds a driver to a function, and adds the device that the driver makes. Returns that device's folder.
    fn add_device(&mut self, function: &Function, driver: &str, class: &str, name: &str) -> String {
        let parent = format!("devices/{}", function.path);
        let folder = format!("{parent}/{class}/{name}");
        self.entries.push(Entry::Folder(self.sysfs.join(&folder)));
        self.add_link(format!("bus/pci/drivers/{driver}/{}", function.address), &parent);
        self.add_link(format!("{folder}/device"), &parent);
        self.add_link(format!("class/{class}/{name}"), &folder);
        folder
    }

    fn add_accelerator(&mut self, Accelerator { kind, function, uuid, .. }: &Accelerator, minor: usize) {
        self.add_function(function, if *kind == AcceleratorKind::Gpu { GPU } else { NEURON });
        if *kind == AcceleratorKind::Gpu {
            let address = &function.address;
            let information =
                format!("GPU UUID: \t {uuid}\nBus Location: \t {address}\nDevice Minor: \t {minor}");
            self.entries.push(Entry::File(
                self.drivers.join(format!("nvidia/gpus/{address}/information")),
                information,
            ));
        }
    }

    fn add_ena(&mut self, function: &Function, link: &str) {
        self.add_function(function, ENA);
        self.add_device(function, "ena", "net", link);
        let counters = self.drivers.join("ena").join(link);
        self.entries.extend(ENA_COUNTERS.map(|name| Entry::File(counters.join(name), "0".into())));
        self.entries.push(Entry::Folder(counters));
    }

    fn add_rdma_device(&mut self, function: &Function, eni: &Eni, is_port_down: bool) {
        let port = self.add_device(function, "efa", "infiniband", &function.rdma_name) + "/ports/1";
        let gid = link_local(mac_bytes(&eni.mac));
        self.add_file(format!("{port}/gids/0"), gid.segments().map(|part| format!("{part:04x}")).join(":"));
        self.add_file(format!("{port}/state"), if is_port_down { "1: DOWN" } else { "4: ACTIVE" });
        for name in EFA_COUNTERS {
            // `lifespan` is not a counter. It is the number of milliseconds for which the kernel caches the counters.
            self.add_file(format!("{port}/hw_counters/{name}"), if name == "lifespan" { 12 } else { 0 });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_is_made_from_the_mac() {
        assert_eq!(link_local(mac_bytes("12:0b:f5:02:e2:b0")).to_string(), "fe80::100b:f5ff:fe02:e2b0");
    }
}
