//! Tests of `eniac plan` that run the executable.
#![expect(clippy::unwrap_used, reason = "a helper of tests may fail them")]

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

const FLEET: &str = include_str!("fleet.yaml");

/// Returns the exit code and everything that was printed.
fn run(arguments: &str) -> (i32, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_eniac")).env_clear().args(arguments.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Returns the JSON plan for `flags`, which begin with the instance type.
fn plan(flags: &str) -> Value {
    let (code, text) = run(&format!("plan --json --instance-type {flags}"));
    let plan: Value = serde_json::from_str(&text).expect(&text);
    assert_eq!(code == 1, plan["fits"] == false || plan["pod_addresses"] == 0);
    plan
}

/// Runs `eniac plan` on a fleet file with these contents.
fn plan_file(text: impl AsRef<[u8]>) -> (i32, String) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_ref()).unwrap();
    run(&format!("plan --json --fleet {}", file.path().display()))
}

/// Returns the values of `keys` as a JSON array.
fn pick<const N: usize>(object: &Value, keys: [&str; N]) -> Value {
    keys.map(|key| object[key].clone()).into_iter().collect()
}

#[test]
fn a_node_has_the_pods_that_its_slots_allow() {
    // The columns are the flags, eniac's pod addresses, aws-node's maximum of pods, and the maxPods to set. An ENI of a
    // p5 holds 49 pod addresses. The maximum of pods includes two pods with hostNetwork.
    for (flags, addresses, aws_node, to_set) in [
        ("t3.micro", 2, 4, 4),
        ("g4ad.4xlarge", 27, 29, 29),
        ("m5.xlarge --custom-networking", 42, 44, 44),
        ("m5.xlarge --custom-networking --trunk", 42, 30, 44),
        ("m5.xlarge --prefixes", 896, 898, 110),
        ("c4.large --prefixes", 27, 29, 29),
        ("p5.48xlarge", 64 * 49, 100, 250),
        ("p5.48xlarge --efa current", 32 * 49, 51, 250),
        ("p5.48xlarge --efa current --custom-networking", 31 * 49, 2, 250),
        ("p5.48xlarge --efa old --custom-networking", 32 * 49, 51, 250),
        ("p5.48xlarge --efa old --custom-networking --trunk", 32 * 49, 2, 250),
        ("p5.48xlarge --efa karpenter", 64 * 49, 100, 250),
        ("p7-rubin.48xlarge --efa current", 14 * 49, 7 * 49 + 2, 250),
        ("hpc6id.32xlarge --efa old --custom-networking", 0, 2, 2),
    ] {
        let found = pick(&plan(flags), ["pod_addresses", "max_pods", "aws_node_max_pods", "max_pods_to_set"]);
        assert_eq!(found, json!([addresses, addresses + 2, aws_node, to_set]), "{flags}");
    }
}

#[test]
fn each_pair_of_a_gb200s_cards_has_an_efa_on_one_card_and_pods_on_the_other() {
    let plan = plan("p6e-gb200.36xlarge --efa current-with-enas");
    let at_launch = plan["slots"].as_array().unwrap().iter().filter(|slot| slot["at_launch"] == true);
    let found: Vec<_> = at_launch.map(|slot| pick(slot, ["card", "type", "holds_pods"])).collect();
    let expected = |card| json!([card, if card % 2 == 1 { "efa-only" } else { "interface" }, card % 2 == 0]);
    assert_eq!(found, (0..=16).map(expected).collect::<Vec<_>>());
}

#[test]
fn ipv6_alone_takes_one_eni_and_no_address_for_a_pod() {
    let p5 = |family| plan(&format!("p5.48xlarge --efa current --custom-networking --ip-family {family}"));
    assert_eq!(["ipv6", "dual"].map(|family| p5(family)["pod_addresses"].take()), [4094, 31 * 49]);
    let fleet = |family| {
        plan(&format!("m5.xlarge --nodes 59 --pods-per-node 40 --subnet 10.0.0.0/26 --ip-family {family}"))
    };
    assert_eq!(["ipv6", "dual"].map(|family| fleet(family)["fits"].take()), [true, false]);
}

#[test]
fn the_interfaces_are_listed_for_a_launch_template_and_for_karpenter() {
    let node = "plan --instance-type p4d.24xlarge --custom-networking --efa";
    let template = run(&format!("{node} current-with-enas --interfaces run-instances")).1;
    let template: Value = serde_json::from_str(&template).unwrap();
    let entries = template["NetworkInterfaces"].as_array().unwrap().iter();
    let entries: Vec<_> = entries
        .map(|entry| pick(entry, ["NetworkCardIndex", "DeviceIndex", "InterfaceType", "SubnetId"]))
        .collect();
    let first = json!([
        [0, 0, "interface", "$NODE_SUBNET"],
        [0, 1, "efa-only", "$NODE_SUBNET"],
        [1, 0, "efa-only", "$NODE_SUBNET"],
        [1, 1, "interface", "$POD_SUBNET"]
    ]);
    assert_eq!((entries.len(), json!(entries[..4])), (8, first));

    let class: Value =
        serde_saphyr::from_str(&run(&format!("{node} current --interfaces karpenter")).1).unwrap();
    let last = json!({"networkCardIndex": 3, "deviceIndex": 0, "interfaceType": "efa-only"});
    assert_eq!(
        (&class["spec"]["networkInterfaces"][4], &class["spec"]["kubelet"]["maxPods"]),
        (&last, &json!(250))
    );
    assert_eq!(run(&format!("{node} old --interfaces karpenter")).0, 2);
}

#[test]
fn each_launcher_gets_a_layout_that_it_accepts_and_that_is_sure_to_hold_pods() {
    let printed = |flags: &str| {
        let (code, text) = run(&format!("plan --instance-type p5.48xlarge --efa {flags}"));
        assert_eq!(code, 0, "{text}");
        text
    };
    for launcher in ["launch-template", "managed-node-group"] {
        assert!(!printed(&format!("current --interfaces {launcher}")).contains("SubnetId"));
    }
    let node_group = printed("current-with-enas --custom-networking --interfaces managed-node-group");
    assert!(
        !node_group.contains("SubnetId") && node_group.contains("this is the layout old"),
        "{node_group}"
    );

    let karpenter = "current --custom-networking --interfaces karpenter";
    for (flags, max_pods, efas) in [("", 51, 31), (" --prefixes", 250, 31), (" --exact-layout", 250, 32)] {
        let text = printed(&format!("{karpenter}{flags}"));
        assert!(text.contains(&format!("maxPods: {max_pods}\n")), "{text}");
        assert_eq!(text.matches("interfaceType: efa-only").count(), efas);
        assert_eq!(text.contains("costs that card's EFA"), efas == 31);
    }
}

#[test]
fn a_subnet_fits_the_reported_maximum_of_nodes_and_no_more() {
    // The /23 has 507 usable addresses. Each divisor is what one node takes: its pod ENIs' own addresses, plus 14
    // single addresses, two whole ENIs of 49, or one prefix.
    for (options, most) in [("", 507 / 15), (" --warm-eni-target 1", 507 / 100), (" --prefixes", 507 / 17)] {
        let fleet = |nodes| {
            plan(&format!(
                "p5.48xlarge --efa current --pods-per-node 10 --subnet 10.0.0.0/24 --pod-subnet 100.64.0.0/23 --nodes {nodes}{options}"
            ))
        };
        let full = fleet(most);
        let over = fleet(most + 1);
        let keys = ["available", "most_nodes", "most_nodes_with_fixed_blocks", "smallest_prefix_length"];
        assert_eq!(pick(&full["subnets"][1], keys), json!([507, most, 2, 23]), "{options}");
        assert_eq!(pick(&over["subnets"][1], keys), json!([507, most, 2, 22]), "{options}");
        assert_eq!([&full["fits"], &over["fits"]], [true, false]);
        assert!(over["runs_out_first"].as_str().unwrap().ends_with("of the subnet pods"));
    }
}

#[test]
fn each_limit_can_be_the_first_to_run_out() {
    for (flags, first) in [
        ("m5.large --nodes 2 --pods-per-node 28", "pods on a node of the group m5.large"),
        ("m5.xlarge --nodes 2 --pods-per-node 28 --max-pods 29", "pods on a node of the group m5.xlarge"),
        ("p5.48xlarge --efa current --nodes 152 --pods-per-node 1", "the account's ENIs"),
        ("m5.large --nodes 4095 --pods-per-node 1 --prefixes", "addresses of the subnet nodes"),
    ] {
        let found = pick(&plan(&format!("{flags} --subnet 10.0.0.0/16")), ["fits", "runs_out_first"]);
        assert_eq!(found, json!([false, first]), "{flags}");
    }
}

#[test]
fn idle_addresses_and_the_time_to_start_follow_from_the_pool() {
    let fleet = plan("m5.xlarge --nodes 1000 --pods-per-node 20 --warm-ip-target 3 --subnet 10.0.0.0/16");
    assert_eq!(pick(&fleet["subnets"][0], ["needed", "idle"]), json!([25_000, 3000]));
    // Each node makes two Assign calls for its primary ENI: one for its warm addresses, and one for its pods. EC2
    // allows a burst of 100 calls and then 5 a second, so the calls take (2000 - 100) / 5 seconds.
    assert_eq!(pick(&fleet["start"], ["seconds", "throttled_by"]), json!([380, "AssignPrivateIpAddresses"]));
}

#[test]
fn overlapping_ranges_do_not_fit() {
    let fleet = |ranges| plan(&format!("m5.large --nodes 1 --pods-per-node 1 --subnet 10.0.4.0/22 {ranges}"));
    let overlap = |other| json!([false, [["the subnet nodes (10.0.4.0/22)", other]]]);
    for (ranges, expected) in [
        ("--pod-subnet 10.0.5.0/24", overlap("the subnet pods (10.0.5.0/24)")),
        ("--other-ranges 172.20.0.0/16,10.0.0.0/8", overlap("10.0.0.0/8")),
        ("--pod-subnet 10.0.4.0/22 --other-ranges 10.0.8.0/22,10.0.8.0/24", json!([true, []])),
    ] {
        assert_eq!(pick(&fleet(ranges), ["fits", "overlaps"]), expected);
    }
}

#[test]
fn a_fleet_file_is_accepted_in_common_encodings_and_spellings() {
    let clean = plan_file(FLEET);
    let fleet: Value = serde_json::from_str(&clean.1).unwrap();
    // In the subnet `nodes`, the eight p5 nodes take one address each, and the three m5 nodes take 33 each. In the
    // subnet `pods`, each p5 takes 45: 31 for its ENIs, 10 for pods and 4 warm addresses.
    let needs = [0, 1].map(|subnet| pick(&fleet["subnets"][subnet], ["needed", "available"]));
    assert_eq!((clean.0, json!(needs)), (0, json!([[8 + 3 * 33, 487], [8 * 45, 507]])));

    let as_json: Value = serde_saphyr::from_str(FLEET).unwrap();
    let utf16: Vec<_> = format!("\u{feff}{FLEET}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(plan_file(utf16), clean);
    for variant in [
        format!("\u{feff}{}", FLEET.replace('\n', "\r\n")),
        format!("---\n{}---\n", FLEET.replace("groups:", "---\n# The nodes.\ngroups:")),
        format!("{as_json:#}").replace("  ", "\t"),
        FLEET.replace("p5.48xlarge", "P5.48XLARGE").replace("current", "Current").replace("true", "Yes"),
        FLEET.replace(['[', ']'], ""),
        FLEET.replace("nodes: 8", "nodes: '8'").replace("10.0.0.0/23", "\" 10.0.0.0/23 \""),
    ] {
        assert_eq!(plan_file(&variant), clean, "{variant}");
    }
}

#[test]
fn a_mistake_is_named_with_its_fix() {
    let node = |flags| run(&format!("plan --instance-type {flags}"));
    let edit = |from, to| plan_file(FLEET.replacen(from, to, 1));
    let aliases = format!("other-ranges: [&a 10.0.0.0/8{}]", ", *a".repeat(20_000));
    for ((code, text), expected) in [
        (node("g5.xl"), "did you mean g5.xlarge?"),
        (node("ml.p5.48xlarge"), "did you mean p5.48xlarge?"),
        (node("m5.large --efa current"), "it has no EFA"),
        (node("p6-b300.48xlarge --efa old"), "Choose from none, current, current-with-enas, free-slot."),
        (node("m5.large --nodes 3"), "--pods-per-node"),
        (
            node("m5.large --custom-networking --nodes 3 --pods-per-node 1 --subnet 10.0.0.0/24"),
            "--pod-subnet",
        ),
        (run("plan --fleet /no/such/file"), "No such file"),
        (run("plan --fleet - --prefixes"), "cannot be used with"),
        (edit("10.0.0.0/23", "10.0.1.7/23"), "the range that holds it is 10.0.0.0/23 at line 3"),
        (edit("10.0.0.0/23", "10.0.0.0/8"), "from /16 to /28"),
        (edit("nodes: 8", "nodes: 1,000"), "write digits alone"),
        (
            edit("pods-per-node", "podsPerNode"),
            "`podsPerNode`, expected one of name, instance-type, nodes, pods-per-node",
        ),
        (edit("pods-per-node: 10", "pods-per-node: 9000"), "at most 8000 pods"),
        (edit("pod-subnet: pods", "pod-subnet: pod"), "no subnet is named pod"),
        (edit("name: pods", "name: Nodes"), "two subnets are named nodes"),
        (edit("name: system", r#"name: "\e[2J""#), "on one line"),
        (plan_file("block: 24\n---\nblock: 25"), "differ on `block`"),
        (plan_file(""), "has no nodes"),
        (plan_file(b"# caf\xe9"), "not UTF-8"),
        (plan_file(aliases), "more than 256 entries"),
        (run("plan --fleet /dev/zero"), "longer than 1 MiB"),
    ] {
        assert!(code == 2 && text.contains(expected), "not {expected:?}, but {code}: {text}");
    }
}

/// Also shows that output which is not a terminal has no colour.
#[test]
fn the_examples_in_the_manual_match_the_output() {
    let manual = include_str!("../../../docs/planning.md");
    let examples: Vec<_> = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("console\n$ eniac ")?.split_once('\n'))
        .collect();
    assert!(examples.len() == 2 && manual.contains(FLEET));
    for (arguments, printed) in examples {
        assert_eq!(run(arguments), (0, printed.to_owned()));
    }
}

#[test]
fn completions_include_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("completions {shell}")).1.contains("pods-per-node"), "{shell}");
    }
}

#[test]
fn each_free_slot_holds_a_team_once_the_default_pool_has_an_eni() {
    // With custom networking, the default pool takes one of the free slots.
    for (flags, teams, pods) in [
        ("m5.large", 2, 9),
        ("m5.large --prefixes", 2, 9 * 16),
        ("m5.xlarge --custom-networking", 2, 14),
        ("p5.48xlarge --efa current --custom-networking", 30, 49),
    ] {
        let found = pick(&plan(flags)["teams"], ["most_teams", "pods_per_team", "default_pod_addresses"]);
        assert_eq!(found, json!([teams, pods, pods]), "{flags}");
    }
}
