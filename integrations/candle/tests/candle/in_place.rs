use candle_core::{DType, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use paceline::Threads;
use paceline::optim::{Adagrad, Adam, Clip, Sgd, State};
use paceline_candle::{AdamW, Error, InPlace};

use crate::{CPU, Net, floats, gradients, random, tensor, var, views};

fn descent(vars: &[&Var]) -> InPlace<Sgd> {
    InPlace::from_slice(vars, Sgd::new(1.0)).unwrap()
}

/// 100 steps, with the rate halved on the way.
fn trained<O: Optimizer>(config: O::Config) -> Net {
    let net = Net::new();
    let mut optimizer = O::new(net.0.to_vec(), config).unwrap();
    for batch in 0..100 {
        if batch == 60 {
            optimizer.set_learning_rate(optimizer.learning_rate() / 2.0);
        }
        optimizer.backward_step(&net.loss(batch)).unwrap();
    }
    net
}

#[test]
fn a_hundred_steps_match_candles_adamw() {
    let unusual = ParamsAdamW { lr: 0.01, beta1: 0.8, beta2: 0.95, eps: 1e-3, weight_decay: 0.2 };
    for params in [ParamsAdamW::default(), unusual] {
        let ours = trained::<AdamW>(params.clone());
        let distance = ours.distance(&trained::<candle_nn::AdamW>(params));
        println!("{distance:e} from candle");
        assert!(distance < 1e-5 && ours.distance(&Net::new()) > 0.01);
    }
}

#[test]
fn a_hundred_steps_match_candles_sgd() {
    let ours = trained::<InPlace<Sgd>>(Sgd::new(0.02));
    assert!(ours.distance(&trained::<candle_nn::SGD>(0.02)) < 1e-5);
}

#[test]
fn every_rule_gives_the_bits_of_a_state_on_any_threads() {
    let rules: [paceline::optim::Optimizer; 3] =
        [Sgd::new(0.1).momentum(0.9).into(), Adam::new(0.1).into(), Adagrad::new(0.1).into()];
    for (rule, threads) in rules.into_iter().zip([1, 2, 3]) {
        let w = Var::from_tensor(&random(0, 70_001)).unwrap();
        let (mut expected, mut state) = (floats(&w), State::new(rule, 70_001).unwrap());
        let mut optimizer = InPlace::new(vec![w.clone()], rule).unwrap();
        optimizer.set_threads(&Threads::new(threads).unwrap());
        for seed in 1..4 {
            let gradient = random(seed, 70_001);
            let norm = state.step(&mut expected, &floats(&gradient)).unwrap();
            assert_eq!(optimizer.try_step(&gradients([(&w, gradient)])).unwrap(), norm);
        }
        assert!(floats(&w) == expected);
    }
}

#[test]
fn a_variable_with_no_gradient_sits_the_step_out() {
    let (busy, idle, fresh) = (var(&[1.0]), var(&[1.0]), var(&[1.0]));
    let mut optimizer = AdamW::new_lr(vec![busy.clone(), idle.clone()], 0.1).unwrap();
    for _ in 0..5 {
        optimizer.step(&gradients([(&busy, tensor(&[1.0]))])).unwrap();
    }
    optimizer.step(&gradients([])).unwrap();
    assert_eq!(floats(&idle), [1.0]);

    // Its first step is a first step, bias correction included.
    optimizer.step(&gradients([(&idle, tensor(&[2.0]))])).unwrap();
    let mut other = AdamW::new_lr(vec![fresh.clone()], 0.1).unwrap();
    other.step(&gradients([(&fresh, tensor(&[2.0]))])).unwrap();
    assert_eq!(floats(&idle), floats(&fresh));
}

#[test]
fn gradients_may_be_transposed_narrowed_or_broadcast() {
    for view in views() {
        let w = Var::zeros((3, 4), DType::F32, CPU).unwrap();
        descent(&[&w]).step(&gradients([(&w, view.clone())])).unwrap();
        assert_eq!(floats(&w), floats(&view.neg().unwrap()));
    }
}

#[test]
fn a_gradient_may_share_a_variables_memory() {
    let (a, b) = (var(&[3.0]), var(&[5.0]));
    let both = gradients([(&a, a.as_detached_tensor()), (&b, a.as_tensor().clone())]);
    descent(&[&a, &b]).step(&both).unwrap();
    assert_eq!([floats(&a), floats(&b)], [[0.0], [2.0]]);
}

#[test]
fn scalars_empty_tensors_integers_and_tied_weights() {
    let (scalar, empty, tied) = (Var::new(1f32, CPU).unwrap(), var(&[]), var(&[1.0]));
    let count = Var::new(&[7u32], CPU).unwrap();
    let all = [&scalar, &empty, &count, &tied, &tied];
    descent(&all).step(&gradients(all.map(|var| (var, var.ones_like().unwrap())))).unwrap();
    assert_eq!([floats(&scalar), floats(&count), floats(&tied)], [[0.0], [7.0], [0.0]]);
}

#[test]
fn a_refused_step_changes_no_variable_and_no_moment() {
    let (a, b) = (var(&[1.0]), var(&[1.0, 1.0]));
    let mut optimizer = InPlace::from_slice(&[&a, &b], Sgd::new(1.0).momentum(0.5)).unwrap();
    let cases = [
        (tensor(&[0.0, f32::NAN]), "NaN"),
        (tensor(&[f32::INFINITY, 0.0]), "infinity"),
        (tensor(&[1e30, 0.0]), "has the norm 1.0e30"),
        (tensor(&[0.0; 2]).unsqueeze(0).unwrap(), "has the shape [1, 2], expected [2]"),
        (Tensor::new(&[0f64; 2], CPU).unwrap(), "is f64"),
    ];
    for (bad, cause) in cases {
        let error = optimizer.step(&gradients([(&a, tensor(&[8.0])), (&b, bad)])).unwrap_err();
        let error = error.to_string();
        assert!(error.contains("gradient for variable 1 [2]") && error.contains(cause), "{error}");
    }
    let error = optimizer.try_step(&gradients([(&a, tensor(&[f32::NAN]))])).unwrap_err();
    assert!(matches!(error, Error::Paceline(paceline::Error::NonFinite { .. })));

    optimizer.step(&gradients([(&a, tensor(&[0.25]))])).unwrap();
    assert_eq!((floats(&a), floats(&b)), (vec![0.75], vec![1.0, 1.0]));
}

#[test]
fn bad_settings_and_variables_are_refused_by_name() {
    let message = |result: candle_core::Result<AdamW>| result.unwrap_err().to_string();
    assert!(message(AdamW::new_lr(vec![], -1.0)).contains("learning rate"));
    let params = ParamsAdamW { beta2: 1.0, ..Default::default() };
    assert!(message(AdamW::empty(params)).contains("betas"));
    let doubles = vec![var(&[0.0]), Var::new(&[0f64; 3], CPU).unwrap()];
    assert!(message(AdamW::new_lr(doubles, 0.1)).contains("variable 1 [3] is f64"));

    let w = var(&[1.0]);
    let (mut optimizer, gradient) = (descent(&[&w]), gradients([(&w, tensor(&[1.0]))]));
    assert!(optimizer.set_clip(Clip::Value(-1.0)).is_err());
    optimizer.set_learning_rate(f64::NAN);
    assert!(optimizer.step(&gradient).unwrap_err().to_string().contains("learning rate"));
    optimizer.set_learning_rate(0.5);
    optimizer.step(&gradient).unwrap();
    assert_eq!(floats(&w), [0.5]);
}

#[test]
fn each_kind_of_clip_spans_what_it_says() {
    let cases = [
        (None, [3.0, 4.0]),
        (Some(Clip::GlobalNorm(1.0)), [0.6, 0.8]),
        (Some(Clip::TensorNorm(2.0)), [2.0, 2.0]),
        (Some(Clip::Value(3.5)), [3.0, 3.5]),
    ];
    let (a, b) = (var(&[0.0]), var(&[0.0]));
    let mut optimizer = descent(&[&a, &b]);
    for (clip, expected) in cases.into_iter().chain([cases[0]]) {
        [&a, &b].iter().for_each(|var| var.set(&tensor(&[0.0])).unwrap());
        optimizer.set_clip(clip).unwrap();
        let both = gradients([(&a, tensor(&[-3.0])), (&b, tensor(&[-4.0]))]);
        assert_eq!(optimizer.try_step(&both).unwrap(), 5.0);
        for (var, expected) in [&a, &b].into_iter().zip(expected) {
            assert!((floats(var)[0] - expected).abs() < 1e-5, "{clip:?}");
        }
    }
}

#[test]
fn a_clip_tames_a_gradient_that_is_otherwise_too_large() {
    let w = var(&[0.0]);
    let mut optimizer = descent(&[&w]);
    optimizer.set_clip(Clip::GlobalNorm(1.0)).unwrap();
    optimizer.step(&gradients([(&w, tensor(&[1e30]))])).unwrap();
    assert!((floats(&w)[0] + 1.0).abs() < 1e-5);
}

#[test]
fn half_precision_adds_up_small_updates_and_follows_what_is_set() {
    for dtype in [DType::BF16, DType::F16] {
        let filled = |value: f64| (Tensor::ones(300, dtype, CPU).unwrap() * value).unwrap();
        let w = Var::from_tensor(&filled(1.0)).unwrap();
        // Each update is a quarter of f16's spacing below 1, so alone it rounds away.
        let (mut optimizer, gradient) = (descent(&[&w]), gradients([(&w, filled(1.0 / 8192.0))]));
        (0..64).for_each(|_| optimizer.step(&gradient).unwrap());
        assert_eq!(floats(&w), [1.0 - 1.0 / 128.0; 300]);

        w.set(&filled(4.0)).unwrap();
        optimizer.step(&gradients([(&w, filled(1.0))])).unwrap();
        assert_eq!(floats(&w), [3.0; 300]);
    }
}

#[test]
fn set_params_changes_every_setting_and_keeps_the_moments() {
    let params = ParamsAdamW { lr: 0.02, beta1: 0.5, beta2: 0.9, eps: 1e-3, weight_decay: 0.2 };
    let (ours, theirs) = (Net::new(), Net::new());
    let mut optimizer = AdamW::new_lr(ours.0.to_vec(), 0.01).unwrap();
    let mut candles = candle_nn::AdamW::new_lr(theirs.0.to_vec(), 0.01).unwrap();
    for batch in 0..20 {
        if batch == 10 {
            optimizer.set_params(params.clone()).unwrap();
            candles.set_params(params.clone());
            assert!(optimizer.set_params(ParamsAdamW { beta1: 1.0, ..params }).is_err());
        }
        optimizer.backward_step(&ours.loss(batch)).unwrap();
        candles.backward_step(&theirs.loss(batch)).unwrap();
    }
    assert!(ours.distance(&theirs) < 1e-5 && optimizer.learning_rate() == 0.02);
}

#[test]
fn a_global_clip_spans_more_variables_than_are_lent_at_once() {
    let vars: Vec<_> = (0..400).map(|_| var(&[0.0])).collect();
    let mut optimizer = descent(&vars.iter().collect::<Vec<_>>());
    optimizer.set_clip(Clip::GlobalNorm(10.0)).unwrap();
    let mut all = gradients([]);
    vars.iter().for_each(|var| _ = all.insert(var, tensor(&[-1.0])));
    assert_eq!(optimizer.try_step(&all).unwrap(), 20.0);
    assert!(vars.iter().all(|var| (floats(var)[0] - 0.5).abs() < 1e-6));
}
