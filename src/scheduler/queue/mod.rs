//! A bounded queue of jobs in front of a fleet.

mod aging;
mod board;
mod builder;
mod entry;
mod handles;
mod log;
mod scheduler;
mod search;
mod settings;
mod slot;

pub use board::SchedulerStats;
pub use builder::SchedulerBuilder;
pub use entry::JobStatus;
pub use handles::{Assignment, Ticket};
pub use scheduler::Scheduler;
pub use settings::Order;
