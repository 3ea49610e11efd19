//! The C interface of paceline. Its API is `include/paceline.h`, which cbindgen writes from this
//! source, and `docs/c.md` is its guide. The crate exports nothing to Rust.
//!
//! # Safety
//!
//! Every exported function has the same contract, stated at the top of the header: each pointer is
//! null or valid for its type and length. `pointer` wraps each parameter in a transparent type that
//! only C can make, and that cannot outlive the call. Only `pointer` follows one. An unsafe block
//! anywhere else pairs an array with its own length and type, or, in `push`, relies on the
//! caller's promise to keep an array until the commit.

#![allow(unsafe_code)]

mod builder;
mod checkpoint;
mod cluster;
mod field;
mod fleet;
mod model_state;
mod model_step;
mod optimizer;
mod pointer;
mod publish;
mod push;
mod snapshot;
mod state;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod threads;
mod values;
