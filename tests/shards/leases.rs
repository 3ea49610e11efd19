//! Leases that are committed, dropped and left to expire.

use paceline::Error;
use paceline::clock::ManualClock;
use paceline::shards::{ShardsError, WorkerStatus};

use super::*;

#[test]
fn few_samples_on_many_workers_count_once_an_epoch() {
    for (samples, count, balance) in [(5, 2, true), (5, 2, false), (3, 7, true), (3, 7, false)] {
        let builder = Shards::builder(samples).batch_size(1).workers(count).balance(balance);
        let shards = builder.epochs(2).build().unwrap();
        let workers: Vec<_> = (0..count).map(|rank| shards.join(rank).unwrap()).collect();
        let read = workers.iter().cycle().take(100).flat_map(|worker| work(worker, 1)).collect();
        assert_eq!(sorted(read), Vec::from_iter((0..2 * samples).map(|it| it / 2)));
        assert!(workers.iter().all(|worker| worker.take().unwrap().is_none()));
        assert_eq!(shards.epoch(), 2);
    }
}

#[test]
fn when_a_worker_leaves_only_what_is_not_done_remains() {
    let shards = singles(8).workers(2).balance(false).build().unwrap();
    let [first, second] = join(&shards);
    assert_eq!(work(&first, 99), [0, 1, 2, 3]);
    drop(second);
    assert_eq!(work(&first, 99), [4, 5, 6, 7]);
    assert_eq!(shards.workers()[1].status, WorkerStatus::Absent);
}

#[test]
fn a_worker_with_fewer_batches_leaves_and_the_other_finishes() {
    let shards = Shards::of_lists([0..2, 2..5]).batch_size(1).workers(2).build().unwrap();
    let [first, second] = join(&shards);
    assert_eq!(sorted(work(&first, 2)), [0, 1]);
    drop(first);
    assert_eq!(sorted(work(&second, 99)), [2, 3, 4]);
    assert!(second.take().unwrap().is_none());
}

#[test]
fn a_dropped_lease_is_issued_again_and_stays_home_without_balancing() {
    for (balance, expected) in [(true, vec![0, 1]), (false, vec![1])] {
        let [first, second] = join(&singles(2).workers(2).balance(balance).build().unwrap());
        drop(lease(&first));
        assert_eq!(work(&second, 9), expected);
        assert_eq!(work(&first, 9).len(), 2 - expected.len());
    }
}

#[test]
fn an_expired_lease_is_redone_and_counts_once() {
    let time = ManualClock::new();
    let shards = singles(1).clock(time.clock()).lease_timeout(5 * SECOND).build().unwrap();
    let [first, second] = join(&shards);
    let late = lease(&first).unwrap();
    time.advance(4 * SECOND);
    first.heartbeat().unwrap();
    time.advance(4 * SECOND);
    assert!(second.try_take().unwrap().is_pending());
    time.advance(2 * SECOND);
    assert_eq!(work(&second, 9), [0]);
    assert_eq!(shards.workers()[0].status, WorkerStatus::Failed);
    assert!(!late.commit().unwrap());
    assert_eq!(Vec::from_iter(shards.workers().iter().map(|it| it.samples)), [0, 1]);
}

#[test]
fn a_failed_worker_can_return_or_be_replaced() {
    let time = ManualClock::new();
    let shards = singles(8).workers(2).balance(false).clock(time.clock()).build().unwrap();
    let [first, second] = join(&shards);
    assert!(matches!(shards.join(1), Err(Error::Shards(ShardsError::RankTaken { rank: 1, .. }))));
    assert_eq!(work(&second, 1), [4]);
    time.advance(31 * SECOND);
    assert_eq!(work(&first, 5), [0, 1, 2, 3, 5]);
    assert_eq!(work(&second, 1), [6]);
    assert!(first.try_take().unwrap().is_pending(), "the rest is the second's again");

    time.advance(31 * SECOND);
    let third = shards.join(1).unwrap();
    assert!(matches!(second.try_take(), Err(Error::Shards(ShardsError::Replaced { .. }))));
    drop(second);
    assert_eq!(work(&third, 9), [7]);
}

#[test]
fn a_rank_that_never_joins_loses_its_range() {
    let time = ManualClock::new();
    let shards = singles(4).workers(2).balance(false).clock(time.clock()).build().unwrap();
    let [only] = join(&shards);
    assert_eq!(work(&only, 9), [0, 1]);
    time.advance(31 * SECOND);
    assert_eq!(work(&only, 9), [2, 3]);
}

#[test]
fn a_forgotten_lease_expires_although_its_worker_keeps_asking() {
    let time = ManualClock::new();
    let [only] = join(&singles(1).clock(time.clock()).build().unwrap());
    let _forgotten = lease(&only);
    for _ in 0..3 {
        time.advance(10 * SECOND);
        assert!(only.try_take().unwrap().is_pending());
    }
    time.advance(SECOND);
    assert_eq!(work(&only, 9), [0]);
}

#[test]
fn the_next_epoch_does_not_wait_for_a_straggler() {
    let shards = singles(2).workers(2).epochs(2).build().unwrap();
    let [first, second] = join(&shards);
    let held = lease(&second).unwrap();
    assert_eq!((work(&first, 9), shards.epoch()), (vec![0, 0, 1], 0));
    held.commit().unwrap();
    assert_eq!(shards.epoch(), 2);
}

#[test]
fn a_wait_in_which_nothing_moves_times_out() {
    let shards = singles(1).take_timeout(Duration::from_millis(5)).build().unwrap();
    let [first, second] = join(&shards);
    let _held = lease(&first);
    assert!(matches!(second.take(), Err(Error::Timeout { .. })));
}

#[test]
fn threads_that_panic_lose_no_batch() {
    let shards = Shards::builder(5000).batch_size(3).workers(6).epochs(3).build().unwrap();
    let (sender, read) = std::sync::mpsc::channel();
    let threads = join::<6>(&shards).map(|worker| {
        let sender = sender.clone();
        let held = (worker.rank() % 2 == 1).then(|| lease(&worker));
        std::thread::spawn(move || {
            if let Some(_lease) = held {
                std::panic::resume_unwind(Box::new(()));
            }
            while let Some(lease) = worker.take().unwrap() {
                lease.batch().samples().for_each(|sample| sender.send(sample).unwrap());
                assert!(lease.commit().unwrap());
            }
        })
    });
    assert_eq!(threads.map(|it| it.join().is_ok()), [true, false, true, false, true, false]);
    assert_eq!(sorted(read.try_iter().collect()), Vec::from_iter((0..15_000).map(|it| it / 3)));
    assert_eq!(shards.workers()[1].status, WorkerStatus::Failed);
}
