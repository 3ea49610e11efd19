//! A store, and the short form of a push.

use std::ffi::{c_char, c_void};

use paceline::params::{Receipt, Store};
use paceline::{Values, checkpoint};

use crate::pointer::{In, Number, Out, Owned};
use crate::snapshot::PacelineSnapshot;
use crate::status::{PacelineStatus, Result, guard};
use crate::values::{self, PACELINE_BF16, PACELINE_F16, PACELINE_F32, PacelinePrecision};

/// Named tensors with their optimizer. Any threads may use it at once.
pub struct PacelineStore(pub(crate) Store);

/// Pushes gradients of one precision, which `wrap` names. The three lists are of one length.
///
/// # Safety
///
/// `T` and `lens` must be the type and the lengths that the caller gave for `gradients`.
#[inline(always)]
unsafe fn push<'a, T: Number + 'a>(
    store: &'a Store,
    names: &[In<c_char>],
    gradients: &[In<'a, c_void>],
    lens: &[usize],
    wrap: impl Fn(&'a [T]) -> Values<'a>,
) -> Result<Option<Receipt>> {
    let mut mistake = None;
    let entries = (0..names.len()).map_while(|at| {
        let mut note = |failure| mistake = Some(failure);
        let name = names[at].text("a name").map_err(&mut note).ok()?;
        // SAFETY: by this function's contract.
        let gradient = unsafe { gradients[at].cast().slice(lens[at], "a gradient") };
        Some((name, wrap(gradient.map_err(note).ok()?)))
    });
    let push = store.prepare().gradients(entries);
    mistake.map_or(Ok(()), Err)?;
    Ok(push.commit()?.receipt())
}

/// Gives the current version: 0 at first, and one more with each push.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_version(
    store: In<PacelineStore>,
    version: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        version.required("version")?.set(store.get("store")?.0.version());
        Ok(())
    })
}

/// Takes a snapshot of the current version. It copies no tensor.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_snapshot(
    store: In<PacelineStore>,
    snapshot: Out<*mut PacelineSnapshot>,
) -> PacelineStatus {
    guard(|| snapshot.make("snapshot", || Ok(PacelineSnapshot(store.get("store")?.0.snapshot()))))
}

/// Takes one optimizer step on each of `tensors` tensors, all or nothing. `names`, `gradients`
/// and `lens` have an entry for each. `version` and `norm`, which may be null, get the new
/// version and the gradients' norm before clipping.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_push(
    store: In<PacelineStore>,
    names: In<In<c_char>>,
    precision: PacelinePrecision,
    gradients: In<In<c_void>>,
    lens: In<usize>,
    tensors: usize,
    version: Out<u64>,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let store = &store.get("store")?.0;
        // SAFETY: `tensors` is the length of all three.
        let (names, gradients, lens) = unsafe {
            (
                names.slice(tensors, "names")?,
                gradients.slice(tensors, "gradients")?,
                lens.slice(tensors, "lens")?,
            )
        };
        let (version, norm) = (version.optional("version")?, norm.optional("norm")?);
        // SAFETY: each arm takes the type that `precision` names, and `lens` is of `gradients`.
        let receipt = unsafe {
            match precision {
                PACELINE_F32 => push(store, names, gradients, lens, Values::F32),
                PACELINE_BF16 => push(store, names, gradients, lens, Values::Bf16),
                PACELINE_F16 => push(store, names, gradients, lens, Values::F16),
                _ => Err(values::unknown(precision)),
            }
        }?;
        // With no keys, it cannot be a duplicate.
        if let Some(receipt) = receipt {
            version.set(receipt.version());
            norm.set(receipt.grad_norm());
        }
        Ok(())
    })
}

/// Sets the learning rate of later pushes. Groups keep their proportion to it.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_set_learning_rate(
    store: In<PacelineStore>,
    rate: f64,
) -> PacelineStatus {
    guard(|| Ok(store.get("store")?.0.set_learning_rate(rate)?))
}

/// Saves one version whole, with moments, settings and keys, while pushes go on. The file is
/// replaced atomically.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_save(
    store: In<PacelineStore>,
    path: In<c_char>,
) -> PacelineStatus {
    guard(|| Ok(checkpoint::save(&store.get("store")?.0, path.path()?)?))
}

/// Frees a store's handle. Its snapshots and pushes stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_free(store: Owned<PacelineStore>) {
    store.free();
}
