//! The settings of shards.

use std::time::Duration;

use super::board::Rules;
use super::dealer::Dealer;
use super::handle::Shards;
use super::plan::{BatchPlan, Cut, Data};
use super::progress::{MAX_WORKERS, Progress};
use crate::clock::Clock;
use crate::error::{Result, require};

/// The samples of a run and how they are shared out: for [`Shards`] on their own, or for a pod.
#[derive(Clone, Debug)]
#[must_use]
pub struct ShardsBuilder {
    cut: Cut,
    pub(crate) rules: Rules,
    pub(crate) clock: Clock,
}

impl Shards {
    /// Begins shards over the indices `0..samples`. They take the same memory for any number.
    pub fn builder(samples: usize) -> ShardsBuilder {
        ShardsBuilder::new(Data::Count(samples))
    }

    /// Begins shards over lists of indices. Each list is shuffled and cut into batches by itself.
    ///
    /// List `r` starts each epoch with rank `r`. If there are more lists than workers, each starts
    /// with a run of neighbouring lists. An index that is listed twice counts twice. Lists that do
    /// not fit in memory are refused by `build`.
    pub fn of_lists(
        lists: impl IntoIterator<Item = impl IntoIterator<Item = usize>>,
    ) -> ShardsBuilder {
        ShardsBuilder::new(Data::lists(lists))
    }
}

impl ShardsBuilder {
    fn new(data: Data) -> Self {
        let rules = Rules {
            workers: 1,
            balance: true,
            max_variation: 0.2,
            slow_below: 0.0,
            lease_timeout: Duration::from_secs(30),
            take_timeout: Duration::from_secs(600),
            max_lead: None,
        };
        let cut =
            Cut { data, batch_size: 32, seed: 0, shuffle: true, epochs: 1, fingerprint: None };
        Self { cut, rules, clock: Clock::system() }
    }

    /// The samples in a batch. The last batch has fewer, and is never padded. The default is 32.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { cut: Cut { batch_size, ..self.cut }, ..self }
    }

    /// Seeds each epoch's order and each batch's own seed. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { cut: Cut { seed, ..self.cut }, ..self }
    }

    /// Whether each epoch has an order of its own. On by default.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { cut: Cut { shuffle, ..self.cut }, ..self }
    }

    /// The passes over the samples, those of a resumed run included. The default is 1.
    pub fn epochs(self, epochs: u64) -> Self {
        Self { cut: Cut { epochs, ..self.cut }, ..self }
    }

    /// Names the data set, by a checksum say, so that progress made on another of the same size is
    /// refused. It does not change the order. The default is none.
    pub fn fingerprint(self, fingerprint: u64) -> Self {
        Self { cut: Cut { fingerprint: Some(fingerprint), ..self.cut }, ..self }
    }

    /// How many workers are expected, with ranks from 0. Each is dealt a range even before it
    /// joins, and others can join too. The default is 1, and the most 1,024.
    pub fn workers(mut self, workers: usize) -> Self {
        self.rules.workers = workers;
        self
    }

    /// Whether batches move from slow workers to fast and idle ones. If not, only those of a worker
    /// that has failed or left move. On by default.
    pub fn balance(mut self, balance: bool) -> Self {
        self.rules.balance = balance;
        self
    }

    /// The coefficient of variation of the workers' throughputs above which the remaining batches
    /// are shared out again, in proportion to speed. The default is 0.2.
    pub fn max_variation(mut self, coefficient: f64) -> Self {
        self.rules.max_variation = coefficient;
        self
    }

    /// A worker with a lower throughput than this shows as slow. The default is 0: none does.
    pub fn slow_below(mut self, samples_per_second: f64) -> Self {
        self.rules.slow_below = samples_per_second;
        self
    }

    /// A worker that neither takes a batch nor sends a heartbeat for this long has failed, and its
    /// leases expire. The default is 30 s.
    pub fn lease_timeout(mut self, timeout: Duration) -> Self {
        self.rules.lease_timeout = timeout;
        self
    }

    /// A `take` gives up after this much real time in which no worker has committed anything. The
    /// default is 10 minutes.
    pub fn take_timeout(mut self, timeout: Duration) -> Self {
        self.rules.take_timeout = timeout;
        self
    }

    /// The source of time for leases and throughputs. The default is the system's.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Shards with nothing done yet, or an error that names a setting outside its range.
    pub fn build(self) -> Result<Shards> {
        self.resume(&Progress::default())
    }

    /// Shards that go on from `progress`. The samples, batch size, seed, shuffling and fingerprint
    /// must be those that it was made with; the workers and epochs may differ.
    pub fn resume(self, progress: &Progress) -> Result<Shards> {
        Shards::new(self.dealer()?, progress)
    }

    pub(crate) fn dealer(self) -> Result<Dealer> {
        let Self { cut, rules, clock } = self;
        let Rules { workers, max_variation, slow_below, lease_timeout, .. } = rules;
        require((1..=MAX_WORKERS).contains(&workers), "workers", workers, "from 1 to 1024")?;
        require(max_variation >= 0.0, "max_variation", max_variation, "0 or more")?;
        require(slow_below >= 0.0, "slow_below", slow_below, "0 or more")?;
        require(!lease_timeout.is_zero(), "lease_timeout", lease_timeout, "more than zero")?;
        Ok(Dealer::new(BatchPlan::new(cut)?, rules, clock))
    }
}
