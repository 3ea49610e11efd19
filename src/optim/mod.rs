//! Update rules over plain slices, with PyTorch's formulas and defaults.
//!
//! [`ModelState`] steps a whole model in your own buffers, and [`State`] one tensor. Both are
//! owners around [`Step`], which keeps no state. To share weights between threads, give the same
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

mod arithmetic;
mod chain;
mod clip;
mod column;
mod compact;
mod encoding;
mod format;
mod formula;
mod gradient;
mod model;
mod optimizer;
mod packed;
mod param;
mod pipeline;
mod place;
mod recipe;
mod rewrite;
mod rules;
mod schedule;
mod stage;
mod state;
mod step;
mod tensor;
mod update;

pub use clip::Clip;
pub use column::{Column, ColumnType};
pub use format::{MomentFormat, WeightFormat};
pub use model::{ModelState, ModelTensorInfo};
pub use optimizer::Optimizer;
pub use param::{Buffers, ColumnMut, Param, StepCount};
pub use rules::{Adagrad, Adam, AdamW, Lion, NAdam, RAdam, RmsProp, Sgd};
pub use schedule::Schedule;
pub use state::State;
pub use step::Step;

pub(crate) use chain::ChainedStep;
pub(crate) use clip::check_scale;
pub(crate) use column::Role;
pub(crate) use gradient::{Gradient, Term, block_squares};
pub(crate) use optimizer::{UpdateRule, check_rate};
pub(crate) use packed::Packing;
pub(crate) use rewrite::{Refusal, Rewrite};
pub(crate) use schedule::Curve;
pub(crate) use step::{first_non_finite, total};
pub(crate) use tensor::TensorState;
