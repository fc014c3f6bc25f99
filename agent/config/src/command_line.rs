//! Parses the command line, together with the environment variables that set flags.

use std::ffi::{OsStr, OsString};

use clap::{Args, Parser};
use eniac_model::Problem;

use crate::flags::Flags;

/// Fails if an argument is invalid. An invalid environment variable is ignored, and returned as a problem.
pub fn parse<P: Parser>(
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<(P, Vec<Problem>), clap::Error> {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let parse_without = |names: &[OsString]| {
        let is_ignored = |name: &OsStr| is_blank(name) || names.iter().any(|other| other == name);
        let command = P::command().mut_subcommands(|subcommand| without_variables(subcommand, is_ignored));
        P::from_arg_matches(&command.try_get_matches_from(&arguments)?)
    };
    if let Ok(command) = parse_without(&[]) {
        return Ok((command, Vec::new()));
    }
    let (names, problems): (Vec<_>, _) = bad_variables().into_iter().unzip();
    parse_without(&names).map(|command| (command, problems))
}

/// An empty variable counts as unset, because a template renders a missing value as an empty string.
fn is_blank(name: &OsStr) -> bool {
    std::env::var_os(name).is_some_and(|value| value.as_encoded_bytes().trim_ascii().is_empty())
}

/// Makes the command's flags ignore the environment variables that `is_ignored` selects.
fn without_variables(command: clap::Command, is_ignored: impl Fn(&OsStr) -> bool) -> clap::Command {
    command.mut_args(|flag| if flag.get_env().is_some_and(&is_ignored) { flag.env(None) } else { flag })
}

/// Returns each invalid environment variable's name and problem. clap stops at the first mistake, so each variable is
/// parsed alone.
fn bad_variables() -> Vec<(OsString, Problem)> {
    let run = Flags::augment_args(clap::Command::new("run"));
    let check = |name: &OsStr| {
        let error =
            without_variables(run.clone(), |other| other != name).try_get_matches_from(["run"]).err()?;
        let message = error.to_string();
        let first_paragraph = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let cause = first_paragraph.split_whitespace().collect::<Vec<_>>().join(" ");
        Some((name.to_owned(), Problem::new(cause, format!("Correct {}, or remove it.", name.display()))))
    };
    Flags::variables().iter().map(OsStr::new).filter(|name| !is_blank(name)).filter_map(check).collect()
}
