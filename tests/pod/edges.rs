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
    assert!(pod.failures().len() == 1 && pod.warnings()[0].contains("fell off the bus"));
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
