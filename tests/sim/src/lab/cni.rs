//! Runs a node's chain of CNI plugins, as libcni does. The caller must be in the node's namespaces.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::sandbox::Sandbox;
use super::{Node, program_folder};
use crate::os::{file_names_in, tools};

pub enum CniOutcome {
    /// Every plugin succeeded. After an ADD, this holds the last plugin's result.
    Done(Option<Value>),
    /// A plugin failed with this exit code and output.
    Failed { code: u8, output: String },
}

type Plugin = Map<String, Value>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigList {
    cni_version: String,
    name: String,
    plugins: Vec<Plugin>,
}

pub struct Chain {
    list: ConfigList,
    folders: Vec<PathBuf>,
}

impl Chain {
    pub fn load(node: &Node) -> Result<Self> {
        let configs = node.cni_config_folder();
        let Some(name) = file_names_in(&configs).into_iter().find(|name| name.ends_with(".conflist")) else {
            // A real runtime would fail without a config. Calling the plugin anyway shows the plugin's own
            // error message.
            let plugins = vec![Plugin::from_iter([("type".into(), json!("eniac-cni"))])];
            let list = ConfigList { cni_version: "1.0.0".into(), name: "eniac".into(), plugins };
            return Ok(Self { list, folders: vec![program_folder()?] });
        };
        let file = configs.join(name);
        let read = || -> Result<ConfigList> {
            let list: ConfigList = serde_json::from_slice(&fs::read(&file)?)?;
            ensure!(!list.plugins.is_empty(), "the file lists no plugins");
            Ok(list)
        };
        let list = read().with_context(|| format!("cannot use {}; correct or remove it", file.display()))?;
        Ok(Self { list, folders: vec![node.cni_bin_folder(), "/usr/lib/cni".into(), "/opt/cni/bin".into()] })
    }

    pub fn add(&self, sandbox: &Sandbox, netns: &Path) -> Result<CniOutcome> {
        let mut result = None;
        for plugin in &self.list.plugins {
            match self.call("ADD", plugin, sandbox, netns, result.as_ref())? {
                CniOutcome::Done(next) => result = next,
                failed => return Ok(failed),
            }
        }
        Ok(CniOutcome::Done(result))
    }

    pub fn del(&self, sandbox: &Sandbox, netns: &Path) -> Result<CniOutcome> {
        let cached = sandbox.result.clone().map(|result| self.convert_to_config_version(result));
        for plugin in self.list.plugins.iter().rev() {
            if let failed @ CniOutcome::Failed { .. } =
                self.call("DEL", plugin, sandbox, netns, cached.as_ref())?
            {
                return Ok(failed);
            }
        }
        Ok(CniOutcome::Done(None))
    }

    /// Converts a cached result to the current config's version, as libcni does. Before 1.0.0, each address
    /// has a `version` field with its family.
    fn convert_to_config_version(&self, mut result: Value) -> Value {
        result["cniVersion"] = json!(self.list.cni_version);
        let addresses = result.get_mut("ips").and_then(Value::as_array_mut).into_iter().flatten();
        for entry in addresses.filter_map(Value::as_object_mut) {
            entry.remove("version");
            if self.list.cni_version.starts_with("0.") {
                let is_ipv6 =
                    entry.get("address").and_then(Value::as_str).is_some_and(|address| address.contains(':'));
                entry.insert("version".into(), json!(if is_ipv6 { "6" } else { "4" }));
            }
        }
        result
    }

    fn call(
        &self,
        cni_command: &str,
        plugin: &Plugin,
        sandbox: &Sandbox,
        netns: &Path,
        previous: Option<&Value>,
    ) -> Result<CniOutcome> {
        let program = self.find(plugin)?;
        let container = sandbox.container_id();
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};\
             K8S_POD_INFRA_CONTAINER_ID={container};K8S_POD_UID={}",
            sandbox.namespace(),
            sandbox.pod,
            sandbox.pod_uid()
        );
        let mut command = Command::new(&program);
        command
            .env_clear()
            .env("PATH", tools::search_path())
            .env("CNI_COMMAND", cni_command)
            .env("CNI_CONTAINERID", container)
            .env("CNI_NETNS", netns)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", arguments)
            .env("CNI_PATH", std::env::join_paths(&self.folders)?);
        let input = serde_json::to_vec(&self.input(plugin, sandbox, previous))?;
        let output = tools::run_with_input(&mut command, &input)
            .with_context(|| format!("cannot run {}", program.display()))?;

        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if !output.status.success() {
            // As in a shell, a plugin that a signal killed has the exit code 128 plus the signal's number.
            let code = output.status.code().or(output.status.signal().map(|signal| 128 + signal));
            return Ok(CniOutcome::Failed {
                code: code.and_then(|code| code.try_into().ok()).unwrap_or(1),
                output: text,
            });
        }
        let result = (cni_command == "ADD").then(|| serde_json::from_str(&text)).transpose();
        Ok(CniOutcome::Done(
            result.with_context(|| format!("{} gave no JSON result: {text:?}", program.display()))?,
        ))
    }

    /// The plugin's stdin. Its `runtimeConfig` has only the capabilities that the plugin declares.
    fn input(&self, plugin: &Plugin, sandbox: &Sandbox, previous: Option<&Value>) -> Plugin {
        let mut input = plugin.clone();
        input.insert("cniVersion".into(), json!(self.list.cni_version));
        input.insert("name".into(), json!(self.list.name));
        if let Some(result) = previous {
            input.insert("prevResult".into(), result.clone());
        }

        let mut runtime_config = Map::new();
        runtime_config.insert("io.kubernetes.cri.pod-annotations".into(), json!(sandbox.annotations));
        if !sandbox.ports.is_empty() {
            runtime_config.insert("portMappings".into(), json!(sandbox.ports));
        }
        if let Some(limits) = bandwidth(sandbox) {
            runtime_config.insert("bandwidth".into(), limits);
        }
        runtime_config
            .retain(|name, _| plugin.get("capabilities").is_some_and(|declared| declared[name] == true));
        if !runtime_config.is_empty() {
            input.insert("runtimeConfig".into(), runtime_config.into());
        }
        input
    }

    fn find(&self, plugin: &Plugin) -> Result<PathBuf> {
        let name = plugin.get("type").and_then(Value::as_str).filter(|name| !name.contains('/'));
        let name =
            name.context("a plugin in the CNI configuration has no usable `type`; give its file name")?;
        self.folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()).with_context(|| {
            format!(
                "the CNI plugin {name} is not in {:?}; eniac-cni comes from `cargo xtask build`, \
                 the standard ones from the package containernetworking-plugins",
                self.folders
            )
        })
    }
}

/// The `bandwidth` capability that containerd derives from a pod's annotations, in bits per second. This
/// function accepts whole numbers with an optional `k`, `M` or `G`.
fn bandwidth(sandbox: &Sandbox) -> Option<Value> {
    let mut limits = Map::new();
    for direction in ["ingress", "egress"] {
        let Some(text) = sandbox.annotations.get(&format!("kubernetes.io/{direction}-bandwidth")) else {
            continue;
        };
        let digits = text.replace('G', "000M").replace('M', "000k").replace('k', "000");
        limits.insert(format!("{direction}Rate"), json!(digits.parse::<u64>().ok()?));
        limits.insert(format!("{direction}Burst"), json!(u32::MAX));
    }
    (!limits.is_empty()).then_some(limits.into())
}
