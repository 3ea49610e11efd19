//! What holds a run back: pure functions of the time in each phase and the memory pressure.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::Severity;
use super::frame::ratio;
use super::metric::phase_name;
use super::window::{Totals, WorkTotals};
use crate::pod::Phase;

/// The memory pressures from which the severity is warning, error and critical.
const PRESSURES: [f64; 3] = [0.9, 0.95, 0.99];
/// The same for the share of busy time in communication, or in synchronization.
const OVERHEADS: [f64; 3] = [0.3, 0.5, 0.75];
/// The slowdown from which a worker is a straggler.
const STRAGGLING: f64 = 1.5;

/// By `Phase`.
type Times = [Duration; Phase::ALL.len()];

/// What limits a run's speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bottleneck {
    /// Gradients and jobs, as it should be: none of the others applies.
    Compute,
    /// The mean [memory pressure](super::Metric::MemoryPressure) is at least 90%. This comes first.
    Memory,
    /// Pushing, combining gradients and saving take at least 30% of the workers' busy time.
    Communication,
    /// Waiting for other workers takes at least 30% of it, and more than communication does.
    Synchronization,
}

impl Bottleneck {
    /// Those that a phase can count towards.
    pub(super) const TIMED: [Self; 3] = [Self::Compute, Self::Communication, Self::Synchronization];

    fn of(phase: Phase) -> Option<Self> {
        match phase {
            Phase::Forward | Phase::Backward | Phase::Job => Some(Self::Compute),
            Phase::Update | Phase::AllReduce | Phase::Checkpoint => Some(Self::Communication),
            Phase::Waiting => Some(Self::Synchronization),
            Phase::Idle => None,
        }
    }
}

/// Where the time of some span went, and what that means. It displays as a few lines.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// What limits the run.
    pub bottleneck: Bottleneck,
    /// Its share of the workers' busy time, or for memory the pressure.
    pub share: f64,
    /// How bad that share is. For compute it is always [`Severity::Info`].
    pub severity: Severity,
    #[serde(serialize_with = "by_phase")]
    times: Times,
    /// The mean memory pressure, if any sample had one. Those that had none count as zero.
    pub memory_pressure: Option<f64>,
    /// The slowest worker, if it is at least 1.5 times as slow as the others.
    pub straggler: Option<Straggler>,
}

impl Diagnosis {
    /// The time of all workers in `phase`.
    pub fn time(&self, phase: Phase) -> Duration {
        self.times[phase as usize]
    }

    /// Every phase, with its [`time`](Self::time). They are serialised as a map to seconds.
    pub fn times(&self) -> impl Iterator<Item = (Phase, Duration)> + use<> {
        Phase::ALL.into_iter().zip(self.times)
    }
}

/// A worker that is slower than the rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Straggler {
    /// Its rank.
    pub rank: usize,
    /// Its compute time for each batch, with the one in progress, over the median of the others.
    pub slowdown: f64,
}

impl Totals {
    fn time(&self, phase: Phase) -> Duration {
        self.ranks.values().map(|work| work.times[phase as usize]).sum()
    }

    /// The share of the busy time that each of `Bottleneck::TIMED` has, or NaN if there is none.
    pub(super) fn shares(&self) -> [f64; 3] {
        let seconds = Bottleneck::TIMED.map(|bottleneck| {
            let phases =
                Phase::ALL.into_iter().filter(|&phase| Bottleneck::of(phase) == Some(bottleneck));
            phases.map(|phase| self.time(phase)).sum::<Duration>().as_secs_f64()
        });
        seconds.map(|it| ratio(it, seconds.iter().sum()))
    }

    /// The slowdown of each rank that has computed, if another has done a whole batch.
    ///
    /// A rank's time includes that of a batch which is not finished. So its own pace allows for
    /// one more batch, which also gives a pace to a worker that hangs in its first. The pace
    /// that it is held against errs the other way: a batch that may have begun before the span is
    /// not counted there, since little of its time may lie inside.
    pub(super) fn slowdowns(&self) -> BTreeMap<usize, f64> {
        let seconds = |work: &WorkTotals| work.computing().as_secs_f64();
        let pace = |work: &WorkTotals| {
            let whole = work.batches.saturating_sub(work.begun.into());
            (whole > 0).then(|| seconds(work) / whole as f64)
        };
        let busy = || self.ranks.iter().filter(|(_, work)| seconds(work) > 0.0);
        let mut paces: Vec<_> = busy().filter_map(|(_, work)| pace(work)).collect();
        paces.sort_by(f64::total_cmp);
        let slowdown = |work: &WorkTotals| {
            let own = pace(work).map(|own| paces.partition_point(|&it| it < own));
            let middle = paces.len().checked_sub(1 + usize::from(own.is_some()))? / 2;
            let median = paces[middle + usize::from(own.is_some_and(|at| at <= middle))];
            Some(seconds(work) / (work.batches as f64 + 1.0) / median)
        };
        busy().filter_map(|(&rank, work)| Some((rank, slowdown(work)?))).collect()
    }

    /// `None` if no worker has been busy, and memory is not short.
    pub(super) fn diagnose(&self) -> Option<Diagnosis> {
        let memory_pressure = self.pressure.map(|sum| sum / self.samples as f64);
        let [compute, communication, waiting] = self.shares();
        let (bottleneck, share, limits) = match memory_pressure {
            Some(pressure) if pressure >= PRESSURES[0] => {
                (Bottleneck::Memory, pressure, &PRESSURES[..])
            }
            _ if compute.is_nan() => return None,
            _ if communication.max(waiting) < OVERHEADS[0] => {
                (Bottleneck::Compute, compute, &[][..])
            }
            _ if waiting > communication => (Bottleneck::Synchronization, waiting, &OVERHEADS[..]),
            _ => (Bottleneck::Communication, communication, &OVERHEADS[..]),
        };
        let severities = [Severity::Info, Severity::Warning, Severity::Error, Severity::Critical];
        let severity = severities[limits.partition_point(|&limit| limit <= share)];
        let slowest = self.slowdowns().into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let straggler = slowest
            .filter(|&(_, slowdown)| slowdown >= STRAGGLING)
            .map(|(rank, slowdown)| Straggler { rank, slowdown });
        let times = Phase::ALL.map(|phase| self.time(phase));
        Some(Diagnosis { bottleneck, share, severity, times, memory_pressure, straggler })
    }
}

fn by_phase<S: Serializer>(times: &Times, serializer: S) -> Result<S::Ok, S::Error> {
    let seconds = times.map(|time| time.as_secs_f64());
    serializer.collect_map(Phase::ALL.map(phase_name).into_iter().zip(seconds))
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compute => "compute",
            Self::Memory => "memory",
            Self::Communication => "communication",
            Self::Synchronization => "synchronization",
        })
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bottleneck, share, severity, .. } = self;
        let whole = if *bottleneck == Bottleneck::Memory { "in use" } else { "of busy time" };
        write!(f, "bound by {bottleneck}: {:.0}% {whole}", 100.0 * share)?;
        if *severity > Severity::Info {
            write!(f, " ({severity})")?;
        }
        let mut times: Vec<_> = self.times().filter(|(_, time)| !time.is_zero()).collect();
        times.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        let total: Duration = times.iter().map(|(_, time)| time).sum();
        for (phase, time) in times {
            let (name, percent) = (phase_name(phase), 100.0 * time.div_duration_f64(total));
            write!(f, "\n  {name:<10} {:>9.2} s {percent:>5.1}%", time.as_secs_f64())?;
        }
        if let Some(Straggler { rank, slowdown }) = self.straggler {
            write!(f, "\nstraggler: rank {rank}, {slowdown:.1} times as slow as the others")?;
        }
        Ok(())
    }
}
