//! Putting the plugins and their config where the container runtime looks for them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eniac_cni::protocol::Problem;
use serde_json::json;

use crate::files;
use crate::settings::Settings;

const PLUGIN: &str = "eniac-cni";
/// aws-node's. `portmap` names a pod's rules after the network, so under another name DEL would leave them behind.
pub const NETWORK_NAME: &str = "aws-cni";
/// Those that the config may chain, and `loopback`, without which containerd starts no pod.
const STANDARD_PLUGINS: [&str; 4] = ["bandwidth", "loopback", "portmap", "tuning"];

pub fn plugin_path(settings: &Settings) -> PathBuf {
    settings.cni_bin_dir.join(PLUGIN)
}

/// Copies the plugins from beside the agent. Those that are not there are expected to be installed.
pub fn plugin(settings: &Settings) -> Result<(), Problem> {
    let installed = plugin_path(settings);
    let beside_agent = |name| std::env::current_exe().and_then(|agent| fs::read(agent.with_file_name(name)));
    standard_plugins(&settings.cni_bin_dir, &settings.flags.cni_version, |name| beside_agent(name).ok())?;
    match beside_agent(PLUGIN) {
        Ok(binary) => write_if_changed(&installed, &binary, 0o755, "HOST_CNI_BIN_PATH"),
        Err(_) if installed.exists() => Ok(()),
        Err(error) => Err(Problem::new(
            format!("{PLUGIN} is neither at {} nor readable beside eniac: {error}", installed.display()),
            format!("Put {PLUGIN} in the same folder as eniac."),
        )),
    }
}

fn standard_plugins(
    folder: &Path,
    cni_version: &str,
    shipped: impl Fn(&'static str) -> Option<Vec<u8>>,
) -> Result<(), Problem> {
    // The packages' refuse this version, so the node's own are what makes it work.
    let is_kept = |name: &&str| cni_version == "1.1.0" && folder.join(name).exists();
    for name in STANDARD_PLUGINS.into_iter().filter(|name| !is_kept(name)) {
        if let Some(binary) = shipped(name) {
            write_if_changed(&folder.join(name), &binary, 0o755, "HOST_CNI_BIN_PATH")?;
        }
    }
    Ok(())
}

/// Runtimes take the first config by name, and aws-node's begins with 10.
pub fn config_path(settings: &Settings) -> PathBuf {
    settings.cni_config_dir.join("05-eniac.conflist")
}

pub fn config(settings: &Settings) -> Result<(), Problem> {
    let mut plugins = vec![
        json!({
            "type": PLUGIN,
            "vethPrefix": settings.veth_prefix,
            "mtu": settings.pod_mtu,
            "capabilities": { "io.kubernetes.cri.pod-annotations": true },
        }),
        json!({ "type": "portmap", "capabilities": { "portMappings": true }, "snat": true }),
    ];
    if settings.chains_bandwidth {
        plugins.push(json!({ "type": "bandwidth", "capabilities": { "bandwidth": true } }));
    }
    if settings.disables_pod_ipv6 {
        let off =
            ["all", "default", "lo"].map(|link| (format!("net.ipv6.conf.{link}.disable_ipv6"), json!("1")));
        plugins.push(json!({ "type": "tuning", "sysctl": serde_json::Map::from_iter(off) }));
    }
    let list = json!({ "cniVersion": settings.flags.cni_version, "name": NETWORK_NAME, "plugins": plugins });
    write_if_changed(&config_path(settings), format!("{list:#}\n").as_bytes(), 0o644, "HOST_CNI_CONFDIR_PATH")
}

fn write_if_changed(path: &Path, contents: &[u8], mode: u32, setting: &str) -> Result<(), Problem> {
    // The runtime runs these as root, so one that others could change is replaced too.
    let is_alike = |found: fs::Metadata| {
        files::is_own(&found) && found.mode() & 0o7777 == mode && found.len() == contents.len() as u64
    };
    if fs::metadata(path).is_ok_and(is_alike) && fs::read(path).is_ok_and(|current| current == contents) {
        return Ok(());
    }
    files::replace(path, contents, mode).map_err(|error| {
        let fix = format!(
            "Make that folder writable, or set {setting} to the one that the container runtime reads."
        );
        Problem::new(format!("{} cannot be written: {error}", path.display()), fix)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_own_plugins_stay_at_a_version_that_the_shipped_ones_refuse() {
        for (version, portmap) in [("1.0.0", "shipped"), ("1.1.0", "own")] {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join("portmap"), "own").unwrap();
            standard_plugins(folder.path(), version, |_| Some("shipped".into())).unwrap();
            let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
            assert_eq!([read("portmap"), read("loopback")], [portmap, "shipped"]);
        }
    }
}
