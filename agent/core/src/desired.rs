//! Building the state that the kernel should be in, from the leases, the endpoints and the settings.

use std::net::Ipv4Addr;

use eniac_ipam::{AttachedEni, Pool};
use eniac_model::datapath::{DesiredCard, DesiredEni, DesiredPod, DesiredState, Direct, EniRole};
use eniac_model::veth::UNKNOWN_CONTAINER;
use eniac_model::{CardIndex, CardLimits, EGRESS_RANGE, Lease, is_ipv6_egress};

use crate::state::Core;

impl Core {
    pub fn desired_state(&self) -> DesiredState<'_> {
        let Self { settings, ipam, .. } = self;
        let stack = settings.stack;
        let excluded = self.prefix_lists.excluded.in_force.iter().map(|cidr| (*cidr, Direct::Excluded));
        let of_vpc = self.imds.snapshot.vpc_cidrs.iter().map(|cidr| (*cidr, Direct::Vpc));
        // Pods that started under earlier settings keep their strict mode and their egress address, with which a pod
        // reaches the IP family that it lacks.
        let has_ipv4_egress_pod =
            ipam.leases().range(EGRESS_RANGE.network()..=EGRESS_RANGE.broadcast()).next().is_some();
        let has_ipv6_egress_pod = ipam.leases().values().any(|lease| lease.ipv6.is_some_and(is_ipv6_egress));
        let needs_ipv6_egress = (stack.egress && stack.families.has_ipv4()) || has_ipv6_egress_pod;
        let lanes = ipam.lanes();
        let with_lanes = |(key, lease)| DesiredPod {
            lanes: lanes.get(key).into_iter().flatten().map(|lane| &lane.eni.id).collect(),
            ..self.pod_of_lease(*key, lease)
        };
        let has_eni = |pool: &Pool<'_>| pool.own_enis().next().is_some();
        DesiredState {
            node_address: self.identity.address,
            node_ipv6_address: ipam.node_ipv6_address(),
            mtu: settings.eni_mtu,
            snat: settings.snat,
            flow_cache: self.cluster.effective.flow_cache,
            direct: excluded.chain(of_vpc).collect(),
            striped: &self.prefix_lists.striped.in_force,
            destination_classes: self.destination_classes(),
            cards: ipam
                .limits()
                .cards
                .iter()
                .map(|(card, limits)| (*card, self.desired_card(*card, *limits)))
                .collect(),
            enis: self.desired_enis(),
            pods: ipam.leases().iter().map(with_lanes).collect(),
            host_addresses: ipam.withheld_addresses().collect(),
            ipv4_egress: (stack.egress && !stack.families.has_ipv4()) || has_ipv4_egress_pod,
            ipv6_egress: ipam.node_ipv6_address().filter(|_| needs_ipv6_egress),
            teams: ipam
                .teams()
                .filter(has_eni)
                .map(|pool| (pool.id, self.snat_of(pool.id).0.as_slice()))
                .collect(),
            strict_routing: (settings.pod_eni && settings.is_strict) || ipam.leases().values().any(is_strict),
        }
    }

    /// Returns the pod whose lease is stored under the IPv4 address `key`, without any lanes.
    pub fn desired_pod(&self, key: Ipv4Addr) -> Option<DesiredPod<'_>> {
        Some(self.pod_of_lease(key, self.ipam.leases().get(&key)?))
    }

    pub(crate) fn role_of(&self, attached: &AttachedEni) -> EniRole {
        if attached.is_primary() {
            EniRole::Primary
        } else if self.ipam.configures(attached) {
            EniRole::Pods
        } else {
            EniRole::Foreign
        }
    }

    fn pod_of_lease<'a>(&'a self, key: Ipv4Addr, lease: &'a Lease) -> DesiredPod<'a> {
        let endpoint = self.endpoints.get(&lease.sandbox);
        // The Pod object has the current annotations. The endpoint has the annotations as they were at the ADD.
        let opts_out_of_cache = match self.cluster.store.pod(&lease.pod, None) {
            Some(pod) => pod.opts_out_of_cache,
            None => endpoint.is_some_and(|endpoint| endpoint.owner.uncached),
        };
        DesiredPod {
            address: key,
            ipv6: lease.ipv6,
            name: &lease.pod,
            veth: &lease.veth,
            eni: lease.eni.as_ref(),
            pool: self.ipam.pool_of(lease),
            opts_out_of_cache,
            is_striped: lease.striped,
            lanes: Vec::new(),
            branch: lease.branch,
            link: endpoint.and_then(|endpoint| endpoint.link),
            // aws-node gives a strict branch pod no route in the main table (`SetupBranchENIPodNetwork` in its
            // cmd/routed-eni-cni-plugin/driver/driver.go). eniac does not know such a pod's container id.
            lacks_route: is_strict(lease) && lease.sandbox.container_id == UNKNOWN_CONTAINER,
        }
    }

    fn desired_card(&self, card: CardIndex, limits: CardLimits) -> DesiredCard<'_> {
        let rules = &self.cluster.effective.cards;
        DesiredCard {
            limits,
            slots_used: self.ipam.enis_on(card).count(),
            pods: self.ipam.pods_on_card(card),
            has_efa: self.topology.has_efa(&self.ipam, card),
            is_reserved: self.ipam.config().reserved.contains(&card),
            efa_device: self.topology.efas.get(&card).map(|efa| efa.name.as_str()),
            location: self.topology.location(card),
            accelerators: self.topology.accelerators_beside(card),
            egress_budget: rules.egress_budget(card),
            ingress_budget: rules.ingress_budget(card),
        }
    }

    fn desired_enis(&self) -> Vec<DesiredEni<'_>> {
        let mut enis = Vec::new();
        for attached in self.ipam.enis() {
            let Some(address) = attached.eni.address else { continue };
            let slot = attached.slot();
            let role = self.role_of(attached);
            enis.push(DesiredEni {
                eni: &attached.eni,
                slot,
                role,
                serves_pods: attached.served,
                address,
                subnet: self.ipam.subnet_cidr(&attached.eni.subnet),
                is_guarded: role != EniRole::Foreign
                    && self.cluster.effective.cards.xdp_guard
                    && self.topology.has_efa(&self.ipam, slot.card),
            });
        }
        enis
    }
}

fn is_strict(lease: &Lease) -> bool {
    lease.branch.is_some_and(|branch| branch.strict)
}
