//! Links the two shipped programs statically, so that they run whatever a node's libc.
//!
//! In RUSTFLAGS, the flag would have cargo compile every dependency again. So xtask stands between cargo and
//! rustc, and adds it to the two final crates alone. The tests then run the very binaries that ship.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};

pub const PROGRAMS: [&str; 2] = ["eniac", "eniac-cni"];
/// Holds the user's own wrapper, or nothing.
const WRAPPING: &str = "XTASK_WRAPS_RUSTC";

pub fn enable(cargo: &mut Command) -> Result<&mut Command> {
    let users = env::var_os("RUSTC_WRAPPER").unwrap_or_default();
    Ok(cargo.env(WRAPPING, users).env("RUSTC_WRAPPER", env::current_exe()?))
}

/// Becomes rustc if cargo started this process in its place, and then returns only on failure.
pub fn wrap_rustc() -> Option<io::Error> {
    let users = env::var_os(WRAPPING)?;
    let words: Vec<_> =
        [users].into_iter().filter(|it| !it.is_empty()).chain(env::args_os().skip(1)).collect();
    let mut rustc = Command::new(words.first()?);
    rustc.args(&words[1..]);
    if links_shipped_program(&words) {
        let resolver = bpf_toolchain::workspace().join("xtask/src/static_nss.c");
        rustc.arg("-Ctarget-feature=+crt-static").arg(format!("-Clink-arg={}", resolver.display()));
    }
    crate::sdk::defer_code(&mut rustc, |name| has(&words, "--crate-name", name));
    Some(rustc.exec())
}

fn links_shipped_program(words: &[OsString]) -> bool {
    has(words, "--crate-type", "bin")
        && PROGRAMS.iter().any(|name| has(words, "--crate-name", &name.replace('-', "_")))
}

fn has(words: &[OsString], option: &str, value: &str) -> bool {
    words.windows(2).any(|pair| pair[0] == option && pair[1] == value)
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
    fn only_the_final_crates_of_the_shipped_programs_are_static() {
        let links = |line: &str| links_shipped_program(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        assert!(links("rustc --crate-name eniac_cni main.rs --crate-type bin"));
        assert!(!links("rustc --crate-name eniac_cni lib.rs --crate-type lib"));
        assert!(!links("rustc --crate-name eniac main.rs --test"));
        assert!(!links("rustc --crate-name eniac_sim main.rs --crate-type bin"));
    }

    #[test]
    fn a_dynamic_program_and_a_text_file_are_not_taken_for_static() {
        assert!(!is_static(&env::current_exe().unwrap()).unwrap());
        assert!(is_static(&bpf_toolchain::workspace().join("LICENSE")).is_err());
    }
}
