//! `to_eni`: the VPC accepts a source only from the ENI that owns it, whatever the routing table chose.

use aya_ebpf::bindings::bpf_redir_neigh;
use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, AddressUse, Config, DropReason, EniRole};

use crate::nat::{self, Owner};
use crate::packet::{Ip, Side};
use crate::{CONTINUE, maps};

const AF_INET: u32 = 2;

#[inline(always)]
pub fn steer(ctx: &TcContext, ip: &Ip, config: &Config) -> Result<i32, DropReason> {
    let source = ip.address(Side::Source);
    // SAFETY: the kernel passes a valid context.
    let here = unsafe { (*ctx.skb.skb).ifindex };
    let pod = maps::pod(source);
    if pod.is_none() && maps::eni(here).is_none_or(|eni| eni.role == EniRole::Foreign) {
        return Ok(CONTINUE);
    }
    // With no pod there is no route either, and the VPC would only send the packet back.
    if maps::owned_address(ip.address(Side::Destination))
        .is_some_and(|address| address.used_by == AddressUse::Pods)
    {
        return Err(DropReason::NoPod);
    }

    let (owner, own_eni) = if let Some(pod) = pod {
        // The veth's queue number would put all of a pod's flows on one queue of the ENI.
        // SAFETY: as above; tc programs may write this field.
        unsafe { (*ctx.skb.skb).queue_mapping = 0 };
        (Owner::Pod, pod.eni_ifindex)
    } else if config.node_address.is(&Address::v4(source)) {
        (Owner::Host, config.primary_ifindex)
    } else {
        return leave_by(maps::owned_address(source).map_or(here, |address| address.eni_ifindex), here);
    };

    // A redirected packet passes this program again. Rewriting only on the primary makes that the last
    // pass, so a translated packet is never mistaken for one of the node's own.
    let on_primary = here == config.primary_ifindex;
    let translated = nat::outbound(ctx, ip, owner, config, on_primary)?;
    leave_by(if translated { config.primary_ifindex } else { own_eni }, here)
}

#[inline(always)]
fn leave_by(ifindex: u32, here: u32) -> Result<i32, DropReason> {
    if ifindex == here {
        return Ok(CONTINUE);
    }
    // A redirect fails only after the program has returned, where nothing would count it.
    let eni = maps::eni(ifindex).filter(|eni| eni.up).ok_or(DropReason::EniDown)?;
    // SAFETY: zero is valid for every field, and the helper only reads the structure that it is given.
    let verdict = unsafe {
        let mut next_hop: bpf_redir_neigh = core::mem::zeroed();
        next_hop.nh_family = AF_INET;
        next_hop.__bindgen_anon_1.ipv4_nh = u32::from_ne_bytes(eni.gateway.ipv4);
        bpf_redirect_neigh(ifindex, &raw mut next_hop, size_of::<bpf_redir_neigh>() as i32, 0)
    };
    Ok(verdict as i32)
}
