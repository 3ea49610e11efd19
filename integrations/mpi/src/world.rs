//! This process's place in the job, and every call into MPI.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives, Root};
use mpi::{Count, Threading, ffi};

use crate::error::{Error, Result};
use crate::launch;
use crate::roll::{Call, Entry, Roll};
use crate::watchdog::Watchdog;

/// The ranks of an MPI job, as one of them sees it. A process has one, which stays on its thread.
///
/// Dropping it, also in a panic, leaves the job: the collective calls of the other ranks then
/// fail with [`Error::Left`], and the drop returns once they have all left too. A forked child
/// is no part of the job: its collective calls fail with [`Error::Init`], and its drop does nothing.
pub struct World {
    /// A copy of `MPI_COMM_WORLD`, so that the program's own messages never meet ours. It is
    /// `None` only during the drop.
    communicator: Option<SimpleCommunicator>,
    /// Finalises MPI, unless the program initialized it itself.
    universe: Option<Universe>,
    watchdog: Watchdog,
    rank: usize,
    size: usize,
    replicas: Cell<u64>,
    one_thread: PhantomData<*const ()>,
}

/// The settings of a [`World`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorldBuilder {
    timeout: Duration,
}

/// Where each rank's values lie in a buffer.
#[derive(Default)]
pub(crate) struct Parts {
    counts: Vec<Count>,
    starts: Vec<Count>,
}

impl Parts {
    /// Takes a start and a count for each rank. Both must fit an `i32`.
    pub(crate) fn set(&mut self, parts: impl Iterator<Item = (usize, usize)>) {
        self.counts.clear();
        self.starts.clear();
        for (start, count) in parts {
            self.starts.push(start as Count);
            self.counts.push(count as Count);
        }
    }
}

impl WorldBuilder {
    /// How long a rank may wait for the others, at least 10 ms. MPI cannot cancel a collective, so
    /// after that the process says why and exits with code 124. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Joins the job. Collective. Without `mpirun`, the job is this process alone.
    ///
    /// If the program has initialized MPI itself, it should ask for `Threading::Funneled` or more.
    /// Call this on the thread that did, and drop the world before finalising.
    pub fn init(self) -> Result<World> {
        // Relaxed: it only picks one caller.
        static TAKEN: AtomicBool = AtomicBool::new(false);
        let refuse = |message: &str| Err(Error::Init { message: message.into() });
        if self.timeout < Duration::from_millis(10) {
            return refuse("the timeout is under 10 ms");
        }
        let Ok(watchdog) = Watchdog::start(self.timeout) else {
            return refuse("the system cannot start a thread");
        };
        if TAKEN.swap(true, Ordering::Relaxed) || environment::is_finalized() {
            return refuse("a process can join only once");
        }
        let started = watchdog.watch(|| mpi::initialize_with_threading(Threading::Funneled));
        if !is_main_thread() {
            TAKEN.store(false, Ordering::Relaxed);
            return refuse("another thread has initialized MPI");
        }
        launch::check_thread_level(environment::threading_support(), started.is_none())?;
        let communicator = watchdog.watch(|| SimpleCommunicator::world().duplicate());
        make_errors_fatal(&communicator);
        Ok(World {
            rank: communicator.rank() as usize,
            size: communicator.size() as usize,
            communicator: Some(communicator),
            universe: started.map(|(universe, _)| universe),
            watchdog,
            replicas: Cell::new(0),
            one_thread: PhantomData,
        })
    }
}

#[allow(unsafe_code)]
fn is_main_thread() -> bool {
    let mut flag = 0;
    // SAFETY: MPI is initialized, and any thread may ask this.
    unsafe { ffi::MPI_Is_thread_main(&mut flag) };
    flag != 0
}

/// The `mpi` crate ignores return codes, so an inherited handler that returns would hide failures.
#[allow(unsafe_code)]
fn make_errors_fatal(communicator: &SimpleCommunicator) {
    // SAFETY: the communicator is live, and the handler is one of MPI's own constants.
    unsafe { ffi::MPI_Comm_set_errhandler(communicator.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL) };
}

impl World {
    /// Joins the job with the default settings: see [`WorldBuilder::init`].
    pub fn init() -> Result<Self> {
        Self::builder().init()
    }

    /// Settings for joining the job.
    pub fn builder() -> WorldBuilder {
        WorldBuilder { timeout: Duration::from_secs(600) }
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of a new replica.
    pub(crate) fn next_replica(&self) -> u64 {
        self.replicas.replace(self.replicas.get() + 1)
    }

    /// Gives `entry` to every rank, and fills `roll` with theirs.
    pub(crate) fn call_roll(&self, entry: Entry, roll: &mut Roll) -> Result<()> {
        if self.watchdog.is_forked() {
            return Err(Error::Init { message: "this process was forked from a rank".into() });
        }
        roll.0.resize(self.size, entry);
        self.gather_words(cast_slice(&[entry]), cast_slice_mut(&mut roll.0));
        roll.check()
    }

    /// Fills `all` with every rank's `own`, which are of one length.
    pub(crate) fn gather_words(&self, own: &[u64], all: &mut [u64]) {
        self.call(|ranks| ranks.all_gather_into(own, all));
    }

    /// Fills `all` with every rank's `own`, as `parts` lays them out.
    pub(crate) fn gather_parts(&self, own: &[f32], all: &mut [f32], parts: &Parts) {
        let mut all = PartitionMut::new(all, &parts.counts[..], &parts.starts[..]);
        self.call(|ranks| ranks.all_gather_varcount_into(own, &mut all));
    }

    /// Sends each rank its part of `from`, and receives each rank's part of `to`.
    pub(crate) fn swap_parts(&self, from: &[f32], sent: &Parts, to: &mut [f32], received: &Parts) {
        let from = Partition::new(from, &sent.counts[..], &sent.starts[..]);
        let mut to = PartitionMut::new(to, &received.counts[..], &received.starts[..]);
        self.call(|ranks| ranks.all_to_all_varcount_into(&from, &mut to));
    }

    pub(crate) fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        // An empty slice of bytes may have the address 1, which is Open MPI's `MPI_IN_PLACE`.
        if !bytes.is_empty() {
            self.call(|ranks| ranks.process_at_rank(root as Count).broadcast_into(bytes));
        }
    }

    fn call(&self, call: impl FnOnce(&SimpleCommunicator)) {
        if let Some(communicator) = &self.communicator {
            self.watchdog.watch(|| call(communicator));
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if self.watchdog.is_forked() {
            // They are the parent's, in memory that it may share with this process.
            return std::mem::forget((self.communicator.take(), self.universe.take()));
        }
        if environment::is_finalized() {
            // Freeing it now would abort.
            std::mem::forget(self.communicator.take());
            return;
        }
        let mut roll = Roll(Vec::new());
        loop {
            // Always an error, since this rank is leaving.
            let _ = self.call_roll(Entry::new(Call::Leave), &mut roll);
            if roll.0.iter().all(|entry| entry.call() == Call::Leave) {
                break;
            }
        }
        let (communicator, universe) = (self.communicator.take(), self.universe.take());
        self.watchdog.watch(|| drop((communicator, universe)));
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
