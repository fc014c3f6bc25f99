//! The one rule and table that all strict pods share. They lead a marked packet to the trunk, wherever it is bound.

use std::net::Ipv4Addr;

use eniac_common::STRICT_MARK;
use futures::TryStreamExt;
use rtnetlink::packet_route::route::{RouteProtocol, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{IpVersion, RouteMessageBuilder};

use crate::error::{Doing, Error};
use crate::netlink::{Netlink, table_of, unless_present};

/// After the rule for local addresses, also where aws-node has moved that, and before aws-node's for pods.
const PRIORITY: u32 = 100;
const TABLE: u32 = 0xe1ac;

/// `trunk` is its ifindex and gateway.
pub async fn ensure(netlink: &Netlink, trunk: Option<(u32, Ipv4Addr)>) -> Result<(), Error> {
    let route = || RouteMessageBuilder::<Ipv4Addr>::new().table_id(TABLE);
    // Or while the trunk is down, the main table would take a pod to its neighbours past its groups.
    let last_resort = route().kind(RouteType::BlackHole).priority(2);
    let by_trunk =
        trunk.map(|(index, gateway)| route().gateway(gateway).onlink().output_interface(index).priority(1));
    for route in [last_resort].into_iter().chain(by_trunk) {
        unless_present(netlink.0.route().add(route.build()).execute().await)
            .doing("route strict pods to the trunk")?;
    }
    if !rules(netlink).await?.is_empty() {
        return Ok(());
    }
    let mut rule = netlink.0.rule().add().v4().action(RuleAction::ToTable).priority(PRIORITY).table_id(TABLE);
    rule.message_mut()
        .attributes
        .extend([RuleAttribute::FwMark(STRICT_MARK), RuleAttribute::FwMask(STRICT_MARK)]);
    // systemd-networkd removes every rule that is not its own, or the kernel's.
    rule.message_mut().attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
    rule.execute().await.doing("add the rule of strict pods")
}

pub async fn remove(netlink: &Netlink) -> Result<(), Error> {
    let rules = rules(netlink).await?;
    if rules.is_empty() {
        return Ok(());
    }
    for route in netlink.routes_where(|route| table_of(route) == TABLE).await? {
        netlink.remove_route(route).await?;
    }
    for rule in rules {
        netlink.0.rule().del(rule).execute().await.doing("remove the rule of strict pods")?;
    }
    Ok(())
}

async fn rules(netlink: &Netlink) -> Result<Vec<RuleMessage>, Error> {
    let is_ours =
        |rule: &RuleMessage| std::future::ready(rule.attributes.contains(&RuleAttribute::Table(TABLE)));
    netlink
        .0
        .rule()
        .get(IpVersion::V4)
        .execute()
        .try_filter(is_ours)
        .try_collect()
        .await
        .doing("list ip rules")
}
