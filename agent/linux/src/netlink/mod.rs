//! Links, addresses and routes, over rtnetlink.

mod link;
mod route;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use eniac_model::link::RoutedLink;
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags};
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};
use rtnetlink::packet_route::rule::RuleMessage;
use rtnetlink::{Handle, IpVersion, LinkUnspec};

pub use self::link::{Link, LinkClass};
use self::route::connected_link;
pub use self::route::{
    MAIN, blank_route, family_of, full_length, host_route, link_route, route_to, route_via, table_of,
};
use crate::error::{Context, Error};

pub struct Netlink(pub Handle);

impl Netlink {
    pub fn connect() -> Result<Self, Error> {
        let (connection, handle, _) = rtnetlink::new_connection().context("open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Lists the links in order of ifindex. A dump can skip a link while other links are added or removed, whereas
    /// [`Self::link_named`] cannot miss one.
    pub async fn links(&self) -> Result<Vec<Link>, Error> {
        let dump = self.0.link().get().execute().map_ok(Link::from).try_collect::<Vec<_>>();
        let mut links = dump.await.context("list links")?;
        links.sort_by_key(|link| link.index);
        Ok(links)
    }

    pub async fn link_named(&self, name: &str) -> Result<Option<Link>, Error> {
        match self.0.link().get().match_name(name).execute().try_next().await {
            Err(error) if has_errno(&error, Errno::ENODEV) => Ok(None),
            result => Ok(result.context(format!("look up link {name}"))?.map(Link::from)),
        }
    }

    /// Lists every link with its host routes. A link in `expected` that the dump skips is looked up by its name.
    pub async fn routed_links(&self, expected: &[String]) -> Result<Vec<RoutedLink>, Error> {
        let mut destinations = HashMap::<u32, Vec<IpAddr>>::new();
        let routes = self.routes_where(|route| host_route(route).is_some()).await?;
        for (index, destination) in routes.iter().filter_map(host_route) {
            destinations.entry(index).or_default().push(destination);
        }
        let mut links = self.links().await?;
        let listed: HashSet<_> = links.iter().map(|link| link.name.clone()).collect();
        for name in expected.iter().filter(|name| !listed.contains(*name)) {
            links.extend(self.link_named(name).await?);
        }
        let with_routes = |link: Link| {
            let destinations = destinations.remove(&link.index).unwrap_or_default();
            link.with_routes(&destinations)
        };
        Ok(links.into_iter().map(with_routes).collect())
    }

    /// Does nothing if the link is gone. Deleting one end of a veth deletes the other, and the routes over both.
    pub async fn delete_link(&self, link: &Link) -> Result<(), Error> {
        match self.0.link().del(link.index).execute().await {
            Err(error) if has_errno(&error, Errno::ENODEV) => Ok(()),
            result => result.context(format!("delete {}", link.name)),
        }
    }

    /// The IPv4 addresses of all the node's links.
    pub async fn addresses(&self) -> Result<BTreeSet<Ipv4Addr>, Error> {
        let mut request = self.0.address().get();
        request.message_mut().header.family = AddressFamily::Inet;
        let local = request.execute().try_filter_map(async |message| {
            Ok(message.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Local(IpAddr::V4(address)) => Some(*address),
                _ => None,
            }))
        });
        local.try_collect().await.context("list addresses")
    }

    /// Removes the connected routes that DHCP or a router advertisement added for these links' subnets.
    pub async fn remove_connected_routes(&self, links: &[u32]) -> Result<(), Error> {
        for route in
            self.routes_where(|route| connected_link(route).is_some_and(|link| links.contains(&link))).await?
        {
            self.remove_route(route).await?;
        }
        Ok(())
    }

    /// Lists the matching routes of every table and both address families.
    pub async fn routes_where(
        &self,
        matches: impl Fn(&RouteMessage) -> bool,
    ) -> Result<Vec<RouteMessage>, Error> {
        let is_ip = |route: &RouteMessage| {
            matches!(route.header.address_family, AddressFamily::Inet | AddressFamily::Inet6)
        };
        let routes = self.0.route().get(RouteMessage::default()).execute();
        routes
            .try_filter(|route| std::future::ready(is_ip(route) && matches(route)))
            .try_collect()
            .await
            .context("list routes")
    }

    /// Lists the ip rules of both address families.
    pub async fn rules(&self) -> Result<Vec<RuleMessage>, Error> {
        let mut rules: Vec<_> =
            self.0.rule().get(IpVersion::V4).execute().try_collect().await.context("list ip rules")?;
        // A kernel may lack IPv6, or IPv6 policy routing.
        let ipv6_rules: Vec<_> =
            self.0.rule().get(IpVersion::V6).execute().try_collect().await.unwrap_or_default();
        rules.extend(ipv6_rules.into_iter().filter(|rule| rule.header.family == AddressFamily::Inet6));
        Ok(rules)
    }

    pub async fn remove_route(&self, mut route: RouteMessage) -> Result<(), Error> {
        // These flags report the route's state, and do not belong in a request.
        route.header.flags.remove(RouteFlags::Linkdown | RouteFlags::Dead);
        match self.0.route().del(route).execute().await {
            Err(error) if has_errno(&error, Errno::ESRCH) => Ok(()),
            result => result.context("remove a route"),
        }
    }

    /// Adds a route to `address` over the link, and returns whether the route was missing. The other `ensure_`
    /// functions also return whether they added anything.
    pub async fn ensure_host_route(&self, address: IpAddr, link: u32) -> Result<bool, Error> {
        unless_present(self.0.route().add(route_to(address, link, MAIN)).execute().await)
            .context(format!("route {address}"))
    }

    pub async fn set_alias(&self, link: &Link, alias: &str) -> Result<(), Error> {
        let change = LinkUnspec::new_with_index(link.index).alias(alias).build();
        self.0.link().set(change).execute().await.context(format!("set the alias of {}", link.name))
    }

    /// Removes an address that [`Self::ensure_address`] added. An address from another program, which has a connected
    /// route or a lifetime, is kept.
    pub async fn remove_own_address(&self, index: u32, address: Ipv4Addr) -> Result<(), Error> {
        let found = self.0.address().get().set_link_index_filter(index).set_address_filter(address.into());
        let ours = AddressAttribute::Flags(AddressFlags::Noprefixroute | AddressFlags::Permanent);
        for found in found.execute().try_collect::<Vec<_>>().await.context("list addresses")? {
            if found.attributes.contains(&ours) {
                self.0
                    .address()
                    .del(found)
                    .execute()
                    .await
                    .context(format!("remove the address {address}"))?;
            }
        }
        Ok(())
    }

    /// Returns whether the link was down or had another MTU.
    pub async fn bring_up(&self, link: &Link, mtu: u32) -> Result<bool, Error> {
        if link.is_up && link.mtu == mtu {
            return Ok(false);
        }
        let change = LinkUnspec::new_with_index(link.index).mtu(mtu).up().build();
        self.0
            .link()
            .set(change)
            .execute()
            .await
            .map(|()| true)
            .context(format!("bring {} up at MTU {mtu}", link.name))
    }

    /// Adds the address without a connected route, which would send the node's own traffic through this link.
    pub async fn ensure_address(
        &self,
        link: &Link,
        address: Ipv4Addr,
        prefix_length: u8,
    ) -> Result<bool, Error> {
        let mut request = self.0.address().add(link.index, address.into(), prefix_length);
        request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Noprefixroute));
        unless_present(request.execute().await).context(format!("give {} the address {address}", link.name))
    }

    pub async fn ensure_default_route(
        &self,
        link: &Link,
        gateway: IpAddr,
        metric: u32,
    ) -> Result<bool, Error> {
        let mut route = route_via(gateway, link.index, MAIN);
        route.attributes.push(RouteAttribute::Priority(metric));
        let added = self.0.route().add(route).execute().await;
        unless_present(added).context(format!("add a default route by {}", link.name))
    }
}

fn has_errno(error: &rtnetlink::Error, errno: Errno) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(reply) if -reply.raw_code() == errno as i32)
}

/// Converts the result of an add request: `Ok(true)` if the object was added, and `Ok(false)` if it already existed.
pub fn unless_present(result: Result<(), rtnetlink::Error>) -> Result<bool, rtnetlink::Error> {
    result
        .map(|()| true)
        .or_else(|error| if has_errno(&error, Errno::EEXIST) { Ok(false) } else { Err(error) })
}
