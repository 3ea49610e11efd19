//! Publishers and followers, in one process and in several.

mod chaos;
mod deaths;
mod pushes;
mod refusals;
mod versions;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use paceline::Error;
use paceline::publish::{
    ElementType, Follower, FollowerBuilder, PublishError, Publisher, PublisherBuilder,
};

use crate::{HANG, names};

/// The values of "w" in a [`Scratch::publisher`]: with its label, a slot takes just under 1 MiB.
const LEN: usize = (256 << 10) - 16;
const NOW: Duration = Duration::ZERO;

/// A folder of a test's own, in shared memory.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    fn builder(&self) -> PublisherBuilder {
        Publisher::builder("model").folder(self.0.path())
    }

    /// It has published one tensor, "w", full of `first`.
    fn publisher(&self, first: f32) -> Publisher {
        let mut publisher = self.builder().tensor("w", [LEN], ElementType::F32).build().unwrap();
        publish(&mut publisher, first);
        publisher
    }

    fn following(&self) -> FollowerBuilder {
        Follower::builder("model").folder(self.0.path())
    }

    fn follower(&self) -> Follower {
        self.following().attach(HANG).unwrap()
    }

    /// The one segment.
    fn file(&self) -> PathBuf {
        let [name] = &names(&self.0)[..] else { panic!("{:?}", names(&self.0)) };
        self.0.path().join(name)
    }

    /// Its memory, in whole MiB.
    fn mebibytes(&self) -> u64 {
        (self.file().metadata().unwrap().blocks() * 512) >> 20
    }
}

fn publish(publisher: &mut Publisher, value: f32) -> u64 {
    publisher.publish([("w", &vec![value; LEN])]).unwrap()
}

/// The one value that fills "w".
#[track_caller]
fn value(follower: &Follower) -> f32 {
    let values = follower.get("w").unwrap();
    assert!(values.iter().all(|it| *it == values[0]), "a torn read");
    values[0]
}

#[track_caller]
fn cause<T: std::fmt::Debug>(result: paceline::Result<T>) -> PublishError {
    match result {
        Err(Error::Publish { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}
