//! The push builder: what a push carries, and what comes of it.

use std::fmt;
use std::sync::Arc as StdArc;

use super::conditions::Conditions;
use super::counters::WorkerCounters;
use super::layout::{TensorInfo, TensorKey};
use super::root::{Model, Root};
use super::snapshot::Snapshot;
use super::store::Store;
use crate::error::{Error, Result, require, require_len};
use crate::ledger::Ledger;
use crate::optim::check_scale;
use crate::simd::Values;

/// One atomic change to a store, from [`Store::prepare`] or
/// [`Worker::prepare`](super::Worker::prepare). Nothing happens until [`commit`](Self::commit),
/// which also reports the first mistake in what was given.
///
/// ```
/// use paceline::optim::Sgd;
/// use paceline::params::{Outcome, Store};
///
/// let store = Store::builder()
///     .tensor("w", [1], [0.0])
///     .tensor("running_mean", [1], [0.0])
///     .freeze(["running_mean"])
///     .optimizer(Sgd::new(1.0))
///     .build()?;
/// let snapshot = store.snapshot();
/// let push = || {
///     store
///         .prepare()
///         .weighted(3.0, [("w", &[8.0])]) // three samples
///         .weighted(1.0, [("w", &[40.0])]) // and one more
///         .scale(1.0 / 8.0) // undoes a loss scale of 8
///         .assign([("running_mean", &[0.5])])
///         .computed_on(&snapshot)
///         .max_staleness(4)
///         .keys([(0, 17)]) // batch 17 of epoch 0
///         .commit()
/// };
/// assert!(matches!(push()?, Outcome::Applied(_)));
/// assert!(matches!(push()?, Outcome::Duplicate));
/// assert_eq!(store.snapshot().get("w")?, [-2.0]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[must_use = "a push does nothing until it is committed"]
pub struct Push<'a> {
    pub(super) store: &'a Store,
    pub(super) model: StdArc<Model>,
    pub(super) entries: Vec<PushEntry<'a>>,
    /// By tensor index.
    pub(super) edits: Vec<(usize, Edit<'a>)>,
    /// The number of gradient sets, and the sum of their weights.
    sets: usize,
    pub(super) total_weight: f64,
    pub(super) scale: f64,
    pub(super) conditions: Conditions,
    pub(super) worker: Option<&'a WorkerCounters>,
    pub(super) mistake: Option<Error>,
}

/// Values for one tensor.
#[derive(Clone, Copy)]
pub(super) struct PushEntry<'a> {
    pub(super) tensor: usize,
    /// Which set of gradients they belong to, or none for an assignment.
    pub(super) set: Option<usize>,
    pub(super) weight: f64,
    pub(super) values: Values<'a>,
}

/// What a push does to the bytes of one tensor.
#[derive(Clone, Copy)]
pub(super) enum Edit<'a> {
    Bytes(&'a [u8]),
    /// Wide enough for the sum of any number of `i64`.
    Increment(i128),
}

impl Store {
    /// Begins a push that can carry several gradients, assignments, a scale, keys and more.
    #[inline]
    pub fn prepare(&self) -> Push<'_> {
        Push::new(self)
    }
}

impl<'a> Push<'a> {
    #[inline]
    fn new(store: &'a Store) -> Self {
        Self {
            store,
            model: store.0.root.load().model.clone(),
            entries: Vec::new(),
            edits: Vec::new(),
            sets: 0,
            total_weight: 0.0,
            scale: 1.0,
            conditions: Conditions::default(),
            worker: None,
            mistake: None,
        }
    }

    /// Adds a set of gradients, for any subset of the tensors, with weight 1.
    pub fn gradients<K: TensorKey, V: Into<Values<'a>>>(
        self,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        self.weighted(1.0, gradients)
    }

    /// Adds a set of gradients with a weight, such as its number of samples. The push takes one
    /// step on the weighted mean of its sets, summed in the order given. A tensor that only some
    /// sets name counts as zero in the others.
    pub fn weighted<K: TensorKey, V: Into<Values<'a>>>(
        mut self,
        weight: f64,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let result = self.add_set(weight, gradients);
        self.note(result)
    }

    /// Sets tensors to these values, leaving their moments and step counts as they are. Frozen
    /// tensors, such as batch-norm statistics, can be assigned to. The values must be finite:
    /// [`assign_bytes`](Self::assign_bytes) takes those of a mask.
    pub fn assign<K: TensorKey, V: Into<Values<'a>>>(
        mut self,
        values: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let result = self.add(None, 1.0, values);
        self.note(result)
    }

    /// Multiplies the gradients by `scale` before clipping: the reciprocal of a loss scale, say.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }.note(check_scale(scale))
    }

    /// Adds keys, as `(source, number)`, which the [`Ledger`] records in the same atomic step. If
    /// all are done already the push is a duplicate; if only some are, it is refused. A push of
    /// keys alone records work as skipped.
    pub fn keys(mut self, keys: impl IntoIterator<Item = (u64, u64)>) -> Self {
        self.conditions.keys.extend(keys);
        self
    }

    /// Counts every number of `source` below `floor` as done, so that the gaps there take no
    /// memory. Name the snapshot that showed them to be done, in case a restore has undone them
    /// since.
    pub fn raise_floor(mut self, source: u64, floor: u64) -> Self {
        self.conditions.floors.extend(floor.checked_sub(1).map(|last| (source, last)));
        self
    }

    /// Counts every number of `source` as done: any later push of its keys is a duplicate.
    pub fn retire(mut self, source: u64) -> Self {
        self.conditions.floors.push((source, u64::MAX));
        self
    }

    /// Names the snapshot that the gradients were computed on. The push is refused if that is from
    /// another store, or if this one has been restored since.
    pub fn computed_on(self, snapshot: &Snapshot) -> Self {
        self.computed_at(snapshot.incarnation(), snapshot.version())
    }

    /// As [`computed_on`](Self::computed_on), for a snapshot that is no longer at hand, or was
    /// read by another process.
    pub fn computed_at(mut self, incarnation: u64, version: u64) -> Self {
        self.conditions.basis = Some((incarnation, version));
        self
    }

    /// Refuses the push if more than `versions` versions have come since the snapshot that it was
    /// [computed on](Self::computed_on).
    pub fn max_staleness(mut self, versions: u64) -> Self {
        self.conditions.max_staleness = Some(versions);
        self
    }

    #[inline]
    pub(super) fn note(mut self, result: Result<()>) -> Self {
        if let (None, Err(mistake)) = (&self.mistake, result) {
            self.mistake = Some(mistake);
        }
        self
    }

    #[inline]
    pub(super) fn find(&mut self, key: impl TensorKey) -> Result<&TensorInfo> {
        let index = match self.model.layout.find(&key) {
            Ok(tensor) => tensor.id.index,
            Err(_) => {
                // The tensor may have been added since this push was begun.
                self.model = self.store.0.root.load().model.clone();
                self.model.layout.find(&key)?.id.index
            }
        };
        Ok(&self.model.layout.tensors[index])
    }

    #[inline]
    pub(super) fn add_set<K: TensorKey, V: Into<Values<'a>>>(
        &mut self,
        weight: f64,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Result<()> {
        self.total_weight += weight;
        self.sets += 1;
        let valid = weight > 0.0 && self.total_weight.is_finite();
        require(valid, "weight", weight, "a finite number above 0")?;
        self.add(Some(self.sets), weight, gradients)
    }

    #[inline]
    fn add<K: TensorKey, V: Into<Values<'a>>>(
        &mut self,
        set: Option<usize>,
        weight: f64,
        values: impl IntoIterator<Item = (K, V)>,
    ) -> Result<()> {
        let values = values.into_iter();
        let (least, most) = values.size_hint();
        let room = most.unwrap_or(least).min(self.model.slots.len());
        match self.entries.capacity() {
            0 => self.entries = Vec::with_capacity(room),
            _ => self.entries.reserve(room),
        }
        for (key, values) in values {
            let tensor = self.find(key)?;
            let (tensor, what) = match set {
                Some(_) => (tensor.require_trained()?, "gradient"),
                None => (tensor.require_floats()?, "assignment"),
            };
            let values = values.into();
            require_len(values.len(), tensor.len, || tensor.describe(what))?;
            let tensor = tensor.id.index;
            self.entries.push(PushEntry { tensor, set, weight, values });
        }
        Ok(())
    }

    /// Decides whether the push may follow `root`: the ledger after it, or none for a duplicate and
    /// for a push whose model is out of date.
    #[inline(always)]
    pub(super) fn admit(&self, root: &Root) -> Result<Option<Ledger>> {
        let weights = &*root.weights;
        match root.model.generation == self.model.generation {
            true => self.conditions.admit(weights, weights.version, &weights.ledger),
            false => Ok(None),
        }
    }
}

impl fmt::Debug for Push<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Push")
            .field("entries", &self.entries.len())
            .field("keys", &self.conditions.keys)
            .finish_non_exhaustive()
    }
}
