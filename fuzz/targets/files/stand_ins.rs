//! What the readers of files take from modules that would bring in the rest of the agent.

use eniac_cni::protocol::Problem;

pub const NETWORK_NAME: &str = "aws-cni";

pub enum Verdict {
    Ok(String),
    Skipped(String),
    Errors(Vec<Problem>),
}
