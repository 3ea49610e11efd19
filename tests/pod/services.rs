//! Status, phases, barriers and one-off jobs.

use std::sync::mpsc::channel;

use paceline::collective::CollectiveError;
use paceline::scheduler::{DeviceSpec, Job, JobStatus};

use super::*;

#[test]
fn the_status_and_the_time_in_each_phase_follow_the_workers() {
    let (run, time) = (Run::singles(4), ManualClock::new());
    let pod = run.pod(Mode::sync(1), 2, &time).build().unwrap();
    let mut first = pod.join(0).unwrap();
    assert_eq!(pod.status(), PodStatus::Initializing);
    let mut second = pod.join(1).unwrap();
    assert_eq!(pod.status(), PodStatus::Ready);

    let lease = run.take(&mut first).unwrap();
    assert!(run.take(&mut second).is_none());
    time.advance(SECOND);
    first.enter(Phase::Backward);
    time.advance(2 * SECOND);
    let phases = || Vec::from_iter(pod.workers().iter().map(|worker| worker.phase));
    assert_eq!(
        (pod.status(), phases()),
        (PodStatus::Computing, vec![Phase::Backward, Phase::Waiting])
    );
    first.commit(lease).unwrap();
    assert_eq!((pod.status(), pod.store().version()), (PodStatus::Synchronizing, 1));

    drop((first, second));
    time.advance(9 * SECOND);
    let _again = pod.join(0).unwrap();
    let [first, second] = &pod.workers()[..] else { panic!() };
    let spent: Vec<_> = first.times().filter(|(_, time)| !time.is_zero()).collect();
    assert_eq!(spent, [(Phase::Forward, SECOND), (Phase::Backward, 2 * SECOND)]);
    assert_eq!(
        (second.time(Phase::Waiting), second.shard.status),
        (3 * SECOND, shards::WorkerStatus::Absent)
    );
}

#[test]
fn pushing_accumulating_and_saving_show_as_their_phases() {
    let run = Run::singles(4);
    for (mode, adds) in [(Mode::default(), false), (Mode::sync(2), true), (Mode::bulk(2), true)] {
        let folder = tempfile::tempdir().unwrap();
        let pod = Pod::builder(&run.store(), run.shards(1)).mode(mode);
        let [mut worker] = join(&pod.checkpoints(Folder::new(folder.path())).build().unwrap());
        run.train(&mut worker).unwrap();
        worker.save().unwrap();
        let stats = &worker.pod().workers()[0];
        let spent = [Phase::Update, Phase::Checkpoint, Phase::AllReduce].map(|it| stats.time(it));
        assert_eq!(spent.map(|time| !time.is_zero()), [true, true, adds]);
    }
}

#[test]
fn a_push_of_accumulated_batches_is_booked_as_an_update_and_ends_that_phase() {
    let time = ManualClock::new();
    let (clock, slow) = (time.clock(), time.clone());
    // Time passes only in a push.
    let schedule = paceline::optim::Schedule::custom(move |_| {
        slow.advance(SECOND);
        1.0
    });
    let store = Store::builder().tensor("w", [1], [0.0]).schedule(schedule).build().unwrap();
    let shards = Run::singles(2).shards(1).clock(time.clock());
    let pod = Pod::builder(&store, shards).mode(Mode::bulk(5)).sweep_interval(None);
    let pod = pod.build().unwrap();
    let ([mut worker], start) = (join(&pod), clock.now());
    for at_barrier in [true, false] {
        let lease = worker.take().unwrap().unwrap();
        assert_eq!(worker.commit(lease).unwrap(), Commit::Held);
        let before = clock.now();
        if at_barrier {
            worker.barrier("x", SECOND).unwrap();
        } else {
            assert!(worker.take().unwrap().is_none());
        }
        assert!(clock.now() > before);
        let stats = &pod.workers()[0];
        assert_eq!(stats.phase, Phase::Idle);
        assert_eq!(stats.time(Phase::Update), clock.now().since(start));
    }
}

#[test]
fn workers_meet_at_barriers_which_a_failure_releases_and_waiting_is_no_silence() {
    let (run, time) = (Run::singles(9), ManualClock::new());
    let pod = run.pod(Mode::bulk(5), 3, &time).build().unwrap();
    let [mut first, mut second, _hung] = join(&pod);
    let Err(Error::Collective(CollectiveError::Missing { ranks, .. })) =
        first.barrier("x", Duration::ZERO)
    else {
        panic!("it passed")
    };
    assert_eq!(ranks, [1, 2]);

    std::thread::scope(|scope| {
        let waits = [&mut first, &mut second].map(|worker| {
            run.work(worker, 1);
            scope.spawn(|| worker.barrier("x", 60 * SECOND).unwrap().ranks().to_vec())
        });
        while pod.workers()[..2].iter().any(|worker| worker.phase != Phase::Waiting) {}
        time.advance(SILENCE);
        pod.sweep();
        assert_eq!(waits.map(|wait| wait.join().unwrap()), [[0, 1], [0, 1]]);
    });
    assert_eq!((pod.failures().len(), pod.batches_done()), (1, 2));
}

#[test]
fn jobs_run_on_the_device_that_fits_and_a_bad_one_fails_no_worker() {
    let run = Run::singles(20);
    let devices = [1, 8].map(|gib| DeviceSpec::new().memory_bytes(gib << 30));
    let pod = run.pod(Mode::default(), 2, &ManualClock::new()).devices(devices).build().unwrap();
    let (sender, ran) = channel();
    let task = Task::new(move |it| Ok(sender.send(it.device().name().to_owned())?));
    let large = pod.scheduler().submit(Job::new(task).memory_bytes(4 << 30)).unwrap();
    let [mut first, mut second] = join(&pod);
    run.work(&mut first, 1);
    assert!(ran.try_recv().is_err());
    run.work(&mut second, 1);
    assert_eq!((large.status(), ran.try_recv().unwrap()), (JobStatus::Finished, "worker-1".into()));

    let bad = Task::new(|_| std::panic::resume_unwind(Box::new("no kernel")));
    let bad = pod.scheduler().submit(Job::new(bad)).unwrap();
    for _ in 0..5 {
        run.work(&mut first, 1);
        run.work(&mut second, 1);
    }
    assert_eq!((bad.status(), pod.failures()), (JobStatus::Failed, vec![]));
    assert!(pod.warnings()[0].message.contains("no kernel"));
    assert_eq!(pod.warnings()[0].kind, WarningKind::Job);

    let never = pod.scheduler().submit(Job::new(Task::new(|_| Ok(())))).unwrap();
    assert!(!pod.scheduler().is_closed());
    pod.shutdown().unwrap();
    assert_eq!((never.status(), pod.scheduler().is_closed()), (JobStatus::Cancelled, true));
}

#[test]
fn a_running_task_can_tell_that_it_has_timed_out() {
    let (run, time) = (Run::singles(2), ManualClock::new());
    let pod = run.pod(Mode::default(), 1, &time).devices([DeviceSpec::new()]).build().unwrap();
    let (sender, wanted) = channel();
    let task = Task::new(move |attempt| {
        let before = attempt.is_wanted();
        time.advance(2 * SECOND);
        Ok(sender.send([before, attempt.is_wanted()])?)
    });
    let ticket = pod.scheduler().submit(Job::new(task).timeout(SECOND)).unwrap();
    run.work(&mut pod.join(0).unwrap(), 1);
    assert_eq!((wanted.try_recv().unwrap(), ticket.status()), ([true, false], JobStatus::TimedOut));
}
