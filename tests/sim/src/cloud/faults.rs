//! Defines faults: settings that inject a failure, or select a behaviour that AWS does not document. "Faults"
//! in docs/internals/simulator.md describes each one.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::Staleness;

/// The error codes for a full subnet, among which the `exhaustion-error` fault chooses.
const EXHAUSTION_CODES: [&str; 3] =
    ["InsufficientFreeAddressesInSubnet", "InsufficientCidrBlocks", "InvalidParameterValue"];

const FAULT_NAMES: &str = "\
    address-placement, assign-delay-ms, assign-mixes, assign-partial, attach-beside-efa-only, \
    attach-refusal-code, controller, create-trunk, \
    deny, deny-role, describe-frozen, describe-lag-ms, detach-delay-ms, detaching-holds-slot, \
    device-index-bound, drain-buckets, ec2-down, efa-driver, efa-missing, efa-only-address-keys, \
    efa-port-down, empty-pages, \
    eni-quota, exhaustion-error, fail-once, group-mbps, hold-reply, icmp-too-big, imds-frozen, \
    imds-half-published-ms, imds-hop-limit, imds-lag-ms, internet-mtu, latency, link-delay-ms, lose-reply, \
    most-enas, new-eni-not-found-ms, pod-resources, reads-go-backwards, \
    released-lingers-ms, rename-delay-ms, throttle, \
    throttle-buckets, token-lifetime-ms, token-replay-after-delete, trunk-needs-grant, trusted-account, \
    unassign-stale-removes-rest, vlan-devices, xdp";

/// How EC2 chooses among a subnet's free addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AddressPlacement {
    Lowest,
    Random,
}

/// What a repeated ClientToken returns after its ENI has been deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenReplay {
    Original,
    New,
    Error,
}

/// How a node's simulated kubelet answers at its PodResources socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodResources {
    Ok,
    Absent,
    Slow,
    Refuse,
}

/// The value of every fault. `parse_and_set` shows which fault name sets each field.
#[derive(Clone, Debug)]
pub struct Faults {
    pub assign_delay: Duration,
    /// Whether one Assign call may ask for both addresses and prefixes.
    pub assign_mixes: bool,
    pub assign_partial: bool,
    pub attach_beside_efa_only: bool,
    pub attach_refusal_code: String,
    /// Whether the simulated VPC resource controller is present.
    pub controller: bool,
    pub create_trunk: bool,
    pub deny: BTreeSet<String>,
    /// The IAM role whose EC2 calls are all denied.
    pub deny_role: Option<String>,
    pub describe_frozen: bool,
    pub describe_lag: Duration,
    detach_delay: Option<Duration>,
    pub detaching_holds_slot: bool,
    /// Whether an attach to a running instance needs a device index below the card's number of slots.
    pub device_index_bound: bool,
    /// A one-time request to empty the throttle's token buckets. `Ec2::sync` empties them and clears this
    /// flag.
    pub drain_buckets: bool,
    pub ec2_down: bool,
    pub efa_driver: bool,
    /// The cards whose EFA has no RDMA device.
    pub efa_missing: BTreeSet<u32>,
    pub efa_only_keys_empty: bool,
    pub efa_port_down: BTreeSet<u32>,
    pub empty_pages: bool,
    pub eni_quota: usize,
    pub exhaustion_error: Option<String>,
    pub fail_once: BTreeSet<String>,
    /// The rate limit of each bandwidth group in Mbit/s, or 0 for no limit.
    pub group_mbps: u32,
    /// The actions whose calls take effect, but get no reply until this fault is cleared.
    pub hold_reply: BTreeSet<String>,
    pub icmp_too_big: bool,
    pub imds_frozen: bool,
    /// How long after an attach IMDS lists the ENI with device number 0, and without its card or addresses.
    pub imds_half_published: Duration,
    pub imds_hop_limit: u8,
    pub imds_lag: Duration,
    pub internet_mtu: u32,
    pub latency: bool,
    link_delay: Option<Duration>,
    /// The actions whose next successful call takes effect, but gets InternalError.
    pub lose_reply: BTreeSet<String>,
    /// The most ENIs that carry IP which an instance accepts.
    pub max_enas: Option<usize>,
    pub new_eni_not_found: Duration,
    pub placement: AddressPlacement,
    pub pod_resources: PodResources,
    /// Whether each read has a random lag, so that it may show an older state than the previous read did.
    pub reads_go_backwards: bool,
    /// How long an unassigned address still works on its old ENI.
    pub release_delay: Duration,
    pub rename_delay: Duration,
    pub replay_after_delete: TokenReplay,
    pub throttle: BTreeSet<String>,
    pub throttle_buckets: bool,
    pub token_lifetime: Option<Duration>,
    /// Whether the controller's AWS account needs a permission on a trunk before it can add branches.
    pub trunk_needs_grant: bool,
    /// The only service account that may assume a role, as `namespace:name`.
    pub trusted_account: Option<String>,
    /// Whether an Unassign call that lists an address which the ENI lacks still removes the other listed
    /// addresses.
    pub unassign_stale_removes_rest: bool,
    pub vlan_devices: bool,
    pub xdp: bool,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            assign_delay: Duration::ZERO,
            assign_mixes: false,
            assign_partial: false,
            attach_beside_efa_only: true,
            attach_refusal_code: "AttachmentLimitExceeded".into(),
            controller: true,
            create_trunk: true,
            deny: BTreeSet::new(),
            deny_role: None,
            describe_frozen: false,
            describe_lag: Duration::ZERO,
            detach_delay: None,
            detaching_holds_slot: true,
            device_index_bound: false,
            drain_buckets: false,
            ec2_down: false,
            efa_driver: true,
            efa_missing: BTreeSet::new(),
            efa_only_keys_empty: false,
            efa_port_down: BTreeSet::new(),
            empty_pages: false,
            eni_quota: 5000,
            exhaustion_error: None,
            fail_once: BTreeSet::new(),
            group_mbps: 0,
            hold_reply: BTreeSet::new(),
            icmp_too_big: true,
            imds_frozen: false,
            imds_half_published: Duration::ZERO,
            imds_hop_limit: 2,
            imds_lag: Duration::ZERO,
            internet_mtu: 1500,
            latency: false,
            link_delay: None,
            lose_reply: BTreeSet::new(),
            max_enas: None,
            new_eni_not_found: Duration::ZERO,
            placement: AddressPlacement::Lowest,
            pod_resources: PodResources::Ok,
            reads_go_backwards: false,
            release_delay: Duration::ZERO,
            rename_delay: Duration::from_millis(16),
            replay_after_delete: TokenReplay::Original,
            throttle: BTreeSet::new(),
            throttle_buckets: false,
            token_lifetime: None,
            trunk_needs_grant: false,
            trusted_account: None,
            unassign_stale_removes_rest: false,
            vlan_devices: false,
            xdp: true,
        }
    }
}

impl Faults {
    /// The time from an attach until the device appears. With the `latency` fault, this delay plus a Create
    /// call and half an Attach call add up to the 1.8 s that EC2's users report.
    pub fn link_delay(&self) -> Duration {
        self.link_delay.unwrap_or(Duration::from_millis(if self.latency { 1200 } else { 100 }))
    }

    pub fn detach_delay(&self) -> Duration {
        self.detach_delay.unwrap_or(Duration::from_millis(if self.latency { 2000 } else { 200 }))
    }

    pub fn describe_staleness(&self) -> Staleness {
        Staleness {
            lag: self.describe_lag,
            frozen: self.describe_frozen,
            random_lag: self.reads_go_backwards,
        }
    }

    pub fn imds_staleness(&self) -> Staleness {
        Staleness { lag: self.imds_lag, frozen: self.imds_frozen, random_lag: self.reads_go_backwards }
    }

    /// Parses and sets one fault. `ec2_actions` lists the actions that a fault such as `deny` may name.
    pub fn set(&mut self, name: &str, value: &str, ec2_actions: &[&str]) -> Result<()> {
        self.parse_and_set(name, value, ec2_actions)
            .with_context(|| format!("cannot set the fault {name}={value}"))
    }

    fn parse_and_set(&mut self, name: &str, value: &str, ec2_actions: &[&str]) -> Result<()> {
        match name {
            "address-placement" => {
                self.placement = parse_choice(
                    value,
                    &[("lowest", AddressPlacement::Lowest), ("random", AddressPlacement::Random)],
                )?
            }
            "assign-delay-ms" => self.assign_delay = parse_milliseconds(value)?,
            "assign-mixes" => self.assign_mixes = parse_bool(value)?,
            "assign-partial" => self.assign_partial = parse_bool(value)?,
            "attach-beside-efa-only" => self.attach_beside_efa_only = parse_bool(value)?,
            "attach-refusal-code" => {
                ensure!(
                    !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '.'),
                    "give an EC2 error code, such as InvalidParameterValue"
                );
                self.attach_refusal_code = value.into();
            }
            "controller" => self.controller = parse_bool(value)?,
            "create-trunk" => self.create_trunk = parse_bool(value)?,
            "deny" => self.deny = parse_actions(value, ec2_actions)?,
            "deny-role" => self.deny_role = (!value.is_empty()).then(|| value.into()),
            "describe-frozen" => self.describe_frozen = parse_bool(value)?,
            "describe-lag-ms" => self.describe_lag = parse_milliseconds(value)?,
            "detach-delay-ms" => self.detach_delay = parse_optional_milliseconds(value)?,
            "detaching-holds-slot" => self.detaching_holds_slot = parse_bool(value)?,
            "device-index-bound" => self.device_index_bound = parse_bool(value)?,
            "drain-buckets" => self.drain_buckets = parse_bool(value)?,
            "ec2-down" => self.ec2_down = parse_bool(value)?,
            "efa-driver" => self.efa_driver = parse_bool(value)?,
            "efa-missing" => self.efa_missing = parse_cards(value)?,
            "efa-port-down" => self.efa_port_down = parse_cards(value)?,
            "efa-only-address-keys" => {
                ensure!(["404", "empty"].contains(&value), "give 404 or empty");
                self.efa_only_keys_empty = value == "empty";
            }
            "empty-pages" => self.empty_pages = parse_bool(value)?,
            "eni-quota" => self.eni_quota = value.parse().ok().context("give a whole number")?,
            "exhaustion-error" => {
                ensure!(
                    value.is_empty() || EXHAUSTION_CODES.contains(&value),
                    "give one of {}, or nothing for the default",
                    EXHAUSTION_CODES.join(", ")
                );
                self.exhaustion_error = (!value.is_empty()).then(|| value.into());
            }
            "fail-once" => self.fail_once = parse_actions(value, ec2_actions)?,
            "group-mbps" => {
                let mbps = value.parse().ok().filter(|mbps| *mbps <= 100_000);
                self.group_mbps = mbps.context("give a number from 1 to 100000, or 0 for no limit")?;
            }
            "hold-reply" => self.hold_reply = parse_actions(value, ec2_actions)?,
            "icmp-too-big" => self.icmp_too_big = parse_bool(value)?,
            "imds-frozen" => self.imds_frozen = parse_bool(value)?,
            "imds-half-published-ms" => self.imds_half_published = parse_milliseconds(value)?,
            "imds-hop-limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=64).contains(limit));
                self.imds_hop_limit = limit.context("give a number from 1 to 64")?;
            }
            "imds-lag-ms" => self.imds_lag = parse_milliseconds(value)?,
            "internet-mtu" => {
                let mtu = value.parse().ok().filter(|mtu| (576..=1500).contains(mtu));
                self.internet_mtu = mtu.context("give a number from 576 to 1500")?;
            }
            "latency" => self.latency = parse_bool(value)?,
            "link-delay-ms" => self.link_delay = parse_optional_milliseconds(value)?,
            "lose-reply" => self.lose_reply = parse_actions(value, ec2_actions)?,
            "most-enas" => {
                let count = (!value.is_empty())
                    .then(|| value.parse().ok().context("give a whole number, or nothing"));
                self.max_enas = count.transpose()?;
            }
            "new-eni-not-found-ms" => self.new_eni_not_found = parse_milliseconds(value)?,
            "pod-resources" => {
                use PodResources as Answer;
                let choices = [
                    ("ok", Answer::Ok),
                    ("absent", Answer::Absent),
                    ("slow", Answer::Slow),
                    ("refuse", Answer::Refuse),
                ];
                self.pod_resources = parse_choice(value, &choices)?;
            }
            "reads-go-backwards" => self.reads_go_backwards = parse_bool(value)?,
            "released-lingers-ms" => self.release_delay = parse_milliseconds(value)?,
            "rename-delay-ms" => self.rename_delay = parse_milliseconds(value)?,
            "throttle" => self.throttle = parse_actions(value, ec2_actions)?,
            "throttle-buckets" => self.throttle_buckets = parse_bool(value)?,
            "token-lifetime-ms" => self.token_lifetime = parse_optional_milliseconds(value)?,
            "token-replay-after-delete" => {
                self.replay_after_delete = parse_choice(
                    value,
                    &[
                        ("original", TokenReplay::Original),
                        ("new", TokenReplay::New),
                        ("error", TokenReplay::Error),
                    ],
                )?
            }
            "trunk-needs-grant" => self.trunk_needs_grant = parse_bool(value)?,
            "trusted-account" => self.trusted_account = (!value.is_empty()).then(|| value.into()),
            "unassign-stale-removes-rest" => self.unassign_stale_removes_rest = parse_bool(value)?,
            "vlan-devices" => self.vlan_devices = parse_bool(value)?,
            "xdp" => self.xdp = parse_bool(value)?,
            _ => bail!("there is no such fault; use one of {FAULT_NAMES}"),
        }
        Ok(())
    }
}

fn parse_bool(value: &str) -> Result<bool> {
    value.parse().ok().context("give true or false")
}

fn parse_cards(value: &str) -> Result<BTreeSet<u32>> {
    let cards = value.split(',').map(str::trim).filter(|card| !card.is_empty());
    cards
        .map(|card| card.parse().ok().context("give card numbers with commas between them, or nothing"))
        .collect()
}

fn parse_milliseconds(value: &str) -> Result<Duration> {
    let count: u32 = value.parse().ok().context("give a whole number of milliseconds")?;
    Ok(Duration::from_millis(count.into()))
}

/// Returns `None` for an empty value, which restores the default.
fn parse_optional_milliseconds(value: &str) -> Result<Option<Duration>> {
    (!value.is_empty()).then(|| parse_milliseconds(value)).transpose()
}

fn parse_choice<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|(name, _)| *name == value).map(|(_, choice)| *choice).with_context(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("give one of {}", names.join(", "))
    })
}

fn parse_actions(value: &str, known: &[&str]) -> Result<BTreeSet<String>> {
    let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
    names
        .map(|name| {
            ensure!(
                known.contains(&name),
                "{name} is not a simulated EC2 action; use any of {}",
                known.join(", ")
            );
            Ok(name.to_owned())
        })
        .collect()
}
