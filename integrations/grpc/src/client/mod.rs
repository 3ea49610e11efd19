//! The clients: a worker's verbs and an operator's, for a plain thread.

mod builder;
mod changes;
mod handle;
mod identity;
mod lease;
mod link;
mod push;
mod steering;
mod stream;
mod update;
mod weights;

pub use builder::ClientBuilder;
pub use handle::Client;
pub use lease::{Batch, Lease};
pub use push::{Outcome, Push, Receipt};
pub use steering::Steering;
pub use update::Update;
pub use weights::Weights;
