//! `eniac verify`: testing undocumented EC2 behaviour on a real node, with temporary ENIs.

mod addresses;
mod attaching;
mod creating;
mod report;
mod testbed;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Args;
use eniac_config::Settings;
use eniac_model::Problem;

use self::report::{Point, Report};
use self::testbed::Testbed;
use eniac_output::text;

const EXAMPLES: &str = "\
Examples:
  eniac verify
  eniac verify --yes --json > report.json

The report names no account, resource or address, and can be shared.
It exits with 0 if nothing that eniac relies on has failed, 1 if something has, and 2 if it could not run or clean up.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Do not ask for confirmation. This flag is required when there is no terminal.
    #[arg(long, short)]
    yes: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

impl Flags {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode, Problem> {
        if !self.yes && !std::io::stdin().is_terminal() {
            let cause = "`eniac verify` creates, attaches and deletes ENIs, and has no terminal on which to ask for confirmation";
            return Err(Problem::new(cause, "Pass --yes."));
        }
        let mut testbed = Testbed::open(settings).await?;
        let question = format!(
            "This creates up to a dozen ENIs in {}, attaches some to free slots of {}, and deletes them again.\n\
             It touches no other ENI, but pods that start meanwhile may have to wait for a slot. Go on?",
            testbed.primary.subnet, testbed.identity.instance_id
        );
        if !self.yes && !text::confirms(&question) {
            return Err(Problem::new("nothing was tried", "Answer y."));
        }

        testbed.catch_signals()?;
        let mut report = Report::new(&testbed);
        let tried = try_all(&mut testbed, &mut report).await;
        text::note("Cleaning up.");
        let cleaned = testbed.clean_up().await;
        report.is_complete = tried.is_ok();
        report.is_cleaned_up = cleaned.is_ok();
        text::print_report(&report, self.json, |report| report.render())?;
        if let (Err(problem), Err(_)) = (&tried, &cleaned) {
            text::print_error(problem);
        }
        cleaned.and(tried)?;
        Ok(if report.has_failure() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

async fn try_all(testbed: &mut Testbed, report: &mut Report) -> Result<(), Problem> {
    // An earlier run may have been killed.
    testbed.clean_up().await?;
    testbed.refresh_other_enis().await?;
    text::note("Attaching an ENI.");
    let eni = attaching::first_eni(testbed, report).await?;
    match &eni {
        Some(eni) => {
            text::note("Assigning addresses.");
            addresses::try_all(testbed, eni, report).await?;
        }
        None => report.untried(&Point::NEEDING_ATTACHED_ENI, "No slot would take an ENI."),
    }
    text::note("Testing the limits on slots.");
    attaching::ninth_ena(testbed, report).await?;
    attaching::while_detaching(testbed, report).await?;
    text::note("Testing repeated ENI creation.");
    creating::try_all(testbed, report).await
}
