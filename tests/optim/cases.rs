//! Inputs on which optimizers have gone wrong.

use paceline::Error;
use paceline::checkpoint::{self, Checkpoint};
use paceline::optim::{Adagrad, Adam, Clip, Optimizer, RAdam, RmsProp, Sgd, State};
use paceline::params::Store;

#[test]
fn a_tiny_eps_keeps_the_tiny_squares_that_it_is_weighed_against() {
    let rules: [(Optimizer, f32); 2] = [
        (Adam::new(1e-3).eps(1e-15).into(), -0.083_333),
        (Adagrad::new(1e-3).eps(1e-15).into(), -0.017_637),
    ];
    for (optimizer, expected) in rules {
        let (mut state, mut weights) = (State::new(optimizer, 40).unwrap(), [0.0; 40]);
        (0..100).for_each(|_| _ = state.step(&mut weights, &[5e-15; 40]).unwrap());
        assert!(weights.iter().all(|it| (it - expected).abs() < 1e-5), "{weights:?}");
    }
    // Scaling the gradients and `eps` alike changes nothing, for any rule that divides.
    let scaled = |size: f64| -> [Optimizer; 2] {
        [RmsProp::new(1e-3).eps(size).into(), RAdam::new(1e-3).betas(0.9, 0.99).eps(size).into()]
    };
    for (tiny, usual) in scaled(1e-16).into_iter().zip(scaled(1e-6)) {
        let [tiny, usual] = [(tiny, 5e-16), (usual, 5e-6)].map(|(optimizer, gradient)| {
            let (mut state, mut weights) = (State::new(optimizer, 1).unwrap(), [0.0]);
            (0..100).for_each(|_| _ = state.step(&mut weights, &[gradient]).unwrap());
            weights[0]
        });
        assert!((tiny - usual).abs() < 1e-5, "{tiny} and {usual}");
    }
}

#[test]
fn the_guard_holds_after_an_unguarded_step_and_after_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    for saved in [false, true] {
        let (mut state, mut weights) = (State::new(Sgd::new(1.0).momentum(0.9), 1).unwrap(), [0.0]);
        state.step_unguarded(&mut weights, &[1e38]).unwrap();
        if saved {
            Checkpoint::new().state("it", &state).save(&path).unwrap();
            state = Checkpoint::load(&path).unwrap().take_state("it").unwrap();
        }
        let error = (0..10).find_map(|_| state.step(&mut weights, &[0.0]).err()).unwrap();
        assert!(matches!(error, Error::Overflow { .. }) && weights[0].is_finite(), "{weights:?}");
    }
}

#[test]
fn an_infinite_limit_measures_clips_nothing_and_survives_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for clip in [Clip::GlobalNorm(f64::INFINITY), Clip::TensorNorm(f64::INFINITY)] {
        let builder = Store::builder().tensor("w", [2], [0.0; 2]).optimizer(Sgd::new(1.0));
        checkpoint::save(&builder.clip(clip).build().unwrap(), &path).unwrap();
        let store = checkpoint::load(&path).unwrap().build().unwrap();
        assert_eq!(store.clip(), Some(clip));
        assert_eq!(store.push([("w", &[3e3, 4e3])]).unwrap().grad_norm(), 5e3);
        assert_eq!(store.snapshot().get("w").unwrap(), [-3e3, -4e3]);
    }
}
