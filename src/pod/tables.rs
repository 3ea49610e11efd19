//! A pod's embedding tables, and their part in its checkpoints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::gate::Gate;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::optim::check_rate;
use crate::params::{Embedding, EmbeddingError};

pub(super) struct Tables {
    /// Each with the rate that the program gave it.
    by_name: BTreeMap<String, (Embedding, f64)>,
    /// `None` if there are no tables.
    pub(super) gate: Option<Gate>,
}

/// A table's learning rates, as a checkpoint holds them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct TableRates {
    given: f64,
    current: f64,
}

/// Saved tables that are known to fit the pod's.
pub(super) struct Loaded<'a>(Vec<LoadedTable<'a>>);

struct LoadedTable<'a> {
    name: &'a str,
    live: &'a Embedding,
    saved: Embedding,
    rates: TableRates,
}

impl Tables {
    pub(super) fn new(tables: Vec<(String, Embedding)>) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for (name, table) in tables {
            let rate = table.learning_rate();
            if by_name.insert(name.clone(), (table, rate)).is_some() {
                return Err(Error::DuplicateName { what: "table", name });
            }
        }
        Ok(Self { gate: (!by_name.is_empty()).then(Gate::new), by_name })
    }

    pub(super) fn find(&self, name: &str) -> Result<&Embedding> {
        let unknown = || EmbeddingError::UnknownTable { name: name.into() }.into();
        self.by_name.get(name).map(|(table, _)| table).ok_or_else(unknown)
    }

    /// See [`Gate::is_settled`].
    #[inline]
    pub(super) fn are_settled(&self) -> bool {
        self.gate.as_ref().is_none_or(Gate::is_settled)
    }

    pub(super) fn rates(&self) -> BTreeMap<String, TableRates> {
        let rates = |&(ref table, given): &(Embedding, f64)| TableRates {
            given,
            current: table.learning_rate(),
        };
        self.by_name.iter().map(|(name, table)| (name.clone(), rates(table))).collect()
    }

    pub(super) fn add_to<'a>(&self, checkpoint: Checkpoint<'a>) -> Checkpoint<'a> {
        self.by_name.iter().fold(checkpoint, |it, (name, (table, _))| it.embedding(name, table))
    }

    /// Takes the tables out of `checkpoint`, which has those in `rates`. It changes no table.
    pub(super) fn load(
        &self,
        checkpoint: &mut Checkpoint<'_>,
        rates: &BTreeMap<String, TableRates>,
    ) -> Result<Loaded<'_>> {
        // Going on without a saved table would rotate it away.
        rates.keys().try_for_each(|name| self.find(name).map(drop))?;
        let mut loaded = Vec::new();
        for (name, (live, _)) in &self.by_name {
            let saved = checkpoint.take_embedding(name)?;
            let [was, is] = [&saved, live].map(|it| {
                format!("{} rows of {} with {}", it.rows(), it.width(), it.optimizer().family())
            });
            if was != is {
                let problem = format!("the table was saved as {was}, and the pod's has {is}");
                return Err(Error::RestoreMismatch { tensor: name.clone(), problem });
            }
            let rate = saved.learning_rate();
            let rates =
                rates.get(name).copied().unwrap_or(TableRates { given: rate, current: rate });
            check_rate(rates.current)?;
            loaded.push(LoadedTable { name, live, saved, rates });
        }
        Ok(Loaded(loaded))
    }
}

impl Loaded<'_> {
    /// Copies the saved rows into the pod's tables, and leaves their settings.
    pub(super) fn restore(&self) {
        self.0.iter().for_each(|table| table.live.copy_from(&table.saved));
    }

    /// Continues with each saved rate, unless the program now gives another than it did. Gives
    /// every difference, in words.
    pub(super) fn resume_settings(&self) -> Result<Vec<String>> {
        let mut differences = Vec::new();
        for &LoadedTable { name, live, ref saved, rates: TableRates { given, current } } in &self.0
        {
            let now = live.learning_rate();
            if now != current && now == given {
                live.set_learning_rate(current)?;
                differences.push(format!(
                    "the learning rate of table {name:?} continues at {current}, as it was changed \
                     while training, and not at the {now} given"
                ));
            } else if now != current {
                differences.push(format!(
                    "the learning rate of table {name:?} is the {now} now given, and not the saved \
                     {current}"
                ));
            }
            let [was, is] = [saved, live].map(|it| it.optimizer().rule);
            if was != is {
                differences.push(format!(
                    "the rule of table {name:?} is the {is:?} now given, and not the saved {was:?}"
                ));
            }
        }
        Ok(differences)
    }
}
