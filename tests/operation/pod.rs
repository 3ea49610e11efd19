//! A pod's folder, its forks and its memory.

use std::os::unix::fs::PermissionsExt;

use paceline::Error;
use paceline::checkpoint::{CheckpointError, Folder};
use paceline::pod::{Mode, Pod, PodBuilder, Worker};
use paceline::shards::Shards;

use crate::{HANG, alone, fork, names, store};

fn pod(folder: &str) -> PodBuilder {
    Pod::builder(&store(), Shards::builder(6).batch_size(1)).checkpoints(Folder::new(folder))
}

fn train(worker: &mut Worker) -> Result<(), paceline::BoxError> {
    while let Some(mut lease) = worker.take()? {
        lease.split().2.gradient_mut("w")?[0] = 1.0;
        worker.commit(lease)?;
    }
    Ok(())
}

#[test]
fn its_folder_is_locked_until_shutdown_and_stays_where_it_was() {
    alone(|| {
        let first = pod("saves").build().unwrap();
        let rival = || {
            let error = pod("saves").build().unwrap_err();
            assert!(matches!(
                error,
                Error::Checkpoint { cause: CheckpointError::InUse { .. }, .. }
            ));
        };
        fork(rival).passes();
        first.save().unwrap();
        fork(rival).passes();

        std::fs::create_dir("elsewhere").unwrap();
        std::env::set_current_dir("elsewhere").unwrap();
        first.run(train).unwrap();
        assert!(names(".").is_empty());
        fork(|| assert_eq!(pod("../saves").build().unwrap().batches_done(), 6)).passes();
    });
}

#[test]
fn a_read_only_folder_is_refused_before_training() {
    alone(|| {
        std::fs::create_dir("saves").unwrap();
        for (folder, mode) in [(".", 0o755), ("saves", 0o555)] {
            std::fs::set_permissions(folder, PermissionsExt::from_mode(mode)).unwrap();
        }
        let unprivileged = || {
            // SAFETY: it takes no pointer. It fails unless this is root, who can write anywhere.
            unsafe { libc::setuid(65534) };
            let error = pod("saves").build().unwrap_err().to_string();
            assert!(error.contains("saves") && error.contains("Permission denied"), "{error}");
        };
        fork(unprivileged).passes();
    });
}

#[test]
fn a_child_is_refused_and_drops_it_without_harm_to_the_parent() {
    alone(|| {
        for (folder, mode) in
            [("a", Mode::asynchronous()), ("b", Mode::sync(2)), ("c", Mode::bulk(2))]
        {
            let pod = pod(folder).mode(mode).build().unwrap();
            let mut worker = pod.join(0).unwrap();
            let leases = [(); 2].map(|()| worker.take().unwrap().unwrap());
            let mut all = Some((pod, worker, leases));
            let child = || {
                let (pod, mut worker, [lease, _dropped]) = all.take().unwrap();
                pod.stop();
                pod.sweep();
                for result in [
                    worker.commit(lease).map(drop),
                    worker.take().map(drop),
                    worker.heartbeat(),
                    worker.barrier("end", HANG).map(drop),
                    worker.save().map(drop),
                    pod.join(1).map(drop),
                    pod.run(train),
                    pod.save().map(drop),
                    pod.rollback(),
                    pod.shutdown(),
                ] {
                    assert!(matches!(result, Err(Error::Forked { .. })), "{result:?}");
                }
                assert_eq!((pod.batches_done(), pod.warnings()), (0, vec![]));
                drop((pod, worker));
                self::pod("own").build().unwrap().run(train).unwrap();
            };
            fork(child).passes();
            assert!(names(folder).is_empty());
            let (pod, worker, leases) = all.unwrap();
            drop((leases, worker));
            pod.run(train).unwrap();
            assert_eq!((pod.batches_done(), names(folder).len()), (6, 1));
        }
    });
}
