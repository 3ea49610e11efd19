//! Update rules over plain slices, with PyTorch's formulas and defaults.
//!
//! [`State`] updates your own buffers in place. To share weights between threads, give the same
//! rules to a [`Store`](crate::params::Store).
//!
//! ```
//! use paceline::optim::{AdamW, State};
//!
//! let mut weights = vec![1.0, -2.0];
//! let mut state = State::new(AdamW::new(0.1).weight_decay(0.0), weights.len())?;
//! for _ in 0..300 {
//!     let gradient = weights.clone(); // of half the sum of squares
//!     state.step(&mut weights, &gradient)?;
//! }
//! assert!(weights.iter().all(|w: &f32| w.abs() < 1e-3));
//! # Ok::<(), paceline::Error>(())
//! ```

mod clip;
mod formula;
mod gradient;
mod optimizer;
mod schedule;
mod state;
mod update;

pub use clip::Clip;
pub use optimizer::{Adagrad, Adam, AdamW, Optimizer, Sgd};
pub use schedule::Schedule;
pub use state::State;

pub(crate) use clip::{Shaping, check_scale};
pub(crate) use formula::Formula;
pub(crate) use gradient::{Gradient, Term, all_finite, block_squares};
pub(crate) use optimizer::{Rule, check_rate};
pub(crate) use schedule::Curve;
pub(crate) use update::{Mode, Place, Update};
