//! Teams, each with a Namespace, an ENIConfig, a subnet, a security group and a NAT gateway of its own.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::json;

use crate::{CniError, Lab, Plan, Pod};

/// The team whose Namespace is `teamN`. The number must be below 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Team(pub u8);

impl Team {
    pub fn namespace(self) -> String {
        format!("team{}", self.0)
    }

    pub fn eniconfig(self) -> String {
        format!("team{}-us-west-2a", self.0)
    }

    pub fn subnet(self) -> String {
        format!("subnet-team{}", self.0)
    }

    pub fn group(self) -> String {
        format!("sg-team{}", self.0)
    }

    pub fn cidr(self) -> Ipv4Net {
        Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 96 + self.0, 0), 24)
    }

    /// The public address of the team's NAT gateway.
    pub fn egress_address(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 100 + self.0)
    }
}

impl Plan {
    /// Adds all of a team but its Namespace. `rules` are lines of TOML for its group, which otherwise allows everything.
    pub fn team(self, team: Team, rules: &str) -> Self {
        let (subnet, group) = (team.subnet(), team.group());
        let (cidr, nat_gateway) = (team.cidr(), team.egress_address());
        self.add("subnet", &format!("id = '{subnet}'\ncidr = '{cidr}'\nnat_gateway = '{nat_gateway}'"))
            .add("security_group", &format!("id = '{group}'\n{rules}"))
            .add(
                "eniconfig",
                &format!("name = '{}'\nsubnet = '{subnet}'\nsecurity_groups = ['{group}']", team.eniconfig()),
            )
    }

    /// Adds teams whose groups allow everything, builds the lab, and writes the teams' Namespaces.
    pub fn up_with_teams(self, teams: &[Team]) -> Lab {
        let lab = teams.iter().fold(self, |plan, team| plan.team(*team, "")).up();
        teams.iter().for_each(|team| lab.write_team(*team));
        lab
    }
}

impl Lab {
    /// Writes a team's Namespace on every node.
    pub fn write_team(&self, team: Team) {
        self.write_namespace(&team.namespace(), &format!("{}-{{zone}}", team.namespace()));
    }

    pub fn write_namespace(&self, name: &str, eniconfig: &str) {
        let metadata = json!({ "name": name, "annotations": { "eniac.io/eniconfig": eniconfig } });
        let object = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });
        self.write_manifest_everywhere(&format!("namespace-{name}.json"), &object.to_string());
    }

    /// `options` are those of `eniac-sim pod add`.
    pub fn try_add_team_pod(&self, team: Team, name: &str, options: &[&str]) -> Result<Pod, CniError> {
        self.try_add_pod(name, &[&["--namespace", &team.namespace()], options].concat())
    }

    #[track_caller]
    pub fn add_team_pod(&self, team: Team, name: &str) -> Pod {
        self.try_add_team_pod(team, name, &[]).unwrap()
    }
}
