//! Writes the endpoints of each Service port to the map `services`.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use eniac_common::{Address, Protocol, ServiceEndpoint, ServiceKey, ServicePage};
use eniac_linux::{Context, Error};
use eniac_model::policy::PortProtocol;
use eniac_model::service::{Backends, Frontend, ServiceUpdate};

use crate::pins::Pins;
use crate::typed_map::TypedMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Freshness {
    /// This agent has not listed the Services yet.
    #[default]
    Unknown,
    Current,
    Stale,
}

/// The sorted endpoints that keep their open flows, for each UDP port of a Service.
type ServingEndpoints = HashMap<SocketAddr, Arc<[SocketAddr]>>;

pub struct UdpEndpoints {
    pub freshness: Freshness,
    serving: ServingEndpoints,
}

impl UdpEndpoints {
    /// Returns `None` if no endpoint of the Service is known to be serving.
    pub fn is_serving(&self, service: SocketAddr, endpoint: SocketAddr) -> Option<bool> {
        let endpoints = self.serving.get(&service).filter(|_| self.freshness == Freshness::Current)?;
        Some(endpoints.binary_search(&endpoint).is_ok())
    }
}

pub struct Services {
    map: TypedMap<ServiceKey, ServicePage>,
    /// How many pages each frontend may have in the map.
    pages: HashMap<Frontend, u16>,
    serving: ServingEndpoints,
    pub freshness: Freshness,
    /// Why a frontend is missing from the map, if a write has ever failed.
    pub failure: Option<String>,
}

impl Services {
    /// The programs must not be using the map.
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        let map = TypedMap::open(pins, "services")?;
        map.remove_where(|_, _| true).context("empty the map services")?;
        Ok(Self {
            map,
            pages: HashMap::new(),
            serving: HashMap::new(),
            freshness: Freshness::Unknown,
            failure: None,
        })
    }

    pub fn served_ports(&self) -> usize {
        if self.freshness == Freshness::Current { self.pages.len() } else { 0 }
    }

    pub fn udp_endpoints(&self) -> UdpEndpoints {
        UdpEndpoints { freshness: self.freshness, serving: self.serving.clone() }
    }

    /// Returns whether the update may affect open flows.
    pub fn update(&mut self, update: ServiceUpdate) -> bool {
        let (freshness, changes) = match update {
            ServiceUpdate::Changes(changes) => (Freshness::Current, changes),
            ServiceUpdate::Stale => (Freshness::Stale, Vec::new()),
        };
        let mut affects_flows = std::mem::replace(&mut self.freshness, freshness) != freshness;
        for (frontend, backends) in changes {
            let Backends { for_new_flows, serving } = backends.unwrap_or_default();
            if let Err(error) = self.write(frontend, &for_new_flows).context("write the map services") {
                self.failure = Some(error.to_string());
                // A frontend that is not in the map goes to kube-proxy.
                let _ = self.write(frontend, &[]);
            }
            if frontend.protocol == PortProtocol::Udp {
                affects_flows |= self.set_serving(frontend.address, serving);
            }
        }
        affects_flows
    }

    /// Returns whether an endpoint has stopped serving.
    fn set_serving(&mut self, service: SocketAddr, mut endpoints: Vec<SocketAddr>) -> bool {
        endpoints.sort_unstable();
        let former = self.serving.remove(&service).unwrap_or_default();
        let has_lost = former.iter().any(|endpoint| endpoints.binary_search(endpoint).is_err());
        if !endpoints.is_empty() {
            self.serving.insert(service, endpoints.into());
        }
        has_lost
    }

    /// Page 0 says how many pages there are, so it is written after the others, and before any is removed.
    fn write(&mut self, frontend: Frontend, endpoints: &[SocketAddr]) -> io::Result<()> {
        let count =
            u16::try_from(endpoints.len().div_ceil(ServicePage::ENDPOINTS)).map_err(io::Error::other)?;
        let possible = self.pages.entry(frontend).or_default();
        *possible = count.max(*possible);
        let former = *possible;
        for (page, on_page) in (0..count).zip(endpoints.chunks(ServicePage::ENDPOINTS)).rev() {
            let key = key_of(frontend, page);
            self.map.insert(&key, &page_of(&key, on_page, endpoints.len()))?;
        }
        (count..former).try_for_each(|page| self.map.remove(&key_of(frontend, page)))?;
        if count == 0 {
            self.pages.remove(&frontend)
        } else {
            self.pages.insert(frontend, count)
        };
        Ok(())
    }
}

fn key_of(Frontend { address, protocol }: Frontend, page: u16) -> ServiceKey {
    let protocol = if protocol == PortProtocol::Udp { Protocol::Udp } else { Protocol::Tcp };
    ServiceKey { address: address.ip().into(), protocol, port: address.port(), page }
}

fn page_of(key: &ServiceKey, on_page: &[SocketAddr], total: usize) -> ServicePage {
    let mut endpoints =
        [ServiceEndpoint { address: Address::NONE, port: 0, _pad: 0 }; ServicePage::ENDPOINTS];
    for (slot, endpoint) in endpoints.iter_mut().zip(on_page) {
        (slot.address, slot.port) = (endpoint.ip().into(), endpoint.port());
    }
    ServicePage {
        key_digest: key.digest(),
        total: total as u32,
        count: on_page.len() as u32,
        stack_until: 0,
        backoff: 0,
        endpoints,
    }
}
