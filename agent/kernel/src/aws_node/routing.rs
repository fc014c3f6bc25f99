//! aws-node's ip rules and its table for each ENI.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

use futures::TryStreamExt;
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{IpVersion, RouteMessageBuilder};

use super::Heritage;
use crate::error::{Doing, Error};
use crate::netlink::{Netlink, unless_present};
use crate::uninstall::InstalledEni;

const TO_POD: u32 = 512;
const MARKED: u32 = 1024;
const TO_EXTERNAL_SERVICE: u32 = 1535;
const FROM_POD: u32 = 1536;
const FROM_ENI: u32 = 32765;
const MAIN: u32 = RouteHeader::RT_TABLE_MAIN as u32;
/// The kernel's own tables begin here.
const DEFAULT: u32 = 253;
const LOCAL: u32 = 255;

struct Rule {
    priority: u32,
    table: u32,
    source: Option<Ipv4Addr>,
    destination: Option<Ipv4Addr>,
    has_mark: bool,
    /// A network manager says that a rule is its own. aws-node does not.
    is_managed: bool,
    message: RuleMessage,
}

impl From<RuleMessage> for Rule {
    fn from(message: RuleMessage) -> Self {
        let table = message.header.table.into();
        let mut rule = Self {
            priority: 0,
            table,
            source: None,
            destination: None,
            has_mark: false,
            is_managed: false,
            message,
        };
        for attribute in &rule.message.attributes {
            match attribute {
                RuleAttribute::Priority(priority) => rule.priority = *priority,
                RuleAttribute::Table(table) => rule.table = *table,
                RuleAttribute::Source(IpAddr::V4(address)) => rule.source = Some(*address),
                RuleAttribute::Destination(IpAddr::V4(address)) => rule.destination = Some(*address),
                RuleAttribute::FwMark(_) => rule.has_mark = true,
                RuleAttribute::Protocol(protocol) => {
                    rule.is_managed = !matches!(protocol, RouteProtocol::Unspec | RouteProtocol::Boot);
                }
                _ => {}
            }
        }
        rule
    }
}

impl Rule {
    fn is_of_aws_node(&self, heritage: &Heritage) -> bool {
        let is_for_main = self.table == MAIN && self.source.is_none();
        !self.is_managed
            && match self.priority {
                TO_POD | TO_EXTERNAL_SERVICE => is_for_main && self.destination.is_some(),
                MARKED => is_for_main && self.has_mark,
                FROM_POD => self.source.is_some(),
                FROM_ENI => self.source.is_some_and(|source| heritage.enis.contains(&source)),
                _ => false,
            }
    }
}

async fn rules(netlink: &Netlink) -> Result<Vec<Rule>, Error> {
    netlink
        .0
        .rule()
        .get(IpVersion::V4)
        .execute()
        .map_ok(Rule::from)
        .try_collect()
        .await
        .doing("list ip rules")
}

fn table_of(route: &RouteMessage) -> u32 {
    let named = route
        .attributes
        .iter()
        .find_map(|it| if let RouteAttribute::Table(id) = it { Some(*id) } else { None });
    named.unwrap_or(route.header.table.into())
}

/// Returns how many rules went. Unless there is a sign that aws-node ran here, such priorities are someone else's.
pub(super) async fn clear(
    netlink: &Netlink,
    heritage: &Heritage,
    has_netfilter_rules: bool,
) -> Result<usize, Error> {
    let (its, others): (Vec<_>, Vec<_>) =
        rules(netlink).await?.into_iter().partition(|rule| rule.is_of_aws_node(heritage));
    let names_a_pod = |rule: &Rule| rule.destination.is_some_and(|pod| heritage.pods.contains(&pod));
    if !has_netfilter_rules && !its.iter().any(names_a_pod) {
        return Ok(0);
    }
    let is_its_alone =
        |table: &u32| !(DEFAULT..=LOCAL).contains(table) && others.iter().all(|it| it.table != *table);
    let tables: HashSet<_> = its.iter().map(|rule| rule.table).filter(is_its_alone).collect();
    // A lookup that finds an empty table goes on to the main one. Default routes first, as they use the others.
    let mut routes = netlink.routes_where(|route| tables.contains(&table_of(route))).await?;
    routes.sort_by_key(|route| route.header.destination_prefix_length);
    for route in routes {
        netlink.remove_route(route).await?;
    }
    // The rules towards pods last: while any other stands, they keep traffic between pods on the node.
    for rule in its.iter().rev() {
        netlink
            .0
            .rule()
            .del(rule.message.clone())
            .execute()
            .await
            .doing("remove one of aws-node's ip rules")?;
    }
    Ok(its.len())
}

/// What aws-node makes for a pod at ADD, and never makes again. With it, pods reach the VPC without any program.
pub(crate) async fn restore(
    netlink: &Netlink,
    enis: &[InstalledEni],
    pods: impl Iterator<Item = (Ipv4Addr, Option<u32>)> + Clone,
) -> Result<(), Error> {
    let present = rules(netlink).await?;
    let ensure = async |priority, table, source: Option<Ipv4Addr>, destination: Option<Ipv4Addr>| {
        if present
            .iter()
            .any(|it| (it.priority, it.source, it.destination) == (priority, source, destination))
        {
            return Ok(());
        }
        let mut rule =
            netlink.0.rule().add().v4().action(RuleAction::ToTable).priority(priority).table_id(table);
        if let Some(source) = source {
            rule = rule.source_prefix(source, 32);
        }
        if let Some(destination) = destination {
            rule = rule.destination_prefix(destination, 32);
        }
        unless_present(rule.execute().await).doing("add an ip rule for aws-node")
    };
    for (pod, _) in pods.clone() {
        ensure(TO_POD, MAIN, None, Some(pod)).await?;
    }
    for eni in enis.iter().filter(|eni| eni.is_secondary && eni.is_up) {
        let existing = present.iter().find(|it| it.priority == FROM_ENI && it.source == Some(eni.address));
        let table = existing.map_or_else(|| table_for(eni), |rule| rule.table);
        let route = || {
            RouteMessageBuilder::<Ipv4Addr>::new()
                .protocol(RouteProtocol::Boot)
                .table_id(table)
                .output_interface(eni.ifindex)
        };
        for route in [
            route().destination_prefix(eni.gateway, 32).scope(RouteScope::Link),
            route().gateway(eni.gateway),
        ] {
            let added = netlink.0.route().add(route.build()).replace().execute().await;
            added.doing(format!("add a route to table {table} for aws-node"))?;
        }
        ensure(FROM_ENI, table, Some(eni.address), None).await?;
        for (pod, _) in pods.clone().filter(|(_, ifindex)| *ifindex == Some(eni.ifindex)) {
            ensure(FROM_POD, table, Some(pod), None).await?;
        }
    }
    Ok(())
}

fn table_for(eni: &InstalledEni) -> u32 {
    match (u32::from(eni.slot.card.0), u32::from(eni.slot.device.0)) {
        (0, device) => device + 1,
        (card, device) => 10_000 + 100 * card + device,
    }
}
