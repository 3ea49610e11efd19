//! Versioned weights that many threads read and update without a lock.
//!
//! A [`Snapshot`] is the whole model at one version, and taking one is wait-free. A push applies
//! gradients to any subset of the tensors, all or nothing, and is never lost: every version equals
//! the pushes applied one by one in version order, bit for bit. For a table too large to copy for
//! each push, there is [`Embedding`].
//!
//! ```
//! use paceline::optim::Sgd;
//! use paceline::params::Store;
//!
//! let store = Store::builder().tensor("w", [2], [0.0, 0.0]).optimizer(Sgd::new(1.0)).build()?;
//! let before = store.snapshot();
//!
//! std::thread::scope(|scope| {
//!     for _ in 0..4 {
//!         scope.spawn(|| store.push([("w", &[1.0, -1.0])]).unwrap());
//!     }
//! });
//!
//! assert_eq!(store.snapshot().get("w")?, [-4.0, 4.0]);
//! assert_eq!(before.get("w")?, [0.0, 0.0]);
//! # Ok::<(), paceline::Error>(())
//! ```

mod amend;
mod applier;
mod assign;
mod buffer;
mod build;
mod builder;
mod claim;
mod combine;
mod commit;
mod compute;
mod conditions;
mod counters;
mod draft;
mod embedding;
mod freeze;
mod gradients;
mod group;
mod history;
mod layout;
mod outcome;
mod pool;
mod push;
mod requests;
mod restore;
mod resume;
mod root;
mod selection;
mod settings;
mod snapshot;
mod stage;
mod stats;
mod store;
mod tensor_map;
#[cfg(all(test, not(paceline_loom)))]
mod tests;
mod wait;
mod worker;
mod write;

pub use applier::{Applier, Pushed, Ticket};
pub use builder::StoreBuilder;
pub use counters::{Refusals, WorkerStats};
pub use embedding::{Bags, Embedding, EmbeddingBuilder, EmbeddingError};
pub use gradients::{Gradients, GradientsIter};
pub use group::ParamGroup;
pub use history::GradNorm;
pub use layout::{DataType, TensorId, TensorInfo, TensorKey};
pub use outcome::{Outcome, Receipt};
pub use push::Push;
pub use resume::SettingDifference;
pub use selection::Selection;
pub use snapshot::Snapshot;
pub use stats::{StoreMemory, StoreStats};
pub use store::Store;
pub use worker::Worker;

pub(crate) use builder::SavedStore;
pub(crate) use draft::{TensorDraft, Trained};
pub(crate) use embedding::StagedPush;
pub(crate) use layout::Freezing;
pub(crate) use settings::Settings;
