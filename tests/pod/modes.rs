//! What each mode does with a gradient.

use paceline::optim::Sgd;

use super::*;

#[test]
fn a_step_is_the_mean_weighted_by_sample_count() {
    for mode in [Mode::sync(3), Mode::quorum(3), Mode::bulk(3)] {
        let store =
            Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
        let pod =
            Pod::builder(&store, Shards::builder(8).batch_size(3)).mode(mode).build().unwrap();
        let [mut worker] = join(&pod);
        for (gradient, commit) in
            [(8.0, Commit::Held), (16.0, Commit::Held), (4.0, Commit::Applied)]
        {
            let mut lease = worker.take().unwrap().unwrap();
            assert_eq!(lease.gradients_mut().as_slice(), [0.0]);
            lease.gradients_mut().as_mut_slice()[0] = gradient;
            assert_eq!(worker.commit(lease).unwrap(), commit);
        }
        assert_eq!(
            (store.snapshot().get("w").unwrap()[0], pod.store().version()),
            (-10.0, 1),
            "{mode:?}"
        );
    }
}

#[test]
fn one_worker_takes_the_number_of_steps_that_the_mode_predicts() {
    let run = Run { samples: 20, batch_size: 3, epochs: 3 };
    for (mode, steps) in all_modes().into_iter().zip([9, 11, 7, 21, 21]) {
        let pod = run.pod(mode, 1, &ManualClock::new()).build().unwrap();
        run.train(&mut pod.join(0).unwrap()).unwrap();
        assert_eq!((pod.store().version(), mode.steps(7, 3), pod.epoch()), (steps, steps, 3));
        assert_eq!((miscounted(&pod), pod.workers()[0].shard.samples), (vec![], 60));
    }
}

#[test]
fn in_sync_an_overdue_batch_is_redone_and_the_late_offer_lands_nowhere() {
    let (run, time) = (Run::singles(4), ManualClock::new());
    let pod = run.pod(Mode::sync(2), 2, &time).build().unwrap();
    let [mut slow, mut fast] = join(&pod);
    let late = run.take(&mut slow).unwrap();
    assert_eq!(run.work(&mut fast, 9), [1]);
    time.advance(20 * SECOND);
    slow.heartbeat().unwrap();
    time.advance(20 * SECOND);
    assert_eq!(run.work(&mut fast, 9), [0; 0]);
    time.advance(20 * SECOND);
    assert_eq!(run.work(&mut fast, 2), [0, 2]);
    assert_eq!(slow.commit(late).unwrap(), Commit::Duplicate);
    assert_eq!((pod.store().version(), run.work(&mut fast, 9)), (1, vec![3]));
    assert_eq!(bits(&pod), run.reference(Mode::sync(2)));
}

#[test]
fn a_quorum_closes_on_the_first_gradients_and_the_late_batch_is_redone() {
    let run = Run::singles(5);
    let pod = run.pod(Mode::quorum(2), 3, &ManualClock::new()).build().unwrap();
    let mut workers = join::<3>(&pod);
    let [late, second, third] = workers.each_mut().map(|worker| run.take(worker).unwrap());
    assert_eq!(workers[2].commit(third).unwrap(), Commit::Held);
    assert_eq!(workers[1].commit(second).unwrap(), Commit::Applied);
    assert_eq!(workers[0].commit(late).unwrap(), Commit::Redo);
    assert_eq!(run.work(&mut workers[1], 9), [0, 3, 4]);
    assert_eq!((miscounted(&pod), pod.store().version()), (vec![], 3));
}

#[test]
fn accumulated_batches_are_issued_again_when_one_of_them_was_redone() {
    let (run, time) = (Run::singles(4), ManualClock::new());
    let pod = run.pod(Mode::bulk(4), 1, &time).build().unwrap();
    let [mut first] = join(&pod);
    assert_eq!(run.work(&mut first, 3), [0, 1, 2]);
    let last = run.take(&mut first).unwrap();
    time.advance(SILENCE);

    let mut second = pod.join(1).unwrap();
    let (passed_over, redone) = (run.take(&mut second), run.take(&mut second).unwrap());
    second.commit(redone).unwrap();
    drop((passed_over, second));
    assert_eq!(pod.batches_done(), 1);

    assert_eq!(first.commit(last).unwrap(), Commit::Redo);
    assert_eq!(run.work(&mut first, 9), [0, 2, 3]);
    assert_eq!(miscounted(&pod), [0; 0]);
}

#[test]
fn a_batch_that_expires_and_returns_to_its_worker_is_accumulated_once() {
    let (run, time) = (Run::singles(2), ManualClock::new());
    let pod = run.pod(Mode::bulk(2), 1, &time).build().unwrap();
    let [mut worker] = join(&pod);
    run.work(&mut worker, 1);
    time.advance(SILENCE);
    assert_eq!(run.work(&mut worker, 9), [0, 1]);
    assert_eq!(bits(&pod), run.reference(Mode::bulk(2)));
}

#[test]
fn bulk_keeps_one_snapshot_between_exchanges() {
    let run = Run::singles(20);
    let pod = run.pod(Mode::bulk(2), 2, &ManualClock::new()).build().unwrap();
    let [mut first, mut second] = join(&pod);
    run.work(&mut first, 1);
    run.work(&mut second, 4);
    let lease = run.take(&mut first).unwrap();
    assert_eq!(lease.snapshot().version(), 0);
    first.commit(lease).unwrap();
    assert_eq!(run.take(&mut first).unwrap().snapshot().version(), 3);
}

#[test]
fn in_stale_the_fastest_waits_for_the_slowest_live_worker() {
    let run = Run::singles(40);
    let pod = run.pod(Mode::stale(3), 2, &ManualClock::new()).build().unwrap();
    let [mut fast, mut slow] = join(&pod);
    let held = run.take(&mut slow).unwrap();
    assert_eq!(run.work(&mut fast, 99).len(), 3);
    slow.commit(held).unwrap();
    assert_eq!(run.work(&mut fast, 99).len(), 1);
    assert_eq!(run.work(&mut slow, 99).len(), 6);
    assert_eq!(
        run.work(&mut pod.join(2).unwrap(), 99).len(),
        3,
        "it starts level with the slowest"
    );
    panic_with(fast);
    assert_eq!(run.work(&mut slow, 99).len(), 26);
}

#[test]
fn in_stale_a_worker_that_has_run_out_holds_nobody_back() {
    let run = Run { samples: 10, batch_size: 1, epochs: 2 };
    let shards = Shards::of_lists([0..1, 1..10]).batch_size(1).workers(2).epochs(2).balance(false);
    let pod = Pod::builder(&run.store(), shards).mode(Mode::stale(1)).build().unwrap();
    pod.run(move |worker| run.train(worker)).unwrap();
    assert_eq!(Vec::from_iter(pod.workers().iter().map(|it| it.shard.samples)), [2, 18]);
}

#[test]
fn pushes_and_new_tensors_from_outside_lose_no_batch() {
    let run = Run::singles(9);
    for mode in all_modes() {
        let pod = run.pod(mode, 1, &ManualClock::new()).build().unwrap();
        let [mut worker] = join(&pod);
        run.work(&mut worker, 1);
        pod.store().add_tensors(Store::builder().tensor("new", [], [0.0])).unwrap();
        run.work(&mut worker, 5);
        assert!(run.take(&mut worker).unwrap().gradients_mut().get("new").is_ok());
        run.train(&mut worker).unwrap();
        assert_eq!(miscounted(&pod), [0; 0]);
    }
}

#[test]
fn bad_settings_and_foreign_leases_are_refused() {
    let (run, time) = (Run::singles(2), ManualClock::new());
    let pod = |mode| run.pod(mode, 1, &time);
    let plain = || pod(Mode::default());
    for (builder, name) in [
        (pod(Mode::sync(0)), "sync"),
        (pod(Mode::quorum(1025)), "quorum"),
        (pod(Mode::bulk(0)), "bulk"),
        (pod(Mode::stale(0)), "stale"),
        (run.pod(Mode::default(), 0, &time), "workers"),
        (plain().spares(1024), "spares"),
        (plain().sweep_interval(Duration::ZERO), "sweep_interval"),
        (plain().recovery(FailureKind::Memory, Recovery::Rollback), "checkpoints"),
        (plain().checkpoints(Folder::new("unused").keep(0)), "keep"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
    let [[mut ours], [mut theirs]] = [plain(), plain()].map(|it| join(&it.build().unwrap()));
    assert_eq!(cause(ours.commit(run.take(&mut theirs).unwrap())), PodError::ForeignLease);
    assert_eq!(run.work(&mut theirs, 9), [0, 1]);
    assert!(matches!(
        ours.pod().join(0),
        Err(Error::Shards(shards::ShardsError::RankTaken { .. }))
    ));
    assert!(ours.pod().join(1024).is_err());
}

#[test]
fn gradient_buffers_are_reused() {
    let run = Run::singles(60);
    for mode in all_modes() {
        let [mut worker] = join(&run.pod(mode, 1, &ManualClock::new()).build().unwrap());
        // A buffer that was freed would leave its address to one of these.
        let (mut addresses, mut fillers) = (std::collections::HashSet::new(), Vec::new());
        while let Some(mut lease) = run.take(&mut worker) {
            addresses.insert(lease.gradients_mut().as_slice().as_ptr());
            worker.commit(lease).unwrap();
            fillers.push(worker.pod().store().new_gradients().unwrap());
        }
        assert!(addresses.len() <= 3, "{mode:?}: {}", addresses.len());
    }
}
