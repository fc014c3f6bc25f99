//! The flow cache: it learns what the stack did to a flow, and repeats that for a second.
//!
//! [`enter`] runs where a packet comes in, and [`leave`] where it goes out.

mod age;
mod connection;
mod hit;
mod learn;
mod note;
mod sample;

use aya_ebpf::programs::TcContext;
use eniac_common::{CacheCount, CacheMode, DropReason, LinkKind};

use self::note::Note;
use self::sample::{Sample, Shape};
use crate::maps::{self, FLOWS};
use crate::{CONTINUE, clock};

/// Any verdict but `CONTINUE` means that the packet has been dealt with.
#[inline(always)]
pub fn enter(ctx: &TcContext, from: LinkKind) -> Result<i32, DropReason> {
    let Some(control) = maps::cache_control().filter(|control| control.mode != CacheMode::Off) else {
        return Ok(CONTINUE);
    };
    let (mut sample, generation) = (Sample::empty(), control.generation);
    let shape = sample.read_pulling(ctx);
    if shape == Shape::NotOurs {
        return Ok(CONTINUE);
    }
    if shape != Shape::Unusual
        && let Some(shortcut) = FLOWS.get_ptr_mut(&sample.crossing)
    {
        // SAFETY: the entry's memory outlives this run, and what CPUs race to write are single words.
        let (shortcut, now) = (unsafe { &mut *shortcut }, clock::nanoseconds());
        if sample.acknowledges() {
            shortcut.acked = sample.acknowledgement;
        }
        if shape == Shape::Plain && hit::applies(shortcut, &sample, generation, now) {
            maps::count_cache(CacheCount::Hit);
            return hit::forward(ctx, shortcut, &sample, now);
        }
        shortcut.queued_ns = now;
    }
    maps::count_cache(CacheCount::Miss);
    match shape {
        Shape::Plain => Note::take(ctx, &sample, from, generation),
        _ => maps::count_cache(CacheCount::UnusualPacket),
    }
    Ok(CONTINUE)
}

/// For a packet that was noted, and is leaving by this link as it now is.
#[inline(always)]
pub fn leave(ctx: &TcContext, to: LinkKind, serial: u8) -> Result<(), DropReason> {
    learn::observe(ctx, to, serial).map(maps::count_cache)
}
