//! Reads the names that NVIDIA's driver gives to the GPUs. Its device plugin and its DRA driver use those names.

use std::collections::BTreeMap;
use std::path::Path;

use eniac_model::hardware::{GpuIdentities, GpuIdentity, PciAddress};

use super::files::{entries, read};

/// Returns the GPUs of `known` that the driver still lists in `procfs`, and at most one more. Reading an idle GPU makes
/// the driver initialise it, which takes seconds.
pub fn identify_next_gpu(procfs: &Path, known: &GpuIdentities) -> GpuIdentities {
    let listed: BTreeMap<_, _> =
        entries(&procfs.join("gpus")).map(|(address, folder)| (PciAddress(address), folder)).collect();
    let mut identities = known.clone();
    identities.retain(|address, _| listed.contains_key(address));
    let mut unknown = listed.into_iter().filter(|(address, _)| !known.contains_key(address));
    identities.extend(unknown.find_map(|(address, folder)| {
        Some((address, parse(&read::<String>(&folder.join("information"))?)?))
    }));
    identities
}

fn parse(information: &str) -> Option<GpuIdentity> {
    let field = |name: &str| information.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    // The driver prints question marks for a UUID that it could not read.
    let uuid = field("GPU UUID:").filter(|uuid| !uuid.contains('?'))?;
    Some(GpuIdentity { uuid: uuid.into(), minor: field("Device Minor:")?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_identified_once_the_driver_knows_its_uuid() {
        let information =
            |uuid| format!("Model: \t\t NVIDIA A100\nGPU UUID: \t {uuid}\nDevice Minor: \t 3\n");
        assert_eq!(parse(&information("GPU-6d0a")), Some(GpuIdentity { uuid: "GPU-6d0a".into(), minor: 3 }));
        assert_eq!(parse(&information("GPU-????????-????")), None);
    }
}
