//! Settings that change while training, frozen tensors, and choosing tensors.

use paceline::Error;
use paceline::optim::{Adam, AdamW, Clip, Optimizer, Schedule, Sgd, State};
use paceline::params::{DataType, Selection, Store};

use crate::{assert_close, fingerprint, pair, strides, values};

#[test]
fn a_group_is_set_by_itself_and_then_keeps_its_new_proportion() {
    let store = pair().group(["b"], Sgd::new(1.0)).build().unwrap();
    let (a, b) = (store.group("a").unwrap(), store.group("b").unwrap());
    assert_eq!(store.groups(), [a.clone(), b.clone()]);
    assert_eq!(b.tensors(), [store.id("b").unwrap()]);
    b.set_learning_rate(0.25).unwrap();
    assert_eq!(strides(&store), [1.0, 0.25]);
    a.set_learning_rate(0.5).unwrap();
    assert_eq!(strides(&store), [0.5, 0.25]);
    store.set_learning_rate(4.0).unwrap();
    assert_eq!(strides(&store), [4.0, 2.0]);
    store.reset_settings().unwrap();
    assert_eq!(strides(&store), [1.0, 1.0]);
}

#[test]
fn a_group_that_is_split_while_training_goes_on_and_is_split_again_by_a_resume() {
    let program = |rule| pair().optimizer(rule).build().unwrap();
    let rule = Sgd::new(1.0).momentum(0.5);
    let store = program(rule);
    assert_eq!(strides(&store), [1.0, 1.0]);
    let [part] = store.split_groups(["a"]).unwrap().try_into().unwrap();
    assert_eq!(part.tensors(), [store.id("a").unwrap()]);
    assert_eq!(store.split_groups(Selection::pattern("*")).unwrap(), store.groups());
    assert!(store.split_groups(["c"]).is_err() && store.groups().len() == 2);
    part.set_learning_rate(0.25).unwrap();
    assert_eq!(strides(&store), [0.375, 1.5], "the momentum goes on");

    let rates = |store: &Store| ["a", "b"].map(|it| store.effective_learning_rate(it).unwrap());
    let (same, other) = (program(rule), program(Sgd::new(4.0).momentum(0.5)));
    let differences = same.resume(store.to_builder()).unwrap();
    assert!(differences.len() == 1 && differences[0].tensors().eq(["a"]));
    other.resume(store.to_builder()).unwrap();
    assert_eq!([rates(&same), rates(&other)], [[0.25, 1.0], [4.0, 4.0]]);
    same.set_learning_rate(2.0).unwrap();
    assert_eq!(rates(&same), [0.5, 2.0]);
}

#[test]
fn an_optimizer_displays_its_rule_and_the_settings_in_use() {
    let line = |optimizer: Optimizer| optimizer.to_string();
    assert_eq!(
        line(AdamW::new(0.5).into()),
        "AdamW, learning rate 0.5, weight decay 0.01, betas (0.9, 0.999), eps 1e-8"
    );
    assert_eq!(
        line(Optimizer::from(Sgd::new(0.7).momentum(0.9).nesterov(true)).with_maximize(true)),
        "SGD with Nesterov momentum, learning rate 0.7, weight decay 0, momentum 0.9, maximizing"
    );
}

#[test]
fn under_a_default_rate_of_zero_the_other_groups_can_be_set() {
    let store = pair().optimizer(Sgd::new(0.0)).group(["b"], Sgd::new(0.5)).build().unwrap();
    store.set_learning_rate(1.0).unwrap();
    assert_eq!(strides(&store), [1.0, 0.5]);
    store.group("b").unwrap().set_learning_rate(0.25).unwrap();
    store.set_learning_rate(2.0).unwrap();
    assert_eq!(strides(&store), [2.0, 0.5]);
}

#[test]
fn an_added_tensor_has_exactly_the_rate_that_it_is_given() {
    let store = pair().build().unwrap();
    store.set_learning_rate(0.125).unwrap();
    store.add_tensors(Store::builder().tensor("c", [], [0.0]).optimizer(Sgd::new(1.0))).unwrap();
    store.push([("c", &[1.0])]).unwrap();
    assert_eq!(values(&store, "c"), [-1.0]);
}

#[test]
fn new_betas_and_decay_go_on_with_the_moments() {
    let store =
        pair().optimizer(AdamW::new(0.1).betas(0.5, 0.5).weight_decay(0.0)).build().unwrap();
    assert_close(&strides(&store), &[0.1; 2]);
    let group = store.group("a").unwrap();
    group.set_betas(0.0, 0.5).unwrap();
    group.set_weight_decay(2.0).unwrap();
    assert_eq!(group.optimizer(), AdamW::new(0.1).betas(0.0, 0.5).weight_decay(2.0).into());
    store.push([("a", &[3.0; 2])]).unwrap();
    // The mean is 3, and that of the square is (0.25 + 4.5) / 0.75.
    assert_close(&values(&store, "a"), &[-0.08 - 0.3 / (4.75f32 / 0.75).sqrt(); 2]);
    group.set_optimizer(Adam::new(0.0)).unwrap();
    assert_eq!(strides(&store), [0.0; 2]);
}

#[test]
fn a_bad_setting_changes_nothing() {
    let store = pair().group(["b"], Sgd::new(1e30)).build().unwrap();
    let (group, before) = (store.group("a").unwrap(), fingerprint(&store));
    for refused in [
        group.set_learning_rate(-1.0),
        group.set_weight_decay(f64::NAN),
        group.set_betas(0.9, 0.9),
        group.set_optimizer(Adam::new(0.1)),
        store.set_learning_rate(1e30),
        store.set_clip(Clip::Value(0.0)),
        store.set_schedule(Schedule::linear(5, 0.0).warmup(5)),
        store.set_schedule(Schedule::linear(5, 1.5)),
        store.set_schedule(Schedule::warmup_stable_decay(1, 2, 0, 0.0)),
    ] {
        assert!(matches!(refused, Err(Error::Setting { .. })), "{refused:?}");
    }
    assert_eq!(fingerprint(&store), before);
}

#[test]
fn a_new_clip_or_schedule_holds_even_for_a_push_that_was_begun() {
    let store = pair().build().unwrap();
    let begun = store.prepare().gradients([("a", &[6.0, 8.0])]);
    store.set_clip(Clip::GlobalNorm(5.0)).unwrap();
    store.set_schedule(Schedule::constant().warmup(4)).unwrap();
    assert_eq!(begun.commit().unwrap().receipt().unwrap().grad_norm(), 10.0);
    assert_close(&values(&store, "a"), &[-0.75, -1.0]);
    assert_eq!((store.clip(), store.schedule().warmup_steps()), (Some(Clip::GlobalNorm(5.0)), 4));
    assert_eq!(["a", "b"].map(|it| store.effective_learning_rate(it).unwrap()), [0.5, 0.25]);
}

#[test]
fn linear_decay_and_warmup_stable_decay() {
    for (schedule, expected) in [
        (Schedule::linear(4, 0.0), [1.0, 0.75, 0.5, 0.25, 0.0, 0.0, 0.0]),
        (Schedule::linear(4, 0.5).warmup(2), [0.5, 1.0, 1.0, 0.75, 0.5, 0.5, 0.5]),
        (Schedule::warmup_stable_decay(2, 1, 2, 0.0), [0.5, 1.0, 1.0, 1.0, 0.5, 0.0, 0.0]),
    ] {
        let store = pair().schedule(schedule).build().unwrap();
        assert_eq!(expected.map(|_| strides(&store)[0]), expected);
    }
}

#[test]
fn a_late_tensor_keeps_pace_with_a_schedule_on_the_global_step() {
    for (global, expected) in [(true, [0.25, 0.25]), (false, [0.25, 1.0])] {
        let store = pair().schedule(Schedule::linear(4, 0.0).global_steps(global)).build().unwrap();
        let start = store.to_builder();
        (0..3).for_each(|_| _ = store.push([("a", &[1.0; 2])]).unwrap());
        store.prepare().assign([("b", &[0.0; 2])]).keys([(0, 0)]).commit().unwrap();
        assert_eq!((store.global_step(), store.schedule().counts_global_steps()), (3, global));
        assert_eq!(strides(&store), expected);
        store.restore(start).unwrap();
        assert_eq!((store.global_step(), strides(&store)), (0, [1.0; 2]));
    }
}

#[test]
fn a_tensor_frozen_while_training_sits_out_and_then_goes_on_with_its_moments() {
    let rule = AdamW::new(0.1).weight_decay(0.5);
    let store = pair().optimizer(rule).build().unwrap();
    let mut gradients = store.new_gradients().unwrap();
    gradients.as_mut_slice().copy_from_slice(&[3.0, 4.0, 1.0, 1.0]);
    store.push(&gradients).unwrap();
    let (before, begun) = (store.snapshot(), store.prepare().gradients(&gradients));
    (0..2).for_each(|_| store.freeze(["b"]).unwrap());
    assert_eq!(store.version(), 2);
    assert_eq!([&before, &store.snapshot()].map(|it| it.tensors()[1].is_frozen()), [false, true]);

    assert_eq!(begun.commit().unwrap().receipt().unwrap().grad_norm(), 5.0);
    store.push([("b", &[f32::NAN; 2])]).unwrap();
    assert_eq!(values(&store, "b"), before.get("b").unwrap());
    assert_eq!((store.effective_learning_rate("b").unwrap(), store.global_step()), (0.0, 2));

    store.unfreeze(Selection::pattern("*")).unwrap();
    store.push([("b", &[-2.0; 2])]).unwrap();
    let (mut state, mut expected) = (State::new(rule, 2).unwrap(), [0.0; 2]);
    [1.0, -2.0].into_iter().for_each(|it| _ = state.step(&mut expected, &[it; 2]).unwrap());
    assert_eq!(values(&store, "b"), expected);
}

#[test]
fn a_tensor_that_was_built_frozen_joins_the_default_group() {
    let builder = pair().optimizer(Sgd::new(1.0).momentum(0.5)).tensor("mask", [], [f32::INFINITY]);
    let builder = builder.tensor_bytes("count", [], DataType::U8, &[0]).freeze(["b", "mask"]);
    let store = builder.build().unwrap();
    let start = store.to_builder();
    assert!(matches!(store.group("b"), Err(Error::Frozen { .. })));
    assert!(matches!(store.unfreeze(["b", "mask"]), Err(Error::NonFinite { .. })));
    assert!(matches!(store.unfreeze(["b", "count"]), Err(Error::NotFloat { .. })));
    assert!(matches!(store.unfreeze(["b", "c"]), Err(Error::UnknownTensor { .. })));
    assert_eq!(store.new_gradients().unwrap().as_slice().len(), 2);

    store.unfreeze(Selection::predicate(|name, _| name != "mask")).unwrap();
    assert_eq!(store.new_gradients().unwrap().as_slice().len(), 4);
    assert_eq!([strides(&store), strides(&store)], [[1.0; 2], [1.5; 2]]);
    store.freeze(["a"]).unwrap();
    store.restore(start).unwrap();
    assert_eq!(strides(&store), [0.0, 1.0]);
}

#[test]
fn names_come_before_freezing_and_that_before_the_first_group_that_matches() {
    let builder = Store::builder()
        .group_matching(Selection::predicate(|_, shape| shape.len() < 2), Sgd::new(1.0))
        .group_matching(Selection::pattern("*.w"), Sgd::new(2.0))
        .freeze_matching(Selection::pattern("*.running_*"))
        .group(["b.running_var"], Sgd::new(3.0))
        .tensor_bytes("count", [], DataType::U8, &[0]);
    let tensors = [("a.w", 1), ("b.w", 2), ("a.running_var", 1), ("b.running_var", 1), ("w", 2)];
    let builder = tensors.iter().fold(builder, |it, (name, n)| it.tensor(name, vec![1; *n], [0.0]));
    let store = builder.build().unwrap();
    let rates = tensors.map(|(name, _)| store.effective_learning_rate(name).unwrap());
    assert_eq!(rates, [1.0, 2.0, 0.0, 3.0, Optimizer::default().learning_rate()]);
}

#[test]
fn a_selection_finds_each_of_its_tensors_once_in_the_stores_order() {
    let builder =
        ["a", "b", "ab"].iter().fold(Store::builder(), |it, name| it.tensor(name, [], [0.0]));
    let snapshot = builder.freeze(["b"]).build().unwrap().snapshot();
    let names = |it: Selection| {
        it.find(&snapshot).map(|all| Vec::from_iter(all.iter().map(|it| it.name())))
    };
    assert_eq!(names(Selection::pattern("*b")).unwrap(), ["b", "ab"]);
    assert_eq!(names(["ab", "a", "ab"].into()).unwrap(), ["a", "ab"]);
    assert!(names(Selection::pattern("c*")).is_err() && names(["c"].into()).is_err());
}

#[test]
fn a_pattern_matches_whole_names_and_must_match_some() {
    let freezes = |pattern: &str, name: &str| {
        let builder = Store::builder().tensor(name, [], [0.0]);
        builder.freeze_matching(Selection::pattern(pattern)).build().map(drop)
    };
    for (pattern, name) in [("a", "a"), ("*", ""), ("a*a", "aa"), ("*b*b*", "a.b.é.b"), ("**", "x")]
    {
        freezes(pattern, name).unwrap();
    }
    for (pattern, name) in
        [("a", "ab"), ("a*a", "a"), ("*b*b*", "ab"), ("a.?", "a.b"), ("*a", "ab")]
    {
        let error = freezes(pattern, name).unwrap_err().to_string();
        assert!(error.contains(&format!("the pattern {pattern:?}")), "{error}");
    }
}
