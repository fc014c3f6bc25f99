//! eniac's tc and XDP programs. `docs/internals/architecture.md` describes the datapath, and `docs/concepts.md`
//! defines its terms. The *stack path* is the kernel's own forwarding, through netfilter and routing.
//!
//! ```text
//! pod ─▶ from_pod ─▶ netfilter, routing ─▶ to_eni ─▶ ENI
//! pod ◀─ to_pod ◀─ netfilter, routing ◀─ from_eni ◀─ guard_eni ◀─ ENI
//! ```
//!
//! [`hooks`] runs the stages of each tc program, in this order:
//!
//! | Program     | Hook              | Stage                                         | Module             |
//! |-------------|-------------------|-----------------------------------------------|--------------------|
//! | `from_pod`  | host veth ingress | 1. Look up the flow cache                     | `cache`            |
//! |             |                   | 2. Forward on the direct path                 | `direct`           |
//! |             |                   | 3. Recognise a reply, for network policy      | `policy`           |
//! |             |                   | 4. Check the source, and enforce strict mode  | `source_check`     |
//! |             |                   | 5. Keep teams' pools apart                    | `teams`            |
//! | `to_eni`    | ENI egress        | 1. Keep the flow apart from direct flows      | `direct::exit`     |
//! |             |                   | 2. Keep teams' pools apart                    | `teams`            |
//! |             |                   | 3. Enforce network policy                     | `policy`           |
//! |             |                   | 4. Select the ENI, and apply SNAT             | `egress`, `nat`    |
//! |             |                   | 5. Learn a flow cache entry                   | `cache`            |
//! |             |                   | 6. Enforce the egress budget                  | `budget`           |
//! |             |                   | 7. Add a branch pod's VLAN tag                | `branch`           |
//! | `guard_eni` | ENI XDP           | Run the guard, and enforce the ingress budget | `guard`, `budget`  |
//! | `from_eni`  | ENI ingress       | 1. Do the same, unless `guard_eni` has        | `guard`, `budget`  |
//! |             |                   | 2. Remove a branch pod's VLAN tag             | `branch`           |
//! |             |                   | 3. Look up the flow cache                     | `cache`            |
//! |             |                   | 4. Forward on the direct path                 | `direct`           |
//! |             |                   | 5. Recognise a reply, for network policy      | `policy`           |
//! |             |                   | 6. Reverse SNAT                               | `ingress`, `nat`   |
//! |             |                   | 7. Keep teams' pools apart                    | `teams`            |
//! | `to_pod`    | host veth egress  | 1. Restore a direct flow's Service address    | `direct::exit`     |
//! |             |                   | 2. Enforce network policy                     | `policy`           |
//! |             |                   | 3. Enforce strict mode                        | `branch::strict`   |
//! |             |                   | 4. Keep teams' pools apart                    | `teams`            |
//! |             |                   | 5. Learn a flow cache entry                   | `cache`            |
//! | `to_node`   | socket lookup     | Enforce network policy                        | `policy`           |
//! | `to_link`   | any other egress  | Enforce network policy                        | `policy`           |
//! | `from_link` | any other ingress | Recognise a reply, for network policy         | `policy`           |
//!
//! A cache hit or a direct packet skips the stack path. It is redirected to the destination pod, or to stage 6 of
//! `to_eni`. Each of the four main programs also passes its packets to [`accounting`].
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "this target has atomic operations only as intrinsics")]
#![expect(clippy::needless_borrows_for_generic_args, reason = "a key that is passed by value is copied")]

mod accounting;
mod any_bit_pattern;
mod atomic;
mod branch;
mod budget;
mod cache;
mod checksum_state;
mod clock;
mod connections;
mod direct;
mod drops;
mod egress;
mod ethernet;
mod guard;
mod hooks;
mod ingress;
mod maps;
mod monitor;
mod nat;
mod packet;
mod packet_scratch;
mod policy;
mod redirect;
mod rewrite;
mod route;
mod scratch;
mod sctp;
mod socket_tuple;
mod source_check;
mod tag;
mod teams;
mod transport;
mod verdict;
mod verifier;
mod version;

use core::hint::cold_path;

use aya_ebpf::bindings::{sk_action, xdp_action};
use aya_ebpf::macros::{classifier, sk_lookup, xdp};
use aya_ebpf::programs::{SkLookupContext, TcContext, XdpContext};

use crate::version::{V4, V6, has_ipv6};

/// Declares a tc program, and its IPv6 counterpart to which it passes IPv6 packets by a tail call. `$index` is the
/// counterpart's index in the map `ipv6_programs`.
macro_rules! program {
    ($(#[$doc:meta])* $name:ident, $for_ipv6:ident, $index:literal) => {
        $(#[$doc])*
        #[classifier]
        pub fn $name(ctx: TcContext) -> i32 {
            if packet::has_ethertype::<V6>(&ctx) && has_ipv6() {
                cold_path();
                // SAFETY: no live value has a destructor for the tail call to skip. If the map has no program at the
                // index, the call returns.
                unsafe { maps::IPV6_PROGRAMS.tail_call(&ctx, $index) };
            }
            hooks::$name::<V4>(&ctx)
        }

        #[classifier]
        pub fn $for_ipv6(ctx: TcContext) -> i32 {
            hooks::$name::<V6>(&ctx)
        }
    };
}

program! {
    /// Runs on each ENI's ingress, before netfilter. It reverses SNAT, and records flows that are opened from outside.
    from_eni, from_eni_ipv6, 0
}

program! {
    /// Runs on each ENI's egress, after netfilter. It selects the ENI that may send the packet, and applies SNAT.
    to_eni, to_eni_ipv6, 1
}

program! {
    /// Runs on the ingress of a pod's host veth, for the flow cache, network policy, the source check and strict mode.
    from_pod, from_pod_ipv6, 2
}

program! {
    /// Runs on the egress of a pod's host veth, for the flow cache, network policy and strict mode.
    to_pod, to_pod_ipv6, 3
}

/// Runs when the node looks for a socket that would accept a new TCP connection or a UDP datagram. It enforces network
/// policy on pods' connections to the node, which leave by no link.
#[sk_lookup]
pub fn to_node(ctx: SkLookupContext) -> u32 {
    if policy::is_on() && !policy::to_node(&ctx) { sk_action::SK_DROP } else { sk_action::SK_PASS }
}

/// Runs on the ingress of each link that is neither an ENI nor a pod's veth, while the node has network policy.
#[classifier]
pub fn from_link(ctx: TcContext) -> i32 {
    hooks::from_link(&ctx)
}

/// Runs on the egress of the links that have `from_link`. It enforces network policy on pods' packets.
#[classifier]
pub fn to_link(ctx: TcContext) -> i32 {
    hooks::to_link(&ctx)
}

/// Changes a connection record for the agent, which runs this program directly. Returns 1 if anything changed.
#[classifier]
pub fn edit_record(ctx: TcContext) -> i32 {
    // SAFETY: this program is attached nowhere, so its only input is the request with which the agent runs it.
    unsafe { connections::edit::apply(&ctx) }.into()
}

/// Runs the guard in an ENI's driver. Without `frags`, no driver would accept the program at a jumbo MTU.
#[xdp(frags)]
pub fn guard_eni(ctx: XdpContext) -> u32 {
    match guard::in_xdp(&ctx) {
        Ok(()) => xdp_action::XDP_PASS,
        Err(reason) => {
            maps::count_drop(reason);
            monitor::record(&ctx, reason);
            accounting::drops::in_xdp(ctx.ctx, reason);
            xdp_action::XDP_DROP
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can reach this loop, so a loaded program cannot panic.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 4] = *b"GPL\0";
