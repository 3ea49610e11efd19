//! Batches whose gradients the store cannot take.

use super::*;

/// The second is finite, and overflows Adam's second moment.
const POISONS: [f32; 2] = [f32::NAN, 3e38];

/// Trains with `poison` in the first `times` gradients of batch 4, and counts that batch's leases.
fn poisoned(run: Run, pod: &Pod, poison: f32, times: usize) -> (paceline::Result<()>, usize) {
    let (mut worker, mut attempts) = (pod.join(0).unwrap(), 0);
    let mut train = || {
        while let Some(mut lease) = worker.take()? {
            run.fill(&mut lease);
            if lease.batch().number() == 4 {
                attempts += 1;
                if attempts <= times {
                    lease.gradients_mut().get_mut("w")?[1] = poison;
                }
            }
            worker.commit(lease)?;
        }
        Ok(())
    };
    (train(), attempts)
}

#[test]
fn a_refusal_within_the_retries_leaves_no_trace() {
    let run = Run::singles(9);
    for (mode, poison) in all_modes().into_iter().flat_map(|mode| POISONS.map(|it| (mode, it))) {
        let pod = run.pod(mode, 1, &ManualClock::new()).build().unwrap();
        assert!(matches!(poisoned(run, &pod, poison, 2), (Ok(()), 3)), "{mode:?} {poison}");
        assert_eq!((bits(&pod), pod.skipped()), (run.reference(mode), vec![]), "{mode:?} {poison}");
    }
}

#[test]
fn a_batch_that_is_always_refused_is_skipped_alone_and_reported_after_a_resume_too() {
    let run = Run::singles(9);
    for (mode, poison) in all_modes().into_iter().flat_map(|mode| POISONS.map(|it| (mode, it))) {
        let pod = run
            .pod(mode, 1, &ManualClock::new())
            .refusal_retries(4, OnRefusal::Skip)
            .build()
            .unwrap();
        assert!(matches!(poisoned(run, &pod, poison, 99), (Ok(()), 5)), "{mode:?} {poison}");
        assert_eq!(miscounted(&pod), Vec::from_iter(pod.batch(4).unwrap().samples()));
        assert_eq!((pod.batches_done(), pod.workers()[0].shard.batches), (9, 8));
        let resumed = Pod::builder(pod.store(), run.shards(1)).build().unwrap();
        assert_eq!(resumed.skipped(), [4..=4]);
    }
}

#[test]
fn or_else_it_stops_the_run_with_a_checkpoint() {
    let run = Run::singles(9);
    for (mode, poison) in all_modes().into_iter().flat_map(|mode| POISONS.map(|it| (mode, it))) {
        let folder = tempfile::tempdir().unwrap();
        let builder =
            || run.pod(mode, 1, &ManualClock::new()).checkpoints(Folder::new(folder.path()));
        let pod = builder().build().unwrap();
        let error = cause(poisoned(run, &pod, poison, 99).0);
        assert!(matches!(error, PodError::BatchRefused { batch: 4, attempts: 3, .. }), "{error}");
        assert!(error.to_string().contains("\"w\""), "{error}");
        assert_eq!((pod.status(), cause(pod.check())), (PodStatus::Error, error));
        assert!(builder().build().unwrap().batches_done() >= 3);
    }
}

#[test]
fn skips_go_on_when_the_ledger_has_no_room_to_list_them() {
    let run = Run::singles(9);
    let store =
        run.store().to_builder().ledger(paceline::ledger::Ledger::with_max_runs(2).unwrap());
    let pod =
        Pod::builder(&store.build().unwrap(), run.shards(1)).refusal_retries(0, OnRefusal::Skip);
    let [mut worker] = join(&pod.build().unwrap());
    while let Some(mut lease) = worker.take().unwrap() {
        let odd = lease.batch().number() % 2 == 1;
        lease.gradients_mut().as_mut_slice()[0] = if odd { f32::INFINITY } else { 0.0 };
        assert_eq!(worker.commit(lease).unwrap() == Commit::Skipped, odd);
    }
    assert_eq!(worker.pod().skipped(), [1..=1, 3..=3]);
}
