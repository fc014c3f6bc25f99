//! The settings, as they may be shown to someone else.

use super::source::Source;
use super::{Settings, Values};

impl Settings {
    /// The variables that eniac reads, and its flags. No other part of the environment, where credentials are.
    pub fn shareable(&self) -> Values {
        let no_annotations = Values::new();
        let mut source = Source::new(&self.environment, &no_annotations);
        Self::from_source(self.flags.clone(), &mut source);
        let read = self.environment.iter().filter(|(name, _)| source.asked.contains(name.as_str()));
        let shown = read.map(|(name, value)| match name.as_str() {
            // A URL can carry a password, and a tag anything.
            "ADDITIONAL_ENI_TAGS" | "AWS_EC2_ENDPOINT" | "CLUSTER_ENDPOINT" => (name.clone(), "(set)".into()),
            _ => (name.clone(), value.clone()),
        });
        shown.chain([("flags".into(), format!("{:?}", self.flags))]).collect()
    }
}
