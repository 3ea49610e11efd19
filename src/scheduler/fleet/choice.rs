//! Walking the devices for a policy. Nothing here reserves: a choice may be out of date at once.
//!
//! The cursor and the largest share are relaxed: they only steer.

use super::load::Load;
use super::policy::{Candidate, Rule};
use super::spec::closeness;
use super::{Core, Device, DeviceSpec};
use crate::clock::Time;
use crate::scheduler::Misfit;
use crate::scheduler::job::{Needs, Work};
use crate::sync::Ordering::Relaxed;
use crate::table::{Pinned, Value};

/// A fleet of up to this many times the sample size is scanned whole.
const SCAN_FACTOR: usize = 8;

/// A device, and the shortest way to its load.
pub(super) struct Seat {
    pub(super) device: Device,
    pub(super) load: Pinned<Load>,
}

/// The devices as an array, for rotations and samples.
#[derive(Default)]
pub(super) struct Lineup {
    /// In the order of their ids, which is that of registration.
    seats: Vec<Seat>,
    pub(super) best_ops: f64,
    pub(super) best_bandwidth: f64,
}

impl Lineup {
    pub(super) fn new(mut devices: Vec<Device>) -> Self {
        devices.sort_by_key(Device::id);
        let best = |of: fn(&DeviceSpec) -> f64| {
            devices.iter().map(Device::spec).map(of).fold(1.0, f64::max)
        };
        let (best_ops, best_bandwidth) =
            (best(|it| it.ops_per_second), best(|it| it.memory_bytes_per_second));
        let seat = |device: Device| Seat { load: device.0.data().load.clone(), device };
        Self { seats: devices.into_iter().map(seat).collect(), best_ops, best_bandwidth }
    }

    pub(super) fn devices(&self) -> impl ExactSizeIterator<Item = &Device> {
        self.seats.iter().map(|seat| &seat.device)
    }

    #[inline]
    pub(super) fn find(&self, id: u64) -> Option<&Device> {
        self.seat(id).map(|seat| &seat.device)
    }

    #[inline]
    fn seat(&self, id: u64) -> Option<&Seat> {
        self.seats.binary_search_by_key(&id, |it| it.device.id()).ok().map(|at| &self.seats[at])
    }

    /// Why no device could ever meet `needs`, if so.
    #[inline]
    pub(super) fn misfit(&self, needs: &Needs) -> Option<Misfit> {
        let misfit = |device: &Device| device.0.data().abilities.misfit(needs);
        let usable = |device: &&Device| !device.node_is_removed();
        match needs.device {
            Some(id) => self.find(id).filter(usable).map_or(Some(Misfit::RequiredDevice), misfit),
            None => self.devices().filter(usable).try_fold(Misfit::NoDevices, |closest, device| {
                Some(std::cmp::max_by_key(closest, misfit(device)?, closeness))
            }),
        }
    }
}

/// One search for a device.
pub(super) struct Choice<'a> {
    pub(super) core: &'a Core,
    pub(super) lineup: &'a Lineup,
    pub(super) work: &'a Work,
    pub(super) now: Time,
}

impl<'a> Choice<'a> {
    /// The policy's device for the work, if any has room. `turn` varies ties and samples.
    #[inline]
    pub(super) fn make(&self, turn: u64) -> Option<&'a Seat> {
        if let Some(id) = self.work.needs.device {
            return self.lineup.seat(id).filter(|seat| self.candidate(seat).has_room());
        }
        match &self.core.policy.0 {
            Rule::RoundRobin => self.rotate(|_| 1.0),
            Rule::WeightedRoundRobin => self.rotate(|it| it.load.weight()),
            Rule::Rotation(share) => self.rotate(|it| share(it)),
            Rule::Adaptive(least) if self.core.accuracy.confidence() >= *least => {
                self.cheapest(turn, Candidate::predicted_cost)
            }
            Rule::LeastLoaded | Rule::Adaptive(_) => self.least_loaded(turn),
            Rule::Predictive => self.cheapest(turn, Candidate::predicted_cost),
            Rule::FastestLately => self.cheapest(turn, Candidate::recent_cost),
            Rule::Score(weights) => {
                self.cheapest(turn, |it| it.score_cost(weights, self.lineup.best_ops))
            }
            Rule::Cost(cost) => self.cheapest(turn, |it| cost(it)),
        }
    }

    #[inline]
    fn candidate(&self, seat: &'a Seat) -> Candidate<'a> {
        let (device, load) = (&seat.device, &*seat.load);
        Candidate { device, load, word: load.word(), work: self.work, now: self.now }
    }

    /// A load costs less to compare than room does to check, so this first finds the least loaded
    /// device with no branch, and looks further only if that has no room.
    #[inline]
    fn least_loaded(&self, turn: u64) -> Option<&'a Seat> {
        let seats = &self.lineup.seats[..];
        // The bits of floats that are not negative are in their order, and NaN comes last.
        let key = |rank: u32, at: usize| {
            let load = seats[at].load.weighted_jobs();
            u64::from(load.to_bits()) << 32 | u64::from(rank)
        };
        let mut least = u64::MAX;
        let at = if self.is_large() {
            let shuffle = (mix(turn) >> 32) as u32;
            for at in self.sample(turn) {
                least = least.min(key(at as u32 ^ shuffle, at));
            }
            (least as u32 ^ shuffle) as usize
        } else {
            let first = self.first(turn) as u32;
            for at in 0..seats.len() {
                least = least.min(key((at as u32).wrapping_sub(first), at));
            }
            (least as u32).wrapping_add(first) as usize
        };
        let seat = seats.get(at).filter(|seat| self.candidate(seat).has_room());
        seat.or_else(|| self.cheapest(turn, |it| it.load.weighted_jobs().into()))
    }

    /// The cheapest of a few random devices on a large fleet. The cheapest of all on a small one,
    /// or if none of the few has room.
    #[inline(never)]
    fn cheapest(&self, turn: u64, cost: impl Fn(&Candidate<'a>) -> f64) -> Option<&'a Seat> {
        let seats = &self.lineup.seats[..];
        let better = |best: (f64, Option<&'a Seat>), seat: &'a Seat| {
            let candidate = self.candidate(seat);
            let cost = if candidate.has_room() { cost(&candidate) } else { f64::INFINITY };
            if cost < best.0 { (cost, Some(seat)) } else { best }
        };
        let none = (f64::INFINITY, None);
        let sampled = self.is_large().then(|| self.sample(turn).map(|at| &seats[at]));
        sampled.and_then(|sample| sample.fold(none, better).1).or_else(|| {
            let (last, first) = seats.split_at(self.first(turn));
            first.iter().chain(last).fold(none, better).1
        })
    }

    #[inline]
    fn is_large(&self) -> bool {
        self.lineup.seats.len() > self.core.sample_size.saturating_mul(SCAN_FACTOR)
    }

    /// Random positions in the lineup. The time sets apart threads that are at the same turn.
    #[inline]
    fn sample(&self, turn: u64) -> impl Iterator<Item = usize> {
        let (size, seats) = (self.core.sample_size as u64, self.lineup.seats.len());
        let seed = turn.wrapping_mul(size) ^ self.now.pack() << 32;
        (0..size).map(move |draw| below(mix(seed.wrapping_add(draw)), seats))
    }

    /// The position that wins ties in a scan. It moves round, so that they are spread.
    #[inline]
    fn first(&self, turn: u64) -> usize {
        below(turn.wrapping_mul(GOLDEN), self.lineup.seats.len())
    }

    /// A cursor goes round the devices in laps. The device with the largest share takes its turn
    /// in every lap, and the others in their proportion of the laps, evenly spaced.
    ///
    /// The cursor moves only with a choice, so a job that finds no room costs no device its turn.
    #[inline(never)]
    fn rotate(&self, share: impl Fn(&Candidate<'a>) -> f64) -> Option<&'a Seat> {
        let mut chosen = None;
        let _ = self.core.cursor.fetch_update(Relaxed, Relaxed, |start| {
            chosen = self.next_turn(start, &share);
            chosen.map(|(step, _)| start + step + 1)
        });
        chosen.map(|(_, seat)| seat)
    }

    /// The device whose turn comes first from the cursor `start`, and the turns to skip for it.
    ///
    /// The largest share is remembered, and corrected whenever a walk finds it wrong.
    fn next_turn(
        &self,
        start: u64,
        share: impl Fn(&Candidate<'a>) -> f64,
    ) -> Option<(u64, &'a Seat)> {
        let (seats, core) = (&self.lineup.seats, self.core);
        let count = seats.len() as u64;
        let mut largest = f64::from_bits(core.largest_share.load(Relaxed));
        let mut passed: Option<(f64, &Seat)> = None;
        for step in 0..count {
            let (lap, at) = ((start + step) / count, (start + step) % count);
            let seat = &seats[at as usize];
            let candidate = self.candidate(seat);
            let share = if candidate.has_room() { share(&candidate) } else { 0.0 };
            if !(share > 0.0 && share.is_finite()) {
                continue;
            }
            if share > largest {
                largest = share;
                core.largest_share.store(share.to_bits(), Relaxed);
            }
            let turns_before = |lap: u64| (lap as f64 * (share / largest)) as u64;
            if turns_before(lap + 1) > turns_before(lap) {
                return Some((step, seat));
            }
            if passed.is_none_or(|(most, _)| share > most) {
                passed = Some((share, seat));
            }
        }
        // The largest share is full or gone, so the largest that is left takes its place.
        let (share, seat) = passed?;
        core.largest_share.store(share.to_bits(), Relaxed);
        Some((0, seat))
    }
}

/// 2^64 over the golden ratio: its multiples spread evenly.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Scrambles a counter.
#[inline]
fn mix(counter: u64) -> u64 {
    let spread = counter.wrapping_mul(GOLDEN);
    (spread ^ spread >> 29).wrapping_mul(GOLDEN)
}

/// Maps a random word to `0..bound`, or to zero if that is empty.
#[inline]
fn below(random: u64, bound: usize) -> usize {
    ((u128::from(random) * bound as u128) >> 64) as usize
}
