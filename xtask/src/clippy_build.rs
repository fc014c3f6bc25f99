//! Runs clippy on the workspace against the dependencies that `cargo xtask build` compiles.
//!
//! `cargo clippy` shares nothing with a build, and would spend minutes on checking the AWS SDK again. So xtask runs
//! `cargo build` with clippy as the compiler of the workspace's crates, and stops each of them before code generation.
//! Cargo keeps those crates' files apart from a real build's.

use std::ffi::OsString;

pub const CLIPPY: &str = "clippy-driver";

/// The crates that must be compiled in full, because cargo runs them as build scripts or links them into one.
const BUILD_CRATES: [&str; 2] = ["build_script_build", "bpf_toolchain"];

/// If `words` is a command line of clippy's, makes it deny warnings and write only the crate's metadata.
pub fn rewrite(words: &mut Vec<OsString>) {
    if !words.iter().any(|word| word == CLIPPY) {
        return;
    }
    if !words.iter().any(|word| BUILD_CRATES.iter().any(|name| word == name)) {
        for word in words.iter_mut() {
            let Some(text) = word.to_str() else { continue };
            if text.starts_with("--emit=") {
                *word = "--emit=dep-info,metadata".into();
            } else if let Some(library) = text.strip_suffix(".rlib") {
                *word = format!("{library}.rmeta").into();
            }
        }
    }
    words.push("-Dwarnings".into());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> String {
        let mut words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        rewrite(&mut words);
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn only_clippys_crates_stop_before_code_generation() {
        let options = "--emit=dep-info,link --extern a=liba.rlib";
        assert_eq!(
            rewritten(&format!("clippy-driver rustc --crate-name e2e {options}")),
            "clippy-driver rustc --crate-name e2e --emit=dep-info,metadata --extern a=liba.rmeta -Dwarnings"
        );
        let build_script = format!("clippy-driver rustc --crate-name build_script_build {options}");
        assert_eq!(rewritten(&build_script), format!("{build_script} -Dwarnings"));
        let dependency = format!("rustc --crate-name tokio {options}");
        assert_eq!(rewritten(&dependency), dependency);
    }
}
