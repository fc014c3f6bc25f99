//! `eniac uninstall`. It works from the kernel's state alone, and can be run again if it is interrupted.

use std::fs;
use std::io::{self, ErrorKind, IsTerminal};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use clap::Args;
use eniac_aws_node::names::IPAMD_SOCKET;
use eniac_aws_node::{checkpoints, detect, hand_back};
use eniac_config::Settings;
use eniac_daemon::install::{self, EarlierConfig};
use eniac_datapath::{EmptyClsact, Installation, InstalledPod};
use eniac_linux::{files, lock};
use eniac_model::Problem;
use eniac_model::protocol::SOCKET;
use eniac_model::veth::VethOwner;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Args)]
pub struct Uninstall {
    /// Write aws-node's checkpoints and ip rules first, so that it can take the running pods back.
    #[arg(long)]
    hand_back: bool,
    /// Uninstall even though pods are running, which lose their network.
    #[arg(long, conflicts_with = "hand_back")]
    force: bool,
    /// Only list the pods and connections that would break.
    #[arg(long)]
    dry_run: bool,
    /// Do not ask, even on a terminal.
    #[arg(long, short)]
    yes: bool,
    /// Afterwards wait for SIGTERM, as a DaemonSet's pod must.
    #[arg(long, conflicts_with = "dry_run")]
    then_wait: bool,
    /// The folder of the checkpoint.
    #[arg(long, env = "ENIAC_STATE_DIR", value_name = "ENIAC_STATE_DIR", default_value = "/var/lib/eniac")]
    state_dir: PathBuf,
}

pub fn check_uninstalled() -> Result<(), Problem> {
    if Installation::exists() {
        return Err(Problem::new("eniac's programs are still on this node", "Run `eniac uninstall`."));
    }
    Ok(())
}

impl Uninstall {
    pub async fn run(&self, settings: &Settings) -> Result<(), Problem> {
        let stopped = signal(SignalKind::terminate());
        self.uninstall(settings).await?;
        if self.then_wait
            && let Ok(mut stopped) = stopped
        {
            stopped.recv().await;
        }
        Ok(())
    }

    async fn uninstall(&self, settings: &Settings) -> Result<(), Problem> {
        let _agent_lock = if self.dry_run { None } else { Some(lock::take_agent_lock()?) };
        let Some(installation) = Installation::find().await? else {
            print_line("eniac has no programs on this node.");
            return if self.dry_run { Ok(()) } else { self.remove_files(settings) };
        };
        print_line(&self.describe_losses(&installation, settings));
        if self.dry_run {
            return Ok(());
        }
        if !self.hand_back && !self.force && !installation.pods.is_empty() {
            return Err(Problem::new(
                format!(
                    "nothing was changed, since {} running pods would lose their network",
                    installation.pods.len()
                ),
                "Drain the node first, or leave the pods to aws-node with --hand-back (the chart's \
                 uninstall=hand-back). To cut them off, pass --force (uninstall=force).",
            ));
        }
        self.confirm()?;

        // If the maps are gone, no pods are known, so aws-node's existing checkpoints must not be overwritten.
        if self.hand_back && installation.has_all_maps() {
            detect::wait_until_stopped(&settings.node.aws_checkpoint, true).await?;
            hand_back::write_checkpoints(&installation.pods, &settings.node.aws_checkpoint)?;
            hand_back::prepare(&installation).await?;
        } else if !self.hand_back {
            installation.remove_addresses().await?;
        }
        // eniac's files are not removed earlier, because the runtime switches to aws-node's config once eniac's is
        // gone.
        self.remove_files(settings)?;
        // aws-node needs its checkpoints as long as any pod keeps its network. Without a hand-back no pod does, so the
        // checkpoints that eniac wrote for aws-node, perhaps in an earlier hand-back, are removed.
        if !self.hand_back && installation.has_all_maps() {
            let paths = checkpoints::paths(&settings.node.aws_checkpoint);
            paths
                .filter(|path| checkpoints::written_by_aws_node(path).is_none())
                .try_for_each(|path| remove(&path))?;
        }
        let empty_clsact = if self.hand_back { EmptyClsact::Keep } else { EmptyClsact::Remove };
        hand_back::remove(installation, empty_clsact).await?;
        print_line(if self.hand_back {
            "Handed back. Let aws-node run on this node now."
        } else {
            "Uninstalled."
        });
        print_line(
            "The ENIs stay attached, and are deleted with the instance. aws-node adopts all but the teams'.",
        );
        Ok(())
    }

    /// Lists the pods and connections that the uninstall or hand-back will break.
    fn describe_losses(&self, installation: &Installation, settings: &Settings) -> String {
        let other_family = |address: IpAddr| {
            format!("it keeps that address, but loses {}", if address.is_ipv4() { "IPv4" } else { "IPv6" })
        };
        let loss = |pod: &InstalledPod| match &pod.eni {
            _ if !self.hand_back => Some("it will have no network".to_owned()),
            _ if let Some(team) = &pod.team => {
                Some(format!("its Namespace chose ENIConfig {team:?}, and aws-node has no pools for teams"))
            }
            None => Some("its address is on no ENI".to_owned()),
            Some(_)
                if owner_of(pod).and_then(|owner| owner.branch).is_some_and(|eni| eni.branch.ipv6_alone) =>
            {
                Some("it has IPv6 alone, and a branch's IPv6 is not handed back".to_owned())
            }
            Some(_) if pod.branch.is_some() => pod.other_address.map(other_family),
            Some(eni) if eni.is_trunk => Some("aws-node keeps no pods on a trunk".to_owned()),
            Some(eni) if eni.slot.card.0 > 0 && !settings.node.multi_nic => Some(format!(
                "it is on card {}, which aws-node manages only with ENABLE_MULTI_NIC",
                eni.slot.card
            )),
            Some(_) => pod.other_address.map(other_family),
        };
        let name = |pod: &InstalledPod| {
            let name = owner_of(pod).map(|owner| owner.pod).filter(|name| !name.is_empty());
            eniac_output::text::printable(&name.unwrap_or_else(|| pod.link.name.clone()))
        };
        let pods = installation.pods.iter();
        let mut losses: Vec<_> = pods
            .filter_map(|pod| Some(format!("\n  pod {} at {}: {}", name(pod), pod.address, loss(pod)?)))
            .collect();
        losses.sort();
        if installation.translated_flows > 0 {
            losses.push(format!(
                "\n  translated connections to outside the VPC: {}",
                installation.translated_flows
            ));
        }
        if installation.striped_flows > 0 {
            losses.push(format!("\n  striped connections: {}", installation.striped_flows));
        }
        if let Some(earlier) = EarlierConfig::find(settings).filter(EarlierConfig::leads_to_eniac) {
            losses.push(format!(
                "\n  {}: it delegates to eniac, so no pod starts until the program that wrote it is pointed at the next CNI config",
                earlier.path.display()
            ));
        }
        if losses.is_empty() {
            "Every pod and connection will survive.".into()
        } else {
            format!("These will not survive:{}", losses.concat())
        }
    }

    fn confirm(&self) -> Result<(), Problem> {
        if self.yes || !io::stdin().is_terminal() || eniac_output::text::confirms("Go on?") {
            return Ok(());
        }
        Err(Problem::new("nothing was changed", "Drain the node first, or answer y."))
    }

    /// Removes eniac's CNI config, plugin, sockets and state files. A hand-back leaves the plugin installed, because
    /// CRI-O deletes a pod with the plugin that added it.
    fn remove_files(&self, settings: &Settings) -> Result<(), Problem> {
        let state = fs::read_dir(&self.state_dir).into_iter().flatten().flatten().map(|file| file.path());
        let is_ours = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("checkpoint.") || name == "cluster.json"
        };
        let is_socket_stale = UnixStream::connect(IPAMD_SOCKET)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        let mut files = vec![install::config_path(settings), SOCKET.into()];
        if !self.hand_back {
            files.push(install::plugin_path(settings));
        }
        if is_socket_stale {
            files.push(IPAMD_SOCKET.into());
        }
        files.into_iter().chain(state.filter(is_ours)).try_for_each(|path| remove(&path))
    }
}

fn owner_of(pod: &InstalledPod) -> Option<VethOwner> {
    VethOwner::from_alias(pod.link.alias.as_deref()?)
}

fn remove(path: &Path) -> Result<(), Problem> {
    files::remove(path).map_err(|error| {
        Problem::new(
            format!("{} cannot be removed: {error}", path.display()),
            "Run this as root, with that folder writable.",
        )
    })
}

/// Prints a line and ignores errors, since a closed pipe must not stop the uninstall halfway.
fn print_line(line: &str) {
    eniac_output::text::print(&format!("{line}\n"));
}
