//! Cluster-wide counts and sums, from the live columns. Loads are relaxed: each word stands alone.

use super::event::NodeStatus;
use super::health::Health;
use super::spec::NodeSpec;
use super::tally::{DEGRADED, FAILED, GROUP, read};
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;
use crate::table::Roster;

/// What a cluster has to offer. Each node counts once, with a status and memory that agree.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Census {
    /// The number of active nodes.
    pub active: usize,
    /// The number of degraded nodes.
    pub degraded: usize,
    /// The number of failed nodes.
    pub failed: usize,
    /// The GPU memory that is not in use, on nodes that have not failed. It saturates.
    pub gpu_available_bytes: u64,
}

impl Census {
    /// The number of nodes.
    pub fn total(&self) -> usize {
        self.active + self.degraded + self.failed
    }

    pub(super) fn of(roster: &Roster<NodeSpec>, health: &Health) -> Self {
        let mut census = Self::default();
        roster.runs(&health.tally).for_each(|run| {
            // A whole block is the usual case, and with its length known the loops unroll.
            match <&[_; 64]>::try_from(run) {
                Ok(block) => census.add(block.chunks_exact(GROUP)),
                Err(_) => census.add(run.chunks(GROUP)),
            }
        });
        Self { active: roster.len() - census.degraded - census.failed, ..census }
    }

    #[inline(always)]
    fn add<'a>(&mut self, groups: impl Iterator<Item = &'a [AtomicU64]>) {
        // Each of these sums holds one field and those above it, which are subtracted at the end.
        let (mut all, mut counts, mut failed) = (0_u64, 0, 0);
        for group in groups {
            let sum: u64 = group.iter().map(|word| word.load(Relaxed)).sum();
            all = all.wrapping_add(sum);
            counts += sum >> DEGRADED;
            failed += sum >> FAILED;
        }
        let bytes = all.wrapping_sub(counts << DEGRADED);
        self.gpu_available_bytes = self.gpu_available_bytes.saturating_add(bytes);
        self.degraded += (counts - (failed << (FAILED - DEGRADED))) as usize;
        self.failed += failed as usize;
    }
}

/// The memory of a cluster. The sums saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ClusterMemory {
    /// The GPU memory of all nodes.
    pub gpu_total_bytes: u64,
    /// The GPU memory that is not in use, on nodes that have not failed.
    pub gpu_available_bytes: u64,
    /// The main memory of all nodes.
    pub system_total_bytes: u64,
    /// The main memory of nodes that have not failed.
    pub system_available_bytes: u64,
}

impl ClusterMemory {
    pub(super) fn of(roster: &Roster<NodeSpec>, health: &Health) -> Self {
        let mut sums = [0_u128; 4];
        let totals = roster.runs(&health.gpu_total).zip(roster.runs(&health.system_total));
        for (tallies, (gpus, systems)) in roster.runs(&health.tally).zip(totals) {
            for (tally, (gpu, system)) in tallies.iter().zip(gpus.iter().zip(systems)) {
                let ((status, free), system) = (read(tally), system.load(Relaxed));
                let usable = if status == NodeStatus::Failed { 0 } else { system };
                for (sum, bytes) in sums.iter_mut().zip([gpu.load(Relaxed), free, system, usable]) {
                    *sum += u128::from(bytes);
                }
            }
        }
        let [gpu_total_bytes, gpu_available_bytes, system_total_bytes, system_available_bytes] =
            sums.map(|sum| u64::try_from(sum).unwrap_or(u64::MAX));
        Self { gpu_total_bytes, gpu_available_bytes, system_total_bytes, system_available_bytes }
    }
}
