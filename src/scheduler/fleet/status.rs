//! What a device is doing.

/// What a device is doing. In the first four statuses it takes jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceStatus {
    /// It has no job.
    Idle,
    /// It has a job.
    Computing,
    /// It is waiting for others.
    Waiting,
    /// It is exchanging data.
    Communicating,
    /// It has a fault. Its jobs count as lost.
    Error,
    /// It is switched off or removed, or its node has failed. Its jobs count as lost.
    Offline,
}

impl DeviceStatus {
    pub(super) const ALL: [Self; 6] = [
        Self::Idle,
        Self::Computing,
        Self::Waiting,
        Self::Communicating,
        Self::Error,
        Self::Offline,
    ];
}
