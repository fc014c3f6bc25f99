//! The threads that watch the node's devices. They are threads, because reading a device may wait for its firmware.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use eniac_config::Settings;
use eniac_core::{Event, is_error_counter};
use eniac_linux::hardware::{Hardware, Sysfs, identify_next_gpu};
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
    let (sysfs, first, events) = (hardware.sysfs.clone(), devices.clone(), inbox.clone());
    threads::spawn("devices", move || watch_devices(&sysfs, first, &events))?;
    let events = inbox.clone();
    threads::spawn("device-counters", move || sample_counters(&hardware, &events))?;
    if devices.accelerators.iter().any(|accelerator| accelerator.kind == AcceleratorKind::Gpu) {
        let (procfs, events) = (settings.flags.cards.nvidia_procfs.clone(), inbox.clone());
        threads::spawn("gpus", move || identify_gpus(procfs, &events))?;
    }
    Ok(devices)
}

fn watch_devices(sysfs: &Sysfs, mut known: Devices, inbox: &Inbox) {
    loop {
        sleep(SAMPLE_INTERVAL);
        let devices = sysfs.devices();
        if devices != known {
            known = devices.clone();
            inbox.event(Event::Devices(devices));
        }
    }
}

fn sample_counters(hardware: &Hardware, inbox: &Inbox) {
    let sysfs = &hardware.sysfs;
    loop {
        let mut sample = DeviceCounters::default();
        for efa in sysfs.efa_names() {
            let counters = sysfs.efa_counters(&efa, is_error_counter);
            // The driver asks the firmware for the counters. Its port stays `ACTIVE` even if the firmware is dead.
            if counters.is_empty() && sysfs.has_efa_counters(&efa, is_error_counter) {
                sample.unresponsive_efas.insert(efa.clone());
            }
            sample.efas.insert(efa, counters);
        }
        sample.enas = sysfs.ena_links().map(|link| (link.clone(), hardware.link_counters(&link))).collect();
        inbox.event(Event::DeviceCounters(sample));
        sleep(SAMPLE_INTERVAL);
    }
}

fn identify_gpus(procfs: PathBuf, inbox: &Inbox) {
    let mut known = GpuIdentities::new();
    loop {
        let identities = identify_next_gpu(&procfs, &known);
        if identities == known {
            sleep(GPU_POLL_INTERVAL);
        } else {
            known = identities.clone();
            inbox.event(Event::GpuIdentities(identities));
        }
    }
}
