//! Finding and removing mappings.

use eniac_common::{Address, Config, Flow, Mapping, Outside};

use super::{now, shares};
use crate::maps::{HOST_NAT, NAT, NAT_INDEX, NatTable};
use crate::rewrite::Endpoint;
use crate::version::Version;

/// Whose flow it is. Host sockets and whatever netfilter masquerades are the host's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Pod,
    Host,
}

impl Owner {
    #[inline(always)]
    pub fn table(self) -> &'static NatTable {
        if self == Self::Pod { &NAT } else { &HOST_NAT }
    }

    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Pod { Self::Host } else { Self::Pod }
    }
}

#[inline(always)]
pub fn entry(owner: Owner, outside: &Flow) -> Option<&'static mut Mapping> {
    // SAFETY: the memory stays a `Mapping` for this run, though another's if the entry is removed meanwhile. Other
    // CPUs may write it too, but each field that they change is one aligned word, valid whichever write wins.
    owner.table().get_ptr_mut(outside).map(|mapping| unsafe { &mut *mapping })
}

#[inline(always)]
pub fn alive(owner: Owner, outside: &Flow, config: &Config) -> Option<&'static mut Mapping> {
    entry(owner, outside).filter(|mapping| mapping.is_alive(outside.protocol, config.timeouts, now()))
}

#[inline(always)]
pub fn by_outside(outside: &Flow, config: &Config) -> Option<&'static mut Mapping> {
    alive(Owner::Pod, outside, config).or_else(|| alive(Owner::Host, outside, config))
}

#[inline(always)]
pub fn indexed(inside: &Flow) -> Option<&'static Outside> {
    // SAFETY: the memory stays an `Outside` for this run. Should it pass to another entry, the caller finds that the
    // mapping is not its flow's.
    unsafe { NAT_INDEX.get(inside) }
}

/// The live mapping of `inside`. Sets `outside` to what the outside sees of it, and clears away a dead one.
#[inline(always)]
pub fn by_inside<A: Version>(
    owner: Owner,
    inside: &Flow,
    config: &Config,
    outside: &mut Endpoint<A>,
) -> Option<&'static mut Mapping> {
    let key = &indexed(inside)?.flow(inside);
    // The port may have been swept, or have gone to another flow.
    if let Some(mapping) = entry(owner, key)
        && mapping.inside.is(&inside.local)
        && mapping.inside_port == inside.local_port
    {
        if mapping.is_alive(inside.protocol, config.timeouts, now()) {
            *outside = Endpoint::local_of(key);
            return Some(mapping);
        }
        discard(owner, key, &inside.local);
    }
    let _ = NAT_INDEX.remove(inside);
    None
}

/// Removes a mapping of `holder`. One that is already gone is no failure: the agent sweeps too.
#[inline(always)]
pub fn discard(owner: Owner, outside: &Flow, holder: &Address) {
    if owner.table().remove(outside).is_ok() && owner == Owner::Pod {
        shares::closed(holder);
    }
}

#[inline(always)]
pub fn remove<A: Version>(owner: Owner, inside: &Flow, outside: &Endpoint<A>) {
    discard(
        owner,
        &Flow { local: outside.address.widened(), local_port: outside.port, ..*inside },
        &inside.local,
    );
    let _ = NAT_INDEX.remove(inside);
}
