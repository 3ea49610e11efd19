//! Waiting for a condition: spin briefly, then park until a deadline.
//!
//! A waiter lists itself and then checks the condition; a notifier changes the condition and then
//! checks the list. A sequentially consistent fence stands between the two steps on each side, so
//! at least one of them sees the other. The list is replaced whole, so a frozen waiter cannot
//! block the thread that wakes it.

use std::time::{Duration, Instant};

use super::{AtomicUsize, LOOM, Ordering, Parker, Swap, fence, spin_loop, thread, unique};

/// Polls before the first yield, and yields before parking. Together some tens of microseconds,
/// about the cost of being woken.
const SPINS: usize = 64;
const YIELDS: usize = 64;

/// When a wait gives up, in real time.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// For a thread of our own that is woken when it must stop.
    pub const NEVER: Self = Self(None);

    /// `timeout` from now. A timeout too long to represent never ends, nor does any but
    /// zero under loom.
    pub fn after(timeout: Duration) -> Self {
        Self(if LOOM && !timeout.is_zero() { None } else { Instant::now().checked_add(timeout) })
    }

    /// The time left, or `None` if there is no end.
    fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// The time left, but no more than `nap`.
    #[cfg(feature = "publish")]
    pub(crate) fn at_most(self, nap: Duration) -> Duration {
        self.remaining().map_or(nap, |left| left.min(nap))
    }

    pub(crate) fn passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// Wakes the threads that wait for some condition kept elsewhere.
#[derive(Debug)]
pub struct Signal {
    /// At least the number of listed sleepers: spares `notify` a load of the list.
    sleeping: AtomicUsize,
    sleepers: Swap<Vec<(u64, Parker)>>,
}

impl Signal {
    /// A signal that nobody waits on.
    pub fn new() -> Self {
        Self { sleeping: AtomicUsize::new(0), sleepers: Swap::new(Vec::new()) }
    }

    /// Polls until `poll` gives a value, or gives `None` at the deadline.
    pub fn wait<T>(&self, deadline: Deadline, poll: impl FnMut() -> Option<T>) -> Option<T> {
        self.wait_with(true, deadline, poll)
    }

    /// The same, but without `spin` it yields at once: for when those that it waits for may need
    /// this very core.
    pub(crate) fn wait_with<T>(
        &self,
        spin: bool,
        deadline: Deadline,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        // One poll stands for all the spinning. Without it the fence below would always run, and
        // hide an ordering that is missing from the condition.
        if LOOM && let Some(value) = poll() {
            return Some(value);
        }
        for round in (if spin { 0 } else { SPINS }..SPINS + YIELDS).take_while(|_| !LOOM) {
            match poll() {
                Some(value) => return Some(value),
                // A spinner reads the clock only now and then, since that costs more than most
                // polls.
                None if (round >= SPINS || round % 8 == 3) && deadline.passed() => return None,
                None if round < SPINS => spin_loop(),
                None => thread::yield_now(),
            }
        }
        let sleeper = Sleeper::list(self);
        loop {
            // SeqCst: pairs with the fence in `notify`.
            fence(Ordering::SeqCst);
            match poll() {
                Some(value) => return Some(value),
                None if deadline.passed() => return None,
                None => sleeper.parker.park(deadline.remaining()),
            }
        }
    }

    /// Wakes every waiter. Call it after changing what they poll. It never blocks.
    #[inline]
    pub fn notify(&self) {
        // SeqCst: pairs with the fence in `wait`, which also orders the relaxed load.
        fence(Ordering::SeqCst);
        if self.sleeping.load(Ordering::Relaxed) != 0 {
            self.wake();
        }
    }

    /// As `notify` with no fence, for a change that was one sequentially consistent write.
    #[inline]
    pub(crate) fn notify_in_order(&self) {
        if LOOM {
            // loom gives only fences a single order.
            self.notify();
        // SeqCst: with the caller's write, it pairs with the fence in `wait`.
        } else if self.sleeping.load(Ordering::SeqCst) != 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        self.sleepers.load().iter().for_each(|(_, parker)| parker.unpark());
    }
}

impl Default for Signal {
    fn default() -> Self {
        Self::new()
    }
}

/// A thread's entry in the list, removed on drop.
struct Sleeper<'a> {
    signal: &'a Signal,
    id: u64,
    parker: Parker,
}

impl<'a> Sleeper<'a> {
    fn list(signal: &'a Signal) -> Self {
        let (id, parker) = (unique(), Parker::new());
        // Relaxed: the fence in `wait` orders this count.
        signal.sleeping.fetch_add(1, Ordering::Relaxed);
        signal.sleepers.update(|list| list.iter().cloned().chain([(id, parker.clone())]).collect());
        Self { signal, id, parker }
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let Self { signal, id, .. } = self;
        signal.sleepers.update(|list| list.iter().filter(|it| it.0 != *id).cloned().collect());
        // Relaxed: a count that is too high only costs a look at the list.
        signal.sleeping.fetch_sub(1, Ordering::Relaxed);
    }
}
