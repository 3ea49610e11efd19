//! When a pod saves, what ends a run, and jobs that take long.

use std::sync::{Arc, OnceLock};

use paceline::scheduler::{DeviceSpec, Job};

use super::*;

const RUN: Run = Run { samples: 6, batch_size: 1, epochs: 1 };

fn files(folder: &tempfile::TempDir) -> usize {
    std::fs::read_dir(folder.path()).unwrap().count()
}

#[test]
fn a_run_saves_when_it_finishes_with_no_shutdown() {
    for (mode, by_sweep) in all_modes().into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let folder = tempfile::tempdir().unwrap();
        let start =
            || RUN.pod(mode, 1, &ManualClock::new()).checkpoints(Folder::new(folder.path()));
        let pod = start().build().unwrap();
        let [mut worker] = join(&pod);
        RUN.work(&mut worker, 6);
        assert_eq!(files(&folder), 0);
        if by_sweep {
            pod.sweep()
        } else {
            assert!(worker.take().unwrap().is_none())
        }
        assert_eq!(start().build().unwrap().batches_done(), 6, "{mode:?}");
        pod.shutdown().unwrap();
        assert_eq!(files(&folder), 1);
    }
}

#[test]
fn a_timed_save_adds_a_file_only_for_something_new_in_the_store_or_beside_it() {
    let (folder, time) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let saves = Folder::new(folder.path()).keep(9).every(SECOND).clock(time.clock());
    let pod = RUN.pod(Mode::default(), 1, &time).checkpoints(saves.clone()).build().unwrap();
    let [mut worker] = join(&pod);
    let changes: [&dyn Fn(&mut Worker); 4] = [
        &|worker| drop(RUN.work(worker, 1)),
        &|worker| worker.set_state("moved").unwrap(),
        &|_| pod.set_metadata("note", "new").unwrap(),
        &|_| pod.store().set_learning_rate(0.5).unwrap(),
    ];
    let newest = || saves.resume().unwrap().map(|it| it.path);
    // Lets the saver find the interval over.
    let tick = || {
        time.advance(2 * SECOND);
        let _ = pod.store().wait_newer(&pod.store().snapshot(), SECOND / 25);
    };
    for change in changes {
        let before = newest();
        change(&mut worker);
        assert!((0..1500).any(|_| (tick(), newest()).1 != before));
        (0..2).for_each(|_| tick());
    }
    pod.shutdown().unwrap();
    assert_eq!(files(&folder), 4);
}

#[test]
fn a_run_that_is_out_of_memory_stops_at_once_and_says_so() {
    let pod = Pod::builder(&RUN.store(), RUN.shards(2)).recovery_timeout(Duration::MAX);
    let too_large = || paceline::params::Embedding::builder(usize::MAX / 8, 1).build();
    let error = cause(pod.build().unwrap().run(move |_| Ok(too_large().map(drop)?)));
    assert!(matches!(error, PodError::OutOfMemory { .. }));
    assert!(error.to_string().contains("out of memory") && error.to_string().contains("allocate"));
}

#[test]
fn an_error_that_ends_a_run_names_the_first_cause() {
    for limit in [1, 9] {
        let time = ManualClock::new();
        let pod = RUN.pod(Mode::default(), 2, &time).failure_limit(limit).build().unwrap();
        let _workers = join::<2>(&pod);
        pod.fail(0, FailureKind::Memory, "the cause").unwrap();
        pod.fail(1, FailureKind::Timeout, "its effect").unwrap();
        time.advance(61 * SECOND);
        pod.sweep();
        let error = cause(pod.check()).to_string();
        assert!(
            error.contains("(memory): \"the cause\"") && error.contains("its effect"),
            "{error}"
        );
    }
}

#[test]
fn a_job_that_outlasts_the_lease_timeout_fails_no_worker_unless_it_hangs() {
    // The take timeout is 600 s.
    for (seconds, timeout, failures) in
        [(599, 30, 0), (601, 30, 1), (3599, 3600, 0), (3601, 3600, 1)]
    {
        let (time, own) = (ManualClock::new(), Arc::new(OnceLock::<Pod>::new()));
        let pod = RUN.pod(Mode::sync(2), 1, &time).devices([DeviceSpec::new()]);
        let (pod, theirs) = (own.get_or_init(|| pod.build().unwrap()), Arc::downgrade(&own));
        let task = Task::new(move |_| {
            time.advance(seconds * SECOND);
            theirs.upgrade().unwrap().get().unwrap().sweep();
            Ok(())
        });
        pod.scheduler().submit(Job::new(task).timeout(timeout * SECOND)).unwrap();
        RUN.work(&mut pod.join(0).unwrap(), 1);
        pod.sweep();
        assert_eq!(pod.failure_count(), failures, "{seconds} s");
    }
}

#[test]
fn a_key_of_the_callers_under_a_reserved_source_is_explained() {
    let store = RUN.store();
    let source = *paceline::ledger::RESERVED_SOURCES.start();
    store.prepare().keys([(source, 0)]).commit().unwrap();
    let error = Pod::builder(&store, RUN.shards(1)).build().unwrap_err().to_string();
    assert!(error.contains("reserved for shards"), "{error}");
}
