//! Finds the resources that remain after every pod has been deleted.

use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::teams::Team;
use eniac_e2e::{Lab, address_in};

use crate::interrupt;

/// The timeout is longer than the agent's delay before it releases anything, plus its delay before a retry.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(300);

/// Waits until nothing is left over, and returns the leaks that remain at the timeout.
pub fn await_cleanup(lab: &Lab, spare_addresses: usize, teams: &[Team]) -> Vec<String> {
    let deadline = Instant::now() + CLEANUP_TIMEOUT;
    loop {
        let of_teams = teams.iter().flat_map(|team| lab.enis_in(&team.subnet()));
        let of_teams = of_teams.map(|eni| format!("the ENI {} in {}", eni.id, eni.subnet)).collect();
        let leaks = [in_cloud(lab, spare_addresses), of_teams, in_kernel(lab)].concat();
        if leaks.is_empty() || Instant::now() > deadline {
            return leaks;
        }
        interrupt::check();
        sleep(Duration::from_secs(2));
    }
}

/// Describes the detached or empty ENIs, the ENIs without DeleteOnTermination, and the addresses beyond
/// `spare_addresses`.
fn in_cloud(lab: &Lab, spare_addresses: usize) -> Vec<String> {
    let enis = lab.enis_in("subnet-pod");
    let idle = enis.iter().filter(|eni| eni.slot.is_none() || eni.blocks().is_empty());
    let outlasting =
        enis.iter().filter(|eni| eni.slot.is_some() && eni.json["delete_on_termination"] != true);
    let surplus = enis.iter().flat_map(|eni| eni.blocks()).skip(spare_addresses);
    (idle.map(|eni| format!("the ENI {}", eni.id)))
        .chain(outlasting.map(|eni| format!("{}, which would outlast the instance", eni.id)))
        .chain(surplus.map(|block| format!("the address {block}")))
        .collect()
}

/// Describes the pods' veths, routes, pinned links and map entries, and the entries of ENIs and addresses that are
/// gone.
fn in_kernel(lab: &Lab) -> Vec<String> {
    let enis = lab.enis();
    let listed = lab.node().run(
        "ip -brief link | grep ^eni || true; ip route show proto static scope link
         find /sys/fs/bpf/eniac/current/pod_links -type f",
    );
    let entries = |name: &'static str| lab.map(name).into_iter().map(move |entry| (name, entry));
    let links = ["enis", "cache_links"]
        .into_iter()
        .flat_map(|name| entries(name).skip(enis.iter().filter(|eni| !eni.link.is_empty()).count()));
    let unassigned = entries("addresses").filter(|(_, entry)| {
        entry["value"]["used_by"] != "Broadcast"
            && enis.iter().all(|eni| !eni.holds(address_in(&entry["key"])))
    });
    let entries = [
        "pods",
        "nat",
        "nat_index",
        "nat_shares",
        "policy_pods",
        "policy_links",
        "third_party_links",
        "policy_rules",
        "policy_peers",
        "policy_origins",
    ]
    .into_iter()
    .flat_map(entries)
    .chain(links)
    .chain(unassigned);
    listed
        .lines()
        .map(String::from)
        .chain(entries.map(|(name, entry)| format!("in {name}: {}", entry["key"])))
        .collect()
}
