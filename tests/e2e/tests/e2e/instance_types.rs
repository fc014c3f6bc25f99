//! Fills each instance type that has several cards, in each EFA layout that it supports. eniac must not change any
//! EFA.

use std::collections::BTreeMap;
use std::fs;

use eniac_e2e::{Eni, Lab, Plan, wait_timeout, within};
use serde_json::Value;

/// The interfaces that a node is launched with, as `eniac plan --efa` names them. docs/planning.md describes each.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Old,
    Current,
    /// The current layout, plus the optional ENA on each further card, in the pods' subnet.
    CurrentWithEnas,
    Karpenter,
}

impl Layout {
    fn flag(self) -> &'static str {
        match self {
            Self::Old => "old",
            Self::Current => "current",
            Self::CurrentWithEnas => "current-with-enas",
            Self::Karpenter => "karpenter",
        }
    }
}

/// The real number of pod addresses on an ENI, which is the same for all of the tested types.
const POD_ADDRESSES_PER_ENI: u64 = 49;

const ALL: &[Layout] = &[Layout::Old, Layout::Current, Layout::CurrentWithEnas, Layout::Karpenter];

/// An instance type. `slots` is the number of slots on each card.
#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    cards: u64,
    slots: u64,
    efa_on_card_0: bool,
    /// The simulated number of pod addresses on an ENI. A number below the real one makes the node fill up sooner.
    pod_addresses_per_eni: u64,
}

impl Shape {
    const fn new(name: &'static str, cards: u64, slots: u64) -> Self {
        Self { name, cards, slots, efa_on_card_0: true, pod_addresses_per_eni: 1 }
    }

    fn interfaces(self, layout: Layout) -> String {
        let entry = |cards: &str, device: u8, kind: &str, subnet: &str| {
            format!(r#"{{ cards = "{cards}", device = {device}, type = "{kind}", subnet = "{subnet}" }}"#)
        };
        let first = |device, kind| entry("0", device, kind, "subnet-node");
        let rest = |device, kind, subnet| entry(&format!("1-{}", self.cards - 1), device, kind, subnet);
        let mut entries = match layout {
            Layout::Old => vec![first(0, "efa"), rest(1, "efa-only", "subnet-node")],
            Layout::Karpenter => vec![first(0, "efa"), rest(1, "efa", "subnet-node")],
            Layout::Current | Layout::CurrentWithEnas => {
                let efa = self.efa_on_card_0.then(|| first(1, "efa-only"));
                [first(0, "interface"), rest(0, "efa-only", "subnet-node")].into_iter().chain(efa).collect()
            }
        };
        if layout == Layout::CurrentWithEnas {
            entries.push(rest(1, "interface", "subnet-pod"));
        }
        entries.join(", ")
    }

    /// How many pod ENIs each card has room for, beside its EFA and the primary.
    fn pod_enis_per_card(self, layout: Layout) -> BTreeMap<u64, u64> {
        let both_on_card_0 =
            self.efa_on_card_0 && matches!(layout, Layout::Current | Layout::CurrentWithEnas);
        let pod_enis_per_card =
            (0..self.cards).map(|card| (card, self.slots - 1 - u64::from(card == 0 && both_on_card_0)));
        pod_enis_per_card.filter(|(_, enis)| *enis > 0).collect()
    }

    fn plan(self, layout: Layout) -> Plan {
        let name = self.name;
        let interfaces = self.interfaces(layout);
        let addresses = self.pod_addresses_per_eni + 1;
        Plan::new("p5-card0-full")
            .add("instance_type", &format!("name = \"{name}\"\naddresses_per_interface = {addresses}"))
            .set("node", 0, &format!("type = \"{name}\"\nmax_pods = 2000\ninterfaces = [{interfaces}]"))
            .fault("device-index-bound=true")
            .fault("link-delay-ms=0")
    }

    fn fill_in(self, layouts: &[Layout]) {
        for layout in layouts {
            eprintln!("{} in the layout {layout:?}", self.name);
            self.fill(*layout);
        }
    }

    fn fill(self, layout: Layout) {
        let lab = self.plan(layout).up_without_agent();
        let efas: Vec<_> = lab.enis().into_iter().filter(|eni| eni.kind.starts_with("efa")).collect();
        assert_eq!(efas.len() as u64, self.cards - u64::from(!self.efa_on_card_0));
        let at_boot = link_setup(&lab, &efas);

        let pod_enis_per_card = self.pod_enis_per_card(layout);
        let capacity = pod_enis_per_card.values().sum::<u64>() * self.pod_addresses_per_eni;
        lab.start_agent(&["MINIMUM_IP_TARGET=2000"]);
        within(4 * wait_timeout(), &format!("{capacity} addresses are free"), || {
            lab.status()["addresses"]["free"] == capacity
        });
        let mut addresses_per_card = BTreeMap::new();
        for eni in lab.enis_in("subnet-pod") {
            *addresses_per_card.entry(eni.slot.unwrap().0).or_default() += eni.blocks().len() as u64;
        }
        assert_eq!(
            addresses_per_card,
            pod_enis_per_card.iter().map(|(card, enis)| (*card, enis * self.pod_addresses_per_eni)).collect()
        );
        let flags = format!("--instance-type {} --efa {} --custom-networking", self.name, layout.flag());
        let planned: Value =
            serde_json::from_str(&lab.node().run(&format!("eniac plan --json {flags}"))).unwrap();
        assert_eq!(planned["pod_addresses"], capacity / self.pod_addresses_per_eni * POD_ADDRESSES_PER_ENI);

        // To save time, only one layout gets a pod on every card.
        let mut cards: Vec<_> = pod_enis_per_card.into_keys().collect();
        if layout != Layout::Current {
            cards.drain(1..cards.len() - 1);
        }
        assert_pods_work_on(&lab, &cards);
        assert_untouched(&lab, &efas);
        assert_eq!(link_setup(&lab, &efas), at_boot);
    }
}

fn assert_pods_work_on(lab: &Lab, cards: &[u64]) {
    let add =
        |card| lab.try_add_pod(&format!("pod{card}"), &["--annotation", &format!("eniac.io/card={card}")]);
    let (pods, enis): (Vec<_>, _) = (cards.iter().map(|card| add(card).unwrap()).collect(), lab.enis());
    for (pod, card) in pods.iter().zip(cards) {
        assert_eq!(enis.iter().find(|eni| eni.holds(pod.address)).unwrap().slot.unwrap().0, *card);
    }
    lab.assert_pods_work(&pods);
}

/// The state, MTU, addresses and routes that the node's OS has given the links of EFAs other than the primary.
fn link_setup(lab: &Lab, efas: &[Eni]) -> String {
    let with_links = efas.iter().filter(|efa| efa.kind == "efa" && efa.slot != Some((0, 0)));
    let links: Vec<_> = with_links.map(|efa| efa.link.as_str()).collect();
    lab.node().run(&format!(
        "for it in {}; do cat /sys/class/net/$it/flags /sys/class/net/$it/mtu; ip -4 -o address show $it; \
         ip -4 route show table all dev $it; done",
        links.join(" ")
    ))
}

/// Asserts that no EFA was changed. The exception is the primary ENI, which may be an EFA too: whatever its type, it
/// gets the cluster's tags and the datapath.
fn assert_untouched(lab: &Lab, efas: &[Eni]) {
    let state = lab.state();
    let enis = lab.enis();
    assert_eq!(state["calls"]["DetachNetworkInterface"], Value::Null);
    // On a busy machine a call can time out, and is then repeated. The repeat is refused if the first call took effect.
    let has_unanswered_assignment =
        lab.log().lines().any(|line| line.contains("could not assign") && line.contains("NoAnswer"));
    let is_of_a_repeat = |code: &String| {
        code == "InvalidNetworkInterface.InUse"
            || (has_unanswered_assignment && code == "PrivateIpAddressLimitExceeded")
    };
    let refusals = state["refusals"].as_object().unwrap();
    assert!(refusals.keys().all(is_of_a_repeat), "{refusals:?}");
    let requests = fs::read_to_string(format!("/run/eniac-sim/{}/server.log", lab.name)).unwrap();
    let changes: Vec<_> = requests.lines().filter(|line| !line.contains("Action=Describe")).collect();
    for efa in efas {
        let mut now = enis.iter().find(|eni| eni.id == efa.id).unwrap().json.clone();
        if efa.slot == Some((0, 0)) {
            now["tags"] = efa.json["tags"].clone();
        } else {
            assert_eq!(changes.iter().find(|request| request.contains(&efa.id)), None);
        }
        assert_eq!(now, efa.json);
    }
}

#[test]
fn a_p4d_fills_around_its_efas() {
    Shape::new("p4d.24xlarge", 4, 15).fill_in(ALL);
}

#[test]
fn a_p5_fills_around_its_efas() {
    Shape { pod_addresses_per_eni: POD_ADDRESSES_PER_ENI, ..Shape::new("p5.48xlarge", 32, 2) }.fill_in(ALL);
}

#[test]
fn a_p5en_fills_around_its_efas() {
    Shape::new("p5en.48xlarge", 16, 4).fill_in(ALL);
}

#[test]
fn a_p6_b200_fills_around_its_efas() {
    Shape::new("p6-b200.48xlarge", 8, 4).fill_in(ALL);
}

/// The other two layouts need an EFA on card 0.
#[test]
fn a_p6_b300_fills_around_its_efas() {
    let shape = Shape { efa_on_card_0: false, ..Shape::new("p6-b300.48xlarge", 17, 4) };
    shape.fill_in(&[Layout::Current, Layout::CurrentWithEnas]);
}

#[test]
fn a_trn1_fills_around_its_efas() {
    Shape::new("trn1.32xlarge", 8, 5).fill_in(ALL);
}

#[test]
fn a_trn2_fills_around_its_efas() {
    Shape::new("trn2.48xlarge", 16, 2).fill_in(ALL);
}
