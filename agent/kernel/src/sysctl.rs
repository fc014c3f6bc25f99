//! The sysctls that the datapath relies on. Distributions differ in every one of them.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use eniac_common::{EniRole, characters};
use nix::fcntl::AT_FDCWD;
use nix::fcntl::AtFlags;
use nix::unistd::{AccessFlags, faccessat};

use crate::error::{Doing, Error};
use crate::live::Tables;

/// A name below `net`, and its value.
type Setting = (&'static str, &'static str);

const FORWARDING: Setting = ("ipv4/ip_forward", "1");
const OF_AN_ENI: [Setting; 4] = [
    // Replies come in by a pod's ENI, while the route back is the primary's. The kernel takes the
    // larger of this and `all`, so loose holds whatever that is.
    ("rp_filter", "2"),
    // The VPC drops an ARP request whose sender is another ENI's address.
    ("arp_announce", "2"),
    // So that the next ENI's default route takes over when this one loses carrier.
    ("ignore_routes_with_linkdown", "1"),
    ("forwarding", "1"),
];
const IPV6_FORWARDING: Setting = ("ipv6/conf/all/forwarding", "1");
const IPV6_OF_AN_ENI: [Setting; 3] = [
    // The router cannot be asked for from an address that is still tentative.
    ("accept_dad", "0"),
    ("disable_ipv6", "0"),
    ("ignore_routes_with_linkdown", "1"),
];
/// On a link without an address, no pod can then send as another.
const OF_A_VETH: Setting = ("rp_filter", "1");
/// Linux's default for conntrack's timeouts `unacknowledged` and `max_retrans`.
pub(crate) const DEFAULT_UNACKNOWLEDGED_TIMEOUT: u32 = 300;
/// The conntrack sysctls that the cache of map layout 1 raised, with Linux's defaults.
const CONNTRACK_DEFAULTS: [(&str, u32); 4] = [
    ("netfilter/nf_conntrack_tcp_timeout_unacknowledged", DEFAULT_UNACKNOWLEDGED_TIMEOUT),
    ("netfilter/nf_conntrack_tcp_timeout_max_retrans", DEFAULT_UNACKNOWLEDGED_TIMEOUT),
    ("netfilter/nf_conntrack_tcp_be_liberal", 0),
    ("netfilter/nf_conntrack_tcp_ignore_invalid_rst", 0),
];

/// A sysctl that eniac has set, as it is now.
#[derive(Clone, Debug)]
pub struct Reading {
    /// As the command `sysctl` takes it.
    pub name: String,
    pub value: String,
    pub wanted: &'static str,
}

impl Reading {
    /// systemd makes each new link's `rp_filter` loose. On a veth, which has no address, that is as good as strict.
    pub fn will_do(&self) -> bool {
        self.value == self.wanted || (self.name.ends_with(OF_A_VETH.0) && self.value == "2")
    }
}

pub(crate) fn enable_forwarding() -> Result<bool, Error> {
    ensure(FORWARDING.0, FORWARDING.1)
}

pub(crate) fn prepare_eni(link: &str) -> Result<bool, Error> {
    ensure_all(&OF_AN_ENI, |name| of_link(link, name))
}

pub(crate) fn enable_ipv6_forwarding(primary: Option<&str>) -> Result<bool, Error> {
    // With 1, a node that forwards drops the default route that the kernel has from advertisements.
    if let Some(name) = primary.map(|link| format!("ipv6/conf/{link}/accept_ra"))
        && number(&name).is_ok_and(|value| value == 1)
    {
        ensure(&name, "2")?;
    }
    ensure(IPV6_FORWARDING.0, IPV6_FORWARDING.1)
}

pub(crate) fn prepare_eni_for_ipv6(link: &str) -> Result<bool, Error> {
    ensure_all(&IPV6_OF_AN_ENI, |name| format!("ipv6/conf/{link}/{name}"))
}

/// As the plugin does for its own.
pub(crate) fn prepare_veth(link: &str) -> Result<(), Error> {
    ensure(&of_link(link, OF_A_VETH.0), OF_A_VETH.1).map(drop)
}

/// Leaves a value that [will do](Reading::will_do), or there would be a repair for each pod.
pub(crate) fn mend_veth(link: &str) -> Result<bool, Error> {
    let is_off = number(&of_link(link, OF_A_VETH.0)).is_ok_and(|value| value == 0);
    if is_off { prepare_veth(link).map(|()| true) } else { Ok(false) }
}

/// Whether the cache of map layout 1 has changed conntrack's sysctls, and they are not all restored yet.
///
/// This asks for the one that is restored last, which unlike `tcp_be_liberal` no kube-proxy sets.
pub(crate) fn is_conntrack_relaxed() -> bool {
    let [.., (name, default)] = CONNTRACK_DEFAULTS;
    number(name).is_ok_and(|value| value != default)
}

pub(crate) fn restore_conntrack_defaults() -> Result<(), Error> {
    CONNTRACK_DEFAULTS.iter().try_for_each(|(name, default)| ensure(name, &default.to_string()).map(drop))
}

/// Those of a link that has gone are left out.
pub fn readings(tables: &Tables) -> Vec<Reading> {
    let is_set_up = |eni: &&eniac_common::Eni| eni.role != EniRole::Foreign && eni.up;
    let enis = tables.enis.values().filter(is_set_up).flat_map(|eni| OF_AN_ENI.map(|it| (&eni.link, it)));
    let veths: BTreeSet<_> = tables.pods.values().map(|pod| &pod.veth).collect();
    let of_links = (enis.chain(veths.into_iter().map(|veth| (veth, OF_A_VETH))))
        .map(|(link, (name, value))| (of_link(&characters(link).collect::<String>(), name), value));
    let of_node = [FORWARDING]
        .into_iter()
        .chain(tables.families.has_ipv6.then_some(IPV6_FORWARDING))
        .map(|(name, value)| (name.to_owned(), value));
    let read = |(name, wanted): (String, _)| {
        let value = fs::read_to_string(path_of(&name)).ok()?.trim().to_owned();
        Some(Reading { name: format!("net/{name}"), value, wanted })
    };
    of_node.chain(of_links).filter_map(read).collect()
}

pub fn check_writable() -> Result<(), Error> {
    let path = path_of(FORWARDING.0);
    faccessat(AT_FDCWD, path.as_str(), AccessFlags::W_OK, AtFlags::AT_EACCESS)
        .doing(format!("write to {path}"))
}

/// How many connections conntrack has, and how many it may.
pub fn conntrack_use() -> io::Result<(u32, u32)> {
    Ok((number("netfilter/nf_conntrack_count")?, number("netfilter/nf_conntrack_max")?))
}

fn of_link(link: &str, name: &str) -> String {
    format!("ipv4/conf/{link}/{name}")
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

fn ensure_all(settings: &[Setting], full_name: impl Fn(&str) -> String) -> Result<bool, Error> {
    settings.iter().try_fold(false, |any, (name, value)| Ok(ensure(&full_name(name), value)? || any))
}

/// Writes only a value that differs, since writing `ip_forward` resets other settings. Returns whether it did.
fn ensure(name: &str, value: &str) -> Result<bool, Error> {
    let path = path_of(name);
    if fs::read_to_string(&path).is_ok_and(|current| current.trim() == value) {
        return Ok(false);
    }
    fs::write(&path, value).map(|()| true).doing(format!("set {path} to {value}"))
}
