//! Links the shipped programs statically, so that they do not depend on a machine's libc.
//!
//! In RUSTFLAGS, the `crt-static` flag would make cargo compile every dependency again, so it is added to the final
//! crates only. The tests then run the same binaries that ship.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::architecture::Architecture;

pub const NODE_PROGRAMS: [&str; 2] = ["eniac", "eniac-cni"];
pub const KUBECTL_PLUGIN: &str = "kubectl-eniac";
pub const PROGRAMS: [&str; 3] = [NODE_PROGRAMS[0], NODE_PROGRAMS[1], KUBECTL_PLUGIN];

pub fn add_flags(rustc: &mut Command) {
    let resolver = bpf_toolchain::workspace().join("xtask/src/static_nss.c");
    rustc.arg("-Ctarget-feature=+crt-static").arg(format!("-Clink-arg={}", resolver.display()));
}

/// Returns true if a 64-bit, little-endian ELF file has no program interpreter.
pub fn is_static(program: &Path) -> Result<bool> {
    const PT_INTERP: usize = 3;
    let elf = fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let number = |at: usize, size: usize| {
        Some(elf.get(at..at.checked_add(size)?)?.iter().rfold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    };
    let segments = || -> Option<Vec<_>> {
        // These are the ELF header's e_phoff, e_phentsize and e_phnum.
        let table = number(32, 8)?;
        let size = number(54, 2)?;
        let count = number(56, 2)?;
        (0..count).map(|index| number(table.checked_add(index * size)?, 4)).collect()
    };
    let kinds = if elf.starts_with(b"\x7fELF\x02\x01") { segments() } else { None };
    let kinds = kinds.with_context(|| format!("{} is not a 64-bit Linux program", program.display()))?;
    Ok(!kinds.contains(&PT_INTERP))
}

pub fn is_built_for(program: &Path, architecture: Architecture) -> Result<bool> {
    let elf = fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let e_machine: u16 = match architecture {
        Architecture::Amd64 => 62,
        Architecture::Arm64 => 183,
    };
    Ok(elf.get(18..20) == Some(&e_machine.to_le_bytes()))
}

/// Plain `cargo build` links dynamically, and cargo cannot tell the difference. This function removes
/// dynamically linked programs, so that the next build links them again. Returns true if it found any.
pub fn discard_dynamic(folder: &Path) -> Result<bool> {
    let mut found = false;
    for program in PROGRAMS.map(|name| folder.join(name)) {
        if !is_static(&program)? {
            let inode = program.metadata()?.ino();
            let outputs = fs::read_dir(folder.join("deps"))?.flatten();
            let mut hard_links =
                outputs.filter(|file| file.metadata().is_ok_and(|metadata| metadata.ino() == inode));
            hard_links.try_for_each(|file| fs::remove_file(file.path()))?;
            found = true;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dynamic_program_and_a_text_file_are_not_reported_as_static() {
        assert!(!is_static(&std::env::current_exe().unwrap()).unwrap());
        assert!(is_static(&bpf_toolchain::workspace().join("LICENSE")).is_err());
    }
}
