//! Packets that reach the node together. A veth delivers one packet at a time, unless it is made to act like a NIC.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use eniac_e2e::wire::{ACK, RST, TCP};
use eniac_e2e::{UdpFlow, receive, wait_timeout};
use nix::sys::socket::{setsockopt, sockopt};

use super::crafted::{CraftedFlow, SERVER};
use super::{CacheTestbed, PAST_CACHE_EXPIRY};

impl CacheTestbed {
    /// Counts the packets that reached the pod through its veth, and not straight from the ENI.
    fn sent_through_veth(&self) -> u64 {
        let veth = &self.pod.veth;
        self.node.run(&format!("cat /sys/class/net/{veth}/statistics/tx_packets")).trim().parse().unwrap()
    }

    /// Makes the pod's ENI pass lists of packets to the stack, as a driver with GRO does.
    fn receive_in_lists(&self) {
        let link = self.lab.eni_of(self.pod.address).link;
        // After a packet, the link polls every 20 ms for some seconds, and packets queue up between polls.
        self.node.run(&format!(
            "ethtool -K {link} gro on; cd /sys/class/net/{link}
             echo 20000000 > gro_flush_timeout; echo 500 > napi_defer_hard_irqs"
        ));
        // A veth polls for packets only if its peer has TCP segmentation offload (TSO) off. `_vpc` is the simulator's
        // namespace, which holds the peers.
        let vpc = self.lab.host("_vpc");
        let ports = "for port in $(ip -o link show type veth | cut -d' ' -f2 | cut -d@ -f1); do ethtool -K $port tso off; done";
        assert!(
            vpc.enter(|| std::process::Command::new("sh").args(["-ec", ports]).output())
                .unwrap()
                .status
                .success()
        );
    }
}

/// Asserts that the next datagrams begin with `numbers`, in that order.
#[track_caller]
fn assert_arrive_in_order(socket: &UdpSocket, numbers: impl Iterator<Item = u32>) {
    for number in numbers {
        assert_eq!(receive(socket, wait_timeout()).unwrap().0[..4], number.to_be_bytes());
    }
}

#[test]
fn no_packet_overtakes_the_one_that_renews_the_cache_entry() {
    const BURST: u32 = 40;
    let testbed = CacheTestbed::new();
    // The sender's kernel then segments each burst itself, and the node receives the segments together.
    testbed.peer.run("ethtool -K eth0 tx-udp-segmentation off");
    let flow = UdpFlow::open(&testbed.peer, &testbed.pod);
    testbed.await_cached(|| flow.exchange(4));
    setsockopt(&flow.client.as_fd(), sockopt::UdpGsoSegment, &4).unwrap();
    let before = testbed.forwarded();
    let through_veth_before = testbed.sent_through_veth();
    let mut sent = 0;
    for pause in [Duration::from_millis(30), Duration::ZERO] {
        let until = Instant::now() + 2 * PAST_CACHE_EXPIRY;
        while Instant::now() < until {
            let numbers = sent..sent + BURST;
            flow.client.send(&numbers.clone().flat_map(u32::to_be_bytes).collect::<Vec<_>>()).unwrap();
            assert_arrive_in_order(&flow.server, numbers);
            sent += BURST;
            std::thread::sleep(pause);
        }
    }
    let misses = testbed.forwarded() - before;
    assert!(misses >= 2 && misses < u64::from(sent) / 2, "{misses} of {sent}");
    // A CPU that stalls within a burst looks like a pause, so no pause may send a packet straight into the pod.
    assert!(testbed.sent_through_veth() - through_veth_before >= u64::from(sent));
}

#[test]
fn no_packet_overtakes_a_larger_one_in_the_same_list() {
    let testbed = CacheTestbed::new();
    let flow = UdpFlow::open(&testbed.peer, &testbed.pod);
    testbed.await_cached(|| flow.exchange(4));
    testbed.receive_in_lists();
    flow.exchange(4);
    for round in 0..10u32 {
        for (number, bytes) in [(2 * round, 1000 + 10 * round as usize), (2 * round + 1, 0)] {
            flow.client.send(&[&number.to_be_bytes()[..], &vec![0; bytes]].concat()).unwrap();
        }
        assert_arrive_in_order(&flow.server, 2 * round..2 * round + 2);
    }
    assert_eq!(testbed.not_cached("other_packet"), 0);
}

#[test]
fn a_reset_is_seen_though_other_packets_follow_it_in_a_list() {
    let testbed = CacheTestbed::new();
    let mut flows = [20000, 20001]
        .map(|port| CraftedFlow::tcp((&testbed.pod, port), testbed.peer.at(443), &testbed.peer));
    testbed.await_cached(|| flows[0].exchange());
    testbed.receive_in_lists();
    flows[0].exchange();
    let packets = [flows[0].packet(SERVER, RST, &[]), flows[1].packet(SERVER, RST | ACK, &[])];
    let [client, server] = &mut flows[0].ends;
    packets.iter().for_each(|packet| server.wire.send(packet));
    packets.iter().for_each(|_| drop(client.wire.expect(TCP)));
    assert!(testbed.lab.map("flows").is_empty() && testbed.not_cached("other_packet") == 0);
}
