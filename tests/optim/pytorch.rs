//! Every rule and option against PyTorch, from the vectors in `tests/data`.

use paceline::optim::{Adagrad, Adam, AdamW, Clip, NAdam, Optimizer, RAdam, RmsProp, Sgd, State};
use paceline::params::Store;
use serde_json::Value;

const SIZES: [usize; 2] = [37, 5];

/// The generator of `pytorch_vectors.py`: each call gives values for both tensors.
fn inputs() -> impl FnMut() -> [Vec<f32>; 2] {
    let mut state = 1u32;
    move || {
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((state >> 21) as f32 - 1024.0) / 1024.0
        };
        SIZES.map(|size| (0..size).map(|_| next()).collect())
    }
}

/// Sets only what the case names, so that the defaults are checked too.
fn optimizer(case: &Value) -> Optimizer {
    macro_rules! rule {
        ($rule:ident: $($number:ident $(= $key:literal)?)*; $($flag:ident)* $(; $betas:ident)?) => {{
            let mut rule = $rule::new(case["lr"].as_f64().unwrap());
            $(
                let key = [$($key,)? stringify!($number)][0];
                rule = case[key].as_f64().map_or(rule, |it| rule.$number(it));
            )*
            $(rule = case[stringify!($flag)].as_bool().map_or(rule, |it| rule.$flag(it));)*
            $(
                let betas = case["betas"][0].as_f64().zip(case["betas"][1].as_f64());
                rule = betas.map_or(rule, |it| rule.$betas(it.0, it.1));
            )?
            rule.into()
        }};
    }
    match case["rule"].as_str().unwrap() {
        "SGD" => rule!(Sgd: momentum dampening weight_decay; nesterov maximize),
        "Adam" => rule!(Adam: eps weight_decay; amsgrad maximize; betas),
        "AdamW" => rule!(AdamW: eps weight_decay; amsgrad maximize; betas),
        "Adagrad" => rule!(
            Adagrad: eps weight_decay rate_decay = "lr_decay"
            initial_sum = "initial_accumulator_value";
        ),
        "NAdam" => {
            rule!(NAdam: eps weight_decay momentum_decay; decoupled_weight_decay maximize; betas)
        }
        "RAdam" => rule!(RAdam: eps weight_decay; decoupled_weight_decay; betas),
        "RMSprop" => rule!(RmsProp: alpha eps momentum weight_decay; centered maximize),
        other => panic!("no rule {other}"),
    }
}

fn clip(case: &Value) -> Option<Clip> {
    let limit = case["limit"].as_f64().unwrap();
    match case["clip"].as_str().unwrap() {
        "global_norm" => Some(Clip::GlobalNorm(limit)),
        "tensor_norm" => Some(Clip::TensorNorm(limit)),
        "value" => Some(Clip::Value(limit)),
        _ => None,
    }
}

#[test]
fn stores_and_states_stay_within_1e_5_of_pytorch_for_100_steps() {
    let compared = compare(include_str!("../data/pytorch_vectors.json"));
    assert_eq!(compared, 48 * 3 * 42);
}

#[test]
fn so_do_amsgrad_nadam_radam_rmsprop_and_maximize() {
    assert_eq!(compare(include_str!("../data/pytorch_more_vectors.json")), 17 * 3 * 42);
}

/// Gives the count of values that it compared.
fn compare(vectors: &str) -> usize {
    let vectors: Value = serde_json::from_str(vectors).unwrap();
    let mut compared = 0;
    for case in vectors["cases"].as_array().unwrap() {
        let (optimizer, clip, mut next) = (optimizer(case), clip(case), inputs());
        let mut weights = next();
        let builder = Store::builder().optimizer(optimizer).clip(clip);
        let builder = builder.tensor("a", [37], &weights[0]).tensor("b", [5], &weights[1]);
        let store = builder.build().unwrap();
        let mut states = SIZES.map(|size| State::new(optimizer, size).unwrap());

        for step in 1..=100 {
            let gradients = next();
            let receipt = store.push(["a", "b"].into_iter().zip(&gradients)).unwrap();
            for ((state, weights), gradient) in states.iter_mut().zip(&mut weights).zip(&gradients)
            {
                match clip {
                    Some(clip @ Clip::GlobalNorm(_)) => {
                        state.set_gradient_scale(clip.factor(receipt.grad_norm())).unwrap()
                    }
                    _ => state.set_clip(clip).unwrap(),
                }
                state.step(weights, gradient).unwrap();
            }
            let snapshot = store.snapshot();
            let stored = ["a", "b"].map(|name| snapshot.get(name).unwrap()).concat();
            assert_eq!(stored, weights.concat(), "{optimizer:?} {clip:?}, step {step}");

            let expected = case["weights"][step.to_string()].as_array().into_iter().flatten();
            for (&got, expected) in stored.iter().zip(expected) {
                let error = (f64::from(got) - expected.as_f64().unwrap()).abs();
                assert!(error < 1e-5, "{optimizer:?} {clip:?} is off by {error} at step {step}");
                compared += 1;
            }
        }
    }
    compared
}
