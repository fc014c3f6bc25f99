//! Whether the container runtime would use eniac, and find its plugin.

use std::fs;
use std::path::PathBuf;

use super::report::Verdict;
use crate::install;
use crate::settings::Settings;

pub fn check(settings: &Settings) -> Verdict {
    let ours = install::config_path(settings);
    let entries = fs::read_dir(&settings.cni_config_dir).into_iter().flatten().flatten();
    let is_config = |path: &PathBuf| {
        path.is_file()
            && path
                .extension()
                .is_some_and(|it| ["conf", "conflist", "json"].iter().any(|known| it == *known))
    };
    let first = entries.map(|entry| entry.path()).filter(is_config).min().filter(|first| *first < ours);
    // Such as Multus's, which hands each pod on.
    let delegates = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|text| text.contains("eniac"));
    if let Some(rival) = first.filter(|path| !delegates(path)) {
        return Verdict::error(
            format!(
                "the runtime takes the first CNI config by name, and {} comes before eniac's",
                rival.display()
            ),
            "Remove it, and what writes it. If it is Multus's, have that delegate to 05-eniac.conflist.",
        );
    }
    let plugin = install::plugin_path(settings);
    match (ours.exists(), plugin.is_file()) {
        (false, _) => Verdict::Ok("eniac's is not written yet, and none would come before it".into()),
        (true, true) => Verdict::Ok(format!("{} is the one in use", ours.display())),
        (true, false) => Verdict::error(
            format!("eniac's CNI config is in use, but there is no {}", plugin.display()),
            "Restart the agent, which installs it. If the runtime looks elsewhere, set HOST_CNI_BIN_PATH.",
        ),
    }
}
