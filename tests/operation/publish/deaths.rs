//! Processes that are killed, and forks.

use paceline::Error;
use paceline::params::Store;
use paceline::publish::PublishError;

use super::{LEN, NOW, Scratch, cause, publish, value};
use crate::{Child, HANG, Pipe, alone, fork, names};

/// A child that has made something with `start`, and keeps it until it is killed.
fn keeper<T>(start: impl FnOnce() -> T) -> Child {
    let ready = Pipe::new();
    let child = fork(|| {
        let _kept = start();
        ready.send(0);
        std::thread::sleep(HANG);
    });
    ready.receive();
    child
}

#[test]
fn a_killed_publisher_starts_again_ten_times_and_its_followers_go_on() {
    alone(|| {
        let scratch = Scratch::new();
        let mut publisher = keeper(|| scratch.publisher(0.0));
        // The second never asks the kernel, and learns of each successor from the successor.
        let (mut asking, mut polling) = (scratch.follower(), scratch.follower());
        for life in 1..=10 {
            assert!(asking.is_publisher_alive());
            publisher.kill();
            if life % 2 == 0 {
                assert!(!asking.is_publisher_alive());
                assert_eq!(cause(asking.wait_newer(NOW)), PublishError::Gone);
                assert!(matches!(scratch.following().attach(NOW), Err(Error::Timeout { .. })));
            }
            assert_eq!((polling.refresh().unwrap(), value(&polling)), (0, life as f32 - 1.0));
            publisher = keeper(|| scratch.publisher(life as f32));
            polling.refresh().unwrap();
            asking.wait_newer(HANG).unwrap();
            assert_eq!([value(&asking), value(&polling)], [life as f32; 2]);
            assert_eq!(names(&scratch.0).len(), 1);
        }
        publisher.kill();
    });
}

#[test]
fn a_dead_followers_version_and_inbox_are_taken_back_and_its_half_written_push_is_not_applied() {
    alone(|| {
        let (scratch, ones) = (Scratch::new(), vec![1.0; LEN]);
        let store = Store::builder().tensor("w", [LEN], vec![0.0; LEN]).build().unwrap();
        let publication = scratch.builder().max_followers(1).start(&store).unwrap();
        let follower = keeper(|| {
            let mut follower = scratch.follower();
            std::mem::forget(follower.prepare(HANG).unwrap().gradients([("w", &ones)]));
            follower
        });
        for _ in 0..3 {
            store.push([("w", &ones)]).and_then(|_| publication.flush()).unwrap();
        }
        publication.trim();
        assert_eq!(scratch.mebibytes(), 4);
        follower.kill();
        publication.trim();
        assert_eq!((scratch.mebibytes(), scratch.follower().version()), (2, 3));
    });
}

#[test]
fn a_publisher_that_is_short_of_slots_takes_a_dead_followers() {
    alone(|| {
        let scratch = Scratch::new();
        let mut publisher = scratch.publisher(0.0);
        keeper(|| scratch.follower()).kill();
        (0..5).for_each(|_| _ = publish(&mut publisher, 1.0));
        assert_eq!(scratch.mebibytes(), 2);
    });
}

#[test]
fn a_forked_child_holds_nothing_until_it_refreshes_and_harms_nobody() {
    alone(|| {
        let scratch = Scratch::new();
        let mut both = Some((scratch.publisher(0.0), scratch.follower()));
        let child = fork(|| {
            let (mut publisher, mut follower) = both.take().unwrap();
            assert!(matches!(publisher.draft(), Err(Error::Forked { .. })));
            assert!(matches!(follower.get("w"), Err(Error::Forked { .. })));
            assert_eq!((follower.refresh().unwrap(), value(&follower)), (0, 0.0));
        });
        child.passes();
        let (mut publisher, follower) = both.unwrap();
        (0..5).for_each(|_| _ = publish(&mut publisher, 1.0));
        assert!(follower.is_publisher_alive());
        assert_eq!([value(&follower), value(&scratch.follower())], [0.0, 1.0]);
    });
}

#[test]
fn a_killed_publishers_children_do_not_keep_its_name() {
    alone(|| {
        let (scratch, started, end) = (Scratch::new(), Pipe::new(), Pipe::new());
        let loader = || {
            started.send(0);
            end.receive();
        };
        let publisher = keeper(|| (scratch.publisher(0.0), fork(loader)));
        started.receive();
        publisher.kill();
        let _successor = scratch.publisher(1.0);
        end.send(0);
        assert_eq!(value(&scratch.follower()), 1.0);
    });
}
