//! Four devices of speeds 1:2:4:8 in simulated time, each running its jobs one after another.
//!
//! Jobs arrive at random, at 60% of what the devices can do together. A third of the way in the
//! fastest falls to half its speed, and at two thirds the one of speed 2 dies, which leaves the
//! rest fully loaded. Sizes vary a hundredfold, one kind costs three times as much for its size as
//! the other, and every time is off by up to 10%.

use std::collections::VecDeque;
use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::scheduler::{Assignment, DeviceSpec, Fleet, Job, JobKind, Policy, Scheduler};

const JOBS: usize = 3_000;
/// In billions of operations a second.
const SPEEDS: [f64; 4] = [1.0, 2.0, 4.0, 8.0];
const OFFERED_LOAD: f64 = 9.0;

/// Every preset, with predictive last.
pub fn presets() -> [Policy; 7] {
    [
        Policy::round_robin(),
        Policy::weighted_round_robin(),
        Policy::least_loaded(),
        Policy::weighted_score(),
        Policy::fastest_lately(),
        Policy::adaptive(),
        Policy::predictive(),
    ]
}

/// In seconds; the quantiles are of the time from a job's arrival to its finish.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub makespan: f64,
    pub lower_bound: f64,
    pub p50: f64,
    pub p99: f64,
}

/// The mean outcome of `policy` over the seeds from 0 to 9.
pub fn mean_outcome(policy: &Policy) -> paceline::Result<Outcome> {
    let mut mean = Outcome::default();
    for seed in 0..10 {
        let outcome = run(policy.clone(), &Workload::new(seed))?;
        mean.makespan += outcome.makespan / 10.0;
        mean.lower_bound += outcome.lower_bound / 10.0;
        mean.p50 += outcome.p50 / 10.0;
        mean.p99 += outcome.p99 / 10.0;
    }
    Ok(mean)
}

#[derive(Clone, Copy)]
struct Task {
    arrival: f64,
    /// The seconds that it really takes at speed 1. The scheduler is not told.
    work: f64,
}

struct Workload {
    jobs: Vec<Job<Task>>,
    /// When a device changes its speed: the time, the device, the new speed.
    changes: [(f64, usize, f64); 2],
}

impl Workload {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut draw = || {
            let size = 1e6 * 100_f64.powf(random.f64());
            let (kind, cost) =
                [(JobKind::MatrixProduct, 1.0), (JobKind::Reduction, 3.0)][random.usize(..2)];
            let gap = -(1.0 - random.f64()).ln();
            (kind, size, size * 1e-9 * cost * (0.9 + 0.2 * random.f64()), gap)
        };
        let draws: Vec<_> = (0..JOBS).map(|_| draw()).collect();
        let span = draws.iter().map(|it| it.2).sum::<f64>() / OFFERED_LOAD;
        let mut arrival = 0.0;
        let jobs = draws.into_iter().map(|(kind, size, work, gap)| {
            arrival += gap * span / JOBS as f64;
            Job::new(Task { arrival, work }).kind(kind).size(size as u64)
        });
        Self { jobs: jobs.collect(), changes: [(span / 3.0, 3, 4.0), (span * 2.0 / 3.0, 1, 0.0)] }
    }

    /// The makespan if every job could be spread over all the devices at once.
    fn lower_bound(&self) -> f64 {
        let (mut now, mut speeds) = (0.0_f64, SPEEDS);
        let mut changes = self.changes.iter().peekable();
        for &Task { arrival, mut work } in self.jobs.iter().map(Job::payload) {
            now = now.max(arrival);
            let total = |speeds: [f64; 4]| speeds.iter().sum::<f64>();
            while let Some(&(time, device, speed)) =
                changes.next_if(|change| change.0 < now + work / total(speeds))
            {
                work -= (time - now).max(0.0) * total(speeds);
                (now, speeds[device]) = (now.max(time), speed);
            }
            now += work / total(speeds);
        }
        now
    }
}

/// A simulated device: its jobs in order, and the work left of the first.
struct Machine {
    speed: f64,
    jobs: VecDeque<Assignment<Task>>,
    left: f64,
}

impl Machine {
    fn start_first(&mut self) {
        if let Some(first) = self.jobs.front_mut() {
            first.start();
            self.left = first.job().payload().work;
        }
    }
}

enum Step {
    Arrival,
    Change,
    Finish(usize),
}

fn run(policy: Policy, workload: &Workload) -> paceline::Result<Outcome> {
    let time = ManualClock::new();
    let fleet = Fleet::builder().clock(time.clock()).policy(policy).build()?;
    let scheduler = Scheduler::builder(&fleet).capacity(JOBS).timeout(Duration::MAX).build()?;
    for (index, speed) in SPEEDS.into_iter().enumerate() {
        fleet.register(
            &index.to_string(),
            DeviceSpec::new().ops_per_second(speed * 1e9).weight(speed),
        )?;
    }
    let devices = fleet.devices();
    let mut machines = SPEEDS.map(|speed| Machine { speed, jobs: VecDeque::new(), left: 0.0 });
    let (mut jobs, mut changes) = (workload.jobs.iter().peekable(), &workload.changes[..]);
    let (mut now, mut latencies) = (0.0, Vec::new());

    loop {
        let busy = machines.iter().enumerate().filter(|(_, it)| !it.jobs.is_empty());
        let steps = busy
            .map(|(index, it)| (now + it.left / it.speed, Step::Finish(index)))
            .chain(jobs.peek().map(|job| (job.payload().arrival, Step::Arrival)))
            .chain(changes.first().map(|change| (change.0, Step::Change)));
        let Some((then, step)) = steps.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
        let passed = (then - now).max(0.0);
        machines.iter_mut().for_each(|it| it.left -= passed * it.speed);
        time.advance(Duration::from_secs_f64(passed));
        now += passed;

        match step {
            Step::Arrival => {
                if let Some(job) = jobs.next() {
                    scheduler.submit(job.clone())?;
                }
            }
            Step::Change => {
                let (_, device, speed) = changes[0];
                changes = &changes[1..];
                machines[device].speed = speed;
                if speed == 0.0 {
                    fleet.remove(devices[device].name());
                    scheduler.sweep();
                    machines[device].jobs.clear();
                }
            }
            Step::Finish(device) => {
                let done = machines[device].jobs.pop_front().expect("it was busy");
                latencies.push(now - done.job().payload().arrival);
                assert!(done.finish());
                machines[device].start_first();
            }
        }
        while let Some(assignment) = scheduler.try_take() {
            let index =
                devices.iter().position(|it| it == assignment.device()).expect("one of ours");
            machines[index].jobs.push_back(assignment);
            if machines[index].jobs.len() == 1 {
                machines[index].start_first();
            }
        }
    }
    assert_eq!(latencies.len(), JOBS);
    latencies.sort_by(f64::total_cmp);
    let [p50, p99] = [50, 99].map(|percent| latencies[JOBS * percent / 100 - 1]);
    Ok(Outcome { makespan: now, lower_bound: workload.lower_bound(), p50, p99 })
}
