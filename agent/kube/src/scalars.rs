//! Reads single values as people write them in manifests.

use std::collections::BTreeMap;

use eniac_model::cluster::Values;
use serde_json::Value;

/// Returns any scalar as text, because people leave the quotes off numbers and booleans.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        Value::Null => Some(String::new()),
        _ => None,
    }
}

pub fn scalars(values: Option<BTreeMap<String, Value>>) -> Result<Values, String> {
    let entry = |(key, value): (String, Value)| {
        scalar(&value)
            .ok_or_else(|| format!("the value of {key} is not text: put it in quotes"))
            .map(|text| (key, text))
    };
    values.into_iter().flatten().map(entry).collect()
}

/// Returns the items of a list. A single value stands for a list of one, and a missing value for an empty list.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        single => std::slice::from_ref(single),
    }
}

/// Reads a boolean, for which a missing value is false. It accepts `yes`, `on` and the like, because kubectl reads YAML
/// 1.1, in which they are true.
pub fn flag(value: &Value) -> Option<bool> {
    match scalar(value)?.to_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Some(true),
        "false" | "no" | "n" | "off" | "" => Some(false),
        _ => None,
    }
}
