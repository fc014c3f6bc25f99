//! Network policy on a *third-party link*: a link of the node that is neither an ENI nor a pod's veth, such as a
//! tunnel. Such a link is treated like an ENI that has no SNAT.

use aya_ebpf::bindings::bpf_hdr_start_off::BPF_HDR_START_NET;
use aya_ebpf::helpers::bpf_skb_load_bytes_relative;
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, LinkHeader, Owner};

use super::{entry, exit};
use crate::ethernet::ETHERNET_LEN;
use crate::packet::{self, Ip, Side};
use crate::tag::Tag;
use crate::version::Version;
use crate::{maps, packet_scratch};

const IPV6_HEADER_LEN: u32 = 40;

/// Tags a reply to a connection that a pod opened through the link.
#[inline(always)]
pub fn from_link<A: Version>(ctx: &TcContext, link_header: LinkHeader) -> Result<(), DropReason> {
    // The packet may come from another network namespace, or from inside a tunnel's packet that was allowed.
    Tag::take_from(ctx).without_policy().put_on(ctx);
    let Some(ip) = read_ip_header::<A>(ctx, link_header) else { return Ok(()) };
    // If the destination is not a pod, netfilter may have masqueraded the pod's connection.
    let owner = if maps::pod(ip.address(Side::Destination)).is_some() { Owner::Pod } else { Owner::Host };
    entry::from_outside(ctx, ip, owner, |_| false)
}

/// Judges a pod's packet.
#[inline(always)]
pub fn to_link<A: Version>(ctx: &TcContext, link_header: LinkHeader) -> Result<(), DropReason> {
    let Some(ip) = read_ip_header::<A>(ctx, link_header) else { return Ok(()) };
    let tag = Tag::take_from(ctx);
    // The packet may yet pass another link, and keeps its tag for that. But a tunnel's outer packet is from the node,
    // and must not be taken for a pod's fragment.
    if tag != Tag::NONE && !tag.is_fragment_from_pod() {
        tag.put_on(ctx);
    }
    exit::forget_new_connection();
    exit::to_eni(ctx, ip, tag)?;
    exit::record_new_connection()
}

/// Returns `None` if the packet is not of version `A`, or is for a VLAN link on top of this link.
#[inline(always)]
fn read_ip_header<A: Version>(ctx: &TcContext, link_header: LinkHeader) -> Option<&'static Ip<A>> {
    if !packet::is_untagged::<A>(ctx) {
        return None;
    }
    let offset = if link_header == LinkHeader::Ethernet { ETHERNET_LEN } else { ip_header_offset::<A>(ctx) };
    // SAFETY: no stage of network policy borrows the IP header again.
    let ip = unsafe { packet_scratch::ip_header::<A>() }?;
    ip.read_at(ctx, offset, ctx.len()).then_some(ip)
}

/// Most links without an Ethernet header have no header at all. A GRE link shows a packet with its outer headers: see
/// the call of `skb_pop_mac_header()` in net/ipv4/ip_gre.c. No helper returns the offset, so it is then computed from
/// the packet's length.
#[inline(always)]
fn ip_header_offset<A: Version>(ctx: &TcContext) -> u32 {
    let mut of_frame = 0_u64;
    let mut of_ip_header = 0_u64;
    packet::load(ctx, 0, &mut of_frame);
    // SAFETY: the helper writes exactly the eight bytes of `of_ip_header`.
    unsafe {
        bpf_skb_load_bytes_relative(
            ctx.skb.skb.cast(),
            0,
            (&raw mut of_ip_header).cast(),
            8,
            BPF_HDR_START_NET,
        )
    };
    if of_frame == of_ip_header {
        return 0;
    }
    let first_bytes = u64::from_be(of_ip_header);
    let length = if A::IS_IPV6 {
        u32::from((first_bytes >> 16) as u16) + IPV6_HEADER_LEN
    } else {
        u32::from((first_bytes >> 32) as u16)
    };
    ctx.len().saturating_sub(length)
}
