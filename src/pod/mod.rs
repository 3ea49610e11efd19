//! A training run: a store, shards, workers, their health, and checkpoints.
//!
//! A worker's loop is: take a batch, read its snapshot, fill in the gradient, commit. Each sample
//! counts exactly once an epoch, whoever fails and however often the run is resumed. In
//! [`Mode::sync`] the weights are the same, bit for bit, for any number of workers.
//!
//! ```
//! use paceline::optim::Sgd;
//! use paceline::params::Store;
//! use paceline::pod::{Mode, Pod};
//! use paceline::shards::Shards;
//!
//! // Learns the mean of the numbers below 100.
//! let train = |workers| -> paceline::Result<f32> {
//!     let store = Store::builder().tensor("mean", [], [0.0]).optimizer(Sgd::new(0.1)).build()?;
//!     let shards = Shards::builder(100).batch_size(5).epochs(20).workers(workers);
//!     Pod::builder(&store, shards).mode(Mode::sync(4)).build()?.run(|worker| {
//!         while let Some(mut lease) = worker.take()? {
//!             let (batch, snapshot, mut update) = lease.split();
//!             let target = batch.samples().sum::<usize>() as f32 / batch.size() as f32;
//!             update.gradient_mut("mean")?[0] = snapshot.get("mean")?[0] - target;
//!             worker.commit(lease)?;
//!         }
//!         Ok(())
//!     })?;
//!     Ok(store.snapshot().get("mean")?[0])
//! };
//! assert!((train(1)? - 49.5).abs() < 2.0);
//! assert_eq!(train(1)?, train(4)?);
//! # Ok::<(), paceline::Error>(())
//! ```

mod buffer;
mod builder;
mod cadence;
mod control;
mod crew;
mod direct;
mod extras;
mod failure;
mod figures;
mod gate;
mod handle;
mod hook;
mod jobs;
mod lease;
mod mechanism;
mod member;
mod mode;
mod pauses;
mod push;
mod record;
mod recovery;
mod refusal;
mod run;
mod saves;
mod settings;
mod shared;
mod state;
mod step;
mod steps;
mod tables;
mod turn;
mod unused;
mod update;
mod warning;
mod worker;

pub use crate::error::pod::PodError;
pub use builder::PodBuilder;
pub use cadence::Every;
pub use control::PodStatus;
pub use failure::{Failure, FailureKind, Recovery};
pub use figures::Figure;
#[cfg(paceline_loom)]
pub use gate::{Closure, Gate};
pub use handle::Pod;
pub use hook::Boundary;
pub use jobs::{Attempt, Task};
pub use lease::Lease;
pub use member::{Phase, WorkerStats};
pub use mode::Mode;
pub use refusal::{Commit, OnRefusal};
pub use update::Update;
pub use warning::{Warning, WarningKind};
pub use worker::Worker;
