//! `eniac doctor`: checks the node, AWS and the agent to find why pods have no network. It changes nothing.

mod bundle;
mod cni;
pub mod containerd;
pub mod host;
mod kernel;
mod managers;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_cni::client::Client;
use eniac_config::{Settings, withhold_value};
use eniac_daemon::doctor::{DoctorContext, not_examined};
use eniac_daemon::install;
use eniac_datapath::Installation;
use eniac_datapath::live::{Live, Tables};
use eniac_model::Problem;
use eniac_model::doctor::{CheckResult, Examination, Outcome, Report, Subject};
use eniac_model::fault::FaultCondition;
use eniac_model::protocol::{Request, SOCKET};
use eniac_model::status::{Details, Status};

use self::host::Host;
use crate::agent::ask;
use eniac_output::text;

const EXAMPLES: &str = "\
Examples:
  eniac doctor
  eniac doctor --json | jq .findings
  eniac doctor --kubeconfig /etc/eniac/kubeconfig
  eniac doctor --bundle eniac-support.tar.gz

If the agent is running, it checks AWS with its own settings and IAM role. If not, the variables of `eniac run` are used.
It exits with 0 if it finds nothing, 1 on an error, 3 on warnings alone, and 2 if it cannot run.";

/// The timeout for the agent's checks of AWS. They make a dozen EC2 calls, some of them in sequence.
const EXAMINE_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Also write a support archive without secrets, as a .tar.gz. With -, the archive replaces the report on standard output.
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "eniac-support.tar.gz")]
    bundle: Option<PathBuf>,
    /// Where the node's root folder is mounted. The default is /host if the node's files are there, or else /.
    #[arg(long, value_name = "FOLDER")]
    host_root: Option<PathBuf>,
    /// The folder of ENIConfig and Node objects, for use when no agent is running.
    #[arg(long, value_name = "FOLDER")]
    pub manifests: Option<PathBuf>,
    /// The kubeconfig for the API server, for use when no agent is running.
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
}

impl Flags {
    pub async fn run(self, mut settings: Result<Settings, Vec<Problem>>) -> Result<ExitCode, Problem> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Problem::new("most checks need root", "Run `sudo eniac doctor`."));
        }
        if let Err(mistakes) = &mut settings {
            mistakes.iter_mut().for_each(withhold_value);
        }
        let host = Host::find(self.host_root.as_deref())?;
        let tables = Live::open().and_then(|live| live.tables()).ok();
        let mut report = examine_node(host.as_ref(), settings.as_ref().ok(), tables.as_ref());
        let has_config = settings.as_ref().is_ok_and(|settings| install::config_path(settings).exists());
        let is_installed = has_config || Installation::exists() || Path::new(SOCKET).exists();
        // The status is requested first, so that a hung agent is detected without waiting for `EXAMINE_TIMEOUT`.
        let status = Client::connect().ok().map(|_| ask_for_status());
        let agent_answers = matches!(status, Some(Ok(_)));
        let by_agent =
            if agent_answers { ask::<Examination>(Request::Examine, EXAMINE_TIMEOUT).ok() } else { None };
        let examination = match (by_agent, &settings) {
            (Some(examination), _) => examination,
            (None, Ok(settings)) => {
                DoctorContext::without_agent(settings, tables.as_ref()).await.examine().await
            }
            (None, Err(_)) => not_examined("the settings are wrong"),
        };
        report.add(
            Subject::Settings,
            settings.map_or_else(CheckResult::Errors, |_| CheckResult::Ok("all settings are valid".into())),
        );
        report.merge(examination.report);
        // A fault of a card explains none of the agent's other problems, so it must not hide them.
        let agent = check_agent(status.as_ref(), is_installed, report.worst());
        report.add(Subject::Cards, check_cards(status.as_ref().and_then(|status| status.as_ref().ok())));
        report.add(Subject::Agent, agent);

        let bundle_to_stdout = self.bundle.as_ref().is_some_and(|path| path.as_os_str() == "-");
        if !bundle_to_stdout {
            text::print_report(&report, self.json, eniac_output::doctor::render)?;
        }
        if let Some(path) = &self.bundle {
            let status = status.and_then(Result::ok);
            let contents =
                bundle::gather(&report, status.as_ref(), &examination.settings, tables.as_ref()).await?;
            let file = if bundle_to_stdout { None } else { Some(path.as_path()) };
            bundle::write(file, &contents)?;
        }
        Ok(match report.worst() {
            Some(Outcome::Error) => ExitCode::FAILURE,
            Some(_) => ExitCode::from(3),
            None => ExitCode::SUCCESS,
        })
    }
}

fn examine_node(host: Option<&Host>, settings: Option<&Settings>, tables: Option<&Tables>) -> Report {
    let mut report = Report::default();
    report.add(
        Subject::Kernel,
        kernel::release(settings.is_some_and(|settings| settings.node.stack.uses_ipv6())),
    );
    report.add(Subject::Btf, kernel::btf());
    report.add(Subject::Bpffs, kernel::bpffs());
    report.add(Subject::Sysctls, kernel::sysctls(tables));
    if let Some(settings) = settings {
        report.add(Subject::CniConfig, cni::check(settings));
    }
    // `skip` affects only the checks that have no outcome yet.
    report.skip(&[Subject::CniConfig], "the settings are wrong");
    if let Some(host) = host {
        report.add(Subject::NetworkManager, managers::check(host));
        report.add(Subject::Containerd, containerd::check(host));
    }
    let reason = "the node's files are not in this container: run this on the node, or pass --host-root";
    report.skip(&[Subject::NetworkManager, Subject::Containerd], reason);
    report
}

fn ask_for_status() -> Result<Status, Problem> {
    let mut status: Status = ask(Request::Status, Duration::from_secs(10))?;
    status.problems.iter_mut().chain(&mut status.notices).for_each(withhold_value);
    Ok(status)
}

/// Only the running agent knows the faults, since a rising counter shows only over time.
fn check_cards(status: Option<&Status>) -> CheckResult {
    let Some(Details { faults, .. }) = status.and_then(|status| status.details.as_ref()) else {
        return CheckResult::Skipped("it needs the running agent".into());
    };
    let problems = faults.iter().map(|finding| finding.problem.clone()).collect();
    if !faults.is_empty()
        && faults.iter().all(|finding| finding.fault.condition() == FaultCondition::NetworkDegraded)
    {
        return CheckResult::Warnings(problems);
    }
    CheckResult::ok_unless(problems, "no EFA or ENI has a fault")
}

/// `status` is `None` if nothing accepts connections at the agent's socket. `worst` is the worst outcome of the other
/// checks.
fn check_agent(
    status: Option<&Result<Status, Problem>>,
    is_installed: bool,
    worst: Option<Outcome>,
) -> CheckResult {
    let status = match status {
        None if is_installed => {
            return CheckResult::error(
                "the agent is not running, so no new pod gets a network",
                "Start it, and read its log to see why it stopped. To remove eniac, run `eniac uninstall`.",
            );
        }
        None => return CheckResult::Skipped("it has not been started on this node".into()),
        Some(Err(problem)) => return CheckResult::Errors(vec![problem.clone()]),
        Some(Ok(status)) => status,
    };
    let faults = status.details.iter().flat_map(|details| &details.faults);
    let mut problems = status.problems.clone();
    problems.retain(|problem| faults.clone().all(|finding| finding.problem != *problem));
    if !problems.is_empty() && worst == Some(Outcome::Error) {
        return CheckResult::Skipped("the problems in `eniac status` may follow from the errors here".into());
    }
    let has_faults = problems.len() < status.problems.len();
    CheckResult::ok_unless(
        problems,
        if has_faults { "the agent reports no other problem" } else { "the agent reports no problem" },
    )
}
