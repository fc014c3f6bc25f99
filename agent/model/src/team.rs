//! Teams. A *team* is the pods whose Namespaces choose the same ENIConfig. Each team has its own pool of ENIs.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::text::{did_you_mean, shortened};
use crate::{Problem, Tags, tag};

/// The annotation by which a Namespace chooses the ENIConfig of its pods.
pub const ENICONFIG_ANNOTATION: &str = "eniac.io/eniconfig";
/// In that annotation's value, this stands for the node's zone.
const ZONE_PLACEHOLDER: &str = "{zone}";
/// The annotation by which an ENIConfig chooses which of its team's flows get the node's SNAT.
pub const SNAT_ANNOTATION: &str = "eniac.io/snat";
/// No object has a name of this length, so a longer value can be cut off.
const MAX_TEMPLATE_BYTES: usize = 512;
/// The most ranges that one ENIConfig may list in that annotation.
const MAX_SNAT_RANGES: usize = 100;

/// What a Namespace says about its pods' ENIConfig. The serialised form is part of `cluster.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EniConfigChoice {
    /// The pods use the default pool.
    #[default]
    None,
    Named(EniConfigTemplate),
    /// The Namespace's author seems to have meant to choose an ENIConfig, so its pods must not start.
    Mistake(Problem),
}

impl EniConfigChoice {
    pub fn read(
        namespace: &str,
        annotations: &BTreeMap<String, String>,
        labels: &BTreeMap<String, String>,
    ) -> Self {
        let mistake = |cause: String, fix: String| Self::Mistake(Problem::new(cause, fix));
        let is_similar = |key: &&String| did_you_mean(key, [ENICONFIG_ANNOTATION], 2).is_some();
        match annotations.get(ENICONFIG_ANNOTATION).map(|name| name.trim().to_lowercase()) {
            Some(name) if name.is_empty() => mistake(
                format!("the annotation {ENICONFIG_ANNOTATION} of Namespace {namespace:?} is empty"),
                "Set it to the name of an ENIConfig, or remove it.".into(),
            ),
            Some(name) => Self::Named(EniConfigTemplate(shortened(&name, MAX_TEMPLATE_BYTES))),
            None => match (annotations.keys().find(is_similar), labels.keys().find(is_similar)) {
                (Some(key), _) => mistake(
                    format!("the annotation {key:?} of Namespace {namespace:?} is not one of eniac's"),
                    format!("Did you mean {ENICONFIG_ANNOTATION}?"),
                ),
                (None, Some(key)) => mistake(
                    format!("Namespace {namespace:?} has {key:?} as a label"),
                    format!(
                        "Choose its ENIConfig with the annotation {ENICONFIG_ANNOTATION}, or remove the label."
                    ),
                ),
                (None, None) => Self::None,
            },
        }
    }
}

/// The name of an ENIConfig, in which the zone may still have to be filled in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EniConfigTemplate(String);

impl EniConfigTemplate {
    pub fn name_in(&self, zone: &str) -> String {
        self.0.replace(ZONE_PLACEHOLDER, zone)
    }
}

/// Names one of a node's pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolId<'a> {
    /// The pool of the pods whose Namespace chooses no ENIConfig.
    #[default]
    Default,
    /// The pool of the ENIConfig with this name.
    Team(&'a str),
}

impl<'a> PoolId<'a> {
    pub fn of_team(team: Option<&'a str>) -> Self {
        team.map_or(Self::Default, Self::Team)
    }

    /// Returns the pool of an ENI that has these tags.
    pub fn of_tags(tags: &'a Tags) -> Self {
        Self::of_team(tags.get(tag::ENICONFIG).map(String::as_str).filter(|name| !name.is_empty()))
    }

    pub fn team(self) -> Option<&'a str> {
        match self {
            Self::Default => None,
            Self::Team(name) => Some(name),
        }
    }

    /// The number by which the eBPF programs compare pools. It is a hash, so that every agent gives a pool the same
    /// number. Only the default pool has 0.
    pub fn number(self) -> u64 {
        let Self::Team(name) = self else { return 0 };
        let [a, b, c, d, e, f, g, h, ..] = sha1_smol::Sha1::from(name).digest().bytes();
        u64::from_be_bytes([a, b, c, d, e, f, g, h]).max(1)
    }
}

impl fmt::Display for PoolId<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(out, "the default pool"),
            Self::Team(name) => write!(out, "the pool of ENIConfig {name:?}"),
        }
    }
}

/// The destinations for which a team's pods get the same SNAT as the default pool's. To any other destination they
/// send from their own addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TeamSnat(pub Vec<Ipv4Net>);

impl TeamSnat {
    /// Reads an ENIConfig's annotations. The error describes the expected value.
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        annotations.get(SNAT_ANNOTATION).map_or_else(|| Ok(Self::default()), |text| Self::parse(text))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        match text.as_str() {
            "" | "none" => return Ok(Self::default()),
            "node" => return Ok(Self(vec![Ipv4Net::default()])),
            _ => {}
        }
        let range =
            |entry: &str| entry.parse().or_else(|_| entry.parse::<std::net::Ipv4Addr>().map(Ipv4Net::from));
        let ranges: Result<Vec<_>, _> = crate::text::list(&text).map(range).collect();
        let ranges =
            Ipv4Net::aggregate(&ranges.map_err(|_| "none, node, or IPv4 ranges with commas between them")?);
        if ranges.len() > MAX_SNAT_RANGES {
            return Err(format!("at most {MAX_SNAT_RANGES} ranges"));
        }
        Ok(Self(ranges))
    }
}

impl fmt::Display for TeamSnat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_slice() {
            [] => write!(out, "none"),
            [range] if range.prefix_len() == 0 => write!(out, "node"),
            ranges => write!(out, "{}", ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Values;

    #[test]
    fn the_snat_annotation_is_read_however_it_is_typed() {
        for (text, expected) in [
            ("", "none"),
            (" None\n", "none"),
            ("NODE", "node"),
            ("0.0.0.0/0, 192.0.2.0/24", "node"),
            ("198.51.100.7/24 ,\n192.0.2.1,", "192.0.2.1/32,198.51.100.0/24"),
        ] {
            assert_eq!(TeamSnat::parse(text).unwrap().to_string(), expected);
        }
        for text in ["true", "node,192.0.2.0/24", "2001:db8::/32", "192.0.2.0/33"] {
            assert!(TeamSnat::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_namespace_that_nearly_chooses_an_eniconfig_is_a_mistake() {
        let one = |key: &str, value: &str| Values::from([(key.into(), value.into())]);
        let annotated = |key, value| EniConfigChoice::read("ml", &one(key, value), &Values::new());
        let EniConfigChoice::Named(template) = annotated(ENICONFIG_ANNOTATION, " ML-{Zone}\n") else {
            panic!()
        };
        assert_eq!(template.name_in("us-west-2a"), "ml-us-west-2a");
        for choice in [
            annotated(ENICONFIG_ANNOTATION, " "),
            annotated("eniac.io/eniConfig", "ml"),
            annotated("eniac.io/eni-config", "ml"),
            EniConfigChoice::read("ml", &Values::new(), &one(ENICONFIG_ANNOTATION, "ml")),
        ] {
            assert!(matches!(choice, EniConfigChoice::Mistake(_)), "{choice:?}");
        }
        assert_eq!(annotated("eniac.io/owner", "ml"), EniConfigChoice::None);
    }

    /// A new agent finds these numbers in the maps, beside those that it writes itself.
    #[test]
    fn a_pools_number_never_changes() {
        assert_eq!([PoolId::Default, PoolId::Team("abc")].map(PoolId::number), [0, 0xa999_3e36_4706_816a]);
    }
}
