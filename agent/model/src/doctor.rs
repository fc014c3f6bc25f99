//! The output of `eniac doctor --json`. Keys may be added, but are never removed or given another meaning.

use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::cluster::Values;

/// The thing that a check examines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Settings,
    Kernel,
    Btf,
    Bpffs,
    Sysctls,
    CniConfig,
    NetworkManager,
    Containerd,
    Imds,
    HopLimit,
    Iam,
    Eniconfig,
    Teams,
    Slots,
    Addresses,
    Prefixes,
    EfaGroup,
    Cards,
    Agent,
}

impl Subject {
    pub fn name(self) -> String {
        serde_json::to_value(self).ok().and_then(|name| name.as_str().map(String::from)).unwrap_or_default()
    }
}

/// The outcomes of a check, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Ok,
    Skipped,
    /// Pods get their network, but something else may not work.
    Warning,
    Error,
}

/// How one check ended.
pub enum CheckResult {
    Ok(String),
    Skipped(String),
    Warning(Problem),
    Warnings(Vec<Problem>),
    Errors(Vec<Problem>),
}

impl CheckResult {
    pub fn error(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Errors(vec![Problem::new(cause, fix)])
    }

    pub fn ok_unless(problems: Vec<Problem>, detail: impl Into<String>) -> Self {
        if problems.is_empty() { Self::Ok(detail.into()) } else { Self::Errors(problems) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub check: Subject,
    pub outcome: Outcome,
    /// What the check found, or why it was skipped. The text is empty if the check has a finding.
    pub detail: String,
}

/// A problem that a check has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub check: Subject,
    pub severity: Outcome,
    #[serde(flatten)]
    pub problem: Problem,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    pub checks: Vec<Check>,
    pub findings: Vec<Finding>,
}

impl Default for Report {
    fn default() -> Self {
        Self { version: 1, checks: Vec::new(), findings: Vec::new() }
    }
}

impl Report {
    pub fn add(&mut self, check: Subject, result: CheckResult) {
        let (outcome, detail, problems) = match result {
            CheckResult::Ok(detail) => (Outcome::Ok, detail, Vec::new()),
            CheckResult::Skipped(reason) => (Outcome::Skipped, reason, Vec::new()),
            CheckResult::Warning(problem) => (Outcome::Warning, String::new(), vec![problem]),
            CheckResult::Warnings(problems) => (Outcome::Warning, String::new(), problems),
            CheckResult::Errors(problems) => (Outcome::Error, String::new(), problems),
        };
        self.checks.push(Check { check, outcome, detail });
        self.findings.extend(problems.into_iter().map(|problem| Finding {
            check,
            severity: outcome,
            problem,
        }));
    }

    /// Marks each of `checks` that has no outcome yet as skipped for `reason`.
    pub fn skip(&mut self, checks: &[Subject], reason: &str) {
        for check in checks {
            if self.checks.iter().all(|done| done.check != *check) {
                self.add(*check, CheckResult::Skipped(reason.into()));
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.checks.extend(other.checks);
        self.findings.extend(other.findings);
        self.checks.sort_by_key(|done| done.check);
        self.findings.sort_by_key(|finding| (std::cmp::Reverse(finding.severity), finding.check));
    }

    pub fn worst(&self) -> Option<Outcome> {
        self.findings.iter().map(|finding| finding.severity).max()
    }
}

/// The results of the checks that the agent runs, because they need its settings and IAM role.
#[derive(Serialize, Deserialize)]
pub struct Examination {
    pub report: Report,
    pub settings: Values,
}
