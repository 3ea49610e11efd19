//! The means of the figures that commits report.
//!
//! A batch's figures are listed as pending before its push, and count once the ledger has the
//! batch. Whoever next changes or reads the list adds those to the sums, in the order listed. So
//! each batch counts once, a worker that freezes after its push loses nothing, and in `sync` the
//! order of the additions is that of the slots. While a save or a rollback has the list pinned,
//! nothing moves from it to the sums, which therefore hold no batch that the saved ledger lacks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Result, require};
use crate::ledger::Ledger;
use crate::params::Store;
use crate::sync::Swap;

const MAX_NAMES: usize = 64;
const MAX_NAME_BYTES: usize = 128;
/// The weight of the newest batch in a recent mean.
const SMOOTHING: f64 = 0.05;

/// The means of one [figure](super::Update::figure), over the batches that counted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figure {
    /// Its name.
    pub name: String,
    /// Its mean over the latest epoch in which it was reported, weighted by sample count. With a
    /// hook every n steps, the mean is over the latest n steps instead.
    pub mean: f64,
    /// The samples in that mean so far.
    pub samples: u64,
    /// Its moving average over about the last 20 batches.
    pub recent: f64,
}

/// One figure's running sums. A checkpoint holds them in this form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FigureSums {
    name: String,
    /// Where in the run the batches of `total` end.
    period: u64,
    /// The bits of an `f64`, as is `recent`: JSON has no infinity.
    total: u64,
    samples: u64,
    recent: u64,
    batches: u64,
}

/// One batch's figures.
pub(super) struct BatchFigures {
    pub(super) key: (u64, u64),
    pub(super) incarnation: u64,
    pub(super) period: u64,
    pub(super) samples: usize,
    pub(super) values: Vec<(Arc<str>, f64)>,
}

#[derive(Clone, Default)]
struct Book {
    /// By name.
    sums: Vec<FigureSums>,
    pending: Vec<Arc<BatchFigures>>,
    pins: usize,
}

pub(super) struct Figures {
    names: Swap<Vec<Arc<str>>>,
    book: Swap<Book>,
}

/// Keeps pending reports out of the sums until it is dropped.
pub(super) struct PinnedFigures<'a>(&'a Figures);

impl Figures {
    pub(super) fn new() -> Self {
        Self { names: Swap::new(Vec::new()), book: Swap::new(Book::default()) }
    }

    /// The shared copy of `name`, made on its first use.
    pub(super) fn register(&self, name: &str) -> Result<Arc<str>> {
        let find = |names: &[Arc<str>]| names.iter().find(|it| ***it == *name).cloned();
        loop {
            let names = self.names.load();
            if let Some(name) = find(&names) {
                return Ok(name);
            }
            let len = name.len();
            let valid = (1..=MAX_NAME_BYTES).contains(&len);
            require(valid, "the length of a figure's name", len, "from 1 to 128 bytes")?;
            require(names.len() < MAX_NAMES, "figure", name, "one of at most 64 names")?;
            let next = names.iter().cloned().chain([name.into()]).collect();
            self.names.compare_and_swap(&names, crate::sync::Arc::new(next));
        }
    }

    /// Lists `reports`, whose batches are about to be pushed to `store`.
    pub(super) fn announce(&self, reports: &[Arc<BatchFigures>], store: &Store) {
        self.amend(|book| {
            // Read after the book, so it has every batch that is in the sums.
            let now = store.snapshot();
            if book.pins == 0 {
                book.settle(now.ledger(), now.incarnation());
            }
            book.pending
                .extend(reports.iter().filter(|it| !now.ledger().contains(it.key)).cloned());
        });
    }

    /// Takes back the reports of a push that did not go through.
    pub(super) fn withdraw(&self, reports: &[Arc<BatchFigures>]) {
        self.amend(|book| {
            book.pending.retain(|it| !reports.iter().any(|own| Arc::ptr_eq(it, own)))
        });
    }

    pub(super) fn read(&self, store: &Store) -> Vec<Figure> {
        let (mut book, now) = (Book::clone(&self.book.load()), store.snapshot());
        book.settle(now.ledger(), now.incarnation());
        let figure = |FigureSums { name, total, samples, recent, .. }| Figure {
            name,
            mean: f64::from_bits(total) / samples as f64,
            samples,
            recent: f64::from_bits(recent),
        };
        book.sums.into_iter().map(figure).collect()
    }

    pub(super) fn pin(&self) -> PinnedFigures<'_> {
        self.amend(|book| book.pins += 1);
        PinnedFigures(self)
    }

    fn amend(&self, change: impl Fn(&mut Book)) {
        self.book.update(|book| {
            let mut book = book.clone();
            change(&mut book);
            book
        });
    }
}

impl PinnedFigures<'_> {
    /// The sums that go with `ledger`, which was read after the pin was made.
    pub(super) fn sums(&self, ledger: &Ledger, incarnation: u64) -> Vec<FigureSums> {
        let mut book = Book::clone(&self.0.book.load());
        book.settle(ledger, incarnation);
        book.sums
    }

    /// Goes back to `sums`, once the store has gone back to the ledger that they go with.
    pub(super) fn restore(&self, sums: &[FigureSums]) {
        self.0.amend(|book| book.sums = sums.to_vec());
    }
}

impl Drop for PinnedFigures<'_> {
    fn drop(&mut self) {
        self.0.amend(|book| book.pins -= 1);
    }
}

impl Book {
    /// Adds the first report of each batch that is done to the sums, and drops those that can no
    /// longer count.
    fn settle(&mut self, ledger: &Ledger, incarnation: u64) {
        let Self { sums, pending, .. } = self;
        pending.retain(|report| report.incarnation == incarnation);
        let mut counted = std::collections::BTreeSet::new();
        for report in pending.extract_if(.., |report| ledger.contains(report.key)) {
            if counted.insert(report.key) {
                report.values.iter().for_each(|(name, value)| add(sums, name, *value, &report));
            }
        }
    }
}

fn add(sums: &mut Vec<FigureSums>, name: &str, value: f64, report: &BatchFigures) {
    let at = sums.binary_search_by(|sum| sum.name.as_str().cmp(name)).unwrap_or_else(|at| {
        let name = name.into();
        sums.insert(
            at,
            FigureSums { name, period: 0, total: 0, samples: 0, recent: 0, batches: 0 },
        );
        at
    });
    let sum = &mut sums[at];
    if report.period > sum.period {
        (sum.period, sum.total, sum.samples) = (report.period, 0, 0);
    }
    // A straggler belongs to a mean that is no longer shown.
    if report.period == sum.period {
        sum.total = (f64::from_bits(sum.total) + value * report.samples as f64).to_bits();
        sum.samples = sum.samples.saturating_add(report.samples as u64);
    }
    sum.batches = sum.batches.saturating_add(1);
    let (recent, weight) =
        (f64::from_bits(sum.recent), SMOOTHING.max((sum.batches as f64).recip()));
    sum.recent = (recent + (value * weight - recent * weight)).to_bits();
}
