//! The server: a runtime of its own, which serves one store and one run.

mod blocking;
mod budget;
mod builder;
mod changes;
mod configure;
mod connection;
mod download;
mod gate;
mod handle;
mod issuer;
mod keys;
mod limits;
mod model;
mod operations;
mod received;
mod remote;
mod run;
mod service;
mod shared;
mod steering;
mod upload;

pub use builder::ServerBuilder;
pub use handle::Server;
pub(crate) use operations::Occasion;
