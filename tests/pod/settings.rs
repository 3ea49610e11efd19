//! Settings and metadata across resumes and rollbacks, and runs that have nothing to train.

use paceline::checkpoint::{self, Checkpoint};
use paceline::optim::{Schedule, Sgd};
use paceline::params::Embedding;

use super::*;

const RUN: Run = Run { samples: 10, batch_size: 1, epochs: 1 };

fn saving(store: &Store, folder: &tempfile::TempDir) -> PodBuilder {
    Pod::builder(store, RUN.shards(1)).sweep_interval(None).checkpoints(Folder::new(folder.path()))
}

fn warnings(pod: &Pod, kind: WarningKind) -> Vec<String> {
    pod.warnings().into_iter().filter(|it| it.kind == kind).map(|it| it.message).collect()
}

#[test]
fn a_changed_rate_continues_unless_the_program_gives_another_and_each_difference_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    let start = |rate: f64| {
        let store = Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(rate));
        let table = Embedding::builder(1, 1).optimizer(Sgd::new(rate)).build().unwrap();
        let pod = saving(&store.build().unwrap(), &folder).embedding("users", &table);
        (pod.build().unwrap(), table)
    };
    let (pod, table) = start(0.1);
    pod.store().set_learning_rate(0.001).unwrap();
    table.set_learning_rate(0.001).unwrap();
    pod.shutdown().unwrap();

    for (given, expected, differences) in
        [(0.1, 0.001, 2), (0.1, 0.001, 2), (0.2, 0.2, 2), (0.2, 0.2, 0)]
    {
        let (pod, table) = start(given);
        assert_eq!([pod.store().learning_rate(), table.learning_rate()], [expected; 2]);
        let told = warnings(&pod, WarningKind::Setting);
        assert_eq!(told.len(), differences, "{told:?}");
        assert!(told.iter().all(|it| it.contains("0.001") && it.contains(&given.to_string())));
        pod.shutdown().unwrap();
    }
}

#[test]
fn a_rollback_keeps_the_live_settings_and_metadata() {
    let (folder, table) = (tempfile::tempdir().unwrap(), Embedding::builder(1, 1).build().unwrap());
    let pod = saving(&RUN.store(), &folder).embedding("users", &table).build().unwrap();
    pod.save().unwrap();
    pod.store().set_learning_rate(0.001).unwrap();
    table.set_learning_rate(0.002).unwrap();
    pod.set_metadata("stage", "2").unwrap();
    pod.rollback().unwrap();
    assert_eq!([pod.store().learning_rate(), table.learning_rate()], [0.001, 0.002]);
    assert_eq!((pod.metadata("stage").unwrap(), pod.warnings()), ("2".into(), vec![]));
}

#[test]
fn a_tensor_can_be_frozen_and_unfrozen_with_batches_in_flight() {
    for mode in all_modes() {
        let store = Store::builder().tensor("late", [], [0.0]).tensor("w", [], [0.0]);
        let store = store.freeze(["late"]).optimizer(Sgd::new(1.0)).build().unwrap();
        let pod = Pod::builder(&store, Run::singles(12).shards(1)).mode(mode).build().unwrap();
        let [mut worker] = join(&pod);
        while let Some(mut lease) = worker.take().unwrap() {
            lease.gradients_mut().as_mut_slice().fill(1.0);
            if lease.batch().number() == 0 {
                store.freeze(["w"]).unwrap();
                store.unfreeze(["late"]).unwrap();
            }
            worker.commit(lease).unwrap();
        }
        let snapshot = store.snapshot();
        assert_eq!((snapshot.get("w").unwrap()[0], pod.batches_done()), (0.0, 12), "{mode:?}");
        assert!(snapshot.get("late").unwrap()[0] <= -3.0, "{mode:?}");
    }
}

#[test]
fn metadata_is_saved_and_can_refuse_a_resume_before_anything_changes() {
    let folder = tempfile::tempdir().unwrap();
    let start = |store: &Store, hash: &'static str| {
        let builder = saving(store, &folder).metadata("data", hash);
        builder.check_resume(move |saved| match saved.get("data") {
            Some(other) if other != hash => Err(format!("it was trained on {other}").into()),
            _ => Ok(()),
        })
    };
    let pod = start(&RUN.store(), "digits").build().unwrap();
    RUN.work(&mut pod.join(0).unwrap(), 3);
    pod.set_metadata("note", "third batch").unwrap();
    let mut saved = Checkpoint::load(pod.save().unwrap()).unwrap();
    assert_eq!(saved.take_metadata("data").unwrap(), "digits");

    let store = RUN.store();
    let error = start(&store, "fashion").build().unwrap_err().to_string();
    assert!(error.contains("trained on digits") && store.version() == 0, "{error}");
    let resumed = start(&store, "digits").build().unwrap();
    assert_eq!((resumed.metadata("note").unwrap(), store.version()), ("third batch".into(), 3));
    assert_eq!(resumed.metadata("pod.workers"), None);
    assert!(resumed.set_metadata("pod.workers", "").is_err());
    assert!(saving(&store, &folder).metadata("pod.x", "").build().is_err());
}

#[test]
fn a_finished_run_says_why_nothing_will_train_and_a_new_stage_starts_afresh() {
    let folder = tempfile::tempdir().unwrap();
    let store = || RUN.store().to_builder().schedule(Schedule::cosine(10, 0.0)).build().unwrap();
    let first = saving(&store(), &folder).build().unwrap();
    assert_eq!(first.warnings(), []);
    first.run(|worker| RUN.train(worker)).unwrap();
    let file = first.save().unwrap();
    let loaded = || checkpoint::load(&file).unwrap();
    let reason =
        |builder: PodBuilder| warnings(&builder.build().unwrap(), WarningKind::NothingToTrain);

    let done = reason(saving(&store(), &folder));
    let spent = reason(Pod::builder(&loaded().build().unwrap(), RUN.shards(1).epochs(2)));
    let other =
        Pod::builder(&loaded().build().unwrap(), RUN.shards(1).seed(1)).build().unwrap_err();
    assert!(done[0].contains("all 10 batches are done") && spent[0].contains("rate"));
    assert!([&done[0], &spent[0], &other.to_string()].iter().all(|it| it.contains("new_stage")));

    let second = Pod::builder(&loaded().new_stage().build().unwrap(), RUN.shards(1).seed(1));
    let second = second.build().unwrap();
    assert_eq!(
        (second.batches_done(), second.warnings(), bits(&second)),
        (0, vec![], bits(&first))
    );
}

#[test]
fn a_warm_up_from_zero_is_no_reason_to_warn() {
    let schedule = Schedule::custom(|step| step as f64 / 10.0);
    let store = RUN.store().to_builder().schedule(schedule).build().unwrap();
    assert_eq!(Pod::builder(&store, RUN.shards(1)).build().unwrap().warnings(), []);
}
