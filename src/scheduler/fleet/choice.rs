//! Walking the devices for a policy. A choice may be out of date at once: reserving checks again.
//!
//! The cursor and the largest share are relaxed: they only steer.

use super::data::{Candidate, Core, Device, PolicyKind};
use super::load::{Load, LoadWord};
use super::spec::{DeviceSpec, closeness};
use crate::clock::Time;
use crate::scheduler::Misfit;
use crate::scheduler::job::{Needs, Work};
use crate::sync::Ordering::Relaxed;

/// A fleet of up to this many times the sample size is scanned whole.
const SCAN_FACTOR: usize = 8;

/// The devices as an array, for rotations and samples.
#[derive(Default)]
pub(super) struct Lineup {
    /// In the order of their ids, which is that of registration.
    pub(super) devices: Vec<Device>,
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
        Self { devices, best_ops, best_bandwidth }
    }

    #[inline]
    pub(super) fn find(&self, id: u64) -> Option<&Device> {
        self.devices.binary_search_by_key(&id, Device::id).ok().map(|at| &self.devices[at])
    }

    /// Why no device could ever meet `needs`, if so.
    #[inline]
    pub(super) fn misfit(&self, needs: &Needs) -> Option<Misfit> {
        let misfit = |device: &Device| device.0.data().limits.misfit(needs);
        let usable = |device: &&Device| !device.node_is_removed();
        match needs.device {
            Some(id) => self.find(id).filter(usable).map_or(Some(Misfit::RequiredDevice), misfit),
            None => {
                self.devices.iter().filter(usable).try_fold(Misfit::NoDevices, |closest, device| {
                    Some(std::cmp::max_by_key(closest, misfit(device)?, closeness))
                })
            }
        }
    }
}

/// One search for a device.
#[derive(Clone, Copy)]
pub(super) struct DeviceSearch<'a> {
    pub(super) core: &'a Core,
    pub(super) lineup: &'a Lineup,
    pub(super) work: &'a Work,
    /// The id of the one device that will do.
    pub(super) only: Option<u64>,
    pub(super) now: Time,
}

impl<'a> DeviceSearch<'a> {
    /// Reserves room on the policy's device, and gives that with what was added to its load.
    /// `turn` varies ties and samples.
    ///
    /// A load costs less to compare than room does to check. So the default policy first tries the
    /// least loaded device, which it finds with no branch, and looks further only if that is full.
    #[inline(always)]
    pub(super) fn reserve(self, turn: u64) -> Option<(&'a Device, LoadWord)> {
        let likely = match (self.only, &self.core.policy.0) {
            (Some(id), _) => return self.reserve_on(self.lineup.find(id)?),
            (None, PolicyKind::LeastLoaded) => self.least_loaded(turn),
            _ => None,
        };
        if let Some(device) = likely
            && let Some(found) = self.reserve_on(device)
        {
            return Some(found);
        }
        self.search(turn)
    }

    #[inline(always)]
    fn reserve_on(&self, device: &'a Device) -> Option<(&'a Device, LoadWord)> {
        Some((device, device.reserve(&self.work.needs, self.now)?))
    }

    /// Each further round means that another thread has changed the chosen device.
    #[inline(never)]
    fn search(self, turn: u64) -> Option<(&'a Device, LoadWord)> {
        std::iter::from_fn(|| self.choose(turn)).find_map(|device| self.reserve_on(device))
    }

    /// The policy's device for the work, if any has room.
    fn choose(&self, turn: u64) -> Option<&'a Device> {
        match &self.core.policy.0 {
            PolicyKind::RoundRobin => self.rotate(|_| 1.0),
            PolicyKind::WeightedRoundRobin => self.rotate(|it| it.device.weight()),
            PolicyKind::Rotation(share) => self.rotate(|it| share(it)),
            PolicyKind::Adaptive(least) if self.core.accuracy.confidence() >= *least => {
                self.cheapest(turn, Candidate::predicted_cost)
            }
            PolicyKind::LeastLoaded | PolicyKind::Adaptive(_) => {
                self.cheapest(turn, |it| it.device.load().weighted_jobs().into())
            }
            PolicyKind::Predictive => self.cheapest(turn, Candidate::predicted_cost),
            PolicyKind::FastestLately => self.cheapest(turn, Candidate::recent_cost),
            PolicyKind::Score(weights) => {
                self.cheapest(turn, |it| it.score_cost(weights, self.lineup.best_ops))
            }
            PolicyKind::Cost(cost) => self.cheapest(turn, |it| cost(it)),
        }
    }

    #[inline]
    fn candidate(&self, device: &'a Device) -> Candidate<'a> {
        Candidate { device, word: device.load().word(), work: self.work, now: self.now }
    }

    /// The device with the fewest jobs for its weight, whether or not it has room.
    #[inline(always)]
    fn least_loaded(&self, turn: u64) -> Option<&'a Device> {
        match self.core.weighted.load(Relaxed) {
            // The bits of floats that are not negative are in their order, and NaN comes last.
            true => self.least(turn, |load| u64::from(load.weighted_jobs().to_bits()) << 32),
            false => self.least(turn, |load| load.word().jobs_key()),
        }
    }

    /// The device with the lowest `key`, whose low half must be zero: that breaks ties, and tells
    /// which device it was.
    #[inline(always)]
    fn least(&self, turn: u64, key: impl Fn(&Load) -> u64) -> Option<&'a Device> {
        let devices = &self.lineup.devices[..];
        let mut least = u64::MAX;
        let at = if self.is_large() {
            let shuffle = (mix(turn) >> 32) as u32;
            for at in self.sample(turn) {
                least = least.min(key(devices[at].load()) | u64::from(at as u32 ^ shuffle));
            }
            least as u32 ^ shuffle
        } else {
            let first = self.first(turn) as u32;
            for (at, device) in (0_u32..).zip(devices) {
                least = least.min(key(device.load()) | u64::from(at.wrapping_sub(first)));
            }
            (least as u32).wrapping_add(first)
        };
        devices.get(at as usize)
    }

    /// The cheapest of a few random devices on a large fleet. The cheapest of all on a small one,
    /// or if none of the few has room.
    #[inline(never)]
    fn cheapest(&self, turn: u64, cost: impl Fn(&Candidate<'a>) -> f64) -> Option<&'a Device> {
        let devices = &self.lineup.devices[..];
        let better = |best: (f64, Option<&'a Device>), device: &'a Device| {
            let candidate = self.candidate(device);
            let cost = if candidate.has_room() { cost(&candidate) } else { f64::INFINITY };
            if cost < best.0 { (cost, Some(device)) } else { best }
        };
        let none = (f64::INFINITY, None);
        let sampled = self.is_large().then(|| self.sample(turn).map(|at| &devices[at]));
        sampled.and_then(|sample| sample.fold(none, better).1).or_else(|| {
            let (last, first) = devices.split_at(self.first(turn));
            first.iter().chain(last).fold(none, better).1
        })
    }

    #[inline]
    fn is_large(&self) -> bool {
        self.lineup.devices.len() > self.core.sample_size.saturating_mul(SCAN_FACTOR)
    }

    /// Random positions in the lineup.
    #[inline]
    fn sample(&self, turn: u64) -> impl Iterator<Item = usize> {
        let (size, devices) = (self.core.sample_size as u64, self.lineup.devices.len());
        let seed = turn.wrapping_mul(size);
        (0..size).map(move |draw| below(mix(seed.wrapping_add(draw)), devices))
    }

    /// The position that wins ties in a scan. It moves round, so that they are spread.
    #[inline]
    fn first(&self, turn: u64) -> usize {
        below(turn.wrapping_mul(GOLDEN), self.lineup.devices.len())
    }

    /// A cursor goes round the devices in laps. The device with the largest share takes its turn
    /// in every lap, and the others in their proportion of the laps, evenly spaced.
    ///
    /// The cursor moves only with a choice, so a job that finds no room costs no device its turn.
    #[inline(never)]
    fn rotate(&self, share: impl Fn(&Candidate<'a>) -> f64) -> Option<&'a Device> {
        let mut chosen = None;
        let _ = self.core.cursor.fetch_update(Relaxed, Relaxed, |start| {
            chosen = self.next_turn(start, &share);
            chosen.map(|(step, _)| start + step + 1)
        });
        chosen.map(|(_, device)| device)
    }

    /// The device whose turn comes first from the cursor `start`, and the turns to skip for it.
    ///
    /// The largest share is remembered, and corrected whenever a walk finds it wrong.
    fn next_turn(
        &self,
        start: u64,
        share: impl Fn(&Candidate<'a>) -> f64,
    ) -> Option<(u64, &'a Device)> {
        let (devices, core) = (&self.lineup.devices, self.core);
        let count = devices.len() as u64;
        let mut largest = f64::from_bits(core.largest_share.load(Relaxed));
        let mut passed: Option<(f64, &Device)> = None;
        for step in 0..count {
            let (lap, at) = ((start + step) / count, (start + step) % count);
            let device = &devices[at as usize];
            let candidate = self.candidate(device);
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
                return Some((step, device));
            }
            if passed.is_none_or(|(most, _)| share > most) {
                passed = Some((share, device));
            }
        }
        // The largest share is full or gone, so the largest that is left takes its place.
        let (share, device) = passed?;
        core.largest_share.store(share.to_bits(), Relaxed);
        Some((0, device))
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
