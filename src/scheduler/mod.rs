//! Sends each job to the device where it should finish first.
//!
//! A [`Fleet`] holds devices and places work on them by a [`Policy`]: one call that reserves load
//! and memory, with no lock and no allocation. A [`Scheduler`] puts a bounded queue in front of a
//! fleet, with priorities, timeouts, cancellation and retries.
//!
//! ```
//! use paceline::scheduler::{DeviceSpec, Fleet, Job, JobStatus, JobKind, Policy, Scheduler};
//!
//! let fleet = Fleet::builder().policy(Policy::predictive()).build()?;
//! fleet.register("small", DeviceSpec::new().memory_bytes(8 << 30))?;
//! fleet.register("large", DeviceSpec::new().memory_bytes(80 << 30))?;
//!
//! // Without a queue: the guard holds the reservation, and finishing it teaches the predictor.
//! let reservation = fleet.place(&Job::new(()).memory_bytes(20 << 30))?;
//! assert_eq!(reservation.device().name(), "large");
//! reservation.finish();
//!
//! // With one.
//! let scheduler = Scheduler::new(&fleet);
//! let ticket = scheduler.submit(Job::new("layer 3").kind(JobKind::MatrixProduct).size(1 << 30))?;
//! let assignment = scheduler.try_take().unwrap();
//! assert_eq!(*assignment.job().payload(), "layer 3");
//! assignment.finish();
//! assert_eq!(ticket.status(), JobStatus::Finished);
//! # Ok::<(), paceline::Error>(())
//! ```

mod fleet;
mod job;
mod queue;
mod timing;

pub use crate::compute_type::ComputeType;
pub use crate::error::scheduler::{Misfit, SchedulerError};
pub use fleet::{
    Candidate, Device, DeviceData, DeviceSpec, DeviceStatus, Fleet, FleetBuilder, FleetStats,
    JobCounts, Policy, Reservation, Telemetry,
};
pub use job::{Job, JobKind};
pub use queue::{
    Assignment, JobStatus, Order, Scheduler, SchedulerBuilder, SchedulerStats, Ticket,
};
pub use timing::Timing;
