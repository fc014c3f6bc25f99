//! The sysctls that the datapath relies on. Distributions differ in every one of them.

use std::fs;

use crate::error::{Doing, Error};

pub(crate) fn enable_forwarding() -> Result<(), Error> {
    ensure("ip_forward", "1")
}

pub(crate) fn prepare_eni(link: &str) -> Result<(), Error> {
    for (name, value) in [
        // Replies come in by a pod's ENI, while the route back is the primary's. The kernel takes the
        // larger of this and `all`, so loose holds whatever that is.
        ("rp_filter", "2"),
        // The VPC drops an ARP request whose sender is another ENI's address.
        ("arp_announce", "2"),
        // So that the next ENI's default route takes over when this one loses carrier.
        ("ignore_routes_with_linkdown", "1"),
        ("forwarding", "1"),
    ] {
        ensure(&format!("conf/{link}/{name}"), value)?;
    }
    Ok(())
}

/// Writes only a value that differs, since writing `ip_forward` resets other settings.
fn ensure(name: &str, value: &str) -> Result<(), Error> {
    let path = format!("/proc/sys/net/ipv4/{name}");
    if fs::read_to_string(&path).is_ok_and(|current| current.trim() == value) {
        return Ok(());
    }
    fs::write(&path, value).doing(format!("set {path} to {value}"))
}
