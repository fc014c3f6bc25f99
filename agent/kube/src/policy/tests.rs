use eniac_model::cluster::Object;
use eniac_model::policy::{
    Action, Labels, PeerSelector, Policy, PolicyKind, PortProtocol, PortSelector, Selector, Tier,
};

use crate::manifest;

const NETWORK: &str = "\
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec:
  podSelector:
    matchLabels: {Port: '5432'}
    matchExpressions: [{key: tier, operator: NotIn, values: [test]}]
  policyTypes: [Ingress, Egress]
  ingress:
  - from:
    - podSelector: {}
    - ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}
    ports: [{port: 5432}, {protocol: UDP, port: 100, endPort: 200}, {port: web}, {protocol: SCTP}]
  egress:
  - {}
";

const CLUSTER: &str = "\
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 7
  subject: {namespaces: {}}
  egress:
  - name: metadata
    action: Deny
    to: [{networks: [169.254.169.254/32]}]
    protocols: [{tcp: {destinationPort: {number: 80}}}, {udp: {destinationPort: {range: {start: 1, end: 9}}}}, {destinationNamedPort: web}]
";

fn read(text: &str) -> Result<Policy, String> {
    match &manifest::read(text.as_bytes())?[..] {
        [Object::Policy(policy)] => Ok(Policy::clone(policy)),
        other => panic!("{other:?}"),
    }
}

fn edited(text: &str, from: &str, to: &str) -> Result<Policy, String> {
    assert!(text.contains(from), "{from}");
    read(&text.replace(from, to))
}

#[test]
fn a_network_policy_is_read_in_full() {
    let policy = read(NETWORK).unwrap();
    assert_eq!(
        (policy.name.as_str(), policy.tier, policy.unsupported.len()),
        ("shop/db", Tier::NetworkPolicy, 0)
    );
    assert!(policy.subject.pods.matches(&Labels::from_iter([("Port", "5432")])));
    assert!(!policy.subject.pods.matches(&Labels::from_iter([("Port", "5432"), ("tier", "test")])));
    let rule = &policy.ingress.unwrap()[0];
    let [PeerSelector::Pods(pods), PeerSelector::Block { except, .. }] = rule.peers.as_deref().unwrap()
    else {
        panic!()
    };
    assert_eq!((&pods.namespaces, except.len()), (&Selector::of_namespace("shop"), 1));
    let ports = [
        PortSelector::Range(PortProtocol::Tcp, 5432..=5432),
        PortSelector::Range(PortProtocol::Udp, 100..=200),
        PortSelector::Named(Some(PortProtocol::Tcp), "web".into()),
        PortSelector::Range(PortProtocol::Sctp, 0..=65535),
    ];
    assert_eq!(rule.ports.as_deref().unwrap(), ports);
    let egress = &policy.egress.unwrap()[0];
    assert_eq!((&egress.peers, &egress.ports), (&None, &None));
}

#[test]
fn every_spelling_gives_the_same_policy() {
    for (from, to) in [
        ("\n", "\r\n"),
        ("'5432'", "5432"),
        ("port: 5432", "Port: '5432'"),
        ("UDP", "udp"),
        ("namespace: shop", "namespace: Shop"),
        ("[Ingress, Egress]", "[ingress, EGRESS]"),
        ("  policyTypes: [Ingress, Egress]\n", ""),
        ("10.0.0.0/8", "' 10.2.3.4/8'"),
        ("[10.1.0.0/16]", "10.1.0.0/16"),
        ("ipBlock", "IPBlock"),
        ("matchLabels", "MatchLabels"),
        ("- {}", "- {to: [], ports: null}"),
        ("apiVersion: networking.k8s.io/v1\n", ""),
    ] {
        assert_eq!(edited(NETWORK, from, to), read(NETWORK), "{to}");
    }
}

#[test]
fn the_default_policy_types_isolate_egress_only_if_it_has_rules() {
    let policy =
        read("kind: NetworkPolicy\nmetadata: {name: deny}\nspec: {podSelector: {}, egress: []}").unwrap();
    assert_eq!(
        (policy.name.as_str(), policy.ingress, policy.egress),
        ("default/deny", Some(Vec::new()), None)
    );
}

#[test]
fn a_mistake_in_a_rule_never_allows_more() {
    for (from, to, expected) in [
        ("- from:", "- form:", "did you mean from?"),
        ("- podSelector: {}", "- podSelector:", "write {} to select everything"),
        ("- podSelector: {}", "- podSelector: {app: web}", "the field \"app\""),
        ("10.0.0.0/8", "10.0.0.1", "such as 10.0.0.0/8 or 10.0.0.5/32"),
        ("port: 5432", "port: 70000", "not a port from 1 to 65535"),
        ("port: 100,", "port: 300,", "end before they start"),
        ("{port: 5432}", "5432", "is not an object"),
        ("UDP", "ICMP", "one of TCP, UDP, SCTP"),
        ("    - ipBlock", "      ipBlock", "make them two items"),
    ] {
        let policy = edited(NETWORK, from, to).unwrap();
        assert_eq!(policy.ingress, Some(Vec::new()), "{to}");
        let cause = policy.problem().unwrap().cause;
        assert!(cause.contains("ingress[0] allows nothing") && cause.contains(expected), "{cause}");
    }
}

#[test]
fn a_policy_whose_pods_or_order_are_unclear_is_refused() {
    for (text, from, to, expected) in [
        (NETWORK, "NotIn", "Without", "one of In, NotIn"),
        (NETWORK, "Egress]", "Egres]", "one of Ingress, Egress"),
        (NETWORK, "networking.k8s.io/v1", "projectcalico.org/v3", "apiVersion"),
        (NETWORK, "kind: NetworkPolicy", "kind: NetworkPolicies", "did you mean NetworkPolicy?"),
        (NETWORK, "  policyTypes", "policyTypes: [Egress]\nstatus:\n  policyTypes", "outside its spec"),
        (NETWORK, "  podSelector:\n", "  podSelectors:\n", "did you mean podSelector?"),
        (CLUSTER, "kind: Cluster", "kind: BaselineAdmin", "does not enforce the kind"),
        (CLUSTER, "Admin", "Tenant", "one of Admin, Baseline"),
        (CLUSTER, "  priority: 7\n", "", "spec.priority"),
        (CLUSTER, "{namespaces: {}}", "{}", "spec.subject"),
    ] {
        let fault = edited(text, from, to).unwrap_err();
        assert!(fault.contains(expected), "{fault}");
    }
}

#[test]
fn the_eks_form_gives_the_same_rules_as_upstreams() {
    let ports = "ports: [{portNumber: {protocol: TCP, port: 80}}, {portRange: {protocol: UDP, start: 1, end: 9}}, {namedPort: web}]";
    let (head, _) = CLUSTER.split_once("protocols:").unwrap();
    let eks =
        edited(&format!("{head}{ports}"), "policy.networking.k8s.io/v1alpha2", "networking.k8s.aws/v1alpha1");
    let upstream = read(CLUSTER).unwrap();
    assert_eq!((upstream.priority, &upstream.ingress), (7, &None));
    assert_eq!(upstream.egress.as_ref().unwrap()[0].name, "egress[0] (metadata)");
    assert_eq!(eks, Ok(Policy { kind: PolicyKind::EksCluster, ..upstream }));
}

#[test]
fn an_unimplemented_peer_fails_closed_as_the_api_says() {
    for peer in ["{domainNames: [example.com]}", "{}"] {
        let text = CLUSTER.replace("{networks: [169.254.169.254/32]}", peer);
        assert_eq!(edited(&text, "Deny", "Accept").unwrap().egress, Some(Vec::new()));
        for action in ["Deny", "Pass", "Log"] {
            let policy = edited(&text, "Deny", action).unwrap();
            let [rule] = policy.egress.as_deref().unwrap() else { panic!() };
            assert_eq!((rule.action, &rule.peers, &rule.ports), (Action::Deny, &None, &None));
            assert!(policy.problem().unwrap().cause.contains("denies everything"));
        }
    }
}

#[test]
fn an_empty_map_in_place_of_a_list_allows_nothing() {
    for ingress in ["{}", "[{from: {}}]", "[{ports: {}}]"] {
        let text = format!(
            "kind: NetworkPolicy\nmetadata: {{name: deny, namespace: ''}}\nspec: {{ingress: {ingress}}}"
        );
        let policy = read(&text).unwrap();
        assert_eq!((policy.name.as_str(), &policy.ingress), ("default/deny", &Some(Vec::new())), "{ingress}");
        assert!(policy.problem().unwrap().cause.contains("must be a list"));
    }
}
