//! The node's PCI devices as the kernel shows them, and the devices that kubelet has given to pods.

use std::collections::{BTreeMap, BTreeSet};

use crate::Mac;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumaNode(pub u16);

/// A PCIe root complex, such as `pci0000:10`. Devices under one root exchange data without crossing a CPU socket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PcieRoot(pub String);

/// A PCI function, such as `0000:10:1c.0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress(pub String);

/// Where a device is. A field is `None` if the kernel does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub pcie_root: Option<PcieRoot>,
    pub numa_node: Option<NumaNode>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciDevice {
    pub address: PciAddress,
    pub location: Location,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcceleratorKind {
    Gpu,
    /// A Trainium or Inferentia chip.
    Neuron,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accelerator {
    pub kind: AcceleratorKind,
    pub pci: PciDevice,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EfaDevice {
    /// The RDMA device's name.
    pub name: String,
    pub pci: PciDevice,
    pub is_port_down: bool,
}

/// The devices that sysfs shows at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    /// The accelerators, in the order of their PCI addresses.
    pub accelerators: Vec<Accelerator>,
    /// The EFA devices, by the MAC of their ENI.
    pub efas: BTreeMap<Mac, EfaDevice>,
    pub efa_driver: EfaDriver,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum EfaDriver {
    /// sysfs shows no PCI bus, so it says nothing about any driver.
    #[default]
    Unknown,
    Missing,
    /// The driver is bound to these functions. That includes those whose RDMA device is in a pod's network namespace.
    Loaded(BTreeSet<PciAddress>),
}

impl EfaDriver {
    pub fn is_bound_to(&self, address: &PciAddress) -> bool {
        matches!(self, Self::Loaded(functions) if functions.contains(address))
    }
}

/// The names by which NVIDIA's driver knows a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuIdentity {
    /// Such as `GPU-6d0a…`.
    pub uuid: String,
    /// The number of the GPU's device file.
    pub minor: u32,
}

pub type GpuIdentities = BTreeMap<PciAddress, GpuIdentity>;

/// A driver's counters, by name.
pub type Counters = BTreeMap<String, u64>;

/// One sample of the counters that show a fault.
#[derive(Clone, Debug, Default)]
pub struct DeviceCounters {
    /// The counters of each EFA, by its RDMA device's name.
    pub efas: BTreeMap<String, Counters>,
    /// The EFAs that have counters, none of which could be read.
    pub unresponsive_efas: BTreeSet<String>,
    /// The counters of each ENA, by its link's name.
    pub enas: BTreeMap<String, Counters>,
}

/// A device that kubelet has given to a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllocatedDevice {
    /// A device plugin's resource, such as `nvidia.com/gpu`, or the name of a DRA driver.
    pub resource: String,
    /// The name that the plugin or driver has given the device.
    pub id: String,
    /// The NUMA node that a device plugin has reported, if it reported exactly one.
    pub numa_node: Option<NumaNode>,
}

/// The devices of each pod that has any, by `namespace/name`.
pub type Allocations = BTreeMap<String, Vec<AllocatedDevice>>;
