//! Reads settings by name, and collects every invalid value so that the agent reports them all at once.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use eniac_model::Problem;
use eniac_model::annotations::yes_or_no;
use eniac_model::cluster::Values;
use eniac_model::text::did_you_mean;

use crate::parsers::trim;

/// The environment variables and Node annotations from which settings are read.
pub struct Source<'a> {
    environment: &'a Values,
    /// The Node's annotations, which override the environment.
    annotations: &'a Values,
    pub problems: Vec<Problem>,
    /// The names of the settings that have been looked up.
    pub looked_up: BTreeSet<&'static str>,
    /// The names of the settings whose value is invalid.
    pub invalid: BTreeSet<&'static str>,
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
            looked_up: BTreeSet::new(),
            invalid: BTreeSet::new(),
        }
    }

    /// Returns `None` if the setting is unset, empty or invalid. The error of `parse` describes the expected value.
    pub fn parse<T, E: Display>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        self.looked_up.insert(name);
        let annotation = annotation_for(name);
        let origins = [
            (format!("the Node annotation {annotation}"), self.annotations.get(&annotation)),
            (name.to_owned(), self.environment.get(name)),
        ];
        origins.into_iter().find_map(|(origin, value)| {
            let value = value.map(|value| trim(value)).filter(|value| !value.is_empty())?;
            match parse(value) {
                Ok(parsed) => Some(parsed),
                Err(expected) => {
                    let fix = format!("Set it to {expected}, or remove it.");
                    self.problems.push(Problem::new(format!("{origin} is {value:?}"), fix));
                    self.invalid.insert(name);
                    None
                }
            }
        })
    }

    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.parse(name, String::from_str)
    }

    /// Reads a boolean setting.
    pub fn flag(&mut self, name: &'static str) -> Option<bool> {
        self.parse(name, yes_or_no)
    }

    /// Reads only the annotation. This is for settings that are also flags, whose variables clap has already read.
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
        let number =
            self.parse(name, |text| match text.parse().ok().filter(|number| range.contains(number)) {
                // aws-node's README gives `None` as the default of several settings, and users copy it
                // (kubernetes/kops#11144).
                None if text.eq_ignore_ascii_case("none") => Ok(None),
                None => Err(format!("a whole number from {} to {}", range.start(), range.end())),
                number => Ok(number),
            });
        number.flatten()
    }

    pub fn choice(&mut self, name: &'static str, choices: &[&'static str]) -> Option<&'static str> {
        self.parse(name, |text| {
            let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
            choice.copied().ok_or_else(|| format!("one of {}", choices.join(", ")))
        })
    }

    /// Returns a notice for each variable that is not read, but seems to be meant for eniac.
    pub fn misspelt_variables(&self, flag_variables: &[String]) -> Vec<Problem> {
        let known: Vec<&str> =
            self.looked_up.iter().copied().chain(flag_variables.iter().map(String::as_str)).collect();
        let near_miss = |name: &String| {
            let capitals = trim(name).to_uppercase();
            // Kubernetes adds such variables for a Service whose name is or begins with eniac.
            let is_service_variable =
                ["_SERVICE_HOST", "_SERVICE_PORT", "_PORT_"].iter().any(|part| capitals.contains(part))
                    || self.environment.get(name).is_some_and(|value| value.starts_with("tcp://"));
            let after_prefix = capitals.strip_prefix("ENIAC_").filter(|_| !is_service_variable);
            // A name with eniac's prefix may be three edits from a setting, and any other name only one. The prefix may
            // also have been put before one of aws-node's names by mistake.
            let meant = did_you_mean(&capitals, &known, if after_prefix.is_some() { 3 } else { 1 })
                .or_else(|| did_you_mean(after_prefix?, &known, 1));
            let fix = match meant {
                Some(meant) => format!("Did you mean {meant}?"),
                None => after_prefix.map(|_| "Remove it. docs/settings.md lists the settings.".to_owned())?,
            };
            Some(Problem::new(format!("the variable {name:?} is not read"), fix))
        };
        self.environment.keys().filter(|name| !known.contains(&name.as_str())).filter_map(near_miss).collect()
    }
}
