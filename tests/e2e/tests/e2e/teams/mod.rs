//! Namespaces that choose their own ENIConfig.

mod egress;
mod isolation;
mod operator;
mod pools;

use std::net::IpAddr;

use eniac_e2e::teams::Team;
use eniac_e2e::{Eni, Plan};
use serde_json::json;

use crate::datapath::Testbed;

const RED: Team = Team(1);
const BLUE: Team = Team(2);

/// A node with eight slots.
fn plan() -> Plan {
    Testbed::plan().set("node", 0, "type = 'c5.4xlarge'")
}

/// Asserts that the address is on one of `enis` that has the team's subnet and security group, and no other group.
#[track_caller]
fn assert_in_team(enis: &[Eni], address: impl Into<IpAddr>, team: Team) {
    let address = address.into();
    let eni = enis.iter().find(|eni| eni.holds(address)).unwrap();
    assert_eq!((&eni.subnet, &eni.json["security_groups"]), (&team.subnet(), &json!([team.group()])));
}
