//! Reads the accelerators, EFAs and ENAs from sysfs, with the PCIe root and the NUMA node of each.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use eniac_model::Mac;
use eniac_model::hardware::{
    Accelerator, AcceleratorKind, Counters, Devices, EfaDevice, EfaDriver, Location, NumaNode, PciAddress,
    PciDevice, PcieRoot,
};

use super::files::{counters, entries, read};

// The PCI vendors.
const AMAZON: u32 = 0x1d0f;
const AMD: u32 = 0x1002;
const NVIDIA: u32 = 0x10de;
/// The PCI base class of display controllers, which covers GPUs without a display too. An NVSwitch is a bridge.
const DISPLAY_CLASS: u32 = 0x03;
/// The device ids of Inferentia and Trainium chips (`neuron_pci.c` in aws-neuron/aws-neuron-driver).
const NEURON_DEVICES: [u32; 7] = [0x7064, 0x7065, 0x7066, 0x7067, 0x7164, 0x7264, 0x7364];

/// Where sysfs is mounted.
#[derive(Clone, Debug)]
pub struct Sysfs(pub PathBuf);

impl Sysfs {
    pub fn devices(&self) -> Devices {
        let functions = entries(&self.0.join("bus/pci/devices"));
        let mut accelerators: Vec<_> = functions.filter_map(|(_, path)| accelerator(&path)).collect();
        accelerators.sort_by(|a, b| a.pci.address.cmp(&b.pci.address));
        Devices { accelerators, efas: self.efa_devices(), efa_driver: self.efa_driver() }
    }

    /// Only the MAC links an EFA device to a card, because a device's name comes from the PCI bus.
    fn efa_devices(&self) -> BTreeMap<Mac, EfaDevice> {
        let device = |(name, path): (String, PathBuf)| {
            let mac = mac_in(read(&path.join("ports/1/gids/0"))?)?;
            // The file holds a number and a name, such as `4: ACTIVE`.
            let is_port_down =
                read::<String>(&path.join("ports/1/state")).is_some_and(|state| !state.ends_with("ACTIVE"));
            Some((mac, EfaDevice { name, pci: pci_device(&path.join("device"))?, is_port_down }))
        };
        entries(&self.0.join("class/infiniband")).filter_map(device).collect()
    }

    fn efa_driver(&self) -> EfaDriver {
        if self.0.join("bus/pci/drivers/efa").is_dir() {
            EfaDriver::Loaded(self.bound_to("efa").map(|(address, _)| PciAddress(address)).collect())
        } else if self.0.join("bus/pci/drivers").is_dir() {
            EfaDriver::Missing
        } else {
            EfaDriver::Unknown
        }
    }

    /// Returns the address and the folder of each PCI function that a driver is bound to.
    fn bound_to(&self, driver: &str) -> impl Iterator<Item = (String, PathBuf)> + use<> {
        entries(&self.0.join("bus/pci/drivers").join(driver)).filter(|(name, _)| name.contains(':'))
    }

    /// Returns the names of the ENAs' links. The folder class/net would list every pod's veth too.
    pub fn ena_links(&self) -> impl Iterator<Item = String> + use<> {
        self.bound_to("ena").flat_map(|(_, function)| entries(&function.join("net"))).map(|(link, _)| link)
    }

    pub fn device_of_link(&self, link: &str) -> Option<PciDevice> {
        pci_device(&self.0.join("class/net").join(link).join("device"))
    }

    /// Reading a counter may cost a command to the device's firmware, so only the wanted counters are read.
    pub fn efa_counters(&self, device: &str, is_wanted: impl Fn(&str) -> bool) -> Counters {
        // `lifespan` is not a counter. It sets how long the kernel caches the counters.
        counters(&self.efa_counter_folder(device), |name| name != "lifespan" && is_wanted(name))
    }

    pub fn has_efa_counters(&self, device: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
        entries(&self.efa_counter_folder(device)).any(|(name, _)| is_wanted(&name))
    }

    fn efa_counter_folder(&self, device: &str) -> PathBuf {
        self.0.join("class/infiniband").join(device).join("ports/1/hw_counters")
    }

    /// Returns the names of the EFAs' RDMA devices.
    pub fn efa_names(&self) -> impl Iterator<Item = String> + use<> {
        self.bound_to("efa")
            .flat_map(|(_, function)| entries(&function.join("infiniband")))
            .map(|(name, _)| name)
    }
}

fn accelerator(function: &Path) -> Option<Accelerator> {
    let number =
        |name| u32::from_str_radix(read::<String>(&function.join(name))?.strip_prefix("0x")?, 16).ok();
    let kind = match number("vendor")? {
        AMD | NVIDIA if number("class")? >> 16 == DISPLAY_CLASS => AcceleratorKind::Gpu,
        AMAZON if NEURON_DEVICES.contains(&number("device")?) => AcceleratorKind::Neuron,
        _ => return None,
    };
    Some(Accelerator { kind, pci: pci_device(function)? })
}

/// `link` leads to a path such as /sys/devices/pci0000:10/0000:10:1c.0, with a folder for each bridge in between.
fn pci_device(link: &Path) -> Option<PciDevice> {
    let path = link.canonicalize().ok()?;
    let root = path
        .iter()
        .filter_map(|name| name.to_str())
        .find(|name| name.starts_with("pci") && name.contains(':'));
    let location = Location {
        pcie_root: root.map(|name| PcieRoot(name.into())),
        // The kernel writes -1 for a device without a NUMA node.
        numa_node: read(&path.join("numa_node")).map(NumaNode),
    };
    Some(PciDevice { address: PciAddress(path.file_name()?.to_str()?.into()), location })
}

/// An EFA's GID (its RDMA address) is the IPv6 link-local address that is made from its ENI's MAC by modified EUI-64:
/// `ff:fe` is inserted in the middle, and the universal/local bit is inverted.
fn mac_in(gid: Ipv6Addr) -> Option<Mac> {
    let [.., a, b, c, 0xff, 0xfe, d, e, f] = gid.octets() else { return None };
    Some(Mac([a ^ 2, b, c, d, e, f]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_gives_its_mac() {
        let mac = |gid: &str| mac_in(gid.parse().unwrap()).map(|mac| mac.to_string());
        assert_eq!(mac("fe80:0000:0000:0000:100b:f5ff:fe02:e2b0").unwrap(), "12:0b:f5:02:e2:b0");
        assert_eq!(mac("fe80::"), None);
    }
}
