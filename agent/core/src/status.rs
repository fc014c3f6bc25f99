//! Building what `eniac status` shows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use eniac_ipam::{AttachedEni, EniExclusion, Link, RecentFailure, Scope};
use eniac_model::datapath::{DatapathStats, Guard};
use eniac_model::status::{
    Addresses, Budget, Card, Details, Eni, Nat, Network, Node, Pod, Pool, Status, Unavailable,
};
use eniac_model::{CardIndex, CardLimits, Lease, PoolId, Problem};

use crate::problems;
use crate::state::Core;

impl Core {
    /// Builds the status. `notices` come from the daemon, and are listed before the core's notices.
    pub fn status(&self, mut stats: DatapathStats, mut notices: Vec<Problem>) -> Status {
        let ready = self.is_ready();
        let mut problems = self.problems();
        if !ready && problems.is_empty() {
            problems.push(problems::starting());
        }
        notices.extend(problems::prefix_notices(&self.ipam));
        notices.append(&mut stats.notices);
        notices.extend(self.policy_notices());
        notices.extend(self.cluster.store.services.notice());
        notices.extend(problems::lane_notice(&self.ipam, self.now));
        notices.extend(self.allocations.problem(self.now).filter(|_| !self.places_by_devices()));
        notices.extend(self.translation_notice());
        notices.extend(problems::trunk_notice(&self.ipam, self.now));
        notices.extend(problems::withheld_addresses(&self.ipam));
        Status { version: Status::VERSION, ready, problems, notices, details: Some(self.details(stats)) }
    }

    fn details(&self, stats: DatapathStats) -> Details {
        let Self { ipam, identity, .. } = self;
        let pool = ipam.default_pool();
        let pools: Vec<_> = ipam.pools().map(|pool| self.pool_details(pool)).collect();
        let usage = self.host.nat_usage;
        let lanes = ipam.lanes();
        let mut enis: Vec<_> = ipam.enis().map(|attached| self.eni_details(attached, &stats)).collect();
        enis.sort_by_key(|eni| (eni.card, eni.device));
        Details {
            node: Node {
                instance_id: identity.instance_id.clone(),
                instance_type: identity.instance_type.clone(),
                zone: identity.zone.clone(),
                address: identity.address,
            },
            network: Network {
                eniconfig: self.cluster.effective.eniconfig.clone(),
                subnets: pool.pod_subnets().to_vec(),
                security_groups: pool.pod_groups().iter().cloned().collect(),
            },
            addresses: Addresses {
                assigned: ipam.leases().len(),
                free: pool.counts().free,
                cooling: pools.iter().map(|pool| pool.cooling).sum(),
                waiting: self.endpoints.waiting_for_address().len(),
                capacity: pool.capacity(),
                remaining: pool.present_capacity().saturating_sub(ipam.leases().len()),
            },
            pools,
            cards: ipam
                .limits()
                .cards
                .iter()
                .map(|(card, limits)| self.card_details(*card, limits, &stats))
                .collect(),
            pcie_roots: self.pcie_roots(),
            faults: self.faults.findings().cloned().collect(),
            prefix_lists: self.prefix_lists.status(),
            enis,
            pods: ipam
                .leases()
                .iter()
                .map(|(key, lease)| self.pod_details(*key, lease, &lanes, &stats))
                .collect(),
            unavailable: ipam
                .recent_failures(self.now)
                .map(|(scope, failure)| unavailable(scope, failure))
                .collect(),
            nat: Nat {
                enabled: self.settings.snat.enabled,
                pod_flows: usage.pods.flows,
                pod_established: usage.pods.established,
                pod_capacity: usage.pods.capacity,
                host_flows: usage.host.flows,
                host_established: usage.host.established,
                host_capacity: usage.host.capacity,
            },
            flow_cache: stats.flow_cache,
            direct_path: stats.direct_path,
            network_policy: self.policy_status(),
            traffic: stats.traffic,
            drops: stats.drops,
            events: stats.events,
            repairs: stats.repairs,
        }
    }

    fn pool_details(&self, pool: eniac_ipam::Pool<'_>) -> Pool {
        let counts = pool.counts();
        let snat = match pool.id {
            _ if !self.settings.snat.enabled => "none".into(),
            PoolId::Default => "node".into(),
            team => self.snat_of(team).to_string(),
        };
        Pool {
            team: pool.id.team().map(str::to_owned),
            subnets: pool.pod_subnets().to_vec(),
            security_groups: pool.pod_groups().iter().cloned().collect(),
            snat,
            enis: pool.own_enis().filter(|attached| attached.served).count(),
            pods: counts.assigned,
            free: counts.free,
            cooling: counts.cooling,
            pending: pool.demand().pods(),
            problem: self.pool_problem(pool),
        }
    }

    fn pod_details(
        &self,
        key: Ipv4Addr,
        lease: &Lease,
        lanes: &BTreeMap<Ipv4Addr, Vec<&AttachedEni>>,
        stats: &DatapathStats,
    ) -> Pod {
        let sources = || lanes.get(&key).into_iter().flatten().filter_map(|lane| lane.eni.address).collect();
        let addresses = self.addresses_at(key);
        Pod {
            name: lease.pod.clone(),
            address: self.main_address_at(key),
            addresses: addresses.listed,
            egress_address: addresses.egress,
            eni: lease.eni.clone(),
            team: self.ipam.pool_of(lease).team().map(str::to_owned),
            veth: lease.veth.clone(),
            container_id: lease.sandbox.container_id.clone(),
            flow_cache: stats.link_caching.get(&lease.veth).copied().unwrap_or("waiting").into(),
            branch: lease.branch,
            network_policy: self.restricted_directions(&lease.pod),
            lanes: lease.striped.then(sources),
        }
    }

    fn card_details(&self, card: CardIndex, limits: &CardLimits, stats: &DatapathStats) -> Card {
        let rules = &self.cluster.effective.cards;
        let stats = stats.cards.get(&card).copied().unwrap_or_default();
        let config = self.ipam.config();
        let location = self.topology.location(card);
        let takes_pods =
            limits.carries_ip && config.usable_slots.includes(card) && !config.reserved.contains(&card);
        Card {
            card,
            slots: limits.slots,
            slots_used: self.ipam.enis_on(card).count(),
            slots_allowed: if takes_pods {
                limits.slots.min(config.max_enis_per_card.unwrap_or(u16::MAX))
            } else {
                0
            },
            carries_ip: limits.carries_ip,
            pods: self.ipam.pods_on_card(card),
            reserved: config.reserved.contains(&card),
            efa_device: self.topology.efas.get(&card).map(|efa| efa.name.clone()),
            numa_node: location.numa_node.map(|node| node.0),
            pcie_root: location.pcie_root.map(|root| root.0),
            group: limits.group,
            ip_mbps: limits.ip_mbps,
            egress: Budget {
                bits_per_second: rules.egress_budget(card),
                paced: stats.is_paced,
                dropped: stats.egress_drops,
            },
            ingress: Budget {
                bits_per_second: rules.ingress_budget(card),
                paced: false,
                dropped: stats.ingress_drops,
            },
        }
    }

    fn eni_details(&self, attached: &AttachedEni, stats: &DatapathStats) -> Eni {
        let eni = &attached.eni;
        let state = match (self.ipam.exclusion(attached), attached.link) {
            (Some(EniExclusion::NoIp), _) => "no-ip",
            (Some(EniExclusion::Unmanaged), _) => "unmanaged",
            (Some(EniExclusion::Primary), _) => "node-only",
            (Some(EniExclusion::Irreversible), _) => "irreversible",
            (Some(EniExclusion::Reserved), _) => "reserved",
            (Some(EniExclusion::OtherSubnet), _) => "other-subnet",
            (Some(EniExclusion::OtherGroups), _) => "other-groups",
            (None, Link::Absent) => "no-link",
            (None, Link::Down) => "link-down",
            (None, Link::Ready) if self.ipam.lacks_prefix(attached) => "no-ipv6-prefix",
            (None, Link::Ready) => "serving",
        };
        let link = self.host.links.get(&eni.id).map(|report| &report.name);
        Eni {
            id: eni.id.clone(),
            card: attached.slot().card,
            device: attached.slot().device,
            kind: eni.kind,
            mac: eni.mac,
            link: link.cloned(),
            team: attached.pool().team().map(str::to_owned),
            flow_cache: link.and_then(|link| stats.link_caching.get(link)).map(|caching| (*caching).into()),
            guard: self.host.links.get(&eni.id).map_or(Guard::Off, |report| report.guard).label().into(),
            subnet: eni.subnet.clone(),
            security_groups: eni.groups.iter().cloned().collect(),
            address: eni.address,
            blocks: eni.blocks.iter().copied().collect(),
            ipv6_address: eni.ipv6_address,
            ipv6_prefixes: eni.ipv6_prefixes.iter().copied().collect(),
            pods: self.ipam.pods_on(&eni.id),
            free: if state == "serving" { self.ipam.free_on(attached) } else { 0 },
            state: state.into(),
        }
    }
}

/// Describes a recent EC2 failure, and the card, subnet or ENI that ipam avoids until the backoff ends.
fn unavailable(scope: &Scope, failure: &RecentFailure) -> Unavailable {
    let until = jiff::Timestamp::from_millisecond(failure.until.0 as i64).unwrap_or(jiff::Timestamp::MAX);
    let base = Unavailable {
        code: failure.error.code.clone(),
        message: failure.error.message.clone(),
        until,
        ..Unavailable::default()
    };
    match scope.clone() {
        Scope::Card(card) => Unavailable { card: Some(card), ..base },
        Scope::Blocks(subnet, kind) => Unavailable { subnet: Some(subnet), kind: Some(kind), ..base },
        Scope::NewEni(subnet) => Unavailable { subnet: Some(subnet), ..base },
        Scope::NewTeamEni(team, subnet) => Unavailable { team: Some(team), subnet: Some(subnet), ..base },
        Scope::Trunk => Unavailable { trunk: true, ..base },
        Scope::Eni(eni) => Unavailable { eni: Some(eni), ..base },
    }
}
