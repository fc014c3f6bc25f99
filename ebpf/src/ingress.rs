//! `from_eni`: conntrack must see a pod's flow under the pod's address in both directions.

use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason};

use crate::packet::{Ip, Side};
use crate::version::Version;
use crate::{CONTINUE, maps, nat};

#[inline(always)]
pub fn receive<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) -> Result<i32, DropReason> {
    let destination = ip.address(Side::Destination);
    if nat::may_stand_in(destination, config) {
        nat::reply(ctx, ip, config)?;
    } else if destination.is_for_egress() && maps::pod(destination).is_some() {
        return Err(DropReason::EgressOnly);
    } else if !A::IS_IPV6 {
        nat::note_inbound(ctx, ip, config);
    }
    Ok(CONTINUE)
}
