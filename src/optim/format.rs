//! The precisions in which moments and weights are stored.

/// How a rule's moments are stored. The arithmetic is always in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MomentFormat {
    /// Exactly.
    #[default]
    F32,
    /// In 16 bits each, with the range of an `f32`.
    Bits16,
    /// In 8 bits each, under a scale for each 128.
    Bits8,
}

/// How weights that are stepped in place are stored. Each has the precision of an `f32`, so no
/// small update is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// Single precision.
    #[default]
    F32,
    /// bfloat16, with the other 16 bits in the column `residual`. Ties round away from zero.
    Bf16,
    /// bfloat16, with an `f32` copy in the column `master`. Ties round to even.
    Bf16WithMaster,
    /// IEEE 754 half precision, with an `f32` copy in the column `master`.
    F16WithMaster,
}
