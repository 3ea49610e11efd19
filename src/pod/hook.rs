//! The caller's hook, and the worker's part in running it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use super::control::Stage;
use super::figures::Figure;
use super::member::{Excuse, Member, Phase};
use super::pauses::Call;
use super::shared::PodInner;
use crate::error::pod::PodError;
use crate::error::{BoxError, Error, Result};
use crate::params::{Snapshot, Store};
use crate::sync::thread;

pub(super) type Hook = dyn Fn(&Boundary<'_>) -> Result<(), BoxError> + Send + Sync;

/// A run that stands still for its [hook](super::PodBuilder::hook).
///
/// ```
/// use paceline::params::Store;
/// use paceline::pod::{Every, Pod};
/// use paceline::shards::Shards;
///
/// let store = Store::builder().tensor("w", [], [0.0]).build()?;
/// let pod = Pod::builder(&store, Shards::builder(64).epochs(100).workers(3))
///     .hook(Every::Epoch, |at| {
///         at.store().set_learning_rate(at.store().learning_rate() / 2.0)?;
///         if at.epoch() == 4 {
///             at.stop();
///         }
///         Ok(())
///     })
///     .build()?;
/// pod.run(|worker| {
///     while let Some(lease) = worker.take()? {
///         worker.commit(lease)?;
///     }
///     Ok(())
/// })?;
/// assert_eq!(pod.batches_done(), 8);
/// # Ok::<(), paceline::Error>(())
/// ```
pub struct Boundary<'a> {
    shared: &'a PodInner,
    snapshot: &'a Snapshot,
}

impl Boundary<'_> {
    /// The number of epochs that are complete: 1 at the end of the first.
    pub fn epoch(&self) -> u64 {
        self.shared.state.epoch(self.snapshot)
    }

    /// The weights, with every batch up to here and no other. The pod's tables match them until
    /// the hook returns.
    pub fn snapshot(&self) -> &Snapshot {
        self.snapshot
    }

    /// The store. A setting that is changed here holds from the very next batch.
    pub fn store(&self) -> &Store {
        &self.shared.state.store
    }

    /// The [figures](super::Pod::figures). Each mean is over the epoch, or the steps, just ended.
    pub fn figures(&self) -> Vec<Figure> {
        self.shared.state.figures.read(self.store())
    }

    /// As [`Pod::metadata`](super::Pod::metadata).
    pub fn metadata(&self, key: &str) -> Option<String> {
        self.shared.state.metadata.load().get(key).cloned()
    }

    /// As [`Pod::set_metadata`](super::Pod::set_metadata): the place for what the hook must
    /// remember across a resume, such as the best loss so far.
    pub fn set_metadata(&self, key: impl Into<String>, value: impl Into<String>) -> Result<()> {
        self.shared.state.set_metadata(key.into(), value.into())
    }

    /// Saves the run, with the metadata set so far, as `best.safetensors` in the pod's folder, and
    /// gives that path. It replaces the last such file, and is never rotated away or resumed from.
    pub fn keep_as_best(&self) -> Result<PathBuf> {
        self.shared.saves()?.save_as_best()
    }

    /// [Stops](super::Pod::stop) the run on exactly these weights.
    pub fn stop(&self) {
        self.shared.advance(Stage::Draining);
    }
}

impl fmt::Debug for Boundary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Boundary").field(self.snapshot).finish()
    }
}

/// Calls `hook` if it is due and no other worker does. Says whether batches may now be had.
pub(super) fn run_if_due(shared: &PodInner, member: &Arc<Member>, hook: &Hook) -> Result<bool> {
    let (state, clock) = (&shared.state, &shared.dealer.clock);
    let Some(pauses) = &state.pauses else { return Ok(false) };
    let pause = pauses.current();
    let snapshot = state.store.snapshot();
    if !pauses.is_due(&pause, &snapshot) {
        return shared.check_hook().map(|()| pauses.follow(&pause, &snapshot));
    } else if !state.tables.are_settled() {
        return Ok(false);
    }
    let before = shared.saves.as_ref().map(|_| Arc::new(state.capture_live(true)));
    let (since, thread) = (clock.now(), thread::current().id());
    if !pauses.begin(&pause, Call { member: member.clone(), since, thread, before }) {
        return Ok(false);
    }

    let call =
        || catch_unwind(AssertUnwindSafe(|| hook(&Boundary { shared, snapshot: &snapshot })));
    let result = member.aside((Phase::Job, Excuse::Pod), clock, call);
    member.aside((Phase::Checkpoint, Excuse::Pod), clock, || {
        if let Err(error) = result.unwrap_or_else(|panic| Err(Error::panicked(&*panic).into())) {
            return Err(shared.halt(PodError::Hook { message: error.to_string() }));
        }
        let go_on = || pauses.end(&snapshot);
        match &shared.saves {
            Some(saves) => shared.control.warn_of_save(saves.save_after_hook(go_on)),
            None => go_on(),
        }
        Ok(true)
    })
}
