//! A save with nothing new adds no file.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use paceline::checkpoint::{Checkpoint, Folder};
use paceline::clock::ManualClock;
use paceline::optim::Sgd;
use paceline::params::Embedding;

use crate::{HANG, Scratch, train, trained};

#[test]
fn a_timed_save_adds_a_file_only_for_news_in_the_store_or_beside_it() {
    let (scratch, time, store) = (Scratch::new(), ManualClock::new(), trained(1));
    let folder = Folder::new(scratch.path("")).keep(100).clock(time.clock());
    let table = Embedding::builder(4, 1).optimizer(Sgd::new(1.0)).build().unwrap();
    let note = Arc::new(Mutex::new("first"));
    let start = || {
        let (table, note) = (table.clone(), note.clone());
        let extend = move |it: Checkpoint<'static>| {
            Ok(it.embedding("table", &table).metadata("note", *note.lock().unwrap()))
        };
        folder.start_saver_with(&store, extend).unwrap()
    };
    let saver = start();
    let timed = || {
        time.advance(Duration::from_secs(300));
        saver.wait(HANG).unwrap()
    };
    let changes: [&dyn Fn(); 6] = [
        &|| (),
        &|| train(&store, 2),
        &|| store.set_learning_rate(0.5).unwrap(),
        &|| table.push(&[3], &[1.0]).unwrap(),
        &|| *note.lock().unwrap() = "second",
        &|| store.restore(trained(1).to_builder()).unwrap(),
    ];
    for (change, files) in changes.into_iter().zip(1..) {
        change();
        assert_eq!((timed(), scratch.names().len()), (timed(), files));
    }
    // Nor does a run that is started again, and ends with nothing done.
    assert_eq!(saver.finish().unwrap(), start().finish().unwrap());
    assert_eq!(scratch.names().len(), changes.len());
}

#[test]
fn a_damaged_copy_does_not_count_as_saved() {
    let scratch = Scratch::new();
    let (folder, checkpoint) =
        (Folder::new(scratch.path("")), Checkpoint::new().store(&trained(2)));
    let damages: [fn(&mut Vec<u8>); 3] =
        [|it| _ = it.pop(), |it| it.push(0), |it| *it.last_mut().unwrap() ^= 1];
    for damage in damages {
        let path = folder.save_if_changed(&checkpoint).unwrap();
        assert_eq!(folder.save_if_changed(&checkpoint).unwrap(), path);
        let mut bytes = std::fs::read(&path).unwrap();
        damage(&mut bytes);
        std::fs::write(&path, bytes).unwrap();
        assert_ne!(folder.save_if_changed(&checkpoint).unwrap(), path);
    }
}
