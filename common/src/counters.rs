//! The counters that the programs keep. Their numbers and labels never change, and those of a removed counter are not
//! reused.

/// Declares an enum of counters, each with a number and a label.
///
/// bpftool prints a variant's name, so each variant is named by its label, as the metrics spell it. The code uses the
/// constant that is declared for each variant.
macro_rules! counters {
    ($(#[$enum_doc:meta])* $name:ident { $($(#[$doc:meta])* $constant:ident = $number:literal, $label:ident;)* }) => {
        $(#[$enum_doc])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[expect(non_camel_case_types, reason = "bpftool prints these names")]
        pub enum $name {
            $($label = $number,)*
        }

        #[expect(non_upper_case_globals, reason = "the constants are used like variants")]
        impl $name {
            $($(#[$doc])* pub const $constant: Self = Self::$label;)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$label),*];

            /// The name in metrics and in `eniac status`.
            pub const fn label(self) -> &'static str {
                match self {
                    $(Self::$label => stringify!($label),)*
                }
            }
        }
    };
}

/// Like `counters!`, and also declares a struct with one field for each counter. The numbers must count up from 0.
macro_rules! counters_with_struct {
    (
        $(#[$struct_doc:meta])* struct $counts:ident;
        $(#[$enum_doc:meta])* $name:ident { $($(#[$doc:meta])* $constant:ident = $number:literal, $label:ident;)* }
    ) => {
        counters! { $(#[$enum_doc])* $name { $($(#[$doc])* $constant = $number, $label;)* } }

        $(#[$struct_doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $counts {
            $($label: u64,)*
        }

        $(const _: () = assert!(core::mem::offset_of!($counts, $label) == $number * size_of::<u64>());)*

        impl $counts {
            /// Returns the counters, indexed by their numbers.
            #[inline(always)]
            pub fn as_array_mut(&mut self) -> &mut [u64; $name::ALL.len()] {
                // SAFETY: the struct has a C layout, and one `u64` for each counter.
                unsafe { &mut *core::ptr::from_mut(self).cast() }
            }

            pub fn get(&self, counter: $name) -> u64 {
                match counter {
                    $($name::$label => self.$label,)*
                }
            }
        }
    };
}

counters! {
    /// Why a program dropped a packet.
    DropReason {
        /// The destination is an address of this node that no pod holds.
        NoPod = 1, no_pod;
        /// The ENI by which the packet must leave is gone or has no carrier.
        EniDown = 2, eni_down;
        /// A new flow found the table of connection records full.
        NatTableFull = 3, nat_table_full;
        /// A new flow found no free port towards its destination.
        NatPortsExhausted = 4, nat_ports_exhausted;
        /// A fragment arrived before the first fragment of its datagram, and the first did not arrive in time,
        /// or there was no space to keep the fragment meanwhile.
        OrphanFragment = 5, orphan_fragment;
        /// The kernel could not make the packet writable.
        RewriteFailed = 6, rewrite_failed;
        /// A SYN reuses the ports of a cached connection that was reset, and the agent has not yet closed that
        /// connection's conntrack entry.
        ResetPending = 7, reset_pending;
        /// The packet exceeds the card's budget for its direction.
        OverBudget = 8, over_budget;
        /// The guard received a packet for an address of the pool that no pod holds.
        Unheld = 9, unheld;
        /// The gateway of the pod's branch has not answered ARP yet.
        NoVlanRouter = 10, no_vlan_router;
        /// A strict-mode pod sent a packet that cannot go through the VPC: anything but unicast from its own address.
        Fenced = 11, fenced;
        /// A pod sent from an address that is not its own. IPv4 is counted only on a node with network policy.
        ForgedSource = 12, forged_source;
        /// The packet is to an egress-only address (a pod's address in the IP family that it otherwise lacks), or is
        /// from such an address and cannot be translated.
        EgressOnly = 13, egress_only;
        /// The table of connection records is nearly full, and the new flow's pod already has its share of the records.
        NatShareSpent = 14, nat_share_spent;
        /// A new flow arrived while the agent was moving the connection records to a new table, or a packet
        /// arrived while the agent was moving its flow to conntrack.
        NatMoving = 15, nat_moving;
        /// An IPsec policy of the node covers the translated packet, which would otherwise leave unencrypted.
        IpsecPolicy = 16, ipsec_policy;
        /// While the agent is down, a reset with a wrong sequence number arrived for an idle connection that was
        /// cached.
        InexactReset = 17, inexact_reset;
        /// Netfilter translated a packet to or from a strict-mode pod, so it would bypass the pod's security groups.
        BypassesGroups = 18, bypasses_groups;
        /// Network policy does not let the server's pod accept the connection.
        PolicyIngress = 19, policy_ingress;
        /// Network policy does not let the client's pod open the connection.
        PolicyEgress = 20, policy_egress;
        /// Netfilter gave a new connection the addresses and ports of an open direct flow. The retransmitted SYN gets
        /// another port.
        PortsInUse = 21, ports_in_use;
    }
}

impl DropReason {
    #[inline(always)]
    pub fn is_policy(self) -> bool {
        matches!(self, Self::PolicyIngress | Self::PolicyEgress)
    }
}

counters! {
    /// Something other than a drop that an operator may want to know of.
    Event {
        /// A pod's flow was given a port of one of the node's addresses.
        MappingOpened = 1, mapping_opened;
        /// A flow of the node itself was moved to another port, because a pod's flow was using the port.
        HostPortMoved = 2, host_port_moved;
        /// A flow of the node itself went out without a connection record, because its table was full.
        HostFlowUntracked = 3, host_flow_untracked;
        /// A fragment arrived before the first fragment of its datagram, and was stored to wait for the first.
        EarlyFragment = 4, early_fragment;
        /// A striped pod's flow was given a lane.
        FlowStriped = 5, flow_striped;
        /// A record was evicted for a new flow before it had expired.
        RecordEvicted = 6, record_evicted;
        /// The remote port of a flow from outside was rewritten, because a translated flow had the same ports.
        RemotePortMoved = 7, remote_port_moved;
        /// In the mode `audit`, a connection was forwarded that would have been dropped as `policy_ingress`.
        PolicyIngressAudited = 8, policy_ingress_audited;
        /// In the mode `audit`, a connection was forwarded that would have been dropped as `policy_egress`.
        PolicyEgressAudited = 9, policy_egress_audited;
        /// A connection was given to the flow log, whether or not the log had space for it.
        FlowLogged = 10, flow_logged;
    }
}

counters_with_struct! {
    /// One CPU's counts. This is the only entry of the map `cache_counts`.
    struct CacheCounts;
    /// What the flow cache did with a packet.
    CacheCount {
        Hit = 0, hit;
        /// The packet took the stack path. One of the counters below then counts it too, unless the packet is delivered
        /// to the node or dropped there.
        Miss = 1, miss;
        /// A cache entry was written. Each counter below is a reason why none was.
        Learned = 2, learned;
        /// The packet is not plain TCP or UDP: it has another protocol or IP options, or is a fragment.
        UnusualPacket = 3, unusual_packet;
        /// The packet is a SYN, FIN or RST, or follows a FIN or RST.
        OpeningOrClosing = 4, opening_or_closing;
        /// The flow is not yet old enough to cache.
        YoungFlow = 5, young_flow;
        /// The packet that left is not the packet that came in: it was encapsulated, decapsulated, copied or queued.
        OtherPacket = 6, other_packet;
        /// The network stack changed more than the packet's addresses and ports.
        Mangled = 7, mangled;
        /// One of the two links has opted out, or has a filter or qdisc that is not eniac's.
        LinkExcluded = 8, link_excluded;
        /// The packet went from one ENI to another.
        NoPod = 9, no_pod;
        /// There was no space for the connection record or the cache entry.
        TableFull = 10, table_full;
        /// The cache is being turned off (`CacheMode::Draining`), or the agent's heartbeat has expired.
        Paused = 11, paused;
        /// The packet is to or from port 53. Network policy agents and DNS caches must see every such packet.
        Dns = 12, dns;
        /// The TCP connection sends too few packets to gain from the cache.
        SlowFlow = 13, slow_flow;
        /// The agent has yet to prepare the connection's conntrack entry, or could not find it.
        ConntrackUnprepared = 14, conntrack_unprepared;
        /// The connection is retransmitting, or has closed its window.
        Stalled = 15, stalled;
        /// The packet of a direct flow was forwarded by its connection record, and is neither a hit nor a miss.
        Direct = 16, direct;
        /// A new flow took the direct path.
        DirectOpened = 17, direct_opened;
    }
}

impl CacheCount {
    pub fn is_reason_not_to_cache(self) -> bool {
        !matches!(self, Self::Hit | Self::Miss | Self::Learned | Self::Direct | Self::DirectOpened)
    }
}
