//! A pusher frozen at each stage of its write stops no reader and no other pusher.

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Scope, ScopedJoinHandle, scope};
use std::time::Duration;

use super::Store;
use super::stage::WritePoint;
use crate::optim::{AdamW, Sgd};
use crate::sync::Threads;

/// Long enough for any machine. It only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(60);
const STAGES: [WritePoint; 7] = [
    WritePoint::Claimed,
    WritePoint::Loaded,
    WritePoint::Computing,
    WritePoint::Built,
    WritePoint::Announced,
    WritePoint::Swapped,
    WritePoint::Retired,
];

struct Trap {
    stage: WritePoint,
    sprung: Sender<()>,
    thaw: Receiver<()>,
}

thread_local!(static TRAP: RefCell<Option<Trap>> = const { RefCell::new(None) });
thread_local!(static CHUNKS: Cell<usize> = const { Cell::new(0) });

/// Freezes the calling thread the first time that it reaches the stage of its trap.
pub(super) fn reach(stage: WritePoint) {
    CHUNKS.set(CHUNKS.get() + usize::from(stage == WritePoint::Computing));
    if let Some(trap) = TRAP.with_borrow_mut(|trap| trap.take_if(|trap| trap.stage == stage)) {
        trap.sprung.send(()).unwrap();
        trap.thaw.recv_timeout(HANG).expect("the other threads were stopped by the frozen one");
    }
}

/// Starts `push`, and returns when it is frozen at `stage`. The result thaws it.
pub(super) fn freeze<'scope, R: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    stage: WritePoint,
    push: impl FnOnce() -> R + Send + 'scope,
) -> impl FnOnce() -> R {
    let ((sprung, frozen), (thawer, thaw)) = (channel(), channel());
    let thread: ScopedJoinHandle<'scope, _> = scope.spawn(move || {
        TRAP.set(Some(Trap { stage, sprung, thaw }));
        push()
    });
    frozen.recv_timeout(HANG).unwrap();
    move || {
        thawer.send(()).unwrap();
        thread.join().unwrap()
    }
}

#[test]
fn a_pusher_frozen_at_any_stage_stops_nobody_and_is_not_lost() {
    let build = || {
        let builder = Store::builder().tensor("a", [3], [1.0; 3]).tensor("b", [3], [2.0; 3]);
        builder.optimizer(AdamW::new(0.1)).build().unwrap()
    };
    let slow = |store: &Store| store.push([("a", &[1.0; 3]), ("b", &[-1.0; 3])]).unwrap();
    let quick = |store: &Store| store.push([("b", &[0.5; 3])]).unwrap();
    for stage in STAGES {
        let store = build();
        let mut worker = store.worker("reader").unwrap();
        let frozen_version = scope(|scope| {
            let thaw = freeze(scope, stage, || slow(&store));
            assert_eq!(worker.pull().version(), store.snapshot().version(), "{stage:?}");
            for _ in 0..5 {
                assert_eq!(quick(&store).version(), worker.pull().version(), "{stage:?}");
            }
            store.set_learning_rate(0.1).unwrap();
            assert!(store.stats().pushes >= 5);
            thaw().version()
        });

        let replay = build();
        for version in 1..=6 {
            let push = if version == frozen_version { slow } else { quick };
            push(&replay);
        }
        for name in ["a", "b"] {
            assert_eq!(worker.pull().get(name).unwrap(), replay.snapshot().get(name).unwrap());
        }
    }
}

#[test]
fn a_revoked_pusher_drops_its_pass_and_keeps_its_assignment() {
    let (ones, twos) = (&vec![1.0; 1 << 18], &vec![2.0; 1 << 18]);
    let builder = Store::builder().tensor("w", [ones.len()], ones).tensor("mean", [], [0.0]);
    let store = &builder.optimizer(Sgd::new(1.0)).build().unwrap();
    let slow = || {
        let push = store.prepare().gradients([("w", twos)]).assign([("mean", &[5.0])]);
        (push.commit().unwrap().receipt().unwrap(), CHUNKS.get())
    };
    let (receipt, chunks) = scope(|scope| {
        let thaw = freeze(scope, WritePoint::Computing, slow);
        store.push([("w", ones)]).unwrap();
        thaw()
    });
    assert!(CHUNKS.get() > 1);
    assert_eq!(chunks, 1 + CHUNKS.get(), "the chunk that it froze before, and one whole pass");
    assert_eq!((receipt.version(), receipt.grad_norm()), (2, 1024.0));
    assert!(store.snapshot().get("w").unwrap().iter().all(|&weight| weight == -2.0));
    assert_eq!(store.snapshot().get("mean").unwrap(), [5.0]);
}

#[test]
fn a_frozen_push_takes_the_rate_that_was_set_before_it_applied() {
    for stage in [WritePoint::Computing, WritePoint::Built, WritePoint::Announced] {
        let store =
            Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
        scope(|scope| {
            let thaw = freeze(scope, stage, || store.push([("w", &[1.0])]).unwrap());
            store.set_learning_rate(0.25).unwrap();
            assert_eq!(thaw().grad_norm(), 1.0);
        });
        assert_eq!(store.snapshot().get("w").unwrap(), [-0.25], "{stage:?}");
    }
}

#[test]
fn a_pusher_frozen_with_the_helper_threads_stops_no_other() {
    let ones = vec![1.0; 1 << 21];
    let builder = Store::builder().tensor("w", [ones.len()], &ones).optimizer(Sgd::new(1.0));
    let store = builder.threads(&Threads::new(2).unwrap()).build().unwrap();
    let ((sprung, frozen), (thawer, thaw)) = (channel(), channel());
    let pushes = scope(|scope| {
        let pusher = scope.spawn(|| {
            TRAP.set(Some(Trap { stage: WritePoint::Computing, sprung, thaw }));
            // The helper may take every chunk of a push, and so keep the trap from springing.
            let mut pushes = 0;
            while TRAP.with_borrow(Option::is_some) {
                pushes = store.push([("w", &ones)]).map(|_| pushes + 1).unwrap();
            }
            pushes
        });
        frozen.recv_timeout(HANG).unwrap();
        (0..2).for_each(|_| _ = store.push([("w", &ones)]).unwrap());
        thawer.send(()).unwrap();
        pusher.join().unwrap()
    });
    let expected = 1.0 - (pushes + 2) as f32;
    assert!(store.snapshot().get("w").unwrap().iter().all(|&weight| weight == expected));
}

#[test]
fn more_frozen_pushers_than_seats_stop_nobody() {
    let builder = (0..140).fold(Store::builder(), |it, i| it.tensor(i.to_string(), [], [0.0]));
    let store = &builder.optimizer(Sgd::new(1.0)).build().unwrap();
    let push = move |index: usize| store.push([(index.to_string(), &[1.0])]).unwrap();
    scope(|scope| {
        let thaws: Vec<_> =
            (0..140).map(|i| freeze(scope, WritePoint::Built, move || push(i))).collect();
        assert_eq!(push(0).version(), 1);
        thaws.into_iter().for_each(|thaw| assert!(thaw().version() > 1));
    });
    let snapshot = store.snapshot();
    assert_eq!(
        (snapshot.get("0").unwrap(), snapshot.get("139").unwrap()),
        (&[-2.0][..], &[-1.0][..])
    );
}

#[test]
fn a_save_beside_a_push_brings_the_buffers_that_the_next_push_needs() {
    const LEN: usize = 1 << 15;
    let builder = Store::builder().tensor("w", [LEN], [0.0; LEN]).tensor("idle", [LEN], [0.0; LEN]);
    let store = &builder.optimizer(AdamW::new(0.1)).build().unwrap();
    let push = || store.push([("w", &[1.0; LEN])]).unwrap();
    let held = || {
        let memory = store.stats().memory;
        memory.live_bytes + memory.pooled_bytes + memory.pinned_bytes
    };
    push();
    let steady = held();
    store.reserve_spares();
    assert_eq!(held(), steady, "with no push in flight, it brings nothing");

    let _saving = scope(|scope| {
        let thaw = freeze(scope, WritePoint::Computing, push);
        store.reserve_spares();
        (store.to_builder(), thaw())
    });
    let brought = held();
    assert_eq!((brought - steady) / (4 * LEN as u64), 3, "the weights and moments of one tensor");
    (0..3).for_each(|_| _ = push());
    assert_eq!(held(), brought);
}

#[test]
fn a_save_between_two_large_pushes_looks_again() {
    const LEN: usize = 3 << 19;
    let ones = &vec![1.0; LEN];
    let store = Store::builder().tensor("w", [LEN], ones).optimizer(AdamW::new(0.1)).build();
    let store = &store.unwrap();
    let push = || store.push([("w", ones)]).unwrap();
    push();
    let one_set = store.stats().memory.pooled_bytes;
    scope(|scope| {
        let mut thaw = None;
        store.reserve_spares_around(|| thaw = Some(freeze(scope, WritePoint::Computing, push)));
        let spare = store.stats().memory.pooled_bytes;
        thaw.unwrap()();
        assert_eq!(spare, one_set, "besides the set that the push has taken");
    });
}
