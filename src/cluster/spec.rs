//! What a node is, as opposed to how it is doing.

use std::time::Duration;

use super::tally::MAX_GPU_BYTES;
use crate::error::{Result, require};

/// A node's resources and labels. They are fixed until it registers again.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct NodeSpec {
    /// The GPU's model, or empty.
    pub gpu_name: String,
    /// The GPU's compute capability, major and minor.
    pub compute_capability: Option<(u16, u16)>,
    /// The memory of the node's GPUs.
    pub gpu_memory_bytes: u64,
    /// The node's main memory.
    pub system_memory_bytes: u64,
    /// Free-form keys and values.
    labels: Vec<(String, String)>,
    /// A timeout that overrides the cluster's, and phi accrual too.
    pub heartbeat_timeout: Option<Duration>,
}

impl NodeSpec {
    /// A node with no resources and no labels.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the GPU's model.
    pub fn gpu_name(self, name: impl Into<String>) -> Self {
        Self { gpu_name: name.into(), ..self }
    }

    /// Sets the GPU's compute capability.
    pub fn compute_capability(self, major: u16, minor: u16) -> Self {
        Self { compute_capability: Some((major, minor)), ..self }
    }

    /// Sets the GPU memory, which must be under 256 TiB.
    pub fn gpu_memory_bytes(self, bytes: u64) -> Self {
        Self { gpu_memory_bytes: bytes, ..self }
    }

    /// Sets the main memory.
    pub fn system_memory_bytes(self, bytes: u64) -> Self {
        Self { system_memory_bytes: bytes, ..self }
    }

    /// Adds a label, in place of any with the same key.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let key = key.into();
        self.labels.retain(|(other, _)| *other != key);
        self.labels.reserve_exact(1);
        self.labels.push((key, value.into()));
        self
    }

    /// Gives the node a heartbeat timeout of its own.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self { heartbeat_timeout: Some(timeout), ..self }
    }

    /// Its labels, as keys and values.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The value of the label `key`.
    pub fn find_label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|(other, _)| other == key).map(|(_, value)| value.as_str())
    }

    pub(super) fn check(&self) -> Result<()> {
        let (bytes, zero) = (self.gpu_memory_bytes, Duration::ZERO);
        require(bytes <= MAX_GPU_BYTES, "gpu_memory_bytes", bytes, "under 256 TiB")?;
        require(self.heartbeat_timeout != Some(zero), "heartbeat_timeout", zero, "more than zero")
    }
}
