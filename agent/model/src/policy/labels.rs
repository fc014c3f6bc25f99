//! Labels and label selectors.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

/// The label that the API server gives every namespace, with the namespace's name as its value.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// Ends each key and each value. No valid label contains it.
const SEPARATOR: char = '\0';

/// An object's labels. They are one shared string, because the agent may hold those of every pod in the cluster.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Labels(Arc<str>);

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut parts = self.0.split_terminator(SEPARATOR);
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(labels: I) -> Self {
        let mut text = String::new();
        for (key, value) in labels {
            for part in [key.as_ref(), value.as_ref()] {
                text.push_str(&part.replace(SEPARATOR, " "));
                text.push(SEPARATOR);
            }
        }
        Self(text.into())
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_map().entries(self.iter()).finish()
    }
}

/// A label selector. It selects the objects that meet all of its requirements, so an empty one selects every object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub BTreeSet<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operator {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    DoesNotExist,
}

impl Requirement {
    pub fn equals(key: &str, value: &str) -> Self {
        Self { key: key.into(), operator: Operator::In([value.to_owned()].into()) }
    }
}

impl Selector {
    /// Returns the selector of one namespace.
    pub fn of_namespace(name: &str) -> Self {
        Self([Requirement::equals(NAMESPACE_NAME_LABEL, name)].into())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, operator }| {
            let value = labels.get(key);
            match operator {
                Operator::In(values) => value.is_some_and(|value| values.contains(value)),
                Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_taken_for_a_key() {
        let labels = Labels::from_iter([("app", "tier"), ("empty", ""), ("odd", "a\0b"), ("last", "1")]);
        assert_eq!(
            ["app", "tier", "empty", "last"].map(|key| labels.get(key)),
            [Some("tier"), None, Some(""), Some("1")]
        );
    }
}
