//! The store, helper threads and embeddings.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use paceline::optim::{Adagrad, Adam, Clip, MomentFormat, Optimizer, Sgd};
use paceline::params::{Applier, Bags, Embedding, Snapshot, Store, StoreBuilder};
use paceline::{Error, Threads, checkpoint};

use crate::harness::{FROZEN, never_held_up};

/// Each push of ones lowers the weights by one.
fn builder(len: usize) -> StoreBuilder {
    let builder = Store::builder().optimizer(Sgd::new(1.0));
    builder.tensor("a", [len], vec![0.0; len]).tensor("b", [1], [0.0])
}

fn push(store: &Store) {
    store.push([("a", &[1.0]), ("b", &[1.0])]).unwrap();
}

/// Every version so far was a push to both tensors.
fn assert_whole(snapshot: &Snapshot) {
    let weights = ["a", "b"].map(|name| *snapshot.get(name).unwrap().last().unwrap());
    assert_eq!(weights, [-(snapshot.version() as f32); 2]);
}

#[test]
fn snapshots_pulls_and_pushes() {
    let store = &builder(1).build().unwrap();
    never_held_up(|thread| {
        let (mut worker, mut key) = (store.worker(thread.to_string()).unwrap(), 0);
        move || {
            let held = store.snapshot();
            push(store);
            assert!(worker.pull().version() > held.version());
            let keyed = worker.prepare().gradients([("a", &[1.0]), ("b", &[1.0])]);
            assert!(keyed.keys([(thread as u64, key)]).commit().unwrap().receipt().is_some());
            key += 1;
            [&held, worker.pull()].into_iter().for_each(assert_whole);
        }
    });
}

/// A third thread pushes nonstop, so that the frozen one is often its combiner, or has posted.
#[test]
fn pushes_that_are_combined() {
    let ones = vec![1.0; 40_000];
    let (store, pushes) = (builder(ones.len()).build().unwrap(), AtomicU64::new(0));
    let round = || {
        store.push([("a", &ones[..]), ("b", &ones[..1])]).unwrap();
        pushes.fetch_add(1, Relaxed);
        assert_whole(&store.snapshot());
    };
    std::thread::scope(|scope| {
        let freezes = scope.spawn(|| never_held_up(|_| &round));
        while !freezes.is_finished() {
            round();
        }
    });
    assert_eq!(store.version(), pushes.into_inner());
}

#[test]
fn pushes_with_compact_moments_and_averages() {
    let optimizer = Optimizer::from(Adam::new(0.1)).with_moment_format(MomentFormat::Bits8);
    let (ones, pushes) = ([1.0; 300], AtomicU64::new(0));
    let store = builder(ones.len()).optimizer(optimizer.with_average_decay(0.5)).build().unwrap();
    let round = || {
        store.push([("a", &ones)]).unwrap();
        pushes.fetch_add(1, Relaxed);
        let snapshot = store.snapshot();
        let [weights, averages] =
            [&snapshot, &snapshot.averaged()].map(|it| it.get("a").unwrap()[0]);
        assert!(weights < 0.0 && averages < 0.0);
    };
    never_held_up(|_| &round);
    assert_eq!(store.version(), pushes.into_inner());
}

#[test]
fn pushes_to_different_tensors() {
    let (store, pushes) = (&builder(1).build().unwrap(), &[0, 0].map(AtomicU64::new));
    never_held_up(|thread| {
        move || {
            let name = ["a", "b"][thread];
            store.push([(name, &[1.0])]).unwrap();
            let pushed = pushes[thread].fetch_add(1, Relaxed) + 1;
            assert_eq!(store.snapshot().get(name).unwrap(), [-(pushed as f32)]);
        }
    });
}

#[test]
fn pushes_that_share_helper_threads() {
    let (threads, ones) = (Threads::new(2).unwrap(), vec![1.0; 40_000]);
    let store = builder(ones.len()).threads(&threads).build().unwrap();
    let round = || {
        store.push([("a", &ones[..]), ("b", &ones[..1])]).unwrap();
        assert_whole(&store.snapshot());
    };
    never_held_up(|_| &round);
}

#[test]
fn rates_and_restores() {
    let store = builder(1).build().unwrap();
    let saved = store.to_builder();
    let round = || {
        store.set_learning_rate(0.5).unwrap();
        push(&store);
        store.restore(saved.clone()).unwrap();
    };
    never_held_up(|_| &round);
}

#[test]
fn groups_clips_and_frozen_tensors() {
    let store = builder(1).build().unwrap();
    let round = || {
        store.freeze(["b"]).unwrap();
        store.set_clip(Clip::GlobalNorm(0.5)).unwrap();
        store.push([("a", &[1.0])]).unwrap();
        store.unfreeze(["b"]).unwrap();
        store.split_groups(["b"]).unwrap()[0].set_learning_rate(0.5).unwrap();
        store.set_clip(None).unwrap();
    };
    never_held_up(|_| &round);
}

#[test]
fn added_tensors() {
    let (store, names) = (builder(1).build().unwrap(), AtomicU64::new(0));
    let round = || {
        let tensor = Store::builder().tensor(names.fetch_add(1, Relaxed).to_string(), [], [0.0]);
        let id = store.add_tensors(tensor).unwrap()[0];
        store.push([(id, &[1.0])]).unwrap();
    };
    never_held_up(|_| &round);
}

#[test]
fn statistics_captures_and_workers() {
    let store = &builder(1).build().unwrap();
    never_held_up(|thread| {
        move || {
            let worker = store.worker(thread.to_string()).unwrap();
            worker.push([("a", &[1.0])]).unwrap();
            assert!(!store.stats().workers.is_empty());
            assert_eq!(store.to_builder().tensors().count(), 2);
            store.trim();
        }
    });
}

#[test]
fn submissions_to_an_applier() {
    let store = builder(1).build().unwrap();
    let applier = Applier::with_capacity(&store, 64).unwrap();
    let accepted = &[0, 0].map(AtomicU64::new);
    never_held_up(|thread| {
        let (store, applier) = (&store, &applier);
        move || {
            // The frozen thread submits nonstop, and would otherwise leave the other no room.
            while thread == FROZEN && applier.in_flight() >= 8 {
                std::thread::yield_now();
            }
            let mut gradients = store.new_gradients().unwrap();
            gradients.as_mut_slice().fill(1.0);
            match applier.submit(gradients) {
                Ok(_) => _ = accepted[thread].fetch_add(1, Relaxed),
                Err(refused) => assert!(matches!(refused.error, Error::ApplierFull { .. })),
            }
        }
    });
    applier.flush(Duration::from_secs(60)).unwrap();
    let accepted = accepted.each_ref().map(|count| count.load(Relaxed));
    assert!(accepted.iter().all(|&count| count >= 20), "{accepted:?}");
    assert_eq!(store.version(), accepted[0] + accepted[1]);
    assert_whole(&store.snapshot());
}

#[test]
fn pushes_during_a_save() {
    let (store, folder) = (&builder(1).build().unwrap(), &tempfile::tempdir().unwrap());
    never_held_up(|thread| {
        move || match thread {
            FROZEN => checkpoint::save(store, folder.path().join("saved.safetensors")).unwrap(),
            _ => push(store),
        }
    });
}

#[test]
fn gathers_and_pushes_of_an_embedding() {
    let table = Embedding::builder(2, 16).optimizer(Adagrad::new(0.1)).build().unwrap();
    let round = || {
        let (bags, mut pooled) = (Bags::mean(&[0, 1, 0], &[0]), [0.0; 16]);
        table.push(bags, &[1.0; 16]).unwrap();
        table.push_lossy(bags, &[1.0; 16]).unwrap();
        table.gather(bags, &mut pooled).unwrap();
        assert!(pooled.iter().all(|value| *value < 0.0));
    };
    never_held_up(|_| &round);
}
