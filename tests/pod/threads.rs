//! Runs on real threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::*;

const RUN: Run = Run { samples: 200, batch_size: 3, epochs: 3 };

fn builder(mode: Mode, workers: usize) -> PodBuilder {
    Pod::builder(&RUN.store(), RUN.shards(workers)).mode(mode)
}

#[test]
fn with_panics_and_a_late_joiner_every_sample_counts_once_and_sync_keeps_its_bits() {
    for (mode, workers) in all_modes().into_iter().flat_map(|mode| [1, 2, 5].map(|it| (mode, it))) {
        let (pod, leases) = (builder(mode, workers).build().unwrap(), AtomicUsize::new(0));
        let joiner = pod.clone();
        let joiner = std::thread::spawn(move || {
            let _ = joiner.store().wait_newer(&joiner.store().snapshot(), SECOND / 10);
            // It may come too late, or be training when the run ends. Nothing else may stop it.
            let trained = joiner.join(77).map_err(Into::into).and_then(|mut it| RUN.train(&mut it));
            if let Err(error) = trained {
                let shut_down =
                    matches!(error.downcast_ref(), Some(Error::Pod(PodError::ShutDown)));
                assert!(shut_down, "{error}");
            }
        });
        let result = pod.run(move |worker| {
            while let Some(mut lease) = worker.take()? {
                if [0, 20, 21].contains(&leases.fetch_add(1, Relaxed)) {
                    std::panic::resume_unwind(Box::new("staged"));
                }
                RUN.fill(&mut lease);
                worker.commit(lease)?;
            }
            Ok(())
        });
        result.unwrap();
        joiner.join().unwrap();
        assert_eq!((miscounted(&pod), pod.status()), (vec![], PodStatus::ShutDown), "{mode:?}");
        assert!(pod.failures().iter().all(|failure| failure.message == "staged"));
        assert!(mode != Mode::sync(3) || bits(&pod) == RUN.reference(mode));
    }
}

#[test]
fn errors_are_recorded_by_kind_and_a_spare_is_brought_in() {
    let pod = builder(Mode::default(), 3).spares(1).recovery(FailureKind::Memory, Recovery::Spare);
    let pod = pod.recovery(FailureKind::Communication, Recovery::Reassign).build().unwrap();
    let result = pod.run(|worker| match worker.rank() {
        0 => Err(std::io::Error::from(std::io::ErrorKind::OutOfMemory).into()),
        1 => Err(std::io::Error::from(std::io::ErrorKind::BrokenPipe).into()),
        2 => {
            let idle = RUN.store();
            Ok(idle.wait_newer(&idle.snapshot(), Duration::ZERO).map(drop)?)
        }
        _ => RUN.train(worker),
    });
    result.unwrap();
    let kind = |rank| pod.failures().iter().find(|it| it.rank == rank).map(|it| it.kind);
    assert!(pod.workers()[3].shard.samples == 600 && kind(0) == Some(FailureKind::Memory));
    assert_eq!((kind(1), kind(2)), (Some(FailureKind::Communication), Some(FailureKind::Timeout)));
}

#[test]
fn work_that_always_fails_ends_the_run_with_its_error() {
    let pod = builder(Mode::sync(2), 2).build().unwrap();
    let error = cause(pod.run(|_| Err("no data".into())));
    assert!(
        error.to_string().contains("more than 3 failures") && error.to_string().contains("no data")
    );
}

#[test]
fn a_thread_that_hangs_is_left_behind() {
    for mode in all_modes() {
        let shards = RUN.shards(2).lease_timeout(Duration::from_millis(100));
        let pod = Pod::builder(&RUN.store(), shards).mode(mode).failure_limit(99).build().unwrap();
        let release = Arc::new(OnceLock::new());
        let hang = release.clone();
        let result = pod.run(move |worker| {
            let held = if worker.rank() == 0 { worker.take()? } else { None };
            worker.barrier("start", 60 * SECOND).ok();
            if held.is_some() {
                hang.wait();
            }
            RUN.train(worker)
        });
        result.unwrap();
        assert_eq!((miscounted(&pod), pod.failures()[0].kind), (vec![], FailureKind::Timeout));
        release.set(()).unwrap();
    }
}

#[test]
fn stop_ends_a_run_early_and_workers_that_leave_end_only_the_call() {
    let pod = builder(Mode::default(), 2).build().unwrap();
    let leave_early = |worker: &mut Worker| {
        RUN.work(worker, 5);
        Ok(())
    };
    pod.run(leave_early).unwrap();
    assert_eq!((pod.batches_done(), pod.status()), (10, PodStatus::Ready));
    let result = pod.run(|worker| {
        RUN.work(worker, 1);
        worker.barrier("one each", 60 * SECOND)?;
        worker.pod().stop();
        RUN.train(worker)
    });
    result.unwrap();
    assert_eq!((pod.batches_done(), pod.status()), (12, PodStatus::ShutDown));
}
