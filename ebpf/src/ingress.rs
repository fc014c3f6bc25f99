//! `from_eni`: conntrack must see a pod's flow under the pod's address in both directions.

use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason};

use crate::packet::{Ip, Side};
use crate::{CONTINUE, nat};

#[inline(always)]
pub fn receive(ctx: &TcContext, ip: &Ip, config: &Config) -> Result<i32, DropReason> {
    if nat::may_stand_in(ip.address(Side::Destination), config) {
        nat::reply(ctx, ip, config)?;
    } else {
        nat::note_inbound(ctx, ip, config);
    }
    Ok(CONTINUE)
}
