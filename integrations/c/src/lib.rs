//! The C interface of paceline. Its API is `include/paceline.h`, which cbindgen writes from this
//! source, and `docs/c.md` is its guide. The crate exports nothing to Rust.
//!
//! # Safety
//!
//! Every exported function has the same contract, stated at the top of the header: each pointer is
//! null or valid for its type and length. Only `pointer` acts on that promise. It
//! wraps each parameter in a transparent type that only C can make, so the functions themselves are
//! safe code, provided that they pair each array with its own length and type.

// `no_mangle` counts as unsafe code. Unsafe blocks are in `pointer` alone.
#![allow(unsafe_code)]

mod builder;
mod cluster;
mod field;
mod fleet;
mod optimizer;
mod pointer;
mod push;
mod snapshot;
mod state;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod values;
