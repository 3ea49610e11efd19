//! What a pod's commits carry besides dense gradients, and its hook, against other workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use loom::thread::spawn;
use paceline_loom::clock::ManualClock;
use paceline_loom::optim::Sgd;
use paceline_loom::params::{Embedding, Store};
use paceline_loom::pod::{Commit, Every, Lease, Mode, Pod, PodBuilder, Worker};
use paceline_loom::shards::Shards;

use crate::model;

const SILENCE: Duration = Duration::from_secs(31);

/// One batch an epoch, with a table of one value.
fn builder(mode: Mode, epochs: u64, time: &ManualClock) -> (PodBuilder, Embedding) {
    let store = Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
    let table = Embedding::builder(1, 1).optimizer(Sgd::new(1.0)).build().unwrap();
    let shards = Shards::builder(1).batch_size(1).epochs(epochs).clock(time.clock());
    (Pod::builder(&store, shards).mode(mode).sweep_interval(None).embedding("t", &table), table)
}

fn join(builder: PodBuilder) -> (Pod, [Worker; 2]) {
    let pod = builder.build().unwrap();
    let workers = [0, 1].map(|rank| pod.join(rank).unwrap());
    (pod, workers)
}

/// It adds 1 to the weight and to the table.
fn lease(worker: &mut Worker) -> Option<Lease> {
    let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() else { return None };
    let mut update = lease.split().2;
    update.gradient_mut("w").unwrap()[0] = -1.0;
    update.sparse_gradient("t", &[0], &[-1.0]).unwrap();
    Some(lease)
}

fn value(table: &Embedding) -> f32 {
    let mut value = [0.0];
    table.gather(&[0], &mut value).unwrap();
    value[0]
}

#[test]
fn sparse_updates_and_figures_against_a_redone_batch_count_once() {
    model(1, || {
        let time = ManualClock::new();
        let (builder, table) = builder(Mode::asynchronous(), 1, &time);
        let (pod, [mut first, mut second]) = join(builder);
        let mut ours = lease(&mut first).unwrap();
        time.advance(SILENCE);
        let mut theirs = lease(&mut second).unwrap();
        for lease in [&mut ours, &mut theirs] {
            lease.split().2.figure("loss", 2.0).unwrap();
        }
        let other = spawn(move || (second.commit(theirs).unwrap(), second));
        let (ours, (theirs, _second)) = (first.commit(ours).unwrap(), other.join().unwrap());
        assert!(matches!(
            (ours, theirs),
            (Commit::Applied, Commit::Duplicate) | (Commit::Duplicate, Commit::Applied)
        ));
        assert_eq!((value(&table), pod.figures()[0].samples), (1.0, 1));
    });
}

#[test]
fn the_next_step_against_a_stalled_closers_rows_sees_them_once() {
    model(1, || {
        let time = ManualClock::new();
        let (builder, table) = builder(Mode::sync(1), 2, &time);
        let (_pod, [mut first, mut second]) = join(builder);
        let (ours, theirs) = (lease(&mut first).unwrap(), table.clone());
        let other = spawn(move || {
            time.advance(SILENCE);
            if let Some(next) = lease(&mut second).filter(|it| it.batch().number() == 1) {
                assert_eq!((value(&theirs), next.snapshot().version()), (1.0, 1));
            }
            second
        });
        first.commit(ours).unwrap();
        let _second = other.join().unwrap();
        assert_eq!(value(&table), 1.0);
    });
}

#[test]
fn of_two_takers_one_calls_the_hook_and_the_next_batch_has_its_settings() {
    model(2, || {
        let (builder, _) = builder(Mode::asynchronous(), 3, &ManualClock::new());
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let (pod, [mut first, mut second]) = join(builder.hook(Every::Epoch, move |at| {
            counted.fetch_add(1, Ordering::Relaxed);
            Ok(at.store().set_learning_rate(0.5)?)
        }));
        let epoch = lease(&mut first).unwrap();
        first.commit(epoch).unwrap();
        let take = |worker: &mut Worker| {
            let lease = lease(worker);
            assert!(lease.is_none() || worker.pod().store().learning_rate() == 0.5);
            lease
        };
        let other = spawn(move || (take(&mut second), second));
        let (ours, (theirs, _second)) = (take(&mut first), other.join().unwrap());
        assert!(ours.is_some() != theirs.is_some());
        assert_eq!((calls.load(Ordering::Relaxed), pod.batches_done()), (1, 1));
    });
}

#[test]
fn two_new_names_of_figures_against_the_last_room_for_one() {
    model(2, || {
        let (builder, _) = builder(Mode::asynchronous(), 2, &ManualClock::new());
        let (_pod, mut workers) = join(builder);
        let [mut ours, mut theirs] = workers.each_mut().map(|it| lease(it).unwrap());
        (0..63).for_each(|name| ours.split().2.figure(&name.to_string(), 0.0).unwrap());
        let other = spawn(move || (theirs.split().2.figure("theirs", 0.0).is_ok(), theirs));
        assert_ne!(ours.split().2.figure("ours", 0.0).is_ok(), other.join().unwrap().0);
    });
}
