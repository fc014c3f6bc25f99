//! What the programs count. Numbers and labels are stable: a retired one stays reserved.

macro_rules! counted {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $number:literal, $label:literal;)* }) => {
        $(#[$about])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$doc])* $variant = $number,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in metrics and in `eniac status`.
            pub const fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)*
                }
            }
        }
    };
}

counted! {
    /// Why a program dropped a packet.
    DropReason {
        /// The destination is an address of this node that no pod holds.
        NoPod = 1, "no_pod";
        /// The ENI by which the packet must leave is gone or has no carrier.
        EniDown = 2, "eni_down";
        /// A new flow found the table of mappings full.
        NatTableFull = 3, "nat_table_full";
        /// A new flow found no free port towards its destination.
        NatPortsExhausted = 4, "nat_ports_exhausted";
        /// A pod's fragment came before the first one, which alone says whether to translate.
        OrphanFragment = 5, "orphan_fragment";
        /// The kernel could not make the packet writable.
        RewriteFailed = 6, "rewrite_failed";
    }
}

counted! {
    /// Something other than a drop that an operator may want to know of.
    Event {
        /// A pod's flow was given a port of the node's address.
        MappingOpened = 1, "mapping_opened";
        /// A flow of the node itself was moved to another port, because a pod's flow had its own.
        HostPortMoved = 2, "host_port_moved";
        /// A flow of the node itself went out unrecorded, because its table was full.
        HostFlowUntracked = 3, "host_flow_untracked";
        /// A fragment from outside came before the first one and went to the node. If it was a pod's, it is lost.
        EarlyFragment = 4, "early_fragment";
    }
}
