//! The pod annotations that eniac reads. The plugin reads them at ADD, and the agent reads them from the Pod object.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::team::ENICONFIG_ANNOTATION;
use crate::text::{did_you_mean, shortened};

const FLOW_CACHE: &str = "eniac.io/flow-cache";
const CARD: &str = "eniac.io/card";
const NUMA_NODE: &str = "eniac.io/numa-node";
const STRIPE: &str = "eniac.io/stripe";
const NIC_CONFIG: &str = "k8s.amazonaws.com/nicConfig";
const ENIAC_ANNOTATIONS: [&str; 4] = [FLOW_CACHE, CARD, NUMA_NODE, STRIPE];
/// Limits on the annotations that the agent stores for each pod. A value that lists every card fits.
const MAX_ANNOTATIONS: usize = 16;
const MAX_VALUE_BYTES: usize = 2048;
const MAX_CARD: u16 = 255;
/// The runtime passes these annotations to the bandwidth plugin, which needs the veth's qdiscs for itself.
const BANDWIDTH_LIMITS: [&str; 2] = ["kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"];

/// Returns the eniac annotation that `key` seems to be a misspelling of.
fn intended_annotation(key: &str) -> Option<&'static str> {
    // A key also counts if it is the start of an annotation's name, with at least three characters after the slash.
    let by_prefix =
        || ENIAC_ANNOTATIONS.into_iter().find(|own| key.len() > "eniac.io/xy".len() && own.starts_with(key));
    did_you_mean(key, ENIAC_ANNOTATIONS, 2).or_else(by_prefix).filter(|intended| *intended != key)
}

/// Returns the annotations that eniac reads, and likely misspellings of them.
pub fn relevant(annotations: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let is_read =
        |key: &str| ENIAC_ANNOTATIONS.contains(&key) || BANDWIDTH_LIMITS.contains(&key) || key == NIC_CONFIG;
    let kept = annotations
        .iter()
        .filter(|(key, _)| is_read(key) || intended_annotation(key).is_some())
        .take(MAX_ANNOTATIONS);
    kept.map(|(key, value)| (key.clone(), shortened(value, MAX_VALUE_BYTES))).collect()
}

/// Whether the pod opts out of the flow cache. An invalid value opts out too, since its author probably meant "no".
pub fn opt_out_of_cache(annotations: &BTreeMap<String, String>) -> bool {
    !matches!(value(annotations, FLOW_CACHE, yes_or_no), Ok(None | Some(true)))
        || BANDWIDTH_LIMITS.iter().any(|key| annotations.contains_key(*key))
}

/// The cards that a pod's address may be on. A field that is `None` allows any card.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardSelector {
    pub cards: Option<BTreeSet<u16>>,
    pub numa_node: Option<u16>,
}

impl CardSelector {
    pub fn is_anywhere(&self) -> bool {
        *self == Self::default()
    }
}

/// What a pod's annotations request of the node's cards. The request is fixed for the life of the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardRequest {
    /// The cards on which the pod may get its address.
    pub place: CardSelector,
    pub striped: bool,
    pub multi_nic: bool,
}

impl CardRequest {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, Problem> {
        // Ignoring it would put the pod in a network that its author does not expect.
        if annotations.contains_key(ENICONFIG_ANNOTATION) {
            let cause = format!(
                "the pod has the annotation {ENICONFIG_ANNOTATION}, but a pod cannot choose its ENIConfig"
            );
            return Err(Problem::new(cause, "Remove it from the pod, and annotate the pod's Namespace."));
        }
        if let Some((key, intended)) =
            annotations.keys().find_map(|key| Some((key, intended_annotation(key)?)))
        {
            let cause = format!("the pod's annotation {key:?} is not one of eniac's");
            return Err(Problem::new(cause, format!("Did you mean {intended}?")));
        }
        let node = |text: &str| text.parse().map_err(|_| "a NUMA node's number, such as 0");
        let request = Self {
            place: CardSelector {
                cards: value(annotations, CARD, cards)?,
                numa_node: value(annotations, NUMA_NODE, node)?,
            },
            striped: value(annotations, STRIPE, yes_or_no)?.unwrap_or(false),
            multi_nic: annotations
                .get(NIC_CONFIG)
                .is_some_and(|value| value.trim() == "multi-nic-attachment"),
        };
        if request.striped && request.multi_nic {
            let cause =
                format!("the pod has both {STRIPE}, for one interface, and {NIC_CONFIG}, for several");
            return Err(Problem::new(cause, "Remove one of the two annotations."));
        }
        Ok(request)
    }
}

/// Parses the annotation `key`. Returns `None` if it is missing or empty. An error quotes at most 200 bytes of it.
fn value<T>(
    annotations: &BTreeMap<String, String>,
    key: &str,
    parse: impl Fn(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, Problem> {
    let text = annotations.get(key).map(|text| text.trim()).filter(|text| !text.is_empty());
    let mistake = |text: &str, expected| {
        let cause = format!("the pod's annotation {key} is {:?}", &text[..text.floor_char_boundary(200)]);
        Problem::new(cause, format!("Set it to {expected}, or remove it."))
    };
    text.map(|text| parse(text).map_err(|expected| mistake(text, expected))).transpose()
}

/// Parses a boolean as aws-node does. The error describes the expected value.
pub fn yes_or_no(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("true or false"),
    }
}

/// Parses a list of at least one card, such as `1-3,8`. The error describes the expected value.
pub fn cards(text: &str) -> Result<BTreeSet<u16>, &'static str> {
    let card = |text: &str| text.trim().parse().ok().filter(|card| *card <= MAX_CARD);
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = card(first)?..=card(last)?;
        if range.is_empty() { None } else { Some(range) }
    };
    let ranges: Option<Vec<_>> = text.split(',').filter(|part| !part.trim().is_empty()).map(range).collect();
    let ranges = ranges.filter(|ranges| !ranges.is_empty());
    let ranges = ranges.ok_or("card indices and ranges, such as 4 or 1-3,8")?;
    // The ranges are not expanded, because a long list of wide ranges would grow to a hundred times its size.
    Ok((0..=MAX_CARD).filter(|card| ranges.iter().any(|range| range.contains(card))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<CardRequest, Problem> {
        CardRequest::read(&pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect())
    }

    #[test]
    fn card_lists_accept_spaces_ranges_and_repeats() {
        assert_eq!(cards(" 8, 1 - 3,2,"), Ok([1, 2, 3, 8].into()));
        for text in ["", ",", "3-1", "1-", "-1", "one", "256", "0-65535", "1 2", "1.5"] {
            assert!(cards(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_invalid_annotation_is_named_in_the_problem() {
        let request = read(&[(CARD, "4\n"), (NUMA_NODE, ""), (STRIPE, "True")]).unwrap();
        assert_eq!(
            (request.place, request.striped),
            (CardSelector { cards: Some([4].into()), numa_node: None }, true)
        );
        for (key, text) in [(CARD, "card4"), (NUMA_NODE, "-1"), (STRIPE, "52.216.0.0/15")] {
            assert_eq!(
                read(&[(key, text)]).unwrap_err().cause,
                format!("the pod's annotation {key} is {text:?}")
            );
        }
        assert!(read(&[(STRIPE, "true"), (NIC_CONFIG, "multi-nic-attachment")]).is_err());
    }

    #[test]
    fn a_mistyped_annotation_is_refused_with_a_suggestion_of_the_right_name() {
        for (key, intended) in
            [("eniac.io/cards", CARD), ("enaic.io/Stripe", STRIPE), ("eniac.io/numa", NUMA_NODE)]
        {
            assert_eq!(read(&[(key, "1")]).unwrap_err().fix, format!("Did you mean {intended}?"));
        }
        assert!(read(&[("eniac.io/owner", "ml"), ("example.io/card", "visa")]).is_ok());
    }

    #[test]
    fn any_value_but_true_opts_out_of_the_cache() {
        let opts_out = |key: &str, value: &str| opt_out_of_cache(&[(key.into(), value.into())].into());
        assert!(
            ["false", "False", "0", "off", "no", "flase"].iter().all(|value| opts_out(FLOW_CACHE, value))
        );
        assert!(!["true", " True\n", "1", ""].iter().any(|value| opts_out(FLOW_CACHE, value)));
        assert!(opts_out("kubernetes.io/egress-bandwidth", "10M") && !opts_out("team", "false"));
    }
}
