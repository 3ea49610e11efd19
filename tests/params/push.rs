//! One push at a time: what it does, and what it refuses.

use std::panic::{AssertUnwindSafe, catch_unwind};

use paceline::optim::{Adam, AdamW, Clip, Schedule, Sgd, Step};
use paceline::params::Store;
use paceline::{Error, Values, ValuesMut};

use crate::{assert_close, fingerprint, pair, values};

const CLIPS: [Option<Clip>; 4] =
    [None, Some(Clip::GlobalNorm(1.0)), Some(Clip::TensorNorm(1.0)), Some(Clip::Value(1.0))];

#[test]
fn a_non_finite_gradient_in_the_last_tensor_changes_nothing() {
    for clip in CLIPS {
        let store = pair().optimizer(Adam::new(0.1)).clip(clip).build().unwrap();
        store.push([("a", &[1.0, 2.0]), ("b", &[3.0, 4.0])]).unwrap();
        let before = fingerprint(&store);
        for bad in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            let error = store.push([("a", &[1.0, 1.0]), ("b", &[bad, 1.0])]).unwrap_err();
            assert_eq!(error.to_string(), r#"gradient for "b" holds a NaN or an infinity"#);
        }
        let infinite = Values::F16(&[0x3C00, 0x7C00]);
        assert!(matches!(store.push([("b", infinite)]), Err(Error::NonFinite { .. })));
        assert_eq!(fingerprint(&store), before, "{clip:?}");
    }
}

#[test]
fn a_huge_gradient_is_clipped_exactly() {
    let store = pair().clip(Clip::GlobalNorm(1.0)).build().unwrap();
    let receipt = store.push([("a", &[3e20, 4e20])]).unwrap();
    assert_close(&values(&store, "a"), &[-0.6, -0.8]);
    assert!((receipt.grad_norm() / 5e20 - 1.0).abs() < 1e-6);

    // Here the factor itself is too small for an f32.
    let store = pair().optimizer(Sgd::new(1e8)).clip(Clip::GlobalNorm(1e-8)).build().unwrap();
    store.push([("a", &[2.4e38, 3.2e38])]).unwrap();
    assert_close(&values(&store, "a"), &[-0.6, -0.8]);
}

#[test]
fn a_finite_gradient_that_overflows_a_moment_or_a_weight_is_refused() {
    let adam = pair().optimizer(Adam::new(0.1)).build().unwrap();
    let sgd = pair().optimizer(Sgd::new(1e10)).build().unwrap();
    for store in [adam, sgd] {
        let before = fingerprint(&store);
        let error = store.push([("a", &[1.0, 1.0]), ("b", &[1.0, 1e30])]).unwrap_err();
        assert!(
            matches!(&error, Error::Overflow { what, .. } if what.contains("\"b\"")),
            "{error}"
        );
        assert_eq!(fingerprint(&store), before);
    }
}

#[test]
fn an_overflow_names_the_first_tensor_at_every_step() {
    let store = pair().optimizer(Sgd::new(1e10)).build().unwrap();
    for _ in 0..2 {
        let error = store.push([("a", &[1e30; 2]), ("b", &[1e30; 2])]).unwrap_err();
        assert!(error.to_string().contains("\"a\""), "{error}");
        store.push([("a", &[0.0; 2]), ("b", &[0.0; 2])]).unwrap();
    }
}

#[test]
fn the_norm_of_a_long_gradient_has_the_same_bits_at_every_step() {
    let mut rng = fastrand::Rng::with_seed(20);
    // Parts of very different sizes, so that the order of their sum shows.
    let gradient = Vec::from_iter((0..200_000).map(|at| rng.f32() / 3_f32.powi(at >> 14)));
    let store = Store::builder().tensor("w", [gradient.len()], &gradient).build().unwrap();
    let norms = [(); 2].map(|()| store.push([("w", &gradient)]).unwrap().grad_norm());
    let squares = Step::new().measure([("w", Values::F32(&gradient))]).unwrap();
    assert_eq!(norms, [squares[0].sqrt(); 2]);
}

#[test]
fn a_zero_gradient_under_any_clip_changes_no_weight() {
    for clip in CLIPS {
        let store = pair().optimizer(Adam::new(0.1)).clip(clip).build().unwrap();
        assert_eq!(store.push([("a", &[0.0, 0.0])]).unwrap().grad_norm(), 0.0);
        assert_eq!(values(&store, "a"), [0.0, 0.0]);
    }
}

#[test]
fn a_wrong_name_length_or_id_is_named_and_nothing_applies() {
    let store = pair().tensor("frozen", [2], [0.0; 2]).freeze(["frozen"]).build().unwrap();
    let before = fingerprint(&store);
    let with = |name, gradient: &[f32]| {
        store.push([("a", &[1.0, 1.0][..]), (name, gradient)]).unwrap_err().to_string()
    };
    assert_eq!(with("c", &[1.0; 2]), r#"no tensor is named "c""#);
    assert_eq!(with("b", &[1.0; 9]), r#"gradient for "b" has 9 values, the tensor has 2"#);
    assert_eq!(with("a", &[1.0; 2]), r#"tensor "a" is named twice"#);
    assert_eq!(with("frozen", &[1.0; 2]), r#""frozen" is frozen and takes no gradient"#);

    let foreign = pair().build().unwrap().id("a").unwrap();
    assert!(matches!(store.push([(foreign, &[1.0; 2])]), Err(Error::ForeignId { .. })));
    assert!(matches!(store.snapshot().get(foreign), Err(Error::ForeignId { .. })));
    assert!(store.snapshot().copy_to("a", ValuesMut::Bf16(&mut [0; 3])).is_err());
    assert_eq!(fingerprint(&store), before);
}

#[test]
fn a_tensor_that_sits_out_is_not_decayed_counted_or_scheduled() {
    let builder = Store::builder().tensor("a", [1], [1.0]).tensor("b", [1], [1.0]);
    let builder = builder.optimizer(AdamW::new(0.1).weight_decay(0.5));
    let store = builder.schedule(Schedule::cosine(10, 0.0).warmup(2)).build().unwrap();
    for name in ["a", "b"] {
        (1..=5).for_each(|step| _ = store.push([(name, &[step as f32])]).unwrap());
    }
    assert_eq!(values(&store, "a"), values(&store, "b"));
    assert!(values(&store, "a")[0] < 0.7);
}

#[test]
fn empty_tensors_scalars_and_empty_pushes_work() {
    let builder = Store::builder().tensor("none", [3, 0], []).tensor("scalar", [], [1.0]);
    let store = builder.optimizer(Adam::new(0.5)).clip(Clip::GlobalNorm(1.0)).build().unwrap();
    store.push([("none", &[][..]), ("scalar", &[2.0])]).unwrap();
    assert_close(&values(&store, "scalar"), &[0.5]);
    assert_eq!(
        (values(&store, "none"), store.snapshot().shape("none").unwrap()),
        (vec![], &[3, 0][..])
    );

    let nothing: [(&str, &[f32]); 0] = [];
    let receipt = Store::builder().build().unwrap().push(nothing).unwrap();
    assert_eq!((receipt.version(), receipt.grad_norm()), (1, 0.0));
}

#[test]
fn a_panic_in_the_iterator_or_the_schedule_applies_nothing_and_blocks_nobody() {
    let schedule =
        Schedule::custom(|taken| if taken == 1 { panic!("in the schedule") } else { 1.0 });
    let store = pair().schedule(schedule).build().unwrap();
    let halfway = ["a", "b"].into_iter().map(|name| {
        assert!(name == "a", "in the iterator");
        (name, &[1.0; 2])
    });
    assert!(catch_unwind(AssertUnwindSafe(|| store.push(halfway))).is_err());
    assert_eq!(store.push([("b", &[1.0; 2])]).unwrap().version(), 1);
    let both = [("a", &[1.0; 2]), ("b", &[1.0; 2])];
    assert!(catch_unwind(AssertUnwindSafe(|| store.push(both))).is_err());
    assert_eq!(store.push([("a", &[1.0; 2])]).unwrap().version(), 2);
    assert_eq!([values(&store, "a"), values(&store, "b")], [[-1.0; 2]; 2]);
}

#[test]
fn several_sets_take_one_step_on_their_weighted_mean() {
    let store = pair().build().unwrap();
    let push = store.prepare().weighted(3.0, [("a", &[4.0, 0.0]), ("b", &[4.0, 4.0])]);
    let receipt = push.gradients([("a", &[0.0, 16.0])]).commit().unwrap().receipt().unwrap();
    assert_eq!([values(&store, "a"), values(&store, "b")], [[-3.0, -4.0], [-3.0, -3.0]]);
    assert_eq!((receipt.version(), receipt.grad_norm()), (1, 43f64.sqrt()));
}

#[test]
fn the_mean_is_summed_in_the_order_given_for_any_count_and_length() {
    let mut rng = fastrand::Rng::with_seed(5);
    for count in 1..=9 {
        let len = rng.usize(1..700);
        let sets: Vec<(f64, Vec<f32>)> =
            (0..count).map(|_| (rng.f64() + 0.1, (0..len).map(|_| rng.f32()).collect())).collect();
        let total: f64 = sets.iter().map(|(weight, _)| weight).sum();
        let mean =
            |at: usize| sets.iter().map(|(w, set)| (w / total) as f32 * set[at]).sum::<f32>();

        let store = Store::builder().tensor("w", [len], vec![0.0; len]).optimizer(Sgd::new(1.0));
        let store = store.build().unwrap();
        let push =
            sets.iter().fold(store.prepare(), |push, (w, set)| push.weighted(*w, [("w", set)]));
        push.commit().unwrap();
        assert!(values(&store, "w").into_iter().eq((0..len).map(|at| -mean(at))), "{count} sets");
    }
}

#[test]
fn the_scale_applies_before_the_clip_and_shows_in_the_norm() {
    for (clip, expected) in [
        (None, [-3.0, -4.0]),
        (Some(Clip::TensorNorm(1.0)), [-0.6, -0.8]),
        (Some(Clip::Value(3.5)), [-3.0, -3.5]),
    ] {
        let store = pair().clip(clip).build().unwrap();
        let push = store.prepare().gradients([("a", &[3072.0, 4096.0])]).scale(1.0 / 1024.0);
        assert_eq!(push.commit().unwrap().receipt().unwrap().grad_norm(), 5.0);
        assert_close(&values(&store, "a"), &expected);
    }
}

#[test]
fn bad_weights_and_scales_are_refused() {
    let store = pair().build().unwrap();
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        let weighted = store.prepare().weighted(bad, [("a", &[1.0; 2])]).commit();
        assert!(matches!(weighted, Err(Error::Setting { name: "weight", .. })));
        let scaled = store.prepare().scale(bad).gradients([("a", &[1.0; 2])]).commit();
        assert!(matches!(scaled, Err(Error::Setting { name: "gradient scale", .. })));
    }
    assert_eq!(store.version(), 0);
}

#[test]
fn assignments_are_atomic_with_the_gradients_and_keep_the_moments() {
    let store = pair().optimizer(Sgd::new(1.0).momentum(0.5)).build().unwrap();
    store.push([("b", &[2.0; 2])]).unwrap();
    let before = fingerprint(&store);
    let push = |gradient: f32, name, value: f32| {
        store.prepare().gradients([("a", &[gradient; 2])]).assign([(name, &[value; 2])]).commit()
    };
    assert!(matches!(push(f32::NAN, "b", 7.0), Err(Error::NonFinite { .. })));
    assert!(push(1.0, "b", f32::NAN).unwrap_err().to_string().starts_with(r#"assignment for "b""#));
    assert!(matches!(push(1.0, "a", 7.0), Err(Error::DuplicateName { .. })));
    assert_eq!(fingerprint(&store), before);

    push(1.0, "b", 7.0).unwrap();
    assert_eq!([values(&store, "a"), values(&store, "b")], [[-1.0; 2], [7.0; 2]]);
    store.push([("b", &[0.0; 2])]).unwrap();
    assert_eq!(values(&store, "b"), [6.0; 2]);
}

#[test]
fn a_gradient_too_many_versions_old_is_refused() {
    let store = pair().build().unwrap();
    let old = store.snapshot();
    let push = || store.prepare().gradients([("a", &[1.0; 2])]).max_staleness(2);
    for staleness in 0..=2 {
        let receipt = push().computed_on(&old).commit().unwrap().receipt().unwrap();
        assert_eq!(receipt.staleness(), Some(staleness));
    }
    let refused = push().computed_on(&old).commit();
    assert!(matches!(refused, Err(Error::Stale { computed_on: 0, version: 3, limit: 2, .. })));
    assert!(matches!(push().commit(), Err(Error::Setting { name: "max_staleness", .. })));
    let foreign = pair().build().unwrap().snapshot();
    assert!(matches!(push().computed_on(&foreign).commit(), Err(Error::Incarnation { .. })));
    assert!(matches!(
        push().computed_at(old.incarnation(), 9).commit(),
        Err(Error::Incarnation { .. })
    ));
    assert_eq!(store.push([("a", &[1.0; 2])]).unwrap().staleness(), None);
}

#[test]
fn a_gradient_buffer_covers_the_trained_tensors() {
    let builder =
        pair().tensor("frozen", [1], [9.0]).tensor("none", [0], []).tensor("c", [], [0.0]);
    let store = builder.freeze(["frozen"]).build().unwrap();
    let mut gradients = store.new_gradients().unwrap();
    let [c, none, a] = gradients.get_disjoint_mut(["c", "none", "a"]).unwrap();
    (c[0], a[1]) = (3.0, 1.0 + none.len() as f32);
    gradients.get_mut(store.id("b").unwrap()).unwrap()[0] = 2.0;
    assert_eq!(
        (gradients.as_slice(), gradients.get("c").unwrap()),
        (&[0., 1., 2., 0., 3.][..], &[3.][..])
    );
    assert!(matches!(gradients.get("frozen"), Err(Error::Frozen { .. })));
    assert!(matches!(gradients.get_disjoint_mut(["a", "a"]), Err(Error::DuplicateName { .. })));

    store.push(&gradients).unwrap();
    assert_eq!(
        ["a", "b", "frozen", "c"].map(|it| values(&store, it)).concat(),
        [0., -1., -2., 0., 9., -3.]
    );
}
