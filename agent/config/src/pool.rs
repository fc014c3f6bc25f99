//! The settings of the pool.

use std::time::Duration;

use eniac_model::{Network, PoolConfig, Tags, Targets};

use crate::map_limits::{MAX_WARM_ADDRESSES, MAX_WARM_PREFIXES};
use crate::source::Source;

/// Reads the pool's settings. With custom networking, the network is `Unknown` until the ENIConfig is read.
pub fn read(source: &mut Source<'_>) -> PoolConfig {
    let default = PoolConfig::default();
    let discovery = source.flag("ENABLE_SUBNET_DISCOVERY").unwrap_or(true);
    let is_custom = source.flag("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG").unwrap_or(false);
    PoolConfig {
        network: if is_custom { Network::Unknown } else { Network::Node { discovery } },
        targets: Targets {
            warm_ips: source.number("WARM_IP_TARGET", 0..=MAX_WARM_ADDRESSES).unwrap_or(0),
            minimum_ips: source.number("MINIMUM_IP_TARGET", 0..=MAX_WARM_ADDRESSES).unwrap_or(0),
            warm_prefixes: source.number("WARM_PREFIX_TARGET", 0..=MAX_WARM_PREFIXES).unwrap_or(0),
            warm_enis: source.number("WARM_ENI_TARGET", 0..=1024),
        },
        // In aws-node, 0 or less means no limit (MAX_ENI in its README), and the default is -1.
        max_enis_per_card: source
            .number("MAX_ENI", i32::MIN..=1024)
            .and_then(|max: i32| max.try_into().ok())
            .filter(|max| *max > 0),
        cooldown: source
            .number("IP_COOLDOWN_PERIOD", 0..=86_400)
            .map_or(default.cooldown, Duration::from_secs),
        prefixes: source.flag("ENABLE_PREFIX_DELEGATION").unwrap_or(false),
        provisioning: !source.flag("DISABLE_NETWORK_RESOURCE_PROVISIONING").unwrap_or(false),
        sweep_leaks: !source.flag("DISABLE_LEAKED_ENI_CLEANUP").unwrap_or(false),
        manage_untagged: source.flag("MANAGE_UNTAGGED_ENI").unwrap_or(true),
        extra_tags: source.parse("ADDITIONAL_ENI_TAGS", extra_tags).unwrap_or_default(),
        ..default
    }
}

fn extra_tags(text: &str) -> Result<Tags, String> {
    // EC2 allows 50 tags, of which four are eniac's own.
    let is_allowed = |tags: &Tags| {
        tags.len() <= 46
            && tags.iter().all(|(key, value)| {
                (1..=128).contains(&key.chars().count())
                    && value.chars().count() <= 256
                    && !key.starts_with("aws:")
            })
    };
    let tags = serde_json::from_str(text).ok().filter(is_allowed);
    let mut tags =
        tags.ok_or(r#"a JSON object of at most 46 tags that EC2 allows, such as {"team":"ml"}"#)?;
    // Keys in this domain are reserved for the tags that eniac and aws-node set or read, so they are ignored.
    tags.retain(|key, _| !key.contains("k8s.amazonaws.com"));
    Ok(tags)
}
