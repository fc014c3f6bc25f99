//! Sparing the build the machine code of the hundreds of EC2 actions that eniac never calls.

use std::ffi::OsStr;
use std::process::Command;

const CRATE: &str = "aws_sdk_ec2";
const OPTION: &str = "hint-mostly-unused";

/// Has rustc compile each of the SDK's functions only where it is used. The option is not stable yet, and
/// changes nothing but the time, so a compiler without it goes without.
pub fn defer_code(rustc: &mut Command, is_named: impl Fn(&str) -> bool) {
    let knows_option = |compiler: &OsStr| {
        let help = Command::new(compiler).env("RUSTC_BOOTSTRAP", "1").arg("-Zhelp").output();
        help.is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains(OPTION))
    };
    if is_named(CRATE) && knows_option(rustc.get_program()) {
        rustc.env("RUSTC_BOOTSTRAP", CRATE).arg(format!("-Z{OPTION}"));
    }
}
