//! Many translated connections at once.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, mpsc};

use eniac_e2e::{Connection, Lab, eventually, own_descriptors, patience};

const PODS: usize = 10;
const EACH: usize = 5000;

#[test]
fn fifty_thousand_connections_to_one_destination_all_answer() {
    let lab = Lab::up("p5-card0-full");
    let (pods, internet) = (lab.add_pods(0..PODS), lab.host("internet"));
    lab.node().run("iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP");
    let (listener, target) = (Mutex::new(internet.listen(443)), internet.at(443));
    let descriptor = listener.lock().unwrap().as_raw_fd() as u32;

    let (opened, all_opened) = mpsc::channel();
    let gate = std::sync::RwLock::new(());
    std::thread::scope(|scope| {
        let closed_gate = gate.write().unwrap();
        for pod in &pods {
            let (opened, listener, gate) = (opened.clone(), &listener, &gate);
            scope.spawn(move || {
                own_descriptors(descriptor);
                pod.join();
                let open = |_| {
                    // One at a time, so that each accept is of this thread's own connection.
                    let listener = listener.lock().unwrap();
                    let client = TcpStream::connect_timeout(&target.into(), patience()).unwrap();
                    client.set_read_timeout(Some(patience())).unwrap();
                    Connection::accept(client, &listener)
                };
                let mut connections: Vec<_> = (0..EACH).map(open).collect();
                opened
                    .send(connections.iter().map(|connection| connection.seen).collect::<Vec<_>>())
                    .unwrap();
                drop(opened);
                drop(gate.read());
                connections.iter_mut().for_each(Connection::exchange);
            });
        }
        drop(opened);
        let seen: BTreeSet<_> = all_opened.iter().flatten().collect();
        assert_eq!(seen.len(), PODS * EACH);
        let node = lab.node().address();
        assert!(seen.iter().all(|client| *client.ip() == node));
        eventually("the agent has counted them", || lab.status()["nat"]["pod_flows"] == PODS * EACH);
        drop(closed_gate);
    });
    assert!(lab.status()["drops"].as_object().unwrap().values().all(|count| count == 0));
    lab.assert_vpc_dropped_nothing();
}
