//! The names under which repairs are counted.

/// A kind of thing that eniac keeps in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Address,
    Filter,
    Link,
    Pin,
    Route,
    Rule,
    Sysctl,
}

impl Part {
    pub(super) const ALL: [Self; 7] =
        [Self::Address, Self::Filter, Self::Link, Self::Pin, Self::Route, Self::Rule, Self::Sysctl];

    pub fn label(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Filter => "filter",
            Self::Link => "link",
            Self::Pin => "pin",
            Self::Route => "route",
            Self::Rule => "rule",
            Self::Sysctl => "sysctl",
        }
    }
}
