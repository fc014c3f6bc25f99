//! The agent's flags, whatever the fuzzer's own environment.

use std::sync::{LazyLock, Mutex};

use clap::{Args, Command, FromArgMatches};

use crate::settings::Flags;

pub fn parse<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Option<Flags> {
    static COMMAND: LazyLock<Mutex<Command>> = LazyLock::new(|| {
        Mutex::new(Flags::augment_args(Command::new("run")).no_binary_name(true).mut_args(|it| it.env(None)))
    });
    let matches = COMMAND.lock().unwrap().try_get_matches_from_mut(arguments).ok()?;
    Some(Flags::from_arg_matches(&matches).unwrap())
}

pub fn defaults() -> Flags {
    static DEFAULTS: LazyLock<Flags> = LazyLock::new(|| parse([]).unwrap());
    DEFAULTS.clone()
}
