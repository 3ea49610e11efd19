//! Seeded schedules of panics, hangs, joins, rollbacks and resumes.
//!
//! One thread drives every worker on a manual clock, so a seed names a schedule exactly.

use std::collections::BTreeMap;

use fastrand::Rng;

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
    time: ManualClock,
    folder: tempfile::TempDir,
    actors: Vec<Actor>,
}

impl Schedule {
    fn start(&mut self) -> Pod {
        let Self { rng, run, .. } = self;
        let workers = rng.usize(1..=5);
        let shards = run.shards(workers).balance(rng.bool()).clock(self.time.clock());
        let mut pod = Pod::builder(&run.store(), shards).mode(self.mode).sweep_interval(None);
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
                self.run.fill(&mut lease);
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
            5 => ("hardware", &|_, pod| _ = pod.fail(rank, FailureKind::Hardware, "")),
            6 => ("rollback", &|_, pod| _ = pod.fail(rank, FailureKind::Memory, "")),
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

#[test]
fn every_sample_counts_once_and_sync_always_gives_the_same_bits() {
    let mut faults = BTreeMap::new();
    for seed in 0..SCHEDULES {
        let mut rng = Rng::with_seed(seed);
        let run = Run { samples: rng.usize(20..60), batch_size: rng.usize(1..4), epochs: 2 };
        let size = rng.usize(1..=5);
        let others =
            [Mode::quorum(size), Mode::bulk(size), Mode::asynchronous(), Mode::stale(size)];
        let mode = if seed % 2 == 0 { Mode::sync(size) } else { others[seed as usize / 2 % 4] };
        println!("seed {seed}: {mode:?}, {run:?}");

        let (time, folder) = (ManualClock::new(), tempfile::tempdir().unwrap());
        let pod = Schedule { rng, run, mode, time, folder, actors: Vec::new() }.play(&mut faults);
        assert_eq!(miscounted(&pod), [0; 0], "seed {seed}");
        let samples: u64 = pod.workers().iter().map(|worker| worker.shard.samples).sum();
        assert_eq!(samples, 2 * run.samples as u64, "seed {seed}");
        assert!(seed % 2 == 1 || bits(&pod) == run.reference(mode), "seed {seed}");
        let timeouts = pod.failures().into_iter().filter(|it| it.kind == FailureKind::Timeout);
        *faults.entry("hang that was timed out").or_default() += timeouts.count();
    }
    assert!(faults.len() == 11 && faults.values().all(|&count| count >= 20), "{faults:?}");
}
