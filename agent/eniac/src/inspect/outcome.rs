//! The conclusion of `eniac explain`.

use std::process::ExitCode;

use eniac_model::Problem;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "outcome", content = "problem", rename_all = "kebab-case")]
pub enum Outcome {
    Forwarded,
    /// The node drops the packet. The trace has the reason.
    Dropped,
    /// The Service, or at least one of its endpoints, does not take the connection.
    Fails(Problem),
    Unknown(Problem),
}

impl Outcome {
    pub fn exit_code(&self) -> ExitCode {
        match self {
            Self::Forwarded => ExitCode::SUCCESS,
            Self::Dropped | Self::Fails(_) => ExitCode::FAILURE,
            Self::Unknown(_) => ExitCode::from(2),
        }
    }

    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Forwarded | Self::Dropped => None,
            Self::Fails(problem) | Self::Unknown(problem) => Some(problem),
        }
    }
}
