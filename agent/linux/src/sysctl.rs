//! Reading and writing the sysctls below `net`. A name is a path such as `ipv4/ip_forward`.

use std::path::Path;
use std::{fs, io};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use crate::error::{Context, Error};

/// A runtime mounts an unprivileged container's /proc/sys read-only, so the chart mounts the node's /proc/sys/net under
/// /host.
fn path_of(name: &str) -> String {
    let root = if Path::new("/host/proc/sys/net").is_dir() { "/host" } else { "" };
    format!("{root}/proc/sys/net/{name}")
}

pub fn read(name: &str) -> io::Result<String> {
    Ok(fs::read_to_string(path_of(name))?.trim().to_owned())
}

pub fn read_number(name: &str) -> io::Result<u32> {
    read(name)?.parse().map_err(io::Error::other)
}

/// Sets a sysctl, and returns whether it had another value.
///
/// A value that is already right is not written again. A change of `ip_forward` resets other sysctls
/// (Documentation/networking/ip-sysctl.rst).
pub fn ensure(name: &str, value: &str) -> Result<bool, Error> {
    if read(name).is_ok_and(|current| current == value) {
        return Ok(false);
    }
    let path = path_of(name);
    fs::write(&path, value).context(format!("set {path} to {value}"))?;
    Ok(true)
}

pub fn check_writable() -> Result<(), Error> {
    let path = path_of("ipv4/ip_forward");
    faccessat(AT_FDCWD, path.as_str(), AccessFlags::W_OK, AtFlags::AT_EACCESS)
        .context(format!("write to {path}"))
}

/// Returns the number of conntrack's entries, and its limit.
pub fn conntrack_use() -> io::Result<(u32, u32)> {
    Ok((read_number("netfilter/nf_conntrack_count")?, read_number("netfilter/nf_conntrack_max")?))
}

/// Returns conntrack's timeouts for a UDP flow, and for one that has become a stream.
pub fn conntrack_udp_timeouts() -> io::Result<(u32, u32)> {
    Ok((
        read_number("netfilter/nf_conntrack_udp_timeout")?,
        read_number("netfilter/nf_conntrack_udp_timeout_stream")?,
    ))
}

pub fn conntrack_established_timeout() -> io::Result<u32> {
    read_number("netfilter/nf_conntrack_tcp_timeout_established")
}
