//! Checkpoints with several sections, and with metadata.

use std::ffi::c_char;

use paceline::checkpoint::Checkpoint;

use crate::builder::PacelineStoreBuilder;
use crate::model_state::PacelineModelState;
use crate::pointer::{In, InOut, Out, Owned};
use crate::state::{PacelineState, SECTION};
use crate::status::{PacelineStatus, guard};
use crate::store::PacelineStore;

/// The contents of a file, for one thread at a time. Each section can be taken out once.
pub struct PacelineCheckpoint(Checkpoint<'static>);

/// Saves a store, a state and a model's state, any of which may be null, as one file that is
/// replaced atomically. `keys` and `values` are `count` texts of your own to save with them.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_save(
    path: In<c_char>,
    store: In<PacelineStore>,
    state: In<PacelineState>,
    model_state: In<PacelineModelState>,
    keys: In<In<c_char>>,
    values: In<In<c_char>>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of both.
        let (keys, values) =
            unsafe { (keys.slice(count, "keys")?, values.slice(count, "values")?) };
        let mut checkpoint = Checkpoint::new();
        for (key, value) in keys.iter().zip(values) {
            checkpoint = checkpoint.metadata(key.text("a key")?, value.text("a value")?);
        }
        if let Some(store) = store.optional("store")? {
            checkpoint = checkpoint.store(&store.0);
        }
        if let Some(state) = state.optional("state")? {
            checkpoint = checkpoint.state(SECTION, &state.0);
        }
        if let Some(state) = model_state.optional("model_state")? {
            checkpoint = checkpoint.model_state(SECTION, &state.0);
        }
        Ok(checkpoint.save(path.path()?)?)
    })
}

/// Reads a checkpoint, or anyone's safetensors model as a store.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_load(
    path: In<c_char>,
    checkpoint: Out<*mut PacelineCheckpoint>,
) -> PacelineStatus {
    guard(|| {
        checkpoint.make("checkpoint", || Ok(PacelineCheckpoint(Checkpoint::load(path.path()?)?)))
    })
}

/// Copies the text that was saved under `key` into `buffer`. `size` gets the bytes that it needs,
/// with its final zero; a `capacity` of 0 asks only for that.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_metadata(
    mut checkpoint: InOut<PacelineCheckpoint>,
    key: In<c_char>,
    buffer: Out<c_char>,
    capacity: usize,
    size: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let (checkpoint, key) = (&mut checkpoint.get("checkpoint")?.0, key.text("key")?);
        let value = checkpoint.take_metadata(key)?;
        *checkpoint = std::mem::take(checkpoint).metadata(key, &value);
        // SAFETY: `capacity` is the length of `buffer`.
        unsafe { buffer.text(capacity, size, &value) }
    })
}

/// Takes the store out, to be given any new settings and built.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_take_store(
    mut checkpoint: InOut<PacelineCheckpoint>,
    builder: Out<*mut PacelineStoreBuilder>,
) -> PacelineStatus {
    guard(|| {
        builder.make("builder", || {
            Ok(PacelineStoreBuilder(checkpoint.get("checkpoint")?.0.take_store()?))
        })
    })
}

/// Takes the state out.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_take_state(
    mut checkpoint: InOut<PacelineCheckpoint>,
    state: Out<*mut PacelineState>,
) -> PacelineStatus {
    guard(|| {
        state.make("state", || {
            Ok(PacelineState(checkpoint.get("checkpoint")?.0.take_state(SECTION)?))
        })
    })
}

/// Takes the model's state out.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_take_model_state(
    mut checkpoint: InOut<PacelineCheckpoint>,
    state: Out<*mut PacelineModelState>,
) -> PacelineStatus {
    guard(|| {
        state.make("state", || {
            Ok(PacelineModelState(checkpoint.get("checkpoint")?.0.take_model_state(SECTION)?))
        })
    })
}

/// Frees a checkpoint, with whatever has not been taken out.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_checkpoint_free(checkpoint: Owned<PacelineCheckpoint>) {
    checkpoint.free();
}
