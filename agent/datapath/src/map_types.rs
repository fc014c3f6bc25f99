//! The layouts of the pinned maps' keys and values, which an upgrade needs.
//!
//! The kernel has them as BTF, but gives that only to a process with `CAP_SYS_ADMIN`, which the agent lacks: see
//! `bpf_btf_get_fd_by_id()` in kernel/bpf/syscall.c. So each folder of pins has a copy in the array `map_types`, as
//! JSON that is padded with spaces. Any release may read it, so its format can never change.

use std::collections::BTreeMap;
use std::io;

use aya::maps::{Array, IterableMap, MapData};
use eniac_linux::bpf::btf::Btf;
use eniac_linux::bpf::shape::Shape;
use eniac_linux::{Context, Error};
use serde::{Deserialize, Serialize};

use crate::pins::Pins;

pub const NAME: &str = "map_types";
type Chunk = [u8; 1024];

/// The release with layout 1 stored no types. These are from its object file.
const LAYOUT_1: &str = include_str!("map_types_v1.json");

#[derive(Clone, Serialize, Deserialize)]
pub struct MapType {
    pub key: Shape,
    pub value: Shape,
}

/// The types by the map's name.
pub type MapTypes = BTreeMap<String, MapType>;

/// Stores the types of the maps that `pins` has from the object file `elf`, unless that has been done.
pub fn store(elf: &[u8], pins: &Pins) -> Result<(), Error> {
    if pins.path(NAME).exists() {
        return Ok(());
    }
    let types = of_object(elf).context("read the types of the maps")?;
    let mut json =
        serde_json::to_vec(&types).map_err(io::Error::from).context("write the types of the maps")?;
    json.resize(json.len().next_multiple_of(size_of::<Chunk>()), b' ');
    let (chunks, _) = json.as_chunks();
    let mut map =
        Array::<_, Chunk>::create(chunks.len() as u32, 0).context(format!("create the map {NAME}"))?;
    for (index, chunk) in (0..).zip(chunks) {
        map.set(index, chunk, 0).context(format!("write the map {NAME}"))?;
    }
    map.map().pin(pins.path(NAME)).context(format!("pin the map {NAME}"))
}

/// Returns no types for a folder whose release stored none.
pub fn read(pins: &Pins) -> Result<MapTypes, Error> {
    let json = if pins.path(NAME).exists() {
        let map: Array<MapData, Chunk> = pins.open_as(NAME)?;
        map.iter().collect::<Result<Vec<_>, _>>().context(format!("read the map {NAME}"))?.concat()
    } else if *pins == Pins::of_layout(1) {
        LAYOUT_1.into()
    } else {
        return Ok(MapTypes::new());
    };
    serde_json::from_slice(&json).map_err(io::Error::from).context(format!("read the map {NAME}"))
}

fn of_object(elf: &[u8]) -> io::Result<MapTypes> {
    let object = aya_obj::Object::parse(elf).map_err(io::Error::other)?;
    let data = object.btf.as_ref().map(aya_obj::btf::Btf::to_bytes).unwrap_or_default();
    let btf = Btf::parse(&data).ok_or(io::ErrorKind::InvalidData)?;
    let describe = |(name, map): (String, aya_obj::Map)| {
        let aya_obj::Map::Btf(aya_obj::maps::BtfMap { def, .. }) = map else { return None };
        Some((
            name,
            MapType { key: btf.shape(def.btf_key_type_id)?, value: btf.shape(def.btf_value_type_id)? },
        ))
    };
    Ok(object.maps.into_iter().filter_map(describe).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_reads_back_unchanged() {
        let types: MapTypes = serde_json::from_str(LAYOUT_1).unwrap();
        // The release pinned 35 maps, and `ipv6_programs` is never converted.
        assert_eq!(types.len(), 34);
        assert_eq!(types["cache_counts"].value, Shape::Number { size: 8, is_signed: false });
        assert_eq!(serde_json::to_string(&types).unwrap(), LAYOUT_1.replace('\n', ""));
    }
}
