//! Failures of the kernel's interfaces, each with what was being done.

use std::error::Error as StdError;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not a BPF file system", .0.display())]
    NoBpffs(PathBuf),
    #[error("the map pinned at {} is not of the layout that its folder promises", .0.display())]
    ForeignPin(PathBuf),
    #[error("the maps at {} are those of another release", .0.display())]
    OtherRelease(PathBuf),
    #[error("this release's layout cannot hold {entries} of the open flows in the map {map}")]
    WouldLoseFlows { map: String, entries: usize },
    #[error("eniac has no maps at {}", .0.display())]
    NotInstalled(PathBuf),
    #[error("the programs cannot be put on {link}: {obstacle}")]
    HookTaken { link: String, obstacle: String },
    #[error("could not {action}: {reason}")]
    Failed { action: String, reason: String },
}

impl Error {
    /// What the operator can do about it.
    pub fn fix(&self) -> String {
        match self {
            Self::NoBpffs(path) => format!(
                "Run `mount -t bpf bpf {0}` on the node. In a container, mount the node's {0} at the same path.",
                path.display()
            ),
            Self::ForeignPin(_) => "Remove that pin. If it is a NAT table, translated connections will break.".into(),
            Self::OtherRelease(_) => "Use the `eniac` of the release that ran last.".into(),
            Self::WouldLoseFlows { .. } => {
                "Run the release that ran last, whose programs go on meanwhile. Or drain the node and reboot it.".into()
            }
            Self::NotInstalled(_) => {
                "Run this as root, on a node where the agent has run since it booted. `eniac doctor` says why it has not."
                    .into()
            }
            Self::HookTaken { link, .. } => format!(
                "Give {link} a clsact qdisc in place of any ingress one, and move other filters off priority {}.",
                crate::attach::Programs::OF_ENIS.priority
            ),
            Self::Failed { .. } => {
                "eniac needs Linux 6.1 or later, the node's network namespace, a writable /proc/sys/net, and root \
                 with CAP_NET_ADMIN, CAP_BPF and CAP_PERFMON."
                    .into()
            }
        }
    }
}

pub(crate) trait Doing<T> {
    /// Names the action that failed, as the words after "could not".
    fn doing(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: StdError + 'static> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|error| Error::Failed { action: action.into(), reason: causes(&error) })
    }
}

pub(crate) fn causes(error: &(dyn StdError + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
