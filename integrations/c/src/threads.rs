//! Helper threads for steps and pushes.

use paceline::Threads;

use crate::builder::{self, PacelineStoreBuilder};
use crate::model_state::PacelineModelState;
use crate::pointer::{In, InOut, Out, Owned};
use crate::state::PacelineState;
use crate::status::{PacelineStatus, guard};

/// Threads that share large steps and pushes with their caller. Results do not depend on their
/// number. They stop once this and all that were given them are freed.
pub struct PacelineThreads(Threads);

/// Starts `count - 1` threads, since the caller is one.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_threads_new(
    count: usize,
    threads: Out<*mut PacelineThreads>,
) -> PacelineStatus {
    guard(|| threads.make("threads", || Ok(PacelineThreads(Threads::new(count)?))))
}

/// Shares the pushes of the store with `threads`.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_store_builder_threads(
    builder: InOut<PacelineStoreBuilder>,
    threads: In<PacelineThreads>,
) -> PacelineStatus {
    guard(|| {
        let threads = &threads.get("threads")?.0;
        builder::change(builder, |builder| builder.threads(threads))
    })
}

/// Shares later steps with `threads`.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_set_threads(
    mut state: InOut<PacelineState>,
    threads: In<PacelineThreads>,
) -> PacelineStatus {
    guard(|| {
        state.get("state")?.0.set_threads(&threads.get("threads")?.0);
        Ok(())
    })
}

/// Shares later steps with `threads`, across and within tensors.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_threads(
    mut state: InOut<PacelineModelState>,
    threads: In<PacelineThreads>,
) -> PacelineStatus {
    guard(|| {
        state.get("state")?.0.set_threads(&threads.get("threads")?.0);
        Ok(())
    })
}

/// Frees the handle of some threads.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_threads_free(threads: Owned<PacelineThreads>) {
    threads.free();
}
