//! What a commit carries besides a gradient for every tensor.

use paceline::optim::Sgd;
use paceline::params::{DataType, Selection};

use super::model::count;
use super::*;

type Filled = paceline::Result<()>;

fn store() -> Store {
    let store = Store::builder().tensor("w", [], [1.0]).tensor("head", [], [1.0]);
    let store = store.tensor("running_var", [], [1.91]).tensor("mask", [2], [0.0; 2]);
    let store = store.tensor_bytes("count", [], DataType::I64, &[0; 8]);
    let store = store.tensor_bytes("flags", [2], DataType::Bool, &[0; 2]).freeze(["mask"]);
    store.optimizer(AdamW::new(0.01).weight_decay(0.1)).build().unwrap()
}

fn train(
    store: &Store,
    shards: ShardsBuilder,
    mode: Mode,
    fill: impl Fn(&mut Lease) -> Filled,
) -> Pod {
    let pod = Pod::builder(store, shards).mode(mode).sweep_interval(None).build().unwrap();
    let [mut worker] = join(&pod);
    while let Some(mut lease) = worker.take().unwrap() {
        fill(&mut lease).unwrap();
        worker.commit(lease).unwrap();
    }
    pod
}

fn singles(batches: usize) -> ShardsBuilder {
    Run::singles(batches).shards(1)
}

fn value(pod: &Pod, name: &str) -> f32 {
    pod.store().snapshot().get(name).unwrap()[0]
}

#[test]
fn a_lease_that_is_cleared_commits_only_what_is_written_after() {
    let pod = train(&store(), singles(1), Mode::asynchronous(), |lease| {
        lease.gradients_mut().as_mut_slice().fill(f32::NAN);
        lease.split().2.increment("count", 1)?;
        lease.clear();
        lease.split().2.gradient_mut("w").map(|it| it[0] += 1.0)
    });
    let changed = ["w", "head", "count"].map(|it| pod.store().snapshot().changed_at(it).unwrap());
    assert_eq!(changed, [1, 0, 0]);
}

#[test]
fn a_tensor_that_no_update_names_sits_out_2000_commits() {
    for mode in all_modes() {
        let fill = |lease: &mut Lease| lease.split().2.gradient_mut("w").map(|it| it[0] = 1.0);
        let pod = train(&store(), singles(2000), mode, fill);
        assert_eq!([value(&pod, "head"), value(&pod, "running_var")], [1.0, 1.91], "{mode:?}");
        assert_eq!(pod.store().snapshot().changed_at("head").unwrap(), 0);
        assert!(value(&pod, "w") < 0.0 && pod.warnings().is_empty());
    }
}

#[test]
fn one_pattern_keeps_statistics_out_of_2000_whole_buffers() {
    let store = Store::builder().tensor("w", [], [1.0]).tensor("bn.running_var", [], [1.91]);
    let store = store.freeze_matching(Selection::pattern("*.running_*"));
    let store = store.optimizer(AdamW::new(0.01).weight_decay(0.1)).build().unwrap();
    let fill = |lease: &mut Lease| lease.gradients_mut().get_mut("w").map(|it| it[0] = 1.0);
    let pod = train(&store, singles(2000), Mode::default(), fill);
    assert_eq!((value(&pod, "bn.running_var"), pod.warnings()), (1.91, vec![]));
}

#[test]
fn a_whole_buffer_keeps_its_zeros_with_one_warning_that_names_what_only_decays() {
    for mode in all_modes() {
        let pod = train(&store(), singles(1000), mode, |lease| {
            lease.split().2.assign("running_var", &[2.0])?;
            lease.gradients_mut().get_mut("w").map(|it| it[0] = 1.0)
        });
        let decayed = 0.999f32.powi(pod.store().version() as i32);
        assert!((value(&pod, "head") - decayed).abs() < 1e-4, "{mode:?}");
        assert_eq!(value(&pod, "running_var"), 2.0);
        let [warning] = &pod.warnings()[..] else { panic!("{:?}", pod.warnings()) };
        assert_eq!(warning.kind, WarningKind::UnusedTensor);
        assert!(warning.message.starts_with("\"head\"") && warning.message.contains("it: 1)"));
    }
}

#[test]
fn a_tensor_that_only_some_batches_name_counts_as_zero_in_the_others() {
    for (mode, batch) in [Mode::sync(4), Mode::quorum(4), Mode::bulk(4)].into_iter().zip([0, 2, 3])
    {
        let store =
            store().to_builder().reset_optimizer().optimizer(Sgd::new(1.0)).build().unwrap();
        let pod = train(&store, singles(8), mode, |lease| {
            let (this, _, mut update) = lease.split();
            match this.number() == batch {
                true => update.gradient_mut("head").map(|it| it[0] = 8.0),
                false => Ok(()),
            }
        });
        assert_eq!(value(&pod, "head"), -1.0, "{mode:?}");
        assert_eq!(store.snapshot().changed_at("head").unwrap(), 1);
    }
}

#[test]
fn assignments_are_averaged_by_sample_count_and_masks_and_integers_come_through() {
    for mode in [Mode::sync(4), Mode::quorum(4), Mode::bulk(4)] {
        // Batches of 3, 3, 3 and 1 samples. The third assigns no statistic, and gives it a gradient.
        let pod = train(&store(), Shards::builder(10).batch_size(3), mode, |lease| {
            let (batch, _, mut update) = lease.split();
            match batch.number() as usize {
                2 => update.gradient_mut("running_var")?[0] = 5.0,
                3 => update.assign_bytes("running_var", &16f32.to_ne_bytes())?,
                number => update.assign("running_var", &[[1.0, 3.0][number]])?,
            }
            update.assign("mask", &[0.1, f32::NEG_INFINITY])?;
            update.assign_bytes("flags", &[1, u8::from(batch.number() == 3)])?;
            update.increment("count", batch.size() as i64)
        });
        let snapshot = pod.store().snapshot();
        assert_eq!((value(&pod, "running_var"), count(&snapshot)), (4.0, 10), "{mode:?}");
        assert_eq!(snapshot.get("mask").unwrap(), [0.1, f32::NEG_INFINITY]);
        assert_eq!((snapshot.tensor_bytes("flags").unwrap(), snapshot.version()), (&[1, 1][..], 1));
    }
}

#[test]
fn counts_from_one_stale_snapshot_all_arrive() {
    let pod = Pod::builder(&store(), singles(3).workers(3)).build().unwrap();
    let mut workers = join::<3>(&pod);
    let leases = workers.each_mut().map(|worker| worker.take().unwrap().unwrap());
    for (worker, mut lease) in workers.iter_mut().zip(leases) {
        lease.split().2.increment("count", 1).unwrap();
        worker.commit(lease).unwrap();
    }
    assert_eq!(count(&pod.store().snapshot()), 3);
}

#[test]
fn a_mistake_is_refused_at_once_and_leaves_the_update_as_it_was() {
    let pod = train(&store(), singles(1), Mode::sync(1), |lease| {
        let (_, _, mut update) = lease.split();
        update.gradient_mut("w")?[0] = 1.0;
        update.assign("running_var", &[2.0])?;
        update.increment("count", 1)?;
        for (result, expected) in [
            (update.gradient_mut("nothing").map(drop), "no tensor"),
            (update.gradient_mut("mask").map(drop), "frozen"),
            (update.gradients_mut(["head", "head"]).map(drop), "twice"),
            (update.gradients_mut(["head", "running_var"]).map(drop), "twice"),
            (update.assign("w", &[0.0]), "twice"),
            (update.assign("head", &[0.0; 2]), "2 values"),
            (update.assign("count", &[0.0]), "expected floats"),
            (update.assign_bytes("count", &[0; 8]), "twice"),
            (update.assign_bytes("flags", &[0]), "in bytes"),
            (update.increment("head", 1), "expected integers"),
            (update.sparse_gradient("users", &[0], &[1.0]), "no table \"users\""),
            (update.figure("", 1.0), "name"),
        ] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        Ok(())
    });
    assert_eq!([value(&pod, "head"), value(&pod, "running_var")], [1.0, 2.0]);
    assert_eq!((count(&pod.store().snapshot()), pod.figures()), (1, vec![]));
}

#[test]
fn a_value_that_the_store_cannot_take_refuses_the_batch_and_fails_no_worker() {
    let poisons: [fn(&mut Update<'_>) -> Filled; 2] = [
        |update| update.assign("running_var", &[f32::NAN]),
        |update| update.increment("count", i64::MAX).and(update.increment("count", 1)),
    ];
    for (mode, poison) in all_modes().into_iter().flat_map(|mode| poisons.map(|it| (mode, it))) {
        let pod = Pod::builder(&store(), singles(1)).mode(mode).build().unwrap();
        let error = cause(pod.run(move |worker| {
            while let Some(mut lease) = worker.take()? {
                poison(&mut lease.split().2)?;
                worker.commit(lease)?;
            }
            Ok(())
        }));
        assert!(matches!(error, PodError::BatchRefused { attempts: 3, .. }), "{mode:?} {error}");
        assert_eq!((pod.store().version(), pod.failures()), (0, vec![]));
    }
}

#[test]
fn bulk_loses_no_gradient_of_a_tensor_that_is_added_between_its_batches() {
    let store = Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
    let pod = Pod::builder(&store, singles(3)).mode(Mode::bulk(2)).build().unwrap();
    let [mut worker] = join(&pod);
    let before = worker.take().unwrap().unwrap();
    store.add_tensors(Store::builder().tensor("new", [], [0.0])).unwrap();
    let mut after = worker.take().unwrap().unwrap();
    after.split().2.gradient_mut("new").unwrap()[0] = 1.0;
    worker.commit(before).unwrap();
    worker.commit(after).unwrap();
    drop(worker);
    assert_eq!((value(&pod, "new"), pod.batches_done()), (-1.0, 2));
}
