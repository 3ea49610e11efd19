//! The columns of a node, and the protocol between heartbeats and sweeps.
//!
//! Three words decide a status:
//!
//! - The **beat** word is `time << 2 | MARKED | RETIRED`. A sweep that finds a node overdue first
//!   sets `MARKED`, by a compare-and-swap against the very beat that it judged, and a newer
//!   heartbeat clears it. So of a racing heartbeat and sweep one comes first, and either way the
//!   node ends up alive.
//! - The **verdict** word is `commit << 2 | state`, written from the journal. A `Silent` verdict
//!   counts as failed only while the beat is marked.
//! - The **tally** word is derived from those two and the memory in use, in a form that a scan
//!   can simply add up. Whoever changes one of its inputs refreshes it.
//!
//! Metrics are relaxed: each stands alone and publishes nothing.

use super::event::NodeStatus;
use super::histogram::Histogram;
use super::judge::NodeState;
use super::latency::LatencyCell;
use super::settings::Settings;
use super::spec::NodeSpec;
use super::tally;
use crate::clock::{Time, nanos};
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, Average};
use crate::table::{Cell, Cells, Row, RowSlot, Table, Value};

const RETIRED: u64 = 1;
const MARKED: u64 = 2;

/// A reading of the beat word.
#[derive(Clone, Copy)]
pub(super) struct Beat(u64);

impl Beat {
    /// Saturates, some 146 years in.
    #[inline]
    fn at(time: Time) -> Self {
        Self(time.pack().min(u64::MAX >> 2) << 2)
    }

    #[inline]
    pub(super) fn time(self) -> Time {
        Time::from_nanos(self.0 >> 2)
    }

    #[inline]
    pub(super) fn marked(self) -> bool {
        self.0 & MARKED != 0
    }

    #[inline]
    pub(super) fn retired(self) -> bool {
        self.0 & RETIRED != 0
    }
}

/// What a sample needs of the cluster's settings: the smoothing, negated if there are quantiles or
/// intervals to keep as well.
#[derive(Clone, Copy)]
pub(super) struct SampleMode(f64);

impl SampleMode {
    fn of(Settings { smoothing, phi, quantiles, .. }: &Settings) -> Self {
        Self(if phi.is_some() || *quantiles { -smoothing } else { *smoothing })
    }

    #[inline]
    pub(super) fn is_plain(self) -> bool {
        self.0.is_sign_positive()
    }

    #[inline]
    pub(super) fn smoothing(self) -> f64 {
        self.0.abs()
    }
}

/// All that a heartbeat with a latency touches, on one cache line that no other node shares.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Pulse {
    beat: AtomicU64,
    pub(super) latency: LatencyCell,
    pub(super) delivery: Average,
    /// See `phi::Intervals`.
    pub(super) intervals: AtomicU64,
    mode: AtomicU64,
}

impl Cell for Pulse {
    fn reset(&self) {
        [&self.beat, &self.intervals, &self.mode].into_iter().for_each(Cell::reset);
        self.latency.reset();
        self.delivery.reset();
    }
}

impl Pulse {
    #[inline]
    pub(super) fn beat(&self) -> Beat {
        // Relaxed: a reader that needs a mark has acquired the verdict that followed it.
        Beat(self.beat.load(Relaxed))
    }

    #[inline]
    pub(super) fn mode(&self) -> SampleMode {
        // Relaxed: the mode never changes once the row is published.
        SampleMode(f64::from_bits(self.mode.load(Relaxed)))
    }

    /// One try at [`advance`](Self::advance), which fails also if the beat is marked.
    #[inline]
    pub(super) fn try_advance(&self, time: Time) -> bool {
        // Relaxed: as in `advance`.
        let (old, new) = (self.beat.load(Relaxed), Beat::at(time).0);
        // The rotation puts either flag above every time, so a flagged beat fails the comparison.
        old.rotate_right(2) < new >> 2
            && self.beat.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    /// Moves the beat forward to `time`. Gives the beat that it replaced, or as an error the one
    /// that stays, because it is no older or is retired.
    #[inline]
    pub(super) fn advance(&self, time: Time) -> Result<Beat, Beat> {
        let new = Beat::at(time).0;
        // Relaxed: the order of writes to this one word is the whole protocol.
        let advance = |old| (old & RETIRED == 0 && old < new).then_some(new);
        self.beat.fetch_update(Relaxed, Relaxed, advance).map(Beat).map_err(Beat)
    }
}

/// The columns. All but `pulse` are dense: they are scanned, or written less often than a beat.
pub(super) struct Health {
    pub(super) pulse: Cells<Pulse>,
    verdict: Cells<AtomicU64>,
    pub(super) tally: Cells<AtomicU64>,
    /// The time of the last sample that was no heartbeat.
    pub(super) updated: Cells<AtomicU64>,
    pub(super) throughput: Cells<Average>,
    pub(super) gpu_used: Cells<AtomicU64>,
    /// The start in the high half, the end in the low one.
    pub(super) layers: Cells<AtomicU64>,
    pub(super) histogram: Option<Cells<Histogram>>,
    // Copies from the spec, so that scans need not visit it.
    pub(super) gpu_total: Cells<AtomicU64>,
    pub(super) system_total: Cells<AtomicU64>,
    /// In nanoseconds; zero if the node has none of its own.
    pub(super) timeout: Cells<AtomicU64>,
}

impl Health {
    pub(super) fn new(table: &Table<NodeSpec>, quantiles: bool) -> Self {
        Self {
            pulse: table.add_cells(),
            verdict: table.add_cells(),
            tally: table.add_cells(),
            updated: table.add_cells(),
            throughput: table.add_cells(),
            gpu_used: table.add_cells(),
            layers: table.add_cells(),
            histogram: quantiles.then(|| table.add_cells()),
            gpu_total: table.add_cells(),
            system_total: table.add_cells(),
            timeout: table.add_cells(),
        }
    }

    /// Fills the cells of a draft. Relaxed: the swap that adds the row publishes them.
    pub(super) fn start(&self, draft: &Row<NodeSpec>, settings: &Settings) {
        let (slot, spec) = (draft.slot(), draft.data());
        self.pulse.at(slot).beat.store(Beat::at(settings.clock.now()).0, Relaxed);
        self.pulse.at(slot).mode.store(SampleMode::of(settings).0.to_bits(), Relaxed);
        self.tally.at(slot).store(tally::pack(NodeStatus::Active, spec.gpu_memory_bytes), Relaxed);
        self.gpu_total.at(slot).store(spec.gpu_memory_bytes, Relaxed);
        self.system_total.at(slot).store(spec.system_memory_bytes, Relaxed);
        self.timeout.at(slot).store(spec.heartbeat_timeout.map_or(0, nanos), Relaxed);
    }

    /// Makes the node's handles refuse samples.
    pub(super) fn retire(&self, slot: RowSlot) {
        // Relaxed: advice only. A write that misses it lands in a row that no new roster names.
        self.pulse.at(slot).beat.fetch_or(RETIRED, Relaxed);
    }

    #[inline]
    pub(super) fn state(&self, slot: RowSlot) -> NodeState {
        // Acquire: pairs with `apply`, so the mark behind a `Silent` verdict is seen.
        NodeState::unpack(self.verdict.at(slot).load(Acquire))
    }

    /// Marks the node as silent, unless it has beaten or left since `judged` was read.
    pub(super) fn mark(&self, slot: RowSlot, judged: Beat) -> bool {
        let (beat, marked) = (&self.pulse.at(slot).beat, judged.0 | MARKED);
        // Relaxed: the refresh, the commit and the verdict that follow publish it.
        let found = beat.compare_exchange(judged.0, marked, Relaxed, Relaxed);
        if found.is_ok() {
            // Another sweep's `Silent` verdict may be there by now, and then this mark fails the
            // node with no commit of its own.
            self.refresh(slot);
        }
        found.is_ok() || found == Err(marked)
    }

    /// Stores the verdict of journal commit number `commit`, unless a later one is there.
    pub(super) fn apply(&self, slot: RowSlot, commit: u64, state: NodeState) {
        // Release: pairs with `state`.
        self.verdict.at(slot).fetch_max(commit << 2 | state as u64, Release);
        self.refresh(slot);
    }

    #[inline]
    pub(super) fn status(&self, slot: RowSlot) -> NodeStatus {
        match self.state(slot) {
            NodeState::Silent if !self.pulse.at(slot).beat().marked() => NodeStatus::Active,
            state => state.status(),
        }
    }

    pub(super) fn gpu_free(&self, slot: RowSlot) -> u64 {
        self.gpu_total.at(slot).load(Relaxed) - self.gpu_used.at(slot).load(Relaxed)
    }

    /// Brings the tally up to date with its inputs.
    pub(super) fn refresh(&self, slot: RowSlot) {
        let derive = || tally::pack(self.status(slot), self.gpu_free(slot));
        let word = self.tally.at(slot);
        loop {
            // AcqRel: pairs with the same step of other refreshers. The last of them so sees
            // every input that the others changed, and checks its word against them below.
            // The closure never declines.
            let mut written = 0;
            let _ = word.fetch_update(AcqRel, Acquire, |_| {
                written = derive();
                Some(written)
            });
            if derive() == written {
                return;
            }
        }
    }
}
