//! Contenders take many short turns, so that a busy moment costs all of them the same.

use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::stopwatch;

use crate::case::{Case, LANES};
use crate::checks::{self, Tally};
use crate::contender::{Contender, Name};
use crate::flow::{Flow, Workload};
use crate::interrupt;

/// For one contender and case. Closed connections hold their ports and table entries for a minute or two.
const MOST_CONNECTIONS: usize = 50_000;
pub const MOST_ROUNDS: usize = MOST_CONNECTIONS / steps_per_turn(Workload::Connect);

#[derive(Clone, Copy)]
pub enum Length {
    Rounds(usize),
    Loop(Duration),
}

/// One figure for each round.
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

const fn steps_per_turn(workload: Workload) -> usize {
    lead_in(workload) + workload.steps_per_sample()
}

struct Runner<'a> {
    contender: &'a Contender,
    lanes: Vec<Flow<'a>>,
    label: String,
    series: Series,
}

impl<'a> Runner<'a> {
    fn new(contender: &'a Contender, workload: Workload, case: Case) -> Self {
        let (name, label) = (contender.name, format!("{workload} of {} in case {case}", contender.name));
        let open = |lane| {
            Flow::open(workload, contender.path(case, lane))
                .unwrap_or_else(|error| panic!("{label}: {error}"))
        };
        let lanes = (0..LANES).map(open).collect();
        Self { contender, lanes, label, series: Series { name, workload, case, samples: Vec::new() } }
    }

    fn run(&mut self, lane: usize, steps: usize) {
        self.lanes[lane].run(steps).unwrap_or_else(|error| panic!("{}: {error}", self.label));
    }

    fn touch_lanes(&mut self) {
        self.lanes[0].enter();
        (0..self.lanes.len()).for_each(|lane| self.run(lane, 1));
    }

    fn check_path(&mut self) {
        const STEPS: usize = 100;
        let (label, far, port) = (self.label.clone(), &self.contender.far, self.lanes[0].path.far_port);
        self.lanes[0].enter();
        checks::assert_leaves_by(&label, far, port, STEPS as u64, || self.run(0, STEPS));
        checks::assert_clock_sees_all(&label, || self.run(0, 10));
    }

    fn take_turn(&mut self) {
        let (workload, lane) = (self.series.workload, self.series.samples.len() % self.lanes.len());
        let steps = workload.steps_per_sample();
        self.lanes[lane].enter();
        self.run(lane, lead_in(workload));
        let time = stopwatch::cpu_time(|| self.run(lane, steps));
        self.series.samples.push(workload.figure(time.as_secs_f64() / steps as f64));
    }
}

pub fn measure(contenders: &[Contender], workload: Workload, cases: &[Case], length: Length) -> Vec<Series> {
    let runners_of = |case: &Case| {
        let able = contenders.iter().filter(|contender| contender.name.has(*case));
        able.map(|contender| Runner::new(contender, workload, *case)).collect()
    };
    let mut by_case: Vec<Vec<_>> = cases.iter().map(runners_of).collect();
    warm(&mut by_case, workload);
    for turn in 0..by_case.len() {
        by_case[turn].iter_mut().for_each(Runner::check_path);
        // The checks take long enough for idle UDP flows to count as new.
        by_case.iter_mut().flatten().for_each(Runner::touch_lanes);
    }

    let tallies: Vec<_> = contenders.iter().filter_map(Tally::of).collect();
    match length {
        Length::Rounds(rounds) => (0..rounds).for_each(|round| play(&mut by_case, round)),
        Length::Loop(period) => keep_busy(&mut by_case[0][0], period),
    }
    tallies.iter().for_each(|tally| tally.assert_hits(workload));
    by_case.into_iter().flatten().map(|runner| runner.series).collect()
}

/// Until the flows are old enough for the cache.
fn warm(by_case: &mut [Vec<Runner>], workload: Workload) {
    let period = Duration::from_secs(match workload {
        Workload::Request | Workload::Bulk => 2,
        Workload::Udp => 4,
        Workload::Connect => 0,
    });
    let start = Instant::now();
    while start.elapsed() < period {
        interrupt::check();
        by_case.iter_mut().flatten().for_each(Runner::touch_lanes);
        sleep(Duration::from_millis(50));
    }
}

/// The order rotates, and turns round after each full rotation, so that none always follows the same other.
fn play(by_case: &mut [Vec<Runner>], round: usize) {
    interrupt::check();
    for runners in by_case {
        let count = runners.len();
        for turn in 0..count {
            let place = (round + turn) % count;
            runners[if (round / count).is_multiple_of(2) { place } else { count - 1 - place }].take_turn();
        }
    }
}

fn keep_busy(runner: &mut Runner, period: Duration) {
    let thread = nix::unistd::gettid();
    eprintln!("      Looping: perf record -g -t {thread}, or the thread named {}", stopwatch::THREAD);
    let start = Instant::now();
    while start.elapsed() < period {
        interrupt::check();
        runner.take_turn();
        if !runner.series.workload.is_long_lived() && runner.series.samples.len() == MOST_ROUNDS {
            return eprintln!("      Stopped at {MOST_CONNECTIONS} connections, before ports run short");
        }
    }
}
