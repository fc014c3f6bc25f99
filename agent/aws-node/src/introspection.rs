//! aws-node's introspection pages, with the same paths and JSON formats.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use eniac_model::settings::NodeSettings;
use eniac_model::{Eni, EniKind, Lease, Network, PoolConfig, Slot};
use ipnet::{Ipv4AddrRange, Ipv4Net, Ipv6Net};
use serde_json::{Value, json};

/// Go's zero time. eniac does not record when an address was given.
const NEVER: &str = "0001-01-01T00:00:00Z";
const MAIN_TABLE: u32 = 254;
/// The path of each page.
pub const PAGES: [(&str, Page); 4] = [
    ("/v1/enis", Page::Enis),
    ("/v1/eni-configs", Page::EniConfig),
    ("/v1/ipamd-env-settings", Page::PoolSettings),
    ("/v1/networkutils-env-settings", Page::NetworkSettings),
];

#[derive(Clone, Copy)]
pub enum Page {
    Enis,
    EniConfig,
    PoolSettings,
    NetworkSettings,
}

/// Returns the page at `/`, which lists the other pages.
pub fn index() -> Value {
    json!({ "AvailableCommands": PAGES.map(|(path, _)| path) })
}

/// The agent's state, as far as the pages show it.
pub struct View<'a> {
    pub settings: &'a NodeSettings,
    pub pool: &'a PoolConfig,
    pub eniconfig: String,
    /// The ENIs that eniac sets up.
    pub enis: Vec<EniView<'a>>,
    pub leases: &'a BTreeMap<Ipv4Addr, Lease>,
}

pub struct EniView<'a> {
    pub eni: &'a Eni,
    pub slot: Slot,
    pub takes_new_pods: bool,
    /// The number of pod addresses on the ENI, in use or not.
    pub addresses: usize,
    pub pods: usize,
}

impl View<'_> {
    pub fn page(&self, page: Page) -> Value {
        let Self { pool, settings, .. } = self;
        match page {
            Page::Enis => self.cards(),
            Page::EniConfig => self.eniconfig.as_str().into(),
            Page::PoolSettings => json!({
                "WARM_IP_TARGET": pool.targets.warm_ips,
                "MINIMUM_IP_TARGET": pool.targets.minimum_ips,
                "WARM_PREFIX_TARGET": pool.targets.warm_prefixes,
                "WARM_ENI_TARGET": pool.targets.warm_enis.unwrap_or(0),
                "ENABLE_PREFIX_DELEGATION": pool.prefixes,
                "ENABLE_SUBNET_DISCOVERY": pool.network == Network::Node { discovery: true },
                "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG": !matches!(pool.network, Network::Node { .. }),
                "AWS_MANAGE_ENIS_NON_SCHEDULABLE": settings.manages_cordoned,
            }),
            Page::NetworkSettings => json!({
                "AWS_VPC_CNI_NODE_PORT_SUPPORT": true,
                "AWS_VPC_ENI_MTU": settings.eni_mtu,
                "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": settings.excluded_cidrs.ranges,
                "AWS_VPC_K8S_CNI_EXTERNALSNAT": !settings.snat.enabled,
                "AWS_VPC_K8S_CNI_RANDOMIZESNAT": if settings.snat.keep_port { "none" } else { "prng" },
                "AWS_VPC_K8S_CNI_VETHPREFIX": settings.veth_prefix,
            }),
        }
    }

    fn cards(&self) -> Value {
        let mut cards = BTreeMap::<_, Vec<&EniView<'_>>>::new();
        for view in &self.enis {
            cards.entry(view.slot.card).or_default().push(view);
        }
        let card = |enis: Vec<&EniView<'_>>| {
            json!({
                "TotalIPs": enis.iter().map(|view| view.addresses).sum::<usize>(),
                "AssignedIPs": enis.iter().map(|view| view.pods).sum::<usize>(),
                "ENIs": Value::from_iter(enis.iter().map(|view| (view.eni.id.to_string(), self.eni(view)))),
            })
        };
        cards.into_iter().map(|(index, enis)| (index.0.to_string(), card(enis))).collect()
    }

    fn eni(&self, view: &EniView<'_>) -> Value {
        let blocks = view.eni.blocks.iter().map(|block| (block.to_string(), self.block(*block)));
        json!({
            "ID": view.eni.id,
            "IsPrimary": view.slot == Slot::PRIMARY,
            "IsTrunk": view.eni.kind == EniKind::Trunk,
            "IsEFA": view.eni.kind.is_efa(),
            "DeviceNumber": view.slot.device,
            "IsExcludedForPodIPs": !view.takes_new_pods,
            "RouteTableID": MAIN_TABLE,
            "SubnetID": view.eni.subnet,
            "AvailableIPv4Cidrs": Value::from_iter(blocks),
            "IPv6Cidrs": Value::from_iter(view.eni.ipv6_prefixes.iter().map(|prefix| (prefix.to_string(), self.prefix(*prefix)))),
        })
    }

    fn prefix(&self, prefix: Ipv6Net) -> Value {
        let leases = self.leases.values().filter_map(|lease| {
            let address = lease.ipv6.filter(|address| prefix.contains(address))?;
            Some((address.to_string(), assignment(address.into(), lease)))
        });
        json!({
            // Go writes a mask in base64. This mask is a /80.
            "Cidr": { "IP": prefix.network(), "Mask": "/////////////wAAAAAAAA==" },
            "IsPrefix": true,
            "AddressFamily": "6",
            "IPAddresses": Value::from_iter(leases),
        })
    }

    fn block(&self, block: Ipv4Net) -> Value {
        let leases = Ipv4AddrRange::new(block.network(), block.broadcast()).filter_map(|address| {
            Some((address.to_string(), assignment(address.into(), self.leases.get(&address)?)))
        });
        let is_prefix = block.prefix_len() < 32;
        json!({
            // Go writes a mask in base64, and EC2's only prefix is the /28.
            "Cidr": { "IP": block.network(), "Mask": if is_prefix { "////8A==" } else { "/////w==" } },
            "IsPrefix": is_prefix,
            "AddressFamily": "4",
            "IPAddresses": Value::from_iter(leases),
        })
    }
}

/// Returns aws-node's JSON for one address that a pod has.
fn assignment(address: std::net::IpAddr, lease: &Lease) -> Value {
    let (namespace, name) = lease.pod.split_once('/').unwrap_or_default();
    json!({
        "Address": address,
        "IPAMKey": { "networkName": "eniac", "containerID": "", "ifName": "" },
        "IPAMMetadata": { "k8sPodNamespace": namespace, "k8sPodName": name, "interfacesCount": 1 },
        "AssignedTime": NEVER,
        "UnassignedTime": NEVER,
    })
}
