//! Records drops for `eniac monitor`. This code never runs for a packet that is forwarded.

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{Address, DropReason, DropStats, DroppedFlow, PolicyQuery, Protocol};

use crate::ethernet::ETHERNET_LEN;
use crate::maps::{DROPPED_FLOWS, MONITORED_UNTIL};
use crate::packet::Frame;
use crate::scratch::{Part, Scratch};
use crate::version::{Header, V4, V6, Version};
use crate::{atomic, clock};

const DROP_SCRATCH: Scratch<DropScratch> = Scratch::at(Part::DropRecord);

/// Scratch memory for recording one drop.
struct DropScratch {
    flow: DroppedFlow,
    tally: DropStats,
    ipv4: <V4 as Version>::Header,
    ipv6: <V6 as Version>::Header,
    /// A buffer for the ethertype, and then for the ports.
    words: [u16; 2],
}

/// Adds a drop to the map `dropped_flows`, if a monitor is running. Network policy calls [`record_denial`] instead.
#[inline(always)]
pub fn record(frame: &impl Frame, reason: DropReason) {
    if !reason.is_policy() {
        record_with(|record| record.parse(frame, reason));
    }
}

/// Adds a connection that network policy denies to the map `dropped_flows`, if a monitor is running.
#[inline(always)]
pub fn record_denial(query: &PolicyQuery, ifindex: u32, reason: DropReason, rule: u32, audited: bool) {
    record_with(|DropScratch { flow, .. }| {
        flow.reason = reason;
        flow.ifindex = ifindex;
        flow.protocol = query.protocol;
        flow.source = query.client;
        flow.destination = query.server;
        flow.source_port = query.client_port;
        flow.destination_port = query.server_port;
        flow.rule = rule;
        flow.audited = audited;
    });
}

#[inline(always)]
fn record_with(describe_flow: impl FnOnce(&mut DropScratch)) {
    let now = clock::nanoseconds();
    let is_monitored = MONITORED_UNTIL.get(0).is_some_and(|until| now < *until);
    if !is_monitored {
        return;
    }
    // SAFETY: only this function borrows the map. `describe_flow` writes `flow.reason`, for which zero is not valid,
    // before anything reads it.
    let Some(record) = (unsafe { DROP_SCRATCH.borrow() }) else { return };
    describe_flow(record);
    if DROPPED_FLOWS.get_ptr(&record.flow).is_none() {
        record.tally = DropStats { packets: 0, first_ns: now, last_ns: now };
        // The insert fails while the map is full, which limits the rate of recording.
        let _ = DROPPED_FLOWS.insert(&record.flow, &record.tally, BPF_NOEXIST.into());
    }
    if let Some(stats) = DROPPED_FLOWS.get_ptr_mut(&record.flow) {
        // SAFETY: the entry's memory is valid until the program returns. CPUs that race on `last_ns` write nearly the
        // same time.
        unsafe {
            atomic::add(&raw mut (*stats).packets, 1);
            (*stats).last_ns = now;
        }
    }
}

impl DropScratch {
    #[inline(always)]
    fn parse(&mut self, frame: &impl Frame, reason: DropReason) {
        let Self { flow, words, ipv4, ipv6, .. } = self;
        let ifindex = frame.ifindex();
        flow.reason = reason;
        flow.ifindex = ifindex;
        flow.rule = 0;
        flow.audited = false;
        flow.protocol = 0;
        flow.source_port = 0;
        flow.destination_port = 0;
        flow.source = Address::NONE;
        flow.destination = Address::NONE;
        if frame.load(ETHERNET_LEN - 2, &mut words[0]) {
            match u16::from_be(words[0]) {
                V4::ETHERTYPE => parse_ip::<V4>(frame, ipv4, words, flow),
                V6::ETHERTYPE => parse_ip::<V6>(frame, ipv6, words, flow),
                _ => {}
            }
        }
    }
}

#[inline(always)]
fn parse_ip<A: Version>(
    frame: &impl Frame,
    header: &mut A::Header,
    ports: &mut [u16; 2],
    flow: &mut DroppedFlow,
) {
    if !frame.load(ETHERNET_LEN, header) {
        return;
    }
    (flow.source, flow.destination) = (header.source().to_address(), header.destination().to_address());
    flow.protocol = header.next_protocol().into();
    let has_ports = flow.protocol == Protocol::Tcp as u32 || flow.protocol == Protocol::Udp as u32;
    if has_ports && !header.is_later_fragment() && frame.load(ETHERNET_LEN + header.length(), ports) {
        (flow.source_port, flow.destination_port) = (u16::from_be(ports[0]), u16::from_be(ports[1]));
    }
}
