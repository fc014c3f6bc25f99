//! The commands with which an operator looks into a node.

mod doctor;
mod explain;
mod flows;
pub mod monitor;
mod verify;

use eniac_e2e::Lab;
use serde_json::Value;

pub struct CommandResult {
    pub code: i32,
    pub out: String,
    pub errors: String,
}

impl CommandResult {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {}{}", self.out, self.errors))
    }
}

/// Runs a script on the node, and returns the result even if the script fails.
pub fn run(lab: &Lab, script: &str) -> CommandResult {
    let output = lab.node().command().args(["sh", "-c", script]).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    CommandResult {
        code: output.status.code().unwrap(),
        out: text(&output.stdout),
        errors: text(&output.stderr),
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
