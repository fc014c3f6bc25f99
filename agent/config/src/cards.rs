//! The settings of the network cards. A Node's annotations can override those in [`CardRules`].

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use eniac_model::annotations::{self, yes_or_no};
use eniac_model::destinations::{Destinations, MAX_STRIPED_RANGES};
use eniac_model::settings::{Budgets, CardRules};
use eniac_model::{CardIndex, Cards, EnaExpress, IdleTimeouts, PlacementPolicy};
use ipnet::Ipv4Net;

use crate::parsers::{NONE, Trimmed, destinations, is_none, meanings_of};
use crate::source::Source;

#[derive(Args, Clone, Debug, PartialEq, Eq)]
pub struct CardRuleFlags {
    /// Put pods on the fewest ENIs (packed), across the bandwidth groups (spread), or beside their accelerators (gpu).
    #[arg(long, env = "ENIAC_PLACEMENT", value_name = "ENIAC_PLACEMENT", default_value = "packed")]
    #[arg(value_parser = Trimmed(placement))]
    pub placement: PlacementPolicy,

    /// The cards that get no pods and no ENIs for pods, such as 1-3,8.
    #[arg(long, env = "ENIAC_RESERVED_CARDS", value_name = "ENIAC_RESERVED_CARDS", default_value = NONE)]
    #[arg(value_parser = Trimmed(cards))]
    pub reserved_cards: Cards,

    /// The IP traffic that cards may carry each way, in bits a second, such as 1-31=20G.
    #[arg(long, env = "ENIAC_CARD_BUDGETS", value_name = "ENIAC_CARD_BUDGETS", default_value = NONE)]
    #[arg(value_parser = Trimmed(budgets))]
    card_budgets: Budgets,

    /// The ingress budgets of cards, where they differ from --card-budgets.
    #[arg(long, env = "ENIAC_CARD_INGRESS_BUDGETS", value_name = "ENIAC_CARD_INGRESS_BUDGETS", default_value = NONE)]
    #[arg(value_parser = Trimmed(budgets))]
    card_ingress_budgets: Budgets,

    /// The CIDRs and managed prefix lists to which a striped pod's flows are spread over the cards.
    #[arg(long, env = "ENIAC_STRIPE_CIDRS", value_name = "ENIAC_STRIPE_CIDRS", default_value = NONE)]
    #[arg(value_parser = Trimmed(striped_ranges))]
    pub stripe_cidrs: Destinations,

    /// On cards with an EFA, drop unwanted packets in the driver.
    #[arg(long, env = "ENIAC_XDP_GUARD", value_name = "ENIAC_XDP_GUARD", default_value = "false")]
    #[arg(value_parser = Trimmed(BoolishValueParser::new()), action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub xdp_guard: bool,
}

impl CardRuleFlags {
    /// Applies the Node's annotations. A rule whose annotation is invalid keeps its value from `previous`.
    pub(crate) fn with_annotations(
        &self,
        source: &mut Source<'_>,
        previous: Option<&CardRules>,
    ) -> CardRules {
        let flags = CardRules {
            placement: self.placement,
            reserved_cards: self.reserved_cards.clone(),
            budgets: self.card_budgets.clone(),
            ingress_budgets: self.card_ingress_budgets.clone(),
            stripe_cidrs: self.stripe_cidrs.clone(),
            xdp_guard: self.xdp_guard,
        };
        macro_rules! rule {
            ($field:ident, $name:literal, $parse:expr) => {
                source.annotation($name, $parse).unwrap_or_else(|| {
                    previous.filter(|_| source.invalid.contains($name)).unwrap_or(&flags).$field.clone()
                })
            };
        }
        CardRules {
            placement: rule!(placement, "ENIAC_PLACEMENT", placement),
            reserved_cards: rule!(reserved_cards, "ENIAC_RESERVED_CARDS", cards),
            budgets: rule!(budgets, "ENIAC_CARD_BUDGETS", budgets),
            ingress_budgets: rule!(ingress_budgets, "ENIAC_CARD_INGRESS_BUDGETS", budgets),
            stripe_cidrs: rule!(stripe_cidrs, "ENIAC_STRIPE_CIDRS", striped_ranges),
            xdp_guard: rule!(xdp_guard, "ENIAC_XDP_GUARD", yes_or_no),
        }
    }
}

#[derive(Args, Clone, Debug)]
pub struct CardFlags {
    #[command(flatten)]
    pub rules: CardRuleFlags,

    /// The protocols that use ENA Express on the ENIs that eniac attaches.
    #[arg(
        long,
        env = "ENIAC_ENA_EXPRESS",
        value_name = "ENIAC_ENA_EXPRESS",
        default_value = "off",
        ignore_case = true
    )]
    #[arg(value_parser = Trimmed(PossibleValuesParser::new(["off", "tcp", "tcp+udp"]).map(ena_express)))]
    pub ena_express: EnaExpress,

    /// Idle seconds for which security groups track a TCP connection on the ENIs that eniac creates.
    #[arg(long, env = "ENIAC_ENI_TCP_TIMEOUT", value_name = "ENIAC_ENI_TCP_TIMEOUT")]
    #[arg(value_parser = Trimmed(value_parser!(i32).range(60..=432_000)))]
    eni_tcp_timeout: Option<i32>,

    /// Idle seconds for which security groups track a UDP flow of more than one exchange.
    #[arg(long, env = "ENIAC_ENI_UDP_STREAM_TIMEOUT", value_name = "ENIAC_ENI_UDP_STREAM_TIMEOUT")]
    #[arg(value_parser = Trimmed(value_parser!(i32).range(60..=180)))]
    eni_udp_stream_timeout: Option<i32>,

    /// Idle seconds for which security groups track any other UDP flow.
    #[arg(long, env = "ENIAC_ENI_UDP_TIMEOUT", value_name = "ENIAC_ENI_UDP_TIMEOUT")]
    #[arg(value_parser = Trimmed(value_parser!(i32).range(30..=60)))]
    eni_udp_timeout: Option<i32>,

    /// Where the node's sysfs is mounted.
    #[arg(long, env = "ENIAC_SYSFS", value_name = "ENIAC_SYSFS", default_value = "/sys")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub sysfs: PathBuf,

    /// The folder in which NVIDIA's driver describes the GPUs.
    #[arg(
        long,
        env = "ENIAC_NVIDIA_PROCFS",
        value_name = "ENIAC_NVIDIA_PROCFS",
        default_value = "/proc/driver/nvidia"
    )]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub nvidia_procfs: PathBuf,

    /// Read each link's driver counters from the files LINK/COUNTER in this folder, and not from the driver.
    #[arg(long, env = "ENIAC_DRIVER_COUNTERS", value_name = "ENIAC_DRIVER_COUNTERS")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub driver_counters: Option<PathBuf>,

    /// The socket of kubelet's PodResources API, which names each pod's devices.
    #[arg(long, env = "ENIAC_POD_RESOURCES_SOCKET", value_name = "ENIAC_POD_RESOURCES_SOCKET")]
    #[arg(default_value = "/var/lib/kubelet/pod-resources/kubelet.sock")]
    #[arg(value_parser = Trimmed(PathBufValueParser::new()))]
    pub pod_resources_socket: PathBuf,
}

impl CardFlags {
    pub(crate) fn idle_timeouts(&self) -> IdleTimeouts {
        IdleTimeouts {
            tcp_established: self.eni_tcp_timeout,
            udp_stream: self.eni_udp_stream_timeout,
            udp: self.eni_udp_timeout,
        }
    }
}

fn ena_express(name: String) -> EnaExpress {
    match name.to_lowercase().as_str() {
        "tcp" => EnaExpress::Tcp,
        "tcp+udp" => EnaExpress::TcpAndUdp,
        _ => EnaExpress::Off,
    }
}

fn placement(text: &str) -> Result<PlacementPolicy, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "" | "packed" => Ok(PlacementPolicy::Packed),
        "spread" => Ok(PlacementPolicy::Spread),
        "gpu" => Ok(PlacementPolicy::Gpu),
        _ => Err("packed, spread or gpu"),
    }
}

fn cards(text: &str) -> Result<Cards, &'static str> {
    if is_none(text) {
        Ok(Cards::new())
    } else {
        Ok(annotations::cards(text)?.into_iter().map(CardIndex).collect())
    }
}

/// Parses the destinations of striping, and merges adjacent ranges. The error describes the expected value.
fn striped_ranges(text: &str) -> Result<Destinations, String> {
    let Destinations { ranges, prefix_lists } = destinations(text)?;
    if let Some(meanings) = ranges.iter().copied().find_map(meanings_of) {
        return Err(format!("CIDRs without host bits: {meanings}"));
    }
    let ranges = Ipv4Net::aggregate(&ranges);
    if ranges.len() > MAX_STRIPED_RANGES {
        Err(format!("at most {MAX_STRIPED_RANGES} ranges"))
    } else {
        Ok(Destinations { ranges, prefix_lists })
    }
}

/// Parses a comma-separated list of `CARDS=RATE`, in which a later entry wins. `CARDS` may itself contain commas.
fn budgets(text: &str) -> Result<Budgets, &'static str> {
    const EXPECTED: &str = "cards and rates of 1M to 10000G bits a second, such as 1-31=20G,0=500M";
    let mut budgets = Budgets::default();
    let mut rest = if is_none(text) { "" } else { text };
    while !rest.trim().is_empty() {
        let (named, after) = rest.split_once('=').ok_or(EXPECTED)?;
        let (amount, after) = after.split_once(',').unwrap_or((after, ""));
        let named = annotations::cards(named).map_err(|_| EXPECTED)?;
        let rate = rate(amount).ok_or(EXPECTED)?;
        budgets.extend(named.into_iter().map(|card| (CardIndex(card), rate)));
        rest = after;
    }
    Ok(budgets)
}

/// Parses a rate in bits a second. Units such as `GB` (bytes) and `Gi` (a power of two) are refused, not misread.
fn rate(text: &str) -> Option<u64> {
    if text.trim().eq_ignore_ascii_case(NONE) {
        return Some(0);
    }
    let (number, unit) = text.split_at(text.find(['M', 'G', 'm', 'g'])?);
    let scale = if unit.starts_with(['M', 'm']) { 1e6 } else { 1e9 };
    let bits = number.trim().parse::<f64>().ok()? * scale;
    let is_bits = ["", "b", "bps", "bit", "bit/s", "b/s"].contains(&unit[1..].trim_end());
    (is_bits && (1e6..=1e13).contains(&bits)).then_some(bits.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_are_read_as_people_write_them() {
        let read = budgets("0,2-3 = 2.5G, 3=none,4=500 Mbit/s,5=1gbps,\r\n").unwrap();
        let read: Vec<_> = read.into_iter().map(|(card, rate)| (card.0, rate / 1_000_000)).collect();
        assert_eq!(read, [(0, 2500), (2, 2500), (3, 0), (4, 500), (5, 1000)]);
        assert_eq!(budgets(" None"), Ok(Budgets::default()));
    }

    #[test]
    fn a_budget_that_could_be_misread_is_refused() {
        for text in [
            "20G",
            "1=20",
            "1=20GB",
            "1=20Gi",
            "1=2,5G",
            "1=",
            "=1G",
            "1=0.5M",
            "1=NaNG",
            "1=-1G",
            "1=1G 2=1G",
            "1=1G,2",
        ] {
            assert!(budgets(text).is_err(), "{text}");
        }
    }
}
