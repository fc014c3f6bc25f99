//! `eniac top`: which pods, cards and flows carry the most traffic.

mod cards;
mod reading;
mod sampler;

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_model::Problem;
use eniac_output::top::{self, Length, View};
use eniac_output::{PodFilter, text};

use self::sampler::Sampler;

const EXAMPLES: &str = "\
Examples:
  eniac top
  eniac top --destination outside --sort total --once
  eniac top --card 0 --namespace training
  eniac top --json | jq '.pods[] | [.pod, .sent_bytes]'

SENT, RECV, OUTSIDE and EFA are in bit/s. CONN is new connections, and DROP is dropped packets, each a second.
TOTAL is a pod's IP bytes since it started. OF-LINK is the use of the bandwidth that the card's group shares.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Show only this pod: NAMESPACE/NAME, NAME or its address.
    pod: Option<String>,
    #[command(flatten)]
    pods: PodFilter,
    #[command(flatten)]
    view: View,
    /// Print one sample, as is done when the output is not a terminal.
    #[arg(long)]
    once: bool,
    /// Print one sample as JSON.
    #[arg(long)]
    json: bool,
}

impl Flags {
    pub async fn run(self) -> Result<ExitCode, Problem> {
        let Self { pod, pods, view, once, json } = self;
        let live = super::open()?;
        let mut sampler = Sampler::start(&live).await?;
        let pods = sampler.node().select(pods, pod.as_deref())?;
        let mut take_sample = async || {
            let mut sample = sampler.next(Duration::from_secs(view.interval.into())).await?;
            view.select(&mut sample, &pods);
            Ok(sample)
        };
        if once || json || !stdout().is_terminal() {
            let render =
                |sample: &_| top::render(sample, &view, text::terminal_width(), Length::Rows(usize::MAX));
            text::print_report(&take_sample().await?, json, render)?;
        } else {
            top::watch(view.clone(), take_sample).await?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
