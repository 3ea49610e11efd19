//! Shared state for multi-threaded trainers, without a lock.

mod error;
mod priority;

pub mod clock;
pub mod cluster;
pub mod collective;
pub mod scheduler;

#[cfg(not(paceline_loom))]
mod sync;
#[cfg(paceline_loom)]
pub mod sync;

mod simd;
pub mod table;

pub mod checkpoint;
pub mod ledger;
pub mod optim;
pub mod params;

pub use error::{Error, Result};
pub use simd::{InstructionSet, Values, ValuesMut};
pub use sync::Threads;
