//! The support archive that `eniac doctor --bundle` writes. It contains only what [`gather`] collects, and no file that
//! could hold a secret.

use std::fs::OpenOptions;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use eniac_datapath::live::{self, Tables};
use eniac_model::Problem;
use eniac_model::cluster::Values;
use eniac_model::doctor::Report;
use eniac_model::status::Status;
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;

use super::kernel::release_name;
use crate::inspect::flows;
use eniac_output::text;

/// The name and text of each file in the archive.
pub type Contents = Vec<(&'static str, String)>;

pub async fn gather(
    report: &Report,
    status: Option<&Status>,
    settings: &Values,
    tables: Option<&Tables>,
) -> Result<Contents, Problem> {
    let version = env!("CARGO_PKG_VERSION");
    let linux = release_name().unwrap_or_default();
    let mut contents = vec![
        (
            "about.txt",
            format!("eniac {version}\nLinux {linux} {}\n{:.0}\n", std::env::consts::ARCH, Timestamp::now()),
        ),
        ("doctor.json", text::json(report)?),
        ("settings.json", text::json(settings)?),
    ];
    if let Some(status) = status {
        contents.push(("status.json", text::json(status)?));
    }
    if let Some(tables) = tables {
        let sysctls =
            tables.sysctls().into_iter().map(|sysctl| format!("{} = {}\n", sysctl.name, sysctl.value));
        contents.push(("sysctls.txt", sysctls.collect()));
    }
    // If something cannot be read, the error goes into the archive, since that also helps with a diagnosis.
    let flows = flows::Flags::default().read().await.and_then(|flows| text::json(&flows));
    contents.push(
        flows.map_or_else(|problem| ("flows.error", format!("{problem}\n")), |json| ("flows.json", json)),
    );
    let network = live::describe_network().await;
    contents.push(("network.txt", network.unwrap_or_else(|error| format!("{error}\n"))));
    Ok(contents)
}

/// Writes the archive to `path`, or to standard output if `path` is `None`.
pub fn write(path: Option<&Path>, contents: &Contents) -> Result<(), Problem> {
    let written = match path {
        None if io::stdout().is_terminal() => Err(io::Error::other("standard output is a terminal")),
        None => pack(contents).and_then(|archive| io::stdout().write_all(&archive)),
        Some(path) => pack(contents).and_then(|archive| {
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?.write_all(&archive)
        }),
    };
    let name = path.unwrap_or(Path::new("-")).display();
    if let Err(error) = written {
        let fix = "Name a file that does not exist yet. From a container, use `--bundle - > FILE`.";
        return Err(Problem::new(format!("the bundle cannot be written to {name}: {error}"), fix));
    }
    text::note(&format!("Wrote the bundle to {name}. It names this node's pods, addresses and peers."));
    Ok(())
}

fn pack(contents: &Contents) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in contents {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(Timestamp::now().as_second().try_into().unwrap_or(0));
        archive.append_data(&mut header, format!("eniac-support/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
