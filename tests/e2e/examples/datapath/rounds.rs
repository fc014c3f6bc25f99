//! Takes the measurements in *rounds*. A round takes one short sample of each contender (a setup under comparison) in
//! each case (a kind of destination). The contenders alternate, so that a busy machine slows all of them equally.

use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::stopwatch;

use crate::case::{Case, PORTS_PER_CASE};
use crate::checks::{self, Tally};
use crate::contender::Contender;
use crate::flow::{Flow, Workload};
use crate::interrupt;
use crate::name::Name;

/// The most connections that one contender opens in one case. Closed connections hold their ports and table entries for
/// a minute or two.
const MAX_CONNECTIONS: usize = 50_000;
pub const MAX_ROUNDS: usize = MAX_CONNECTIONS / steps_per_round(Workload::Connect);

/// How long a measurement lasts.
#[derive(Clone, Copy)]
pub enum Length {
    Rounds(usize),
    /// Keeps one contender busy for this time, for a profiler.
    Loop(Duration),
}

/// The samples of one contender, workload and case, with one sample for each round.
pub struct Series {
    pub name: Name,
    pub workload: Workload,
    pub case: Case,
    pub samples: Vec<f64>,
}

/// Untimed steps before a sample. They fill the CPU's caches, and reopen TCP's window after its pause.
const fn lead_in(workload: Workload) -> usize {
    workload.steps_per_sample() / 4
}

const fn steps_per_round(workload: Workload) -> usize {
    lead_in(workload) + workload.steps_per_sample()
}

/// Drives the flows of one contender in one case, and collects their samples.
struct Runner<'a> {
    contender: &'a Contender,
    flows: Vec<Flow<'a>>,
    label: String,
    series: Series,
}

impl<'a> Runner<'a> {
    fn new(contender: &'a Contender, workload: Workload, case: Case) -> Self {
        let name = contender.name;
        let label = format!("{workload} of {} in case {case}", contender.name);
        let open = |port_index| {
            Flow::open(workload, contender.path(case, port_index))
                .unwrap_or_else(|error| panic!("{label}: {error}"))
        };
        let flows = (0..PORTS_PER_CASE).map(open).collect();
        Self { contender, flows, label, series: Series { name, workload, case, samples: Vec::new() } }
    }

    fn run(&mut self, port_index: usize, steps: usize) {
        self.flows[port_index].run(steps).unwrap_or_else(|error| panic!("{}: {error}", self.label));
    }

    /// Runs one step on each flow, so that no flow becomes idle.
    fn touch_flows(&mut self) {
        self.flows[0].enter();
        for port_index in 0..self.flows.len() {
            self.run(port_index, 1);
        }
    }

    fn check_path(&mut self) {
        const STEPS: usize = 100;
        let label = self.label.clone();
        let far = &self.contender.far;
        let port = self.flows[0].path.far_port;
        self.flows[0].enter();
        checks::assert_leaves_by(&label, far, port, STEPS as u64, || self.run(0, STEPS));
        checks::assert_clock_sees_all(&label, || self.run(0, 10));
    }

    fn take_sample(&mut self) {
        let workload = self.series.workload;
        let port_index = self.series.samples.len() % self.flows.len();
        let steps = workload.steps_per_sample();
        let other_index = (port_index + 1) % self.flows.len();
        let [flow, other] = self.flows.get_disjoint_mut([port_index, other_index]).unwrap();
        let run = |flow: &mut Flow, steps| {
            flow.run(steps).unwrap_or_else(|error| panic!("{}: {error}", self.label))
        };
        let mut measure = || {
            flow.enter();
            run(flow, lead_in(workload));
            stopwatch::cpu_time(|| run(flow, steps))
        };
        let time = if workload.is_parallel() {
            // A new thread starts in the namespace of the thread that creates it.
            other.enter();
            stopwatch::beside(|| run(other, 1), measure)
        } else {
            measure()
        };
        self.series.samples.push(workload.figure(time.as_secs_f64() / steps as f64));
    }
}

pub fn measure(contenders: &[Contender], workload: Workload, cases: &[Case], length: Length) -> Vec<Series> {
    let runners_of = |case: &Case| {
        let supported = contenders.iter().filter(|contender| contender.name.has(*case));
        supported.map(|contender| Runner::new(contender, workload, *case)).collect()
    };
    let mut by_case: Vec<Vec<_>> = cases.iter().map(runners_of).collect();
    warm(&mut by_case, workload);
    for index in 0..by_case.len() {
        by_case[index].iter_mut().for_each(Runner::check_path);
        // The checks take long enough for idle UDP flows to count as new.
        by_case.iter_mut().flatten().for_each(Runner::touch_flows);
    }

    let tallies: Vec<_> = contenders.iter().filter_map(Tally::of).collect();
    match length {
        Length::Rounds(rounds) => (0..rounds).for_each(|round| run_round(&mut by_case, round)),
        Length::Loop(period) => keep_busy(&mut by_case[0][0], period),
    }
    tallies.iter().for_each(|tally| tally.assert_hits(workload));
    by_case.into_iter().flatten().map(|runner| runner.series).collect()
}

/// Keeps the flows active until they are old enough to be cached.
fn warm(by_case: &mut [Vec<Runner>], workload: Workload) {
    let period = Duration::from_secs(match workload {
        Workload::Udp => 4,
        _ if workload.is_long_lived() => 2,
        _ => 0,
    });
    let start = Instant::now();
    while start.elapsed() < period {
        interrupt::check();
        by_case.iter_mut().flatten().for_each(Runner::touch_flows);
        sleep(Duration::from_millis(50));
    }
}

/// Runs one round. The order rotates, and reverses after each full rotation, so that no contender always follows the
/// same one.
fn run_round(by_case: &mut [Vec<Runner>], round: usize) {
    interrupt::check();
    for runners in by_case {
        let count = runners.len();
        for index in 0..count {
            let position = (round + index) % count;
            runners[if (round / count).is_multiple_of(2) { position } else { count - 1 - position }]
                .take_sample();
        }
    }
}

fn keep_busy(runner: &mut Runner, period: Duration) {
    let thread = nix::unistd::gettid();
    eprintln!("      Looping: perf record -g -t {thread}, or the thread named {}", stopwatch::THREAD);
    let start = Instant::now();
    while start.elapsed() < period {
        interrupt::check();
        runner.take_sample();
        if !runner.series.workload.is_long_lived() && runner.series.samples.len() == MAX_ROUNDS {
            return eprintln!("      Stopped at {MAX_CONNECTIONS} connections, before ports run short");
        }
    }
}
