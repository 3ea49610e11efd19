//! Pushes made on a background thread, for threads that cannot afford the update.
//!
//! Three counters follow the jobs: `accepted` rises before one is queued, `freed` after its push,
//! and `finished` once its outcome is delivered. The first two never differ by more than the
//! queue's capacity, so queueing cannot fail. The queue is first in, first out, so `finished`
//! reaching a past value of `accepted` means that all submitted by then is done.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc as StdArc;
use std::time::Duration;

use super::gradients::Gradients;
use super::outcome::Outcome;
use super::push::Push;
use super::store::Store;
use crate::error::{Error, Refused, Result, require, require_memory};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{
    ArrayQueue, AtomicCell, AtomicU64, Background, CachePadded, Deadline, Process, Signal,
};

const NAME: &str = "the applier";

type Options = Box<dyn for<'a> FnOnce(Push<'a>) -> Push<'a> + Send>;

/// A thread that pushes the gradient buffers handed to it, in order. Dropping the applier applies
/// all that it has accepted, and then stops the thread. A forked child gets [`Error::Forked`].
///
/// ```
/// use std::time::Duration;
/// use paceline::params::{Applier, Store};
///
/// let store = Store::builder().tensor("w", [1], [0.0]).build()?;
/// let applier = Applier::new(&store)?;
///
/// let mut gradients = store.new_gradients()?;
/// gradients.get_mut("w")?[0] = 1.0;
/// let mut ticket = applier.submit(gradients)?; // returns at once
///
/// let pushed = ticket.wait(Duration::from_secs(5))?;
/// assert_eq!(pushed.outcome?.receipt().map(|receipt| receipt.version()), Some(1));
/// applier.submit(pushed.gradients)?; // the buffer comes back
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the thread stops when this is dropped"]
pub struct Applier {
    line: StdArc<ApplierQueue>,
    thread: Background,
}

struct ApplierQueue {
    jobs: ArrayQueue<Submission>,
    capacity: u64,
    process: Process,
    accepted: CachePadded<AtomicU64>,
    freed: AtomicU64,
    finished: AtomicU64,
    progress: Signal,
    /// A refusal whose ticket was dropped unread.
    unseen: AtomicCell<Option<Box<Error>>>,
}

struct Submission {
    gradients: Gradients,
    options: Options,
    reply: StdArc<TicketReply>,
}

/// Where a job's end is left for its ticket.
struct TicketReply {
    line: StdArc<ApplierQueue>,
    end: AtomicCell<Option<Box<Pushed>>>,
}

#[allow(clippy::result_large_err, reason = "a box would make each refusal allocate")]
impl Applier {
    /// An applier with room for 10 buffers in flight.
    pub fn new(store: &Store) -> Result<Self> {
        Self::with_capacity(store, 10)
    }

    /// An applier with room for `capacity` buffers in flight, the one being pushed included.
    pub fn with_capacity(store: &Store, capacity: usize) -> Result<Self> {
        require((1..=1 << 16).contains(&capacity), "capacity", capacity, "1 to 65,536")?;
        require_memory(capacity * size_of::<(usize, Submission)>())?;
        let line = StdArc::new(ApplierQueue {
            jobs: ArrayQueue::new(capacity),
            capacity: capacity as u64,
            process: Process::current(),
            accepted: Default::default(),
            freed: Default::default(),
            finished: Default::default(),
            progress: Signal::new(),
            unseen: Default::default(),
        });
        let (store, theirs) = (store.clone(), line.clone());
        let thread = Background::spawn("applier", move |control| {
            while let Some(job) = control.wait(Deadline::NEVER, || theirs.jobs.pop()) {
                theirs.apply(&store, job);
            }
        })?;
        Ok(Self { line, thread })
    }

    /// Hands `gradients` over and returns at once, or hands them back if there is no room.
    pub fn submit(&self, gradients: Gradients) -> Result<Ticket, Refused<Gradients>> {
        self.submit_with(gradients, |push| push)
    }

    /// As [`submit`](Self::submit), with `options` applied to the push first: to give it keys, a
    /// scale or a snapshot.
    pub fn submit_with(
        &self,
        gradients: Gradients,
        options: impl for<'a> FnOnce(Push<'a>) -> Push<'a> + Send + 'static,
    ) -> Result<Ticket, Refused<Gradients>> {
        let line = &self.line;
        if let Err(error) = line.process.require(NAME) {
            return Err(Refused { value: gradients, error });
        }
        // Acquire: pairs with the release in `ApplierQueue::apply`, so those jobs have left the
        // queue.
        let limit = || line.freed.load(Acquire) + line.capacity;
        // Relaxed: the counter only hands out room. The queue orders the job.
        let room = line.accepted.fetch_update(Relaxed, Relaxed, |n| (n < limit()).then_some(n + 1));
        if room.is_err() {
            let error = Error::ApplierFull { capacity: line.capacity as usize };
            return Err(Refused { value: gradients, error });
        }
        let reply = StdArc::new(TicketReply { line: line.clone(), end: Default::default() });
        let job = Submission { gradients, options: Box::new(options), reply: reply.clone() };
        assert!(line.jobs.push(job).is_ok(), "the queue has room for every accepted job");
        self.thread.wake();
        Ok(Ticket { reply, taken: false })
    }

    /// The buffers that are accepted and not yet pushed.
    pub fn in_flight(&self) -> usize {
        // Relaxed: a statistic.
        let freed = self.line.freed.load(Relaxed);
        self.line.accepted.load(Relaxed).saturating_sub(freed) as usize
    }

    /// Waits until everything submitted so far has been pushed.
    ///
    /// No refusal passes in silence: if any were refused whose tickets were dropped unread, this
    /// gives one of those errors, once. [`Store::stats`] counts them all.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let line = &*self.line;
        // Relaxed: a submit that happened before this call shows by coherence alone.
        let accepted = line.accepted.load(Relaxed);
        // Acquire: pairs with the release in `ApplierQueue::apply`.
        line.wait(timeout, || (line.finished.load(Acquire) >= accepted).then_some(()))?;
        line.unseen.swap(None).map_or(Ok(()), |refusal| Err(*refusal))
    }
}

impl ApplierQueue {
    fn apply(&self, store: &Store, Submission { gradients, options, reply }: Submission) {
        // The options and the schedule are the user's code, and later jobs must still be applied.
        // A push that unwinds has changed nothing.
        let push = AssertUnwindSafe(|| options(store.prepare().gradients(&gradients)).commit());
        let outcome = catch_unwind(push).unwrap_or_else(|panic| {
            let outcome = Err(Error::panicked(&*panic));
            store.0.tally.count(&outcome);
            outcome
        });
        // Room first: whoever holds the outcome must be able to submit again at once.
        // Release: pairs with the acquire in `submit_with`.
        self.freed.fetch_add(1, Release);
        reply.end.swap(Some(Box::new(Pushed { outcome, gradients })));
        drop(reply);
        // Release: pairs with the acquire in `flush`.
        self.finished.fetch_add(1, Release);
        self.progress.notify();
    }

    fn wait<T>(&self, timeout: Duration, poll: impl FnMut() -> Option<T>) -> Result<T> {
        self.process.require(NAME)?;
        let timed_out = || Error::timeout(NAME, timeout);
        self.progress.wait(Deadline::after(timeout), poll).ok_or_else(timed_out)
    }
}

impl Drop for TicketReply {
    fn drop(&mut self) {
        if let Some(Err(refusal)) = self.end.swap(None).map(|end| end.outcome) {
            self.line.unseen.swap(Some(Box::new(refusal)));
        }
    }
}

/// How a submitted push ended.
#[derive(Debug)]
#[must_use = "the push may have been refused"]
#[non_exhaustive]
pub struct Pushed {
    /// What the store made of it.
    pub outcome: Result<Outcome>,
    /// The buffer, to fill again.
    pub gradients: Gradients,
}

/// The claim on one submitted buffer's outcome. Dropping it does not cancel the push.
pub struct Ticket {
    reply: StdArc<TicketReply>,
    taken: bool,
}

impl Ticket {
    /// The outcome and the buffer, if the push has ended and they have not been taken yet.
    pub fn try_wait(&mut self) -> Option<Pushed> {
        let end = self.reply.end.swap(None)?;
        self.taken = true;
        Some(*end)
    }

    /// Waits for the outcome and the buffer. After a timeout the ticket is still good.
    pub fn wait(&mut self, timeout: Duration) -> Result<Pushed> {
        require(
            !self.taken,
            "ticket",
            format_args!("spent"),
            "one whose outcome is not yet taken",
        )?;
        self.reply.line.clone().wait(timeout, || self.try_wait())
    }
}

impl fmt::Debug for Applier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Applier").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("taken", &self.taken).finish_non_exhaustive()
    }
}
