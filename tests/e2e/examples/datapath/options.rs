//! Parses the benchmark's options. They select the contenders (setups under comparison), the workloads (kinds of
//! traffic) and the cases (kinds of destination).

use std::fmt::Display;
use std::time::Duration;

use crate::case::Case;
use crate::flow::Workload;
use crate::name::Name;
use crate::rounds::{Length, MAX_ROUNDS};

pub const USAGE: &str = "\
Options, of which the later wins:
  --contenders LIST  bare, and rulesN, stackN, cacheN or policyN with N pods, from 2 to 737;
                     iptablesN, nftablesN and servicesN, which have 5,000 Services; ipv6-bare and ipv6-cacheN
  --workloads LIST   request, udp, bulk, parallel-request, connect, query, parallel-connect
  --cases LIST       vpc, snat, service, pod
  --rounds N         400 by default
  --quick            --contenders bare,rules110,stack110,cache10,cache11,cache12 --workloads request,connect
                     --rounds 200
  --loop SECONDS     Instead of rounds, keep one contender, workload and case busy for a profiler";

const ALL_CONTENDERS: &str = "bare,rules10,rules110,rules737,stack110,cache10,cache110,cache737,\
                              iptables10,nftables10,services10,services50,services110,\
                              policy10,policy50,policy110,ipv6-bare,ipv6-cache10,ipv6-cache50,ipv6-cache110";
const QUICK: [(&str, &str); 3] = [
    ("--contenders", "bare,rules110,stack110,cache10,cache11,cache12"),
    ("--workloads", "request,connect"),
    ("--rounds", "200"),
];

pub struct Options {
    pub contenders: Vec<Name>,
    pub workloads: Vec<Workload>,
    pub cases: Vec<Case>,
    pub length: Length,
}

impl Options {
    pub fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self {
            contenders: list(ALL_CONTENDERS, Name::parse)?,
            workloads: Workload::ALL.into(),
            cases: Case::ALL.into(),
            length: Length::Rounds(400),
        };
        while let Some(option) = arguments.next() {
            match option.as_str() {
                "--quick" => QUICK.iter().try_for_each(|(option, value)| options.set(option, value))?,
                _ => options.set(&option, &arguments.next().unwrap_or_default())?,
            }
        }
        let Self { contenders, workloads, cases, length } = &options;
        if matches!(length, Length::Loop(_)) && [contenders.len(), workloads.len(), cases.len()] != [1; 3] {
            return Err("--loop needs one contender, one workload and one case".into());
        }
        match contenders.iter().find(|name| !cases.iter().any(|case| name.has(*case))) {
            Some(name) => Err(format!("{name} has none of these cases")),
            None => Ok(options),
        }
    }

    fn set(&mut self, option: &str, value: &str) -> Result<(), String> {
        let number = |max| {
            let number = value.parse().ok().filter(|number| (1..=max).contains(number));
            number.ok_or(format!("{option} takes a number from 1 to {max}"))
        };
        match option {
            "--contenders" => self.contenders = list(value, Name::parse)?,
            "--workloads" => self.workloads = list(value, |word| named(Workload::ALL, word))?,
            "--cases" => self.cases = list(value, |word| named(Case::ALL, word))?,
            "--rounds" => self.length = Length::Rounds(number(MAX_ROUNDS)?),
            "--loop" => self.length = Length::Loop(Duration::from_secs(number(3600)? as u64)),
            _ => return Err(format!("there is no option {option}")),
        }
        Ok(())
    }
}

/// Parses a comma-separated list, sorts it, and removes duplicates.
fn list<T: Ord>(words: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>, String> {
    let items = words.split(',').map(|word| parse(word).ok_or(format!("{word:?} is not among the choices")));
    let mut items = items.collect::<Result<Vec<_>, _>>()?;
    items.sort();
    items.dedup();
    Ok(items)
}

fn named<T: Display>(choices: impl IntoIterator<Item = T>, word: &str) -> Option<T> {
    choices.into_iter().find(|choice| choice.to_string() == word)
}
