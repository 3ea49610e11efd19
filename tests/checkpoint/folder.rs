//! Folders of checkpoints, and saving in the background.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use paceline::Error;
use paceline::checkpoint::{self, Checkpoint, CheckpointError, Folder, Saver};
use paceline::clock::ManualClock;

use crate::{HANG, Scratch, assert_resumes, parts, resealed, train, trained};

fn save(folder: &Folder, version: u64) -> std::path::PathBuf {
    folder.save(&Checkpoint::new().store(&trained(version))).unwrap()
}

fn newest_version(folder: &Folder) -> u64 {
    folder.resume().unwrap().unwrap().checkpoint.take_store().unwrap().build().unwrap().version()
}

/// Gives the saver several looks at the clock and the version, in which it must not save.
fn assert_idle(saver: &Saver) {
    assert!(matches!(saver.wait(Duration::from_millis(100)), Err(Error::Timeout { .. })));
}

#[test]
fn it_keeps_the_last_few_and_leaves_other_files_alone() {
    let scratch = Scratch::new();
    let others = ["checkpoint-1.safetensors", "checkpoint-00000001.txt", "notes"];
    others.iter().for_each(|name| _ = scratch.write(name, ""));
    let folder = Folder::new(scratch.path(""));
    assert!(folder.resume().unwrap().is_none());
    // The last has the lowest version, as after a restore.
    [5, 6, 7, 8, 2].into_iter().for_each(|version| _ = save(&folder, version));
    assert_eq!((newest_version(&folder), scratch.names().len()), (2, 3 + others.len()));
    assert_eq!(save(&folder.keep(1), 3), scratch.path("checkpoint-00000006.safetensors"));
    assert_eq!(scratch.names().len(), 1 + others.len());

    let nested = Folder::new(scratch.path("not/yet"));
    assert!(nested.resume().unwrap().is_none() && save(&nested, 1).exists());
    assert!(Folder::new(scratch.path("notes")).resume().is_err());
    for bad in
        [nested.clone().keep(0), nested.clone().every(Duration::ZERO), nested.every_versions(0)]
    {
        assert!(matches!(bad.start_saver(&trained(0)), Err(Error::Setting { .. })));
    }
}

#[test]
fn it_resumes_from_the_newest_intact_file_and_says_what_it_skipped() {
    let scratch = Scratch::new();
    let folder = Folder::new(scratch.path(""));
    let paths = [1, 2, 3].map(|version| save(&folder, version));
    let intact = std::fs::read(&paths[2]).unwrap();
    std::fs::write(&paths[2], &intact[..intact.len() - 1]).unwrap();
    std::fs::write(&paths[1], [&intact[..intact.len() - 1], &[0x55]].concat()).unwrap();

    let mut resumed = folder.resume().unwrap().unwrap();
    let skipped: Vec<_> = resumed.skipped.iter().map(Error::to_string).collect();
    assert!(resumed.path == paths[0] && skipped.len() == 2);
    assert!(skipped[0].contains("00000003.safetensors: it is cut short"), "{skipped:?}");
    assert!(skipped[1].contains("00000002.safetensors: its data does not match"), "{skipped:?}");
    assert_resumes(resumed.checkpoint.take_store().unwrap().build().unwrap());

    std::fs::write(&paths[0], crate::file("{}", &[])).unwrap();
    let Err(Error::Checkpoint { cause: CheckpointError::NoneIntact { skipped, .. }, .. }) =
        folder.resume()
    else {
        panic!("a folder of damaged files passed for an empty one");
    };
    assert_eq!(skipped.len(), 3);

    let (header, data) = parts(&intact);
    std::fs::write(&paths[1], &intact).unwrap();
    std::fs::write(&paths[2], resealed(&header.replace(r#"format":"1""#, r#"format":"3""#), data))
        .unwrap();
    assert!(folder.resume().unwrap_err().to_string().contains("upgrade paceline"));
}

#[test]
fn damaged_files_do_not_push_intact_ones_out() {
    let scratch = Scratch::new();
    let folder = Folder::new(scratch.path(""));
    let paths = [1, 2, 3].map(|version| save(&folder, version));
    paths[1..].iter().for_each(|path| std::fs::write(path, "").unwrap());
    assert_eq!(newest_version(&folder), 1);
    [4, 5].into_iter().for_each(|version| _ = save(&folder, version));
    assert!(paths[0].exists());
    save(&folder, 6);
    assert_eq!(scratch.names().len(), 3);
}

#[cfg(unix)]
#[test]
fn a_file_that_may_be_sound_is_not_passed_over() {
    let scratch = Scratch::new();
    let folder = Folder::new(scratch.path(""));
    let [_, newest] = [1, 2].map(|version| save(&folder, version));
    let bytes = std::fs::read(&newest).unwrap();
    let (header, data) = parts(&bytes);
    std::fs::write(&newest, resealed(&header.replace("store", "future"), data)).unwrap();
    assert!(folder.resume().unwrap_err().to_string().contains("unknown field `future`"));

    // A link to itself fails in the system, as a broken disk or a lack of permission would.
    std::fs::remove_file(&newest).unwrap();
    std::os::unix::fs::symlink(&newest, &newest).unwrap();
    assert!(matches!(folder.resume(), Err(Error::Io { .. })));
}

#[test]
fn simultaneous_saves_each_get_a_file() {
    let scratch = Scratch::new();
    let folder = Folder::new(scratch.path("")).keep(100);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..5).for_each(|version| _ = save(&folder.clone(), version)));
        }
    });
    assert_eq!(scratch.names().len(), 15);
}

#[test]
fn the_saver_goes_by_the_clock() {
    for (every, seconds) in [(None, 300), (Some(7), 7)] {
        let (scratch, time, store) = (Scratch::new(), ManualClock::new(), trained(1));
        let folder = Folder::new(scratch.path("")).clock(time.clock());
        let folder = every.iter().fold(folder, |it, &every| it.every(Duration::from_secs(every)));
        let saver = folder.start_saver_with(&store, |it| Ok(it.metadata("key", "value"))).unwrap();
        for version in [2, 3] {
            train(&store, version);
            time.advance(Duration::from_secs(seconds - 1));
            assert_idle(&saver);
            time.advance(Duration::from_secs(1));
            let mut saved = Checkpoint::load(saver.wait(HANG).unwrap()).unwrap();
            assert_eq!(
                (newest_version(&folder), &*saved.take_metadata("key").unwrap()),
                (version, "value")
            );
        }
        train(&store, 4);
        drop(saver);
        assert_eq!(newest_version(&folder), 3);
    }
}

#[test]
fn the_saver_goes_by_versions_and_finishes_with_the_last() {
    let (scratch, store) = (Scratch::new(), trained(3));
    let folder = Folder::new(scratch.path("")).every_versions(10);
    let saver = folder.start_saver(&store).unwrap();
    train(&store, 12);
    assert_idle(&saver);
    train(&store, 13);
    saver.wait(HANG).unwrap();
    assert_eq!(newest_version(&folder), 13);
    train(&store, 14);
    let last = checkpoint::load(saver.finish().unwrap()).unwrap().build().unwrap();
    assert_eq!(last.version(), 14);
    assert_resumes(last);
}

#[test]
fn a_failed_background_save_is_reported_and_the_next_is_tried() {
    let (scratch, store) = (Scratch::new(), trained(0));
    let folder = Folder::new(scratch.path("saves")).every_versions(1);
    let saver = folder.start_saver(&store).unwrap();
    std::fs::remove_dir(scratch.path("saves")).unwrap();
    scratch.write("saves", "now a file");
    train(&store, 1);
    assert!(saver.wait(HANG).unwrap_err().to_string().starts_with("cannot create"));
    saver.check().unwrap();
    std::fs::remove_file(scratch.path("saves")).unwrap();
    train(&store, 2);
    saver.wait(HANG).unwrap();
    drop(saver);

    // A failure that nobody has taken comes out at the end, even though the last save works.
    let ((failing, failed), first) = (std::sync::mpsc::channel(), AtomicBool::new(true));
    let saver = folder.start_saver_with(&store, move |checkpoint| {
        if first.swap(false, Ordering::Relaxed) {
            failing.send(()).unwrap();
            panic!("once");
        }
        Ok(checkpoint)
    });
    train(&store, 3);
    failed.recv_timeout(HANG).unwrap();
    assert!(matches!(saver.unwrap().finish(), Err(Error::Panicked { .. })));
    assert_eq!(newest_version(&folder), 3);
}

#[cfg(feature = "zstd")]
#[test]
fn compressed_and_plain_files_count_as_one_series() {
    let scratch = Scratch::new();
    let folder = Folder::new(scratch.path("")).keep(2);
    [1, 2].into_iter().for_each(|version| _ = save(&folder, version));
    save(&folder.clone().compress(true), 3);
    assert_eq!(
        scratch.names(),
        ["checkpoint-00000002.safetensors", "checkpoint-00000003.safetensors.zst"]
    );
    assert_eq!(newest_version(&folder), 3);
}

#[test]
fn a_section_that_fails_fails_its_save_and_leaves_no_file() {
    let (scratch, store) = (Scratch::new(), crate::trained(1));
    let saver = Folder::new(scratch.path("")).start_saver_with(&store, |_| Err("no reader".into()));
    let error = saver.unwrap().finish().unwrap_err();
    assert!(matches!(&error, Error::Callback { source, .. } if source.to_string() == "no reader"));
    assert!(scratch.names().is_empty(), "{:?}", scratch.names());
}
