//! Reads the maps by which the programs decide whether a new flow takes the direct path.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use eniac_common::{
    Address, DirectControl, EndMatch, Exception, Flow, IpsecControl, Protocol, ServiceKey, ServicePage,
};
use eniac_linux::{Context, Error};
use eniac_model::status::DirectException;

use super::Live;
use crate::clock;
use crate::direct::exceptions;
use crate::typed_map::TypedMap;

pub struct DirectView {
    pub is_enabled: bool,
    /// Whether the agent is running, and has read the node's current rules.
    pub is_open: bool,
    pub has_ipsec_policies: bool,
    exceptions: Vec<Exception>,
}

/// What the maps say about an address for which kube-proxy has rules.
#[derive(Default)]
pub struct ServiceView {
    /// The endpoints that eniac picks from. There are none if eniac leaves the address to kube-proxy.
    pub endpoints: BTreeSet<SocketAddr>,
    /// Whether eniac has left the Service to kube-proxy for a while, because an endpoint needs the stack path.
    pub is_backed_off: bool,
}

impl DirectView {
    /// Returns the first exception that covers `flow`. A remote port of 0 stands for any port.
    pub fn exception_for(&self, flow: &Flow, is_service: bool) -> Option<DirectException> {
        let covers = |exception: &&Exception| {
            let mut exception = **exception;
            if flow.remote_port == 0 {
                exception.source.ports = EndMatch::ANY.ports;
                exception.destination.ports = EndMatch::ANY.ports;
            }
            exception.covers(flow, is_service)
        };
        self.exceptions.iter().find(covers).map(exceptions::describe)
    }
}

impl Live {
    pub fn direct_path(&self) -> Result<DirectView, Error> {
        let control: DirectControl = self.only_entry("direct_control")?;
        let map = TypedMap::<u32, Exception>::open(&self.pins, "direct_exceptions")?;
        let exceptions = (0..control.exceptions).filter_map(|index| map.get(&index).transpose());
        Ok(DirectView {
            is_enabled: control.is_enabled,
            is_open: clock::nanoseconds()? < control.open_until_ns,
            has_ipsec_policies: self.only_entry::<IpsecControl>("ipsec_control")?.copied.policies != 0,
            exceptions: exceptions.collect::<Result<_, _>>().context("read the map direct_exceptions")?,
        })
    }

    /// Returns `None` if the direct path knows no rule of kube-proxy's for the address.
    pub fn service(
        &self,
        address: IpAddr,
        protocol: Protocol,
        port: Option<u16>,
    ) -> Result<Option<ServiceView>, Error> {
        let address = Address::from(address);
        let control: DirectControl = self.only_entry("direct_control")?;
        let addresses = TypedMap::<Address, u32>::open(&self.pins, "kube_proxy_addresses")?;
        if !control.is_enabled
            || addresses.get(&address).context("read the map kube_proxy_addresses")?.is_none()
        {
            return Ok(None);
        }
        let now = clock::now()?.seconds;
        let mut view = ServiceView::default();
        let read =
            TypedMap::open(&self.pins, "services")?.for_each(|key: &ServiceKey, page: &ServicePage| {
                let is_match = key.address == address
                    && key.protocol == protocol
                    && port.is_none_or(|port| port == key.port);
                if is_match && control.has_current_services {
                    let endpoints = page.endpoints.iter().take(page.count as usize);
                    view.endpoints.extend(endpoints.map(|it| SocketAddr::new(it.address.into(), it.port)));
                    view.is_backed_off |= now < page.stack_until;
                }
            });
        read.context("read the map services").map(|()| Some(view))
    }
}
