//! Workers of different speeds, in simulated time.

use paceline::clock::ManualClock;
use paceline::shards::WorkerStatus;

use super::*;

/// Runs workers whose batches take these seconds, until the end or for `limit` seconds.
fn simulate<const N: usize>(
    builder: ShardsBuilder,
    seconds: [u64; N],
    limit: u64,
) -> (Shards, [Worker; N], u64) {
    let time = ManualClock::new();
    let shards = builder.workers(N).clock(time.clock()).build().unwrap();
    let workers = join::<N>(&shards);
    let mut held: [Option<(u64, Lease)>; N] = [const { None }; N];
    for now in 0.. {
        for held in &mut held {
            if let Some((_, lease)) = held.take_if(|(end, _)| *end == now) {
                assert!(lease.commit().unwrap());
            }
        }
        if now == limit || shards.batches_done() == shards.batches() {
            return (shards, workers, now);
        }
        for (rank, held) in held.iter_mut().enumerate().filter(|(_, held)| held.is_none()) {
            *held = lease(&workers[rank]).map(|lease| (now + seconds[rank], lease));
        }
        time.advance(SECOND);
    }
    unreachable!()
}

fn owned(shards: &Shards) -> Vec<u64> {
    shards.workers().iter().map(|worker| worker.owned).collect()
}

#[test]
fn batches_move_in_proportion_to_speed_once_the_variation_is_past_the_limit() {
    let ratio = |builder, seconds| {
        let (shards, _workers, _) = simulate(builder, seconds, 200);
        owned(&shards)[0] as f64 / owned(&shards)[1] as f64
    };
    let near =
        |ratio: f64, expected: f64| assert!((ratio / expected - 1.0).abs() < 0.02, "{ratio}");
    near(ratio(singles(100_000), [1, 3]), 3.0);
    near(ratio(singles(100_000).balance(false), [1, 3]), 1.0);
    // These vary by 0.17.
    near(ratio(singles(100_000), [5, 7]), 1.0);
    near(ratio(singles(100_000).max_variation(0.1), [5, 7]), 1.4);
}

#[test]
fn an_idle_worker_takes_from_the_one_furthest_behind() {
    let lists = Shards::of_lists([0..1, 100..110, 200..240]).batch_size(1).shuffle(false);
    let shards = lists.workers(3).build().unwrap();
    let [first, _second, _third] = join(&shards);
    assert_eq!(work(&first, 2), [0, 220]);
    assert_eq!(owned(&shards), [19, 10, 20]);
}

#[test]
fn a_worker_that_joins_late_gets_work() {
    let shards = singles(100).build().unwrap();
    let [first] = join(&shards);
    work(&first, 20);
    assert_eq!(work(&shards.join(5).unwrap(), 2), [60, 61]);
}

#[test]
fn with_one_worker_ten_times_slower_the_epoch_ends_near_the_ideal() {
    for batches in [200, 314, 938, 5000] {
        let (.., seconds) = simulate(singles(batches), [1, 1, 1, 10], u64::MAX);
        assert!(seconds as f64 <= 1.05 * batches as f64 / 3.1, "{seconds} s for {batches}");
    }
    assert_eq!(simulate(singles(200).balance(false), [1, 1, 1, 10], u64::MAX).2, 500);
}

#[test]
fn throughput_is_tracked_and_a_worker_under_the_rate_is_slow() {
    let builder = Shards::builder(10_000).batch_size(10).slow_below(3.0);
    let (shards, _workers, _) = simulate(builder, [1, 5], 20);
    let stats = shards.workers().into_iter();
    let stats: Vec<_> =
        stats.map(|it| (it.status, it.samples, it.batches, it.throughput)).collect();
    assert_eq!(
        stats,
        [(WorkerStatus::Active, 200, 20, Some(10.0)), (WorkerStatus::Slow, 40, 4, Some(2.0))]
    );
}
