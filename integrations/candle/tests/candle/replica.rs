use candle_core::{DType, ModuleT, Var};
use candle_nn::{BatchNormConfig, Optimizer, VarBuilder, VarMap};
use paceline::optim::{AdamW, Sgd};
use paceline::params::{Outcome, Selection, Store};
use paceline::pod::{Mode, Pod};
use paceline::shards::Shards;
use paceline_candle::{Error, Replica, store_builder};

use crate::{CPU, Net, floats, gradients, random, tensor, var, var_map, views};

/// A store that subtracts each gradient, and a replica of it.
fn descent(vars: &VarMap) -> (Store, Replica) {
    let store = store_builder(vars).unwrap().optimizer(Sgd::new(1.0)).build().unwrap();
    let replica = Replica::new(vars, &store).unwrap();
    (store, replica)
}

fn stored(store: &Store, name: &str) -> Vec<f32> {
    store.snapshot().get(name).unwrap().to_vec()
}

#[test]
fn a_store_has_the_variables_of_floats_in_the_order_of_their_names() {
    let half = Var::from_tensor(&tensor(&[1.5, -2.0]).to_dtype(DType::BF16).unwrap()).unwrap();
    let (matrix, scalar) = (Var::from_tensor(&random(0, (2, 3))).unwrap(), Var::new(4f32, CPU));
    let (scalar, count) = (scalar.unwrap(), Var::new(&[7u32], CPU).unwrap());
    let (store, _) =
        descent(&var_map([("c", &half), ("a", &matrix), ("n", &count), ("b", &scalar)]));
    let snapshot = store.snapshot();
    let tensors: Vec<_> = snapshot.tensors().iter().map(|it| (it.name(), it.shape())).collect();
    assert_eq!(tensors, [("a", &[2, 3][..]), ("b", &[]), ("c", &[2])]);
    assert_eq!(stored(&store, "a"), floats(&random(0, (2, 3))));
    assert_eq!(stored(&store, "c"), [1.5, -2.0]);
}

#[test]
fn a_hundred_pushes_match_candles_adamw() {
    let (ours, theirs) = (Net::new(), Net::new());
    let store = store_builder(&ours.vars()).unwrap().optimizer(AdamW::new(1e-3)).build().unwrap();
    let mut replica = Replica::new(&ours.vars(), &store).unwrap();
    let mut optimizer = candle_nn::AdamW::new_lr(theirs.0.to_vec(), 1e-3).unwrap();
    for batch in 0..100 {
        let receipt = replica.push(&ours.loss(batch).backward().unwrap()).unwrap();
        assert_eq!((receipt.version(), receipt.staleness()), (batch + 1, Some(0)));
        replica.refresh(&store.snapshot()).unwrap();
        optimizer.backward_step(&theirs.loss(batch)).unwrap();
    }
    assert!(ours.distance(&theirs) < 1e-5 && ours.distance(&Net::new()) > 0.01);
}

#[test]
fn threads_lose_no_push_and_refresh_whole_versions() {
    let (store, _) = descent(&var_map([("a", &var(&[0.0; 100])), ("b", &var(&[0.0]))]));
    let work = || {
        let (a, b) = (var(&[9.0; 100]), var(&[9.0]));
        let mut replica = Replica::new(&var_map([("a", &a), ("b", &b)]), &store).unwrap();
        for _ in 0..50 {
            replica.refresh(&store.snapshot()).unwrap();
            assert_eq!(floats(&a), [floats(&b)[0]; 100]);
            let loss = (a.sum_all().unwrap() + b.sum_all().unwrap()).unwrap();
            replica.push(&loss.backward().unwrap()).unwrap();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(stored(&store, "a"), [-200.0; 100]);
}

#[test]
fn a_replica_may_have_any_precision() {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let (store, _) = descent(&var_map([("w", &var(&[0.1, 3.0]))]));
        let w = Var::zeros(2, dtype, CPU).unwrap();
        let replica = Replica::new(&var_map([("w", &w)]), &store).unwrap();
        assert_eq!(floats(&w), floats(&tensor(&[0.1, 3.0]).to_dtype(dtype).unwrap()));

        let gradient = gradients([(&w, tensor(&[0.0, 0.5]).to_dtype(dtype).unwrap())]);
        let mut buffer = store.new_gradients().unwrap();
        replica.fill(&mut buffer, &gradient).unwrap();
        replica.push(&gradient).unwrap();
        assert_eq!((buffer.as_slice(), stored(&store, "w")), (&[0.0, 0.5][..], vec![0.1, 2.5]));
    }
}

#[test]
fn gradients_may_be_transposed_narrowed_or_broadcast() {
    for view in views() {
        let w = Var::zeros((3, 4), DType::F32, CPU).unwrap();
        let (store, replica) = descent(&var_map([("w", &w)]));
        let (mut buffer, gradient) =
            (store.new_gradients().unwrap(), gradients([(&w, view.clone())]));
        replica.fill(&mut buffer, &gradient).unwrap();
        assert_eq!(buffer.as_slice(), floats(&view));
        replica.push(&gradient).unwrap();
        assert_eq!(stored(&store, "w"), floats(&view.neg().unwrap()));
    }
}

#[test]
fn frozen_variables_and_those_with_no_gradient_sit_the_push_out() {
    let [busy, idle, frozen] = [(); 3].map(|()| var(&[1.0]));
    let vars = var_map([("busy", &busy), ("idle", &idle), ("frozen", &frozen)]);
    let builder = store_builder(&vars).unwrap().optimizer(AdamW::new(0.1).weight_decay(1.0));
    let store = builder.freeze(["frozen"]).build().unwrap();
    let loss = busy.mul(&frozen).unwrap().sum_all().unwrap();
    Replica::new(&vars, &store).unwrap().push(&loss.backward().unwrap()).unwrap();
    assert!(stored(&store, "busy")[0] < 0.9);
    assert_eq!([stored(&store, "idle"), stored(&store, "frozen")], [[1.0], [1.0]]);
}

#[test]
fn a_batch_norms_statistics_reach_the_store_when_they_are_assigned() {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, CPU);
    let norm = candle_nn::batch_norm(2, BatchNormConfig::default(), builder).unwrap();
    let (store, replica) = descent(&vars);
    let output = norm.forward_t(&random(0, (8, 2)), true).unwrap();
    let gradients = output.sum_all().unwrap().backward().unwrap();
    assert_ne!(floats(norm.running_mean()), [0.0; 2]);

    replica.push(&gradients).unwrap();
    assert_eq!(stored(&store, "running_mean"), [0.0; 2]);
    let replica = replica.assigning(["running_mean", "running_var"]).unwrap();
    replica.push(&gradients).unwrap();
    assert_eq!(stored(&store, "running_mean"), floats(norm.running_mean()));
    assert_eq!(stored(&store, "running_var"), floats(norm.running_var()));
    assert!(matches!(replica.assigning(["mean"]), Err(Error::UnknownVariable { .. })));
}

#[test]
fn in_a_pod_an_unused_variable_sits_out_and_statistics_are_averaged_over_a_step() {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, CPU);
    let config = BatchNormConfig { momentum: 0.5, ..BatchNormConfig::default() };
    let norm = candle_nn::batch_norm(1, config, builder.pp("bn")).unwrap();
    builder.get_with_hints(1, "head", candle_nn::Init::Const(1.0)).unwrap();
    let statistics = Selection::pattern("*.running_*");
    let store = store_builder(&vars).unwrap().optimizer(AdamW::new(0.1).weight_decay(1.0));
    let store = store.freeze_matching(statistics.clone()).build().unwrap();
    let first = store.snapshot();
    let names = statistics.find(&first).unwrap().into_iter().map(|it| it.name());
    let mut replica = Replica::new(&vars, &store).unwrap().assigning(names).unwrap();

    let pod = Pod::builder(&store, Shards::builder(2).batch_size(1)).mode(Mode::sync(2));
    let mut worker = pod.build().unwrap().join(0).unwrap();
    while let Some(mut lease) = worker.take().unwrap() {
        let (batch, snapshot, mut update) = lease.split();
        replica.refresh(snapshot).unwrap();
        let mean = [2.0, 10.0][batch.number() as usize];
        let input = tensor(&[mean - 1.0, mean + 1.0]).reshape((2, 1)).unwrap();
        let loss = norm.forward_t(&input, true).unwrap().sum_all().unwrap();
        replica.fill_update(&mut update, &loss.backward().unwrap()).unwrap();
        worker.commit(lease).unwrap();
    }
    assert_eq!([stored(&store, "head"), stored(&store, "bn.running_mean")], [[1.0], [3.0]]);
    assert!(store.version() == 1 && stored(&store, "bn.bias")[0] < -0.09);
}

#[test]
fn a_refresh_follows_what_is_frozen_and_unfrozen_while_training() {
    let (a, b) = (var(&[0.0]), var(&[0.0]));
    let vars = var_map([("a", &a), ("b", &b)]);
    let store =
        store_builder(&vars).unwrap().optimizer(Sgd::new(1.0)).freeze(["b"]).build().unwrap();
    let mut replica = Replica::new(&vars, &store).unwrap();
    let both = gradients([(&a, tensor(&[1.0])), (&b, tensor(&[1.0]))]);
    replica.push(&both).unwrap();
    store.freeze(["a"]).unwrap();
    store.unfreeze(["b"]).unwrap();
    replica.refresh(&store.snapshot()).unwrap();
    (0..2).for_each(|_| _ = replica.push(&both).unwrap());
    assert_eq!([stored(&store, "a"), stored(&store, "b")], [[-1.0], [-2.0]]);
}

#[test]
fn a_commit_keeps_its_keys_scale_and_limit_on_staleness() {
    let w = var(&[0.0]);
    let (store, replica) = descent(&var_map([("w", &w)]));
    let gradient = gradients([(&w, tensor(&[8.0]))]);
    let commit = |key| {
        replica.commit(store.prepare().scale(0.25).keys([(0, key)]).max_staleness(0), &gradient)
    };
    assert!(matches!(commit(1), Ok(Outcome::Applied(_))));
    assert!(matches!(commit(1), Ok(Outcome::Duplicate)));
    assert!(matches!(commit(2), Err(Error::Paceline(paceline::Error::Stale { .. }))));
    assert_eq!(stored(&store, "w"), [-2.0]);
}

#[test]
fn after_a_restore_a_push_needs_a_refresh() {
    let w = var(&[0.0]);
    let (store, mut replica) = descent(&var_map([("w", &w)]));
    let gradient = gradients([(&w, tensor(&[1.0]))]);
    store.restore(store.to_builder()).unwrap();
    assert!(matches!(
        replica.push(&gradient),
        Err(Error::Paceline(paceline::Error::Incarnation { .. }))
    ));
    replica.refresh(&store.snapshot()).unwrap();
    assert_eq!(replica.push(&gradient).unwrap().version(), 1);
}

#[test]
fn a_model_that_does_not_fit_the_store_is_refused_and_left_alone() {
    let (store, _) = descent(&var_map([("a", &var(&[1.0])), ("b", &var(&[1.0; 2]))]));
    let a = var(&[5.0]);
    let cases = [
        ("c", var(&[0.0]), "\"c\""),
        ("b", Var::zeros((2, 1), DType::F32, CPU).unwrap(), "\"b\" has the shape [2, 1], expected"),
        ("b", Var::zeros(2, DType::F64, CPU).unwrap(), "\"b\" is f64"),
    ];
    for (name, bad, cause) in cases {
        let error = Replica::new(&var_map([("a", &a), (name, &bad)]), &store).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(floats(&a), [5.0]);
    }
    assert!(matches!(store_builder(&VarMap::new()), Err(Error::NoVariables { .. })));
    assert!(matches!(Replica::new(&VarMap::new(), &store), Err(Error::NoVariables { .. })));
}

#[test]
fn a_snapshot_or_a_buffer_that_lacks_a_tensor_is_refused_whole() {
    let (a, b) = (var(&[1.0]), var(&[0.0]));
    let (store, _) = descent(&var_map([("a", &a)]));
    let (early, mut buffer) = (store.snapshot(), store.new_gradients().unwrap());
    store.push([("a", &[1.0])]).unwrap();
    store.add_tensors(Store::builder().tensor("b", [1], [2.0])).unwrap();
    let mut replica = Replica::new(&var_map([("a", &a), ("b", &b)]), &store).unwrap();

    let other = store.to_builder().build().unwrap().snapshot();
    assert!(replica.refresh(&early).is_err() && replica.refresh(&other).is_err());
    assert_eq!([floats(&a), floats(&b)], [[0.0], [2.0]]);
    let both = gradients([(&a, tensor(&[1.0])), (&b, tensor(&[1.0]))]);
    assert!(replica.fill(&mut buffer, &both).is_err());
    assert_eq!(buffer.as_slice(), [0.0]);
}

#[test]
fn bad_gradients_and_another_models_make_no_version() {
    let (net, other) = (Net::new(), Net::new());
    let (store, replica) = descent(&net.vars());
    assert!(matches!(
        replica.push(&other.loss(0).backward().unwrap()),
        Err(Error::NoGradients { .. })
    ));
    for bad in [tensor(&[0.0, f32::NAN, 0.0]), tensor(&[0.0; 4])] {
        let mut gradients = net.loss(0).backward().unwrap();
        gradients.insert(&net.0[3], bad);
        let error = replica.push(&gradients).unwrap_err().to_string();
        assert!(error.contains("gradient for") && error.contains("\"fc2.bias\""), "{error}");
    }
    assert_eq!(store.version(), 0);
}
