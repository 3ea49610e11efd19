//! The step of a whole model: with state that the library keeps, and with the caller's own.

use paceline::checkpoint::Checkpoint;
use paceline::optim::*;
use paceline::{Error, Threads, Values, ValuesMut};

use crate::random;

#[derive(Debug)]
struct Model {
    state: ModelState,
    weights: Vec<Vec<f32>>,
}

impl Model {
    /// The tensors take turns between two groups, the second with no decay.
    fn new(optimizer: impl Into<Optimizer>, lens: &[usize]) -> Self {
        let (mut state, optimizer) = (ModelState::new(), optimizer.into());
        state.add_group(optimizer).and(state.add_group(optimizer.with_weight_decay(0.0))).unwrap();
        for (at, &len) in lens.iter().enumerate() {
            state.add_tensor(format!("t{at}"), len, WeightFormat::F32, at % 2).unwrap();
        }
        Self { state, weights: lens.iter().map(|&len| random(1, len)).collect() }
    }

    fn gradients(&self, seed: u64) -> Vec<Vec<f32>> {
        self.weights.iter().zip(seed * 1000..).map(|(it, seed)| random(seed, it.len())).collect()
    }

    fn step(&mut self, gradients: &[Vec<f32>]) -> paceline::Result<f64> {
        let buffers = self.weights.iter_mut().zip(gradients).map(|(w, g)| Buffers::new(w, g));
        self.state.step(buffers.enumerate())
    }

    fn contents(&self) -> impl PartialEq + use<> {
        let tensor = |at| (self.state.steps(at).unwrap(), self.state.moments(at).unwrap());
        (self.weights.clone(), (0..self.weights.len()).map(tensor).collect::<Vec<_>>())
    }
}

#[test]
fn threads_across_and_within_tensors_change_no_bit() {
    let lens: Vec<usize> = (0..100).map(|at| at * 7).chain([70_001, 0, 16_384]).collect();
    for format in [MomentFormat::F32, MomentFormat::Bits16, MomentFormat::Bits8] {
        let [one, two, five] = [1, 2, 5].map(|threads| {
            let mut model = Model::new(AdamW::new(0.01).moment_format(format), &lens);
            model.state.set_threads(&Threads::new(threads).unwrap());
            model.state.set_clip(Clip::GlobalNorm(1.0)).unwrap();
            let norms = [1, 2, 3].map(|seed| model.step(&model.gradients(seed)).unwrap());
            (norms, model.contents())
        });
        assert!(one == two && one == five, "{format:?}");
    }
}

#[test]
fn a_refusal_names_its_tensor_and_changes_none() {
    for format in [MomentFormat::F32, MomentFormat::Bits16, MomentFormat::Bits8] {
        let mut model = Model::new(AdamW::new(0.01).moment_format(format), &[300, 5, 300]);
        model.step(&model.gradients(1)).unwrap();
        let before = model.contents();
        let mut with = |value: f32| {
            let mut gradients = model.gradients(2);
            gradients[2][17] = value;
            model.step(&gradients).unwrap_err()
        };
        for error in [with(f32::NAN), with(f32::NEG_INFINITY)] {
            assert!(
                matches!(&error, Error::NonFinite { what, .. } if what == "gradient for \"t2\"")
            );
        }
        assert!(matches!(with(1e30), Error::Overflow { what, .. } if what.contains("t2")));
        let error = model.step(&[vec![0.0; 300], vec![0.0; 4]]).unwrap_err();
        assert_eq!(error.to_string(), "gradient for \"t1\" has 4 values, the tensor has 5");
        let [mut a, mut b] = [[0.0; 5]; 2];
        let twice = [(1, Buffers::new(&mut a, &[1.0; 5])), (1, Buffers::new(&mut b, &[1.0; 5]))];
        assert!(matches!(model.state.step(twice), Err(Error::DuplicateName { .. })));
        assert!(model.state.step([(3, Buffers::new(&mut a, &[1.0; 5]))]).is_err());
        let mut bits = [0; 5];
        let half = Buffers::new(ValuesMut::Bf16(&mut bits), &[1.0; 5]);
        assert!(model.state.step([(1, half)]).unwrap_err().to_string().contains("weight format"));
        assert!(model.contents() == before, "{format:?}");

        model.state.set_guarded(false);
        assert!(
            model.step(&[vec![f32::NAN; 300]]).unwrap().is_nan() && model.weights[0][0].is_nan()
        );
    }
}

#[test]
fn a_tensor_that_is_not_named_sits_out() {
    let mut model = Model::new(AdamW::new(0.1).weight_decay(1.0), &[4, 4, 4]);
    let untouched = model.weights[2].clone();
    model.step(&model.gradients(1)[..2]).unwrap();
    assert_eq!([0, 1, 2].map(|at| model.state.steps(at).unwrap()), [1, 1, 0]);
    assert_eq!(model.weights[2], untouched);
}

#[test]
fn two_ranks_that_measure_and_apply_equal_one_that_steps() {
    let [mut whole, mut first, mut second] = [&[200, 200][..], &[200], &[200]].map(|lens| {
        let mut model = Model::new(Adam::new(0.1), lens);
        model.state.set_clip(Clip::GlobalNorm(0.5)).unwrap();
        model
    });
    for seed in 0..3 {
        let gradients = whole.gradients(seed);
        let measure =
            |model: &Model, at: usize| model.state.measure([(0, &gradients[at])]).unwrap()[0];
        let squares = measure(&first, 0) + measure(&second, 1);
        let norm = whole.step(&gradients).unwrap();
        for (at, Model { state, weights }) in [&mut first, &mut second].into_iter().enumerate() {
            let buffers = [(0, Buffers::new(&mut weights[0], &gradients[at]))];
            assert_eq!(state.apply(buffers, squares).unwrap(), norm);
            assert_eq!(weights[0], whole.weights[at]);
        }
    }
    // Another rank's NaN arrives as its sum.
    let buffers = [(0, Buffers::new(&mut first.weights[0], &[0.0; 200]))];
    assert!(matches!(first.state.apply(buffers, f64::NAN), Err(Error::NonFinite { .. })));
    assert!(matches!(first.state.measure([(0, &[f32::NAN])]), Err(Error::NonFinite { .. })));
}

#[test]
fn moments_and_steps_that_are_copied_over_go_on_with_the_same_bits() {
    let [mut old, mut new] = [(); 2].map(|()| Model::new(AdamW::new(0.1).amsgrad(true), &[40]));
    (0..3).for_each(|seed| _ = old.step(&old.gradients(seed)).unwrap());
    new.state.set_moments(0, &old.state.moments(0).unwrap()).unwrap();
    new.state.set_steps(0, 3).unwrap();
    new.weights = old.weights.clone();
    for bad in [
        vec![vec![0.0; 40]; 2],
        vec![vec![0.0; 39]; 3],
        vec![vec![-1.0; 40]; 3],
        vec![vec![f32::NAN; 40]; 3],
    ] {
        assert!(new.state.set_moments(0, &bad).is_err());
    }
    assert_eq!(old.step(&old.gradients(9)).unwrap(), new.step(&old.gradients(9)).unwrap());
    assert!(old.contents() == new.contents());

    // The guard does not trust what it knew of the moments before.
    new.state.set_moments(0, &[[3e38; 40], [0.0; 40], [0.0; 40]]).unwrap();
    assert!(matches!(new.step(&[vec![0.0; 40]]), Err(Error::Overflow { .. })));
}

#[test]
fn any_setting_of_a_group_changes_between_steps_and_no_other_group_does() {
    let mut model = Model::new(Sgd::new(1.0).momentum(0.5), &[1, 1]);
    model.weights = vec![vec![0.0]; 2];
    model.step(&[vec![1.0], vec![1.0]]).unwrap();
    model.state.set_group(1, Sgd::new(0.5).momentum(0.25).maximize(true)).unwrap();
    model.state.set_gradient_scale(2.0).unwrap();
    model.step(&[vec![1.0], vec![1.0]]).unwrap();
    assert_eq!(model.weights, [[-1.0 - 2.5], [-1.0 + 0.5 * 1.75]]);

    let error = model.state.set_group(0, Adam::new(0.1)).unwrap_err();
    assert!(matches!(error, Error::OptimizerChanged { .. }), "{error}");
    assert!(model.state.set_group(0, Sgd::new(-1.0).momentum(0.5)).is_err());
    assert!(model.state.set_group(2, Sgd::new(1.0)).is_err());
    assert_eq!(model.state.groups()[0], Sgd::new(1.0).momentum(0.5).into());
}

#[test]
fn a_saved_state_has_every_setting_and_goes_on_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let rules: [Optimizer; 4] = [
        Sgd::new(0.1).into(),
        NAdam::new(0.1).average_decay(0.5).into(),
        RmsProp::new(0.1).centered(true).momentum(0.5).moment_format(MomentFormat::Bits8).into(),
        Adagrad::new(0.1)
            .initial_sum(0.5)
            .maximize(true)
            .moment_format(MomentFormat::Bits16)
            .into(),
    ];
    for optimizer in rules {
        let mut model = Model::new(optimizer, &[131, 0, 7]);
        model
            .state
            .set_clip(Clip::TensorNorm(2.0))
            .and(model.state.set_gradient_scale(3.0))
            .unwrap();
        model.state.set_guarded(false);
        (0..3).for_each(|seed| _ = model.step(&model.gradients(seed)).unwrap());
        Checkpoint::new().model_state("it", &model.state).save(&path).unwrap();
        let state = Checkpoint::load(&path).unwrap().take_model_state("it").unwrap();
        assert!(
            state.tensors().eq(model.state.tensors()) && state.groups() == model.state.groups()
        );
        assert_eq!((state.is_guarded(), state.index("t2").unwrap()), (false, 2));

        let mut loaded = Model { state, weights: model.weights.clone() };
        assert_eq!(
            model.step(&model.gradients(4)).unwrap(),
            loaded.step(&model.gradients(4)).unwrap()
        );
        assert!(model.contents() == loaded.contents(), "{optimizer:?}");
        assert_eq!(
            model.state.averaged_weights(0).unwrap(),
            loaded.state.averaged_weights(0).unwrap()
        );
    }
}

#[test]
fn columns_of_the_callers_own_give_the_bits_of_the_librarys() {
    let optimizer: Optimizer = NAdam::new(0.1).moment_format(MomentFormat::Bits8).into();
    let mut model = Model::new(optimizer, &[300]);
    let declared: Vec<_> = optimizer.columns(300, WeightFormat::F32).collect();
    let names: Vec<_> = declared.iter().map(|it| (it.name(), it.elements())).collect();
    let scales = [("exp_avg_scale", 3), ("exp_avg_sq_scale", 3)];
    assert_eq!(
        names,
        [("exp_avg", 300), ("exp_avg_sq", 300), scales[0], scales[1], ("mu_product", 1)]
    );
    let mut codes: Vec<_> = declared[..4].iter().map(|it| vec![0u8; it.elements()]).collect();
    let mut product = [f32::from_bits(declared[4].first_bits())];
    let (mut weights, mut count) = (model.weights[0].clone(), StepCount::new(0));

    for seed in 0..3 {
        let gradients = model.gradients(seed);
        let mut step = |columns: usize| {
            let all = codes.iter_mut().map(|it| ColumnMut::from(&mut it[..]));
            let all = all.chain([ColumnMut::from(&mut product[..])]).take(columns);
            let buffers = Buffers::new(&mut weights, Values::F32(&gradients[0]));
            Step::new().run([Param::new(
                "w",
                buffers,
                WeightFormat::F32,
                &optimizer,
                all,
                &mut count,
            )?])
        };
        assert!(step(4).unwrap_err().to_string().contains("mu_product"));
        assert_eq!(step(5).unwrap(), model.step(&gradients).unwrap());
    }
    assert_eq!((weights, count.get()), (model.weights[0].clone(), 3));
}
