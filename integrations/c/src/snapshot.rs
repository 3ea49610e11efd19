//! Reading one version of a store.

use std::ffi::{c_char, c_void};

use paceline::ValuesMut;
use paceline::checkpoint;
use paceline::params::Snapshot;

use crate::pointer::{In, InOut, Out, Owned, Taken};
use crate::status::{Failure, PacelineStatus, guard};
use crate::store::PacelineStore;
use crate::values::{self, PacelinePrecision};

/// Every tensor of a store at one version. Any threads may read it at once. Pointers into it are
/// valid until it is refreshed or freed.
pub struct PacelineSnapshot(pub(crate) Snapshot);

/// Moves a snapshot to the current version of `store`, without allocating.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_refresh(
    mut snapshot: InOut<PacelineSnapshot>,
    store: In<PacelineStore>,
) -> PacelineStatus {
    guard(|| {
        snapshot.get("snapshot")?.0 = store.get("store")?.0.snapshot();
        Ok(())
    })
}

/// Makes a snapshot of the same version that reads each tensor's moving average, where it has one,
/// in place of its weights. Refreshing it goes back to the weights.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_averaged(
    snapshot: In<PacelineSnapshot>,
    averaged: Out<*mut PacelineSnapshot>,
) -> PacelineStatus {
    guard(|| {
        averaged.make("averaged", || Ok(PacelineSnapshot(snapshot.get("snapshot")?.0.averaged())))
    })
}

/// Gives its version.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_version(
    snapshot: In<PacelineSnapshot>,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        version.required("version")?.set(snapshot.get("snapshot")?.0.version());
        Ok(())
    })
}

/// Points to a tensor's values, which must not be written. `len` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_get(
    snapshot: In<PacelineSnapshot>,
    name: In<c_char>,
    values: Out<*const f32>,
    len: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let (values, len) = (values.required("values")?, len.optional("len")?);
        let found = snapshot.get("snapshot")?.0.get(name.text("name")?)?;
        values.set(found.as_ptr());
        len.set(found.len());
        Ok(())
    })
}

/// Points to a tensor's shape.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_shape(
    snapshot: In<PacelineSnapshot>,
    name: In<c_char>,
    shape: Out<*const usize>,
    dimensions: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let (shape, dimensions) = (shape.required("shape")?, dimensions.required("dimensions")?);
        let found = snapshot.get("snapshot")?.0.shape(name.text("name")?)?;
        shape.set(found.as_ptr());
        dimensions.set(found.len());
        Ok(())
    })
}

/// Writes a tensor's values to `copy`, rounded to `precision`. It may be uninitialised, and lie at
/// any address.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_copy(
    snapshot: In<PacelineSnapshot>,
    name: In<c_char>,
    precision: PacelinePrecision,
    copy: Out<c_void>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        let snapshot = &snapshot.get("snapshot")?.0;
        let id = snapshot.id(name.text("name")?)?;
        let taken = &mut Taken::reading(snapshot.get(id)?);
        let fill = |copy: ValuesMut<'_>| Ok(snapshot.copy_to(id, copy)?);
        // SAFETY: `precision` and `len` are those of `copy`, and `taken` knows of the tensor.
        unsafe { values::fill(precision, copy, len, "copy", taken, fill) }
    })
}

/// Gives the number of tensors.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_tensors(
    snapshot: In<PacelineSnapshot>,
    tensors: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        tensors.required("tensors")?.set(snapshot.get("snapshot")?.0.tensors().len());
        Ok(())
    })
}

/// Gives the name of the tensor at `index`, as text.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_name(
    snapshot: In<PacelineSnapshot>,
    index: usize,
    buffer: Out<c_char>,
    capacity: usize,
    size: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let tensor = snapshot.get("snapshot")?.0.tensors().get(index);
        let tensor = tensor.ok_or_else(|| Failure::argument("index", index, "that of a tensor"))?;
        // SAFETY: `capacity` is the length of `buffer`.
        unsafe { buffer.text(capacity, size, tensor.name()) }
    })
}

/// Gives 1 if these weights contain the push with this key, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_has_key(
    snapshot: In<PacelineSnapshot>,
    source: u64,
    number: u64,
    done: Out<i32>,
) -> PacelineStatus {
    guard(|| {
        let ledger = snapshot.get("snapshot")?.0.ledger();
        done.required("done")?.set(ledger.contains((source, number)).into());
        Ok(())
    })
}

/// Writes the weights alone to a safetensors file, as PyTorch's `load_state_dict` takes them.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_export(
    snapshot: In<PacelineSnapshot>,
    path: In<c_char>,
    precision: PacelinePrecision,
) -> PacelineStatus {
    guard(|| {
        let precision = values::precision(precision)?;
        Ok(checkpoint::export_as(&snapshot.get("snapshot")?.0, path.path()?, precision)?)
    })
}

/// Frees a snapshot.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_snapshot_free(snapshot: Owned<PacelineSnapshot>) {
    snapshot.free();
}
