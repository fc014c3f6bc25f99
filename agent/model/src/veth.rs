//! The name and the alias of the host end of a pod's veth.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::annotations::CardSelector;
use crate::branch::BranchEni;
use crate::text::printable;
use crate::{Lease, Sandbox};

/// How many hex digits of the hash follow the prefix in a veth's name.
const HASH_DIGITS: usize = 11;
/// The start of an alias, with the version of its format. Version 2 adds the cards of a striped pod. It is written only
/// for a pod that needs it, so that an earlier release still recognises all other pods after a rollback.
const ALIAS_V1: &str = "eniac/1";
const ALIAS_V2: &str = "eniac/2";
/// The start of the name, inside the pod, of each additional interface of a multi-NIC pod.
const NIC_PREFIX: &str = "mNicIf";
/// The container id of a sandbox whose id is not known. No runtime's ids contain brackets.
pub const UNKNOWN_CONTAINER: &str = "(unknown)";
/// The kernel accepts an alias of 255 bytes, and counts the terminating NUL among them.
const MAX_ALIAS_BYTES: usize = 254;
/// The longest name that Kubernetes allows for a pod or a namespace.
pub const MAX_NAME_BYTES: usize = 253;

/// Returns the name that aws-node would give the pod's veth. The network policy agent finds the veth by this name
/// (`GetHostVethName` in aws/aws-network-policy-agent).
pub fn name(prefix: &str, namespace: &str, pod: &str) -> String {
    let hash = sha1_smol::Sha1::from(format!("{namespace}.{pod}")).digest().to_string();
    format!("{prefix}{}", &hash[..HASH_DIGITS])
}

/// Returns the veth name for interface `number` of a multi-NIC pod. Interface 0 has the ordinary [`name`].
pub fn nic_name(prefix: &str, namespace: &str, pod: &str, number: u8) -> String {
    if number == 0 {
        name(prefix, namespace, pod)
    } else {
        name(prefix, namespace, &format!("{pod}.{number}"))
    }
}

pub fn is_name(prefix: &str, link: &str) -> bool {
    link.strip_prefix(prefix)
        .is_some_and(|hash| hash.len() == HASH_DIGITS && hash.bytes().all(|b| b.is_ascii_hexdigit()))
}

pub fn is_container_id(text: &str) -> bool {
    text.len() <= 128
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// Whether `text` is a valid link name. A valid name is also safe as one component of a path under /proc/sys.
pub fn is_link_name(text: &str) -> bool {
    (1..=15).contains(&text.len())
        && !matches!(text, "." | "..")
        && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte))
}

/// Validates the prefix of veths' names. The error describes the expected value.
pub fn check_prefix(prefix: &str) -> Result<(), &'static str> {
    let is_plain = (1..=4).contains(&prefix.len())
        && prefix.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if is_plain && !["eth", "vlan", "lo"].contains(&prefix) {
        return Ok(());
    }
    Err("one to four letters or digits other than eth, vlan and lo")
}

/// The sandbox that owns a veth. It is stored in the link's alias, so the agent can rebuild a lost checkpoint from the
/// kernel, and a late DEL can distinguish its veth from the veth of the pod's next sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VethOwner {
    pub container_id: String,
    pub interface: String,
    /// `namespace/name`, or empty outside Kubernetes.
    pub pod: String,
    /// The pod opted out of the flow cache when it was added.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncached: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub striped: bool,
    /// The cards on which a striped pod may have lanes.
    #[serde(default, skip_serializing_if = "CardSelector::is_anywhere")]
    pub lane_cards: CardSelector,
    /// Whether the sandbox has more interfaces, each with a `VethOwner` of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multi_nic: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<BranchEni>,
}

/// Returns the number of a multi-NIC pod's interface. The first interface is 0, whatever the runtime calls it.
pub fn nic_number(interface: &str) -> u8 {
    interface.strip_prefix(NIC_PREFIX).and_then(|number| number.parse().ok()).unwrap_or(0)
}

impl VethOwner {
    /// Returns a placeholder owner for a veth that another plugin created.
    pub fn unknown(veth: &str) -> Self {
        Self { container_id: UNKNOWN_CONTAINER.into(), interface: veth.into(), ..Self::default() }
    }

    /// Returns the owner that a link's alias names, or [`Self::unknown`] if the link has no alias of eniac's.
    pub fn of_link(name: &str, alias: Option<&str>) -> Self {
        alias.and_then(Self::from_alias).unwrap_or_else(|| Self::unknown(name))
    }

    /// Returns the owner of the lease at `address`. A lease does not record `uncached`, `multi_nic` or `lane_cards`, so
    /// they have their defaults.
    pub fn of_lease(address: Ipv4Addr, lease: &Lease) -> Self {
        Self {
            container_id: lease.sandbox.container_id.clone(),
            interface: lease.sandbox.interface.clone(),
            pod: lease.pod.clone(),
            striped: lease.striped,
            branch: lease.branch.map(|branch| BranchEni { branch, address, ipv6: lease.ipv6 }),
            ..Self::default()
        }
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox { container_id: self.container_id.clone(), interface: self.interface.clone() }
    }

    /// Returns a new lease for this sandbox, whose host veth is named `veth`. ipam fills in the ENI.
    pub fn lease(&self, veth: &str) -> Lease {
        Lease {
            sandbox: self.sandbox(),
            pod: self.pod.clone(),
            veth: veth.into(),
            eni: None,
            striped: self.striped,
            ipv6: self.branch.and_then(|eni| eni.ipv6),
            branch: self.branch.map(|eni| eni.branch),
        }
    }

    pub fn is_strict(&self) -> bool {
        self.branch.is_some_and(|eni| eni.branch.strict)
    }

    /// Returns the veth alias. A long pod name is truncated, which is safe because the name is not used as a key.
    /// Unprintable characters are replaced, because `ip link` prints an alias unescaped.
    pub fn alias(&self) -> String {
        let flags =
            [("+uncached", self.uncached), ("+striped", self.striped), ("+multi-nic", self.multi_nic)];
        let mut mark = if self.lane_cards.is_anywhere() { ALIAS_V1 } else { ALIAS_V2 }.to_owned();
        for (flag, is_set) in flags {
            if is_set {
                mark.push_str(flag);
            }
        }
        mark.extend(self.lane_cards.cards.as_ref().map(|cards| format!("+cards={}", to_mask(cards))));
        mark.extend(self.lane_cards.numa_node.map(|node| format!("+numa={node}")));
        let branch = self.branch.map(|branch| format!("+branch={branch}")).unwrap_or_default();
        let mut alias =
            printable(&format!("{mark}{branch} {} {} {}", self.container_id, self.interface, self.pod));
        alias.truncate(alias.floor_char_boundary(MAX_ALIAS_BYTES));
        alias
    }

    pub fn from_alias(alias: &str) -> Option<Self> {
        let mut words = alias.splitn(4, ' ');
        let mark: Vec<_> = words.next()?.split('+').collect();
        if ![ALIAS_V1, ALIAS_V2].contains(mark.first()?) {
            return None;
        }
        let value = |key: &str| mark.iter().find_map(|flag| flag.strip_prefix(key));
        Some(Self {
            container_id: words.next()?.into(),
            interface: words.next()?.into(),
            pod: words.next()?.into(),
            uncached: mark.contains(&"uncached"),
            striped: mark.contains(&"striped"),
            multi_nic: mark.contains(&"multi-nic"),
            lane_cards: CardSelector {
                cards: value("cards=").and_then(from_mask),
                numa_node: value("numa=").and_then(|node| node.parse().ok()),
            },
            branch: value("branch=").and_then(BranchEni::from_alias),
        })
    }

    /// Returns the owner of the additional interface `number` of the same sandbox.
    pub fn of_nic(&self, number: u8) -> Self {
        Self { interface: format!("{NIC_PREFIX}{number}"), multi_nic: false, ..self.clone() }
    }

    /// Whether this is an additional interface of the multi-NIC pod whose first interface is `first`.
    pub fn is_further_nic_of(&self, first: &Self) -> bool {
        self.container_id == first.container_id && nic_number(&self.interface) > 0
    }

    /// Whether `new` is a different pod. `self` was read from an alias, so it may have only the start of the pod's
    /// name.
    pub fn is_of_another_pod(&self, new: &Self) -> bool {
        let is_truncated = self.alias().len() + char::MAX.len_utf8() > MAX_ALIAS_BYTES;
        let name = printable(&new.pod);
        !self.pod.is_empty() && self.pod != name && !(is_truncated && name.starts_with(&self.pod))
    }

    pub fn is_same_sandbox(&self, other: &Self) -> bool {
        self.container_id == other.container_id && self.interface == other.interface
    }
}

/// Writes cards as a hexadecimal mask, as Linux writes a set of CPUs. A list of cards might not fit in an alias.
fn to_mask(cards: &BTreeSet<u16>) -> String {
    let digit = |position: u16| -> u8 {
        cards.iter().filter(|card| *card / 4 == position).map(|card| 1 << (card % 4)).sum()
    };
    (0..=cards.last().map_or(0, |last| last / 4))
        .rev()
        .map(|position| format!("{:x}", digit(position)))
        .collect()
}

fn from_mask(mask: &str) -> Option<BTreeSet<u16>> {
    let mut cards = BTreeSet::new();
    for (first, digit) in (0..u16::MAX).step_by(4).zip(mask.chars().rev()) {
        let digit = digit.to_digit(16)?;
        cards.extend((0..4).filter(|bit| digit >> bit & 1 == 1).map(|bit| first + bit));
    }
    Some(cards)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn veth_names_match_those_that_aws_node_gives() {
        assert_eq!(name("eni", "default", "web-0"), "eni0d7763386da");
        assert_eq!(nic_name("eni", "default", "web-0", 1), "enib813f772d20");
        assert!(is_name("eni", "eni0d7763386da"));
        assert!(!is_name("en", "ens5"));
    }

    #[test]
    fn aliases_of_both_versions_are_read_and_written_unchanged() {
        let cards_4_to_7_and_9 = CardSelector { cards: Some([4, 5, 6, 7, 9].into()), numa_node: Some(1) };
        for (alias, lane_cards) in [
            ("eniac/1+striped 9f2c eth0 ml/worker-0", CardSelector::default()),
            ("eniac/2+striped+cards=2f0+numa=1 9f2c eth0 ml/worker-0", cards_4_to_7_and_9),
        ] {
            let owner = VethOwner::from_alias(alias).unwrap();
            assert_eq!((owner.alias().as_str(), owner.lane_cards), (alias, lane_cards));
        }
    }

    #[test]
    fn an_alias_keeps_the_sandbox_whichever_cards_a_striped_pod_selects() {
        let owner = VethOwner {
            container_id: "c".repeat(128),
            interface: "i".repeat(15),
            uncached: true,
            striped: true,
            lane_cards: CardSelector {
                cards: Some((1..=255).step_by(2).collect()),
                numa_node: Some(u16::MAX),
            },
            ..VethOwner::default()
        };
        assert_eq!(VethOwner::from_alias(&owner.alias()), Some(owner));
    }

    #[test]
    fn an_alias_keeps_the_sandbox_however_long_the_pods_name() {
        for pod in [String::new(), "default/web-0".into(), "é".repeat(300)] {
            let owner = VethOwner {
                container_id: "c".repeat(128),
                interface: "eth0".into(),
                uncached: pod.len() > 1,
                striped: pod.len() > 20,
                multi_nic: pod.len() < 20,
                lane_cards: CardSelector::default(),
                branch: BranchEni::from_alias(
                    "1023,02:00:00:00:00:01,192.168.100.100,192.168.100.101,standard",
                )
                .filter(|_| !pod.is_empty()),
                pod,
            };
            assert!(owner.alias().len() <= MAX_ALIAS_BYTES);
            let read = VethOwner::from_alias(&owner.alias()).unwrap();
            assert!(!read.is_of_another_pod(&owner));
            assert_eq!(
                read.is_of_another_pod(&VethOwner { pod: "a/b".into(), ..owner.clone() }),
                !owner.pod.is_empty()
            );
            assert_eq!(VethOwner { pod: owner.pod.clone(), ..read }, owner);
        }
        assert_eq!(VethOwner::from_alias("uplink to the top of the rack"), None);
    }
}
