//! The sysctls that the datapath relies on. Distributions differ in every one of them.

use std::path::Path;
use std::{fs, io};

use crate::error::{Doing, Error};

pub(crate) fn enable_forwarding() -> Result<(), Error> {
    ensure("ipv4/ip_forward", "1")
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
        ensure(&format!("ipv4/conf/{link}/{name}"), value)?;
    }
    Ok(())
}

/// As the plugin does for its own: on a link without an address, no pod can then send as another.
pub(crate) fn prepare_veth(link: &str) -> Result<(), Error> {
    ensure(&format!("ipv4/conf/{link}/rp_filter"), "1")
}

/// What conntrack needs in order to bear missing most of a connection's packets. None of it is ever undone.
pub(crate) fn make_conntrack_lenient() -> Result<(), Error> {
    // Otherwise a packet beyond the window that conntrack last saw is INVALID, and kube-proxy drops it.
    ensure("netfilter/nf_conntrack_tcp_be_liberal", "1")?;
    // Otherwise so is a reset whose sequence number has moved on by 2 GiB.
    ensure("netfilter/nf_conntrack_tcp_ignore_invalid_rst", "1")?;
    // Otherwise an idle connection expires early if the last that conntrack understood of it was data without an
    // acknowledgement, or a closed window.
    let established = conntrack_established_timeout().doing("read conntrack's timeouts")?;
    for name in ["unacknowledged", "max_retrans"].map(|it| format!("netfilter/nf_conntrack_tcp_timeout_{it}"))
    {
        if number(&name).doing("read conntrack's timeouts")? < established {
            ensure(&name, &established.to_string())?;
        }
    }
    Ok(())
}

pub(crate) fn conntrack_established_timeout() -> io::Result<u32> {
    number("netfilter/nf_conntrack_tcp_timeout_established")
}

/// A runtime makes a container's own /proc/sys read-only, unless it is privileged. So the chart mounts the node's.
fn path_of(name: &str) -> String {
    let root = if Path::new("/host/proc/sys/net").is_dir() { "/host" } else { "" };
    format!("{root}/proc/sys/net/{name}")
}

fn number(name: &str) -> io::Result<u32> {
    fs::read_to_string(path_of(name))?.trim().parse().map_err(io::Error::other)
}

/// Writes only a value that differs, since writing `ip_forward` resets other settings.
fn ensure(name: &str, value: &str) -> Result<(), Error> {
    let path = path_of(name);
    if fs::read_to_string(&path).is_ok_and(|current| current.trim() == value) {
        return Ok(());
    }
    fs::write(&path, value).doing(format!("set {path} to {value}"))
}
