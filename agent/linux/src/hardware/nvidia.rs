//! Reads the names that NVIDIA's driver gives to the GPUs. Its device plugin and its DRA driver use those names.

use std::path::Path;

use eniac_model::hardware::{GpuIdentities, GpuIdentity, PciAddress};

use super::files::{entries, read};

/// Returns the GPUs that the driver lists in `procfs`. A GPU in `known` is not read again, because reading an idle GPU
/// makes the driver initialise it, which takes seconds.
pub fn gpu_identities(procfs: &Path, known: &GpuIdentities) -> GpuIdentities {
    let identify = |(address, folder): (String, std::path::PathBuf)| {
        let address = PciAddress(address);
        let identity =
            known.get(&address).cloned().or_else(|| parse(&read::<String>(&folder.join("information"))?))?;
        Some((address, identity))
    };
    entries(&procfs.join("gpus")).filter_map(identify).collect()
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
