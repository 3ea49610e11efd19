//! The in-place step: its guards, its settings and mixed precision.

use half::{bf16, f16};
use paceline::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Schedule, Sgd, State};
use paceline::params::Store;
use paceline::{Error, Threads, Values, ValuesMut};

use crate::random;

fn contents(state: &State, weights: &[f32]) -> (u64, Vec<f32>) {
    (state.steps(), state.moments().chain([weights]).flatten().copied().collect())
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases: [(Optimizer, &str); 12] = [
        (Sgd::new(-1.0).into(), "learning rate"),
        (Sgd::new(f64::NAN).into(), "learning rate"),
        (Adagrad::new(1e300).into(), "learning rate"),
        (Sgd::new(0.1).momentum(-0.1).into(), "momentum"),
        (Sgd::new(0.1).dampening(2.0).into(), "dampening"),
        (Sgd::new(0.1).nesterov(true).into(), "nesterov"),
        (Sgd::new(0.1).momentum(0.9).dampening(0.1).nesterov(true).into(), "nesterov"),
        (Adam::new(0.1).betas(1.0, 0.9).into(), "betas"),
        (AdamW::new(0.1).betas(0.9, f64::NAN).into(), "betas"),
        (AdamW::new(0.1).eps(-1.0).into(), "eps"),
        (Adagrad::new(0.1).eps(f64::INFINITY).into(), "eps"),
        (Adam::new(0.1).weight_decay(-1.0).into(), "weight_decay"),
    ];
    for (optimizer, setting) in cases {
        let no_tensors: [&str; 0] = [];
        for error in [
            State::new(optimizer, 1).unwrap_err(),
            Store::builder().optimizer(optimizer).build().unwrap_err(),
            Store::builder().group(no_tensors, optimizer).build().unwrap_err(),
        ] {
            assert!(matches!(error, Error::Setting { name, .. } if name == setting), "{error}");
        }
    }
    let mut state = State::new(Sgd::new(0.1), 1).unwrap();
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        let clips = [Clip::Value(bad), Clip::GlobalNorm(bad), Clip::TensorNorm(bad)];
        // A norm's limit may be infinite.
        for clip in clips.into_iter().take(if bad == f64::INFINITY { 1 } else { 3 }) {
            assert!(state.set_clip(clip).unwrap_err().to_string().starts_with("clip is"));
            assert!(
                Store::builder().clip(clip).build().unwrap_err().to_string().starts_with("clip")
            );
        }
        assert!(state.set_learning_rate(bad).is_err() && state.set_gradient_scale(bad).is_err());
    }
    for schedule in
        [Schedule::cosine(0, 0.0), Schedule::cosine(5, 0.0).warmup(5), Schedule::cosine(5, 2.0)]
    {
        let error = Store::builder().schedule(schedule).build().unwrap_err();
        assert!(error.to_string().starts_with("cosine"), "{error}");
    }
    assert!(Threads::new(0).is_err() && Threads::new(usize::MAX).is_err());
    assert!(matches!(State::new(Adam::new(0.1), usize::MAX), Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_refused_step_changes_nothing() {
    let (mut state, mut weights) = (State::new(Adam::new(0.1), 100).unwrap(), random(1, 100));
    state.step(&mut weights, &random(2, 100)).unwrap();
    let before = contents(&state, &weights);
    let ending_in = |last| [vec![1.0; 99], vec![last]].concat();

    for bad in [f32::NAN, f32::INFINITY] {
        assert!(matches!(state.step(&mut weights, &ending_in(bad)), Err(Error::NonFinite { .. })));
        assert!(matches!(state.norm(&ending_in(bad)), Err(Error::NonFinite { .. })));
    }
    assert!(matches!(state.step(&mut weights, &ending_in(1e30)), Err(Error::Overflow { .. })));
    let error = state.step_unguarded(&mut weights, &[1.0; 9]).unwrap_err();
    assert_eq!(error.to_string(), "gradient has 9 values, the tensor has 100");
    assert!(state.step(&mut weights[1..], &[1.0; 100]).is_err());
    assert!(state.step_and_copy(&mut weights, &[1.0; 100], ValuesMut::F16(&mut [0; 9])).is_err());
    assert_eq!(contents(&state, &weights), before);

    state.step_unguarded(&mut weights, &ending_in(f32::NAN)).unwrap();
    assert!(weights[99].is_nan() && weights[..99].iter().all(|weight| weight.is_finite()));
}

#[test]
fn overflow_is_caught_also_when_the_gradient_itself_is_modest() {
    // The velocity of one huge gradient carries the weight over the edge some steps later.
    let (mut state, mut weights) = (State::new(Sgd::new(1.0).momentum(0.9), 1).unwrap(), [0.0]);
    state.step(&mut weights, &[1e38]).unwrap();
    let error = (0..10).find_map(|_| state.step(&mut weights, &[0.0]).err()).unwrap();
    assert!(matches!(error, Error::Overflow { .. }) && weights[0].is_finite());

    // With no eps, a zero gradient divides zero by zero.
    let (mut state, mut weights) = (State::new(Adagrad::new(1.0).eps(0.0), 1).unwrap(), [0.0]);
    assert!(matches!(state.step(&mut weights, &[0.0]), Err(Error::Overflow { .. })));
    state.step(&mut weights, &[2.0]).unwrap();
    assert_eq!(weights, [-1.0]);
}

#[test]
fn moments_never_become_subnormal() {
    let rules: [Optimizer; 3] = [
        Sgd::new(0.1).momentum(0.9).into(),
        AdamW::new(1e-3).into(),
        Adam::new(1e-3).betas(0.5, 0.9).into(),
    ];
    for optimizer in rules {
        let (mut state, mut weights) = (State::new(optimizer, 40).unwrap(), [1.0; 40]);
        state.step(&mut weights, &[1.0; 40]).unwrap();
        for _ in 0..2000 {
            state.step_unguarded(&mut weights, &[0.0; 40]).unwrap();
            assert!(!state.moments().flatten().any(|it| it.is_subnormal()), "{optimizer:?}");
        }
        assert_eq!(state.moments().next().unwrap(), [0.0; 40]);
    }
}

#[test]
fn the_rate_the_scale_and_the_clip_each_act() {
    let (mut state, mut weights) = (State::new(Sgd::new(1.0), 2).unwrap(), [0.0; 2]);
    state.set_learning_rate(0.5).unwrap();
    state.set_gradient_scale(2.0).unwrap();
    assert_eq!((state.norm(&[3.0, 4.0]).unwrap(), state.learning_rate()), (5.0, 0.5));
    assert_eq!(state.step(&mut weights, &[3.0, 4.0]).unwrap(), 10.0);
    assert_eq!(weights, [-3.0, -4.0]);

    state.set_clip(Clip::GlobalNorm(2.0)).unwrap();
    state.step_unguarded(&mut weights, &[3.0, 4.0]).unwrap();
    assert!((weights[0] + 3.6).abs() < 1e-6 && (weights[1] + 4.8).abs() < 1e-6, "{weights:?}");
    assert_eq!(state.steps(), 2);
}

#[test]
fn half_precision_in_and_out_equals_converting_around_the_step() {
    let len = 40_011;
    let gradient = random(1, len);
    for threads in [1, 3] {
        for brain in [true, false] {
            let narrow = |x: &f32| {
                if brain { bf16::from_f32(*x).to_bits() } else { f16::from_f32(*x).to_bits() }
            };
            let widen = |x: &u16| {
                if brain { bf16::from_bits(*x).to_f32() } else { f16::from_bits(*x).to_f32() }
            };
            let halves: Vec<u16> = gradient.iter().map(narrow).collect();
            let widened: Vec<f32> = halves.iter().map(widen).collect();
            let values = if brain { Values::Bf16(&halves) } else { Values::F16(&halves) };
            let into = if brain { ValuesMut::Bf16 } else { ValuesMut::F16 };

            let [mut mixed, mut plain] =
                [(); 2].map(|()| State::new(AdamW::new(0.1), len).unwrap());
            mixed.set_threads(&Threads::new(threads).unwrap());
            let (mut weights, mut expected) = (random(2, len), random(2, len));
            let builder = Store::builder().tensor("w", [len], &weights).optimizer(AdamW::new(0.1));
            let store = builder.build().unwrap();
            let [mut first, mut second, mut stored] = [(); 3].map(|()| vec![0; len]);

            let norm = mixed.step_and_copy(&mut weights, values, into(&mut first)).unwrap();
            assert_eq!(norm, plain.step(&mut expected, &widened).unwrap());
            assert_eq!(norm, store.push([("w", values)]).unwrap().grad_norm());
            store.snapshot().copy_to("w", into(&mut stored)).unwrap();
            let after_one: Vec<u16> = expected.iter().map(narrow).collect();
            mixed.step_and_copy_unguarded(&mut weights, values, into(&mut second)).unwrap();
            plain.step(&mut expected, &widened).unwrap();

            assert!(weights == expected && first == after_one && stored == after_one);
            assert!(second.into_iter().eq(expected.iter().map(narrow)));
        }
    }
}

#[test]
fn an_infinite_weight_of_the_callers_stays_out_of_the_moments() {
    let (mut state, mut weights) = (State::new(Adam::new(0.1), 1).unwrap(), [f32::NEG_INFINITY]);
    (0..40).for_each(|_| _ = state.step(&mut weights, &[1.0]).unwrap());
    assert!(weights == [f32::NEG_INFINITY] && state.moments().all(|it| it[0].is_finite()));
}

#[test]
fn a_state_of_no_weights_steps() {
    let mut state = State::new(AdamW::new(0.1), 0).unwrap();
    assert_eq!((state.step(&mut [], &[]).unwrap(), state.steps()), (0.0, 1));
}
