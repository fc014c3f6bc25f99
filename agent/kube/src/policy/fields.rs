//! The parts that all kinds of policy share: selectors, ranges, ports and words.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use eniac_model::policy::{Operator, PortProtocol, Requirement, Selector};
use eniac_model::text::did_you_mean;
use ipnet::IpNet;
use serde_json::Value;

use crate::scalars::{items, scalar};

/// Returns the values of an object's fields, with null for a missing field. Any other field is an error, because
/// ignoring it could allow more than the author meant.
pub fn fields<'a, const N: usize>(object: &'a Value, names: [&str; N]) -> Result<[&'a Value; N], String> {
    if !object.is_object() && !object.is_null() {
        return Err(format!("{object} is not an object with the fields {}", names.join(", ")));
    }
    unknown_field(object, &names).map_or(Ok(names.map(|name| &object[name])), Err)
}

/// Like [`items`], but refuses `{}`. People write that for an empty list, and as the only item it would match
/// everything.
pub fn list<'a>(field: &str, value: &'a Value) -> Result<&'a [Value], String> {
    if value.as_object().is_some_and(|fields| fields.is_empty()) {
        return Err(format!("{field} is {{}}, and must be a list such as []"));
    }
    Ok(items(value))
}

/// Describes the first field of `object` that is not in `known`.
pub fn unknown_field(object: &Value, known: &[&str]) -> Option<String> {
    let name = object.as_object()?.keys().find(|name| !known.contains(&name.as_str()))?;
    Some(match did_you_mean(name, known.iter().copied(), 2) {
        Some(meant) => format!("eniac does not know the field {name:?} (did you mean {meant}?)"),
        None => format!("eniac does not implement the field {name:?}"),
    })
}

/// Returns the choice whose name `value` is, in any case.
pub fn word<T: Copy>(field: &str, value: &Value, choices: &[(&str, T)]) -> Result<T, String> {
    let text = scalar(value).unwrap_or_default();
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{field} is {value}, and must be one of {}", names.join(", "))
    })
}

pub fn selector(value: &Value) -> Result<Selector, String> {
    let [labels, expressions] = fields(value, ["matchLabels", "matchExpressions"])?;
    if !labels.is_object() && !labels.is_null() {
        return Err(format!("matchLabels is {labels}, and must be a map from keys to values"));
    }
    let mut requirements = BTreeSet::new();
    for (key, value) in labels.as_object().into_iter().flatten() {
        requirements.insert(Requirement::equals(key, &text(key, value)?));
    }
    for expression in items(expressions) {
        requirements.insert(requirement(expression)?);
    }
    Ok(Selector(requirements))
}

fn requirement(expression: &Value) -> Result<Requirement, String> {
    type Build = fn(BTreeSet<String>) -> Operator;
    let [key, operator, values] = fields(expression, ["key", "operator", "values"])?;
    let operators: [(&str, Build); 4] = [
        ("In", Operator::In),
        ("NotIn", Operator::NotIn),
        ("Exists", |_| Operator::Exists),
        ("DoesNotExist", |_| Operator::DoesNotExist),
    ];
    let values: BTreeSet<_> =
        items(values).iter().map(|value| text("values", value)).collect::<Result<_, _>>()?;
    let has_values = !values.is_empty();
    let operator = word("operator", operator, &operators)?(values);
    let key = text("key", key)?;
    if key.is_empty() || has_values != matches!(operator, Operator::In(_) | Operator::NotIn(_)) {
        return Err(
            "a match expression needs a key, and has values only with the operator In or NotIn".into()
        );
    }
    Ok(Requirement { key, operator })
}

pub fn text(field: &str, value: &Value) -> Result<String, String> {
    scalar(value).ok_or_else(|| format!("the value of {field} is not text: put it in quotes"))
}

/// Host bits are ignored, as Kubernetes does.
pub fn range(value: &Value) -> Result<IpNet, String> {
    let range = value.as_str().and_then(|text| text.trim().parse::<IpNet>().ok());
    range
        .map(|range| range.trunc())
        .ok_or_else(|| format!("{value} is not a range, such as 10.0.0.0/8 or 10.0.0.5/32"))
}

/// A missing protocol is TCP.
pub fn protocol(value: &Value) -> Result<PortProtocol, String> {
    if value.is_null() {
        return Ok(PortProtocol::Tcp);
    }
    word(
        "protocol",
        value,
        &[("TCP", PortProtocol::Tcp), ("UDP", PortProtocol::Udp), ("SCTP", PortProtocol::Sctp)],
    )
}

pub fn port(value: &Value) -> Result<u16, String> {
    let port = scalar(value).and_then(|text| text.trim().parse().ok()).filter(|port| *port != 0);
    port.ok_or_else(|| format!("{value} is not a port from 1 to 65535"))
}

pub fn port_range(first: &Value, last: &Value) -> Result<RangeInclusive<u16>, String> {
    let range = port(first)?..=port(last)?;
    if range.is_empty() {
        Err(format!("the ports from {first} to {last} end before they start"))
    } else {
        Ok(range)
    }
}

/// Reads the name of a container port, which has at least one letter.
pub fn port_name(value: &Value) -> Option<String> {
    let name = value.as_str()?.trim().to_lowercase();
    name.contains(char::is_alphabetic).then_some(name)
}
