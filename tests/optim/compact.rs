//! Moments in 16 and 8 bits, half-precision weights, and averaged weights.

use half::{bf16, f16};
use paceline::checkpoint::{self, Checkpoint};
use paceline::optim::*;
use paceline::params::Store;
use paceline::{Error, Values, ValuesMut};

use crate::random;

const COMPACT: [MomentFormat; 2] = [MomentFormat::Bits16, MomentFormat::Bits8];

fn one_tensor(optimizer: impl Into<Optimizer>, len: usize, format: WeightFormat) -> ModelState {
    let mut state = ModelState::new();
    state.add_group(optimizer).and(state.add_tensor("w", len, format, 0)).unwrap();
    state
}

fn step(state: &mut ModelState, weights: &mut [f32], gradient: &[f32]) {
    state.step([(0, Buffers::new(weights, gradient))]).unwrap();
}

fn step_half(
    state: &mut ModelState,
    bits: &mut [u16],
    gradient: Values<'_>,
) -> paceline::Result<f64> {
    let is_f16 = state.tensors().all(|it| it.format == WeightFormat::F16WithMaster);
    let weights = if is_f16 { ValuesMut::F16(bits) } else { ValuesMut::Bf16(bits) };
    state.step([(0, Buffers::new(weights, gradient))])
}

fn store(optimizer: impl Into<Optimizer>, weights: &[f32]) -> Store {
    Store::builder().tensor("w", [weights.len()], weights).optimizer(optimizer).build().unwrap()
}

#[test]
fn a_slow_average_decays_although_each_step_is_far_below_a_code() {
    for format in COMPACT {
        let mut state = one_tensor(Adam::new(0.0).moment_format(format), 4096, WeightFormat::F32);
        state.set_moments(0, &[[0.0; 4096], [1.0; 4096]]).unwrap();
        (0..1000).for_each(|_| step(&mut state, &mut [0.0; 4096], &[0.0; 4096]));
        let squares = state.moments(0).unwrap().remove(1);
        let mean = squares.iter().sum::<f32>() / 4096.0;
        assert!((mean - 0.3677).abs() < 0.01, "{format:?}: {mean}");
        assert!(squares.iter().all(|it| (0.2..0.6).contains(it)), "{format:?}");
    }
}

#[test]
fn a_weight_with_no_gradient_stays_exactly_beside_one_that_has() {
    for (format, sign) in COMPACT.into_iter().flat_map(|it| [(it, 1.0), (it, -1.0)]) {
        let mut state = one_tensor(Adam::new(1e-3).moment_format(format), 130, WeightFormat::F32);
        let (mut weights, gradient) = ([0.5; 130], [[sign, 0.0]; 65]);
        (0..500).for_each(|_| step(&mut state, &mut weights, gradient.as_flattened()));
        for pair in weights.chunks(2) {
            assert!(
                (pair[0] - (0.5 - 0.5 * sign)).abs() < 0.04 && pair[1] == 0.5,
                "{format:?} {pair:?}"
            );
        }
    }
}

#[test]
fn a_tiny_gradient_beside_a_large_one_takes_no_wild_step() {
    for (format, exponent) in COMPACT.into_iter().flat_map(|it| (1..12).map(move |e| (it, -e))) {
        let optimizer = Adam::new(1e-3).eps(1e-15).moment_format(format);
        let (mut state, mut weights) = (one_tensor(optimizer, 128, WeightFormat::F32), [0.0; 128]);
        let gradient = [[1.0, 10f32.powi(exponent)]; 64];
        (0..100).for_each(|_| step(&mut state, &mut weights, gradient.as_flattened()));
        assert!(weights.iter().all(|it| (-0.12..=0.0).contains(it)), "{format:?} 1e{exponent}");
    }
}

#[test]
fn every_rule_stays_near_its_f32_run_and_a_store_has_the_same_bits() {
    let rules: [Optimizer; 8] = [
        Sgd::new(0.01).momentum(0.9).into(),
        AdamW::new(0.01).into(),
        AdamW::new(0.01).amsgrad(true).into(),
        NAdam::new(0.01).into(),
        RAdam::new(0.1).into(),
        Adagrad::new(0.1).initial_sum(0.1).into(),
        RmsProp::new(0.001).centered(true).momentum(0.9).into(),
        Lion::new(0.01).into(),
    ];
    for optimizer in rules {
        let [exact, wide, narrow] = [MomentFormat::F32, COMPACT[0], COMPACT[1]].map(|format| {
            let (optimizer, mut weights) = (optimizer.with_moment_format(format), vec![0.0; 700]);
            let (mut state, store) =
                (one_tensor(optimizer, 700, WeightFormat::F32), store(optimizer, &weights));
            for gradient in (0..50).map(|seed| random(seed, 700)) {
                step(&mut state, &mut weights, &gradient);
                store.push([("w", &gradient)]).unwrap();
            }
            assert_eq!(store.snapshot().get("w").unwrap(), weights, "{optimizer:?}");
            weights
        });
        let size =
            |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>().sqrt();
        let error = |other: &[f32]| {
            size(&mut exact.iter().zip(other).map(|(a, b)| a - b))
                / size(&mut exact.iter().copied())
        };
        let errors = [error(&wide), error(&narrow)];
        assert!(0.0 < errors[0] && errors[0] < 0.06 && errors[1] < 0.2, "{optimizer:?} {errors:?}");
        assert!(errors[0] < errors[1], "{optimizer:?} {errors:?}");
    }
}

#[test]
fn moments_are_stored_to_their_precision_and_none_becomes_infinite() {
    for (format, precision) in COMPACT.into_iter().zip([1.0 / 128.0, 1.0 / 8.0]) {
        let mut state = one_tensor(Adam::new(0.0).moment_format(format), 200, WeightFormat::F32);
        for size in [0.0, -0.0, 1e-30, 1e-3, 1.0, 1e20, f32::MAX] {
            let squares: Vec<_> = (0..200).map(|at| size * (1.0 - at as f32 / 201.0)).collect();
            let means: Vec<_> =
                squares.iter().zip([1.0, -1.0].repeat(100)).map(|(a, b)| a * b).collect();
            state.set_moments(0, &[&means, &squares]).unwrap();
            let stored = state.moments(0).unwrap().concat();
            for (got, given) in stored.iter().zip(means.iter().chain(&squares)) {
                assert!(
                    (got - given).abs() <= precision * given.abs(),
                    "{format:?}: {got} for {given}"
                );
            }
        }
        // Nor does the dither carry into an infinity, in a step that leaves them as they are.
        let mut state =
            one_tensor(Sgd::new(0.0).momentum(1.0).moment_format(format), 200, WeightFormat::F32);
        state.set_moments(0, &[[3.0e38; 200]]).unwrap();
        let mut taken = 0;
        for _ in 0..40 {
            match state.step([(0, Buffers::new(&mut [0.0; 200], &[1e37; 200]))]) {
                Ok(_) => taken += 1,
                Err(error) => assert!(matches!(error, Error::Overflow { .. }), "{error}"),
            }
            assert!(state.moments(0).unwrap()[0].iter().all(|it| (2.9e38..=f32::MAX).contains(it)));
        }
        assert!(taken > 0, "{format:?}");
    }
}

#[test]
fn half_precision_weights_follow_the_f32_run_and_lose_no_small_update() {
    let formats = [WeightFormat::Bf16, WeightFormat::Bf16WithMaster, WeightFormat::F16WithMaster];
    for (format, moments) in
        formats.into_iter().flat_map(|it| [(it, MomentFormat::F32), (it, COMPACT[1])])
    {
        let optimizer = AdamW::new(1e-3).weight_decay(0.1).moment_format(moments);
        let is_f16 = format == WeightFormat::F16WithMaster;
        let widen = |it: u16| {
            if is_f16 { f16::from_bits(it).to_f32() } else { bf16::from_bits(it).to_f32() }
        };
        let (mut half, mut full) =
            (one_tensor(optimizer, 260, format), one_tensor(optimizer, 260, WeightFormat::F32));
        let (mut bits, mut weights) = ([if is_f16 { 0x3C00 } else { 0x3F80 }; 260], [1.0; 260]);
        for at in 0..1020 {
            let seeded = random(at, 260).into_iter().map(|it| bf16::from_f32(it).to_bits());
            let gradient: Vec<_> = seeded.map(|it| if at < 1000 { 0 } else { it }).collect();
            step_half(&mut half, &mut bits, Values::Bf16(&gradient)).unwrap();
            full.step([(0, Buffers::new(&mut weights, Values::Bf16(&gradient)))]).unwrap();
            if at == 999 {
                assert!(bits.iter().all(|&it| (widen(it) - 0.905).abs() < 0.002), "{format:?}");
            }
        }
        assert_eq!(half.moments(0).unwrap(), full.moments(0).unwrap());
        let half_a_unit = if is_f16 { 1.0 / 4096.0 } else { 1.0 / 512.0 };
        assert!(
            bits.iter().zip(weights).all(|(&it, exact)| (widen(it) - exact).abs() <= half_a_unit)
        );
    }
}

#[test]
fn a_half_precision_weight_that_the_user_sets_is_the_one_that_goes_on() {
    for format in [WeightFormat::Bf16, WeightFormat::Bf16WithMaster] {
        let mut state = one_tensor(AdamW::new(1e-3).weight_decay(0.0), 135, format);
        let (mut bits, gradient) = ([0x3F80; 135], random(1, 135));
        step_half(&mut state, &mut bits, Values::F32(&gradient)).unwrap();
        state.set_group(0, AdamW::new(0.0)).unwrap();
        // Both zeros, 2, and both infinities.
        let set: Vec<u16> = [0, 0x8000, 0x4000, 0x7F80, 0xFF80].repeat(27);
        bits.copy_from_slice(&set);
        step_half(&mut state, &mut bits, Values::Bf16(&[0; 135])).unwrap();
        assert!(bits.iter().zip(&set).all(|(&a, &b)| bf16::from_bits(a) == bf16::from_bits(b)));
    }
}

#[test]
fn the_guard_keeps_an_f16_weight_within_its_range() {
    let mut state = one_tensor(Sgd::new(1.0), 1, WeightFormat::F16WithMaster);
    let mut bits = [f16::MAX.to_bits()];
    let error = step_half(&mut state, &mut bits, Values::F32(&[-16.0])).unwrap_err();
    assert!(matches!(error, Error::Overflow { .. }) && bits == [f16::MAX.to_bits()]);
    step_half(&mut state, &mut bits, Values::F32(&[-15.0])).unwrap();
}

#[test]
fn a_save_keeps_each_format_and_a_resume_converts_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let rule = |format| AdamW::new(0.01).moment_format(format);
    for (format, dtype) in COMPACT.into_iter().zip(["U16", "U8"]) {
        let (first, gradient) = (store(rule(format), &[1.0; 301]), random(1, 301));
        (0..3).for_each(|seed| _ = first.push([("w", &random(seed, 301))]).unwrap());
        checkpoint::save(&first, &path).unwrap();
        let file = std::fs::read(&path).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
        assert_eq!(tensors.tensor("paceline.moment2.w").unwrap().dtype().to_string(), dtype);

        let (same, exact) = (
            checkpoint::load(&path).unwrap().build().unwrap(),
            store(rule(MomentFormat::F32), &[0.0; 301]),
        );
        let differences = exact.resume(checkpoint::load(&path).unwrap()).unwrap();
        assert_eq!(
            differences.iter().map(|it| it.setting()).collect::<Vec<_>>(),
            ["moment format"]
        );
        assert!(exact.stats().memory.live_bytes > same.stats().memory.live_bytes);
        // Widening is exact, and a step uses the moments before it rounds them.
        let after = [&first, &same, &exact]
            .map(|it| it.push([("w", &gradient)]).map(|_| it.snapshot()).unwrap());
        assert!(after.iter().all(|it| it.get("w").unwrap() == after[0].get("w").unwrap()));

        let error = first.group("w").unwrap().set_optimizer(rule(MomentFormat::F32)).unwrap_err();
        assert!(error.to_string().starts_with("the moment format"), "{error}");
        let mut state = one_tensor(rule(MomentFormat::F32), 2, WeightFormat::F32);
        state
            .set_moments(0, &[[1.0, -1.001], [3.001, 0.5]])
            .and(state.set_group(0, rule(format)))
            .unwrap();
        assert_eq!(state.moments(0).unwrap(), [[1.0, -1.0], [3.0, 0.5]]);
    }
}

#[test]
fn a_store_refuses_a_bad_push_in_every_format() {
    for (format, bad) in COMPACT.into_iter().flat_map(|it| [(it, f32::NAN), (it, 1e30)]) {
        let store = store(AdamW::new(0.1).moment_format(format), &[1.0; 200]);
        for at in [5, 199] {
            let mut gradient = [1.0; 200];
            gradient[at] = bad;
            let error = store.push([("w", &gradient)]).unwrap_err();
            assert_eq!(matches!(error, Error::Overflow { .. }), bad.is_finite(), "{error}");
        }
        assert_eq!(store.version(), 0);
    }
}

#[test]
fn averages_belong_to_their_version_and_are_saved_and_exported() {
    let folder = tempfile::tempdir().unwrap();
    let (saved, exported) = (folder.path().join("run"), folder.path().join("model"));
    let builder = Store::builder().tensor("w", [1], [8.0]).tensor("plain", [1], [8.0]);
    let builder = builder.optimizer(Sgd::new(1.0).average_decay(0.75));
    let store = builder.group(["plain"], Sgd::new(1.0)).build().unwrap();
    let push = |store: &Store| {
        store.push([("w", &[4.0]), ("plain", &[4.0])]).map(|_| store.snapshot()).unwrap()
    };
    let read =
        |it: &paceline::params::Snapshot| ["w", "plain"].map(|name| it.get(name).unwrap()[0]);

    let (before, first, second) = (store.snapshot(), push(&store), push(&store));
    assert_eq!(
        [&before, &first, &second].map(|it| read(&it.averaged())),
        [[8.0; 2], [7.0, 4.0], [5.25, 0.0]]
    );
    assert_eq!((read(&second), second.averaged().version()), ([0.0; 2], 2));

    checkpoint::save(&store, &saved)
        .and(checkpoint::export(&second.averaged(), &exported))
        .unwrap();
    let [resumed, model] =
        [saved, exported].map(|it| checkpoint::load(it).unwrap().build().unwrap());
    assert_eq!(read(&model.snapshot()), [5.25, 0.0]);
    assert_eq!(read(&push(&resumed).averaged()), [2.9375, -4.0]);
    store.prepare().assign([("w", &[1.0])]).commit().unwrap();
    assert_eq!(read(&store.snapshot().averaged()), [1.0, 0.0]);
}

#[test]
fn an_embedding_refuses_what_it_cannot_follow() {
    let rules: [Optimizer; 6] = [
        Sgd::new(0.1).maximize(true).into(),
        Sgd::new(0.1).average_decay(0.9).into(),
        Adagrad::new(0.1).moment_format(COMPACT[0]).into(),
        Adagrad::new(0.1).rate_decay(0.1).into(),
        Adagrad::new(0.1).initial_sum(0.1).into(),
        Lion::new(0.1).into(),
    ];
    for optimizer in rules {
        let error =
            paceline::params::Embedding::builder(2, 2).optimizer(optimizer).build().unwrap_err();
        assert!(error.to_string().contains("for an embedding"), "{error}");
    }
}

/// What `tests/data/format-2.safetensors` holds: three steps of each.
fn example() -> (Store, ModelState, Vec<u16>) {
    let store = store(AdamW::new(0.1).moment_format(COMPACT[1]).average_decay(0.5), &[1.0; 130]);
    let mut state = one_tensor(NAdam::new(0.1).moment_format(COMPACT[0]), 130, WeightFormat::Bf16);
    state.set_clip(Clip::GlobalNorm(f64::INFINITY)).unwrap();
    let mut bits = vec![0x3F80; 130];
    (0..3).for_each(|seed| advance(&store, &mut state, &mut bits, seed));
    (store, state, bits)
}

fn advance(store: &Store, state: &mut ModelState, bits: &mut [u16], seed: u32) {
    let gradient: Vec<_> =
        (0..130).map(|at| ((at * 37 + seed * 11) % 64) as f32 / 16.0 - 2.0).collect();
    store.push([("w", &gradient)]).unwrap();
    step_half(state, bits, Values::F32(&gradient)).unwrap();
}

#[test]
fn format_2_opens_and_goes_on_with_the_bits_of_an_unbroken_run() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-2.safetensors");
    let (store, mut state, mut bits) = example();
    let mut file = Checkpoint::load(path).unwrap();
    let (loaded, mut loaded_state) =
        (file.take_store().unwrap().build().unwrap(), file.take_model_state("it").unwrap());
    let mut loaded_bits = bits.clone();
    for seed in 3..6 {
        advance(&store, &mut state, &mut bits, seed);
        advance(&loaded, &mut loaded_state, &mut loaded_bits, seed);
    }
    let contents = |it: &Store| {
        [it.snapshot(), it.snapshot().averaged()].map(|it| it.get("w").unwrap().to_vec())
    };
    assert_eq!((contents(&loaded), loaded_bits), (contents(&store), bits));
    assert_eq!(
        (loaded_state.moments(0).unwrap(), loaded_state.clip()),
        (state.moments(0).unwrap(), state.clip())
    );
}
