//! The one order in which statuses change.
//!
//! A change takes effect by a swap of the journal, which adds its events and lists the verdicts
//! that it implies. Writing those into the columns comes after, and anyone can do it: a verdict
//! carries its commit's number, so a late copy never overwrites a newer one. Whoever wants to
//! commit first finishes the commit before, and so decides on columns that are up to date, or
//! loses the swap. No thread waits for another, and each change has exactly one event.

use super::event::{Cause, Event};
use super::health::Health;
use super::judge::NodeState;
use super::spec::NodeSpec;
use crate::clock::Time;
use crate::sync::{Arc, AtomicBool, Ordering, Signal, Swap};
use crate::table::Row;

/// The changes of one commit.
pub(super) struct Changes {
    time: Time,
    /// The rows are held so that a late helper cannot write to a reused one.
    verdicts: Vec<(Row<NodeSpec>, NodeState)>,
    events: Vec<Event>,
}

impl Changes {
    /// Takes `row` from `from` to `to`.
    pub(super) fn add(
        &mut self,
        row: &Row<NodeSpec>,
        from: NodeState,
        to: NodeState,
        cause: Cause,
    ) {
        // Two verdicts of one commit would have no order.
        self.verdicts.pop_if(|(last, _)| last == row);
        self.verdicts.push((row.clone(), to));
        let (previous, status) = (from.status(), to.status());
        if previous != status {
            let (node, node_id, time) = (row.shared_name(), row.id(), self.time);
            self.events.push(Event { node, node_id, previous, status, cause, time });
        }
    }
}

#[derive(Clone)]
struct EventBatch {
    /// The number of its first event.
    first: u64,
    events: std::sync::Arc<[Event]>,
}

impl EventBatch {
    fn end(&self) -> u64 {
        self.first + self.events.len() as u64
    }
}

#[derive(Default)]
struct JournalCommit {
    number: u64,
    verdicts: Vec<(Row<NodeSpec>, NodeState)>,
    applied: AtomicBool,
    /// The recent events, oldest first.
    batches: Vec<EventBatch>,
}

impl JournalCommit {
    fn apply(&self, health: &Health) {
        // Acquire and release: whoever skips the work sees it done.
        if !self.applied.load(Ordering::Acquire) {
            for (row, state) in &self.verdicts {
                health.apply(row.slot(), self.number, *state);
            }
            self.applied.store(true, Ordering::Release);
        }
    }

    fn end(&self) -> u64 {
        self.batches.last().map_or(0, EventBatch::end)
    }

    /// Batches are kept whole, so one sweep's events are never lost to each other.
    fn then(&self, changes: &Changes, capacity: u64) -> Self {
        let new = EventBatch { first: self.end(), events: changes.events.as_slice().into() };
        let recent = |batch: &&EventBatch| new.end() - batch.end() < capacity;
        let mut batches: Vec<EventBatch> = self.batches.iter().filter(recent).cloned().collect();
        batches.extend(Some(new).filter(|new| !new.events.is_empty()));
        let verdicts = changes.verdicts.clone();
        Self { number: self.number + 1, verdicts, applied: AtomicBool::new(false), batches }
    }
}

pub(super) struct Journal {
    last: Swap<JournalCommit>,
    capacity: u64,
    pub(super) signal: Signal,
}

impl Journal {
    pub(super) fn new(capacity: usize) -> Self {
        let last = Swap::new(JournalCommit::default());
        Self { last, capacity: capacity as u64, signal: Signal::new() }
    }

    /// Brings the columns up to date with every commit so far.
    pub(super) fn catch_up(&self, health: &Health) {
        self.last.load_full().apply(health);
    }

    /// Commits what `decide` adds, and returns its events. `decide` runs again if another commit
    /// gets in between.
    pub(super) fn commit(
        &self,
        health: &Health,
        time: Time,
        mut decide: impl FnMut(&mut Changes),
    ) -> Vec<Event> {
        loop {
            let last = self.last.load_full();
            last.apply(health);
            let mut changes = Changes { time, verdicts: Vec::new(), events: Vec::new() };
            decide(&mut changes);
            if changes.verdicts.is_empty() {
                return Vec::new();
            }
            let next = Arc::new(last.then(&changes, self.capacity));
            if self.last.compare_and_swap(&last, next.clone()) {
                next.apply(health);
                self.signal.notify();
                return changes.events;
            }
        }
    }

    /// The number that the next event will get.
    pub(super) fn end(&self) -> u64 {
        self.last.load().end()
    }

    /// The oldest event that is numbered `number` or later, and its number. Its change shows in
    /// the columns by then.
    pub(super) fn first_from(&self, number: u64, health: &Health) -> Option<(u64, Event)> {
        let last = self.last.load();
        let batch = last.batches.get(last.batches.partition_point(|it| it.end() <= number))?;
        last.apply(health);
        let number = number.max(batch.first);
        Some((number, batch.events[(number - batch.first) as usize].clone()))
    }
}
