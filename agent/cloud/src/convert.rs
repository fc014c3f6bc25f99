//! Converts the SDK's types, in which every field is optional, to eniac's types. A conversion returns `None` if a
//! required field is missing or invalid.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use aws_sdk_ec2::types as sdk;
use eniac_model::{
    Attachment, AttachmentId, CardIndex, Eni, EniId, EniKind, GroupId, IdleTimeouts, Limits, Slot, Subnet,
    SubnetId, Tags,
};
use ipnet::{Ipv4Net, Ipv6Net};

pub(crate) fn eni(interface: &sdk::NetworkInterface) -> Option<Eni> {
    let secondary = interface.private_ip_addresses().iter().filter(|address| address.primary() != Some(true));
    let tracking = interface.connection_tracking_configuration();
    let address: Option<Ipv4Addr> = interface.private_ip_address().and_then(|address| address.parse().ok());
    let mut blocks =
        blocks(secondary.filter_map(|address| address.private_ip_address()), interface.ipv4_prefixes());
    blocks.retain(|block| Some(block.addr()) != address);
    Some(Eni {
        id: EniId(interface.network_interface_id()?.into()),
        kind: match interface.interface_type().map(sdk::NetworkInterfaceType::as_str) {
            Some("interface") | None => EniKind::Interface,
            Some("efa") => EniKind::Efa,
            Some("efa-only") => EniKind::EfaOnly,
            Some("trunk") => EniKind::Trunk,
            Some(_) => EniKind::Other,
        },
        mac: interface.mac_address()?.parse().ok()?,
        subnet: SubnetId(interface.subnet_id()?.into()),
        groups: interface
            .groups()
            .iter()
            .filter_map(|group| Some(GroupId(group.group_id()?.into())))
            .collect(),
        description: interface.description().unwrap_or_default().into(),
        tags: tags(interface.tag_set()),
        idle_timeouts: tracking.map_or_else(IdleTimeouts::default, |tracking| IdleTimeouts {
            tcp_established: tracking.tcp_established_timeout(),
            udp_stream: tracking.udp_stream_timeout(),
            udp: tracking.udp_timeout(),
        }),
        address,
        blocks,
        ipv6_address: interface.ipv6_addresses().iter().find_map(|entry| entry.ipv6_address()?.parse().ok()),
        ipv6_prefixes: interface
            .ipv6_prefixes()
            .iter()
            .filter_map(|entry| ipv6_prefix(entry.ipv6_prefix()?))
            .collect(),
    })
}

pub(crate) fn blocks<'a>(
    addresses: impl Iterator<Item = &'a str>,
    prefixes: &[sdk::Ipv4PrefixSpecification],
) -> BTreeSet<Ipv4Net> {
    let singles = addresses.filter_map(|address| address.parse::<Ipv4Addr>().ok()).map(Ipv4Net::from);
    singles.chain(prefixes.iter().filter_map(|prefix| delegated_prefix(prefix.ipv4_prefix()?))).collect()
}

/// Parses a prefix, and accepts only a /28, as EC2 delegates no other size. A wider prefix would put addresses that the
/// node does not own into the pool.
pub(crate) fn delegated_prefix(text: &str) -> Option<Ipv4Net> {
    text.parse::<Ipv4Net>().ok().filter(|prefix| prefix.prefix_len() == 28).map(|prefix| prefix.trunc())
}

/// Parses an IPv6 prefix, and accepts only a /80, as EC2 delegates no other size.
pub(crate) fn ipv6_prefix(text: &str) -> Option<Ipv6Net> {
    text.parse::<Ipv6Net>().ok().filter(|prefix| prefix.prefix_len() == 80).map(|prefix| prefix.trunc())
}

pub(crate) fn attachment(interface: &sdk::NetworkInterface) -> Option<Attachment> {
    let attachment = interface
        .attachment()
        .filter(|attachment| attachment.status() != Some(&sdk::AttachmentStatus::Detached))?;
    let card = attachment.network_card_index().unwrap_or(0);
    Some(Attachment {
        id: AttachmentId(attachment.attachment_id()?.into()),
        slot: Slot::new(card.try_into().ok()?, attachment.device_index()?.try_into().ok()?),
        delete_on_termination: attachment.delete_on_termination().unwrap_or(false),
    })
}

pub(crate) fn subnet(subnet: &sdk::Subnet) -> Option<Subnet> {
    let ipv6_ranges = subnet.ipv6_cidr_block_association_set().iter().filter(|range| {
        range.ipv6_cidr_block_state().and_then(|block| block.state())
            == Some(&sdk::SubnetCidrBlockStateCode::Associated)
    });
    Some(Subnet {
        id: SubnetId(subnet.subnet_id()?.into()),
        cidr: subnet.cidr_block()?.parse().ok()?,
        ipv6_cidrs: ipv6_ranges.filter_map(|range| range.ipv6_cidr_block()?.parse().ok()).collect(),
        zone: subnet.availability_zone()?.into(),
        free_addresses: subnet
            .available_ip_address_count()
            .and_then(|count| count.try_into().ok())
            .unwrap_or(0),
        tags: tags(subnet.tags()),
    })
}

pub(crate) fn limits(instance_type: &str, info: &sdk::InstanceTypeInfo) -> Option<Limits> {
    let network = info.network_info()?;
    // For some types, EC2 reports the whole instance's bandwidth for each card, although the cards share it. For
    // example, DescribeInstanceTypes gives 400 Gbit/s for a g6e.48xlarge and for each of its four cards.
    let total = network.network_performance().and_then(|text| text.strip_suffix(" Gigabit")?.parse().ok());
    let is_shared = network.network_cards().iter().all(|card| card.baseline_bandwidth_in_gbps() == total);
    let sharing_cards = if is_shared { network.network_cards().len() as f64 } else { 1.0 };
    // Metal types report no hypervisor.
    let is_nitro = info.hypervisor() != Some(&sdk::InstanceTypeHypervisor::Xen);
    let cards = network.network_cards().iter().map(|card| {
        let types = card.interface_types();
        Some(eniac_model::card_limits_of_type(
            instance_type,
            CardIndex(u8::try_from(card.network_card_index()?).ok()?.into()),
            card.maximum_network_interfaces()?.try_into().ok()?,
            types.is_empty() || types.iter().any(|kind| kind.as_str() == "interface"),
            (card.baseline_bandwidth_in_gbps().unwrap_or(0.0) * 1000.0 / sharing_cards).round() as u32,
        ))
    });
    let limits = Limits {
        addresses_per_eni: network.ipv4_addresses_per_interface()?.try_into().ok()?,
        is_nitro,
        takes_trunk: eniac_model::takes_trunk(instance_type, is_nitro),
        has_ena_express: network.ena_srd_supported() == Some(true),
        cards: cards.collect::<Option<_>>()?,
    };
    (!limits.cards.is_empty()).then_some(limits)
}

pub(crate) fn tags(tags: &[sdk::Tag]) -> Tags {
    tags.iter().filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or_default().into()))).collect()
}

pub(crate) fn sdk_tags(tags: Tags) -> Vec<sdk::Tag> {
    tags.into_iter().map(|(key, value)| sdk::Tag::builder().key(key).value(value).build()).collect()
}
