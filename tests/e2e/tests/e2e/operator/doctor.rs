//! `eniac doctor`. Each test breaks one thing at a time, which must give exactly one finding.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use eniac_e2e::{Lab, Plan, assert_mentions, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CommandResult, items, run, text};
use crate::cards::p4d;
use crate::datapath::Testbed;

/// A node, with a temporary folder that `doctor` takes as the host's root.
struct DoctorTestbed {
    lab: Lab,
    root: TempDir,
}

impl DoctorTestbed {
    fn new(lab: Lab) -> Self {
        let testbed = Self { lab, root: tempfile::tempdir_in("/var/tmp").unwrap() };
        testbed.write_file("etc/containerd/config.toml", "version = 2");
        testbed.write_file("usr/sbin/runc", "");
        testbed
    }

    fn write_file(&self, path: &str, contents: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn command(&self) -> String {
        let root = self.root.path().display();
        let manifests = self.lab.path("manifests");
        format!("eniac doctor --host-root {root} --manifests {}", manifests.display())
    }

    /// Runs `eniac doctor` in a mount namespace of its own. `prelude` is shell text that comes before the command.
    fn run_doctor(&self, prelude: &str) -> CommandResult {
        run(&self.lab, &format!("unshare --mount sh -c '{prelude} {} --json'", self.command()))
    }

    #[track_caller]
    fn assert_healthy(&self) -> Value {
        let result = self.run_doctor("");
        assert_eq!((&result.json()["findings"], result.code), (&json!([]), 0));
        result.json()
    }

    /// Asserts that the findings are `expected`: each one's check and severity, separated by commas. `words` must be
    /// in the first finding's cause or fix. `doctor` exits with 1 for an error, and 3 for a warning.
    #[track_caller]
    fn assert_finds(&self, prelude: &str, expected: &str, words: &[&str]) {
        let result = self.run_doctor(prelude);
        let findings = result.json()["findings"].clone();
        let found: Vec<_> =
            items(&findings).map(|it| format!("{} {}", text(&it["check"]), text(&it["severity"]))).collect();
        assert_eq!(found.join(", "), expected, "{findings:#}");
        assert_eq!(result.code, if expected.ends_with("error") { 1 } else { 3 });
        assert!(!text(&findings[0]["fix"]).is_empty());
        assert_mentions(&format!("{} {}", text(&findings[0]["cause"]), text(&findings[0]["fix"])), words);
    }
}

/// The names of the checks whose outcome is not `ok`.
fn skipped(report: &Value) -> Vec<&str> {
    items(&report["checks"]).filter(|it| it["outcome"] != "ok").map(|it| text(&it["check"])).collect()
}

#[test]
fn a_healthy_node_has_no_finding_and_nothing_is_changed() {
    let testbed = DoctorTestbed::new(Plan::new("p5-card0-full").up_without_agent());
    let lab = &testbed.lab;
    let node = || {
        lab.node().run(
            "ip link; ip -4 address; ip -4 route show table all; sysctl net.ipv4.conf; find /sys/fs/bpf /run /var/lib/eniac -xdev",
        )
    };
    let before = (lab.state()["interfaces"].clone(), node());
    assert_eq!(skipped(&testbed.assert_healthy()), ["cards", "agent"]);
    assert_eq!((lab.state()["interfaces"].clone(), node()), before);

    lab.start_agent(&[]);
    lab.add_pods(0..3);
    let report = testbed.assert_healthy();
    assert_eq!((skipped(&report), items(&report["checks"]).count()), (vec![], 19));
    let shown = lab.node().run(&testbed.command());
    assert_mentions(&shown, &["ok       slots", "and 3 are running", "No check has found anything wrong"]);
    assert!(!shown.contains('\x1b'));
    let on_a_terminal =
        lab.node().run(&format!("TERM=xterm script -qec '{}' /dev/null </dev/null", testbed.command()));
    assert!(on_a_terminal.contains("\x1b[32m"));

    // A denial of an optional IAM action is not a finding.
    lab.fault("deny=DescribeInstances,DescribeSecurityGroups,DescribeSubnets,DescribeInstanceTypes");
    assert_eq!(skipped(&testbed.assert_healthy()), ["hop-limit", "eniconfig", "addresses", "efa-group"]);
}

#[test]
fn each_fault_of_the_kernel_is_one_finding() {
    let testbed = DoctorTestbed::new(Lab::up("m5-routed-client"));
    let lab = &testbed.lab;
    let pod = testbed.lab.add_pod("web");
    let fake = |file: &str, value: &str| {
        format!("echo {value} > /run/fake; mount --bind /run/fake /proc/sys/{file};")
    };
    testbed.assert_finds(
        &fake("kernel/osrelease", "5.10.234-225.amzn2"),
        "kernel error",
        &["5.10.234", "6.1"],
    );
    testbed.assert_finds("mount -t tmpfs none /sys/kernel/btf;", "btf warning", &["CONFIG_DEBUG_INFO_BTF"]);
    testbed.assert_finds("mount -t tmpfs none /sys/fs/bpf;", "bpffs error", &["mount -t bpf"]);
    testbed.assert_finds(
        "mount --bind -o ro /proc/sys /proc/sys;",
        "sysctls error",
        &["Read-only", "/host/proc/sys/net"],
    );
    let full = "cp /proc/sys/net/netfilter/nf_conntrack_max /run/fake; mount --bind /run/fake /proc/sys/net/netfilter/nf_conntrack_count;";
    testbed.assert_finds(full, "sysctls error", &["conntrack.maxPerCore"]);
    testbed.assert_finds("AWS_VPC_ENI_MTU=jumbo", "settings error", &["AWS_VPC_ENI_MTU"]);

    let filter_veth = |mode| lab.node().run(&format!("sysctl net.ipv4.conf.{}.rp_filter={mode}", pod.veth));
    // systemd's udev rule sets this value.
    filter_veth(2);
    testbed.assert_healthy();

    // A running agent would repair these sysctls.
    lab.kill_agent();
    filter_veth(0);
    testbed.assert_finds("", "sysctls error, agent error", &[&format!("{}/rp_filter is 0, not 1", pod.veth)]);
    filter_veth(1);
    let link = lab.eni_of(pod.address).link;
    lab.node().run(&format!("sysctl net.ipv4.conf.{link}.rp_filter=1"));
    testbed.assert_finds("", "sysctls error, agent error", &[&format!("{link}/rp_filter is 1, not 2")]);
    lab.node().run("eniac uninstall --yes --force");
    testbed.assert_finds("setpriv --bounding-set -bpf,-sys_admin", "kernel error", &["CAP_BPF"]);
}

#[test]
fn each_fault_of_the_nodes_files_is_one_finding() {
    let testbed = DoctorTestbed::new(Lab::up("m5-routed-client"));
    let configs = testbed.lab.path("cni_configs");
    fs::write(configs.join("10-aws.conflist"), "{}").unwrap();
    fs::write(configs.join("00-multus.conf"), r#"{"clusterNetwork": "05-eniac.conflist"}"#).unwrap();
    testbed.write_file("usr/lib/udev/rules.d/99-vpc-policy-routes.rules", "SUBSYSTEM==\"net\"");
    testbed.write_file("etc/udev/rules.d/99-vpc-policy-routes.rules", "");
    testbed.assert_healthy();

    fs::write(configs.join("00-cilium.conflist"), "{}").unwrap();
    testbed.assert_finds("", "cni-config error", &["00-cilium.conflist"]);
    fs::remove_file(configs.join("00-cilium.conflist")).unwrap();
    testbed.assert_finds(
        "mount --bind /dev/null $HOST_CNI_BIN_PATH/eniac-cni;",
        "cni-config error",
        &["bin/eniac-cni"],
    );

    for (file, manager) in [
        ("etc/udev/rules.d/99-vpc-policy-routes.rules", "amazon-ec2-net-utils"),
        ("etc/udev/rules.d/90-cloud-init-hook-hotplug.rules", "cloud-init"),
        ("etc/systemd/system/timers.target.wants/nm-cloud-setup.timer", "nm-cloud-setup"),
    ] {
        testbed.write_file(file, "SUBSYSTEM==\"net\"");
        testbed.assert_finds("", "network-manager error", &[manager]);
        fs::remove_file(testbed.root.path().join(file)).unwrap();
        testbed.write_file("etc/udev/rules.d/99-vpc-policy-routes.rules", "");
    }

    let section = r#"[plugins."io.containerd.grpc.v1.cri".containerd"#;
    let config = format!(
        "version = 2\n{section}]\ndefault_runtime_name = 'nvidia'\n{section}.runtimes.nvidia.options]\n\
         BinaryName = '/usr/bin/nvidia-container-runtime'"
    );
    testbed.write_file("etc/containerd/config.toml", &config);
    testbed.assert_finds(
        "",
        "containerd error",
        &["/usr/bin/nvidia-container-runtime", "NVIDIA Container Toolkit"],
    );
    testbed.write_file("usr/bin/nvidia-container-runtime", "");
    testbed.assert_healthy();

    let refused = run(&testbed.lab, "eniac doctor --host-root '/\x1b[2J'");
    assert_eq!(refused.code, 2);
    assert_mentions(&refused.errors, &["--host-root /?[2J cannot be read"]);
}

#[test]
fn each_fault_of_imds_and_iam_is_one_finding() {
    let testbed = DoctorTestbed::new(Testbed::plan().up_without_agent());
    let lab = &testbed.lab;
    // Nothing listens on this port of the node's own loopback.
    testbed.assert_finds(
        "AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:9",
        "imds error",
        &["metadata endpoint"],
    );
    lab.fault("imds-hop-limit=1");
    testbed.assert_finds("", "hop-limit warning", &["--http-put-response-hop-limit 2"]);
    lab.fault("imds-hop-limit=2");
    let eni_actions = ["Create", "Attach", "Detach", "Delete"].map(|verb| format!("{verb}NetworkInterface"));
    for action in eni_actions.iter().map(String::as_str).chain([
        "DescribeNetworkInterfaces",
        "ModifyNetworkInterfaceAttribute",
        "CreateTags",
    ]) {
        lab.fault(&format!("deny={action}"));
        testbed.assert_finds("", "iam error", &[&format!("IAM denies ec2:{action} ")]);
    }

    // This action has no dry run, so only the agent can know.
    lab.fault("deny=AssignPrivateIpAddresses");
    lab.start_agent(&["WARM_IP_TARGET=1"]);
    lab.add_pod("web");
    lab.await_problem("AssignPrivateIpAddresses");
    testbed.assert_finds("", "agent error", &["IAM denies ec2:AssignPrivateIpAddresses"]);
}

#[test]
fn an_agent_that_hangs_is_one_finding_and_is_not_waited_for_long() {
    let testbed = DoctorTestbed::new(Lab::up("m5-routed-client"));
    let agent = testbed.lab.state()["agents"]["node1"].as_i64().unwrap();
    kill(Pid::from_raw(agent as i32), Signal::SIGSTOP).unwrap();
    testbed.assert_finds("timeout 80", "agent error", &["gave no answer"]);
}

#[test]
fn each_fault_of_the_eniconfig_is_one_finding_with_or_without_the_agent() {
    let elsewhere = "id = \"subnet-far\"\ncidr = \"10.0.80.0/24\"\nzone = \"us-west-2b\"";
    let testbed = DoctorTestbed::new(Testbed::plan().add("subnet", elsewhere).up_without_agent());
    let lab = &testbed.lab;
    for (spec, words) in [
        (
            "subnet: subnet-pod, securityGroups: [sg-gone]",
            "sg-gone, which is not a security group of vpc-0example",
        ),
        ("subnet: subnet-gone", "subnet-gone, which is not a subnet of vpc-0example"),
        ("subnet: subnet-far", "in us-west-2b, but this node is in us-west-2a"),
    ] {
        lab.write_eniconfig("default", spec);
        testbed.assert_finds("", "eniconfig error", &[words]);
    }
    lab.start_unready_agent(&[]);
    lab.await_problem("us-west-2b");
    // The agent's settings apply, not those of the shell that runs `doctor`.
    testbed.assert_finds("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=false", "eniconfig error", &["us-west-2b"]);
    fs::remove_file(lab.path("manifests").join("eniconfig-default.yaml")).unwrap();
    lab.await_problem("there is no ENIConfig");
    testbed.assert_finds("", "eniconfig error", &["there is no ENIConfig \"default\""]);
}

#[test]
fn each_shortage_is_one_finding() {
    let small = Testbed::plan().set("subnet", 1, "cidr = \"10.0.16.0/26\"").set("node", 0, "max_pods = 20");
    let testbed = DoctorTestbed::new(small.up_without_agent());
    let lab = &testbed.lab;
    let with_prefixes = "ENABLE_PREFIX_DELEGATION=true";
    testbed.assert_finds("MAX_ENI=1", "slots error", &["no network card can take another ENI"]);
    for (free, expected) in [("19", "addresses warning"), ("0", "addresses error")] {
        lab.sim("vpc set-free", &["subnet-pod", free]);
        testbed.assert_finds("", expected, &[&format!("subnet-pod has {free} free"), "extra-subnets"]);
    }
    lab.sim("vpc set-free", &["subnet-pod", "59"]);

    let take = |address: &str| {
        lab.sim(
            "ec2",
            &["CreateNetworkInterface", "SubnetId=subnet-pod", &format!("PrivateIpAddress={address}")],
        )
    };
    take("10.0.16.20");
    assert_eq!(testbed.run_doctor(with_prefixes).code, 0);
    take("10.0.16.40");
    testbed.assert_finds(with_prefixes, "prefixes warning", &["no /28 is free in subnet-pod"]);

    lab.start_agent(&["MAX_ENI=2"]);
    lab.add_pods(0..13);
    testbed.assert_healthy();
    lab.add_pod("last");
    eventually("the node is full", || lab.status()["ready"] == false);
    testbed.assert_finds("", "slots error", &["card 0 is full"]);
}

#[test]
fn a_group_that_does_not_allow_efa_to_itself_is_one_finding() {
    let to_itself = r#"[{ group = "sg-efa" }]"#;
    let to_anywhere = r#"[{ cidr = "0.0.0.0/0" }]"#;
    for (ingress, egress, lacking) in [
        (to_itself, to_itself, None),
        (to_itself, to_anywhere, Some("all outbound traffic")),
        (r#"[{ group = "sg-efa", protocol = "tcp" }]"#, to_itself, Some("all inbound traffic")),
    ] {
        let group = format!("id = \"sg-efa\"\ningress = {ingress}\negress = {egress}");
        let plan = p4d().add("security_group", &group).set("node", 0, r#"security_groups = ["sg-efa"]"#);
        let testbed = DoctorTestbed::new(plan.up_without_agent());
        match lacking {
            Some(lacking) => testbed.assert_finds("", "efa-group error", &[lacking, "sg-efa"]),
            None => drop(testbed.assert_healthy()),
        }
    }
}

#[test]
fn the_bundle_has_the_nodes_state_and_no_secret() {
    let secrets = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "ENIAC_SOMEONES_TOKEN"]
        .map(|name| format!("{name}=hunter2"));
    let plan = secrets.iter().fold(Testbed::plan(), |plan, secret| plan.env(secret));
    let testbed =
        DoctorTestbed::new(plan.env(r#"ADDITIONAL_ENI_TAGS={"key":"hunter2"}"#).env("WARM_IP_TARGET=3").up());
    let lab = &testbed.lab;
    lab.add_pod("web");
    fs::write(lab.path("cni_configs").join("00-other.conflist"), r#"{"token": "hunter2"}"#).unwrap();
    testbed.write_file("etc/containerd/config.toml", "password = hunter2");

    lab.annotate("additional-eni-tags", "key=hunter2");
    eventually("the agent reports the invalid annotation", || {
        lab.status().to_string().contains("key=hunter2")
    });

    let command = testbed.command();
    assert_eq!(run(lab, &format!("cd /run && {command} --bundle")).code, 1);
    let names = lab.node().run("stat -c %a /run/eniac-support.tar.gz; tar tzf /run/eniac-support.tar.gz");
    assert_mentions(
        &names,
        &["600\n", "eniac-support/doctor.json", "status.json", "flows.json", "network.txt", "sysctls.txt"],
    );
    let again = run(lab, &format!("cd /run && {command} --bundle"));
    assert_eq!((again.code, again.errors.contains("File exists")), (2, true));
    for has_agent in [true, false] {
        let contents = lab.node().run(&format!("{command} --bundle - | tar xzO"));
        assert_mentions(
            &contents,
            &["default/web", "00-other.conflist", r#""WARM_IP_TARGET": "3""#, "route table=254"],
        );
        assert!(!contents.contains("hunter2"), "with an agent: {has_agent}");
        if has_agent {
            lab.kill_agent();
        }
    }
    let mistakes = "ADDITIONAL_ENI_TAGS=key=hunter2 CLUSTER_ENDPOINT=ftp://me:hunter2@api";
    let contents = lab.node().run(&format!("{mistakes} {command} --bundle - | tar xzO"));
    assert_mentions(&contents, &["ADDITIONAL_ENI_TAGS cannot be read", "CLUSTER_ENDPOINT cannot be read"]);
    assert!(!contents.contains("hunter2"), "{contents}");
}
