//! Checks a new flow against the exceptions: the traffic that one of the node's rules could affect.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_loop;

use crate::maps::{self, DIRECT_EXCEPTIONS};
use crate::packet_scratch::direct as scratch;
use crate::verifier::global_function;
use crate::version::Version;

/// Whether an exception covers the flow `routed`. This borrows the scratch memory.
#[inline(always)]
pub fn cover_flow<A: Version>() -> bool {
    match maps::direct_control().map_or(0, |control| control.exceptions) {
        0 => false,
        count => search_exceptions::<A>(count) != 0,
    }
}

global_function!(search_exceptions(count: u32) -> u32 = search as search_ipv4_exceptions, search_ipv6_exceptions);

#[inline(always)]
fn search<A: Version>(count: u32) -> bool {
    // SAFETY: the borrow lasts for one write.
    let Ok(()) = unsafe { scratch::<A>() }.map(|scratch| scratch.has_exception = false) else { return true };
    // SAFETY: `check` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(count, check::<A> as *mut c_void, core::ptr::null_mut(), 0) };
    // SAFETY: the loop has ended, and the borrow lasts for one read.
    unsafe { scratch::<A>() }.map_or(true, |scratch| scratch.has_exception)
}

/// The `bpf_loop` callback that checks one exception. Returns 1 on a match, which ends the search.
extern "C" fn check<A: Version>(index: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    let Ok(scratch) = (unsafe { scratch::<A>() }) else { return 1 };
    match DIRECT_EXCEPTIONS.get(index) {
        Some(exception) if !exception.covers(&scratch.routed, scratch.state.is_service) => 0,
        _ => {
            scratch.has_exception = true;
            1
        }
    }
}
