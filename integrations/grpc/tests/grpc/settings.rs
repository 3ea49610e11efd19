//! The settings of `paceline-server`: what each flag gives, and what a restart keeps.
#![cfg(unix)]

use std::path::Path;

use paceline::checkpoint::{self, Checkpoint, Folder};
use paceline::optim::{Adam, AdamW, Clip, Optimizer, Schedule, Sgd};
use paceline::params::{Store, StoreBuilder};
use paceline_grpc::ErrorKind::*;
use paceline_grpc::Plan;
use tempfile::TempDir;

use crate::process::Process;
use crate::{assert_refused, values};

const TENSORS: [&str; 4] = ["fc.weight", "fc.bias", "head.weight", "head.bias"];

pub fn model() -> StoreBuilder {
    let shape = |name: &str| if name.ends_with("weight") { vec![1, 1] } else { vec![1] };
    TENSORS.iter().fold(Store::builder(), |it, name| it.tensor(name, shape(name), [1.0]))
}

pub fn folder_with_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::export(&model().build().unwrap().snapshot(), folder.path().join("model")).unwrap();
    folder
}

pub fn newest(folder: &Path) -> Store {
    let mut saved = Folder::new(folder).resume().unwrap().unwrap().checkpoint;
    saved.take_store().unwrap().build().unwrap()
}

/// Runs a server for one push, and gives the store that it has saved.
pub fn run(folder: &TempDir, flags: &str) -> Store {
    run_until_told(folder, flags, &[])
}

/// As `run`, for a server that says lines which begin with each of `told`, before it listens.
pub fn run_until_told(folder: &TempDir, flags: &str, told: &[&str]) -> Store {
    let flags = format!("--model model --checkpoint saves {flags}");
    let mut server = Process::server(folder.path(), &flags);
    told.iter().for_each(|line| _ = server.read(line));
    server.client().push([("fc.weight", &[1.0])]).unwrap();
    server.stop();
    newest(&folder.path().join("saves"))
}

pub fn optimizers(store: &Store) -> [Option<Optimizer>; 4] {
    TENSORS.map(|name| store.group(name).ok().map(|group| group.optimizer()))
}

pub fn all(optimizers: [impl Into<Optimizer>; 4]) -> [Option<Optimizer>; 4] {
    optimizers.map(|it| Some(it.into()))
}

#[test]
fn on_a_restart_each_flag_changes_only_what_it_names_and_says_so() {
    let folder = folder_with_model();
    let check = |flags, told, rule: Optimizer, clip, schedule| {
        let store = run_until_told(&folder, flags, told);
        let found = (optimizers(&store), store.clip(), store.schedule());
        assert_eq!(found, (all([rule; 4]), Some(Clip::GlobalNorm(clip)), schedule), "{flags}");
    };
    let first = "--optimizer adamw --learning-rate 0.1 --betas 0.9 0.95 --weight-decay 0.2 \
                 --clip-norm 1 --cosine-steps 100 --cosine-floor 0.5";
    let (rule, cosine) = (AdamW::new(0.1).betas(0.9, 0.95).weight_decay(0.2), Schedule::cosine);
    let rule = Optimizer::from(rule);
    check(first, &[], rule, 1.0, cosine(100, 0.5));

    let told = ["the learning rate of \"fc.weight\" and 3 more is 0.5, as now given, and not 0.1"];
    let rule = rule.with_learning_rate(0.5);
    check("--optimizer adamw --learning-rate 0.5", &told, rule, 1.0, cosine(100, 0.5));
    check("--warmup-steps 9", &["the schedule is"], rule, 1.0, cosine(100, 0.5).warmup(9));
    let (rule, schedule) = (rule.with_learning_rate(0.25), cosine(200, 0.5).warmup(9));
    check("--learning-rate 0.25 --cosine-steps 200", &[], rule, 1.0, schedule.clone());
    check("--clip-norm 2", &["the clip is"], rule, 2.0, schedule.clone());
    check("", &[], rule, 2.0, schedule.clone());
    let rule = Adam::new(0.25).betas(0.9, 0.95).weight_decay(0.2).into();
    check("--optimizer adam --learning-rate 0.25", &["the rule of"], rule, 2.0, schedule);

    let start = |flags| Process::server(folder.path(), &format!("--checkpoint saves {flags}"));
    start("--optimizer sgd --learning-rate 1").fail("--new-stage");
    start("--momentum 0.5").fail("momentum");
}

#[test]
fn what_a_run_changed_while_training_goes_on_until_a_flag_gives_something_new() {
    let folder = folder_with_model();
    let store = model().optimizer(Sgd::new(0.1)).build().unwrap();
    store.set_learning_rate(0.001).unwrap();
    Folder::new(folder.path().join("saves")).save(&Checkpoint::new().store(&store)).unwrap();

    let told =
        ["the learning rate of \"fc.weight\" and 3 more is 0.001, as changed while training"];
    for flags in ["", "--optimizer sgd --learning-rate 0.1", "--weight-decay 0.5"] {
        assert_eq!(run_until_told(&folder, flags, &told).learning_rate(), 0.001, "{flags}");
    }
    let store = run(&folder, "--learning-rate 0.05");
    assert_eq!(optimizers(&store), all([Sgd::new(0.05).weight_decay(0.5); 4]));
}

#[test]
fn the_schedule_flags_give_each_curve_and_keep_its_other_parts() {
    let folder = folder_with_model();
    let phases = Schedule::warmup_stable_decay;
    for (flags, schedule) in [
        ("--linear-steps 50 --linear-floor 0.25", Schedule::linear(50, 0.25)),
        ("--linear-steps 50 --decay-steps 10 --warmup-steps 5", phases(5, 35, 10, 0.25)),
        ("--linear-steps 80", phases(5, 65, 10, 0.25)),
        ("--global-steps false", phases(5, 65, 10, 0.25).global_steps(false)),
        (
            "--linear-steps 80 --decay-steps 80 --warmup-steps 0",
            Schedule::linear(80, 0.25).global_steps(false),
        ),
        ("--cosine-steps 9 --global-steps true", Schedule::cosine(9, 0.25).global_steps(true)),
    ] {
        assert_eq!(run(&folder, flags).schedule(), schedule, "{flags}");
    }
}

#[test]
fn groups_are_chosen_by_pattern_and_by_dimensions_and_survive_a_restart() {
    let folder = folder_with_model();
    let rule = |rate, decay| AdamW::new(rate).weight_decay(decay);
    let groups = "--no-decay-below 2 --group 'head.* --learning-rate 0.5'";
    let flags =
        |rate| format!("--optimizer adamw --learning-rate {rate} --weight-decay 0.2 {groups}");
    let expected = |rate| all([rule(rate, 0.2), rule(rate, 0.0), rule(0.5, 0.2), rule(0.5, 0.0)]);
    for (flags, rate) in [(flags(0.1), 0.1), (String::new(), 0.1), (flags(0.3), 0.3)] {
        let store = run(&folder, &flags);
        assert_eq!((optimizers(&store), store.groups().len()), (expected(rate), 4), "{flags}");
    }
    let told = ["the flags change the default group, and leave 3 more as saved"];
    let store = run_until_told(&folder, "--learning-rate 0.4", &told);
    assert_eq!(
        optimizers(&store),
        all([rule(0.4, 0.2), rule(0.3, 0.0), rule(0.5, 0.2), rule(0.5, 0.0)])
    );
    let store = run(&folder, "--group '*.bias --weight-decay 0.7' --no-decay-below 2");
    assert_eq!(
        optimizers(&store),
        all([rule(0.4, 0.2), rule(0.3, 0.7), rule(0.5, 0.2), rule(0.5, 0.7)])
    );
    Process::server(folder.path(), "--model model --group 'tail.*'").fail("at least one tensor");
}

#[test]
fn a_clients_model_gets_groups_with_rules_of_their_own_and_frozen_tensors() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint saves --optimizer adamw --learning-rate 0.1 --freeze-matching *.bias \
                 --group 'head.* --optimizer sgd --learning-rate 1' --group '* --eps 0.5'";
    let mut server = Process::server(folder.path(), flags);
    let mut client = server.client();
    let other = Store::builder().tensor("a.bias", [], [0.0]).build().unwrap();
    assert_refused(client.initialize(&other.snapshot()), Invalid, "head.*");
    client.initialize(&model().build().unwrap().snapshot()).unwrap();
    let store = newest(&folder.path().join("saves"));
    let own = [Some(AdamW::new(0.1).eps(0.5).into()), None, Some(Sgd::new(1.0).into()), None];
    assert_eq!((optimizers(&store), store.version()), (own, 0));
}

#[test]
fn tensors_stay_frozen_across_restarts_until_a_flag_unfreezes_them() {
    let folder = folder_with_model();
    let frozen = |flags, told| {
        let snapshot = run_until_told(&folder, flags, told).snapshot();
        (snapshot.version(), TENSORS.map(|name| snapshot.info(name).unwrap().is_frozen()))
    };
    let flags = "--freeze-matching *.bias --unfreeze-matching fc.*";
    assert_eq!(frozen(flags, &[]), (1, [false, false, false, true]));
    let told = ["the state of \"head.weight\" is frozen, as now given"];
    assert_eq!(frozen("--freeze head.weight", &told), (2, [false, false, true, true]));
    let told = ["the state of \"head.bias\" is trained, as now given"];
    assert_eq!(frozen("--unfreeze-matching *.bias", &told), (3, [false, false, true, false]));
    assert_eq!(frozen("", &[]), (4, [false, false, true, false]));
}

#[test]
fn a_finished_run_says_why_nothing_will_train_and_a_new_stage_trains_on() {
    let folder = folder_with_model();
    let train = |server: &mut Process, plan| {
        let (mut worker, mut batches) = (server.worker(plan), 0);
        while let Some(lease) = worker.take().unwrap() {
            worker.commit(lease, [("fc.bias", &[1.0])]).unwrap();
            batches += 1;
        }
        batches
    };
    let (start, plan) = (|it: &str| Process::server(folder.path(), it), Plan::new(2).batch_size(1));
    let rule = "--optimizer sgd --learning-rate 1";
    let mut server = start(&format!("--model model --checkpoint first {rule} --linear-steps 2"));
    assert_eq!(train(&mut server, plan.clone()), 2);
    assert!(!server.stop().contains("warning"));

    let mut server = start("--checkpoint first");
    server.await_warning("at a learning rate of 0");
    assert_eq!(train(&mut server, plan.clone()), 0);
    server.await_warning("has done every batch");
    server.stop();

    for (saves, plan, batches) in [("same", plan, 2), ("other", Plan::new(3).batch_size(1), 3)] {
        // A restart with the same flags resumes the new stage.
        let flags = format!("--model first --new-stage --checkpoint {saves} {rule}");
        for expected in [batches, 0] {
            let mut server = start(&flags);
            assert_eq!(train(&mut server, plan.clone()), expected);
            server.stop();
        }
        let store = newest(&folder.path().join(saves));
        assert_eq!(values(&store, "fc.bias"), [-0.5 - batches as f32]);
    }
}
