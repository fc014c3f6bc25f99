//! Simulates how a hot-plugged device gets its name.
//!
//! The kernel names the device `eth0`, or the next free `ethN`, and udev renames it a moment later.

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use serde::Deserialize;

use super::topology::Port;
use crate::os::tools;

#[derive(Deserialize)]
struct Device {
    #[serde(default)]
    address: String,
    flags: Vec<String>,
}

impl Device {
    fn is_up(&self) -> bool {
        self.flags.iter().any(|flag| flag == "UP")
    }
}

/// Returns the name that the kernel would give a new device, after it has named `earlier_devices` others that are not
/// there yet. Call this function in the node's network namespace.
///
/// The device must have this name before it moves there. A move that also renames a device shows it under its old name
/// first: see `do_setlink()` in net/core/rtnetlink.c.
pub fn kernel_name(earlier_devices: usize) -> Result<String> {
    let names = (0..=u8::MAX).map(|number| format!("eth{number}"));
    let mut free = names.filter(|name| if_nametoindex(name.as_str()).is_err());
    free.nth(earlier_devices).context("the node has no free name for a new device")
}

/// Gives the port's device its final name. Call this function in the node's network namespace. Returns the
/// kernel's name for the device if the device keeps that name.
///
/// A device that is already up keeps its name, because before Linux 6.2 renaming it fails with EBUSY
/// (dev_change_name() in net/core/dev.c).
pub fn rename(port: &Port) -> Result<Option<String>> {
    // Try the names in order, because the kernel uses the lowest free number. Listing all links would get
    // slower as the node gains pods.
    for number in 0..=u8::MAX {
        let name = format!("eth{number}");
        let Some(device) = find(&name)?.filter(|device| device.address == port.mac) else { continue };
        if device.is_up() {
            return Ok(Some(name));
        }
        return match tools::ip(&[format!("link set {name} name {}", port.link)]) {
            Ok(()) => Ok(None),
            // The node has brought the device up meanwhile.
            Err(_) if find(&name)?.is_some_and(|device| device.is_up()) => Ok(Some(name)),
            Err(error) => Err(error),
        };
    }
    Ok(None)
}

fn find(name: &str) -> Result<Option<Device>> {
    let Ok(listing) = tools::run("ip", &["-json", "link", "show", "dev", name], "") else { return Ok(None) };
    let [device]: [Device; 1] = serde_json::from_str(&listing).context("cannot read ip's listing")?;
    Ok(Some(device))
}
