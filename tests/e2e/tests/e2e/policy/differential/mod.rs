//! Compares the compiled programs with a direct reading of the API, over seeded random pods, labels and policies.
//!
//! `ENIAC_POLICY_SEED` chooses other clusters, and `ENIAC_POLICY_CLUSTERS` how many are tried.

mod api;
mod generate;

use std::net::{IpAddr, SocketAddr};

use eniac_e2e::wire::{Packet, SCTP, SYN};
use eniac_e2e::{Lab, Pod};
use fastrand::Rng;

use self::api::{Attempt, Cluster};
use self::generate::{NAMESPACES, PORTS, REMOTE_ADDRESSES};
use crate::datapath::Testbed;
use crate::ipv6::dual_stack;
use crate::packets::program::{Link, Program, Verdict};

const LOCAL_PODS: usize = 4;
const ATTEMPTS_PER_CLUSTER: usize = 600;

struct Node {
    /// Each local pod's two addresses, and its veth.
    pods: Vec<([IpAddr; 2], Link)>,
    eni: Link,
    to_pod: Program,
    to_eni: Program,
}

impl Node {
    fn new(lab: &Lab, pods: &[Pod]) -> Self {
        let node = lab.node();
        let describe =
            |pod: &Pod| ([pod.address.into(), pod.ipv6().address().into()], Link::of(&node, &pod.veth));
        Self {
            pods: pods.iter().map(describe).collect(),
            eni: Link::of(&node, &lab.primary().link),
            to_pod: Program::pinned(&node, "to_pod"),
            to_eni: Program::pinned(&node, "to_eni"),
        }
    }

    fn veth_of(&self, address: IpAddr) -> Option<Link> {
        self.pods.iter().find(|(addresses, _)| addresses.contains(&address)).map(|(_, veth)| *veth)
    }

    /// Runs the connection's first packet through the program of the link by which it leaves the node.
    fn allows(&self, attempt: &Attempt, client_port: u16) -> bool {
        let Attempt { client, server, .. } = *attempt;
        let [from, to] = [SocketAddr::new(client, client_port), SocketAddr::new(server, attempt.port)];
        let packet = match attempt.protocol {
            "TCP" => Packet::tcp(from, to, SYN, 1),
            "UDP" => Packet::udp(from, to, b"ping"),
            // The common header and an INIT chunk.
            _ => {
                let words = [client_port, attempt.port, 0, 0, 0, 0, 0x0100, 20, 0, 1, 1, 0, 1, 1, 0, 1];
                Packet::ip(client, server, SCTP, &words.map(u16::to_be_bytes).concat())
            }
        };
        let ethertype: u16 = if client.is_ipv6() { 0x86dd } else { 0x0800 };
        let frame = [&[2; 6][..], &self.eni.mac, &ethertype.to_be_bytes(), &packet.0].concat();
        let (program, exit) =
            self.veth_of(server).map_or((&self.to_eni, self.eni), |veth| (&self.to_pod, veth));
        program.run_forwarded(self.veth_of(client).unwrap_or(self.eni), exit, &frame) != Verdict::Drop
    }

    fn random_attempt(&self, rng: &mut Rng) -> Attempt {
        let family = rng.usize(..2);
        let local = rng.choice(&self.pods).unwrap().0[family];
        let other = match rng.u8(..3) {
            0 => rng.choice(&self.pods).unwrap().0[family],
            _ => rng.choice(&REMOTE_ADDRESSES).unwrap()[family].parse().unwrap(),
        };
        let (client, server) = if rng.bool() { (local, other) } else { (other, local) };
        let port = rng.choice(PORTS).unwrap() + rng.choice([0, 0, 0, 1]).unwrap();
        Attempt { client, server, protocol: rng.choice(["TCP", "UDP", "SCTP"]).unwrap(), port }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn the_programs_decide_as_the_api_says() {
    let lab = dual_stack(Testbed::plan()).up();
    let add = |number: usize| {
        lab.try_add_pod(&format!("local{number}"), &["--namespace", NAMESPACES[number % 2]]).unwrap()
    };
    let pods: Vec<_> = (0..LOCAL_PODS).map(add).collect();
    for pod in &pods {
        std::fs::remove_file(lab.path("manifests").join(format!("pod-{}.yaml", pod.name))).unwrap();
    }
    let node = Node::new(&lab, &pods);
    let local_addresses: Vec<_> = node.pods.iter().map(|(addresses, _)| *addresses).collect();

    let first_seed = setting("ENIAC_POLICY_SEED", 1);
    let mut client_ports = (1024..=u16::MAX).cycle();
    let mut counts = [0, 0];
    for seed in first_seed..first_seed + setting("ENIAC_POLICY_CLUSTERS", 30) {
        let mut rng = Rng::with_seed(seed);
        let objects = generate::objects(&mut rng, &local_addresses);
        lab.apply_policies(&objects);
        let cluster = Cluster { objects: &objects, node: "node1" };
        lab.node().enter(|| {
            for client_port in client_ports.by_ref().take(ATTEMPTS_PER_CLUSTER) {
                let attempt = node.random_attempt(&mut rng);
                let expected = cluster.allows(&attempt);
                let objects = serde_json::json!(objects);
                assert_eq!(
                    node.allows(&attempt, client_port),
                    expected,
                    "seed {seed}: {attempt:?} in {objects}"
                );
                counts[usize::from(expected)] += 1;
            }
        });
    }
    println!("{} attempts were denied, and {} allowed", counts[0], counts[1]);
    assert!(
        counts.iter().all(|count| 5 * count > counts[0] + counts[1]),
        "the attempts are one-sided: {counts:?}"
    );
    assert_eq!(lab.status()["notices"], serde_json::json!([]));
}
