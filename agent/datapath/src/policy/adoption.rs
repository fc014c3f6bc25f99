//! Gives records to the connections that are open when network policy is turned on, and takes them back afterwards.
//!
//! A packet does not show which end opened its connection. Without a record, a reply would be judged as a new
//! connection in the other direction, and an allowed connection would break.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use eniac_common::{
    Connection, Edit, End, Family, Flow, Now, Owner, PolicyQuery, PolicyVerdict, Purpose, State,
};
use eniac_linux::conntrack::{Conntrack, Entry};
use eniac_linux::{Context, Error};
use eniac_model::EGRESS_RANGE;
use eniac_model::datapath::DesiredState;
use eniac_model::link::LinkId;
use nix::ifaddrs::getifaddrs;

use crate::clock;
use crate::pins::Pins;
use crate::records::Records;
use crate::tuples::arriving_flow;
use crate::typed_map::TypedMap;

pub(super) struct Adoption {
    records: Records,
    origins: TypedMap<Flow, PolicyQuery>,
}

/// Tells whether a packet with this source and destination, which comes in by the veth with this ifindex, leaves by a
/// link that is neither an ENI nor a pod's veth.
pub(crate) trait ThirdPartyRouteCheck: AsyncFn(u32, (IpAddr, IpAddr)) -> Result<bool, Error> {}

impl<F: AsyncFn(u32, (IpAddr, IpAddr)) -> Result<bool, Error>> ThirdPartyRouteCheck for F {}

/// The addresses on this node.
struct LocalAddresses {
    /// Each pod's addresses, with its veth if that is known.
    pods: HashMap<IpAddr, Option<LinkId>>,
    node: HashSet<IpAddr>,
}

/// Where the programs expect a connection's record.
struct Placement {
    owner: Owner,
    /// The flow before eniac's own SNAT.
    flow: Flow,
    edit: Edit,
    has_origin: bool,
}

impl Adoption {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self { records: Records::open(pins)?, origins: TypedMap::open(pins, "policy_origins")? })
    }

    pub async fn adopt_open_connections(
        &self,
        desired: &DesiredState<'_>,
        leaves_by_third_party_link: impl ThirdPartyRouteCheck,
    ) -> Result<(), Error> {
        let pods = desired.pods.iter().flat_map(|pod| {
            let addresses = [IpAddr::V4(pod.address)].into_iter().chain(pod.ipv6.map(IpAddr::V6));
            addresses.map(|address| (address, pod.link))
        });
        let local = LocalAddresses { pods: pods.collect(), node: node_addresses()? };
        let now = clock::now()?;
        let mut uses_conntrack = false;
        let mut untranslated = Vec::new();
        let adopted = Conntrack::try_for_each(|entry| {
            uses_conntrack = true;
            let placement = self.adopt_entry(entry, desired, &local, now)?;
            untranslated.extend(placement.map(|placement| (placement, entry.is_lasting())));
            Ok(())
        });
        adopted.context("record the connections that conntrack has")?;
        // eniac translates only on ENIs, so a flow that leaves by another link has no record from SNAT.
        for (placement, is_lasting) in untranslated {
            let ends = (placement.flow.local.into(), placement.flow.remote.into());
            if let Some(Some(veth)) = local.pods.get(&ends.0)
                && leaves_by_third_party_link(veth.index, ends).await?
            {
                self.adopt(&placement, is_lasting, now).context("record a connection")?;
            }
        }
        if !uses_conntrack {
            self.adopt_records(&local, now).context("adopt the connection records")?;
        }
        self.adopt_direct_flows().context("adopt the direct flows")
    }

    /// Conntrack does not know the direct flows, but their records show who opened them.
    fn adopt_direct_flows(&self) -> io::Result<()> {
        self.records.table(Owner::Pod).try_for_each(|key, record| {
            if record.is_direct() && record.policy.verdict == PolicyVerdict::Unseen {
                let edit = if record.opener == End::Local { Edit::AdoptOutbound } else { Edit::AdoptInbound };
                self.records.edit(Owner::Pod, key, edit)?;
            }
            Ok(())
        })
    }

    /// Gives the entry's connection a record. If SNAT should have created that record and has not, this creates none
    /// and returns the placement, so that the caller can check whether the flow leaves by an ENI at all.
    fn adopt_entry(
        &self,
        entry: &Entry,
        desired: &DesiredState<'_>,
        local: &LocalAddresses,
        now: Now,
    ) -> io::Result<Option<Placement>> {
        let (Some(original), Some(reply)) = (arriving_flow(&entry.original), arriving_flow(&entry.reply))
        else {
            return Ok(None);
        };
        let Some(placement) = place(entry, original.reversed(), reply, local) else { return Ok(None) };
        // Since the programs began to follow connections, they may have taken a reply for a new connection.
        for flow in [original, original.reversed()].iter().filter(|flow| **flow != placement.flow) {
            for owner in Owner::ALL {
                self.records.edit(owner, flow, Edit::ReleaseFromPolicy)?;
            }
        }
        // A flow that SNAT handles has its record already, unless it was denied or has expired. A record that is added
        // here would make SNAT leave the flow untranslated.
        let is_for_snat = placement.edit == Edit::AdoptOutbound
            && placement.owner == Owner::Pod
            && needs_snat(&placement.flow, desired);
        if is_for_snat && self.records.index.get(&placement.flow)?.is_none() {
            let has_record = self.records.edit(Owner::Pod, &placement.flow, placement.edit)?;
            return Ok((!has_record).then_some(placement));
        }
        let key = self.adopt(&placement, entry.is_lasting(), now)?;
        if placement.has_origin {
            let origin = PolicyQuery {
                client: original.remote,
                server: reply.remote,
                client_port: entry.original.source_port,
                server_port: entry.reply.source_port,
                protocol: entry.original.protocol.into(),
            };
            self.origins.insert(&key, &origin)?;
            self.records.edit(placement.owner, &key, Edit::MarkOrigin)?;
        }
        Ok(None)
    }

    /// On a node whose netfilter rules need no conntrack, nothing is translated but by eniac. The records of SNAT and
    /// the flow cache then show who opened each connection.
    fn adopt_records(&self, local: &LocalAddresses, now: Now) -> io::Result<()> {
        let mut placements = Vec::new();
        self.records.table(Owner::Pod).for_each(|key, record| {
            if !record.is_direct()
                && (record.policy.verdict == PolicyVerdict::Unseen || record.purpose == Purpose::Nat)
            {
                let inside = record.inside_flow(key);
                let (flow, edit) = match record.opener {
                    End::Remote => (inside, Edit::AdoptInbound),
                    End::Local if local.pods.contains_key(&inside.remote.into()) => {
                        (inside.reversed(), Edit::AdoptInbound)
                    }
                    End::Local => (inside, Edit::AdoptOutbound),
                };
                placements.push((
                    Placement { owner: Owner::Pod, flow, edit, has_origin: false },
                    !record.unassured,
                ));
            }
        })?;
        placements
            .iter()
            .try_for_each(|(placement, is_lasting)| self.adopt(placement, *is_lasting, now).map(drop))
    }

    /// Creates the record if there is none, and returns its key.
    fn adopt(
        &self,
        Placement { owner, flow, edit, .. }: &Placement,
        is_lasting: bool,
        now: Now,
    ) -> io::Result<Flow> {
        let key = self.records.index.get(flow)?.map_or(*flow, |outside| outside.flow(flow));
        if !self.records.edit(*owner, &key, *edit)? {
            let mut record = Connection::new(flow, End::Local, Purpose::PolicyOnVeth, now);
            record.adopt_for_policy(*edit);
            if is_lasting {
                record.state = State::Established;
                record.unassured = false;
            }
            self.records.add_existing(*owner, flow, &record)?;
        }
        Ok(key)
    }

    pub fn release_all(&self) -> Result<(), Error> {
        for owner in Owner::ALL {
            let release = |flow: &Flow, record: &Connection| {
                if record.policy.verdict != PolicyVerdict::Unseen || record.purpose.is_for_policy() {
                    self.records.edit(owner, flow, Edit::ReleaseFromPolicy)?;
                }
                Ok(())
            };
            self.records.table(owner).try_for_each(release).context("remove network policy's records")?;
        }
        self.origins.remove_where(|_, _| true).context("empty the map policy_origins")
    }
}

/// `sent` is the flow as the client sends it, and `reply` is the flow as the server's replies reach the node. Each has
/// the client as its local end. Returns `None` if no pod of this node takes part in the connection.
fn place(entry: &Entry, sent: Flow, reply: Flow, local: &LocalAddresses) -> Option<Placement> {
    let client = entry.original.source;
    let server = entry.reply.source;
    let is_from_pod = local.pods.contains_key(&client);
    let is_masqueraded_pod = is_from_pod && sent.local != reply.local;
    if local.pods.contains_key(&server) {
        let edit = if local.node.contains(&client) { Edit::AdoptFromNode } else { Edit::AdoptInbound };
        Some(Placement { owner: Owner::Pod, flow: reply.reversed(), edit, has_origin: is_masqueraded_pod })
    } else if is_from_pod && local.node.contains(&server) {
        Some(Placement { owner: Owner::Pod, flow: sent, edit: Edit::AdoptToNode, has_origin: sent != reply })
    } else if is_from_pod {
        let owner = if is_masqueraded_pod { Owner::Host } else { Owner::Pod };
        Some(Placement { owner, flow: reply, edit: Edit::AdoptOutbound, has_origin: is_masqueraded_pod })
    } else {
        None
    }
}

/// Whether the programs translate a new flow from a pod.
fn needs_snat(flow: &Flow, desired: &DesiredState<'_>) -> bool {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (flow.local.into(), flow.remote.into()) else {
        return flow.local.is_egress_only();
    };
    let is_direct = desired.direct.iter().any(|(range, _)| range.contains(&destination));
    let is_to_striped = desired.striped.iter().any(|range| range.contains(&destination));
    if is_direct && !is_to_striped {
        return EGRESS_RANGE.contains(&source);
    }
    desired.pods.iter().find(|pod| pod.address == source).is_some_and(|pod| {
        let is_strict = pod.branch.is_some_and(|branch| branch.strict);
        !is_strict
            && ((desired.snat.enabled && !is_direct)
                || (pod.is_striped && is_to_striped)
                || EGRESS_RANGE.contains(&source))
    })
}

fn node_addresses() -> Result<HashSet<IpAddr>, Error> {
    let addresses = getifaddrs().context("list the node's addresses")?.filter_map(|interface| {
        let address = interface.address?;
        let ipv4 = address.as_sockaddr_in().map(|socket| IpAddr::V4(socket.ip()));
        ipv4.or(address.as_sockaddr_in6().map(|socket| IpAddr::V6(socket.ip())))
    });
    Ok(addresses.collect())
}
