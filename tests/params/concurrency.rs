//! Many threads at once: every version equals the pushes applied one by one in version order.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Instant;

use paceline::Threads;
use paceline::optim::{AdamW, Clip, Schedule, Sgd};
use paceline::params::{Receipt, Snapshot, Store};

use crate::{HANG, pair, values};

/// The last is large enough to be shared with helper threads.
const SIZES: [usize; 20] =
    [3, 0, 1, 17, 64, 5, 300, 2, 9, 33, 4, 4, 4, 4, 4, 4, 4, 1000, 7, 33_000];

fn build(clip: Option<Clip>, threads: usize) -> Store {
    let builder = Store::builder().optimizer(AdamW::new(0.01)).clip(clip);
    let tensors = SIZES.iter().enumerate();
    tensors
        .fold(builder, |builder, (i, &len)| builder.tensor(i.to_string(), [len], vec![0.5; len]))
        .group(["3", "6"], Sgd::new(0.01).momentum(0.9))
        .schedule(Schedule::cosine(500, 0.1).warmup(10))
        .threads(&Threads::new(threads).unwrap())
        .build()
        .unwrap()
}

/// The push that `seed` stands for: gradients for some tensors, and now and then an assignment.
fn push(store: &Store, seed: u64) -> Receipt {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (share, assigned) = ([0.05, 0.3, 1.0][rng.usize(..3)], rng.usize(..3 * SIZES.len()));
    let (mut gradients, mut assignments) = (Vec::new(), Vec::new());
    for (index, &len) in SIZES.iter().enumerate() {
        if rng.f32() < share {
            let values: Vec<f32> = (0..len).map(|_| rng.f32() - 0.5).collect();
            let list = if index == assigned { &mut assignments } else { &mut gradients };
            list.push((index.to_string(), values));
        }
    }
    rng.shuffle(&mut gradients);
    let push = store.prepare().gradients(gradients.iter().map(|(name, values)| (name, values)));
    let push = push.assign(assignments.iter().map(|(name, values)| (name, values)));
    push.keys([(seed >> 32, seed & 0xFFFF)]).commit().unwrap().receipt().unwrap()
}

fn digest(snapshot: &Snapshot) -> (u64, u32) {
    let mut hasher = crc32fast::Hasher::new();
    snapshot.tensors().iter().for_each(|it| hasher.update(snapshot.tensor_bytes(it.id()).unwrap()));
    hasher.update(format!("{:?}", snapshot.ledger()).as_bytes());
    (snapshot.version(), hasher.finalize())
}

#[test]
fn a_serial_replay_gives_the_same_bits_for_every_snapshot_taken() {
    for (clip, threads) in [(None, 1), (Some(Clip::GlobalNorm(1.0)), 2)] {
        let store = &build(clip, threads);
        let work = |rank: u64| {
            let round = |n| {
                // Held across the push, and read after it, while its buffers could be reused.
                let (snapshot, seed) = (store.snapshot(), rank << 32 | n);
                let receipt = push(store, seed);
                (
                    (receipt.version(), (seed, receipt)),
                    [digest(&snapshot), digest(&store.snapshot())],
                )
            };
            (0..200).map(round).collect::<Vec<_>>()
        };
        let (pushes, seen): (BTreeMap<_, _>, Vec<_>) = thread::scope(|scope| {
            let threads: Vec<_> = (0..6).map(|rank| scope.spawn(move || work(rank))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).unzip()
        });
        assert!(pushes.keys().copied().eq(1..=1200));

        let replay = build(clip, 1);
        let mut expected = vec![digest(&replay.snapshot())];
        for (seed, receipt) in pushes.into_values() {
            assert_eq!(push(&replay, seed), receipt);
            expected.push(digest(&replay.snapshot()));
        }
        for seen in seen.into_iter().flatten() {
            assert_eq!(seen, expected[seen.0 as usize]);
        }
    }
}

#[test]
fn a_pusher_slower_than_the_patience_is_not_starved_by_a_quick_one() {
    thread_local!(static SLOW: Cell<bool> = const { Cell::new(false) });
    let (quick_pushes, done) = (Arc::new(AtomicU64::new(0)), AtomicBool::new(false));
    let seen = quick_pushes.clone();
    // The slow pusher shows no life for 20 ms, or until the quick one has overtaken it.
    let schedule = Schedule::custom(move |_| {
        let (start, before) = (Instant::now(), seen.load(Relaxed));
        while SLOW.get() && seen.load(Relaxed) == before && start.elapsed().as_millis() < 20 {
            thread::yield_now();
        }
        1.0
    });
    let (store, start) = (pair().schedule(schedule).build().unwrap(), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                assert!(start.elapsed() < HANG, "the slow pusher starved");
                store.push([("a", &[0.0; 2])]).unwrap();
                quick_pushes.fetch_add(1, Relaxed);
            }
        });
        SLOW.set(true);
        (0..20).for_each(|_| _ = store.push([("a", &[1.0; 2])]).unwrap());
        done.store(true, Relaxed);
    });
    assert_eq!(values(&store, "a"), [-20.0; 2]);
}

#[test]
fn pushes_additions_and_rate_changes_lose_nothing_to_each_other() {
    let store = &pair().build().unwrap();
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                for n in 0..100 {
                    let more = Store::builder().tensor(format!("{rank}.{n}"), [], [0.0]);
                    let id = store.add_tensors(more).unwrap()[0];
                    store.set_learning_rate(1.0).unwrap();
                    store.push([(id, &[1.0][..]), (store.id("a").unwrap(), &[1.0; 2])]).unwrap();
                }
            });
        }
    });
    let snapshot = store.snapshot();
    assert_eq!(
        (snapshot.version(), snapshot.tensors().len(), values(store, "a")[0]),
        (600, 302, -300.0)
    );
    assert!(snapshot.tensors()[2..].iter().all(|it| snapshot.get(it.id()).unwrap() == [-1.0]));
}

/// Pushes of the whole model are the ones that get combined.
#[test]
fn whole_pushes_in_tight_loops_replay_to_the_same_bits_and_all_get_their_turn() {
    let gradient = |rank: usize| Vec::from_iter((0..33_000).map(|at| ((at + rank) % 7) as f32));
    let gradients = &Vec::from_iter((0..6).map(gradient));
    let push = |store: &Store, rank: usize| {
        let tensors = SIZES.iter().enumerate();
        store.push(tensors.map(|(i, &len)| (i.to_string(), &gradients[rank][..len]))).unwrap()
    };
    let (store, served) = (&build(None, 1), &AtomicU64::new(0));
    let pushes: BTreeMap<_, _> = thread::scope(|scope| {
        // Each goes on until all have had 30 turns.
        let work = move |rank| {
            let receipts = (1..).map_while(|turn| {
                let receipt = (served.load(Relaxed) < 6).then(|| push(store, rank))?;
                served.fetch_add(u64::from(turn == 30), Relaxed);
                Some((receipt.version(), (rank, receipt)))
            });
            Vec::from_iter(receipts)
        };
        let threads = Vec::from_iter((0..6).map(|rank| scope.spawn(move || work(rank))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let replay = build(None, 1);
    pushes.into_values().for_each(|(rank, receipt)| assert_eq!(push(&replay, rank), receipt));
    assert_eq!(digest(&store.snapshot()), digest(&replay.snapshot()));
}
