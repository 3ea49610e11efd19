//! What a run saves, and its text.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::ShardsError;
use crate::error::{Error, Result};
use crate::ledger::Ledger;

/// Every rank is below this.
pub(crate) const MAX_WORKERS: usize = 1024;

const FIRST_LINE: &str = "paceline shards 1";
const LAST_LINE: &str = "end";

/// Which batches are done, with each worker's counts and [own state](super::Worker::set_state).
///
/// It prints as a short text that parses back, to keep in a file or in a checkpoint's metadata.
/// A bare [`Ledger`] converts into one.
///
/// ```
/// use paceline::shards::{Progress, Shards};
///
/// let shards = Shards::builder(100).workers(4).build()?;
/// shards.join(3)?.take()?.unwrap().commit()?;
/// let saved = shards.progress().to_string();
///
/// let resumed = Shards::builder(100).workers(2).resume(&saved.parse::<Progress>()?)?;
/// assert_eq!(resumed.batches_done(), 1);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// What the batches are, in words, for the error that refuses other ones.
    pub(super) plan: Option<String>,
    pub(super) ledger: Ledger,
    pub(super) workers: BTreeMap<usize, RankEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct RankEntry {
    pub(super) samples: u64,
    pub(super) batches: u64,
    pub(super) state: Vec<u8>,
}

impl Progress {
    /// The keys of the batches that are done.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The state of the worker that had `rank`, also if the resumed run has no such worker.
    pub fn state(&self, rank: usize) -> Option<&[u8]> {
        self.workers.get(&rank).map(|entry| &entry.state[..])
    }

    fn read_line(&mut self, line: &str) -> Option<()> {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["of", _, ..] => self.plan.replace(line[3..].into()).is_none().then_some(()),
            ["done", source, first, last] => {
                let numbers = first.parse().ok()?..=last.parse().ok()?;
                let source = source.parse().ok()?;
                (!numbers.is_empty()).then(|| self.ledger.insert(source, numbers))
            }
            ["worker", rank, samples, batches, state] => {
                let rank = rank.parse().ok().filter(|&rank| rank < MAX_WORKERS)?;
                let (samples, batches) = (samples.parse().ok()?, batches.parse().ok()?);
                let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|it| it as u8);
                let pairs = state.strip_prefix('x')?.as_bytes().chunks(2);
                let state = pairs.map(|pair| Some(digit(&pair[0])? << 4 | digit(pair.get(1)?)?));
                let entry = RankEntry { samples, batches, state: state.collect::<Option<_>>()? };
                self.workers.insert(rank, entry).is_none().then_some(())
            }
            _ => None,
        }
    }
}

impl From<Ledger> for Progress {
    fn from(ledger: Ledger) -> Self {
        Self { ledger, ..Self::default() }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{FIRST_LINE}")?;
        self.plan.iter().try_for_each(|plan| writeln!(f, "of {plan}"))?;
        for source in self.ledger.sources() {
            for run in self.ledger.runs(source) {
                writeln!(f, "done {source} {} {}", run.start(), run.end())?;
            }
        }
        for (rank, RankEntry { samples, batches, state }) in &self.workers {
            write!(f, "worker {rank} {samples} {batches} x")?;
            state.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
            writeln!(f)?;
        }
        writeln!(f, "{LAST_LINE}")
    }
}

impl FromStr for Progress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut progress, mut ended, mut lines) = (Self::default(), false, 0);
        for line in text.trim_end().lines() {
            lines += 1;
            let valid = match line {
                _ if lines == 1 => line == FIRST_LINE,
                _ if ended => false,
                LAST_LINE => !std::mem::replace(&mut ended, true),
                _ => progress.read_line(line).is_some(),
            };
            if !valid {
                return Err(ShardsError::Malformed { line: lines }.into());
            }
        }
        if ended { Ok(progress) } else { Err(ShardsError::Malformed { line: lines + 1 }.into()) }
    }
}
