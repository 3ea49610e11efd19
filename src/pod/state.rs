//! Everything of a run that a checkpoint covers: capturing it, and going back to it.

use std::sync::Arc;

use super::cadence::Every;
use super::figures::Figures;
use super::gate::{Closure, Gate, Pass};
use super::pauses::{Pause, Pauses};
use super::record::{Capture, Metadata, PodRecord, check_key};
use super::tables::{Loaded, Tables};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::params::{Snapshot, Store, StoreBuilder};
use crate::shards::{Dealer, Limit};
use crate::sync::{self, Swap};

pub(super) struct RunState {
    pub(super) store: Store,
    pub(super) dealer: Arc<Dealer>,
    pub(super) tables: Tables,
    pub(super) figures: Figures,
    pub(super) metadata: Swap<Metadata>,
    /// `None` if there is no hook.
    pub(super) pauses: Option<Pauses>,
}

/// A checkpoint that is known to fit the run, as far as that can be told without the store's help.
pub(super) struct SavedRun<'a> {
    pub(super) capture: Capture,
    tables: Loaded<'a>,
}

impl RunState {
    /// To be read before the snapshot that it is given to `limit` with.
    #[inline]
    pub(super) fn pause(&self) -> Option<sync::Arc<Pause>> {
        self.pauses.as_ref().map(Pauses::current)
    }

    /// How far the run may go from `snapshot`.
    #[inline]
    pub(super) fn limit(&self, pause: Option<&Pause>, snapshot: &Snapshot) -> Limit {
        if self.tables.gate.as_ref().is_some_and(Gate::is_restoring) {
            return Limit::Closed;
        }
        self.pauses.as_ref().zip(pause).map_or(Limit::None, |(it, pause)| it.limit(pause, snapshot))
    }

    /// The limit that `limit` gives for `snapshot` whenever it is not `Closed`.
    pub(super) fn open_limit(&self, snapshot: &Snapshot) -> Limit {
        self.pauses.as_ref().map_or(Limit::None, |it| it.cadence.limit(it.next_boundary(snapshot)))
    }

    /// The first epoch that `snapshot` has not completed.
    pub(super) fn epoch(&self, snapshot: &Snapshot) -> u64 {
        self.dealer.plan.floor(snapshot.ledger()) / self.dealer.plan.per_epoch
    }

    /// Where the mean ends that the figures of batch `number`, computed on `basis`, belong to.
    pub(super) fn period(&self, number: u64, basis: &Snapshot) -> u64 {
        let per_epoch = self.dealer.plan.per_epoch;
        match &self.pauses {
            Some(pauses) if pauses.cadence.every != Every::Epoch => pauses.next_boundary(basis),
            _ => (number - number % per_epoch).saturating_add(per_epoch),
        }
    }

    /// Whether every batch is done, and the hook has run if it is due at the end.
    pub(super) fn is_finished(&self) -> bool {
        let (pause, snapshot, plan) = (self.pause(), self.store.snapshot(), &self.dealer.plan);
        plan.floor(snapshot.ledger()) == plan.total
            && self.limit(pause.as_deref(), &snapshot) != Limit::Closed
    }

    /// Why a run that begins here will change no weight, if that is so.
    pub(super) fn why_nothing_trains(&self) -> Option<String> {
        const AFRESH: &str = "to start afresh from these weights, build the store with \
                              `checkpoint::load(path)?.new_stage()` and use a new folder";
        let (store, snapshot, plan) = (&self.store, self.store.snapshot(), &self.dealer.plan);
        let trained = || snapshot.tensors().iter().filter(|tensor| !tensor.is_frozen());
        let stands_still = |id| store.effective_learning_rate(id).is_ok_and(|rate| rate == 0.0);
        // At step 0, a rate of zero is the start of a warm-up.
        let has_begun = store.global_step() > 0 && trained().next().is_some();
        let reason = if plan.floor(snapshot.ledger()) == plan.total {
            format!("all {} batches are done. Give more epochs", plan.total)
        } else if has_begun && trained().all(|tensor| stands_still(tensor.id())) {
            "the learning rate, with its schedule, has reached 0. Give another".into()
        } else {
            return None;
        };
        Some(format!("nothing will train: {reason}, or, {AFRESH}"))
    }

    pub(super) fn set_metadata(&self, key: String, value: String) -> Result<()> {
        check_key(&key)?;
        self.metadata.update(|metadata| {
            let mut metadata = metadata.clone();
            metadata.insert(key.clone(), value.clone());
            metadata
        });
        Ok(())
    }

    /// Keeps the tables as they are, and level with the ledger, until the result is dropped.
    pub(super) fn hold_tables(&self, closure: Closure) -> Result<Option<Pass<'_>>> {
        let Dealer { signal, rules, .. } = &*self.dealer;
        self.tables
            .gate
            .as_ref()
            .map(|it| it.close(closure, signal, rules.lease_timeout))
            .transpose()
    }

    /// The run as it is, or as it was before a call of the hook that has not returned.
    pub(super) fn capture(&self) -> Arc<Capture> {
        let Some(pauses) = &self.pauses else { return Arc::new(self.capture_live(false)) };
        loop {
            let pause = pauses.current();
            if let Some(before) = pause.call.as_ref().and_then(|call| call.before.clone()) {
                return before;
            }
            let mut capture = self.capture_live(false);
            let position = pauses.cadence.position(&self.dealer.plan, &capture.store.saved.ledger);
            capture.record.hook_due = pause.is_reached(position);
            if sync::Arc::ptr_eq(&pause, &pauses.current()) {
                return Arc::new(capture);
            }
        }
    }

    /// The run as it is, whatever the hook is doing.
    pub(super) fn capture_live(&self, hook_due: bool) -> Capture {
        // Read before the store, so that the counts never claim more than the weights hold.
        let workers = self.dealer.save(Ledger::new());
        let pinned = self.figures.pin();
        let (incarnation, store) = (self.store.snapshot().incarnation(), self.store.to_builder());
        let figures = pinned.sums(&store.saved.ledger, incarnation);
        let record = PodRecord { hook_due, tables: self.tables.rates(), figures };
        Capture { store, workers, record, metadata: Metadata::clone(&self.metadata.load()) }
    }

    /// The file's contents for `capture`. The tables are read when it is written.
    pub(super) fn checkpoint(&self, capture: &Capture) -> Checkpoint<'static> {
        self.tables.add_to(capture.checkpoint())
    }

    /// Refuses a checkpoint of other batches or tables. It changes nothing.
    pub(super) fn load(&self, mut checkpoint: Checkpoint<'_>) -> Result<SavedRun<'_>> {
        let capture = Capture::take(&mut checkpoint)?;
        self.dealer.plan.check(&capture.store.saved.ledger, &capture.workers)?;
        let tables = self.tables.load(&mut checkpoint, &capture.record.tables)?;
        Ok(SavedRun { capture, tables })
    }

    /// Goes back to `saved`, and keeps the live settings and metadata.
    pub(super) fn roll_back(&self, saved: &SavedRun<'_>) -> Result<()> {
        self.restore(saved, |store| self.store.restore(store))
    }

    /// Continues from `saved`, with its settings and its metadata unless the program gives others.
    /// Gives every difference between the settings, in words.
    pub(super) fn resume(&self, saved: &SavedRun<'_>) -> Result<Vec<String>> {
        let differences = self.restore(saved, |store| self.store.resume(store))?;
        let mut differences = Vec::from_iter(differences.iter().map(ToString::to_string));
        differences.extend(saved.tables.resume_settings()?);
        self.metadata.update(|given| {
            saved.capture.metadata.clone().into_iter().chain(given.clone()).collect()
        });
        Ok(differences)
    }

    /// Only `restore_store` can be refused once anything has changed, so it comes first.
    fn restore<T>(
        &self,
        SavedRun { capture, tables }: &SavedRun<'_>,
        restore_store: impl FnOnce(StoreBuilder) -> Result<T>,
    ) -> Result<T> {
        let _held = self.hold_tables(Closure::Restoring)?;
        let pinned = self.figures.pin();
        let result = restore_store(capture.store.clone())?;
        pinned.restore(&capture.record.figures);
        self.dealer.restore(&capture.workers);
        tables.restore();
        if let Some(pauses) = &self.pauses {
            pauses.restore(&self.store.snapshot(), capture.record.hook_due);
        }
        Ok(result)
    }
}
