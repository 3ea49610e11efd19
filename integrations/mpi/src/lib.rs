//! Synchronous data-parallel training of a [paceline] store under `mpirun`.
//!
//! Every rank holds a [`Replica`] of rank 0's store. A step pushes the weighted mean of the ranks'
//! gradients to each, so all ranks hold the same bits at every version.
//!
//! ```
//! use paceline::optim::Sgd;
//! use paceline::params::Store;
//! use paceline_mpi::{Replica, World};
//!
//! # for (name, value) in [("ess_singleton_isolated", "1"), ("pml", "ob1"), ("btl", "self")] {
//! #     // SAFETY: no other thread runs yet.
//! #     unsafe { std::env::set_var(format!("OMPI_MCA_{name}"), value) };
//! # }
//! let world = World::init()?;
//! let mut replica = Replica::new(&world, || {
//!     Store::builder().tensor("w", [1], [0.0]).optimizer(Sgd::new(0.5)).build()
//! })?;
//! for _batch in 0..20 + world.rank() {
//!     let w = replica.store().snapshot().get("w")?[0];
//!     replica.gradients_mut().get_mut("w")?[0] = w - 3.0;
//!     replica.step(32.0)?; // this rank's gradient is the mean over 32 samples
//! }
//! replica.finish()?; // keeps up with the ranks that have more batches
//! assert!((replica.store().snapshot().get("w")?[0] - 3.0).abs() < 1e-4);
//! # Ok::<(), paceline_mpi::Error>(())
//! ```
//!
//! A *collective* call is one that every rank must make, in the same order. Ranks that make
//! different calls, or bring a bad argument to one, all get the same [`Error`].

mod assign;
mod error;
mod finish;
mod launch;
mod mean;
mod replica;
mod roll;
mod start;
mod step;
mod watchdog;
mod world;

pub use error::{Error, Result};
pub use replica::{Replica, Verified};
pub use step::{Outcome, Step};
pub use world::{World, WorldBuilder};

/// Compiles the snippets of the guide.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/mpi.md")]
struct Guide;
