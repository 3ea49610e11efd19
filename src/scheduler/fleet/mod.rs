//! Devices, and placing work on them.

mod breaker;
mod builder;
mod candidate;
mod choice;
mod data;
mod device;
mod handle;
mod load;
mod policy;
mod predictor;
mod record;
mod reservation;
mod spec;
mod status;
mod telemetry;

pub use builder::FleetBuilder;
pub use data::{Candidate, Policy};
pub use data::{Device, DeviceData};
pub use handle::Fleet;
pub(super) use record::Counter;
pub use record::{FleetStats, JobCounts};
pub use reservation::Reservation;
pub use spec::DeviceSpec;
pub use status::DeviceStatus;
pub use telemetry::Telemetry;
