//! `paceline._native`, the private half of the Python package.
//!
//! It is thin: the Python half chooses defaults, converts arrays and tensors, and passes their
//! memory as [spans](span). Nothing here waits for another thread for long, so that Python can
//! answer Ctrl-C between calls; a call to a server looks for it as it waits. Whatever takes time
//! releases the GIL.

use pyo3::prelude::*;

mod checkpoint;
mod client;
mod connection;
mod error;
mod pod;
mod publish;
mod rule;
mod shards;
mod span;
mod steering;
mod step;
mod store;
mod threads;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::checkpoint::{Folder, export};
    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::connection::server_main;
    #[pymodule_export]
    use crate::pod::{Pod, PodWorker};
    #[pymodule_export]
    use crate::publish::{Follower, Publication, Publisher, SlotMemory};
    #[pymodule_export]
    use crate::rule::Rule;
    #[pymodule_export]
    use crate::shards::{Shards, ShardsBuilder, ShardsWorker};
    #[pymodule_export]
    use crate::steering::Steering;
    #[pymodule_export]
    use crate::step::{Param, measure, run_step};
    #[pymodule_export]
    use crate::store::{Snapshot, Store, StoreBuilder};
    #[pymodule_export]
    use crate::threads::Threads;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
