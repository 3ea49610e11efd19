//! What a step computes.

use paceline::optim::{AdamW, Clip, Schedule, Sgd};
use paceline::params::Store;
use paceline_mpi::{Error, Outcome, Replica};

use crate::{fill, on_ranks, weights, zeros};

/// Of such different sizes that the order of a sum shows in its bits.
fn gradient(rank: usize, step: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(step << 8 | rank as u64);
    (0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u32(..12)) as f32).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_rank_has_the_bits_of_one_process_that_sums_in_rank_order() {
    on_ranks(&[1, 2, 3], |world| {
        // Empty, fewer than the ranks, sent whole, in slices, and a last round of one value.
        for len in [0, 1, 1_000, 40_001, 65_536 * 6 + 1] {
            let builder = Store::builder().tensor("w", [len], gradient(9, 9, len));
            let builder = builder.optimizer(AdamW::new(0.1)).clip(Clip::GlobalNorm(100.0));
            let alone = builder.clone().build().unwrap();
            let mut replica = Replica::new(world, || builder.build()).unwrap();
            for step in 0..3 {
                let total = (1..=world.size()).sum::<usize>() as f64;
                let term = |rank: usize| -> Vec<f32> {
                    let share = ((rank + 1) as f64 / total) as f32;
                    gradient(rank, step, len).iter().map(|value| share * value).collect()
                };
                let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
                let mean = (0..world.size()).map(term).reduce(add).unwrap();
                let receipt = alone.push([("w", &mean)]).unwrap();

                let own = gradient(world.rank(), step, len);
                replica.gradients_mut().as_mut_slice().copy_from_slice(&own);
                let outcome = replica.step((world.rank() + 1) as f64).unwrap();
                assert_eq!(outcome, Outcome::Applied(receipt));
                assert!(bits(replica.gradients().as_slice()) == bits(&mean), "{len}");
                assert!(bits(&weights(&replica)) == bits(alone.snapshot().get("w").unwrap()));
            }
            let checksum = crc32fast::hash(alone.snapshot().tensor_bytes("w").unwrap());
            assert_eq!(replica.verify().unwrap().checksum, checksum);
        }
    });
}

#[test]
fn ranks_start_from_the_whole_state_of_rank_zero() {
    on_ranks(&[3], |world| {
        // More than one broadcast, with its moments.
        const LEN: usize = 500_000;
        let make = || {
            let builder = Store::builder().tensor("w", [LEN], gradient(0, 0, LEN));
            let builder = builder.tensor("mask", [1], [f32::INFINITY]).freeze(["mask"]);
            let store = builder.optimizer(AdamW::new(0.1).betas(0.5, 0.6)).build()?;
            store.prepare().gradients([("w", &gradient(0, 1, LEN))]).keys([(4, 2)]).commit()?;
            store.set_learning_rate(0.25).map(|()| store)
        };
        let first = || {
            assert_eq!(world.rank(), 0);
            make()
        };
        let (mut replica, alone) = (Replica::new(world, first).unwrap(), make().unwrap());
        assert!(replica.store().snapshot().ledger().contains((4, 2)));
        fill(&mut replica, 1.0);
        replica.step(if world.rank() == 1 { 5.0 } else { 0.0 }).unwrap();
        alone.push([("w", &vec![1.0; LEN])]).unwrap();
        assert_eq!(replica.store().version(), 2);
        assert!(weights(&replica) == alone.snapshot().get("w").unwrap());

        let schedule = || Schedule::custom(|_| 0.5);
        let builder = Store::builder().tensor("w", [1], [0.0]).optimizer(Sgd::new(1.0));
        let first = || builder.clone().schedule(schedule()).build();
        assert!(matches!(Replica::new(world, first), Err(Error::Start { rank: 0, .. })));
        let mut replica = Replica::new_with(world, first, |it| it.schedule(schedule())).unwrap();
        fill(&mut replica, 1.0);
        replica.step(if world.rank() == 0 { 1.0 } else { 0.0 }).unwrap();
        assert_eq!(weights(&replica), [-0.5]);
    });
}

#[test]
fn ranks_with_fewer_batches_follow_the_others_to_the_end() {
    on_ranks(&[2, 3], |world| {
        let mut replica = zeros(world, 40_000);
        let last = world.size() - 1;
        for epoch in 1..=2 {
            replica.store().set_learning_rate(1.0).unwrap();
            // Rank 0 has no batch at all, and what is left in its buffer must not count.
            fill(&mut replica, f32::NAN);
            for batch in 0..2 * world.rank() {
                fill(&mut replica, 1.0);
                replica.step(8.0).unwrap();
                let mut loss = [batch as f32];
                replica.mean(8.0, &mut loss).unwrap();
                assert_eq!(loss, [batch as f32]);
            }
            if world.rank() == last {
                assert_eq!(replica.step(0.0).unwrap(), Outcome::Idle);
                fill(&mut replica, f32::INFINITY);
                assert!(matches!(replica.step(1.0), Err(Error::NonFinite { .. })));
                replica.verify().unwrap();
                replica.store().set_learning_rate(0.5).unwrap();
                fill(&mut replica, 1.0);
                replica.step(1.0).unwrap();
                replica.store().set_learning_rate(0.25).unwrap();
            }
            replica.finish().unwrap();
            assert_eq!(replica.store().learning_rate(), 0.25);
            assert_eq!(replica.store().version(), (epoch * (2 * last + 1)) as u64);
            assert!(weights(&replica) == [-(epoch as f32) * (2.0 * last as f32 + 0.5); 40_000]);
        }
    });
}

#[test]
fn keys_scales_and_means_reach_every_rank() {
    on_ranks(&[3], |world| {
        let (mut replica, rank) = (zeros(world, 1), world.rank() as u64);
        let mut step = |weight: f64, keys: &[(u64, u64)]| {
            fill(&mut replica, 8.0 * (rank + 1) as f32);
            let step = replica.prepare().weight(weight).scale(0.25 / (rank + 1) as f64);
            (step.keys(keys.iter().copied()).commit(), weights(&replica)[0])
        };
        let weight = [1.0, 1.0, 2.0][world.rank()];
        assert!(matches!(step(weight, &[(0, rank)]), (Ok(Outcome::Applied(_)), -2.0)));
        assert!(matches!(step(weight, &[(0, rank)]), (Ok(Outcome::Duplicate), -2.0)));
        let (partly_done, _) = step(weight, &[(0, rank + 1)]);
        assert!(matches!(partly_done, Err(Error::Paceline(paceline::Error::KeyConflict { .. }))));
        assert!(matches!(step(weight, &[(5, 5)]), (Err(Error::Argument { rank: 1, .. }), -2.0)));
        let several: [&[_]; 3] = [&[], &[(1, 2), (1, 0), (1, 3), (1, 0)], &[(1, 1)]];
        assert!(matches!(step(0.0, several[world.rank()]), (Ok(Outcome::Applied(_)), -2.0)));
        let snapshot = replica.store().snapshot();
        assert_eq!(snapshot.ledger().sources().collect::<Vec<_>>(), [0, 1]);
        assert_eq!([0, 1].map(|source| snapshot.ledger().floor(source)), [Some(3), Some(4)]);

        let mut values = [rank as f32, 4.0];
        replica.mean(0.0, &mut values).unwrap();
        assert_eq!(values, [rank as f32, 4.0]);
        replica.mean(weight, &mut values).unwrap();
        assert_eq!(values, [1.25, 4.0]);
    });
}

#[test]
fn a_mean_is_assigned_on_every_rank_even_one_that_has_finished() {
    on_ranks(&[3], |world| {
        let builder = Store::builder().tensor("a", [2], [0.0; 2]).tensor("w", [1], [7.0]);
        let builder = builder.tensor("empty", [0], [0.0; 0]).tensor("b", [1], [0.0]);
        let mut replica = Replica::new(world, || builder.freeze(["a", "b"]).build()).unwrap();
        if world.rank() > 0 {
            let (odd, x) = (world.rank() == 2, world.rank() as f32);
            let good = [("a", &[x, 4.0][..]), ("empty", &[]), ("b", &[-x])];
            type Named<'a> = (&'a str, &'a [f32]);
            let bad: [(&[Named<'_>], _); 4] = [
                (&[("typo", &[x])], "typo"),
                (&[("a", &[x])], "has 1 values"),
                (&[("b", &[x]), ("b", &[x])], "twice"),
                (&[("b", &[x])], "other tensors"),
            ];
            for (bad, text) in bad {
                let values = if odd { bad } else { &good };
                let error = replica.assign_mean(1.0, values.iter().copied()).unwrap_err();
                assert!(error.to_string().contains(text), "{error}");
                assert!(matches!(error, Error::Argument { rank: 2, .. }));
            }
            let refused = replica.assign_mean(1.0, [("b", [if odd { f32::NAN } else { x }])]);
            assert!(matches!(refused, Err(Error::NonFinite { ranks, .. }) if ranks == [2]));
            assert_eq!(replica.assign_mean(0.0, good).unwrap(), Outcome::Idle);
            assert_eq!(replica.assign_mean(1.0, good.into_iter().take(0)).unwrap(), Outcome::Idle);

            let outcome = match odd {
                true => replica.assign_mean(3.0, good.into_iter().rev()),
                false => replica.assign_mean(1.0, good),
            };
            assert!(matches!(outcome, Ok(Outcome::Applied(_))));
        }
        assert_eq!(replica.finish().unwrap(), replica.verify().unwrap());
        let snapshot = replica.store().snapshot();
        let values = ["a", "w", "b"].map(|name| snapshot.get(name).unwrap()).concat();
        assert_eq!((snapshot.version(), values), (1, vec![1.75, 4.0, 7.0, -1.75]));
    });
}

#[test]
fn an_added_tensor_is_trained_once_the_gradients_are_replaced() {
    on_ranks(&[2], |world| {
        let mut replica = zeros(world, 1);
        replica.store().add_tensors(Store::builder().tensor("new", [1], [0.0])).unwrap();
        assert!(replica.gradients_mut().get_mut("new").is_err());
        *replica.gradients_mut() = replica.store().new_gradients().unwrap();
        fill(&mut replica, 1.0);
        replica.step(1.0).unwrap();
        assert_eq!(replica.store().snapshot().get("new").unwrap(), [-1.0]);
    });
}
