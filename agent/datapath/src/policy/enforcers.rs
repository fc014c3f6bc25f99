//! Detects another program that enforces network policy on this node.
//!
//! The evidence is that program's links, rules and maps, because they stay in the kernel while its pod restarts.

use std::fs;

use eniac_linux::netfilter;
use eniac_linux::{Context, Error};
use nix::net::if_::if_nametoindex;

const CILIUM_LINK: &str = "cilium_host";
/// Calico's chain in the filter table, in its iptables mode.
const CALICO_CHAIN: &str = "cali-FORWARD";
/// Calico's table, in its nftables mode.
const CALICO_TABLE: &str = "calico";
/// The folder in which Calico pins the maps of its eBPF mode, whose names start with `cali_`.
const TC_PINS: &str = "/sys/fs/bpf/tc/globals";

/// Returns the program's name, followed by what shows that it is there.
pub(crate) fn find_other_enforcer() -> Result<Option<String>, Error> {
    if if_nametoindex(CILIUM_LINK).is_ok() {
        return Ok(Some(format!("Cilium (the node has the link {CILIUM_LINK})")));
    }
    if netfilter::has_filter_chain(CALICO_CHAIN).context("look for Calico's iptables chain")? {
        return Ok(Some(format!("Calico (the node has the iptables chain {CALICO_CHAIN})")));
    }
    if netfilter::nftables::has_table(CALICO_TABLE).context("look for Calico's nftables table")? {
        return Ok(Some(format!("Calico (the node has the nftables table {CALICO_TABLE})")));
    }
    let mut pins = fs::read_dir(TC_PINS).into_iter().flatten().flatten();
    let pin = pins.find(|pin| pin.file_name().as_encoded_bytes().starts_with(b"cali_"));
    Ok(pin.map(|_| format!("Calico (the node has its maps in {TC_PINS})")))
}
