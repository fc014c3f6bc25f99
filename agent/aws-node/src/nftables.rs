//! aws-node's nftables table, and its iptables rules on a node where iptables uses nftables.
//!
//! Only names and handles are parsed, so that an unknown expression in another program's rule cannot cause a failure.

use eniac_linux::netfilter::nftables::{
    self, Attributes, CHAIN_NAME, RULE_CHAIN, RULE_EXPRESSIONS, RULE_HANDLE, TABLE, Writer, compare, load,
};
use eniac_linux::raw_netlink::{Request, nested, text};
use eniac_linux::{Context, Error};
use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE};

use crate::marks::{TABLES, is_aws_chain, is_aws_rule};

const AWS_TABLE: &str = "aws-cni";
/// The table and the chain of the *hold*, which is the rule that [`hold_conntrack`] adds to keep conntrack running.
const HOLD_TABLE: &str = "eniac-take-over";
const HOLD_CHAIN: &str = "keeps-conntrack-on";

const IPV4: u8 = libc::NFPROTO_IPV4 as u8;
/// `NF_CT_STATE_BIT(IP_CT_ESTABLISHED)` in `linux/netfilter/nf_conntrack_common.h`.
const STATE_ESTABLISHED: u32 = 2;

/// A chain or a rule.
struct Object(Attributes);

impl Object {
    fn name(&self, kind: u16) -> String {
        self.0.name(kind)
    }

    fn is_in_iptables_table(&self) -> bool {
        TABLES.contains(&self.name(TABLE).as_str())
    }

    /// Builds a request that identifies this object by the attributes in `kinds`.
    fn request(&self, command: i32, kinds: &[u16]) -> Request {
        request(
            command,
            0,
            kinds.iter().map(|kind| DefaultNla::new(*kind, self.0.get(*kind).bytes().into())).collect(),
        )
    }
}

/// The chains and rules that matter to a take-over. A large cluster's other rules are not kept in memory.
#[derive(Default)]
pub struct Ruleset {
    chains: Vec<Object>,
    aws_rules: Vec<Object>,
}

impl Ruleset {
    pub fn read() -> Result<Self, Error> {
        let mut ruleset = Self::default();
        nftables::dump(IPV4, libc::NFT_MSG_GETCHAIN, &[], |_, chain| ruleset.add_chain(chain))
            .context("list netfilter's chains")?;
        nftables::dump(IPV4, libc::NFT_MSG_GETRULE, &[], |_, rule| ruleset.add_rule(rule))
            .context("list netfilter's rules")?;
        Ok(ruleset)
    }

    /// Keeps a chain from a dump if it belongs to aws-node, kube-proxy or eniac.
    pub fn add_chain(&mut self, chain: Attributes) {
        let chain = Object(chain);
        let name = chain.name(CHAIN_NAME);
        if [AWS_TABLE, HOLD_TABLE, "kube-proxy"].contains(&chain.name(TABLE).as_str())
            || (chain.is_in_iptables_table() && (is_aws_chain(&name) || name == "KUBE-POSTROUTING"))
        {
            self.chains.push(chain);
        }
    }

    /// Keeps a rule from a dump if it belongs to aws-node.
    pub fn add_rule(&mut self, rule: Attributes) {
        let rule = Object(rule);
        if rule.is_in_iptables_table() && is_aws_rule(rule.0.bytes()) {
            self.aws_rules.push(rule);
        }
    }

    fn has_table(&self, name: &str) -> bool {
        self.chains.iter().any(|chain| chain.name(TABLE) == name)
    }

    fn aws_chains(&self) -> impl Iterator<Item = &Object> {
        self.chains
            .iter()
            .filter(|chain| chain.is_in_iptables_table() && is_aws_chain(&chain.name(CHAIN_NAME)))
    }

    pub fn has_aws_node(&self) -> bool {
        !self.aws_rules.is_empty() || self.has_table(AWS_TABLE) || self.aws_chains().next().is_some()
    }

    /// Whether the rule from [`hold_conntrack`] exists.
    pub fn has_hold(&self) -> bool {
        self.has_table(HOLD_TABLE)
    }

    pub fn has_kube_proxy(&self) -> bool {
        self.has_table("kube-proxy")
            || self.chains.iter().any(|chain| chain.name(CHAIN_NAME) == "KUBE-POSTROUTING")
    }

    /// Removes aws-node's rules, chains and table in one transaction, and returns how many objects it removed.
    pub fn remove_aws_node(&self) -> Result<usize, Error> {
        let requests = self.removal_requests();
        let count = requests.len();
        Writer::default().transact(requests).context("remove aws-node's netfilter rules")?;
        Ok(count)
    }

    /// Returns a delete request for each of aws-node's rules and chains, and for its table.
    pub fn removal_requests(&self) -> Vec<Request> {
        let rules = self.aws_rules.iter();
        let mut requests: Vec<_> = rules
            .map(|rule| rule.request(libc::NFT_MSG_DELRULE, &[TABLE, RULE_CHAIN, RULE_HANDLE]))
            .collect();
        requests.extend(
            self.aws_chains().map(|chain| chain.request(libc::NFT_MSG_DELCHAIN, &[TABLE, CHAIN_NAME])),
        );
        if self.has_table(AWS_TABLE) {
            requests.push(request(libc::NFT_MSG_DELTABLE, 0, vec![text(TABLE, AWS_TABLE)]));
        }
        requests
    }
}

/// Keeps conntrack running by adding the rule `ct state established`, with no verdict, to a chain that has no hook.
pub fn hold_conntrack() -> Result<(), Error> {
    let expressions =
        [load("ct", libc::NFT_CT_STATE), compare(libc::NFT_CMP_EQ, &STATE_ESTABLISHED.to_ne_bytes())];
    let table = || text(TABLE, HOLD_TABLE);
    let rule = vec![table(), text(RULE_CHAIN, HOLD_CHAIN), nested(RULE_EXPRESSIONS, &expressions)];
    Writer::default()
        .transact(vec![
            request(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, vec![table()]),
            request(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, vec![table(), text(CHAIN_NAME, HOLD_CHAIN)]),
            request(libc::NFT_MSG_NEWRULE, NLM_F_CREATE, rule),
        ])
        .context("keep conntrack on")
}

/// Removes the rule that [`hold_conntrack`] added, with its table.
pub fn release_conntrack() -> Result<(), Error> {
    Writer::default()
        .transact(vec![request(libc::NFT_MSG_DELTABLE, 0, vec![text(TABLE, HOLD_TABLE)])])
        .context(format!("remove the nftables table {HOLD_TABLE}"))
}

fn request(command: i32, flags: u16, attributes: Vec<DefaultNla>) -> Request {
    nftables::request(IPV4, command, flags, &attributes)
}
