//! Saving, resuming and shutting down.

use super::*;

const RUN: Run = Run { samples: 20, batch_size: 2, epochs: 2 };

fn saving(mode: Mode, workers: usize, folder: &tempfile::TempDir) -> Pod {
    let pod = RUN.pod(mode, workers, &ManualClock::new());
    pod.checkpoints(Folder::new(folder.path())).build().unwrap()
}

fn files(folder: &tempfile::TempDir) -> usize {
    std::fs::read_dir(folder.path()).unwrap().count()
}

#[test]
fn sync_stopped_at_any_batch_and_resumed_with_other_workers_gives_the_same_bits() {
    for batches in 0..=20 {
        let folder = tempfile::tempdir().unwrap();
        let pod = saving(Mode::sync(3), 1, &folder);
        let [mut worker] = join(&pod);
        RUN.work(&mut worker, batches);
        worker.set_state([batches as u8]).unwrap();
        pod.shutdown().unwrap();

        let resumed = saving(Mode::sync(3), 4, &folder);
        assert_eq!(resumed.join(0).unwrap().state(), [batches as u8]);
        resumed.run(|worker| RUN.train(worker)).unwrap();
        assert_eq!(bits(&resumed), RUN.reference(Mode::sync(3)));
        assert_eq!(resumed.workers().iter().map(|it| it.shard.samples).sum::<u64>(), 40);
    }
}

#[test]
fn a_run_can_change_its_mode_at_every_resume() {
    let folder = tempfile::tempdir().unwrap();
    for mode in all_modes().into_iter().rev() {
        let pod = saving(mode, 3, &folder);
        join::<3>(&pod).iter_mut().for_each(|worker| drop(RUN.work(worker, 1)));
        pod.shutdown().unwrap();
    }
    let last = saving(Mode::sync(3), 1, &folder);
    assert_eq!(last.batches_done(), 14);
    last.run(|worker| RUN.train(worker)).unwrap();
    assert_eq!(miscounted(&last), [0; 0]);
}

#[test]
fn shutdown_drains_and_is_safe_to_call_twice() {
    for mode in [Mode::sync(2), Mode::bulk(5)] {
        let folder = tempfile::tempdir().unwrap();
        let pod = saving(mode, 1, &folder);
        let [mut worker] = join(&pod);
        RUN.work(&mut worker, 1);
        let in_flight = RUN.take(&mut worker).unwrap();
        std::thread::scope(|scope| {
            let calls = [(); 2].map(|()| scope.spawn(|| pod.shutdown().unwrap()));
            while pod.join(1).is_ok() {}
            assert!(calls.iter().all(|call| !call.is_finished()));
            assert_eq!(worker.commit(in_flight).unwrap(), Commit::Applied);
            assert!(worker.take().unwrap().is_none());
        });
        pod.shutdown().unwrap();
        assert_eq!((pod.status(), files(&folder)), (PodStatus::ShutDown, 1));
        assert_eq!(
            (cause(pod.join(2)), cause(pod.rollback())),
            (PodError::ShutDown, PodError::ShutDown)
        );
        assert_eq!(saving(mode, 1, &folder).batches_done(), 2);
    }
}

#[test]
fn shutdown_gives_up_on_a_batch_that_never_comes() {
    let shards = RUN.shards(1).lease_timeout(Duration::from_millis(5));
    let pod = Pod::builder(&RUN.store(), shards).sweep_interval(None).build().unwrap();
    let [mut worker] = join(&pod);
    let late = RUN.take(&mut worker).unwrap();
    pod.shutdown().unwrap();
    assert_eq!((cause(worker.commit(late)), pod.store().version()), (PodError::ShutDown, 0));
    assert_eq!(cause(pod.save()), PodError::NoCheckpoint);
}

#[test]
fn it_saves_in_the_background_and_warns_when_it_cannot() {
    let parent = tempfile::tempdir().unwrap();
    let (path, time) = (parent.path().join("saves"), ManualClock::new());
    let folder = Folder::new(&path).every_versions(2);
    let pod = RUN.pod(Mode::default(), 1, &time).checkpoints(folder.clone()).build().unwrap();
    let [mut worker] = join(&pod);
    let until = |done: &dyn Fn() -> bool| {
        let start = std::time::Instant::now();
        while !done() {
            assert!(start.elapsed() < 60 * SECOND);
            std::thread::yield_now();
        }
    };
    RUN.work(&mut worker, 2);
    until(&|| folder.resume().unwrap().is_some());

    std::fs::rename(&path, parent.path().join("moved")).unwrap();
    std::fs::write(&path, "in the way").unwrap();
    RUN.work(&mut worker, 2);
    until(&|| !pod.warnings().is_empty());
    assert_eq!(pod.warnings()[0].kind, WarningKind::Save);
    assert!(pod.check().is_ok() && pod.shutdown().is_err());
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_one_of_other_batches_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let pod = saving(Mode::default(), 1, &folder);
    let [mut worker] = join(&pod);
    let [_, newest] = [(); 2].map(|()| {
        RUN.work(&mut worker, 2);
        pod.save().unwrap()
    });
    std::fs::write(newest, "damaged").unwrap();
    let resumed = saving(Mode::default(), 1, &folder);
    assert_eq!((resumed.store().version(), resumed.warnings().len()), (2, 1));
    assert_eq!(resumed.warnings()[0].kind, WarningKind::Checkpoint);

    let store = RUN.store();
    let other = Pod::builder(&store, RUN.shards(1).seed(9)).checkpoints(Folder::new(folder.path()));
    let error = other.build().unwrap_err().to_string();
    assert!(
        error.contains("seed 0") && error.contains("seed 9") && store.version() == 0,
        "{error}"
    );
    assert!(Pod::builder(pod.store(), RUN.shards(1).seed(9)).build().is_err());
}

/// The file holds six batches of `RUN` in `sync(3)`, and a state for rank 0.
#[test]
fn a_run_saved_in_format_1_resumes_to_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let saved = include_bytes!("../data/format-1-pod.safetensors");
    std::fs::write(folder.path().join("checkpoint-00000001.safetensors"), saved).unwrap();

    let pod = saving(Mode::sync(3), 2, &folder);
    assert_eq!((pod.batches_done(), pod.workers()[0].shard.samples), (6, 12));
    assert_eq!(pod.join(0).unwrap().state(), b"state");
    pod.run(|worker| RUN.train(worker)).unwrap();
    assert_eq!(bits(&pod), RUN.reference(Mode::sync(3)));
}
