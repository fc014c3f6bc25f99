//! Managed prefix lists as the destinations of striping and as exclusions from SNAT.

use eniac_e2e::{Connection, Lab, assert_mentions, eventually};
use serde_json::json;

use super::striping::{by_card, connections};
use super::{p5, pod_with};

const EXCLUDE: &str = "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS";

/// Creates a list of 150 ranges, which EC2 returns in two pages, and returns its id. No host is in any of them.
fn create_list(lab: &Lab, name: &str) -> String {
    let mut words =
        ["CreateManagedPrefixList", "AddressFamily=IPv4", "MaxEntries=200"].map(String::from).to_vec();
    words.push(format!("PrefixListName={name}"));
    words.extend((1..=150).map(|number| format!("Entry.{number}.Cidr=172.16.{number}.0/25")));
    let reply = lab.sim("ec2", &words.iter().map(String::as_str).collect::<Vec<_>>());
    reply.split("prefixListId>").nth(1).unwrap().trim_end_matches("</").into()
}

#[test]
fn flows_to_s3_are_striped_by_the_name_of_its_list_even_while_ec2_is_down() {
    let lab = p5().env("ENIAC_STRIPE_CIDRS=com.amazonaws.us-west-2.s3").up();
    let pod = pod_with(&lab, "loader", "stripe=true");
    assert_eq!(lab.status()["prefix_lists"], json!([{ "name": "com.amazonaws.us-west-2.s3", "ranges": 1 }]));
    assert_eq!(by_card(&lab, &connections(8, &pod, &lab.host("client"))).len(), 8);

    lab.fault("ec2-down=true");
    lab.restart_agent(&[]);
    lab.await_problem("the prefix list com.amazonaws.us-west-2.s3 cannot be read");
    assert_eq!(by_card(&lab, &connections(8, &pod, &lab.host("client"))).len(), 8);
}

#[test]
fn exclusions_follow_a_list_and_a_translated_connection_survives_the_change() {
    let lab = p5().env("ENIAC_PREFIX_LIST_REFRESH=1").up_without_agent();
    let id = create_list(&lab, "on-premises");
    lab.start_agent(&[&format!("{EXCLUDE}={id},192.0.2.0/24")]);
    let (pod, far) = (lab.add_pod("web"), lab.host("client"));
    let is_translated = || *Connection::open(&pod, &far).seen.ip() != pod.address;
    let mut translated = Connection::open(&pod, &far);
    translated.upload(1);
    assert!(is_translated());

    for (version, change, ranges) in [(1, "AddEntry", 151), (2, "RemoveEntry", 150)] {
        let words = [
            format!("PrefixListId={id}"),
            format!("CurrentVersion={version}"),
            format!("{change}.1.Cidr=203.0.113.0/24"),
        ];
        lab.sim("ec2", &["ModifyManagedPrefixList", &words[0], &words[1], &words[2]]);
        eventually("the agent has read the list", || lab.status()["prefix_lists"][0]["ranges"] == ranges);
        assert_eq!(is_translated(), change == "RemoveEntry");
        translated.exchange();
    }
}

#[test]
fn no_pod_starts_until_the_exclusions_are_known_and_the_status_says_why() {
    let lab = p5().fault("deny=GetManagedPrefixListEntries").up_without_agent();
    lab.start_unready_agent(&[&format!("{EXCLUDE}=on-premises")]);
    assert_mentions(&lab.await_problem("have no such list").1, &["describe-managed-prefix-lists"]);

    let first = create_list(&lab, "on-premises");
    assert_mentions(
        &lab.await_problem("IAM denies ec2:GetManagedPrefixListEntries").1,
        &["does not include it"],
    );
    let second = create_list(&lab, "on-premises");
    assert_mentions(&lab.await_problem("several lists have that name").0, &[&first, &second]);
    assert_eq!(lab.status()["ready"], false);

    lab.fault("deny=");
    lab.sim("ec2", &["DeleteManagedPrefixList", &format!("PrefixListId={second}")]);
    lab.await_ready();
    assert_eq!(lab.status()["problems"], json!([]));
}
