//! Lanes, and the choice of instruction set at run time.
//!
//! A [`Kernel`] is written once over the [`Isa`] trait, and [`dispatch`] runs it compiled for the
//! widest instruction set that the CPU has. Every operation of [`Lanes`] is exactly rounded and
//! none is fused, so a kernel gives the same bits on all of them; [`Scalar`] handles the tails with
//! the same arithmetic.
//!
//! Everything between `dispatch` and the intrinsics must be `#[inline(always)]`, or it is compiled
//! without the target's features. That rules out closures around lane operations.

mod buffer;
mod dispatch;
mod float;
mod half;
mod isa;
mod magnitude;
mod pair;
mod portable;
mod prefetch;
mod values;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use buffer::{Buffer, STAGGERED};
pub use dispatch::InstructionSet;
#[cfg(all(test, not(paceline_loom)))]
pub(crate) use dispatch::dispatch_on;
pub(crate) use dispatch::{StreamFence, dispatch};
pub(crate) use float::Float;
pub(crate) use isa::{Isa, Kernel, Lanes, MAX_LANES};
pub(crate) use magnitude::{all_finite, all_finite_on, largest_magnitude};
pub(crate) use pair::Doubled;
pub(crate) use portable::Scalar;
pub(crate) use prefetch::{Stream, WritePrefetch, prefetch, prefetch_address};
pub use values::{Values, ValuesMut};
