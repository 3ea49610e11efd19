//! Helper threads that share one large pass with their caller.
//!
//! One word holds the whole state:
//!
//! | bits | meaning |
//! |---|---|
//! | 0–15 | the helpers inside the job |
//! | 16 | `TAKEN`: a caller owns the helpers |
//! | 17 | `OPEN`: helpers may enter |
//! | 18– | the job's number, so that a helper enters each once |
//!
//! A caller takes the word, posts its job, opens it and starts on the work at once. When no work
//! is left it closes the job, and waits only for helpers that are inside. So a helper that wakes
//! late costs nothing, and a second caller, finding the word taken, works alone without waiting.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use super::Ordering::{Acquire, Relaxed, Release};
use super::background::Control;
use super::{
    AtomicPtr, AtomicU64, AtomicUsize, Background, Deadline, LOOM, OnceBox, Process, Signal,
};
use crate::error::{Result, require};

const INSIDE: u64 = 0xFFFF;
const TAKEN: u64 = 1 << 16;
const OPEN: u64 = 1 << 17;
const NUMBER: u64 = 1 << 18;

/// The fewest elements worth handing to another thread, and worth sharing at all.
const PIECE: usize = if LOOM { 1 } else { 8 << 10 };
const SHARED: usize = if LOOM { 2 } else { 32 << 10 };
/// Pieces grow until each thread has about this many: long ones stream from memory faster, and
/// short ones let the threads end together.
const PIECES_A_THREAD: usize = 32;
/// Whoever ends first waits for at most one piece of this size.
const LARGEST_PIECE: usize = 256 << 10;

type BorrowedJob<'a> = &'a (dyn Fn() + Sync);

/// Work that is done a chunk at a time, from the front.
pub trait Pass {
    /// The elements in every chunk but the last.
    const CHUNK: usize;
    /// The elements that are left.
    fn remaining(&self) -> usize;
    /// Splits off the first `len` elements, which are whole chunks, or as many as there are.
    fn take_front(&mut self, len: usize) -> Self;
}

/// Threads that help with large steps and pushes. Results do not depend on their number.
///
/// Clones share the same threads, so one `Threads` can serve many [`State`](crate::optim::State)s
/// and stores. They help one caller at a time; another caller does its work alone rather than wait.
/// They sleep when idle, and stop when the last clone is dropped. The default has none.
/// In a forked child, they start again when they are first needed.
#[derive(Clone, Debug, Default)]
pub struct Threads(Option<Arc<Helpers>>);

struct Helpers {
    board: Arc<HelperBoard>,
    helpers: Vec<Background>,
    process: Process,
    /// The crew that stands in for this one in a forked child.
    successor: OnceBox<Helpers>,
}

#[derive(Debug, Default)]
struct HelperBoard {
    state: AtomicU64,
    /// The address of a `BorrowedJob` on the stack of the caller that has taken the word.
    job: AtomicPtr<()>,
    left: Signal,
}

impl Threads {
    /// The caller alone.
    pub(crate) const NONE: Self = Self(None);

    /// Spreads work over `count` threads: the caller, and `count - 1` that are started here.
    pub fn new(count: usize) -> Result<Self> {
        require((1..=1024).contains(&count), "threads", count, "a count from 1 to 1024")?;
        if count == 1 {
            return Ok(Self(None));
        }
        Ok(Self(Some(Arc::new(Helpers::start(count - 1)?))))
    }

    /// The number of threads that share a pass, the caller included.
    pub fn count(&self) -> usize {
        1 + self.0.as_ref().map_or(0, |crew| crew.helpers.len())
    }

    /// Does `passes`, which cover `elements` in all. `run` does the first chunk of a pass and takes
    /// it off. `collect` gets each chunk's result, in order. Both get the tag of the pass.
    #[inline]
    pub(crate) fn map<P: Pass + Send, R: Send>(
        &self,
        elements: usize,
        passes: impl Iterator<Item = (usize, P)>,
        run: impl Fn(usize, &mut P) -> R + Sync,
        mut collect: impl FnMut(usize, R),
    ) {
        let Some(crew) = self.0.as_deref().filter(|_| elements >= SHARED) else {
            for (tag, mut pass) in passes {
                while pass.remaining() > 0 {
                    collect(tag, run(tag, &mut pass));
                }
            }
            return;
        };
        let piece = (elements / (self.count() * PIECES_A_THREAD)).clamp(PIECE, LARGEST_PIECE);
        let (mut parts, mut results) = (Vec::new(), Vec::new());
        // The count of parts and of chunks in each piece, and the room left in the last.
        let (mut sizes, mut room) = (Vec::<[usize; 2]>::new(), 0);
        for (tag, mut pass) in passes {
            while pass.remaining() > 0 {
                if room == 0 {
                    sizes.push([0, 0]);
                    room = piece;
                }
                let part = pass.take_front(room.next_multiple_of(P::CHUNK));
                let (chunks, last) = (part.remaining().div_ceil(P::CHUNK), sizes.len() - 1);
                room = room.saturating_sub(part.remaining());
                sizes[last] = [sizes[last][0] + 1, sizes[last][1] + chunks];
                results.resize_with(results.len() + chunks, || (tag, None));
                parts.push(part);
            }
        }
        let mut rest = (&mut parts[..], &mut results[..]);
        let take = |[parts, chunks]: [usize; 2]| {
            let parts = rest.0.split_off_mut(..parts).unwrap_or_default();
            Mutex::new((parts, rest.1.split_off_mut(..chunks).unwrap_or_default()))
        };
        // Each mutex is locked once, by the one thread that drew its piece.
        let pieces: Vec<_> = sizes.into_iter().map(take).collect();
        crew.share(pieces.len(), &|index| {
            let (parts, results) =
                &mut *pieces[index].lock().unwrap_or_else(PoisonError::into_inner);
            let mut results = results.iter_mut();
            for part in parts.iter_mut() {
                for (tag, result) in results.by_ref().take(part.remaining().div_ceil(P::CHUNK)) {
                    *result = Some(run(*tag, part));
                }
            }
        });
        for (tag, result) in results {
            collect(tag, result.expect("a helper thread panicked"));
        }
    }
}

#[cfg(paceline_loom)]
impl Threads {
    /// `map` over one pass, for the models.
    pub fn run<P: Pass + Send, R: Send>(&self, pass: P, run: fn(&mut P) -> R) -> Vec<R> {
        let mut results = Vec::new();
        let passes = [(0, pass)].into_iter();
        self.map(SHARED, passes, |_, pass| run(pass), |_, result| results.push(result));
        results
    }
}

impl Helpers {
    fn start(helpers: usize) -> Result<Self> {
        let mut crew = Self::empty();
        for _ in 0..helpers {
            let board = Arc::clone(&crew.board);
            crew.helpers.push(Background::spawn("helper", move |control| board.help(control))?);
        }
        Ok(crew)
    }

    fn empty() -> Self {
        let (process, successor) = (Process::current(), OnceBox::new());
        Self { board: Arc::default(), helpers: Vec::new(), process, successor }
    }

    /// If the system refuses a forked child the threads, its callers work alone.
    #[cold]
    fn successor(&self) -> &Self {
        let start = || Self::start(self.helpers.len()).unwrap_or_else(|_| Self::empty());
        self.successor.get_or_init(|| Box::new(start()))
    }

    /// Calls `run` once for each index below `count`. The caller counts up and the helpers count
    /// down, so that each core tends to meet the data that it cached in the last pass.
    fn share(&self, count: usize, run: &(dyn Fn(usize) + Sync)) {
        if !self.process.is_current() {
            return self.successor().share(count, run);
        }
        let (drawn, from_end) = (AtomicUsize::new(0), AtomicUsize::new(0));
        // Relaxed: the counters only hand out indices. The state word orders the data.
        let draw = || drawn.fetch_add(1, Relaxed) < count;
        let job: BorrowedJob = &|| {
            while draw() {
                run(count - 1 - from_end.fetch_add(1, Relaxed));
            }
        };
        let HelperBoard { state, job: posted, .. } = &*self.board;
        let take = |word| (word & TAKEN == 0).then_some(word | TAKEN);
        // Acquire: pairs with the releases that opened the last job, and by which its helpers left.
        let _posted = state.fetch_update(Acquire, Relaxed, take).is_ok().then(|| {
            // Relaxed: the release below publishes the job's address.
            posted.store((&raw const job).cast_mut().cast(), Relaxed);
            // Release: pairs with the acquire by which a helper enters.
            state.fetch_add(OPEN + NUMBER, Release);
            Posted(&self.board)
        });
        self.helpers.iter().take(count.saturating_sub(1)).for_each(Background::wake);
        (0..).take_while(|_| draw()).for_each(run);
    }
}

impl std::fmt::Debug for Helpers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Crew").field("helpers", &self.helpers.len()).finish_non_exhaustive()
    }
}

impl HelperBoard {
    fn help(&self, control: &Control) {
        let mut last = 0;
        loop {
            let enter = |word| (word & OPEN != 0 && word / NUMBER != last).then_some(word + 1);
            // Acquire: pairs with the release that opens the job.
            let poll = || self.state.fetch_update(Acquire, Relaxed, enter).ok();
            let Some(word) = control.wait(Deadline::NEVER, poll) else { return };
            last = word / NUMBER;
            let _inside = Inside(self);
            // SAFETY: this thread entered while the job was open, so the address (relaxed: ordered
            // by that entry) is of the caller's `BorrowedJob`. The caller cannot return or unwind
            // past its `Posted` until `_inside` is dropped, so the job outlives this call.
            let job: BorrowedJob = unsafe { *self.job.load(Relaxed).cast() };
            // The hook has reported a panic, and the caller will find its piece undone.
            let _ = catch_unwind(AssertUnwindSafe(job));
        }
    }
}

/// A helper's presence in the job.
struct Inside<'a>(&'a HelperBoard);

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        // Release: pairs with the acquire in `Posted::drop`, handing over the helper's writes.
        self.0.state.fetch_sub(1, Release);
        self.0.left.notify();
    }
}

/// A caller's open job.
struct Posted<'a>(&'a HelperBoard);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let HelperBoard { state, left, .. } = self.0;
        // Relaxed: entries are updates of the same word, so each is counted or refused.
        state.fetch_and(!OPEN, Relaxed);
        // No deadline: the helpers borrow from this stack, and have at most a piece each to end.
        // Acquire: pairs with the release in `Inside::drop`.
        left.wait(Deadline::NEVER, || (state.load(Acquire) & INSIDE == 0).then_some(()));
        // Relaxed: every use of the posted address came before a release of this word already.
        state.fetch_and(!TAKEN, Relaxed);
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_helper_that_has_panicked_helps_with_the_next_job() {
        let (crew, caller) = (Helpers::start(1).unwrap(), std::thread::current().id());
        for _ in 0..3 {
            let (entered, helped) = channel();
            let helped = Mutex::new(helped);
            crew.share(2, &|index| {
                if std::thread::current().id() != caller {
                    entered.send(()).unwrap();
                    panic!("in piece {index}");
                } else if index == 0 {
                    helped.lock().unwrap().recv_timeout(Duration::from_secs(60)).unwrap();
                }
            });
        }
    }
}
