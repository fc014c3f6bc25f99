//! Builds the eBPF programs with a different map layout, by editing a copy of their source. The tests of upgrades use
//! the result as the object of another release.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::process::{self, Run, step};

const NAME: &str = "other-layout";
/// The edits to the copied source. Each is a file, a text that must occur in that file exactly once, and its
/// replacement.
const EDITS: &[(&str, &str, &str)] = &[
    // Two fields of a map's key are swapped.
    (
        "common/src/flow.rs",
        "    pub local: Address,\n    pub remote: Address,\n",
        "    pub remote: Address,\n    pub local: Address,\n",
    ),
    // Map values grow, and enum variants are added or renumbered.
    (
        "common/src/connection/record.rs",
        "#[repr(u8)]\n#[derive(Clone, Copy, Debug, PartialEq, Eq)]\npub enum State",
        "#[repr(u32)]\n#[derive(Clone, Copy, Debug, PartialEq, Eq)]\npub enum State",
    ),
    ("common/src/connection/record.rs", "Established = 1", "Established = 9"),
    ("common/src/node.rs", "pub struct Config {", "pub struct Config { pub added: u64,"),
    ("common/src/node.rs", "pub struct Eni {", "pub struct Eni { pub added: u32,"),
    ("common/src/node.rs", "pub struct Pod {", "pub struct Pod { pub added: u32,"),
    ("common/src/node.rs", "    Excluded = 1,", "    Excluded = 1, Added = 2,"),
    ("common/src/counters.rs", "MappingOpened = 1,", "MappingOpened = 60,"),
    // The binary is renamed, because its object would otherwise overwrite the real object in the shared target folder.
    ("ebpf/Cargo.toml", "[[bin]]\nname = \"eniac-ebpf\"", "[[bin]]\nname = \"other-layout\""),
];

/// Builds the edited programs, and copies their object to `programs/examples`.
pub fn build(programs: &Path) -> Result<()> {
    step("Building the programs with another layout");
    let copy = bpf_toolchain::workspace().join("target").join(NAME);
    fs::create_dir_all(&copy)?;
    // The workspace's Cargo.toml is copied because `common` inherits settings from it.
    let mut cp = process::command("cp");
    cp.current_dir(bpf_toolchain::workspace()).args([
        "-R",
        "--preserve=timestamps",
        "Cargo.toml",
        "common",
        "ebpf",
    ]);
    cp.arg(&copy).run()?;
    for (file, old, new) in EDITS {
        let path = copy.join(file);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            text.matches(old).count() == 1,
            "{file} does not have {old:?} once; bring {} up to date",
            file!()
        );
        fs::write(&path, text.replace(old, new))?;
    }
    bpf_toolchain::cargo("build").current_dir(copy.join("ebpf")).run()?;
    fs::copy(bpf_toolchain::object().with_file_name(NAME), programs.join("examples").join(NAME))?;
    Ok(())
}
