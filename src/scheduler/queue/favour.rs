//! The order in which a taker walks the lanes, so that none starves.
//!
//! Lanes are served in order. After some jobs comes a favour, which walks them backwards, from the
//! one before the last that got it. The jobs that it passes over, for want of room just then, are
//! still owed it: they are tried before all others until one of their lane has gone.
//!
//! Every access is relaxed. Racing takers may miscount, or drop a debt until the lane's next turn.

use crate::sync::{AtomicU64, Ordering::Relaxed};

/// The lanes, as a favour sees them.
pub(super) trait Walk {
    /// What ends a walk.
    type End;

    /// Tries the jobs of `lane`, oldest first, for as long as `goes_on` accepts their numbers.
    fn walk(&mut self, lane: usize, goes_on: impl FnMut(u64) -> bool) -> Option<Self::End>;
}

pub(super) struct Favours {
    patience: u64,
    /// The jobs handed out in order since the last favour.
    in_order: AtomicU64,
    /// The lane that got it.
    favoured: AtomicU64,
    /// A bit for each lane that is owed one.
    owed: AtomicU64,
    /// For each of those, it is owed to the jobs with numbers below this.
    owed_below: Box<[AtomicU64]>,
}

impl Favours {
    pub(super) fn new(lanes: usize, patience: u64) -> Self {
        let [in_order, favoured, owed] = [0; 3].map(AtomicU64::new);
        let owed_below = (0..lanes).map(|_| AtomicU64::new(0)).collect();
        Self { patience, in_order, favoured, owed, owed_below }
    }

    /// The next job from the lanes with a bit in `used`. A walk that ends with `None` ends all.
    #[inline]
    pub(super) fn serve<R>(&self, used: u64, lanes: &mut impl Walk<End = Option<R>>) -> Option<R> {
        if let Some(end) = bits(self.owed.load(Relaxed)).find_map(|lane| self.repay(lane, lanes)) {
            return end;
        }
        let in_order = self.in_order.load(Relaxed);
        if in_order >= self.patience {
            return self.favour(used, lanes);
        }
        let job = bits(used).find_map(|lane| lanes.walk(lane, |_| true))??;
        self.in_order.store(in_order + 1, Relaxed);
        Some(job)
    }

    fn favour<R>(&self, used: u64, lanes: &mut impl Walk<End = Option<R>>) -> Option<R> {
        let earlier = (1 << self.favoured.load(Relaxed)) - 1;
        let backwards = |set: u64| bits(set.reverse_bits()).map(|bit| LANES - 1 - bit);
        // For each lane, a number above those of the jobs that were passed over.
        let mut passed = [0; LANES];
        let (lane, job) =
            backwards(used & earlier).chain(backwards(used & !earlier)).find_map(|lane| {
                let mut tried = 0;
                let end = lanes.walk(lane, |id| {
                    (passed[lane], tried) = (tried, tried.max(id + 1));
                    true
                });
                if end.is_none() {
                    passed[lane] = tried;
                }
                Some((lane, end?))
            })?;
        let job = job?;
        for lane in bits(used).filter(|&lane| passed[lane] > 0) {
            self.owed_below[lane].store(passed[lane], Relaxed);
            self.owed.fetch_or(1 << lane, Relaxed);
        }
        self.favoured.store(lane as u64, Relaxed);
        self.in_order.store(0, Relaxed);
        Some(job)
    }

    /// Tries the jobs of `lane` that are owed a favour. The debt ends with one, or if none is left.
    fn repay<R>(&self, lane: usize, lanes: &mut impl Walk<End = Option<R>>) -> Option<Option<R>> {
        let (below, mut waiting) = (self.owed_below[lane].load(Relaxed), false);
        let end = lanes.walk(lane, |id| {
            waiting |= id < below;
            id < below
        });
        if !waiting || matches!(end, Some(Some(_))) {
            self.owed.fetch_and(!(1 << lane), Relaxed);
        }
        end
    }
}

/// The most lanes that a set can hold.
const LANES: usize = u64::BITS as usize;

/// The positions of the bits of `set`, lowest first.
#[inline]
fn bits(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (set != 0).then(|| set.trailing_zeros())?;
        set ^= 1 << bit;
        Some(bit as usize)
    })
}
