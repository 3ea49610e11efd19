//! A [paceline] store and pod, served over gRPC to trainers in other processes and on other
//! machines.
//!
//! The `paceline-server` binary runs a [`Server`], which you can also embed. A [`Client`] is for a
//! plain thread, and has the verbs of a local worker. Its retries are safe: a push whose reply was
//! lost applies once.
//!
//! ```
//! use paceline::optim::Sgd;
//! use paceline::params::Store;
//! use paceline_grpc::{Client, Server};
//!
//! let store = Store::builder().tensor("w", [2], [1.0, 2.0]).optimizer(Sgd::new(0.5)).build()?;
//! let server = Server::builder().store(&store).start()?; // on a free port of loopback
//!
//! let mut client = Client::builder(server.address()).connect()?;
//! let gradient = client.pull()?.get("w")?.to_vec();
//! client.push([("w", &gradient)])?;
//! assert_eq!(client.pull()?.get("w")?, [0.5, 1.0]);
//! # Ok::<(), paceline_grpc::Error>(())
//! ```
//!
//! An operator watches and changes a running server through [`Steering`]. For other languages, the
//! files in `proto/paceline/v1` document the protocol.

mod change;
mod cli;
mod client;
mod error;
mod plan;
mod server;
mod stats;
mod status;
mod token;
mod wire;

pub use change::{Change, RuleChange};
pub use cli::server_main;
pub use client::{
    Batch, Client, ClientBuilder, Lease, Outcome, Push, Receipt, Steering, Update, Weights,
};
pub use error::{Error, ErrorKind, Result};
pub use plan::Plan;
pub use server::{Server, ServerBuilder};
pub use stats::{Figure, ServerStats};
pub use status::{GroupStatus, ServerStatus};

/// Runs the snippets of the guide as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/grpc.md")]
#[doc = include_str!("../../../docs/steering.md")]
struct Guide;
