//! Churns pods on a simulated p5 while everything around them fails, for `cargo xtask chaos`. It checks real packets,
//! the kernel and the simulator, and reads only the agent's log. Needs root, and prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

mod churn;
mod faults;
#[path = "../shared/interrupt.rs"]
mod interrupt;
mod leaks;
mod policy;
mod run;

use std::thread;
use std::time::Duration;

use eniac_e2e::Plan;
use eniac_e2e::teams::Team;
use fastrand::Rng;

use crate::policy::Policies;
use crate::run::Run;

/// The number of threads that start and stop pods.
const CHURNERS: usize = 4;
const LONG_LIVED_PODS: usize = 4;
const SPARE_ADDRESSES: usize = 4;
/// Each thread starts most of its pods in the default pool, and the others in these teams' pools.
const TEAMS: [Team; 3] = [Team(1), Team(2), Team(3)];

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, seed, minutes] = &arguments[..] else { panic!("run `cargo xtask chaos`") };
    let seed = seed.parse().unwrap();
    let minutes = minutes.parse::<f64>().unwrap();
    interrupt::defer();

    let plan = Plan::new("p5-card0-full").env("IP_COOLDOWN_PERIOD=2");
    let plan = TEAMS.into_iter().fold(plan, |plan, team| plan.team(team, ""));
    let lab = plan.env(&format!("WARM_IP_TARGET={SPARE_ADDRESSES}")).up_without_agent();
    TEAMS.into_iter().for_each(|team| lab.write_team(team));
    faults::give_small_disk(&lab);
    // The seed fixes each thread's choices, but not how the threads interleave.
    let mut rng = Rng::with_seed(seed);
    let policies = Policies::new(&lab, &TEAMS);
    policies.change(&mut rng);
    lab.start_agent(&[]);
    let run = Run::new(lab, Duration::from_secs_f64(60.0 * minutes));

    let long_lived = churn::start_long_lived(&run, LONG_LIVED_PODS, TEAMS[0]);
    thread::scope(|scope| {
        let run = &run;
        scope.spawn(move || churn::keep_busy(run, long_lived));
        let mut policy_rng = rng.fork();
        scope.spawn(move || policies.keep_changing(run, &mut policy_rng));
        for number in 0..CHURNERS {
            let rng = rng.fork();
            scope.spawn(move || churn::churn(run, number, &TEAMS, rng));
        }
        for inject_fault in [faults::kill_agent, faults::inject_cloud_fault, faults::inject_node_fault] {
            let mut rng = rng.fork();
            scope.spawn(move || {
                while run.is_running() {
                    inject_fault(run, &mut rng);
                }
            });
        }
    });

    run.receivers.check(&run);
    eprintln!("    Waiting for all addresses and ENIs to be released");
    for leak in leaks::await_cleanup(&run.lab, SPARE_ADDRESSES, &TEAMS) {
        run.fail("leaks", &leak);
    }
    // Nothing in the run breaks an EFA or an ENI, so the agent must never have reported a fault of one.
    for line in run.lab.log().lines().filter(|line| line.contains("reporting a fault")) {
        run.fail("false_faults", line);
    }
    let mut figures = run.figures();
    figures["seed"] = seed.into();
    figures["minutes"] = minutes.into();
    println!("{figures}");
}
