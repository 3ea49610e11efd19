//! Workers that come late, look ahead, or hang at the end.

use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};

use super::*;

const RUN: Run = Run { samples: 40, batch_size: 1, epochs: 1 };

#[test]
fn a_bulk_worker_that_takes_ahead_moves_on_to_new_weights() {
    let pod = RUN.pod(Mode::bulk(2), 1, &ManualClock::new()).build().unwrap();
    let [mut worker] = join(&pod);
    let mut ahead = RUN.take(&mut worker).unwrap();
    for _ in 0..30 {
        let next = RUN.take(&mut worker).unwrap();
        assert!(pod.store().version() - next.snapshot().version() <= 2);
        worker.commit(std::mem::replace(&mut ahead, next)).unwrap();
    }
    assert_eq!(pod.store().version(), 15);
}

#[test]
fn a_silent_worker_can_still_be_failed_and_the_cause_is_kept() {
    let time = ManualClock::new();
    let pod = RUN.pod(Mode::default(), 1, &time).build().unwrap();
    let [mut worker] = join(&pod);
    let lease = RUN.take(&mut worker).unwrap();
    time.advance(SILENCE);
    pod.sweep();
    pod.fail(0, FailureKind::Hardware, "its GPU fell off the bus").unwrap();
    assert!(matches!(cause(worker.commit(lease)), PodError::Dismissed { .. }));
    assert!(pod.failures().len() == 1 && pod.warnings()[0].message.contains("fell off the bus"));
    assert_eq!(pod.warnings()[0].kind, WarningKind::Worker);
}

#[test]
fn a_failed_worker_cannot_commit_anothers_lease() {
    let pod = RUN.pod(Mode::default(), 2, &ManualClock::new()).build().unwrap();
    let [mut failed, mut healthy] = join(&pod);
    let lease = RUN.take(&mut healthy).unwrap();
    pod.fail(0, FailureKind::Hardware, "broken").unwrap();
    assert!(matches!(cause(failed.commit(lease)), PodError::Dismissed { .. }));
}

#[test]
fn a_run_with_a_hung_worker_ends_after_a_shutdown_from_outside() {
    let time = ManualClock::new();
    let builder = RUN.pod(Mode::default(), 1, &time).sweep_interval(Some(SECOND / 1000));
    let (pod, release) = (builder.build().unwrap(), Arc::new(OnceLock::new()));
    let ((hanging, hung), (ending, ended)) = (channel(), channel());
    let (running, hang) = (pod.clone(), release.clone());
    std::thread::spawn(move || {
        let work = move |_: &mut Worker| Ok(hanging.send(()).map(|()| *hang.wait())?);
        ending.send(running.run(work).is_ok())
    });
    hung.recv_timeout(60 * SECOND).unwrap();
    pod.shutdown().unwrap();
    let tick = |_| {
        time.advance(SILENCE);
        ended.recv_timeout(SECOND / 100).ok()
    };
    assert_eq!((0..6000).find_map(tick), Some(true));
    release.set(()).unwrap();
}

#[test]
fn a_worker_that_waits_at_a_barrier_keeps_its_lease() {
    let (run, time) = (Run::singles(1), ManualClock::new());
    let pod = run.pod(Mode::default(), 2, &time).build().unwrap();
    let [mut waiter, mut other] = join(&pod);
    let lease = run.take(&mut waiter).unwrap();
    let stolen = std::thread::scope(|scope| {
        scope.spawn(|| waiter.barrier("x", 60 * SECOND).unwrap());
        while pod.workers()[0].phase != Phase::Waiting {
            std::thread::yield_now();
        }
        let steal = |_| {
            time.advance(20 * SECOND);
            other.heartbeat().unwrap();
            pod.sweep();
            run.take(&mut other)
        };
        let stolen = (0..3).find_map(steal);
        other.barrier("x", 60 * SECOND).unwrap();
        stolen
    });
    assert!(stolen.is_none() && pod.failures().is_empty());
    assert_eq!(waiter.commit(lease).unwrap(), Commit::Applied);
}

#[test]
fn a_nan_that_loses_to_another_offer_of_its_batch_is_only_a_duplicate() {
    let time = ManualClock::new();
    let pod = RUN.pod(Mode::sync(2), 2, &time).refusal_retries(0, OnRefusal::Stop).build().unwrap();
    let [mut slow, mut quick] = join(&pod);
    let mut late = RUN.take(&mut slow).unwrap();
    time.advance(SILENCE);
    let last = RUN.take(&mut quick).unwrap();
    assert_eq!(RUN.work(&mut quick, 1), [late.batch().number()]);
    late.gradients_mut().as_mut_slice()[0] = f32::NAN;
    assert_eq!(slow.commit(late).unwrap(), Commit::Duplicate);
    assert_eq!(quick.commit(last).unwrap(), Commit::Applied);
    pod.check().unwrap();
}

#[test]
fn a_background_failure_that_nobody_has_asked_for_outlasts_its_saver() {
    let parent = tempfile::tempdir().unwrap();
    let (path, aside) = (parent.path().join("saves"), parent.path().join("aside"));
    let folder = Folder::new(&path).every_versions(1);
    let pod = RUN.pod(Mode::default(), 1, &ManualClock::new()).checkpoints(folder).build().unwrap();
    let [mut worker] = join(&pod);
    // Only a warning would tell that the saver has tried, so it gets ever longer to do so.
    let warned = |doublings: u32| {
        std::fs::rename(&path, &aside).unwrap();
        std::fs::write(&path, "in the way").unwrap();
        RUN.work(&mut worker, 1);
        std::thread::sleep(SECOND / 100 * (1 << doublings));
        // It stops the saver, and no other can start while the file is there.
        pod.save().unwrap_err();
        let warnings = pod.warnings().len();
        std::fs::remove_file(&path).unwrap();
        std::fs::rename(&aside, &path).unwrap();
        pod.save().unwrap();
        warnings
    };
    // Each round warns that no new saver could start. The one that counts warns twice.
    assert!((0..10).map(warned).zip(1..).any(|(warnings, rounds)| warnings > rounds));
}
