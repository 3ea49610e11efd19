//! What a rule keeps for a tensor, declared as columns. Checkpoints and bindings go by this
//! declaration, and so need to know no rule.

use super::encoding::{self, Dither, SCALED};
use super::format::{MomentFormat, WeightFormat};
use super::optimizer::{Optimizer, UpdateRule};
use crate::simd::Scalar;

/// The type of a column's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its Rust type")]
pub enum ColumnType {
    F32,
    U16,
    U8,
}

impl ColumnType {
    /// The size of one element.
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::U16 => 2,
            Self::U8 => 1,
        }
    }
}

/// One array of a tensor's optimizer state, from [`Optimizer::columns`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Column {
    name: &'static str,
    element: ColumnType,
    elements: usize,
    /// The bits that each element has before the first step.
    first: u32,
    pub(crate) role: Role,
}

impl Column {
    /// Its name. That of a moment is its key in PyTorch's optimizer state.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ColumnType {
        self.element
    }

    /// Its number of elements: one for each weight, for each 128 weights, or in all.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// The bits that each element has before the first step.
    pub fn first_bits(&self) -> u32 {
        self.first
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.elements.saturating_mul(self.element.bytes())
    }

    /// Gives its first value to every element of `zeroed`, which is its memory.
    pub(super) fn initialize(&self, zeroed: &mut [u8]) {
        match self.element {
            // Untouched pages cost nothing.
            _ if self.first == 0 => {}
            ColumnType::F32 => bytemuck::cast_slice_mut(zeroed).fill(self.first),
            ColumnType::U16 => bytemuck::cast_slice_mut(zeroed).fill(self.first as u16),
            ColumnType::U8 => zeroed.fill(self.first as u8),
        }
    }
}

/// What a column is to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Moment(usize),
    /// The scales of an 8-bit moment.
    Scales(usize),
    /// What half-precision weights lack.
    Master,
    Average,
    /// One number that each step multiplies.
    Product,
}

/// The most moments that a rule keeps.
pub(super) const MOMENTS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Moment {
    name: &'static str,
    scales_name: &'static str,
    /// Whether it is a sum or mean of squares, and so needs no sign.
    pub(super) is_square: bool,
}

macro_rules! moments {
    ($($name:literal $is_square:literal),*) => {
        &[$(Moment { name: $name, scales_name: concat!($name, "_scale"), is_square: $is_square }),*]
    };
}

impl Optimizer {
    /// The columns of state that it keeps for `len` weights, in the order that a step takes them.
    #[inline]
    pub fn columns(
        &self,
        len: usize,
        weights: WeightFormat,
    ) -> impl Iterator<Item = Column> + use<> {
        let (moments, format) = (self.moment_kinds(), self.moment_format);
        let (first, first_scale) = self.first_moment();
        let column = move |name, element, first, role| Column {
            name,
            element,
            elements: match role {
                Role::Scales(_) => len.div_ceil(SCALED),
                Role::Product => 1,
                _ => len,
            },
            first,
            role,
        };
        let (averaged, has_product) = (self.average_decay.is_some(), self.has_product());
        let element = match format {
            MomentFormat::F32 => ColumnType::F32,
            MomentFormat::Bits16 => ColumnType::U16,
            MomentFormat::Bits8 => ColumnType::U8,
        };
        let scaled = if format == MomentFormat::Bits8 { moments } else { &[] };
        let values = moments.iter().enumerate();
        let values = values.map(move |(at, it)| column(it.name, element, first, Role::Moment(at)));
        let scales = scaled.iter().enumerate().map(move |(at, it)| {
            column(it.scales_name, ColumnType::U8, first_scale, Role::Scales(at))
        });
        let master = match weights {
            WeightFormat::F32 => None,
            WeightFormat::Bf16 => Some(column("residual", ColumnType::U16, 0, Role::Master)),
            _ => Some(column("master", ColumnType::F32, 0, Role::Master)),
        };
        let single =
            move |name, first: f32, role| column(name, ColumnType::F32, first.to_bits(), role);
        values
            .chain(scales)
            .chain(master)
            .chain(has_product.then(|| single("mu_product", 1.0, Role::Product)))
            // A step replaces a NaN here by the weights.
            .chain(averaged.then(|| single("average", f32::NAN, Role::Average)))
    }

    #[inline]
    pub(super) fn moment_kinds(&self) -> &'static [Moment] {
        match self.rule {
            UpdateRule::Sgd { momentum: 0.0, .. } => &[],
            UpdateRule::Sgd { .. } => moments!["momentum_buffer" false],
            UpdateRule::Adam { amsgrad: true, .. } => {
                moments!["exp_avg" false, "exp_avg_sq" true, "max_exp_avg_sq" true]
            }
            UpdateRule::Adam { .. } | UpdateRule::NAdam { .. } | UpdateRule::RAdam { .. } => {
                moments!["exp_avg" false, "exp_avg_sq" true]
            }
            UpdateRule::Adagrad { .. } => moments!["sum" true],
            UpdateRule::RmsProp { momentum, centered, .. } => match (centered, momentum != 0.0) {
                (false, false) => moments!["square_avg" true],
                (true, false) => moments!["square_avg" true, "grad_avg" false],
                (false, true) => moments!["square_avg" true, "momentum_buffer" false],
                (true, true) => {
                    moments!["square_avg" true, "grad_avg" false, "momentum_buffer" false]
                }
            },
            UpdateRule::Lion { .. } => moments!["exp_avg" false],
        }
    }

    /// How many moments the rule keeps for each weight.
    #[inline]
    pub(crate) fn moments(&self) -> usize {
        self.moment_kinds().len()
    }

    #[inline]
    pub(super) fn has_product(&self) -> bool {
        matches!(self.rule, UpdateRule::NAdam { .. })
    }

    /// The bits of each moment before the first step, and those of its scale.
    #[inline]
    fn first_moment(&self) -> (u32, u32) {
        let value = match self.rule {
            UpdateRule::Adagrad { initial_sum, .. } if initial_sum != 0.0 => [initial_sum as f32],
            _ => return (0, 0),
        };
        let (mut wide, mut narrow, mut scale) = ([0], [0], [0]);
        match self.moment_format {
            MomentFormat::F32 => (value[0].to_bits(), 0),
            MomentFormat::Bits16 => {
                encoding::encode::<_, u16, true>(
                    Scalar,
                    &value,
                    &mut wide,
                    &mut [],
                    Dither::Nearest,
                );
                (wide[0].into(), 0)
            }
            MomentFormat::Bits8 => {
                encoding::encode::<_, u8, true>(
                    Scalar,
                    &value,
                    &mut narrow,
                    &mut scale,
                    Dither::Nearest,
                );
                (narrow[0].into(), scale[0].into())
            }
        }
    }
}
