//! Embedding tables in a pod.

use paceline::optim::Sgd;
use paceline::params::Embedding;

use super::model::{Model, count, rows};
use super::*;

const RUN: Run = Run { samples: 100, batch_size: 1, epochs: 1 };

fn start(model: &Model, mode: Mode, time: &ManualClock, folder: &tempfile::TempDir) -> Pod {
    let builder = model.plain(RUN.shards(1).clock(time.clock())).mode(mode).sweep_interval(None);
    builder.checkpoints(Folder::new(folder.path())).build().unwrap()
}

#[test]
fn a_hundred_batches_add_a_hundred_whatever_is_redone_rolled_back_or_resumed() {
    for mode in all_modes() {
        let (time, folder) = (ManualClock::new(), tempfile::tempdir().unwrap());
        let model = Model::new(RUN);
        let pod = start(&model, mode, &time, &folder);
        let [mut failing, mut slow, mut worker] = join(&pod);
        let (lost, late) = (model.take(&mut failing), model.take(&mut slow).unwrap());
        panic_with((failing, lost));
        time.advance(SILENCE);
        assert_eq!(model.work(&mut worker, 20), 20);
        slow.commit(late).unwrap();
        drop(slow);

        worker.save().unwrap();
        let saved = (rows(&model.items), rows(&model.tally));
        model.work(&mut worker, 30);
        let in_flight = model.take(&mut worker).unwrap();
        pod.rollback().unwrap();
        worker.commit(in_flight).unwrap();
        assert_eq!((rows(&model.items), rows(&model.tally)), saved, "{mode:?}");
        model.work(&mut worker, 31);
        drop(worker);
        pod.shutdown().unwrap();

        let model = model.restart();
        let pod = start(&model, mode, &time, &folder);
        assert!((40..60).contains(&pod.batches_done()));
        model.train(&mut pod.join(0).unwrap()).unwrap();
        model.check(&pod);
    }
}

#[test]
fn every_save_of_a_busy_run_holds_tables_that_match_its_ledger() {
    let run = Run { samples: 4, batch_size: 1, epochs: 1 << 10 };
    for mode in [Mode::asynchronous(), Mode::sync(2)] {
        let (model, folder) = (Model::new(run), tempfile::tempdir().unwrap());
        let builder = model.plain(run.shards(2)).mode(mode);
        let pod = builder.checkpoints(Folder::new(folder.path()).keep(99)).build().unwrap();
        std::thread::scope(|scope| {
            let theirs = model.clone();
            scope.spawn(|| pod.run(move |worker| theirs.train(worker)).unwrap());
            for _ in 0..8 {
                let _ = pod.store().wait_newer(&pod.store().snapshot(), SECOND / 100);
                let mut saved =
                    paceline::checkpoint::Checkpoint::load(pod.save().unwrap()).unwrap();
                let done = count(&saved.take_store().unwrap().build().unwrap().snapshot());
                assert_eq!(rows(&saved.take_embedding("tally").unwrap()), [done as f32]);
            }
            pod.stop();
        });
    }
}

#[test]
fn a_sparse_gradient_that_is_not_finite_refuses_the_whole_batch() {
    for mode in all_modes() {
        let model = Model::new(RUN);
        let pod = model.plain(RUN.shards(1)).mode(mode).refusal_retries(0, OnRefusal::Stop);
        let [mut worker] = join(&pod.build().unwrap());
        let mut lease = model.take(&mut worker).unwrap();
        let mut update = lease.split().2;
        assert!(update.sparse_gradient("tally", &[1], &[1.0]).is_err(), "there is no such row");
        update.sparse_gradient("tally", &[0], &[f32::NAN]).unwrap();
        let error = cause(worker.commit(lease)).to_string();
        assert!(error.contains("table \"tally\" holds a NaN"), "{error}");
        assert_eq!((rows(&model.tally), model.store.version()), (vec![0.0], 0));
    }
}

#[test]
fn a_checkpoint_of_other_tables_is_refused_and_nothing_changes() {
    let (model, folder) = (Model::new(RUN), tempfile::tempdir().unwrap());
    let pod = start(&model, Mode::default(), &ManualClock::new(), &folder);
    model.work(&mut pod.join(0).unwrap(), 3);
    pod.shutdown().unwrap();

    let model = model.restart();
    let table = |rows, optimizer: paceline::optim::Optimizer| {
        Embedding::builder(rows, 2).optimizer(optimizer).build().unwrap()
    };
    let tally = || Pod::builder(&model.store, RUN.shards(1)).embedding("tally", &model.tally);
    for (builder, expected) in [
        (tally(), "no table \"items\""),
        (tally().embedding("items", &table(8, Adagrad::new(0.5).into())), "saved as 7 rows"),
        (tally().embedding("items", &table(7, Sgd::new(0.5).into())), "SGD"),
        (tally().embedding("tally", &model.items), "named twice"),
        (model.plain(RUN.shards(1)).embedding("users", &model.items), "no embedding \"users\""),
    ] {
        let error =
            builder.checkpoints(Folder::new(folder.path())).build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!((model.store.version(), rows(&model.tally)), (0, vec![0.0]));
    }
}

#[test]
fn a_checkpoint_is_format_2_only_if_it_holds_something_that_format_1_lacks() {
    let format = |builder: PodBuilder| {
        let folder = tempfile::tempdir().unwrap();
        let pod = builder.checkpoints(Folder::new(folder.path())).build().unwrap();
        let file = std::fs::read(pod.save().unwrap()).unwrap();
        let text = String::from_utf8_lossy(&file);
        text.split_once("\"paceline.format\":\"").unwrap().1[..1].to_owned()
    };
    assert_eq!(format(Pod::builder(&RUN.store(), RUN.shards(1)).metadata("data", "x")), "1");
    assert_eq!(format(Model::new(RUN).plain(RUN.shards(1))), "2");
}
