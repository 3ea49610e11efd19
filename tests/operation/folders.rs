//! A destination belongs to one run.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use paceline::Error;
use paceline::checkpoint::{CheckpointError, Export, Folder};

use crate::{Pipe, alone, checkpoint, fork, names, store};

#[track_caller]
fn assert_in_use<T>(result: paceline::Result<T>) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(error, Error::Checkpoint { cause: CheckpointError::InUse { .. }, .. }));
    assert!(error.to_string().contains("saves: another process is using"), "{error}");
}

#[test]
fn a_second_process_can_read_a_runs_folder_and_cannot_save_in_it() {
    alone(|| {
        let folder = Folder::new("saves").keep(1);
        let saver = folder.start_saver(&store()).unwrap();
        let saved = folder.save(&checkpoint()).unwrap();
        std::os::unix::fs::symlink("saves", "other-saves").unwrap();
        // Neither another value for the path nor its end matters to this process.
        drop(Folder::new("other-saves").lock().unwrap());
        let rival = || {
            for folder in [folder.clone(), Folder::new("saves"), Folder::new("other-saves")] {
                assert_in_use(folder.lock());
                assert_in_use(folder.save(&checkpoint()));
                assert_in_use(folder.start_saver(&store()));
                assert!(folder.resume().unwrap().is_some());
            }
        };
        fork(rival).passes();
        assert!(saved.exists() && names("saves").len() == 1);

        drop(saver);
        fork(|| drop(folder.save(&checkpoint()).unwrap())).passes();
        assert_eq!(names("saves"), ["checkpoint-00000002.safetensors"]);
    });
}

#[test]
fn a_killed_holder_blocks_nobody_even_if_its_children_live_on() {
    alone(|| {
        let (started, end) = (Pipe::new(), Pipe::new());
        let holder = fork(|| {
            let _lock = Folder::new("saves").lock().unwrap();
            let loader = fork(|| {
                started.send(0);
                end.receive();
            });
            loader.passes();
        });
        started.receive();
        assert_in_use(Folder::new("saves").lock());
        holder.kill();
        let lock = Folder::new("saves").lock();
        end.send(0);
        drop(lock.unwrap());
    });
}

#[test]
fn a_child_that_drops_the_lock_leaves_it_to_the_parent() {
    alone(|| {
        let mut lock = Some(Folder::new("saves").lock().unwrap());
        let child = || {
            // It gets the number of the lock's descriptor.
            let file = fs::File::create("file").unwrap();
            drop(lock.take());
            file.sync_all().unwrap();
            assert_in_use(Folder::new("saves").lock());
        };
        fork(child).passes();
    });
}

#[test]
fn a_folder_that_is_removed_and_made_again_is_still_the_runs() {
    alone(|| {
        let folder = Folder::new("saves");
        let _lock = folder.lock().unwrap();
        fs::remove_dir("saves").unwrap();
        folder.save(&checkpoint()).unwrap();
        fork(|| assert_in_use(folder.lock())).passes();
    });
}

#[test]
fn destinations_stay_where_they_were_when_the_working_directory_moves() {
    alone(|| {
        let (folder, export) = (Folder::new("saves"), Export::new("model").unwrap());
        assert!(folder.save(&checkpoint()).unwrap().starts_with("saves"));
        fs::create_dir("elsewhere").unwrap();
        std::env::set_current_dir("elsewhere").unwrap();
        assert!(folder.save(&checkpoint()).unwrap().exists());
        assert!(folder.resume().unwrap().unwrap().path.exists());
        export.write(&store().snapshot()).unwrap();
        assert_eq!((names(".").len(), names("../saves").len()), (0, 2));
        assert_eq!(names(".."), ["elsewhere", "model", "saves"]);
    });
}

#[test]
fn a_folder_that_cannot_be_written_is_refused_at_the_start() {
    alone(|| {
        Folder::new("saves").save(&checkpoint()).unwrap();
        let permit =
            |path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        permit(".", 0o755);
        permit("saves", 0o555);
        let unprivileged = || {
            // SAFETY: it takes no pointer. It fails for all but root, who needs it.
            unsafe { libc::setuid(65_534) };
            let folder = Folder::new("saves");
            for error in [
                folder.lock().unwrap_err(),
                folder.start_saver(&store()).unwrap_err(),
                Export::new("saves/model").unwrap_err(),
            ] {
                assert!(error.to_string().contains("Permission denied"), "{error}");
            }
        };
        fork(unprivileged).passes();
        permit("saves", 0o755);
    });
}
