//! A store that is published as it changes, and takes followers' pushes.

#![allow(unsafe_code)]

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::areas::Areas;
use super::message::{self, Answer, Request};
use super::outbox::Outbox;
use super::publisher::{NAME, Publisher};
use super::segment::Segment;
use super::{LOOK_EVERY, system};
use crate::error::{Error, Result};
use crate::params::{Outcome, Store};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicBool, Background, Deadline};

/// Two threads that serve a store, from
/// [`PublisherBuilder::start`](super::PublisherBuilder::start). One publishes its newest version
/// whenever it has changed, passing over those that come meanwhile, so no push waits. The other
/// applies followers' pushes.
///
/// Dropping it publishes the last version, stops the threads and frees the name. A forked child
/// gets [`Error::Forked`], and its drop leaves the parent publishing.
#[must_use = "dropping a publication ends it"]
pub struct Publication {
    threads: Vec<Background>,
    service: Arc<Service>,
}

struct Service {
    store: Store,
    segment: Arc<Segment>,
    /// Never locked by a pusher.
    publisher: Mutex<Publisher>,
    /// Relaxed: a thread that misses it looks again after its next nap.
    stopping: AtomicBool,
}

impl Publication {
    pub(super) fn start(publisher: Publisher, store: &Store) -> Result<Self> {
        let (store, segment) = (store.clone(), publisher.segment.clone());
        let (publisher, stopping) = (Mutex::new(publisher), AtomicBool::new(false));
        let service = Arc::new(Service { store, segment, publisher, stopping });
        service.publish()?;
        let mut this = Self { threads: Vec::new(), service };
        let jobs: [(_, fn(&Service)); 2] =
            [("publisher", Service::keep_publishing), ("inboxes", Service::keep_answering)];
        for (name, job) in jobs {
            let service = this.service.clone();
            this.threads.push(Background::spawn(name, move |_| job(&service))?);
        }
        Ok(this)
    }

    /// Returns once followers can take the store's present version, or says why they cannot: a full
    /// `/dev/shm`, say. The thread logs such a failure, and keeps trying.
    pub fn flush(&self) -> Result<()> {
        self.service.segment.process.require(NAME)?;
        self.service.publish().map(drop)
    }

    /// Gives back at once the memory that nobody needs, as [`Publisher::trim`] does, with the
    /// inboxes of dead followers.
    pub fn trim(&self) {
        if self.service.segment.process.is_current() {
            let mut publisher = self.service.publisher();
            publisher.trim();
            self.service.reclaim_inboxes(&publisher);
        }
    }
}

impl Service {
    fn publisher(&self) -> MutexGuard<'_, Publisher> {
        self.publisher.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the incarnation and version that followers can now take.
    fn publish(&self) -> Result<(u64, u64)> {
        let mut publisher = self.publisher();
        if publisher.tidy_if_due() {
            self.reclaim_inboxes(&publisher);
        }
        let snapshot = self.store.snapshot();
        publisher.publish_snapshot(&snapshot).map(|version| (snapshot.incarnation(), version))
    }

    /// The threads of this process share their locks, so they take turns by the publisher's mutex.
    fn reclaim_inboxes(&self, _turn: &MutexGuard<'_, Publisher>) {
        let count = self.segment.inboxes.as_ref().map_or(0, Areas::count);
        (0..count).for_each(|index| Outbox::reclaim(&self.segment, index));
    }

    fn keep_publishing(&self) {
        let mut failing = false;
        while !self.stopping.load(Relaxed) {
            let published = self.publish();
            if let (Err(error), false) = (&published, failing) {
                log::warn!("followers get no new version: {error}");
            }
            failing = published.is_err();
            // Hold no snapshot while waiting, which would cost the store a third set of buffers.
            let has_changed = |&label: &(u64, u64)| {
                let snapshot = self.store.snapshot();
                (snapshot.incarnation(), snapshot.version()) != label
            };
            let news = || self.stopping.load(Relaxed) || published.as_ref().is_ok_and(has_changed);
            let deadline = Deadline::after(LOOK_EVERY);
            self.store.on_change().wait_with(false, deadline, || news().then_some(()));
        }
    }

    fn keep_answering(&self) {
        let (board, Some(areas)) = (self.segment.board(), &self.segment.inboxes) else { return };
        while !self.stopping.load(Relaxed) {
            let rings = board.inbox(0).rings();
            for index in (0..areas.count()).filter(|&it| board.inbox(it).is_requested()) {
                // SAFETY: the inbox is requested, so it is this thread's until it is answered.
                let bytes = unsafe { areas.write(index) };
                let outcome = catch_unwind(AssertUnwindSafe(|| self.apply(bytes)));
                let outcome = outcome.unwrap_or_else(|panic| Err(Error::panicked(&*panic)));
                message::write(bytes, &Answer::from(outcome));
                board.inbox(index).answer();
                system::wake(board.inbox(index).answers);
            }
            system::sleep(board.doorbell(), rings, LOOK_EVERY);
        }
    }

    fn apply(&self, inbox: &[u8]) -> Result<Outcome> {
        let request: Request = message::read(inbox).map_err(|cause| self.segment.error(cause))?;
        let layout = &self.segment.layout;
        let named = layout.tensors.iter().zip(&inbox[layout.flags()]).filter(|it| *it.1 != 0);
        let gradients = named.map(|(tensor, _)| {
            (tensor.name(), bytemuck::cast_slice::<_, f32>(&inbox[tensor.in_inbox.clone()]))
        });
        let push = self.store.prepare().gradients(gradients).keys(request.keys);
        let push = push.scale(request.scale).computed_at(request.incarnation, request.version);
        match request.max_staleness {
            Some(versions) => push.max_staleness(versions).commit(),
            None => push.commit(),
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        let Service { store, segment, stopping, .. } = &*self.service;
        if segment.process.is_current() {
            stopping.store(true, Relaxed);
            store.on_change().notify();
            segment.board().doorbell().fetch_add(1, Relaxed);
            system::wake(segment.board().doorbell());
            self.threads.clear();
            if let Err(error) = self.service.publish() {
                log::warn!("followers do not get the last version: {error}");
            }
        }
    }
}

impl fmt::Debug for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publication").field(&self.service.segment.locks.path).finish()
    }
}
