//! Settings across saves, loads and resumes.

use paceline::Error;
use paceline::checkpoint;
use paceline::optim::{Adam, AdamW, Clip, Schedule, Sgd};
use paceline::params::{SettingDifference, Store, StoreBuilder};

use crate::{Scratch, contents, parts, resealed, train, trained};

/// "a" in the default group, and "b" in one of its own with the same settings.
fn program(rate: f64) -> StoreBuilder {
    let builder = Store::builder().tensor("a", [], [1.0]).tensor("b", [], [1.0]);
    builder.optimizer(AdamW::new(rate)).group(["b"], AdamW::new(rate))
}

fn file(store: &Store) -> Vec<u8> {
    let scratch = Scratch::new();
    checkpoint::save(store, scratch.path("a")).unwrap();
    std::fs::read(scratch.path("a")).unwrap()
}

fn load(file: &[u8]) -> paceline::Result<StoreBuilder> {
    checkpoint::load(Scratch::new().write("a", file))
}

fn saved(store: &Store) -> StoreBuilder {
    load(&file(store)).unwrap()
}

fn rates(store: &Store) -> [f64; 2] {
    ["a", "b"].map(|name| store.effective_learning_rate(name).unwrap())
}

fn sentences(differences: Vec<SettingDifference>) -> Vec<String> {
    differences.iter().map(ToString::to_string).collect()
}

#[test]
fn the_same_program_resumes_at_the_rate_that_was_set_while_training() {
    let (first, second) = (program(0.1).build().unwrap(), program(0.1).build().unwrap());
    assert_eq!(second.resume(saved(&first)).unwrap(), []);
    first.set_learning_rate(0.001).unwrap();
    let differences = second.resume(saved(&first)).unwrap();
    assert_eq!(rates(&second), [0.001; 2]);
    assert!(differences.iter().all(|it| it.keeps_saved() && it.setting() == "learning rate"));
    assert!(differences.iter().flat_map(SettingDifference::tensors).eq(["a", "b"]));
    assert_eq!(
        sentences(differences)[0],
        r#"the learning rate of "a" is 0.001, as changed while training, and not 0.1, as given"#
    );

    let restored = program(0.1).build().unwrap();
    restored.restore(saved(&second)).unwrap();
    assert_eq!(rates(&restored), [0.1; 2]);
}

#[test]
fn what_a_program_now_gives_applies_and_all_else_continues() {
    let first = program(0.1).build().unwrap();
    first.set_learning_rate(0.001).unwrap();
    first.group("a").unwrap().set_betas(0.5, 0.75).unwrap();
    first.set_clip(Clip::Value(2.0)).unwrap();
    first.set_schedule(Schedule::linear(100, 0.0)).unwrap();
    first.freeze(["b"]).unwrap();

    let changed = program(0.1).optimizer(Adam::new(0.1).weight_decay(0.5));
    let second = changed.schedule(Schedule::constant().warmup(4)).build().unwrap();
    let differences = second.resume(saved(&first)).unwrap();
    let expected = Adam::new(0.001).betas(0.5, 0.75).weight_decay(0.5);
    assert_eq!(second.group("a").unwrap().optimizer(), expected.into());
    assert_eq!(second.schedule(), Schedule::linear(100, 0.0).warmup(4));
    assert_eq!((second.clip(), rates(&second)[1]), (Some(Clip::Value(2.0)), 0.0));
    let given = differences.iter().filter(|it| !it.keeps_saved());
    assert!(given.map(SettingDifference::setting).eq(["weight decay", "rule"]));
    assert_eq!(differences.len(), 8);
    let decay = r#"the weight decay of "a" is 0.5, as now given, and not 0.01, as saved"#;
    assert!(sentences(differences).contains(&decay.into()));
}

#[test]
fn what_is_set_before_a_run_begins_counts_as_given() {
    let begin = |saved: Option<StoreBuilder>| {
        let store = program(0.1).build().unwrap();
        store.set_learning_rate(0.05).unwrap();
        store.freeze(["b"]).unwrap();
        store.resume(saved).map(|_| store).unwrap()
    };
    let first = begin(None);
    first.set_learning_rate(0.001).unwrap();
    first.unfreeze(["b"]).unwrap();
    assert_eq!(rates(&begin(Some(saved(&first)))), [0.001; 2]);
}

#[test]
fn a_store_that_resumes_its_own_run_remembers_how_that_began() {
    let (store, later) = (program(0.1).build().unwrap(), program(0.1).build().unwrap());
    store.push([("a", &[1.0])]).unwrap();
    store.set_learning_rate(0.001).unwrap();
    assert_eq!(store.resume(saved(&store)).unwrap(), []);
    later.resume(saved(&store)).unwrap();
    assert_eq!(rates(&later), [0.001; 2]);
}

#[test]
fn a_closure_that_was_set_while_training_is_reported_as_lost() {
    let with = |schedule| program(1.0).schedule(schedule).build().unwrap();
    let (first, second) = (with(Schedule::custom(|_| 0.5)), with(Schedule::custom(|_| 0.25)));
    assert_eq!((second.resume(saved(&first)).unwrap(), rates(&second)), (vec![], [0.25; 2]));

    let (first, second) = (with(Schedule::constant()), with(Schedule::constant()));
    first.set_schedule(Schedule::custom(|_| 0.5)).unwrap();
    assert_eq!(
        sentences(second.resume(saved(&first)).unwrap()),
        ["the schedule is constant, as now given, and not a closure, as saved"]
    );
}

#[test]
fn a_resume_that_is_refused_changes_no_setting() {
    let first = program(0.1).build().unwrap();
    first.set_learning_rate(0.001).unwrap();
    let second = program(0.1).optimizer(Sgd::new(0.1)).build().unwrap();
    assert!(matches!(second.resume(saved(&first)), Err(Error::OptimizerChanged { .. })));
    assert_eq!(rates(&second), [0.1; 2]);
}

#[test]
fn a_default_optimizer_given_on_loading_leaves_the_other_groups_alone() {
    let store = program(1e-3).build().unwrap();
    assert_eq!(rates(&saved(&store).optimizer(AdamW::new(0.5)).build().unwrap()), [0.5, 1e-3]);
    store.set_learning_rate(1e-5).unwrap();
    assert_eq!(saved(&store).saved_optimizer(), Some(AdamW::new(1e-5).into()));
    assert_eq!(saved(&store).saved_schedule(), Some(Schedule::constant()));
    assert_eq!(saved(&store).new_stage().saved_optimizer(), None);
    assert_eq!(rates(&saved(&store).optimizer(AdamW::new(1e-5)).build().unwrap()), [1e-5; 2]);
    assert_eq!(rates(&saved(&store).group(["b"], AdamW::new(0.5)).build().unwrap()), [1e-5, 0.5]);
}

#[test]
fn a_new_stage_has_only_the_weights() {
    let finished = trained(45);
    let stage = saved(&finished).optimizer(Sgd::new(1.0)).new_stage().build().unwrap();
    let (old, new) = (finished.snapshot(), stage.snapshot());
    assert_eq!((new.version(), stage.global_step(), new.ledger().sources().count()), (0, 0, 0));
    assert!(
        new.get("w").unwrap() == old.get("w").unwrap() && new.info("mask").unwrap().is_frozen()
    );
    stage.prepare().gradients([("summed", &[8.0])]).keys([(0, 0)]).commit().unwrap();
    assert_eq!(stage.snapshot().get("summed").unwrap(), [old.get("summed").unwrap()[0] - 8.0]);
}

#[test]
fn only_what_format_1_cannot_train_with_makes_format_2() {
    type Change = fn(&Store) -> paceline::Result<()>;
    let changes: [(Change, &str, bool); 6] = [
        (|it| it.set_learning_rate(0.3), "1", false),
        (|it| it.group("b")?.set_weight_decay(0.3), "1", true),
        (|it| it.set_clip(None), "1", true),
        (|it| it.set_schedule(Schedule::cosine(50, 0.1).global_steps(true)), "2", true),
        (|it| it.set_schedule(Schedule::warmup_stable_decay(2, 6, 20, 0.1)), "2", true),
        (|it| it.freeze(["w"]), "2", true),
    ];
    for (change, format, has_key) in changes {
        let store = trained(5);
        change(&store).unwrap();
        let file = file(&store);
        let header = parts(&file).0;
        assert!(header.contains(&format!(r#""paceline.format":"{format}""#)), "{header}");
        assert_eq!(header.contains("paceline.settings"), has_key, "{header}");

        let resumed = trained(0);
        resumed.reset_settings().unwrap();
        resumed.resume(load(&file).unwrap()).unwrap();
        let stores = [store, load(&file).unwrap().build().unwrap(), resumed].map(|store| {
            train(&store, 10);
            store.unfreeze(["w"]).unwrap();
            store.set_learning_rate(0.07).unwrap();
            train(&store, 20);
            contents(&store)
        });
        assert!(stores[0] == stores[1] && stores[0] == stores[2], "{header}");
    }
}

#[test]
fn settings_that_do_not_fit_their_store_are_refused() {
    let store = program(0.1).build().unwrap();
    store.freeze(["b"]).unwrap();
    store.set_clip(Clip::Value(1.0)).unwrap();
    let file = file(&store);
    let (header, data) = parts(&file);
    for (from, to) in [
        (r#"frozen\":[1]"#, r#"frozen\":[2]"#),
        (r#"toggled\":[1]"#, r#"toggled\":[2]"#),
        ("},1.0],", "},2.0],"),
        ("},1.0]]", "},-1]]"),
        ("toggled", "other"),
    ] {
        assert!(header.contains(from), "{header}");
        let refused = load(&resealed(&header.replace(from, to), data));
        assert!(matches!(refused, Err(Error::Checkpoint { .. })), "{to}");
    }
}

#[test]
fn a_saved_optimizer_turns_back_into_its_own_rule_and_no_other() {
    let rule = AdamW::new(0.5).betas(0.5, 0.75).amsgrad(true).maximize(true).average_decay(0.5);
    let store = Store::builder().tensor("a", [], [1.0]).optimizer(rule).build().unwrap();
    let optimizer = saved(&store).saved_optimizer().unwrap();
    assert_eq!(AdamW::try_from(optimizer).unwrap(), rule);
    assert!(
        paceline::optim::Adam::try_from(optimizer).is_err() && Sgd::try_from(optimizer).is_err()
    );
}
