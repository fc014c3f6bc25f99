//! Links the two shipped programs statically, so that they run whatever a node's libc.
//!
//! In RUSTFLAGS, the flag would have cargo compile every dependency again, so it is added to the two final crates
//! alone. The tests then run the very binaries that ship.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

pub const PROGRAMS: [&str; 2] = ["eniac", "eniac-cni"];

pub fn add_flags(rustc: &mut Command) {
    let resolver = bpf_toolchain::workspace().join("xtask/src/static_nss.c");
    rustc.arg("-Ctarget-feature=+crt-static").arg(format!("-Clink-arg={}", resolver.display()));
}

/// Whether a 64-bit, little-endian ELF file names no interpreter.
pub fn is_static(program: &Path) -> Result<bool> {
    const PT_INTERP: usize = 3;
    let elf = fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let number = |at: usize, size: usize| {
        Some(elf.get(at..at.checked_add(size)?)?.iter().rfold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    };
    let segments = || -> Option<Vec<_>> {
        let (table, size, count) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
        (0..count).map(|index| number(table.checked_add(index * size)?, 4)).collect()
    };
    let kinds = segments().filter(|_| elf.starts_with(b"\x7fELF\x02\x01"));
    let kinds = kinds.with_context(|| format!("{} is not a 64-bit Linux program", program.display()))?;
    Ok(!kinds.contains(&PT_INTERP))
}

/// Plain `cargo build` links dynamically, and cargo cannot tell the difference. Removes what it left, so that
/// the next build links again. Returns whether there was any.
pub fn discard_dynamic(folder: &Path) -> Result<bool> {
    let mut found = false;
    for program in PROGRAMS.map(|name| folder.join(name)) {
        if !is_static(&program)? {
            let inode = program.metadata()?.ino();
            let outputs = fs::read_dir(folder.join("deps"))?.flatten();
            let mut same = outputs.filter(|file| file.metadata().is_ok_and(|it| it.ino() == inode));
            same.try_for_each(|file| fs::remove_file(file.path()))?;
            found = true;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dynamic_program_and_a_text_file_are_not_taken_for_static() {
        assert!(!is_static(&std::env::current_exe().unwrap()).unwrap());
        assert!(is_static(&bpf_toolchain::workspace().join("LICENSE")).is_err());
    }
}
