//! The settings of publishers and followers.

use std::path::PathBuf;
use std::time::Duration;

use super::follower::Follower;
use super::layout::{Declared, ElementType};
use super::name;
use super::publication::Publication;
use super::publisher::Publisher;
use super::segment::{MAX_SEATS, Segment};
use crate::checkpoint::Precision;
use crate::clock::Clock;
use crate::error::{Result, require};
use crate::params::{Snapshot, Store};

const FOLDER: &str = "/dev/shm";

/// The tensors and settings of a [`Publisher`] or a [`Publication`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherBuilder {
    name: String,
    folder: PathBuf,
    tensors: Vec<Declared>,
    precision: Precision,
    max_followers: usize,
    clock: Clock,
}

impl Publisher {
    /// Begins a publisher named `name`: up to 200 bytes, with no slash. Each user has their own
    /// names.
    pub fn builder(name: impl Into<String>) -> PublisherBuilder {
        PublisherBuilder::new(name.into())
    }
}

impl PublisherBuilder {
    fn new(name: String) -> Self {
        Self {
            name,
            folder: FOLDER.into(),
            tensors: Vec::new(),
            precision: Precision::F32,
            max_followers: 64,
            clock: Clock::system(),
        }
    }

    /// Adds a tensor.
    pub fn tensor(
        mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        element_type: ElementType,
    ) -> Self {
        self.tensors.push(Declared {
            name: name.into(),
            shape: shape.as_ref().into(),
            element_type,
        });
        self
    }

    /// Adds every tensor of `snapshot`.
    pub fn tensors_of(self, snapshot: &Snapshot) -> Self {
        let tensors = snapshot.tensors().iter();
        tensors.fold(self, |this, it| this.tensor(it.name(), it.shape(), it.data_type().into()))
    }

    /// Publishes every `F32` tensor rounded to `precision`, as [`Snapshot::copy_to`] rounds.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// How many followers there may be at once, from 1 to 1,024. Default 64. Each takes address
    /// space for a version and a gradient in every process, and memory only as it is used.
    pub fn max_followers(self, max_followers: usize) -> Self {
        Self { max_followers, ..self }
    }

    /// The folder of the segment, which should be a `tmpfs`. Default `/dev/shm`.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    /// The clock by which unused memory is given back.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Takes the name, in place of a dead publisher if there is one, and the memory of a first
    /// version. Followers wait until that is published.
    pub fn build(self) -> Result<Publisher> {
        self.build_with(0)
    }

    /// Publishes `store` now and after each change, and applies followers' pushes to it. If no
    /// tensor has been added, it publishes all that the store has now.
    pub fn start(self, store: &Store) -> Result<Publication> {
        let this = if self.tensors.is_empty() { self.tensors_of(&store.snapshot()) } else { self };
        // One more than the followers, since the publisher locks one at a time to free it.
        let inboxes = this.max_followers.saturating_add(1);
        Publication::start(this.build_with(inboxes)?, store)
    }

    fn build_with(self, inboxes: usize) -> Result<Publisher> {
        let Self { name, folder, mut tensors, precision, max_followers, clock } = self;
        let in_range = (1..=MAX_SEATS).contains(&max_followers);
        require(in_range, "max_followers", max_followers, "1 to 1,024")?;
        require(!tensors.is_empty(), "the number of tensors", 0, "at least 1")?;
        for tensor in tensors.iter_mut().filter(|it| it.element_type == ElementType::F32) {
            tensor.element_type = match precision {
                Precision::F32 => ElementType::F32,
                Precision::Bf16 => ElementType::Bf16,
                Precision::F16 => ElementType::F16,
            };
        }
        let path = name::path(&folder, &name)?;
        Publisher::new(Segment::create(&path, tensors, max_followers, inboxes)?, clock)
    }
}

/// The settings of a [`Follower`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FollowerBuilder {
    name: String,
    folder: PathBuf,
    copy_on_write: bool,
}

impl Follower {
    /// Follows the publisher named `name`: see [`FollowerBuilder::attach`].
    pub fn attach(name: &str, timeout: Duration) -> Result<Self> {
        Self::builder(name).attach(timeout)
    }

    /// Settings for following the publisher named `name`.
    pub fn builder(name: impl Into<String>) -> FollowerBuilder {
        FollowerBuilder::new(name.into())
    }
}

impl FollowerBuilder {
    fn new(name: String) -> Self {
        Self { name, folder: FOLDER.into(), copy_on_write: false }
    }

    /// The publisher's [folder](PublisherBuilder::folder).
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    /// Shows every version in the same [memory](Follower::memory), which this process may write to:
    /// for a framework that has no read-only tensors. A write stays private, and is dropped with
    /// its version. Taking a new version then costs a system call. If that memory outlives the
    /// follower, it gets a copy of the last version.
    pub fn copy_on_write(self, copy_on_write: bool) -> Self {
        Self { copy_on_write, ..self }
    }

    /// Waits up to `timeout` for a live publisher with a version, and takes its newest.
    pub fn attach(&self, timeout: Duration) -> Result<Follower> {
        Follower::new(&name::path(&self.folder, &self.name)?, self.copy_on_write, timeout)
    }
}
