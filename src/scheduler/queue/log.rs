//! An ordered list of jobs that threads append to and walk in place.
//!
//! A queue that can only be popped has to take out a job to learn that it must wait, and then has
//! nowhere to put it back. Here nothing is taken out: a walk passes over the jobs that have moved
//! on, and leaves hints so that later walks need not look at them. A job that waits again is
//! appended again, so no hint can hide it.
//!
//! An append sets the first empty slot of the page, so the filled slots are always a prefix, and a
//! full page never changes. Whoever finds it full swaps in a new one that starts with the jobs
//! still listed. No step waits for another thread.

use std::sync::{Arc, Weak};

use super::entry::{JobEntry, JobState};
use super::slot::WeakSlot;
use crate::simd::prefetch_address;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{self, AtomicCell, AtomicUsize, CachePadded, CachedSwap, LOOM};

/// The room in a new page, besides twice its jobs.
const SPARE: usize = if LOOM { 2 } else { 128 };

/// The jobs that a walk is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Which {
    /// Those that wait for their first attempt.
    New,
    /// Those that wait to be handed out again.
    Retried,
    /// Those that have not ended.
    Open,
}

impl Which {
    #[inline]
    fn includes(self, state: JobState) -> bool {
        match self {
            Self::New => state == JobState::waiting(0),
            Self::Retried => state.is_waiting() && state != JobState::waiting(0),
            Self::Open => !state.is_over(),
        }
    }
}

/// What came of showing a job to a walker, or of a whole walk.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WalkVerdict {
    /// The job stays, and the walk goes on.
    Passed,
    /// The walker took the job, which ends the walk.
    Taken,
    /// The job stays, and the walk ends.
    Stopped,
}

struct LogPage<T> {
    slots: Box<[WeakSlot<JobEntry<T>>]>,
    /// A walk for waiting jobs can pass all slots from `i` up to `skips[0][i]`, if that is larger,
    /// and one for open jobs likewise by `skips[1]`. Relaxed: a value once written stays true.
    skips: [Box<[AtomicUsize]>; 2],
    /// All slots before this one are filled.
    tail: CachePadded<AtomicUsize>,
}

pub(super) struct Log<T> {
    page: CachedSwap<LogPage<T>>,
    /// The jobs that it hands out.
    waiting: Which,
    /// The page before, kept until takers have most likely let it go. So entries are mostly freed
    /// by the submitters that allocated them, at far less cost than by another thread.
    previous: AtomicCell<Option<sync::Arc<LogPage<T>>>>,
}

impl<T> Log<T> {
    /// A log of [new](Which::New) jobs lists them until they end, so that those of all lanes list
    /// every open job once.
    pub(super) fn new(waiting: Which) -> Self {
        Self {
            page: CachedSwap::new(LogPage::new(Vec::new())),
            waiting,
            previous: AtomicCell::default(),
        }
    }

    #[inline]
    pub(super) fn push(&self, entry: &Arc<JobEntry<T>>) {
        let mut item = Arc::downgrade(entry);
        while let Err(back) = self.page.with(|page| page.push(item)) {
            item = back;
            self.turn_page();
        }
    }

    /// Replaces the page, unless it has room.
    #[cold]
    fn turn_page(&self) {
        let (page, mut kept) = (self.page.load(), Vec::new());
        // Looking at every slot first also orders the walk after the appends that filled them.
        if page.slots.iter().all(|slot| slot.get(|_| ()).is_some()) {
            let listed = if self.waiting == Which::New { Which::Open } else { self.waiting };
            page.walk(listed, |entry, _| {
                kept.push(Arc::downgrade(&entry));
                WalkVerdict::Passed
            });
            if self.page.compare_and_swap(&page, sync::Arc::new(LogPage::new(kept))) {
                self.previous.swap(Some(page.clone()));
            }
        }
    }

    /// Shows `visit` the waiting jobs, oldest first.
    #[inline(always)]
    pub(super) fn find(
        &self,
        visit: impl FnMut(Arc<JobEntry<T>>, JobState) -> WalkVerdict,
    ) -> WalkVerdict {
        self.page.with(
            #[inline(always)]
            |page| page.walk(self.waiting, visit),
        )
    }

    /// Shows `visit` every job that has not ended, oldest first.
    pub(super) fn for_each_open(&self, mut visit: impl FnMut(Arc<JobEntry<T>>, JobState)) {
        self.page.load().walk(Which::Open, |entry, state| {
            visit(entry, state);
            WalkVerdict::Passed
        });
    }
}

impl<T> LogPage<T> {
    fn new(items: Vec<Weak<JobEntry<T>>>) -> Self {
        let (filled, room) = (items.len(), 2 * items.len() + SPARE);
        let mut items = items.into_iter();
        Self {
            slots: (0..room).map(|_| WeakSlot::new(items.next())).collect(),
            skips: [(); 2].map(|()| (0..room).map(|_| AtomicUsize::new(0)).collect()),
            tail: AtomicUsize::new(filled).into(),
        }
    }

    /// Hands `item` back if the page is full.
    #[inline]
    fn push(&self, mut item: Weak<JobEntry<T>>) -> Result<(), Weak<JobEntry<T>>> {
        // Acquire and release: whoever sees a slot filled must not find one before it empty.
        for at in self.tail.load(Acquire)..self.slots.len() {
            match self.slots[at].set(item) {
                Ok(()) => {
                    self.tail.store(at + 1, Release);
                    return Ok(());
                }
                Err(back) => item = back,
            }
        }
        Err(item)
    }

    #[inline(always)]
    fn walk(
        &self,
        which: Which,
        mut visit: impl FnMut(Arc<JobEntry<T>>, JobState) -> WalkVerdict,
    ) -> WalkVerdict {
        let skips = &self.skips[usize::from(which == Which::Open)];
        // No slot from `from` up to `at` has a job of this walk.
        let (mut from, mut at) = (0, 0);
        let note = |from: usize, at: usize| {
            if at > from && skips[from].load(Relaxed) < at {
                skips[from].store(at, Relaxed);
            }
        };
        while let Some(skip) = skips.get(at).map(|skip| skip.load(Relaxed)) {
            if skip > at {
                at = skip;
                continue;
            }
            let Some(entry) = self.slots[at].get(Weak::upgrade) else { break };
            let found = entry.map(|entry| (entry.state(), entry));
            if let Some((state, entry)) = found.filter(|(state, _)| which.includes(*state)) {
                self.prefetch(at + 1);
                let verdict = visit(entry, state);
                note(from, at + usize::from(verdict == WalkVerdict::Taken));
                if verdict != WalkVerdict::Passed {
                    return verdict;
                }
                from = at + 1;
            }
            at += 1;
        }
        note(from, at);
        WalkVerdict::Passed
    }

    /// Another thread wrote the entries, so each costs cache misses unless it is asked for early.
    #[inline]
    fn prefetch(&self, at: usize) {
        // Under loom this load would only add interleavings.
        if let Some(entry) =
            self.slots.get(at).filter(|_| !LOOM).and_then(|it| it.get(Weak::as_ptr))
        {
            // The reference counts lie just before the entry.
            let start = entry.cast::<u8>().wrapping_sub(2 * size_of::<usize>());
            for line in 0..=size_of::<JobEntry<()>>().div_ceil(64) {
                prefetch_address(start.wrapping_add(64 * line));
            }
        }
    }
}
