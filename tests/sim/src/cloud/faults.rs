//! Switches that make the cloud misbehave, or choose an outcome that AWS leaves unspecified.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::ec2;

const EXHAUSTION_CODES: [&str; 3] =
    ["InsufficientFreeAddressesInSubnet", "InsufficientCidrBlocks", "InvalidParameterValue"];

const NAMES: &str = "attach-beside-efa-only, attach-refusal-code, deny, detach-delay-ms, device-index-bound, \
    ec2-down, efa-only-address-keys, eni-quota, exhaustion-error, icmp-too-big, imds-frozen, imds-lag-ms, \
    internet-mtu, link-delay-ms, lose-reply, new-eni-not-found-ms, throttle";

#[derive(Clone, Debug)]
pub struct Faults {
    pub attach_beside_efa_only: bool,
    pub attach_refusal_code: String,
    pub deny: BTreeSet<String>,
    pub detach_delay: Duration,
    pub device_index_bound: bool,
    pub ec2_down: bool,
    pub efa_only_keys_empty: bool,
    pub eni_quota: usize,
    pub exhaustion_error: Option<String>,
    pub icmp_too_big: bool,
    pub imds_frozen: bool,
    pub imds_lag: Duration,
    pub internet_mtu: u32,
    pub link_delay: Duration,
    pub lose_reply: BTreeSet<String>,
    pub new_eni_not_found: Duration,
    pub throttle: BTreeSet<String>,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            attach_beside_efa_only: true,
            attach_refusal_code: "AttachmentLimitExceeded".into(),
            deny: BTreeSet::new(),
            detach_delay: Duration::from_millis(200),
            device_index_bound: false,
            ec2_down: false,
            efa_only_keys_empty: false,
            eni_quota: 5000,
            exhaustion_error: None,
            icmp_too_big: true,
            imds_frozen: false,
            imds_lag: Duration::ZERO,
            internet_mtu: 1500,
            link_delay: Duration::from_millis(100),
            lose_reply: BTreeSet::new(),
            new_eni_not_found: Duration::ZERO,
            throttle: BTreeSet::new(),
        }
    }
}

impl Faults {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.assign(name, value).with_context(|| format!("cannot set the fault {name}={value}"))
    }

    fn assign(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "attach-beside-efa-only" => self.attach_beside_efa_only = flag(value)?,
            "attach-refusal-code" => {
                ensure!(
                    !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '.'),
                    "give an EC2 error code, such as InvalidParameterValue"
                );
                self.attach_refusal_code = value.into();
            }
            "deny" => self.deny = actions(value)?,
            "detach-delay-ms" => self.detach_delay = milliseconds(value)?,
            "device-index-bound" => self.device_index_bound = flag(value)?,
            "ec2-down" => self.ec2_down = flag(value)?,
            "efa-only-address-keys" => {
                ensure!(["404", "empty"].contains(&value), "give 404 or empty");
                self.efa_only_keys_empty = value == "empty";
            }
            "eni-quota" => self.eni_quota = value.parse().ok().context("give a whole number")?,
            "exhaustion-error" => {
                ensure!(
                    value.is_empty() || EXHAUSTION_CODES.contains(&value),
                    "give one of {}, or nothing for the default",
                    EXHAUSTION_CODES.join(", ")
                );
                self.exhaustion_error = (!value.is_empty()).then(|| value.into());
            }
            "icmp-too-big" => self.icmp_too_big = flag(value)?,
            "imds-frozen" => self.imds_frozen = flag(value)?,
            "imds-lag-ms" => self.imds_lag = milliseconds(value)?,
            "internet-mtu" => {
                let mtu = value.parse().ok().filter(|mtu| (576..=1500).contains(mtu));
                self.internet_mtu = mtu.context("give a number from 576 to 1500")?;
            }
            "link-delay-ms" => self.link_delay = milliseconds(value)?,
            "lose-reply" => self.lose_reply = actions(value)?,
            "new-eni-not-found-ms" => self.new_eni_not_found = milliseconds(value)?,
            "throttle" => self.throttle = actions(value)?,
            _ => bail!("there is no such fault; use one of {NAMES}"),
        }
        Ok(())
    }
}

fn flag(value: &str) -> Result<bool> {
    value.parse().ok().context("give true or false")
}

fn milliseconds(value: &str) -> Result<Duration> {
    let count: u32 = value.parse().ok().context("give a whole number of milliseconds")?;
    Ok(Duration::from_millis(count.into()))
}

fn actions(value: &str) -> Result<BTreeSet<String>> {
    let known: Vec<_> = ec2::action_names().collect();
    let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
    names
        .map(|name| {
            ensure!(known.contains(&name), "{name} is no EC2 action here; use any of {}", known.join(", "));
            Ok(name.to_owned())
        })
        .collect()
}
