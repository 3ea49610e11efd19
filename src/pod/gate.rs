//! Keeps saves, rollbacks and the next step apart from commits that are changing a table.
//!
//! Additions in place cannot join the ledger's swap. So a commit with rows enters the gate, pushes,
//! applies its rows only if that push counted, and leaves. Whenever nobody is inside, the tables
//! hold exactly the batches of the ledger. A save or a rollback closes the gate, and waits for
//! those inside to leave.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, Deadline, Signal};

/// Why the gate is closed. Saves and rollbacks take turns, so one at most has it closed.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Closure {
    /// The tables are being read.
    Saving = 1 << 62,
    /// They are being overwritten.
    Restoring = 1 << 63,
}

/// The bits that count the commits inside.
const INSIDE: u64 = Closure::Saving as u64 - 1;

/// The count of commits inside, plus a `Closure` if there is one.
///
/// Leaving and reopening release, and entering, closing and every look acquire: whoever finds
/// another gone sees all that it did to the tables, and that one sees nothing done afterwards.
#[derive(Debug)]
pub struct Gate(AtomicU64);

/// A commit's stay inside the gate, or a closure of it. Dropping it ends that.
#[derive(Debug)]
pub struct Pass<'a> {
    gate: &'a Gate,
    signal: &'a Signal,
    amount: u64,
}

impl Gate {
    /// An open gate, with nobody inside.
    #[allow(clippy::new_without_default, reason = "only the models see it from outside")]
    pub fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Enters, unless the gate is closed. `signal` is told when the commit leaves.
    pub fn try_enter<'a>(&'a self, signal: &'a Signal) -> Option<Pass<'a>> {
        // Acquire: pairs with the release in `Pass::drop`.
        let entered =
            self.0.fetch_update(Acquire, Relaxed, |word| (word < INSIDE).then(|| word + 1));
        entered.ok().map(|_| Pass { gate: self, signal, amount: 1 })
    }

    /// Closes the gate, and waits up to `timeout` for those inside.
    pub fn close<'a>(
        &'a self,
        closure: Closure,
        signal: &'a Signal,
        timeout: Duration,
    ) -> Result<Pass<'a>> {
        // Relaxed: the look below acquires.
        self.0.fetch_add(closure as u64, Relaxed);
        let pass = Pass { gate: self, signal, amount: closure as u64 };
        let empty = || (self.look() & INSIDE == 0).then_some(());
        let timed_out = || Error::timeout("a commit to finish updating its tables", timeout);
        signal.wait(Deadline::after(timeout), empty).map(|()| pass).ok_or_else(timed_out)
    }

    /// Whether the tables hold every batch of a snapshot that was taken before this call.
    pub(super) fn is_settled(&self) -> bool {
        self.look() & !(Closure::Saving as u64) == 0
    }

    /// Whether the tables may still be of an older incarnation than such a snapshot.
    pub(super) fn is_restoring(&self) -> bool {
        self.look() & Closure::Restoring as u64 != 0
    }

    fn look(&self) -> u64 {
        // Acquire: pairs with the release in `Pass::drop`. An entry or a closure comes before the
        // store's swap, so whoever has seen that swap sees it here.
        self.0.load(Acquire)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        // Release: pairs with the acquires in `try_enter` and `look`.
        self.gate.0.fetch_sub(self.amount, Release);
        self.signal.notify();
    }
}
