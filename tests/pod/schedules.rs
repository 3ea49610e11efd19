//! Seeded schedules of panics, hangs, joins, rollbacks and resumes.
//!
//! One thread drives every worker on a manual clock, so a seed names a schedule exactly.

use std::collections::BTreeMap;

use fastrand::Rng;
use paceline::shards::WorkerStatus;

use super::model::Model;
use super::*;

/// Half are in `sync`, and the rest are spread over the other modes.
const SCHEDULES: u64 = 400;

type Fault<'a> = &'a dyn Fn(&mut Schedule, &mut Pod);

struct Actor {
    lease: Option<Lease>,
    worker: Worker,
    /// It does nothing until this round.
    hangs_until: usize,
}

struct Schedule {
    rng: Rng,
    run: Run,
    mode: Mode,
    /// The whole model, with its hook's cadence, or `None` for gradients alone.
    model: Option<(Model, Every)>,
    time: ManualClock,
    folder: tempfile::TempDir,
    actors: Vec<Actor>,
}

impl Schedule {
    fn start(&mut self) -> Pod {
        let Self { rng, run, .. } = self;
        let workers = rng.usize(1..=5);
        let shards = run.shards(workers).balance(rng.bool()).clock(self.time.clock());
        let pod = match &mut self.model {
            Some((model, every)) => {
                *model = model.restart();
                model.pod(shards, *every)
            }
            None => Pod::builder(&run.store(), shards),
        };
        let mut pod = pod.mode(self.mode).sweep_interval(None);
        for kind in [FailureKind::Hardware, FailureKind::Software, FailureKind::Timeout] {
            let choices = [Recovery::Restart, Recovery::Reassign, Recovery::Spare];
            pod = pod.recovery(kind, rng.choice(choices).unwrap());
        }
        let pod = pod.recovery(FailureKind::Memory, Recovery::Rollback).spares(2);
        let pod = pod.failure_limit(usize::MAX).recovery_timeout(Duration::MAX);
        let pod = pod.checkpoints(Folder::new(self.folder.path()).keep(1)).build().unwrap();
        self.actors.clear();
        (0..workers).for_each(|rank| self.join(&pod, rank));
        pod
    }

    fn join(&mut self, pod: &Pod, rank: usize) {
        let actor = |worker| Actor { lease: None, worker, hangs_until: 0 };
        self.actors.extend(pod.join(rank).map(actor));
    }

    /// One worker takes or commits. One that has been dismissed goes.
    fn act(&mut self, at: usize) {
        let Actor { lease, worker, .. } = &mut self.actors[at];
        let result = match lease.take() {
            Some(mut lease) => {
                match &self.model {
                    Some((model, _)) => model.fill(&mut lease).unwrap(),
                    None => self.run.fill(&mut lease),
                }
                worker.commit(lease).map(drop)
            }
            None => worker.try_take().map(|taken| _ = taken.map(|taken| *lease = taken)),
        };
        if result.is_err() {
            assert!(matches!(cause(result), PodError::Dismissed { .. }));
            self.actors.swap_remove(at);
        }
    }

    /// Brings about one fault, and names it.
    fn fault(&mut self, pod: &mut Pod, at: usize, round: usize) -> &'static str {
        let rank = self.actors[at].worker.rank();
        let (name, fault): (_, Fault) = match self.rng.usize(..10) {
            0 => ("panic", &|this, _| panic_with(this.actors.swap_remove(at))),
            1 => ("hang", &|this, _| this.actors[at].hangs_until = round + this.rng.usize(20..300)),
            2 => ("join", &|this, pod| this.join(pod, round % 12)),
            3 => ("leave", &|this, _| drop(this.actors.swap_remove(at))),
            4 => ("dropped lease", &|this, _| this.actors[at].lease = None),
            5 => ("hardware", &|_, pod| fail(pod, rank, FailureKind::Hardware)),
            6 => ("rollback", &|_, pod| fail(pod, rank, FailureKind::Memory)),
            7 => ("save", &|_, pod| _ = pod.save().unwrap()),
            8 => ("crash and resume", &|this, pod| *pod = this.start()),
            _ => ("stop and resume", &|this, pod| {
                pod.stop();
                this.actors.clear();
                pod.shutdown().unwrap();
                *pod = this.start();
            }),
        };
        fault(self, pod);
        name
    }

    fn play(&mut self, faults: &mut BTreeMap<&'static str, usize>) -> Pod {
        let (mut pod, mut faults_left) = (self.start(), 12);
        for round in 0..20_000 {
            if pod.batches_done() == pod.batches() {
                return pod;
            }
            self.time.advance(SECOND / 4);
            if round % 8 == 0 {
                pod.sweep();
                pod.vacancies().into_iter().for_each(|rank| self.join(&pod, rank));
            }
            if self.actors.is_empty() {
                self.join(&pod, 0);
            }
            let at = self.rng.usize(..self.actors.len());
            if faults_left > 0 && self.rng.usize(..8) == 0 {
                faults_left -= 1;
                *faults.entry(self.fault(&mut pod, at, round)).or_default() += 1;
            } else if self.actors[at].hangs_until <= round {
                self.act(at);
            }
        }
        panic!("the run is stuck at {:?}", pod.workers());
    }
}

fn draw(seed: u64, samples: std::ops::Range<usize>, epochs: usize) -> (Rng, Run, Mode) {
    let mut rng = Rng::with_seed(seed);
    let run = Run { samples: rng.usize(samples), batch_size: rng.usize(1..4), epochs };
    let size = rng.usize(1..=5);
    let others = [Mode::quorum(size), Mode::bulk(size), Mode::asynchronous(), Mode::stale(size)];
    let mode =
        if seed.is_multiple_of(2) { Mode::sync(size) } else { others[seed as usize / 2 % 4] };
    println!("seed {seed}: {mode:?}, {run:?}");
    (rng, run, mode)
}

/// Reports a failure, which is refused only for a worker that has gone already.
fn fail(pod: &Pod, rank: usize, kind: FailureKind) {
    let mut shards = pod.workers().into_iter().map(|worker| worker.shard);
    let was_active = shards.any(|it| it.rank == rank && it.status == WorkerStatus::Active);
    let reported = pod.fail(rank, kind, "");
    if was_active {
        reported.unwrap();
    } else if reported.is_err() {
        assert!(matches!(cause(reported), PodError::UnknownWorker { .. }));
    }
}

#[test]
fn every_sample_counts_once_and_sync_always_gives_the_same_bits() {
    let mut faults = BTreeMap::new();
    for seed in 0..SCHEDULES {
        let (rng, run, mode) = draw(seed, 20..60, 2);
        let (time, folder) = (ManualClock::new(), tempfile::tempdir().unwrap());
        let (model, actors) = (None, Vec::new());
        let pod = Schedule { rng, run, mode, model, time, folder, actors }.play(&mut faults);
        assert_eq!(miscounted(&pod), [0; 0], "seed {seed}");
        let samples: u64 = pod.workers().iter().map(|worker| worker.shard.samples).sum();
        assert_eq!(samples, 2 * run.samples as u64, "seed {seed}");
        assert!(seed % 2 == 1 || bits(&pod) == run.reference(mode), "seed {seed}");
        let timeouts = pod.failures().into_iter().filter(|it| it.kind == FailureKind::Timeout);
        *faults.entry("hang that was timed out").or_default() += timeouts.count();
    }
    assert!(faults.len() == 11 && faults.values().all(|&count| count >= 20), "{faults:?}");
}

#[test]
fn so_it_does_with_an_unused_tensor_statistics_tables_and_a_rate_that_drops_on_a_plateau() {
    let (mut faults, mut plateaus) = (BTreeMap::new(), 0);
    for seed in 0..SCHEDULES / 2 {
        let (mut rng, run, mode) = draw(seed, 10..30, 4);
        let every = if rng.bool() { Every::Epoch } else { Every::Steps(rng.u64(2..8)) };
        let (time, folder) = (ManualClock::new(), tempfile::tempdir().unwrap());
        let (model, actors) = (Some((Model::new(run), every)), Vec::new());
        let mut schedule = Schedule { rng, run, mode, model, time, folder, actors };
        let pod = schedule.play(&mut faults);
        // The last hook runs in the take that finds nothing left.
        assert!(pod.join(99).unwrap().take().unwrap().is_none());

        let (model, _) = schedule.model.unwrap();
        model.check(&pod);
        let calm = Model::new(run);
        let reference = calm.pod(run.shards(1), every).mode(mode).build().unwrap();
        calm.train(&mut reference.join(0).unwrap()).unwrap();
        assert_eq!(*model.calls.lock().unwrap(), *calm.calls.lock().unwrap(), "seed {seed}");
        assert!(seed % 2 == 1 || model.checksum(&pod) == calm.checksum(&reference), "seed {seed}");
        plateaus += u64::from(model.store.learning_rate() < 0.05);
    }
    assert!(faults.len() == 10 && faults.values().all(|&count| count >= 20), "{faults:?}");
    assert!(plateaus > SCHEDULES / 4, "{plateaus}");
}
