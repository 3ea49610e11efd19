//! Failures of each kind, and each recovery, with workers that the test drives itself.

use paceline::cluster::{self, Cluster};

use super::*;

fn record(pod: &Pod) -> Vec<(usize, FailureKind, Option<Recovery>)> {
    pod.failures().iter().map(|it| (it.rank, it.kind, it.recovery)).collect()
}

#[test]
fn a_panic_costs_the_others_no_wait_and_only_its_own_batch() {
    let run = Run::singles(12);
    for mode in all_modes() {
        let pod = run.pod(mode, 2, &ManualClock::new()).build().unwrap();
        let [mut victim, mut survivor] = join(&pod);
        let lease = run.take(&mut victim);
        panic_with((victim, lease));
        assert_eq!((run.work(&mut survivor, 99).len(), miscounted(&pod)), (12, vec![]));
        assert_eq!(record(&pod), [(0, FailureKind::Software, Some(Recovery::Restart))]);
        assert_eq!(pod.workers()[0].shard.status, shards::WorkerStatus::Failed);
        assert_eq!(pod.cluster().find("worker-0").unwrap().status(), cluster::NodeStatus::Failed);
    }
}

#[test]
fn each_kind_has_its_recovery() {
    use FailureKind::*;
    let run = Run::singles(9);
    let pod = run.pod(Mode::default(), 6, &ManualClock::new()).spares(1).failure_limit(9);
    let pod = pod.recovery(Software, Recovery::Reassign).build().unwrap();
    let mut workers = join::<6>(&pod);
    let lease = run.take(&mut workers[0]).unwrap();
    for (rank, kind) in
        [Hardware, Hardware, Software, Communication, Timeout, Memory].into_iter().enumerate()
    {
        pod.fail(rank, kind, "reported").unwrap();
    }
    let recoveries: Vec<_> = record(&pod).into_iter().map(|it| it.2.unwrap()).collect();
    let (spare, restart, reassign) = (Recovery::Spare, Recovery::Restart, Recovery::Reassign);
    assert_eq!(recoveries, [spare, reassign, reassign, restart, reassign, reassign]);
    assert_eq!(pod.vacancies(), [3, 6]);

    assert!(matches!(cause(workers[0].commit(lease)), PodError::Dismissed { rank: 0, .. }));
    assert!(matches!(cause(workers[0].take()), PodError::Dismissed { .. }));
    assert!(matches!(cause(pod.fail(0, Memory, "again")), PodError::UnknownWorker { .. }));
    run.train(&mut pod.join(6).unwrap()).unwrap();
    assert_eq!((pod.vacancies(), miscounted(&pod), pod.failures().len()), (vec![3], vec![], 6));
}

#[test]
fn a_silent_worker_is_failed_and_can_come_back() {
    let run = Run::singles(12);
    for mode in all_modes() {
        let time = ManualClock::new();
        let pod = run.pod(mode, 2, &time).build().unwrap();
        let [mut silent, mut other] = join(&pod);
        let late = run.take(&mut silent).unwrap();
        time.advance(SILENCE);
        other.heartbeat().unwrap();
        pod.sweep();
        assert_eq!(record(&pod), [(0, FailureKind::Timeout, Some(Recovery::Reassign))]);
        assert_eq!(run.work(&mut other, 3).len(), 3);

        assert_ne!(silent.commit(late).unwrap(), Commit::Applied, "{mode:?}");
        assert!(!run.work(&mut silent, 1).is_empty());
        assert_eq!(pod.workers()[0].shard.status, shards::WorkerStatus::Active);
        drop(other);
        run.train(&mut silent).unwrap();
        assert_eq!((miscounted(&pod), pod.failures().len()), (vec![], 1));
    }
}

#[test]
fn health_settings_decide_when_a_worker_has_failed_and_a_replaced_one_stays_out() {
    let time = ManualClock::new();
    let pod = Run::singles(2).pod(Mode::sync(1), 1, &time);
    let pod = pod.health(Cluster::builder().heartbeat_timeout(SECOND));
    let pod = pod.recovery(FailureKind::Timeout, Recovery::Restart).build().unwrap();
    let [mut hung] = join(&pod);
    time.advance(2 * SECOND);
    pod.sweep();
    assert_eq!(pod.vacancies(), [0]);
    let [mut restarted] = join(&pod);
    assert!(matches!(cause(hung.take()), PodError::Dismissed { .. }));
    drop(hung);
    assert_eq!(Run::singles(2).work(&mut restarted, 9), [0, 1]);

    time.advance(SILENCE);
    pod.sweep();
    assert_eq!(pod.failures().len(), 1, "a worker that has finished need not beat");
}

#[test]
fn a_recovery_times_out_and_a_run_with_no_worker_stops() {
    let (run, time) = (Run::singles(9), ManualClock::new());
    let pod = run.pod(Mode::default(), 2, &time).recovery_timeout(5 * SECOND).build().unwrap();
    let [first, second] = join(&pod);
    let after = |seconds| {
        time.advance(seconds * SECOND);
        pod.sweep();
        (pod.vacancies(), pod.check().is_ok())
    };
    panic_with(first);
    assert_eq!((after(5), after(1)), ((vec![0], true), (vec![], true)));
    assert_eq!(pod.failures()[0].recovery, Some(Recovery::Reassign));
    panic_with(second);
    assert_eq!((after(5), after(1)), ((vec![1], true), (vec![], false)));
    assert!(matches!(cause(pod.join(0)), PodError::NoWorkers { .. }));
}

#[test]
fn past_the_failure_limit_the_run_stops_with_an_error_and_a_checkpoint() {
    let (run, folder) = (Run::singles(20), tempfile::tempdir().unwrap());
    let pod =
        || run.pod(Mode::default(), 2, &ManualClock::new()).checkpoints(Folder::new(folder.path()));
    let first = pod().build().unwrap();
    let mut bystander = first.join(1).unwrap();
    for _ in 0..4 {
        assert_ne!(first.status(), PodStatus::Error);
        let mut worker = first.join(0).unwrap();
        run.work(&mut worker, 2);
        panic_with(worker);
    }
    assert!(matches!(cause(bystander.take()), PodError::TooManyFailures { limit: 3, .. }));
    assert_eq!((first.status(), first.failures()[3].recovery), (PodStatus::Error, None));
    assert_eq!(pod().build().unwrap().batches_done(), 8);
}

#[test]
fn a_rollback_returns_to_the_last_checkpoint_and_refuses_what_was_in_flight() {
    let run = Run::singles(20);
    for mode in all_modes() {
        let folder = tempfile::tempdir().unwrap();
        let pod = run.pod(mode, 1, &ManualClock::new()).checkpoints(Folder::new(folder.path()));
        let pod = pod.recovery(FailureKind::Hardware, Recovery::Rollback).build().unwrap();
        let [mut worker] = join(&pod);
        run.work(&mut worker, 6);
        pod.rollback().unwrap();
        assert_eq!(pod.store().version(), 0, "the start is saved when a rollback may need it");

        run.work(&mut worker, 6);
        worker.save().unwrap();
        run.work(&mut worker, 6);
        let (in_flight, _faulty) = (run.take(&mut worker).unwrap(), pod.join(1).unwrap());
        pod.fail(1, FailureKind::Hardware, "bad memory").unwrap();
        assert_eq!((pod.batches_done(), pod.vacancies()), (6, vec![1]));
        assert!(matches!(worker.commit(in_flight).unwrap(), Commit::Redo | Commit::Held));
        run.train(&mut worker).unwrap();
        assert_eq!((bits(&pod), pod.workers()[0].shard.samples), (run.reference(mode), 20));
    }
}

#[test]
fn a_rollback_that_fails_stops_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let pod = Run::singles(2).pod(Mode::default(), 1, &ManualClock::new());
    let pod = pod.checkpoints(Folder::new(folder.path()));
    let pod = pod.recovery(FailureKind::Software, Recovery::Rollback).build().unwrap();
    std::fs::remove_dir_all(folder.path()).unwrap();
    panic_with(pod.join(0));
    assert!(matches!(cause(pod.check()), PodError::Rollback { .. }));
}

#[test]
fn only_the_latest_failures_are_kept_and_a_vacancy_outlives_its_own() {
    let time = ManualClock::new();
    let pod = Run::singles(9).pod(Mode::default(), 3, &time).failure_limit(2000).build().unwrap();
    let _workers = join::<2>(&pod);
    pod.fail(1, FailureKind::Software, "the first").unwrap();
    for _ in 0..1100 {
        let _worker = pod.join(2).unwrap();
        pod.fail(2, FailureKind::Timeout, "again").unwrap();
    }
    let numbers = Vec::from_iter(pod.failures().iter().map(|it| it.number));
    assert_eq!((pod.failure_count(), numbers), (1101, Vec::from_iter(77..1101)));
    assert_eq!(pod.vacancies(), [1]);
    time.advance(3600 * SECOND);
    pod.sweep();
    assert!(!pod.vacancies().contains(&1));
}
