//! The tensors and settings of a store.

use std::ffi::c_char;

use paceline::checkpoint;
use paceline::optim::Schedule;
use paceline::params::{Store, StoreBuilder};

use crate::field::PacelineField;
use crate::optimizer::{self, PacelineClip, PacelineRule, optimizer};
use crate::pointer::{In, InOut, Out, Owned};
use crate::status::{Failure, PACELINE_ERROR_LENGTH, PacelineStatus, Result, guard};
use crate::store::PacelineStore;

/// The tensors and settings of a store, for one thread at a time. Names and the ranges of settings
/// are checked by `paceline_store_builder_build`.
pub struct PacelineStoreBuilder(pub(crate) StoreBuilder);

pub(crate) fn change(
    mut builder: InOut<PacelineStoreBuilder>,
    change: impl FnOnce(StoreBuilder) -> StoreBuilder,
) -> Result {
    let builder = &mut builder.get("builder")?.0;
    *builder = change(std::mem::replace(builder, Store::builder()));
    Ok(())
}

/// Begins a store with no tensors, under SGD at 0.01 with momentum 0.9.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_new(
    builder: Out<*mut PacelineStoreBuilder>,
) -> PacelineStatus {
    guard(|| builder.make("builder", || Ok(PacelineStoreBuilder(Store::builder()))))
}

/// Begins a store from a checkpoint, or from anyone's safetensors model. Settings given
/// afterwards replace the saved ones.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_load(
    path: In<c_char>,
    builder: Out<*mut PacelineStoreBuilder>,
) -> PacelineStatus {
    guard(|| builder.make("builder", || Ok(PacelineStoreBuilder(checkpoint::load(path.path()?)?))))
}

/// Adds a tensor with a copy of `values`, in row-major order and at any address. A scalar has no
/// dimensions.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_tensor(
    builder: InOut<PacelineStoreBuilder>,
    name: In<c_char>,
    shape: In<usize>,
    dimensions: usize,
    values: In<f32>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        let name = name.text("name")?;
        // SAFETY: `dimensions` is the length of `shape`.
        let shape = unsafe { shape.slice(dimensions, "shape") }?;
        if shape.iter().fold(1, |product: usize, &size| product.saturating_mul(size)) != len {
            let message = format_args!("tensor {name:?} has {len} values for shape {shape:?}");
            return Err(Failure::new(PACELINE_ERROR_LENGTH, message));
        }
        // SAFETY: `len` is the length of `values`.
        let values = unsafe { values.unaligned(len, "values") }?;
        change(builder, |builder| builder.tensor(name, shape, &*values))
    })
}

/// Sets the rule of every tensor that is in no group. `fields` are its settings.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_optimizer(
    builder: InOut<PacelineStoreBuilder>,
    rule: PacelineRule,
    rate: f64,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        let optimizer = optimizer(rule, rate, fields)?;
        change(builder, |builder| builder.optimizer(optimizer))
    })
}

/// Gives the named tensors a rule of their own: no decay for biases, say.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_group(
    builder: InOut<PacelineStoreBuilder>,
    names: In<In<c_char>>,
    tensors: usize,
    rule: PacelineRule,
    rate: f64,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `tensors` is the length of `names`.
        let names = unsafe { names.slice(tensors, "names") }?;
        let names = names.iter().map(|name| name.text("a name"));
        let names = names.collect::<Result<Vec<_>>>()?;
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        let optimizer = optimizer(rule, rate, fields)?;
        change(builder, |builder| builder.group(names, optimizer))
    })
}

/// Freezes a tensor: it refuses gradients, and can still be assigned to.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_freeze(
    builder: InOut<PacelineStoreBuilder>,
    name: In<c_char>,
) -> PacelineStatus {
    guard(|| {
        let name = name.text("name")?;
        change(builder, |builder| builder.freeze([name]))
    })
}

/// Clips the gradients of every push.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_clip(
    builder: InOut<PacelineStoreBuilder>,
    clip: PacelineClip,
    limit: f64,
) -> PacelineStatus {
    guard(|| {
        let clip = optimizer::clip(clip, limit)?;
        change(builder, |builder| builder.clip(clip))
    })
}

/// Ramps the rates up over `warmup` steps, then takes them along a cosine to `floor` times
/// themselves at step `steps`.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_cosine(
    builder: InOut<PacelineStoreBuilder>,
    steps: u64,
    floor: f64,
    warmup: u64,
) -> PacelineStatus {
    guard(|| {
        change(builder, |builder| builder.schedule(Schedule::cosine(steps, floor).warmup(warmup)))
    })
}

/// Drops the loaded moments, step counts, rules and schedule, to train afresh from the weights.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_reset_optimizer(
    builder: InOut<PacelineStoreBuilder>,
) -> PacelineStatus {
    guard(|| change(builder, StoreBuilder::reset_optimizer))
}

/// Checks everything and makes the store. The builder is unchanged, and keeps the first weights
/// in memory until it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_build(
    builder: In<PacelineStoreBuilder>,
    store: Out<*mut PacelineStore>,
) -> PacelineStatus {
    guard(|| store.make("store", || Ok(PacelineStore(builder.get("builder")?.0.clone().build()?))))
}

/// Frees a builder.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_free(builder: Owned<PacelineStoreBuilder>) {
    builder.free();
}
