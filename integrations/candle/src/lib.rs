//! paceline's optimizers and parameter store for [candle](candle_core) models on the CPU.
//!
//! [`AdamW`] stands in for candle's own, so switching takes one `use` line. [`InPlace`] is the same
//! optimizer with any of paceline's rules.
//!
//! ```
//! use candle_core::{Device, Var};
//! use candle_nn::Optimizer;
//! use paceline_candle::AdamW; // was `candle_nn::AdamW`
//!
//! let w = Var::new(&[1f32, -2.0], &Device::Cpu)?;
//! let mut optimizer = AdamW::new_lr(vec![w.clone()], 0.1)?;
//! for _ in 0..200 {
//!     optimizer.backward_step(&w.sqr()?.sum_all()?)?;
//! }
//! assert!(w.to_vec1::<f32>()?.iter().all(|w| w.abs() < 1e-3));
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! To train from several threads, [`store_builder`] makes a store of a model's variables, and each
//! thread keeps a [`Replica`] of it.

mod checkpoint;
mod error;
mod in_place;
mod reading;
mod replica;
mod rule;
mod variable;

pub use error::{Error, Result};
pub use in_place::{AdamW, InPlace};
pub use replica::{Replica, store_builder};
pub use rule::Rule;

/// Runs the snippets of this page as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Page;
