//! The questions about EC2 that `eniac verify` tests, and its report. The report can be shared, because it has EC2's
//! error codes but not EC2's messages, which name the account.

use anstyle::AnsiColor;
use jiff::Timestamp;
use serde::Serialize;

use super::testbed::Testbed;
use eniac_output::text::{align, paint, printable, sections};

/// A question about EC2's behaviour that one experiment answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    AttachBesideEfaOnly,
    /// Whether an instance accepts more than the eight ENA interfaces that AWS's own layouts give a p5.
    NinthEna,
    AddressWorksAtOnce,
    ReleasedAddressStops,
    CreateTrunk,
    GrantTrunk,
    TokenIsRemembered,
    TokenOutlivesEni,
    NewEniIsKnown,
    DescribeIsFresh,
    ImdsIsFresh,
    DetachingHoldsSlot,
    StaleUnassignRemovesNothing,
}

impl Point {
    pub const NEEDING_ATTACHED_ENI: [Self; 5] = [
        Self::AddressWorksAtOnce,
        Self::ReleasedAddressStops,
        Self::DescribeIsFresh,
        Self::ImdsIsFresh,
        Self::StaleUnassignRemovesNothing,
    ];

    fn question(self) -> &'static str {
        match self {
            Self::AttachBesideEfaOnly => {
                "Does a card above 0 take an ENI beside its efa-only one while running?"
            }
            Self::NinthEna => "Does the instance take a ninth ENI with IP?",
            Self::AddressWorksAtOnce => "Does an address get packets as soon as it is assigned?",
            Self::ReleasedAddressStops => "Does an address stop getting packets as soon as it is unassigned?",
            Self::CreateTrunk => "May this role create a trunk?",
            Self::GrantTrunk => {
                "May this role grant the resource controller's account permission on that trunk?"
            }
            Self::TokenIsRemembered => "Does a create call with a reused client token return the same ENI?",
            Self::TokenOutlivesEni => {
                "Does a reused client token still create nothing after its ENI is deleted?"
            }
            Self::NewEniIsKnown => "Does EC2 recognise a new ENI in the very next call?",
            Self::DescribeIsFresh => "Does the next Describe show an assignment?",
            Self::ImdsIsFresh => "Does IMDS show an assignment at once?",
            Self::DetachingHoldsSlot => "Does an ENI that is detaching still hold its slot?",
            Self::StaleUnassignRemovesNothing => {
                "If one address in an Unassign is already unassigned, do the others stay assigned?"
            }
        }
    }

    /// Returns the consequence of the answer "no", or `None` if eniac works with either answer.
    fn consequence_of_no(self) -> Option<&'static str> {
        Some(match self {
            Self::AttachBesideEfaOnly => {
                "Cards with an efa-only interface take pods only on ENIs attached at launch, which `eniac plan --interfaces` lists."
            }
            Self::NinthEna => {
                "The node holds fewer pods than `eniac plan` says. Prefix delegation makes up for it."
            }
            Self::AddressWorksAtOnce => {
                "A pod that gets a new address loses its first packets. Raise WARM_IP_TARGET."
            }
            Self::CreateTrunk | Self::GrantTrunk => {
                "For security groups for pods, leave card 0 a slot for the controller's trunk: `eniac plan --efa free-slot`."
            }
            Self::TokenIsRemembered => {
                "A creation whose reply is lost leaks an ENI until the next cleanup of leaked ENIs."
            }
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Answer {
    Yes,
    No,
    Untried,
}

#[derive(Serialize)]
struct Outcome {
    point: Point,
    question: &'static str,
    answer: Answer,
    detail: String,
    /// The consequence is null unless the answer is "no" and eniac cannot work around that.
    consequence: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Report {
    version: u32,
    eniac: &'static str,
    time: Timestamp,
    instance_type: String,
    region: String,
    points: Vec<Outcome>,
    #[serde(rename = "complete")]
    pub is_complete: bool,
    #[serde(rename = "cleaned_up")]
    pub is_cleaned_up: bool,
}

impl Report {
    pub fn new(testbed: &Testbed) -> Self {
        Self {
            version: 1,
            eniac: env!("CARGO_PKG_VERSION"),
            time: Timestamp::now(),
            instance_type: testbed.identity.instance_type.clone(),
            region: testbed.identity.region.clone(),
            points: Vec::new(),
            is_complete: false,
            is_cleaned_up: false,
        }
    }

    pub fn answer(&mut self, point: Point, is_yes: bool, detail: impl Into<String>) {
        self.add(point, if is_yes { Answer::Yes } else { Answer::No }, detail.into());
    }

    pub fn untried(&mut self, points: &[Point], reason: &str) {
        for point in points {
            self.add(*point, Answer::Untried, reason.into());
        }
    }

    fn add(&mut self, point: Point, answer: Answer, detail: String) {
        let consequence = point.consequence_of_no().filter(|_| answer == Answer::No);
        self.points.push(Outcome { point, question: point.question(), answer, detail, consequence });
        self.points.sort_by_key(|outcome| outcome.point);
    }

    pub fn has_failure(&self) -> bool {
        self.points.iter().any(|outcome| outcome.consequence.is_some())
    }

    pub fn render(&self) -> String {
        let points = self.points.iter().map(|Outcome { question, answer, detail, consequence, .. }| {
            let word = match (answer, consequence) {
                (Answer::Yes, _) => paint(AnsiColor::Green, "yes    "),
                (Answer::No, Some(_)) => paint(AnsiColor::Red, "no     "),
                (Answer::No, None) => paint(AnsiColor::Green, "no     "),
                (Answer::Untried, _) => paint(AnsiColor::BrightBlack, "untried"),
            };
            let notes = [detail.as_str()].into_iter().filter(|detail| !detail.is_empty()).chain(*consequence);
            let notes: String = notes.map(|note| format!("           {}\n", printable(note))).collect();
            format!("{word}  {question}\n{notes}")
        });
        let yes_or_no = |is_yes| if is_yes { "yes" } else { "NO" }.to_owned();
        let head = [
            ("Node", format!("{} in {}", self.instance_type, self.region)),
            ("Tried", format!("{:.0}, by eniac {}", self.time, self.eniac)),
            ("Complete", yes_or_no(self.is_complete)),
            ("Cleaned up", yes_or_no(self.is_cleaned_up)),
        ];
        sections([align(head.map(|(label, text)| vec![label.into(), text]).into()), points.collect()])
    }
}
