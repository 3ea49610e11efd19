//! Which samples are in which batch.

use super::*;

fn samples(shards: &Shards, numbers: std::ops::Range<u64>) -> Vec<usize> {
    numbers.flat_map(|number| shards.batch(number).unwrap().samples()).collect()
}

#[test]
fn every_epoch_is_a_permutation_with_no_padding() {
    for len in (1..70).chain([255, 256, 257, 1000, 4097]) {
        let shards = Shards::builder(len).batch_size(7).epochs(2).seed(len as u64).build().unwrap();
        let an_epoch = len.div_ceil(7) as u64;
        assert_eq!(shards.batches(), 2 * an_epoch);
        for start in [0, an_epoch] {
            assert_eq!(sorted(samples(&shards, start..start + an_epoch)), Vec::from_iter(0..len));
        }
        assert!(shards.batch(2 * an_epoch).is_none());
    }
}

#[test]
fn the_order_follows_the_seed_and_the_epoch_and_can_be_off() {
    let builder = Shards::builder(100).batch_size(100).epochs(2);
    let order =
        |builder: ShardsBuilder, epoch| samples(&builder.build().unwrap(), epoch..epoch + 1);
    assert_eq!(order(builder.clone(), 0), order(builder.clone().workers(9), 0));
    assert_ne!(order(builder.clone(), 0), order(builder.clone(), 1));
    assert_ne!(order(builder.clone(), 0), order(builder.clone().seed(1), 0));
    assert_ne!(order(builder.clone(), 1), order(builder.clone().seed(1), 0));
    assert_eq!(order(builder.shuffle(false), 1), Vec::from_iter(0..100));
}

/// Saved progress names batches by number, so no release or platform may change what they hold.
#[test]
fn the_order_and_the_keys_are_pinned() {
    let shards = Shards::builder(1000).batch_size(4).seed(7).epochs(2).build().unwrap();
    let batch = shards.batch(251).unwrap();
    let found = (batch.samples().collect::<Vec<_>>(), batch.seed(), batch.key());
    assert_eq!(found, (vec![357, 875, 155, 696], 15148122421424377323, (6001175576711583572, 251)));
    assert_ne!(batch.seed(), shards.batch(1).unwrap().seed());
}

#[test]
fn each_sample_is_as_likely_in_each_place() {
    let shards = Shards::builder(10).batch_size(10).epochs(20_000).build().unwrap();
    let mut counts = [[0.0f64; 10]; 10];
    for epoch in 0..20_000 {
        let order = shards.batch(epoch).unwrap().samples();
        order.enumerate().for_each(|(place, sample)| counts[place][sample] += 1.0);
    }
    let chi_squared: f64 =
        counts.as_flattened().iter().map(|n| (n - 2000.0).powi(2) / 2000.0).sum();
    // Near 90 for a fair shuffle, with a deviation of 14.
    assert!(chi_squared < 150.0, "{chi_squared}");
}

#[test]
fn huge_data_sets_take_no_memory() {
    for len in [1_000_000_000, usize::MAX] {
        let shards = Shards::builder(len).batch_size(1000).workers(2).epochs(u64::MAX);
        let workers = join::<2>(&shards.build().unwrap());
        let mut seen = sorted(workers.iter().flat_map(|worker| work(worker, 3)).collect());
        seen.dedup();
        assert_eq!(seen.len(), 6000);
        assert!(seen[0] < len / 100 && seen[5999] > len / 100 * 99 && seen[5999] < len);
    }
}

#[test]
fn each_list_starts_with_its_rank_and_is_shuffled_by_itself() {
    let lists = [Vec::from_iter(100..125), vec![], vec![7, 8, 9]];
    let builder = Shards::of_lists(lists.clone()).batch_size(2).balance(false);
    let workers = join::<3>(&builder.clone().workers(3).build().unwrap());
    let read = workers.each_ref().map(|worker| work(worker, 99));
    assert_ne!(read[0], lists[0]);
    assert_eq!(read.map(sorted), lists);

    let [only] = join(&builder.build().unwrap());
    assert_eq!(sorted(work(&only, 99)), sorted(lists.concat()));
}

#[test]
fn bad_settings_are_refused_by_name() {
    for (builder, name) in [
        (singles(0), "samples"),
        (Shards::of_lists([[]; 2]), "samples"),
        (Shards::of_lists([[0]; 0]), "samples"),
        (singles(1).batch_size(0), "batch_size"),
        (singles(1).epochs(0), "epochs"),
        (singles(1).workers(0), "workers"),
        (singles(1).workers(1025), "workers"),
        (singles(1).max_variation(f64::NAN), "max_variation"),
        (singles(1).slow_below(-1.0), "slow_below"),
        (singles(1).lease_timeout(Duration::ZERO), "lease_timeout"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
    assert!(singles(1).build().unwrap().join(1024).unwrap_err().to_string().contains("rank"));
}

#[test]
fn lists_that_do_not_fit_in_memory_are_refused() {
    let long = Shards::of_lists([0..3, 0..usize::MAX / 16]).build();
    let many = Shards::of_lists(std::iter::repeat(0..1)).build();
    assert!([long, many].iter().all(|it| matches!(it, Err(paceline::Error::OutOfMemory { .. }))));
}
