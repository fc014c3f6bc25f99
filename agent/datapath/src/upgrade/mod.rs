//! Replaces the programs of another release, newer or older, while they carry traffic.
//!
//! Each pinned map's [types](crate::map_types) are known, so most changes need no migration code: a compatible map is shared, and any
//! other map is converted by the names of its fields. All of that happens in a temporary folder of pins (the *draft*),
//! and changes nothing until the new programs have passed the verifier.

mod cache_counts;
mod layout1;
mod transfer;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use eniac_linux::bpf::byte_map::ByteMap;
use eniac_linux::{Context, Error};

use self::transfer::{DescribedMap, Transfer};
use crate::load::{self, Object, Options};
use crate::meters::Meters;
use crate::pins::{self, ENI_LINKS, NODE_LINKS, POD_LINKS, Pins};
use crate::programs::{self, Programs};
use crate::typed_map::TypedMap;
use crate::{clock, map_types};

/// These maps hold the programs, the flow log's table and the types of one release, so two releases cannot share them.
const NEVER_SHARED: [&str; 3] = ["ipv6_programs", "flow_log", map_types::NAME];
const NAT_TABLES: [&str; 3] = ["nat", "host_nat", "nat_index"];
/// A [`Pause`] of new flows ends by itself after this time, in case the agent is killed during the pause.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// Loads and pins the programs and maps of `object`, and carries over the contents of the existing maps. After a
/// failure, the existing programs keep running.
pub fn load_or_upgrade(object: Object<'_>, mut options: Options) -> Result<(), Error> {
    let pins = Pins::of_layout(object.layout);
    let former = Pins::current();
    // Keep IPv6 on, since pods with IPv6 addresses may still be running.
    options.ipv6 |= former.as_ref().unwrap_or(&pins).have_ipv6();
    let capacity = |name| Some(ByteMap::open(&former.as_ref()?.path(name)).ok()?.info.capacity);
    let mut must_grow = false;
    for (table, entries) in [("nat", &mut options.nat_entries), ("host_nat", &mut options.host_nat_entries)] {
        let capacity = capacity(table).unwrap_or(*entries);
        must_grow |= *entries > capacity;
        *entries = capacity.max(*entries);
    }

    Pins::discard_drafts()?;
    let mut transfers = Vec::new();
    match former.filter(|former| must_grow || *former != pins) {
        Some(former) => transfers = upgrade(object, &former, &pins, options)?,
        None => load::load(object, &pins, options)?,
    }
    // Other folders remain after an upgrade, and also after an interrupted start.
    let others = pins.others();
    if !others.is_empty() {
        // Replace the programs before the old `ipv6_programs` is unpinned, because the kernel then empties that map
        // (`prog_array_map_clear` in kernel/bpf/arraymap.c).
        programs::replace_all(
            &pins,
            options.attach,
            &[
                Programs::FOR_ENIS,
                Programs::REQUIRED_FOR_PODS,
                Programs::FOR_PODS,
                Programs::FOR_THIRD_PARTY_LINKS,
            ],
            |_| true,
        )?;
        if let Err(error) = catch_up(&mut transfers) {
            tracing::warn!("{error}");
        }
        for other in others {
            layout1::copy_inbound_flows(&other, &pins)?;
            layout1::restore_conntrack(&other, &pins)?;
            cache_counts::migrate(&other, &pins)?;
            other.remove()?;
        }
    }
    // An interrupted start may have left the pause on. Dropping a `Pause` ends it.
    drop(Pause::of(&pins));
    Ok(())
}

fn upgrade(object: Object<'_>, former: &Pins, pins: &Pins, options: Options) -> Result<Vec<Transfer>, Error> {
    let draft = Pins::draft();
    let mut transfers = Vec::new();
    let mut pause = None;
    let mut prepare = || {
        drop(load::create_maps(object, &draft, options)?);
        transfers = share_maps(former, &draft)?;
        load::load(object, &draft, options)?;
        for link in [ENI_LINKS, POD_LINKS, NODE_LINKS].into_iter().flat_map(|folder| former.list(folder)) {
            share(former, &draft, &link)?;
        }
        catch_up(&mut transfers)?;
        require_every_flow(&transfers)?;
        // Layout 1 kept the meters in arrays, whose all-zero entries are not copied. A budget whose card has had no
        // traffic has such an entry, and needs a meter before the new programs run.
        Meters::open(&draft)?.create_for_pinned_cards(&draft)?;
        // Pause new flows. If the old programs opened a flow after the last copy of their tables, its replies would
        // find no mapping in the new tables.
        if transfers.iter().any(|transfer| NAT_TABLES.contains(&transfer.name.as_str())) {
            pause = Pause::begin(former)?;
        }
        catch_up(&mut transfers)?;
        require_every_flow(&transfers)?;
        layout1::copy_inbound_flows(former, &draft)
    };
    if let Err(error) = prepare() {
        // If this fails, the next start removes the draft.
        let _ = draft.remove();
        return Err(error);
    }

    let draft = draft.rename_to_unused()?;
    let enis = ByteMap::open(&draft.path("enis")).context("open the map enis")?;
    let is_eni = |index: u32| enis.get(&index.to_ne_bytes()).is_ok_and(|entry| entry.is_some());
    programs::replace_all(&draft, options.attach, &[Programs::FOR_ENIS], is_eni)?;
    draft.rename_to(pins)?;
    pins.make_current()?;
    let paused = pause.map_or(Duration::ZERO, |pause| pause.began.elapsed());
    let converted: Vec<_> = transfers.iter().map(|transfer| &transfer.name).collect();
    tracing::info!(layout = object.layout, ?converted, ?paused, "moved to new maps");
    for Transfer { name, lost_entries, .. } in transfers.iter().filter(|transfer| transfer.lost_entries > 0) {
        tracing::warn!(
            map = name,
            entries = lost_entries,
            "left behind the entries that this map layout cannot hold"
        );
    }
    Ok(transfers)
}

/// Fails if an entry of a NAT table could not be converted. The other maps hold only counters, caches, or entries that
/// the agent writes again.
fn require_every_flow(transfers: &[Transfer]) -> Result<(), Error> {
    match transfers
        .iter()
        .find(|transfer| transfer.lost_entries > 0 && NAT_TABLES.contains(&transfer.name.as_str()))
    {
        Some(transfer) => Err(Error::new(
            format!(
                "this release's layout cannot hold {} of the open flows in the map {}",
                transfer.lost_entries, transfer.name
            ),
            "Run the release that ran last, whose programs are still running. Or drain the node and reboot it.",
        )),
        None => Ok(()),
    }
}

/// Replaces each new map with the old map if that is compatible, and returns a transfer for each other map.
fn share_maps(former: &Pins, draft: &Pins) -> Result<Vec<Transfer>, Error> {
    let mut transfers = Vec::new();
    let (old_types, new_types) = (map_types::read(former)?, map_types::read(draft)?);
    let may_be_shared = |name: &Path| !NEVER_SHARED.map(Path::new).contains(&name);
    for name in draft.list("").into_iter().filter(|name| may_be_shared(name) && former.path(name).exists()) {
        let open = |pins: &Pins, types: &map_types::MapTypes| {
            let stored = types.get(&name.display().to_string());
            DescribedMap::open(&pins.path(&name), stored).context(format!("open the map {}", name.display()))
        };
        match (open(former, &old_types)?, open(draft, &new_types)?) {
            (old, new) if old.is_compatible_with(&new) => share(former, draft, &name)?,
            (old, _) if !old.has_keys() => {}
            // `cache_counts::migrate` converts this map once the old programs have stopped.
            _ if *name == *cache_counts::NAME && cache_counts::has_entry_per_counter(former) => {}
            (old, new) => transfers.push(Transfer::new(name.display().to_string(), old, new)),
        }
    }
    Ok(transfers)
}

/// Pins the object at `pin` in `former` under the same name in `draft`, so that both releases use one object.
fn share(former: &Pins, draft: &Pins, pin: &Path) -> Result<(), Error> {
    pins::remove_pin(&draft.path(pin))?;
    fs::hard_link(former.path(pin), draft.path(pin)).context(format!("pin {} again", pin.display()))
}

/// Copies to each new map the changes that its old map has had since the last call.
fn catch_up(transfers: &mut [Transfer]) -> Result<(), Error> {
    transfers
        .iter_mut()
        .try_for_each(|transfer| transfer.catch_up().context(format!("convert the map {}", transfer.name)))
}

/// While this value exists, no new flow gets a mapping. Flows that have a mapping are not affected.
struct Pause {
    until: TypedMap<u32, u64>,
    began: Instant,
}

impl Pause {
    fn of(pins: &Pins) -> Option<Self> {
        Some(Self { until: TypedMap::open(pins, "nat_paused_until").ok()?, began: Instant::now() })
    }

    fn begin(pins: &Pins) -> Result<Option<Self>, Error> {
        let Some(pause) = Self::of(pins) else { return Ok(None) };
        let end = clock::monotonic()? + MAX_PAUSE;
        pause.until.replace(&0, &(end.as_nanos() as u64)).context("write the map nat_paused_until")?;
        // Wait for the packets that the programs are handling now.
        std::thread::sleep(Duration::from_millis(1));
        Ok(Some(pause))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // If this write fails, the pause ends after `MAX_PAUSE`.
        let _ = self.until.replace(&0, &0);
    }
}
