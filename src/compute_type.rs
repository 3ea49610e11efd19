//! What a job computes with.

/// A type of number that a device can compute with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ComputeType {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// Brain floats.
    Bf16,
    /// 32-bit integers.
    I32,
    /// 16-bit integers.
    I16,
    /// 8-bit integers.
    I8,
}

impl ComputeType {
    pub(crate) const ALL: [Self; 6] =
        [Self::F32, Self::F16, Self::Bf16, Self::I32, Self::I16, Self::I8];

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}
