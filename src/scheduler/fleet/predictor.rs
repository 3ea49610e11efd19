//! Learning how long jobs take.
//!
//! A prediction is `amount × rate × drift`. The amount is the job's size, or its estimate. The
//! **rate** is a long mean for the device, the kind and the amount's power of two, so the time
//! need not be linear in the size; for a power that the device has not seen, its mean of the whole
//! kind stands in, unless the fleet's mean for that power shows it to be far off.
//! The **drift** is the device's speed now against those means. It stays put through noise, and
//! jumps when a few timings in a row are all far off the same way. So a device that slows down is
//! noticed within three jobs, for every kind at once, though the means remember a thousand.
//!
//! Every access is relaxed: each entry is one word, and only steers placement. Of two timings
//! that reach an entry in the same instant one may be dropped, which leaves as good an estimate.

use crate::scheduler::job::Work;
use crate::sync::{AtomicU64, Average, LOOM, Ordering::Relaxed};

const ENTRIES: usize = if LOOM { 4 } else { 256 };
/// The entries in which a key may lie.
const WAYS: usize = 4;
/// The class that stands for a whole kind.
const ANY_CLASS: u32 = 64;
pub(super) const MAX_MEMORY: u32 = u16::MAX as u32;

/// Timings in a row that make the drift jump, and that an entry needs before it has a say.
const STREAK: i8 = 3;
/// A timing is far off beyond this many times the device's usual error, and beyond `MIN_SHIFT`.
const DEVIATIONS: f64 = 3.0;
/// As a natural logarithm: about 22%.
const MIN_SHIFT: f64 = 0.2;
const ERROR_SMOOTHING: f64 = 0.05;
/// A time scaled from other sizes is believed within this factor of the fleet's for the size. It
/// knows the device's speed, which the fleet's does not.
const SPREAD: f64 = 16.0;

/// What the predictor knows a job by.
#[derive(Clone, Copy, Debug)]
pub(super) struct JobShape {
    /// The kind, whether the amount is an estimate, and in the low seven bits the class.
    key: u32,
    amount: u64,
}

impl JobShape {
    #[inline]
    pub(super) fn of(work: &Work) -> Self {
        let amount = work.estimate.map_or(work.size, crate::clock::nanos).max(1);
        let key = work.kind.code() << 8 | u32::from(work.estimate.is_some()) << 7 | amount.ilog2();
        Self { key, amount }
    }

    #[inline]
    fn amount(self) -> f64 {
        self.amount as f64
    }

    #[inline]
    fn kind_key(self) -> u32 {
        self.key & !0x7f | ANY_CLASS
    }
}

/// The key (17 bits), the rate as a positive `f32` (31), and the timings behind it (16).
#[derive(Clone, Copy)]
struct RateEntry(u64);

impl RateEntry {
    #[inline]
    fn has(self, key: u32) -> bool {
        self.count() > 0 && self.0 >> 47 == u64::from(key)
    }

    #[inline]
    fn rate(self) -> f64 {
        f32::from_bits((self.0 >> 16) as u32 & !(1 << 31)).into()
    }

    #[inline]
    fn count(self) -> u32 {
        self.0 as u32 & MAX_MEMORY
    }

    /// After one more timing.
    #[inline]
    fn with(self, key: u32, rate: f64, memory: u32) -> Self {
        let count = (self.count() + 1).min(memory);
        let weight = 1.0 / f64::from(count);
        let mean = ((1.0 - weight) * self.rate() + weight * rate) as f32;
        Self(u64::from(key) << 47 | u64::from(mean.to_bits()) << 16 | u64::from(count))
    }
}

/// Rates by key, in a cache of fixed size that gives up its least used entries first.
pub(super) struct RateCache([AtomicU64; ENTRIES]);

impl RateCache {
    /// The seconds that a job of `shape` takes.
    #[inline]
    pub(super) fn seconds(&self, shape: JobShape) -> Option<f64> {
        self.of_class(shape).or_else(|| self.of_kind(shape))
    }

    /// The same, only from jobs of about its size.
    #[inline]
    pub(super) fn of_class(&self, shape: JobShape) -> Option<f64> {
        Some(self.find(shape.key)?.rate() * shape.amount())
    }

    /// The same, from jobs of every size. A fixed cost for each job can put it far off.
    #[inline]
    fn of_kind(&self, shape: JobShape) -> Option<f64> {
        Some(self.find(shape.kind_key())?.rate() * shape.amount())
    }

    #[inline(always)]
    pub(super) fn learn(&self, shape: JobShape, seconds: f64, memory: u32) {
        let rate = (seconds * shape.amount().recip()).clamp(1e-35, 1e35);
        for key in [shape.key, shape.kind_key()] {
            let (word, old) = self.entry(key).unwrap_or_else(|| self.evict(key));
            word.store(old.with(key, rate, memory).0, Relaxed);
        }
    }

    /// The least used of the words in which `key` may lie, and an empty entry.
    #[cold]
    fn evict(&self, key: u32) -> (&AtomicU64, RateEntry) {
        let least_used =
            self.ways(key).iter().min_by_key(|word| RateEntry(word.load(Relaxed)).count());
        (least_used.expect("a set has ways"), RateEntry(0))
    }

    #[inline(always)]
    fn entry(&self, key: u32) -> Option<(&AtomicU64, RateEntry)> {
        let mut entries = self.ways(key).iter().map(|word| (word, RateEntry(word.load(Relaxed))));
        entries.find(|(_, entry)| entry.has(key))
    }

    #[inline]
    fn find(&self, key: u32) -> Option<RateEntry> {
        self.entry(key).map(|(_, entry)| entry)
    }

    #[inline]
    fn ways(&self, key: u32) -> &[AtomicU64; WAYS] {
        let sets = self.0.as_chunks().0;
        &sets[(key.wrapping_mul(0x9e37_79b9) >> 26) as usize % sets.len()]
    }
}

impl Default for RateCache {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

/// The drift, and the run of far-off timings that may change it.
#[derive(Clone, Copy)]
struct Trend {
    drift: f32,
    /// The sum of the run's errors, as logarithms.
    sum: f32,
    /// Negative for a run of timings that were too short.
    length: i8,
}

impl Trend {
    /// The drift is stored against that of 1, so that zero is the start.
    #[inline]
    fn unpack(word: u64) -> Self {
        let drift = f32::from_bits((word >> 32) as u32 ^ 1_f32.to_bits());
        Self { drift, sum: f32::from_bits(word as u32 & !0xff), length: word as i8 }
    }

    fn pack(self) -> u64 {
        let run = self.sum.to_bits() & !0xff | u32::from(self.length as u8);
        u64::from(self.drift.to_bits() ^ 1_f32.to_bits()) << 32 | u64::from(run)
    }

    /// After a timing whose logarithm was off by `error`.
    fn with(self, error: f64, far: bool) -> Self {
        let (calm, step) = (Self { sum: 0.0, length: 0, ..self }, error.signum() as i8);
        let run = if self.length.signum() == step { self } else { calm };
        let run = Self { sum: run.sum + error as f32, length: run.length + step, ..run };
        if !far {
            calm
        } else if run.length.abs() < STREAK {
            run
        } else {
            let drift = self.drift * libm::expf(run.sum / f32::from(STREAK));
            Self { drift: drift.clamp(1e-9, 1e9), ..calm }
        }
    }
}

/// What is known of one device.
#[derive(Default)]
pub(super) struct DeviceModel {
    rates: RateCache,
    trend: AtomicU64,
    /// The usual size of its errors, as logarithms.
    deviation: Average,
}

impl DeviceModel {
    #[inline]
    pub(super) fn drift(&self) -> f64 {
        Trend::unpack(self.trend.load(Relaxed)).drift.into()
    }

    /// The seconds that a job of `shape` takes, if the device has been timed on its class.
    #[inline]
    pub(super) fn timed(&self, shape: JobShape) -> Option<f64> {
        Some(self.rates.of_class(shape)? * self.drift())
    }

    /// The same, if it has been timed on the kind at all. `fleet` has the rates of all devices.
    #[inline]
    pub(super) fn seconds(&self, shape: JobShape, fleet: &RateCache) -> Option<f64> {
        self.timed(shape).or_else(|| {
            let scaled = self.rates.of_kind(shape)? * self.drift();
            let contradicts = |usual: &f64| (usual / scaled).max(scaled / usual) > SPREAD;
            Some(fleet.of_class(shape).filter(contradicts).unwrap_or(scaled))
        })
    }

    /// Learns a timing above zero.
    #[inline]
    pub(super) fn learn(&self, shape: JobShape, seconds: f64, memory: u32) {
        let mut trend = Trend::unpack(self.trend.load(Relaxed));
        if let Some(entry) = self.rates.find(shape.key).filter(|it| it.count() >= STREAK as u32) {
            let error = log_ratio(seconds, entry.rate() * shape.amount() * f64::from(trend.drift));
            let limit = MIN_SHIFT.max(DEVIATIONS * self.deviation.get().unwrap_or(f64::INFINITY));
            if error.abs() > limit || trend.length != 0 {
                trend = trend.with(error, error.abs() > limit);
                self.trend.store(trend.pack(), Relaxed);
            }
            // The error is capped, so that the first timings of a shift do not hide the next.
            self.deviation.add_lossy(error.abs().min(limit), ERROR_SMOOTHING);
        }
        self.rates.learn(shape, seconds * f64::from(trend.drift).recip(), memory);
    }
}

/// The natural logarithm of `a / b`. Within a factor of two, a series gives it to four digits in a
/// third of the time.
#[inline]
fn log_ratio(a: f64, b: f64) -> f64 {
    let z = (a - b) / (a + b);
    match z * z {
        square if square < 1.0 / 9.0 => z * (2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0))),
        _ => libm::log(a / b),
    }
}

/// How right a fleet's predictions have been lately.
#[derive(Default)]
pub(super) struct Accuracy {
    error: Average,
    doubt: Average,
}

impl Accuracy {
    #[inline]
    pub(super) fn add(&self, predicted: Option<f64>, seconds: f64) {
        let error = predicted.map(|predicted| (predicted - seconds).abs() / seconds);
        error.inspect(|&error| self.error.add_lossy(error, ERROR_SMOOTHING));
        self.doubt.add_lossy(error.map_or(1.0, |error| error.min(1.0)), ERROR_SMOOTHING);
    }

    pub(super) fn error(&self) -> Option<f64> {
        self.error.get()
    }

    #[inline]
    pub(super) fn confidence(&self) -> f64 {
        1.0 - self.doubt.get().unwrap_or(1.0)
    }
}
