//! Tests of reading the settings, and of their agreement with docs/settings.md (the *manual*).

use std::path::PathBuf;

use clap::{Args, Command, FromArgMatches};
use eniac_model::cluster::Values;
use eniac_model::settings::{ApiAccess, LiveSettings, ObjectSource, Stack};
use eniac_model::{Network, PoolConfig, Problem};

use super::*;
use crate::source::Source;

const MANUAL: &str = include_str!("../../../docs/settings.md");

fn command() -> Command {
    Flags::augment_args(Command::new("run"))
}

/// Returns the default flags, whatever the environment of the test is.
fn default_flags() -> Flags {
    flags(&[]).unwrap()
}

/// Parses flags without reading the environment. A flag's variable would go through the same parser.
fn flags(arguments: &[&str]) -> Result<Flags, String> {
    let command = command().no_binary_name(true).mut_args(|flag| flag.env(None));
    let matches = command.try_get_matches_from(arguments).map_err(|error| error.to_string())?;
    Ok(Flags::from_arg_matches(&matches).unwrap())
}

/// Returns the effective settings as text, for comparison.
fn effect(settings: Settings) -> String {
    let live = settings.live(&Values::new(), None);
    format!("{:?} {live:?}", Settings { environment: Values::new(), ..settings })
}

/// Adds the byte-order mark and white space of a file that was saved on Windows.
fn with_padding(value: &str) -> String {
    format!("\u{feff} {value} \r\n")
}

fn values(pairs: &[(&str, &str)]) -> Values {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn read(pairs: &[(&str, &str)]) -> Result<Settings, Vec<Problem>> {
    Settings::read(default_flags(), values(pairs))
}

/// The first two cells of each row of the manual's tables that begins with a name in backticks.
fn documented() -> Vec<(&'static str, &'static str)> {
    let rows = MANUAL
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    rows.map(|cells| (cells[1].trim_matches('`'), cells[2])).collect()
}

#[test]
fn the_manual_lists_exactly_the_settings_that_are_read() {
    let nothing = Values::new();
    let mut source = Source::new(&nothing, &nothing);
    Settings::from_source(default_flags(), &mut source);
    let mut read: Vec<String> = source.looked_up.iter().map(|name| name.to_string()).collect();
    read.extend(command().get_arguments().filter_map(|flag| Some(flag.get_env()?.to_str()?.to_owned())));
    let mut listed: Vec<_> = documented().into_iter().map(|(name, _)| name).collect();
    read.sort();
    listed.sort();
    assert_eq!(listed, read);
}

#[test]
fn the_manuals_defaults_are_the_real_ones() {
    let flags = command();
    let mut checked = 0;
    for (name, default) in documented() {
        let Some(default) = default.strip_prefix('`').and_then(|text| text.strip_suffix('`')) else {
            continue;
        };
        match flags.get_arguments().find(|flag| flag.get_env().is_some_and(|variable| variable == name)) {
            Some(flag) => assert_eq!(flag.get_default_values(), [default], "{name}"),
            None => {
                assert_eq!(effect(read(&[(name, default)]).unwrap()), effect(read(&[]).unwrap()), "{name}")
            }
        }
        checked += 1;
    }
    assert!(checked > 35, "only {checked} defaults were found");
}

#[test]
fn the_manual_lists_every_annotation() {
    let nothing = Values::new();
    let mut source = Source::new(&nothing, &nothing);
    pool::read(&mut source);
    let rules = default_flags().cards.rules;
    rules.with_annotations(&mut source, None);
    for name in source.looked_up {
        let row = MANUAL.lines().find(|line| line.starts_with(&format!("| `{name}`"))).unwrap();
        assert!(row.contains(source::annotation_for(name).trim_start_matches("eniac.io/")), "{name}");
    }
}

#[test]
fn all_invalid_settings_are_reported_together() {
    let junk = [
        ("WARM_IP_TARGET", "many"),
        ("MINIMUM_IP_TARGET", "-1"),
        ("AWS_VPC_ENI_MTU", "9216"),
        ("AWS_VPC_K8S_CNI_EXTERNALSNAT", "yes please"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", "10.0.0.0/8,10.1"),
        ("AWS_VPC_K8S_CNI_VETHPREFIX", "eth"),
        ("ADDITIONAL_ENI_TAGS", "team=ml"),
        ("NETWORK_POLICY_ENFORCING_MODE", "lax"),
        ("CLUSTER_ENDPOINT", "ftp://api"),
        ("INTROSPECTION_BIND_ADDRESS", "61679"),
        ("AWS_EXTERNAL_SERVICE_CIDRS", "al"),
    ];
    let problems = read(&junk).unwrap_err();
    assert_eq!(problems.len(), junk.len());
    for (name, value) in junk {
        assert!(problems.iter().any(|problem| problem.cause == format!("{name} is {value:?}")), "{name}");
    }
}

#[test]
fn values_are_read_as_people_write_them() {
    let settings = read(&[
        ("AWS_VPC_K8S_CNI_EXTERNALSNAT", " True\n"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", "10.1.2.3/8, 172.16.0.0/12,"),
        ("AWS_VPC_ENI_MTU", "1500"),
        ("WARM_IP_TARGET", ""),
        ("MAX_ENI", "-1"),
        ("ADDITIONAL_ENI_TAGS", r#"{"team":"ml","node.k8s.amazonaws.com/no_manage":"true"}"#),
    ])
    .unwrap();
    assert!(!settings.node.snat.enabled);
    assert_eq!(
        settings.node.excluded_cidrs.ranges,
        ["10.0.0.0/8".parse().unwrap(), "172.16.0.0/12".parse().unwrap()]
    );
    assert_eq!(settings.node.pod_mtu, 1500);
    assert_eq!(
        settings.live(&Values::new(), None).pool,
        PoolConfig { extra_tags: values(&[("team", "ml")]), ..PoolConfig::default() }
    );
}

#[test]
fn prefix_lists_are_told_from_ranges_and_from_mistakes() {
    use eniac_model::destinations::PrefixList::{Id, Name};
    let excluding =
        |text| read(&[("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", text)]).map(|read| read.node.excluded_cidrs);
    let read = excluding("PL-68A54001, 10.0.0.0/8\r\ncom.amazonaws.us-west-2.s3,pl-ease").unwrap();
    assert_eq!(read.ranges, ["10.0.0.0/8".parse().unwrap()]);
    assert_eq!(
        read.prefix_lists,
        [Id("pl-68a54001".into()), Name("com.amazonaws.us-west-2.s3".into()), Name("pl-ease".into())].into()
    );
    assert!(excluding("None").unwrap().is_empty());
    for mistake in ["10.0.0.0-8", "l0.0.0.0/8", "fd00::/129", "com.amazonaws.*.s3", "'10.0.0.0/8'"] {
        assert!(excluding(mistake).is_err(), "{mistake}");
    }
}

#[test]
fn a_variable_means_the_same_however_it_is_written() {
    let effect = |name, value: &str| effect(read(&[(name, value)]).unwrap());
    let ranges = "10.0.0.0/8,172.16.0.0/12";
    for (name, clean, written) in [
        ("ENABLE_PREFIX_DELEGATION", "true", "TRUE"),
        ("WARM_IP_TARGET", "5", "05"),
        ("POD_SECURITY_GROUP_ENFORCING_MODE", "standard", "Standard"),
        ("AWS_VPC_K8S_CNI_LOGLEVEL", "debug", "DEBUG"),
        ("MY_NODE_NAME", "node1", "NODE1"),
        ("AWS_EC2_ENDPOINT", "https://ec2.example", "HTTPS://ec2.example"),
        ("INTROSPECTION_BIND_ADDRESS", "localhost:80", "LOCALHOST:80"),
        ("ADDITIONAL_ENI_TAGS", r#"{"a":"b"}"#, "{\r\n\t\"a\": \"b\"\r\n}"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", ranges, "10.0.0.0/8 , 172.16.0.0/12, "),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", ranges, "10.0.0.0/8\r\n172.16.0.0/12"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", ranges, r#"["10.0.0.0/8", "172.16.0.0/12"]"#),
    ] {
        assert_ne!(effect(name, clean), effect(name, &with_padding("")), "{name}");
        assert_eq!(effect(name, &with_padding(written)), effect(name, clean), "{name}");
    }
}

#[test]
fn a_flag_means_the_same_however_it_is_written() {
    let effect = |flag: &str, value: &str| format!("{:?}", flags(&[&format!("--{flag}={value}")]).unwrap());
    for flag in command().get_arguments() {
        let name = flag.get_long().unwrap();
        let example = if name == "trunk-grant-account" { "444455556666" } else { "60" };
        let value = flag.get_default_values().first().map_or(example, |value| value.to_str().unwrap());
        assert_eq!(effect(name, &with_padding(value)), effect(name, value));
    }
    for (flag, clean, written) in [
        ("attach", "clsact", "CLSACT"),
        ("attach", "tcx", "Tcx"),
        ("taint", "false", "FALSE"),
        ("placement", "spread", "Spread"),
        ("ena-express", "tcp+udp", "TCP+UDP"),
        ("snat-ports", "2000-3000", "2000 - 3000"),
        ("metrics-address", "0.0.0.0:9100", ":9100"),
        ("reserved-cards", "1-3,8", "1 - 3, 8,"),
        ("stripe-cidrs", "10.0.0.0/8,52.92.0.0/17", "10.0.0.0/8, 52.92.0.0/17"),
    ] {
        assert_eq!(effect(flag, written), effect(flag, clean));
    }
}

#[test]
fn an_ambiguous_value_is_reported_with_its_fix() {
    let excluding = |ranges| read(&[("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", ranges), ("KUBECONFIG", "k")]);
    let only = |problems: Vec<Problem>| <[Problem; 1]>::try_from(problems).unwrap()[0].to_string();
    let annotated =
        |ranges| read(&[]).unwrap().live(&values(&[("eniac.io/stripe-cidrs", ranges)]), None).problems;
    let misspelt = |name| only(read(&[(name, "true"), ("KUBECONFIG", "k")]).unwrap().notices);
    let meanings = "10.0.0.0/8 for the whole range, or 10.1.2.3/32 for the one address";
    for (message, expected) in [
        (only(excluding("172.16.0.0/12, 10.1.2.3/8").unwrap().notices), meanings),
        (only(annotated("10.1.2.3/8")), meanings),
        (flags(&["--stripe-cidrs=10.1.2.3/8"]).unwrap_err(), meanings),
        (only(excluding("10.1.2.3").unwrap_err()), "such as 10.1.2.3/32"),
        (only(excluding("10.0.0.0/8,10.1/16").unwrap_err()), r#""10.1/16" is not a CIDR"#),
        (misspelt("ENABLE_IPV6"), "Did you mean ENABLE_IPv6?"),
        (misspelt("\u{feff}ENABLE_POD_ENI"), "Did you mean ENABLE_POD_ENI?"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn enabling_ipv6_turns_ipv4_off_unless_it_is_enabled_too() {
    use eniac_model::Families::{Dual, Ipv4, Ipv6};
    let (ipv4, ipv6) = (("ENABLE_IPv4", "true"), ("ENABLE_IPv6", "true"));
    for (variables, families, egress) in [
        (&[][..], Ipv4, false),
        (&[("ENABLE_V6_EGRESS", "true")], Ipv4, true),
        (&[ipv6], Ipv6, true),
        (&[ipv6, ("ENABLE_V4_EGRESS", "false")], Ipv6, false),
        (&[ipv4, ipv6, ("ENABLE_V6_EGRESS", "true")], Dual, false),
    ] {
        assert_eq!(read(variables).unwrap().node.stack, Stack { families, egress }, "{variables:?}");
    }
    for (conflict, named) in
        [(("POD_MTU", "1200"), "too small for IPv6"), (("DISABLE_POD_V6", "true"), "DISABLE_POD_V6")]
    {
        assert!(read(&[ipv6, conflict]).unwrap_err()[0].cause.contains(named));
        assert!(read(&[conflict]).is_ok());
    }
}

#[test]
fn annotations_override_the_environment() {
    let settings = read(&[("WARM_IP_TARGET", "2"), ("MINIMUM_IP_TARGET", "9")]).unwrap();
    let LiveSettings { pool, flow_cache, problems, .. } = settings.live(
        &values(&[
            ("eniac.io/warm-ip-target", "5"),
            ("eniac.io/flow-cache", "false"),
            ("eniac.io/pod-addresses", "98"),
            ("eniac.io/custom-network-cfg", "true"),
        ]),
        None,
    );
    assert_eq!((pool.targets.warm_ips, pool.targets.minimum_ips, pool.network), (5, 9, Network::Unknown));
    assert!(!flow_cache && settings.live(&Values::new(), None).flow_cache);
    assert_eq!(problems, []);

    let problems = settings
        .live(&values(&[("eniac.io/warm-ip-target", "x"), ("eniac.io/warm-ips", "5")]), None)
        .problems;
    assert_eq!(problems[0].cause, r#"the Node annotation eniac.io/warm-ip-target is "x""#);
    assert!(problems[1].cause.contains("eniac.io/warm-ips"));
}

#[test]
fn objects_come_from_manifests_or_else_a_kubeconfig_or_else_the_service_account() {
    let origin = |flags, pairs: &[_]| Settings::read(flags, values(pairs)).unwrap().node.object_source;
    let api = |paths: &[&str], endpoint: Option<&str>| {
        let kubeconfigs = paths.iter().map(PathBuf::from).collect();
        ObjectSource::Api(ApiAccess { kubeconfigs, endpoint: endpoint.map(|url| url.to_owned()) })
    };
    let all =
        [("KUBERNETES_SERVICE_HOST", "10.96.0.1"), ("KUBECONFIG", "a::b"), ("CLUSTER_ENDPOINT", "api:6443")];
    assert_eq!(origin(default_flags(), &[]), ObjectSource::Nowhere);
    assert_eq!(origin(default_flags(), &all[..1]), api(&[], None));
    assert_eq!(origin(default_flags(), &all), api(&["a", "b"], Some("https://api:6443/")));
    let flags = Flags { kubeconfig: Some("c".into()), ..default_flags() };
    assert_eq!(origin(flags.clone(), &all[..2]), api(&["c"], None));
    assert_eq!(
        origin(Flags { manifests: Some("d".into()), ..flags }, &all),
        ObjectSource::Folder("d".into())
    );
}

#[test]
fn the_introspection_address_is_read_as_go_reads_it() {
    for (text, bind) in [(":80", "0.0.0.0:80"), ("localhost:80", "127.0.0.1:80"), ("unix:/run/i", "/run/i")] {
        let settings = read(&[("INTROSPECTION_BIND_ADDRESS", text)]).unwrap();
        assert_eq!(settings.introspection.unwrap().to_string(), bind);
    }
    assert_eq!(read(&[("DISABLE_INTROSPECTION", "true")]).unwrap().introspection, None);
}

#[test]
fn a_mistyped_variable_gets_a_notice_that_suggests_the_right_name() {
    let fix = |name, value| {
        read(&[(name, value)]).unwrap().notices.into_iter().find(|notice| notice.cause.contains(name))
    };
    for (name, meant) in [
        ("ENIAC_FLOWCACHE", "ENIAC_FLOW_CACHE"),
        ("ENIAC_WARM_IP_TARGET", "WARM_IP_TARGET"),
        ("WARM_IP_TARGT", "WARM_IP_TARGET"),
    ] {
        assert_eq!(fix(name, "1").unwrap().fix, format!("Did you mean {meant}?"));
    }
    assert!(fix("ENIAC_TURBO", "1").is_some());
    for (name, value) in
        [("MY_POD_NAME", "a"), ("ENIAC_SERVICE_HOST", "10.0.0.1"), ("ENIAC_PORT", "tcp://10.0.0.1:80")]
    {
        assert_eq!(fix(name, value), None);
    }
}

#[test]
fn max_eni_sets_no_limit_unless_it_is_positive() {
    for value in ["0", "-1", "-2", "-100000"] {
        assert_eq!(effect(read(&[("MAX_ENI", value)]).unwrap()), effect(read(&[]).unwrap()), "{value}");
    }
}

#[test]
fn the_word_none_leaves_a_numeric_setting_unset() {
    let pasted = read(&[("MAX_ENI", "None"), ("WARM_IP_TARGET", "none"), ("MINIMUM_IP_TARGET", "NONE")]);
    assert_eq!(effect(pasted.unwrap()), effect(read(&[]).unwrap()));
}

#[test]
fn awss_policy_agent_is_refused_on_a_dual_stack_node() {
    let dual =
        [("ENABLE_IPv4", "true"), ("ENABLE_IPv6", "true"), ("NETWORK_POLICY_ENFORCING_MODE", "standard")];
    assert!(read(&dual).unwrap_err()[0].cause.contains("one IP family"));
    assert!(read(&dual[1..]).is_ok());
}
