//! Links as rows of a table: their status, and what has been measured on them.
//!
//! Every access is relaxed. A measurement stands alone, and a new status is followed by a new
//! epoch, whose swap publishes it.

use std::time::Duration;

use crate::clock::{Time, nanos};
use crate::error::{Error, Result};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, Average, CachePadded};
use crate::table::{Cell, Cells, Row, Table};

/// The weight of a new latency in the average.
const ALPHA: f64 = 0.1;
/// The least time over which a bandwidth is taken, once the link is that old.
const WINDOW: Duration = Duration::from_secs(1);

/// Whether a link carries data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkStatus {
    /// It does.
    Active,
    /// It does, but the mailbox at its end is full at some priority.
    Congested,
    /// It was marked as failed, or the member at one end has gone.
    Failed,
    /// It was taken out of use on purpose.
    Maintenance,
}

/// A reading of one direction of a link. Messages and collectives both count, on receipt.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// The sender's rank.
    pub from: usize,
    /// The receiver's rank.
    pub to: usize,
    /// Whether it carries data.
    pub status: LinkStatus,
    /// The messages, and pieces of collectives, that it has carried.
    pub transfers: u64,
    /// Their total size.
    pub bytes: u64,
    /// The moving average (α 0.1) of the time from sending to receipt, once there has been one.
    pub latency: Option<Duration>,
    /// The bandwidth in use, over about the last second.
    pub bytes_per_second: f64,
}

/// A link's measurements, written by its receiver.
#[derive(Default)]
struct Meter {
    transfers: AtomicU64,
    bytes: AtomicU64,
    /// In nanoseconds.
    latency: Average,
    /// When the open window began, in nanoseconds plus one, or 0 before the first transfer.
    opened: AtomicU64,
    /// `bytes` at that time.
    bytes_before: AtomicU64,
    /// Bytes a second in the last closed window.
    rate: Average,
}

impl Cell for CachePadded<Meter> {
    fn reset(&self) {
        for word in [&self.transfers, &self.bytes, &self.opened, &self.bytes_before] {
            word.reset();
        }
        self.latency.clear();
        self.rate.clear();
    }
}

/// The time from a window's opening to `now`, unless none is open.
fn age(opened: u64, now: Time) -> Option<Duration> {
    opened.checked_sub(1).map(|opened| now.since(Time::from_nanos(opened)))
}

impl Meter {
    fn record(&self, bytes: u64, sent: Time, now: Time) {
        self.transfers.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
        self.latency.add(nanos(now.since(sent)) as f64, ALPHA);
        let reopen = |opened| {
            let at = age(opened, now).map_or(Some(sent), |age| (age >= WINDOW).then_some(now))?;
            Some(nanos(at.since(Time::default())).saturating_add(1))
        };
        let closed = self.opened.fetch_update(Relaxed, Relaxed, reopen).ok();
        if let Some(age) = closed.and_then(|opened| age(opened, now)) {
            let total = self.bytes.load(Relaxed);
            let carried = total.saturating_sub(self.bytes_before.swap(total, Relaxed));
            self.rate.add(carried as f64 / age.as_secs_f64(), 1.0);
        }
    }

    /// The last closed window's, unless there is none or the open one is overdue, as when idle.
    fn bytes_per_second(&self, now: Time) -> f64 {
        let age = age(self.opened.load(Relaxed), now).unwrap_or_default();
        let carried = self.bytes.load(Relaxed).saturating_sub(self.bytes_before.load(Relaxed));
        match self.rate.get() {
            Some(rate) if age < WINDOW => rate,
            _ if age.is_zero() => 0.0,
            _ => carried as f64 / age.as_secs_f64(),
        }
    }
}

/// A link's row. Its data is the sender's rank and the receiver's.
pub(super) type LinkRow = Row<(usize, usize)>;

/// The table of a group's links.
#[derive(Debug)]
pub(super) struct LinkTable {
    table: Table<(usize, usize)>,
    /// An index into `SETTABLE`. A pair's is in the row that leaves its lower rank.
    statuses: Cells<AtomicU64>,
    meters: Cells<CachePadded<Meter>>,
}

const SETTABLE: [LinkStatus; 3] = [LinkStatus::Active, LinkStatus::Failed, LinkStatus::Maintenance];

impl LinkTable {
    pub(super) fn new() -> Self {
        let table = Table::new();
        Self { statuses: table.add_cells(), meters: table.add_cells(), table }
    }

    /// The link's row, added at its first use.
    pub(super) fn row(&self, from: usize, to: usize) -> Result<LinkRow> {
        let name = format!("{from}>{to}");
        match self.table.find(&name) {
            Some(row) => Ok(row),
            // Rows are never removed, so a racing thread's is there to find.
            None => {
                self.table.insert(&name, (from, to)).or_else(|e| self.table.find(&name).ok_or(e))
            }
        }
    }

    pub(super) fn status(&self, upward: &LinkRow) -> LinkStatus {
        SETTABLE[self.statuses.at(upward.slot()).load(Relaxed) as usize]
    }

    pub(super) fn set_status(&self, upward: &LinkRow, status: LinkStatus) -> Result<()> {
        let index = SETTABLE.iter().position(|it| *it == status);
        let expected = "Active, Failed or Maintenance: congestion is measured";
        let index = index.ok_or_else(|| Error::setting("link status", status, expected))?;
        self.statuses.at(upward.slot()).store(index as u64, Relaxed);
        Ok(())
    }

    /// Counts a transfer that has just been received.
    pub(super) fn record(&self, row: &LinkRow, bytes: usize, sent: Time, now: Time) {
        self.meters.at(row.slot()).record(bytes as u64, sent, now);
    }

    pub(super) fn read(&self, row: &LinkRow, status: LinkStatus, now: Time) -> Link {
        let (&(from, to), meter) = (row.data(), self.meters.at(row.slot()));
        Link {
            from,
            to,
            status,
            transfers: meter.transfers.load(Relaxed),
            bytes: meter.bytes.load(Relaxed),
            latency: meter.latency.get().map(|it| Duration::from_nanos(it.round() as u64)),
            bytes_per_second: meter.bytes_per_second(now),
        }
    }
}
