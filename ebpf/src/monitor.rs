//! Recording drops for `eniac monitor`. No packet that is forwarded comes here.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use eniac_common::{Address, DropReason, DroppedFlow, Protocol, Tally};

use crate::maps::{DROPPED_FLOWS, MONITORED_UNTIL};
use crate::packet::{ETHERNET_LEN, Frame};
use crate::version::{Header, V4, V6, Version};
use crate::{atomic, clock, scratch};

#[btf_map(name = "drop_record")]
static RECORD: PerCpuArray<Record, 1> = PerCpuArray::new();

struct Record {
    flow: DroppedFlow,
    tally: Tally,
    ipv4: <V4 as Version>::Header,
    ipv6: <V6 as Version>::Header,
    words: [u16; 2],
}

#[inline(always)]
pub fn record(frame: &impl Frame, reason: DropReason) {
    let now = clock::nanoseconds();
    let is_watched = MONITORED_UNTIL.get(0).is_some_and(|until| now < *until);
    let Some(record) = is_watched.then(|| scratch::of_this_cpu(&RECORD)).flatten() else { return };
    record.describe(frame, reason);
    if DROPPED_FLOWS.get_ptr(&record.flow).is_none() {
        record.tally = Tally { packets: 0, first_ns: now, last_ns: now };
        // A full table is the limit on the rate.
        let _ = DROPPED_FLOWS.insert(&record.flow, &record.tally, BPF_NOEXIST.into());
    }
    if let Some(tally) = DROPPED_FLOWS.get_ptr_mut(&record.flow) {
        // SAFETY: the entry's memory outlives this run, and CPUs that race on the time write about the same.
        unsafe {
            atomic::add(&raw mut (*tally).packets, 1);
            (*tally).last_ns = now;
        }
    }
}

impl Record {
    #[inline(always)]
    fn describe(&mut self, frame: &impl Frame, reason: DropReason) {
        let Self { flow, words, ipv4, ipv6, .. } = self;
        (flow.reason, flow.ifindex) = (reason, frame.ifindex());
        (flow.protocol, flow.source_port, flow.destination_port) = (0, 0, 0);
        (flow.source, flow.destination) = (Address::NONE, Address::NONE);
        if frame.load(ETHERNET_LEN - 2, &mut words[0]) {
            match u16::from_be(words[0]) {
                V4::ETHERTYPE => describe_ip::<V4>(frame, ipv4, words, flow),
                V6::ETHERTYPE => describe_ip::<V6>(frame, ipv6, words, flow),
                _ => {}
            }
        }
    }
}

#[inline(always)]
fn describe_ip<A: Version>(
    frame: &impl Frame,
    header: &mut A::Header,
    ports: &mut [u16; 2],
    flow: &mut DroppedFlow,
) {
    if !frame.load(ETHERNET_LEN, header) {
        return;
    }
    (flow.source, flow.destination) = (header.source().widened(), header.destination().widened());
    flow.protocol = header.next_protocol().into();
    let has_ports = flow.protocol == Protocol::Tcp as u32 || flow.protocol == Protocol::Udp as u32;
    if has_ports && !header.is_later_fragment() && frame.load(ETHERNET_LEN + header.length(), ports) {
        (flow.source_port, flow.destination_port) = (u16::from_be(ports[0]), u16::from_be(ports[1]));
    }
}
