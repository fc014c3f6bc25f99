//! `cargo xtask`: sets up, builds, lints, tests and demonstrates eniac.

mod instance_types;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Regenerate the agent's table of instance types
    InstanceTypes {
        /// The output of `aws ec2 describe-instance-types --output json`
        file: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    let Task::InstanceTypes { file } = Task::parse();
    instance_types::generate(&file)
}
