// `cargo test --doc` ignores `doctest = false` in `loom-tests`, where no example can run. This
// comes first, so that it hides the crate's own example too.
#![cfg(not(all(doctest, paceline_loom)))]
//! Shared state for multi-threaded trainers, without a lock.
//!
//! Two ideas carry all of it. Small, hot facts, such as a heartbeat or a device's load, are atomics
//! in columns. Large or related facts, such as weights or a membership, are immutable values:
//! readers keep the one that they hold, while writers build the next and swap it in.
//!
//! ```
//! use paceline::optim::AdamW;
//! use paceline::params::Store;
//!
//! let store = Store::builder().tensor("w", [2], [0.0; 2]).optimizer(AdamW::new(0.1)).build()?;
//! let snapshot = store.snapshot(); // wait-free, and no copy
//! store.push([("w", &[1.0, -1.0])])?; // lock-free, all or nothing
//! assert_eq!((snapshot.version(), store.version()), (0, 1));
//! # Ok::<(), paceline::Error>(())
//! ```
//!
//! Start with [`params`], or with [`pod`] for a whole training run. Each module is useful alone.
//!
//! Bad input gets an [`Error`] that names the cause, and changes nothing. Waits have a deadline,
//! and the library's threads stop with their handles; `docs/guarantees.md` lists the few
//! exceptions.
//! "Lock-free" means apart from the system allocator.
//!
//! The feature `zstd` adds compressed checkpoints, `prometheus` serves the metrics of a
//! [`monitor`], `alertmanager` sends its alerts to an Alertmanager, and `publish` shares weights
//! with other processes.

mod compute_type;
mod error;
mod priority;
mod simd;
#[cfg(not(paceline_loom))]
mod sync;
#[cfg(paceline_loom)]
pub mod sync;
mod trie;

pub mod checkpoint;
pub mod clock;
pub mod cluster;
pub mod collective;
pub mod ledger;
#[cfg(not(paceline_loom))]
pub mod monitor;
pub mod optim;
pub mod params;
pub mod pod;
#[cfg(all(feature = "publish", not(paceline_loom)))]
pub mod publish;
/// The protocols alone, for their models.
#[cfg(paceline_loom)]
pub mod publish {
    pub mod board;
    pub mod inbox;
}
pub mod scheduler;
pub mod shards;
pub mod table;

pub use error::{BoxError, Error, Refused, Result};
pub use priority::Priority;
pub use simd::{InstructionSet, Values, ValuesMut};
pub use sync::Threads;

/// Runs the snippets of these pages as tests.
#[cfg(all(doctest, not(paceline_loom)))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/cluster.md")]
#[doc = include_str!("../docs/collective.md")]
#[doc = include_str!("../docs/compact.md")]
#[doc = include_str!("../docs/getting-started.md")]
#[doc = include_str!("../docs/scheduler.md")]
#[doc = include_str!("../docs/table.md")]
#[doc = include_str!("../docs/embeddings.md")]
#[doc = include_str!("../docs/optimizers.md")]
#[doc = include_str!("../docs/pod.md")]
#[doc = include_str!("../docs/settings.md")]
#[doc = include_str!("../docs/shards.md")]
#[doc = include_str!("../docs/store.md")]
struct Pages;

#[cfg(all(doctest, feature = "publish"))]
#[doc = include_str!("../docs/publish.md")]
struct PublishPage;
