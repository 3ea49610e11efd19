//! A publisher and a follower. They share memory and nothing else, as they would in two processes.

use std::sync::Mutex;
use std::time::Duration;

use paceline::publish::{ElementType, Follower, Publisher};

use crate::harness::{FROZEN, never_held_up};

/// Each version fills the tensor with its own number. `publishing` is the thread that publishes.
fn publish_and_follow(publishing: usize) {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let builder = Publisher::builder("model").folder(folder.path());
    let mut publisher = builder.tensor("w", [256], ElementType::F32).build().unwrap();
    publisher.publish([("w", &[0.0; 256])]).unwrap();
    let follower = Follower::builder("model").folder(folder.path()).attach(Duration::ZERO).unwrap();
    // Each mutex has one user, so neither thread ever waits for it.
    let (publisher, follower) = (&Mutex::new((publisher, 0)), &Mutex::new(follower));
    never_held_up(|thread| {
        move || {
            if thread == publishing {
                let (publisher, version) = &mut *publisher.lock().unwrap();
                *version += 1;
                assert_eq!(publisher.publish([("w", &[*version as f32; 256])]).unwrap(), *version);
            } else {
                let mut follower = follower.lock().unwrap();
                let version = follower.refresh().unwrap();
                assert_eq!(follower.get("w").unwrap(), [version as f32; 256]);
            }
        }
    });
    assert_eq!(follower.lock().unwrap().refresh().unwrap(), publisher.lock().unwrap().1);
}

#[test]
fn a_follower_beside_a_frozen_publisher() {
    publish_and_follow(FROZEN);
}

#[test]
fn a_publisher_beside_a_frozen_follower() {
    publish_and_follow(1 - FROZEN);
}
