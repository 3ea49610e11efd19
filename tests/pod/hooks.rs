//! The hook at the end of each epoch, or every few steps.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, OnceLock};

use paceline::checkpoint::Checkpoint;

use super::model::{Model, count};
use super::*;

/// Ten batches an epoch.
const RUN: Run = Run { samples: 29, batch_size: 3, epochs: 4 };

fn on_threads(model: &Model, builder: PodBuilder) -> Pod {
    let (pod, theirs) = (builder.build().unwrap(), model.clone());
    pod.run(move |worker| theirs.train(worker)).unwrap();
    pod
}

fn calls(model: &Model) -> Vec<i64> {
    model.calls.lock().unwrap().clone()
}

#[test]
fn it_runs_once_an_epoch_on_exactly_that_epochs_weights_in_every_mode() {
    for mode in all_modes().into_iter().chain([Mode::stale(1), Mode::quorum(3)]) {
        let (model, seen) = (Model::new(RUN), Arc::new(Mutex::new(Vec::new())));
        let theirs = seen.clone();
        let builder = model.plain(RUN.shards(3)).mode(mode).hook(Every::Epoch, move |at| {
            // Gives the other workers every chance to run ahead.
            let moved = at.store().wait_newer(at.snapshot(), SECOND / 500).is_ok();
            let counted = at.snapshot().get("seen")?.iter().map(|&it| it != 0.0);
            assert!(
                counted.enumerate().all(|(sample, it)| it == (sample < 29 * at.epoch() as usize))
            );
            theirs.lock().unwrap().push((at.epoch(), moved, at.figures()[0].samples));
            Ok(())
        });
        model.check(&on_threads(&model, builder));
        assert_eq!(*seen.lock().unwrap(), [1, 2, 3, 4].map(|epoch| (epoch, false, 29)), "{mode:?}");
    }
}

#[test]
fn it_runs_every_n_steps_in_every_mode() {
    let expected = [
        // Four steps an epoch, of which the last has one batch.
        (Mode::sync(3), vec![9, 16, 23, 30, 39]),
        (Mode::quorum(7), vec![21, 40]),
        (Mode::bulk(4), vec![12, 24, 36]),
        (Mode::asynchronous(), Vec::from_iter((3..40).step_by(3))),
        (Mode::stale(1), Vec::from_iter((3..40).step_by(3))),
    ];
    for (mode, expected) in expected {
        for balance in [true, false] {
            let model = Model::new(RUN);
            let builder = model.pod(RUN.shards(3).balance(balance), Every::Steps(3)).mode(mode);
            model.check(&on_threads(&model, builder));
            assert_eq!(calls(&model), expected, "{mode:?}");
        }
    }
    let never = Model::new(RUN).pod(RUN.shards(1), Every::Steps(0));
    assert!(never.build().unwrap_err().to_string().contains("steps between hooks"));
}

#[test]
fn in_sync_any_workers_give_the_same_bits_with_a_rate_that_drops() {
    for (every, workers) in [(Every::Epoch, 2), (Every::Epoch, 5), (Every::Steps(2), 4)] {
        let model = Model::new(RUN);
        let pod = on_threads(&model, model.pod(RUN.shards(workers), every).mode(Mode::sync(3)));
        assert!(model.store.learning_rate() < 0.05 && model.items.learning_rate() < 0.5);
        assert_eq!(model.checksum(&pod), Model::reference(RUN, Mode::sync(3), every));
    }
}

#[test]
fn a_lease_that_has_expired_cannot_carry_the_run_past_the_hook() {
    let (model, time) = (Model::new(RUN), ManualClock::new());
    let pod = model.pod(RUN.shards(2).clock(time.clock()), Every::Steps(2)).sweep_interval(None);
    let [mut other, mut slow] = join(&pod.build().unwrap());
    let late = model.take(&mut slow).unwrap();
    assert_eq!(model.work(&mut other, 9), 1, "the second step is in the other's hands");
    time.advance(SILENCE);
    let again = model.take(&mut other).unwrap();
    assert_eq!(again.batch().number(), late.batch().number());
    assert_eq!(slow.commit(late).unwrap(), Commit::Applied);
    assert_eq!(other.commit(again).unwrap(), Commit::Duplicate);
    assert_eq!((model.work(&mut other, 1), calls(&model)), (1, vec![2]));
}

#[test]
fn it_can_keep_the_best_checkpoint_and_stop_the_run() {
    let (model, folder) = (Model::new(RUN), tempfile::tempdir().unwrap());
    let builder = model.plain(RUN.shards(3)).checkpoints(Folder::new(folder.path()).keep(1));
    let builder = builder.hook(Every::Epoch, |at| {
        at.set_metadata("epoch", at.epoch().to_string())?;
        match at.epoch() {
            1 | 2 => drop(at.keep_as_best()?),
            _ => at.stop(),
        }
        Ok(())
    });
    let pod = on_threads(&model, builder);
    assert_eq!((pod.batches_done(), pod.metadata("epoch").unwrap()), (30, "3".into()));
    let mut best = Checkpoint::load(folder.path().join("best.safetensors")).unwrap();
    assert_eq!(count(&best.take_store().unwrap().build().unwrap().snapshot()), 20);
    assert_eq!(best.take_metadata("epoch").unwrap(), "2");
    assert_eq!(model::rows(&best.take_embedding("tally").unwrap()), [20.0]);
}

#[test]
fn a_hook_that_fails_stops_the_run_and_a_resume_calls_it_again_without_its_changes() {
    let failures: [fn() -> Result<(), BoxError>; 2] =
        [|| Err("no test set".into()), || std::panic::resume_unwind(Box::new("no test set"))];
    for failure in failures {
        let (model, folder) = (Model::new(RUN), tempfile::tempdir().unwrap());
        let saving =
            |it: PodBuilder| it.mode(Mode::sync(3)).checkpoints(Folder::new(folder.path()));
        let items = model.items.clone();
        let pod = saving(model.plain(RUN.shards(2))).hook(Every::Epoch, move |at| {
            at.store().set_learning_rate(9.0)?;
            items.set_learning_rate(9.0)?;
            at.set_metadata("best", "0")?;
            failure()
        });
        let (pod, theirs) = (pod.build().unwrap(), model.clone());
        let error = cause(pod.run(move |worker| theirs.train(worker)));
        assert!(
            matches!(&error, PodError::Hook { message, .. } if message.contains("no test set"))
        );
        assert_eq!((pod.batches_done(), pod.failures()), (10, vec![]));

        let model = model.restart();
        let pod = on_threads(&model, saving(model.pod(RUN.shards(2), Every::Epoch)));
        assert_eq!(calls(&model), [10, 20, 30, 40]);
        assert_eq!(model.checksum(&pod), Model::reference(RUN, Mode::sync(3), Every::Epoch));
    }
}

#[test]
fn a_long_hook_fails_no_worker_and_one_that_hangs_stops_the_run() {
    let (run, time) = (Run { samples: 1, batch_size: 1, epochs: 3 }, ManualClock::new());
    let own = Arc::new(OnceLock::<Pod>::new());
    let (clock, theirs) = (time.clone(), Arc::downgrade(&own));
    let pod = run.pod(Mode::default(), 1, &time).hook(Every::Epoch, move |at| {
        let pod = theirs.upgrade().unwrap().get().unwrap().clone();
        clock.advance(if at.epoch() == 1 { 599 * SECOND } else { 601 * SECOND });
        pod.sweep();
        assert_eq!(pod.check().is_ok(), at.epoch() == 1);
        Ok(())
    });
    let pod = own.get_or_init(|| pod.build().unwrap());
    let [mut worker] = join(pod);
    assert_eq!((run.work(&mut worker, 2), pod.failures()), (vec![0, 1], vec![]));
    let _ = worker.try_take();
    let error = cause(pod.check()).to_string();
    assert!(error.contains("hook") && error.contains("take_timeout"), "{error}");
}

#[test]
fn a_rollback_waits_for_the_hook_and_the_hook_itself_cannot_ask_for_one() {
    let (run, folder) =
        (Run { samples: 2, batch_size: 1, epochs: 2 }, tempfile::tempdir().unwrap());
    let (own, (entered, inside)) = (Arc::new(OnceLock::<Pod>::new()), channel());
    let theirs = Arc::downgrade(&own);
    let pod = run.pod(Mode::default(), 1, &ManualClock::new()).hook(Every::Epoch, move |at| {
        let refusal = cause(theirs.upgrade().unwrap().get().unwrap().rollback());
        entered.send(refusal)?;
        assert!(at.store().wait_newer(at.snapshot(), SECOND / 50).is_err());
        Ok(())
    });
    let pod = own.get_or_init(|| pod.checkpoints(Folder::new(folder.path())).build().unwrap());
    let [mut worker] = join(pod);
    pod.save().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop((run.work(&mut worker, 2), worker.try_take().unwrap())));
        assert_eq!(inside.recv().unwrap(), PodError::RollbackInHook);
        pod.rollback().unwrap();
    });
    assert_eq!((pod.batches_done(), run.work(&mut worker, 1)), (2, vec![2]));
    assert!(inside.try_recv().is_err());
}

#[test]
fn it_follows_a_store_that_is_restored_from_outside() {
    let model = Model::new(RUN);
    let (epochs, start) = (Arc::new(Mutex::new(Vec::new())), model.store.to_builder());
    let theirs = epochs.clone();
    let hook = move |at: &Boundary<'_>| {
        theirs.lock().unwrap().push(at.epoch());
        Ok(())
    };
    let [mut worker] = join(&model.plain(RUN.shards(1)).hook(Every::Epoch, hook).build().unwrap());
    model.work(&mut worker, 25);
    model.store.restore(start).unwrap();
    assert_eq!(model.work(&mut worker, 99), 40);
    assert_eq!(*epochs.lock().unwrap(), [1, 2, 1, 2, 3, 4]);
}
