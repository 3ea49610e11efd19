//! Saving and resuming.

use paceline::Error;
use paceline::shards::{Progress, ShardsError, WorkerStatus};

use super::*;

fn saved(shards: &Shards) -> Progress {
    let progress = shards.progress().to_string().parse().unwrap();
    assert_eq!(progress, shards.progress());
    progress
}

#[test]
fn saved_at_the_very_end_of_an_epoch_the_next_is_whole() {
    let builder = Shards::builder(10).batch_size(3).epochs(2);
    let shards = builder.clone().build().unwrap();
    work(&shards.join(0).unwrap(), 4);
    let resumed = builder.resume(&saved(&shards)).unwrap();
    assert_eq!(resumed.epoch(), 1);
    assert_eq!(sorted(work(&resumed.join(0).unwrap(), 99)), Vec::from_iter(0..10));
}

#[test]
fn a_run_resumed_with_other_workers_has_the_same_batches_left() {
    let builder = Shards::builder(40).batch_size(4).epochs(2).seed(3);
    let finish = |workers: &[Worker]| {
        let batches = workers.iter().cycle().take(99).map(|worker| work(worker, 1));
        sorted(batches.filter(|batch| !batch.is_empty()).collect())
    };
    let shards = builder.clone().workers(3).build().unwrap();
    let workers = join::<3>(&shards);
    workers.iter().cycle().take(13).for_each(|worker| drop(work(worker, 1)));
    let held = lease(&workers[0]);
    let progress = saved(&shards);
    drop(held);
    let unbroken = finish(&workers);
    assert_eq!(unbroken.len(), 7);

    assert_eq!(finish(&join::<1>(&builder.clone().resume(&progress).unwrap())), unbroken);
    assert_eq!(finish(&join::<5>(&builder.workers(5).resume(&progress).unwrap())), unbroken);
}

#[test]
fn each_rank_keeps_its_own_state_through_a_run_that_lacks_it() {
    let shards = singles(10).workers(2).build().unwrap();
    let [_, second] = join(&shards);
    work(&second, 3);
    second.set_state([0, 10, 255]).unwrap();
    assert!(second.set_state([0; 4097]).is_err());

    let smaller = singles(10).resume(&saved(&shards)).unwrap();
    assert_eq!(smaller.join(0).unwrap().state(), [0; 0]);
    assert_eq!(smaller.workers()[1].status, WorkerStatus::Absent);
    assert_eq!(saved(&smaller).state(1), Some(&[0, 10, 255][..]));
    let larger = singles(10).workers(3).resume(&saved(&smaller)).unwrap();
    assert_eq!(
        (larger.join(1).unwrap().state(), larger.workers()[1].samples),
        (vec![0, 10, 255], 3)
    );
}

#[test]
fn progress_of_other_batches_is_refused() {
    let shards = singles(10).build().unwrap();
    work(&shards.join(0).unwrap(), 10);
    let progress = Progress::from(shards.progress().ledger().clone());
    let lists = Shards::of_lists([Vec::from_iter(0..10)]).batch_size(1).shuffle(false);
    let ten = singles(10);
    for other in [
        singles(11),
        ten.clone().batch_size(2),
        ten.clone().seed(1),
        ten.clone().fingerprint(0),
        lists,
    ] {
        assert!(matches!(
            other.resume(&progress),
            Err(Error::Shards(ShardsError::OtherBatches { .. }))
        ));
    }
    assert_eq!(ten.epochs(3).resume(&progress).unwrap().epoch(), 1);
}

#[test]
fn a_text_that_is_cut_or_wrong_is_refused() {
    let text = "paceline shards 1\ndone 1 2 3\nworker 0 4 1 x0aff\nend";
    assert_eq!(text.parse::<Progress>().unwrap().state(0), Some(&[10, 255][..]));
    assert!((0..text.len()).all(|len| text[..len].parse::<Progress>().is_err()));
    for (from, to, line) in [
        ("shards 1", "shards 2", 1),
        ("2 3", "3 2", 2),
        ("worker 0", "worker 1024", 3),
        ("0aff", "0af", 3),
        ("0aff", "0aé", 3),
        ("end", "end\nend", 5),
    ] {
        let error = text.replace(from, to).parse::<Progress>().unwrap_err().to_string();
        assert!(error.contains(&format!("line {line} ")), "{error}");
    }
}
