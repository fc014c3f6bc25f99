//! A branch's port in the switch: a device that carries one VLAN of a trunk, untagged.
//!
//! Not every kernel has VLAN devices, so by default it is a veth whose peer, the tagger, pops the tag of
//! what the trunk's rules send it, and pushes the tag on what it sends to the trunk.

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;

use super::{GATEWAY_PORT, JUMBO_MTU};
use crate::os::bpf::{self, Instruction};
use crate::os::tools;

const ETH_P_8021Q: u16 = 0x8100;
const SKB_VLAN_PUSH: i32 = 18;
const SKB_VLAN_POP: i32 = 19;
const REDIRECT: i32 = 23;
const TC_ACT_OK: i32 = 0;

#[derive(PartialEq)]
pub struct Vlan {
    /// The trunk's port.
    pub trunk: String,
    pub id: u16,
    /// The port is one of the kernel's own VLAN devices.
    pub by_kernel: bool,
}

pub fn tagger(port: &str) -> String {
    format!("t{port}")
}

impl Vlan {
    /// For `ip`.
    pub fn add(&self, port: &str, mac: &str) -> Vec<String> {
        let Self { trunk, id, .. } = self;
        if self.by_kernel {
            return vec![format!("link add link {trunk} name {port} address {mac} type vlan id {id}")];
        }
        let tagger = tagger(port);
        // Without the numbers, each end has a queue for every CPU.
        let shape = format!("mtu {JUMBO_MTU} numtxqueues 1 numrxqueues 1");
        vec![
            format!("link add {port} address {mac} {shape} type veth peer name {tagger} {shape}"),
            format!("link set {tagger} up"),
        ]
    }

    /// Gives the tagger its programs. Call it in the switch's namespace, after `add`.
    pub fn connect(&self, port: &str) -> Result<()> {
        if self.by_kernel {
            return Ok(());
        }
        let push = [
            Instruction::set(2, ETH_P_8021Q.to_be().into()),
            Instruction::set(3, self.id.into()),
            Instruction::call(SKB_VLAN_PUSH),
            Instruction::set(1, if_nametoindex(self.trunk.as_str())?.try_into()?),
            Instruction::set(2, 0),
            Instruction::call(REDIRECT),
            Instruction::EXIT,
        ];
        let pop = [Instruction::call(SKB_VLAN_POP), Instruction::set(0, TC_ACT_OK), Instruction::EXIT];
        bpf::attach(&tagger(port), &push, &pop)
            .context("cannot set up a branch's VLAN; the kernel needs sch_ingress and cls_bpf")
    }
}

/// Call it in the switch's namespace.
pub fn check_kernel() -> Result<()> {
    tools::ip(&[format!("link add link {GATEWAY_PORT} name probe type vlan id 1"), "link del probe".into()])
        .context("vlan-devices=true needs a kernel with 8021q; leave it out, or run under `cargo xtask vm`")
}
