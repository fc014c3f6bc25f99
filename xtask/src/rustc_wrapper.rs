//! Lets cargo run xtask as its `RUSTC_WRAPPER`, so that xtask can give individual crates flags that a cargo profile
//! cannot set.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use anyhow::Result;

use crate::{clippy_build, sdk, static_link};

/// This variable is set when xtask runs as the wrapper. Its value is the user's own wrapper, or is empty.
const WRAPPER_VARIABLE: &str = "XTASK_WRAPS_RUSTC";

pub fn enable(cargo: &mut Command) -> Result<&mut Command> {
    let user_wrapper = env::var_os("RUSTC_WRAPPER").unwrap_or_default();
    Ok(cargo.env(WRAPPER_VARIABLE, user_wrapper).env("RUSTC_WRAPPER", env::current_exe()?))
}

/// If cargo started this process as the wrapper, replaces the process with rustc, and returns only if that fails.
/// Otherwise returns `None`.
pub fn exec_rustc_if_wrapping() -> Option<io::Error> {
    let user_wrapper = env::var_os(WRAPPER_VARIABLE)?;
    let mut words: Vec<_> =
        [user_wrapper].into_iter().filter(|word| !word.is_empty()).chain(env::args_os().skip(1)).collect();
    clippy_build::rewrite(&mut words);
    let mut rustc = Command::new(words.first()?);
    rustc.args(&words[1..]);
    if links_shipped_program(&words) {
        static_link::add_flags(&mut rustc);
    }
    if builds_unit_tests(&words) {
        // Unit tests compile their crate a second time and run only briefly, so optimising them wastes time. This
        // level also turns on overflow checks.
        rustc.arg("-Copt-level=0");
    }
    sdk::skip_unused_code(&mut rustc, |name| has_option(&words, "--crate-name", name));
    Some(rustc.exec())
}

fn links_shipped_program(words: &[OsString]) -> bool {
    has_option(words, "--crate-type", "bin")
        && static_link::PROGRAMS.iter().any(|name| has_option(words, "--crate-name", &name.replace('-', "_")))
}

fn builds_unit_tests(words: &[OsString]) -> bool {
    let is_root = |word| ["src/lib.rs", "src/main.rs"].iter().any(|root| Path::new(word).ends_with(root));
    words.iter().any(|word| word == "--test") && words.iter().any(is_root)
}

fn has_option(words: &[OsString], option: &str, value: &str) -> bool {
    words.windows(2).any(|pair| pair[0] == option && pair[1] == value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn only_the_final_crates_of_the_shipped_programs_are_static() {
        let links = |line| links_shipped_program(&words(line));
        assert!(links("rustc --crate-name eniac_cni main.rs --crate-type bin"));
        assert!(!links("rustc --crate-name eniac_cni lib.rs --crate-type lib"));
        assert!(!links("rustc --crate-name eniac main.rs --test"));
        assert!(!links("rustc --crate-name eniac_sim main.rs --crate-type bin"));
    }

    #[test]
    fn programs_and_integration_tests_stay_optimised() {
        let is_unit = |line| builds_unit_tests(&words(line));
        assert!(is_unit("rustc --crate-name eniac agent/eniac/src/lib.rs --test"));
        assert!(is_unit("rustc --crate-name eniac_ipam agent/ipam/src/lib.rs --test"));
        assert!(!is_unit("rustc --crate-name eniac agent/eniac/src/main.rs --crate-type bin"));
        assert!(!is_unit("rustc --crate-name e2e tests/e2e/tests/e2e/main.rs --test"));
    }
}
