//! What a device is, and which jobs it could ever run.

use crate::cluster::Node;
use crate::error::{Result, require};
use crate::scheduler::{ComputeType, Misfit};

/// The most cores and jobs that a device's [load word](super::load) can count.
pub(super) const MAX_CORES: u32 = 65_535;
pub(super) const MAX_JOBS: u32 = 131_071;

/// A device's resources. All but the weight are fixed until it registers again.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct DeviceSpec {
    /// The cores that jobs can reserve.
    pub cores: u32,
    /// The memory that jobs can reserve.
    pub memory_bytes: u64,
    /// The most operations that it does in a second.
    pub ops_per_second: f64,
    /// The bytes of memory that it moves in a second.
    pub memory_bytes_per_second: f64,
    /// The types that it computes with.
    pub compute_types: Vec<ComputeType>,
    /// The rows and columns of the largest matrix that it handles.
    pub max_matrix: [u32; 2],
    /// The jobs that it may hold at once.
    pub max_jobs: u32,
    /// The [weight](super::Device::set_weight) that it starts with.
    pub weight: f64,
    /// The node whose failure takes it out.
    pub node: Option<Node>,
}

impl DeviceSpec {
    /// A device of weight 1 with one core and no memory to reserve, which does 10<sup>12</sup>
    /// operations and bytes a second, takes every compute type and matrix, and holds 131,071 jobs.
    pub fn new() -> Self {
        Self {
            cores: 1,
            memory_bytes: 0,
            ops_per_second: 1e12,
            memory_bytes_per_second: 1e12,
            compute_types: ComputeType::ALL.into(),
            max_matrix: [u32::MAX; 2],
            max_jobs: MAX_JOBS,
            weight: 1.0,
            node: None,
        }
    }

    /// Sets the cores, at most 65,535.
    pub fn cores(self, cores: u32) -> Self {
        Self { cores, ..self }
    }

    /// Sets the memory.
    pub fn memory_bytes(self, memory_bytes: u64) -> Self {
        Self { memory_bytes, ..self }
    }

    /// Sets the peak operations a second.
    pub fn ops_per_second(self, ops_per_second: f64) -> Self {
        Self { ops_per_second, ..self }
    }

    /// Sets the memory bandwidth, in bytes a second.
    pub fn memory_bytes_per_second(self, memory_bytes_per_second: f64) -> Self {
        Self { memory_bytes_per_second, ..self }
    }

    /// Sets the compute types.
    pub fn compute_types(self, types: impl IntoIterator<Item = ComputeType>) -> Self {
        Self { compute_types: types.into_iter().collect(), ..self }
    }

    /// Sets the largest matrix.
    pub fn max_matrix(self, rows: u32, columns: u32) -> Self {
        Self { max_matrix: [rows, columns], ..self }
    }

    /// Sets the limit on jobs held at once, started or not: from 1 to 131,071.
    pub fn max_jobs(self, max_jobs: u32) -> Self {
        Self { max_jobs, ..self }
    }

    /// Sets the first weight.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Ties the device to `node`: it is offline while that has failed, and for good once that is
    /// removed or replaced.
    pub fn node(self, node: &Node) -> Self {
        Self { node: Some(node.clone()), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { cores, max_jobs, ops_per_second, memory_bytes_per_second, .. } = *self;
        require(cores <= MAX_CORES, "cores", cores, "at most 65,535")?;
        require((1..=MAX_JOBS).contains(&max_jobs), "max_jobs", max_jobs, "from 1 to 131,071")?;
        for (name, rate) in [
            ("ops_per_second", ops_per_second),
            ("memory_bytes_per_second", memory_bytes_per_second),
        ] {
            require((1.0..=f64::MAX).contains(&rate), name, rate, "finite and at least 1")?;
        }
        check_weight(self.weight)
    }
}

impl Default for DeviceSpec {
    fn default() -> Self {
        Self::new()
    }
}

pub(super) fn check_weight(weight: f64) -> Result<()> {
    let valid = weight == 0.0 || (1e-12..=1e12).contains(&weight);
    require(valid, "weight", weight, "zero, or from 1e-12 to 1e12")
}

/// Orders misfits by how close the device came: the checks passed, then the amount that it has.
pub(super) fn closeness(misfit: &Misfit) -> (u8, u64) {
    match *misfit {
        Misfit::NoDevices | Misfit::RequiredDevice => (0, 0),
        Misfit::ComputeType(_) => (1, 0),
        Misfit::Matrix { most: [rows, columns], .. } => (2, u64::from(rows) * u64::from(columns)),
        Misfit::Cores { most, .. } => (3, most.into()),
        Misfit::Memory { most_bytes, .. } => (4, most_bytes),
    }
}
