//! Which ENIs a team's pods get, and what happens when they can get none.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use eniac_e2e::teams::Team;
use eniac_e2e::{Connection, Plan, assert_mentions, eventually, wait_timeout, within};

use super::{BLUE, RED, assert_in_team, plan};
use crate::branches::{branch_pod, reaches, with_groups};
use crate::cards::nics::MULTI_NIC;
use crate::cards::p4d;
use crate::datapath::Testbed;
use crate::ipv6::dual_stack;

#[test]
fn twenty_teams_of_ten_pods_run_beside_fifty_other_pods_on_a_p5_whose_card_0_is_full() {
    let teams: Vec<_> = (0..20).map(Team).collect();
    let lab = Plan::new("p5-card0-full").up_with_teams(&teams);
    let others = lab.add_pods(0..50);
    let add_pods = |teams: &[Team]| -> Vec<_> {
        let pods = (0..10).flat_map(|number| teams.iter().map(move |team| (*team, number)));
        pods.map(|(team, number)| (team, lab.add_team_pod(team, &format!("t{}p{number}", team.0)))).collect()
    };
    let pods: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = teams.chunks(4).map(|teams| scope.spawn(|| add_pods(teams))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert_eq!((pods.len(), lab.status()["pools"].as_array().unwrap().len()), (200, 21));

    let (enis, peer, internet) = (lab.enis(), lab.host("peer"), lab.host("internet"));
    for ((team, pod), other) in pods.iter().zip(others.iter().cycle()) {
        assert_in_team(&enis, pod.address, *team);
        assert_eq!([&peer, other].map(|far| pod.seen_by(far)), [pod.address; 2]);
        assert_eq!(pod.seen_by(&internet), team.egress_address());
    }
    let node_address = lab.node().address();
    for pod in &others {
        assert_eq!(enis.iter().find(|eni| eni.holds(pod.address)).unwrap().subnet, "subnet-pod");
        assert_eq!([&peer, &internet].map(|far| pod.seen_by(far)), [pod.address, node_address]);
    }
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn on_three_slots_a_further_team_gets_an_error_and_starts_once_another_has_left() {
    const GREEN: Team = Team(3);
    let plan = Testbed::plan().set("node", 0, "type = 'm5.large'\nenv = {}").env("IP_COOLDOWN_PERIOD=1");
    let lab = plan.up_with_teams(&[RED, BLUE, GREEN]);
    let [_red, blue] = [(RED, "red"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    let error = lab.try_add_team_pod(GREEN, "green", &[]).unwrap_err();
    assert_mentions(&error.cause, &["no slot is left", &GREEN.eniconfig(), &RED.eniconfig()]);
    assert_mentions(&error.fix, &["once other pods have left"]);
    let other = lab.add_pod("other");
    assert_eq!(lab.eni_of(other.address).subnet, "subnet-node");

    lab.del_pod("red");
    let green = lab.add_team_pod(GREEN, "green");
    assert_in_team(&lab.enis(), green.address, GREEN);
    assert!(lab.enis_in(&RED.subnet()).iter().all(|eni| eni.slot.is_none()));
    for far in [&blue, &other] {
        assert_eq!(green.seen_by(far), green.address);
    }
    assert_eq!(green.seen_by(&lab.host("internet")), GREEN.egress_address());
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn an_idle_pool_is_given_back_and_leaves_nothing() {
    let lab = plan().env("IP_COOLDOWN_PERIOD=1").up_with_teams(&[RED]);
    let other = lab.add_pod("other");
    let rules = || lab.node().run("ip rule");
    let before = rules();
    let pod = lab.add_team_pod(RED, "red");
    let mut stays = Connection::open(&other, &lab.host("internet"));
    assert_eq!(pod.seen_by(&other), pod.address);
    lab.del_pod("red");
    within(Duration::from_secs(40) + wait_timeout(), "the team has no ENI", || {
        lab.enis_in(&RED.subnet()).is_empty()
    });
    eventually("the programs know of no team", || lab.map("config")[0]["value"]["teams"] == false);
    assert_eq!((lab.status()["pools"].as_array().unwrap().len(), rules()), (1, before));
    stays.exchange();
}

#[test]
fn a_pod_whose_network_is_not_known_waits_and_then_fails_with_the_cause() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let plan = plan()
        .add("subnet", "id = 'subnet-far'\ncidr = '10.0.80.0/24'\nzone = 'us-west-2b'")
        .add("eniconfig", "name = 'far'\nsubnet = 'subnet-far'")
        .env(&format!("ENIAC_ADD_TIMEOUT={}", TIMEOUT.as_secs()));
    let lab = plan.up_with_teams(&[RED]);
    lab.write_namespace("lost", "lost-{zone}");
    lab.write_namespace("far", "far");
    for (namespace, words) in [
        ("unknown", ["does not know Namespace", "\"unknown\""]),
        ("lost", ["\"lost-us-west-2a\"", "does not exist"]),
        ("far", ["subnet-far", "us-west-2b"]),
    ] {
        // An ADD reports only its timeout while the agent is still listing the subnets, so it is retried as by kubelet.
        eventually(&format!("the ADD fails with {words:?}"), || {
            let start = Instant::now();
            let error = lab.try_add_pod(namespace, &["--namespace", namespace]).unwrap_err();
            assert!(start.elapsed() >= TIMEOUT, "{error:?}");
            words.iter().all(|word| error.cause.contains(word))
        });
    }
    assert_eq!(lab.map("pods").len(), 0);
    lab.await_ready();

    lab.restart_agent(&["ENIAC_ADD_TIMEOUT=60"]);
    lab.add_pod("other");
    lab.write_eniconfig(
        "lost-us-west-2a",
        &format!("subnet: {}, securityGroups: [{}]", RED.subnet(), RED.group()),
    );
    let pod = lab.try_add_pod("lost", &["--namespace", "lost"]).unwrap();
    assert_in_team(&lab.enis(), pod.address, RED);
}

#[test]
fn only_a_namespace_chooses_and_a_changed_choice_affects_only_new_pods() {
    let lab = plan().up_with_teams(&[RED, BLUE]);
    let annotation = format!("eniac.io/eniconfig={}", BLUE.eniconfig());
    let error = lab.try_add_team_pod(RED, "chooser", &["--annotation", &annotation]).unwrap_err();
    assert_mentions(&format!("{} {}", error.cause, error.fix), &["eniac.io/eniconfig", "Namespace"]);

    let old = lab.add_team_pod(RED, "old");
    let internet = lab.host("internet");
    let mut connection = Connection::open(&old, &internet);
    lab.write_namespace(&RED.namespace(), &BLUE.eniconfig());
    let new = lab.add_team_pod(RED, "new");
    lab.restart_agent(&[]);
    for (pod, team) in [(&old, RED), (&new, BLUE)] {
        assert_in_team(&lab.enis(), pod.address, team);
        assert_eq!(pod.seen_by(&internet), team.egress_address());
    }
    connection.exchange();
}

#[test]
fn prefixes_ipv6_placement_and_several_interfaces_work_within_a_pool() {
    let plan = dual_stack(p4d()).env("ENABLE_PREFIX_DELEGATION=true");
    let lab = plan.up_with_teams(&[RED]);
    let peer = lab.host("peer");
    let placed = lab.try_add_team_pod(RED, "placed", &["--annotation", "eniac.io/card=2"]).unwrap();
    assert_eq!((lab.card_of(placed.address), lab.eni_of(placed.address).prefixes.len()), (2, 1));
    let ipv6 = placed.ipv6().seen_by(&peer.ipv6());
    for address in [placed.seen_by(&peer).into(), std::net::IpAddr::V6(ipv6)] {
        assert_in_team(&lab.enis(), address, RED);
    }
    lab.assert_vpc_dropped_nothing();

    let lab = p4d().env("ENABLE_MULTI_NIC=true").up_with_teams(&[RED]);
    let pod = lab.try_add_team_pod(RED, "wide", &["--annotation", MULTI_NIC]).unwrap();
    let cards = pod.result["ips"].as_array().unwrap().iter().map(|ip| {
        let address: Ipv4Addr = ip["address"].as_str().unwrap().trim_end_matches("/32").parse().unwrap();
        assert_in_team(&lab.enis(), address, RED);
        lab.card_of(address)
    });
    assert_eq!(cards.collect::<BTreeSet<_>>(), [0, 1, 2, 3].into());
}

#[test]
fn a_striped_pod_uses_only_its_teams_enis() {
    let lab = p4d().env("ENIAC_STRIPE_CIDRS=10.0.0.0/16").up_with_teams(&[RED]);
    let stripe = ["--annotation", "eniac.io/stripe=true"];
    lab.try_add_pod("other", &stripe).unwrap();
    let pod = lab.try_add_team_pod(RED, "loader", &stripe).unwrap();
    let (peer, enis) = (lab.host("peer"), lab.enis());
    let connections = [(); 16].map(|()| Connection::open(&pod, &peer));
    let sources: BTreeSet<_> = connections.iter().map(|connection| *connection.seen.ip()).collect();
    sources.iter().for_each(|source| assert_in_team(&enis, *source, RED));
    assert_eq!(sources.len(), 4);
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_pod_does_not_start_in_the_default_pool_while_its_namespaces_manifest_is_unreadable() {
    let lab = plan().team(RED, "").env("ENIAC_ADD_TIMEOUT=1").up();
    let manifest =
        "kind: Namespace\nmetadata:\n\tname: team1\n\tannotations: {eniac.io/eniconfig: 'team1-{zone}'}\n";
    lab.write_manifest("team.yaml", manifest);
    assert_mentions(&lab.try_add_team_pod(RED, "red", &[]).unwrap_err().cause, &["team.yaml"]);

    lab.write_manifest("team.yaml", &manifest.replace('\t', "  "));
    lab.restart_agent(&["ENIAC_ADD_TIMEOUT=60"]);
    let pod = lab.add_team_pod(RED, "red");
    assert_in_team(&lab.enis(), pod.address, RED);
}

#[test]
fn a_teams_pod_gets_no_branch_and_runs_beside_a_branch_pod() {
    let lab = with_groups(plan()).up_with_teams(&[RED]);
    let (branch, red) = (branch_pod(&lab, "branch", "sg-closed"), lab.add_team_pod(RED, "red"));
    assert_eq!(branch.seen_by(&red), branch.address);
    Connection::through(&red, 0, branch.at(8080), &branch.listen(8080)).close();
    assert!(!reaches(&red, &branch));
    let error = lab.try_add_team_pod(RED, "both", &["--security-groups", "sg-open"]).unwrap_err();
    assert_mentions(&error.cause, &["branch ENI", &RED.eniconfig()]);
}

#[test]
fn a_node_that_must_stay_reversible_refuses_a_teams_pod() {
    let lab = plan().env("ENIAC_REVERSIBLE=true").up_with_teams(&[RED]);
    assert_mentions(&lab.try_add_team_pod(RED, "red", &[]).unwrap_err().cause, &["ENIAC_REVERSIBLE"]);
    assert!(lab.enis_in(&RED.subnet()).is_empty());
}
