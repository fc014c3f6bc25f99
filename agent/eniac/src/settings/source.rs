//! Reading named values, and gathering every mistake in them so that one start shows them all.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use eniac_cni::annotations::yes_or_no;
use eniac_cni::protocol::Problem;
use ipnet::Ipv4Net;

use super::typed::{ipv4_ranges, tidy};

pub type Values = BTreeMap<String, String>;

pub struct Source<'a> {
    environment: &'a Values,
    /// A Node's, which win over the environment.
    annotations: &'a Values,
    pub problems: Vec<Problem>,
    /// The names that have been asked for.
    pub asked: BTreeSet<&'static str>,
    /// Those whose value could not be read.
    pub mistaken: BTreeSet<&'static str>,
}

/// The Node annotation that overrides a setting: `WARM_IP_TARGET` has `eniac.io/warm-ip-target`.
pub fn annotation_for(name: &str) -> String {
    let name = name.trim_start_matches("AWS_VPC_K8S_CNI_").trim_start_matches("ENIAC_");
    format!("eniac.io/{}", name.to_lowercase().replace('_', "-"))
}

impl<'a> Source<'a> {
    pub fn new(environment: &'a Values, annotations: &'a Values) -> Self {
        Self {
            environment,
            annotations,
            problems: Vec::new(),
            asked: BTreeSet::new(),
            mistaken: BTreeSet::new(),
        }
    }

    /// `None` if the setting is unset, empty or wrong. `parse` fails with what was expected.
    pub fn parse<T, E: Display>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        self.asked.insert(name);
        let annotation = annotation_for(name);
        let origins = [
            (format!("the Node annotation {annotation}"), self.annotations.get(&annotation)),
            (name.to_owned(), self.environment.get(name)),
        ];
        origins.into_iter().find_map(|(origin, value)| {
            let value = value.map(|value| tidy(value)).filter(|value| !value.is_empty())?;
            let mistake = |expected| {
                Problem::new(format!("{origin} is {value:?}"), format!("Set it to {expected}, or remove it."))
            };
            let parsed = parse(value).map_err(|expected| self.problems.push(mistake(expected))).ok();
            self.mistaken.extend(parsed.is_none().then_some(name));
            parsed
        })
    }

    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.parse(name, String::from_str)
    }

    pub fn flag(&mut self, name: &'static str) -> Option<bool> {
        self.parse(name, yes_or_no)
    }

    /// The annotation alone, for a setting that is also a flag of the command line.
    pub fn annotation<T, E: Display>(
        &mut self,
        name: &'static str,
        parse: fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        static NOTHING: Values = Values::new();
        let environment = std::mem::replace(&mut self.environment, &NOTHING);
        let value = self.parse(name, parse);
        self.environment = environment;
        value
    }

    pub fn number<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &'static str,
        range: RangeInclusive<T>,
    ) -> Option<T> {
        self.parse(name, |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn choice(&mut self, name: &'static str, choices: &[&'static str]) -> Option<&'static str> {
        self.parse(name, |text| {
            let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
            choice.copied().ok_or_else(|| format!("one of {}", choices.join(", ")))
        })
    }

    pub fn cidrs(&mut self, name: &'static str, most: usize) -> Vec<Ipv4Net> {
        let bounded = |text: &str| match ipv4_ranges(text)? {
            ranges if ranges.len() > most => {
                Err(format!("at most {most} ranges, in place of {}", ranges.len()))
            }
            ranges => Ok(ranges),
        };
        self.parse(name, bounded).unwrap_or_default()
    }

    /// A notice for each variable that was not read, but is nearly one that was.
    pub fn near_misses(&self) -> Vec<Problem> {
        let unread = self.environment.keys().filter(|name| !self.asked.contains(name.as_str()));
        let near_miss = |name: &String| {
            let meant = self.asked.iter().find(|asked| asked.eq_ignore_ascii_case(tidy(name)))?;
            Some(Problem::new(format!("the variable {name:?} is not read"), format!("Spell it {meant}.")))
        };
        unread.filter_map(near_miss).collect()
    }
}
