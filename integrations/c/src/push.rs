//! The general form of a push.

use std::ffi::{c_char, c_void};

use paceline::Values;
use paceline::params::{Store, TensorId};

use crate::pointer::{In, InOut, Out, Owned};
use crate::snapshot::PacelineSnapshot;
use crate::status::{Failure, PacelineStatus, Result, guard};
use crate::store::PacelineStore;
use crate::values::{KeptValues, PacelinePrecision};

/// One atomic change to a store, put together over several calls, for one thread at a time. It
/// copies no values: they must stay valid and unchanged until the commit. If one of those calls
/// fails, so does the commit, so that no part of a push is applied alone.
pub struct PacelinePush {
    store: Store,
    parts: Parts,
}

#[derive(Default)]
struct Parts {
    gradients: Vec<Entry>,
    assignments: Vec<Entry>,
    keys: Vec<(u64, u64)>,
    scale: Option<f64>,
    /// An incarnation, a version, and how stale that may be.
    basis: Option<(u64, u64, u64)>,
    mistake: Option<Failure>,
}

type Entry = (TensorId, KeptValues);

/// # Safety
///
/// Only a commit may call this.
unsafe fn read(entries: &[Entry]) -> impl Iterator<Item = (TensorId, Values<'_>)> {
    // SAFETY: the header of `PacelinePush` binds the caller to keep each array until the commit,
    // and every commit empties the push.
    entries.iter().map(|(tensor, values)| (*tensor, unsafe { values.read() }))
}

impl Parts {
    fn commit(&self, store: &Store, version: Out<u64>, norm: Out<f64>) -> Result {
        self.mistake.clone().map_or(Ok(()), Err)?;
        let (version, norm) = (version.optional("version")?, norm.optional("norm")?);
        // SAFETY: this is the commit.
        let (gradients, assignments) = unsafe { (read(&self.gradients), read(&self.assignments)) };
        let mut push = store
            .prepare()
            .gradients(gradients)
            .assign(assignments)
            .keys(self.keys.iter().copied())
            .scale(self.scale.unwrap_or(1.0));
        if let Some((incarnation, version, staleness)) = self.basis {
            push = push.computed_at(incarnation, version).max_staleness(staleness);
        }
        let receipt = push.commit()?.receipt();
        version.set(receipt.map_or(0, |receipt| receipt.version()));
        norm.set(receipt.map_or(0.0, |receipt| receipt.grad_norm()));
        Ok(())
    }
}

/// Empties the parts, also in a panic, and keeps their memory.
struct Emptying<'a>(&'a mut Parts);

impl Drop for Emptying<'_> {
    fn drop(&mut self) {
        let Parts { gradients, assignments, keys, scale, basis, mistake } = self.0;
        gradients.clear();
        assignments.clear();
        keys.clear();
        (*scale, *basis, *mistake) = (None, None, None);
    }
}

#[inline]
fn add(mut push: InOut<PacelinePush>, add: impl FnOnce(&Store, &mut Parts) -> Result) -> Result {
    let PacelinePush { store, parts } = push.get("push")?;
    add(store, parts).inspect_err(|failure| _ = parts.mistake.get_or_insert(failure.clone()))
}

/// Makes an empty push to `store`. It can be filled and committed any number of times.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_new(
    store: In<PacelineStore>,
    push: Out<*mut PacelinePush>,
) -> PacelineStatus {
    guard(|| {
        push.make("push", || {
            Ok(PacelinePush { store: store.get("store")?.0.clone(), parts: Parts::default() })
        })
    })
}

/// Adds a tensor's gradient. Its length is checked by the commit.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_gradient(
    push: InOut<PacelinePush>,
    name: In<c_char>,
    precision: PacelinePrecision,
    values: In<c_void>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        add(push, |store, parts| {
            // SAFETY: `precision` and `len` are those of `values`.
            let values = unsafe { KeptValues::new(precision, values, len) }?;
            parts.gradients.push((store.id(name.text("name")?)?, values));
            Ok(())
        })
    })
}

/// Adds values to set a tensor to, such as batch-norm statistics. They may lie at any address.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_assign(
    push: InOut<PacelinePush>,
    name: In<c_char>,
    precision: PacelinePrecision,
    values: In<c_void>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        add(push, |store, parts| {
            // SAFETY: `precision` and `len` are those of `values`.
            let values = unsafe { KeptValues::unaligned(precision, values, len) }?;
            parts.assignments.push((store.id(name.text("name")?)?, values));
            Ok(())
        })
    })
}

/// Adds a key, such as an epoch and a batch. A push whose keys are all done is a duplicate.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_key(
    mut push: InOut<PacelinePush>,
    source: u64,
    number: u64,
) -> PacelineStatus {
    guard(|| {
        push.get("push")?.parts.keys.push((source, number));
        Ok(())
    })
}

/// Multiplies the gradients before clipping: by the reciprocal of a loss scale, say.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_scale(mut push: InOut<PacelinePush>, scale: f64) -> PacelineStatus {
    guard(|| {
        push.get("push")?.parts.scale = Some(scale);
        Ok(())
    })
}

/// Refuses the push if more than `max_staleness` versions have come since `snapshot`.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_computed_on(
    push: InOut<PacelinePush>,
    snapshot: In<PacelineSnapshot>,
    max_staleness: u64,
) -> PacelineStatus {
    guard(|| {
        add(push, |_, parts| {
            let snapshot = &snapshot.get("snapshot")?.0;
            parts.basis = Some((snapshot.incarnation(), snapshot.version(), max_staleness));
            Ok(())
        })
    })
}

/// Applies all of the push or none, and either way leaves it empty. `version` and `norm` are as
/// in `paceline_store_push`, and 0 for a duplicate, which succeeds and changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_commit(
    mut push: InOut<PacelinePush>,
    version: Out<u64>,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let PacelinePush { store, parts } = push.get("push")?;
        let parts = Emptying(parts);
        parts.0.commit(store, version, norm)
    })
}

/// Frees a push. What was not committed is not applied.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_push_free(push: Owned<PacelinePush>) {
    push.free();
}
