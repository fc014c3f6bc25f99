//! Reads typed values from a map's bytes.
//!
//! Root can write any bytes into a pinned map, and an enum or a `bool` with an unknown value is undefined behaviour. So
//! the bytes are validated before they become a value.

use std::mem::offset_of;

use eniac_common::{
    Address, AddressUse, Branch, CacheStage, CacheState, Card, Connection, CpuTraffic, DestinationClass,
    DirectControl, DirectState, DropReason, DropStats, DroppedFlow, End, EndMatch, Eni, EniKind, EniRole,
    Exception, ExceptionScope, Flow, FlowAction, FlowKey, FlowPath, Guard, Hop, IpsecControl, IpsecPolicy,
    Lanes, LinkKind, LoggedFlow, LoggedFlowKey, Meter, NatLoad, NextHop, Opener, Outside, OwnedAddress,
    Owner, PacketPath, PendingTraffic, Pod, PolicyQuery, PolicyState, PolicyVerdict, PortRange, Protocol,
    Purpose, RecordKey, ServiceEndpoint, ServiceKey, ServicePage, StackFlow, State, TcpPeer, TrafficCounts,
    TrafficKey, VlanGateway, Volume, XfrmVersion,
};

/// A type whose bytes can be validated.
///
/// # Safety
/// Given `size_of::<Self>()` bytes, `is_valid` must return true only if they are a valid value of the type.
pub(crate) unsafe trait FromBytes: Copy {
    fn is_valid(bytes: &[u8]) -> bool;
}

/// Returns `None` if `bytes` has the wrong length, or holds an unknown enum variant or a `bool` other than 0 or 1.
pub(crate) fn from_bytes<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    if bytes.len() != size_of::<T>() || !T::is_valid(bytes) {
        return None;
    }
    // SAFETY: the bytes have the size of a `T`, and `is_valid` has accepted them.
    Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// Validates the field at `offset` in a struct's bytes. `_field` only tells the compiler the field's type.
fn is_valid_field<S, F: FromBytes>(bytes: &[u8], offset: usize, _field: fn(S) -> F) -> bool {
    F::is_valid(&bytes[offset..][..size_of::<F>()])
}

/// Whether `bytes` holds an enum's discriminant. Both architectures that EC2 has are little-endian.
fn is_discriminant(bytes: &[u8], discriminant: u32) -> bool {
    u64::from(discriminant).to_le_bytes().starts_with(bytes)
}

// SAFETY: 0 and 1 are the two values of a `bool`.
unsafe impl FromBytes for bool {
    fn is_valid(bytes: &[u8]) -> bool {
        matches!(bytes, [0 | 1])
    }
}

// SAFETY: an array is valid if each of its elements is.
unsafe impl<T: FromBytes, const N: usize> FromBytes for [T; N] {
    fn is_valid(bytes: &[u8]) -> bool {
        bytes.chunks(size_of::<T>()).all(T::is_valid)
    }
}

// SAFETY: only the discriminant of a variant is accepted.
unsafe impl FromBytes for DropReason {
    fn is_valid(bytes: &[u8]) -> bool {
        Self::ALL.iter().any(|reason| is_discriminant(bytes, *reason as u32))
    }
}

macro_rules! impl_for_integers {
    ($($name:ty),*) => {$(
        // SAFETY: any bytes are a valid integer.
        unsafe impl FromBytes for $name {
            fn is_valid(_: &[u8]) -> bool {
                true
            }
        }
    )*};
}

macro_rules! impl_for_enums {
    ($($name:ident { $($variant:ident),* })*) => {$(
        // SAFETY: the enum has no fields, and only the discriminant of a variant is accepted.
        unsafe impl FromBytes for $name {
            fn is_valid(bytes: &[u8]) -> bool {
                // This pattern fails to compile if a variant is missing from the list.
                let _ = |($(Self::$variant)|*): Self| ();
                $(is_discriminant(bytes, Self::$variant as u32))||*
            }
        }
    )*};
}

macro_rules! impl_for_structs {
    ($($name:ident $(<$parameter:ident>)? { $($field:ident),* })*) => {$(
        // SAFETY: a struct is valid if each of its fields is.
        unsafe impl $(<$parameter: FromBytes>)? FromBytes for $name $(<$parameter>)? {
            fn is_valid(bytes: &[u8]) -> bool {
                // This pattern fails to compile if a field is missing from the list.
                let _ = |Self { $($field: _),* }: Self| ();
                $(is_valid_field(bytes, offset_of!(Self, $field), |value: Self| value.$field))&&*
            }
        }
    )*};
}

impl_for_integers!(u8, u16, u32, u64, i8, i16, i32, i64);

impl_for_enums! {
    AddressUse { Node, Pods, Broadcast }
    CacheStage { Uncached, Requested, Allowed, Refused, ResetConfirmed }
    DestinationClass { SameNode, SameZone, OtherZone, PrivateNetwork, Outside }
    End { Local, Remote }
    EniKind { Interface, Efa, Trunk, Other }
    EniRole { Primary, Pods, Foreign }
    ExceptionScope { AllFlows, ServiceFlows, OtherFlows }
    FlowPath { Stack, Direct, Leaving, Moving }
    Guard { Off, Xdp, Tc }
    LinkKind { Pod, Eni }
    NextHop { Gateway, Neighbour, Pod }
    Opener { Unknown, Pod, Peer }
    Owner { Pod, Host }
    PacketPath { Stack, Cached, Direct }
    PolicyVerdict { Unseen, Adopted, Allowed, Audited, Denied, FromNode }
    Protocol { Other, Icmp, Tcp, Udp, Gre, Sctp }
    Purpose { Nat, Cache, CacheOnVeth, PolicyOnEni, PolicyOnVeth }
    State { Opening, Established, ClosedInside, ClosedOutside, Closed, Reset, Retransmitting }
}

impl_for_structs! {
    Address { ipv6_head, ipv4 }
    Branch { vlan, mac, gateway, strict_veth }
    CacheState {
        far_end, since_ms, last_packet, cached_until, reported_progress, packets, stage, local_spoke,
        remote_spoke
    }
    Card {
        slots, slots_used, pods, carries_ip, has_efa, reserved, paced, efa_device, numa_node, pcie_root,
        accelerators, group, ip_mbps,
        egress_budget, ingress_budget
    }
    Connection {
        inside, inside_port, state, last_seen, opened_ms, slot, inside_remote_port, opener, purpose,
        unassured, policy, local, remote, cache, direct
    }
    CpuTraffic { totals, pending }
    DirectControl { open_until_ns, exceptions, is_enabled, has_current_services, udp_timeout_excess }
    DirectState {
        dialled, dialled_port, client_port, to_local, to_remote, path, is_service, unanswered_seconds, generation
    }
    DropStats { packets, first_ns, last_ns }
    DroppedFlow { reason, ifindex, protocol, source, destination, source_port, destination_port, rule, audited, _pad }
    EndMatch { network, mask, ports, is_negated, _pad }
    Eni { id, link, card, device, kind, role, up, guard, address, gateway, mac, mtu, pool }
    Exception { source, destination, version, protocol, scope, _pad, rule }
    Flow { protocol, local, remote, local_port, remote_port }
    FlowAction<A> {
        key_digest, generation, expires_ns, leased_tick, queued_ns, acked, end, first_progress, largest, dscp,
        ttl, priority, to_pod, address_change, port_change, destination_class, is_logged, destination_mac,
        source_mac, out
    }
    FlowKey<A> { ifindex, protocol, source, destination, source_port, destination_port }
    Hop { ifindex, mtu, next, destination_class, macs }
    IpsecControl { first, count, copied }
    IpsecPolicy {
        source, source_mask, destination, destination_mask, source_port, source_port_mask, destination_port,
        destination_port_mask, mark, mark_mask, ifindex, protocol, is_ipv6, is_bypass, _pad
    }
    Lanes { count, ifindexes }
    LoggedFlow {
        first_ns, last_ns, sent, received, outer, eni_ifindex, drop_reason, rule, initial_sequence, opener, path,
        has_outer, is_audited, has_pod_fin, has_peer_fin, is_reset, _pad
    }
    LoggedFlowKey { flow, veth_ifindex, superseded }
    Meter { busy_until_ns, dropped, _pad }
    NatLoad { used, capacity }
    Outside { local, local_port, remote_port, remote }
    OwnedAddress { eni_ifindex, used_by }
    PendingTraffic { key, eni_ifindex, _pad, counts }
    Pod { name, veth, eni, eni_ifindex, card, device, striped_netns, next_lane, branch, pool, team }
    PolicyQuery { client, server, client_port, server_port, protocol }
    PolicyState { generation, verdict, has_origin }
    PortRange { first, last }
    RecordKey { flow, owner, _pad }
    ServiceEndpoint { address, port, _pad }
    ServiceKey { address, protocol, port, page }
    ServicePage { key_digest, total, count, stack_until, backoff, endpoints }
    StackFlow { first_seen, last_seen }
    TcpPeer { end, acked, window, repeats, seen, sent_fin, unacknowledged, retransmitting, zero_window }
    TrafficCounts {
        sent, received_by_veth, received_past_veth, sent_and_dropped, received_and_dropped, opened, accepted
    }
    TrafficKey { veth_ifindex, card, destination, _pad }
    VlanGateway { mac, branch_mac }
    Volume { packets, bytes }
    XfrmVersion { policies, newest_index, newest_added_at }
}

#[cfg(test)]
mod tests {
    use eniac_common::Now;

    use super::*;
    use crate::typed_map::bytes_of;

    const ADDRESS: Address = Address::NONE;
    const FLOW: Flow =
        Flow { protocol: Protocol::Sctp, local: ADDRESS, remote: ADDRESS, local_port: 1, remote_port: 2 };

    #[test]
    fn a_value_is_read_back_only_from_bytes_of_its_size() {
        assert_eq!(from_bytes(bytes_of(&FLOW)), Some(FLOW));
        assert_eq!(from_bytes::<Flow>(&bytes_of(&FLOW)[1..]), None);
    }

    #[test]
    fn an_unknown_variant_or_an_invalid_bool_is_refused() {
        let record = Connection::new(&FLOW, End::Local, Purpose::Nat, Now { seconds: 1, milliseconds: 0 });
        assert!(from_bytes::<Connection>(bytes_of(&record)).is_some());
        for (offset, byte) in [
            (offset_of!(Connection, state), 99),
            (offset_of!(Connection, policy.verdict), 99),
            (offset_of!(Connection, unassured), 2),
            (offset_of!(Connection, remote.zero_window), 2),
            (offset_of!(Connection, cache.stage), 99),
        ] {
            let mut bytes = bytes_of(&record).to_vec();
            bytes[offset] = byte;
            assert!(from_bytes::<Connection>(&bytes).is_none(), "{byte} at offset {offset}");
        }
    }
}
