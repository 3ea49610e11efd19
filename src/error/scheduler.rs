//! Why a fleet or a scheduler refused something.

use std::fmt;

use crate::compute_type::ComputeType;

/// Why a [`Fleet`](crate::scheduler::Fleet) or a [`Scheduler`](crate::scheduler::Scheduler)
/// refused an operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum SchedulerError {
    /// No registered device could run the job, even when idle.
    Unfit(Misfit),
    /// Every device that could run the job is full, resting or down just now.
    NoRoom,
    /// The queue is full.
    #[non_exhaustive]
    Full {
        /// The jobs that it holds.
        capacity: usize,
    },
    /// The scheduler has been closed.
    Closed,
    /// The handle's device has been removed, or replaced by another of its name.
    #[non_exhaustive]
    Removed {
        /// The device's name.
        device: String,
    },
}

/// What a job needs and no device has. It describes the device that came closest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misfit {
    /// The fleet is empty, but for devices whose nodes have been removed.
    NoDevices,
    /// The required device is not in the fleet, or its node has been removed.
    RequiredDevice,
    /// This compute type is not supported.
    ComputeType(ComputeType),
    /// The matrix is too large.
    #[non_exhaustive]
    Matrix {
        /// The rows and columns of the job.
        needed: [u32; 2],
        /// Those of the device.
        most: [u32; 2],
    },
    /// There are too few cores.
    #[non_exhaustive]
    Cores {
        /// The cores of the job.
        needed: u32,
        /// Those of the device.
        most: u32,
    },
    /// There is too little memory.
    #[non_exhaustive]
    Memory {
        /// The bytes of the job.
        needed_bytes: u64,
        /// Those of the device.
        most_bytes: u64,
    },
}

impl fmt::Display for SchedulerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unfit(misfit) => write!(f, "no device can run the job: {misfit}"),
            Self::NoRoom => f.write_str("no device has room for the job just now"),
            Self::Full { capacity } => write!(f, "the queue is full at {capacity} jobs"),
            Self::Closed => f.write_str("the scheduler is closed"),
            Self::Removed { device } => write!(f, "device {device:?} has been removed or replaced"),
        }
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDevices => f.write_str("the fleet is empty"),
            Self::RequiredDevice => f.write_str("the device that it requires is not in the fleet"),
            Self::ComputeType(compute_type) => write!(f, "it needs support for {compute_type:?}"),
            Self::Matrix { needed, most } => {
                write!(f, "it needs a matrix of {needed:?}, the closest device takes {most:?}")
            }
            Self::Cores { needed, most } => {
                write!(f, "it needs {needed} cores, the closest device has {most}")
            }
            Self::Memory { needed_bytes: needed, most_bytes: most } => {
                write!(f, "it needs {needed} bytes, the closest device has {most}")
            }
        }
    }
}

impl std::error::Error for SchedulerError {}
