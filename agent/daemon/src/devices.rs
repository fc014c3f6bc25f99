//! The threads that watch the node's devices. They are threads, because reading a device may wait for its firmware.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use eniac_config::Settings;
use eniac_core::{Event, is_error_counter};
use eniac_linux::hardware::{Hardware, Sysfs, gpu_identities};
use eniac_linux::threads;
use eniac_model::Problem;
use eniac_model::hardware::{AcceleratorKind, DeviceCounters, Devices, GpuIdentities};

use crate::inbox::Inbox;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// NVIDIA's driver may be loaded long after the agent has started, and pods with GPUs follow within seconds.
const GPU_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub fn hardware(settings: &Settings) -> Hardware {
    let flags = &settings.flags.cards;
    Hardware { sysfs: Sysfs(flags.sysfs.clone()), driver_counters: flags.driver_counters.clone() }
}

/// Starts the threads, and returns the devices as they are now. Later changes go to `inbox`.
pub fn start(settings: &Settings, inbox: &Inbox) -> Result<Devices, Problem> {
    let hardware = hardware(settings);
    let devices = hardware.sysfs.devices();
    let (first, events) = (devices.clone(), inbox.clone());
    threads::spawn("devices", move || sample_devices(&hardware, first, &events))?;
    if devices.accelerators.iter().any(|accelerator| accelerator.kind == AcceleratorKind::Gpu) {
        let (procfs, events) = (settings.flags.cards.nvidia_procfs.clone(), inbox.clone());
        threads::spawn("gpus", move || identify_gpus(procfs, &events))?;
    }
    Ok(devices)
}

fn sample_devices(hardware: &Hardware, mut known: Devices, inbox: &Inbox) {
    loop {
        let efas = known
            .efas
            .values()
            .map(|efa| (efa.name.clone(), hardware.sysfs.efa_counters(&efa.name, is_error_counter)));
        let enas = hardware.sysfs.ena_links().map(|link| (link.clone(), hardware.link_counters(&link)));
        inbox.event(Event::DeviceCounters(DeviceCounters { efas: efas.collect(), enas: enas.collect() }));
        sleep(SAMPLE_INTERVAL);
        let devices = hardware.sysfs.devices();
        if devices != known {
            known = devices.clone();
            inbox.event(Event::Devices(devices));
        }
    }
}

fn identify_gpus(procfs: PathBuf, inbox: &Inbox) {
    let mut known = GpuIdentities::new();
    loop {
        let identities = gpu_identities(&procfs, &known);
        if identities != known {
            known = identities.clone();
            inbox.event(Event::GpuIdentities(identities));
        }
        sleep(GPU_POLL_INTERVAL);
    }
}
