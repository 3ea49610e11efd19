//! What a caller hands to a step for one tensor.

use super::column::{MOMENTS, Role};
use super::format::WeightFormat;
use super::formula::Formula;
use super::gradient::{Gradient, STAGED, Term};
use super::optimizer::Optimizer;
use super::place::{Formats, Place, Places};
use super::recipe::{Recipe, TensorUpdate};
use super::stage::Decode;
use crate::error::{Error, Result, require, require_len};
use crate::simd::{Values, ValuesMut, dispatch};

/// The weights of one tensor, and their gradient.
#[derive(Debug)]
#[must_use]
pub struct Buffers<'a> {
    pub(super) weights: ValuesMut<'a>,
    gradient: Values<'a>,
    copy: Option<ValuesMut<'a>>,
}

impl<'a> Buffers<'a> {
    /// Both may have any precision.
    #[inline]
    pub fn new(weights: impl Into<ValuesMut<'a>>, gradient: impl Into<Values<'a>>) -> Self {
        Self { weights: weights.into(), gradient: gradient.into(), copy: None }
    }

    /// Also writes the new weights to `copy`, in its precision and in the same pass.
    #[inline]
    pub fn copy_to(self, copy: impl Into<ValuesMut<'a>>) -> Self {
        Self { copy: Some(copy.into()), ..self }
    }
}

/// The memory of one [`Column`](super::Column): a slice of its element type, or of its bytes.
#[derive(Debug)]
pub struct ColumnMut<'a>(&'a mut [u8]);

macro_rules! column_from {
    ($($element:ty),*) => {$(
        impl<'a> From<&'a mut [$element]> for ColumnMut<'a> {
            #[inline]
            fn from(elements: &'a mut [$element]) -> Self {
                Self(bytemuck::cast_slice_mut(elements))
            }
        }
    )*};
}

column_from!(f32, u16, u8);

/// The steps that a tensor has taken.
///
/// It also remembers what guarded steps have learnt of the tensor's moments, which spares the next
/// one a look at them. So keep it between steps, and make a new one if you write to the columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepCount {
    pub(super) steps: u64,
    pub(super) moments: Magnitude,
}

/// What is known of a tensor's moments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Magnitude {
    #[default]
    Unknown,
    /// An ordinary step cannot overflow with them.
    Ordinary,
    /// They are, or once were, near overflow. So the weights may be too, and that never passes.
    Extreme,
}

impl StepCount {
    /// For a tensor that has taken `steps` steps.
    pub fn new(steps: u64) -> Self {
        Self { steps, moments: Magnitude::Unknown }
    }

    /// The steps taken.
    pub fn get(&self) -> u64 {
        self.steps
    }
}

/// One tensor of a [`Step`](super::Step), with state that the caller owns.
#[derive(Debug)]
#[must_use]
pub struct Param<'a> {
    pub(super) label: &'a str,
    pub(super) terms: [Term<'a>; 1],
    pub(super) places: Places<'a>,
    pub(super) formats: Formats,
    pub(super) formula: Formula,
    pub(super) maximize: bool,
    pub(super) average_share: f32,
    pub(super) product: Option<&'a mut f32>,
    pub(super) count: &'a mut StepCount,
}

impl<'a> Param<'a> {
    /// Checks that the parts fit together, and changes none of them.
    ///
    /// `label` is what errors call the tensor. `columns` are those that
    /// [`optimizer.columns(len, format)`](Optimizer::columns) declares, in that order.
    #[inline]
    pub fn new(
        label: &'a str,
        buffers: Buffers<'a>,
        format: WeightFormat,
        optimizer: &Optimizer,
        columns: impl IntoIterator<Item = impl Into<ColumnMut<'a>>>,
        count: &'a mut StepCount,
    ) -> Result<Self> {
        optimizer.check()?;
        let len = buffers.weights.len();
        Self::with_len(label, buffers, (len, format), optimizer, columns, count)
    }

    /// `new`, for a tensor of a known length and an optimizer that has been checked.
    #[inline(always)]
    pub(super) fn with_len(
        label: &'a str,
        Buffers { weights, gradient, copy }: Buffers<'a>,
        (len, format): (usize, WeightFormat),
        optimizer: &Optimizer,
        columns: impl IntoIterator<Item = impl Into<ColumnMut<'a>>>,
        count: &'a mut StepCount,
    ) -> Result<Self> {
        require_len(weights.len(), len, || describe("slice of weights", label))?;
        require_len(gradient.len(), len, || describe("gradient", label))?;
        require_len(copy.as_ref().map_or(len, ValuesMut::len), len, || describe("copy", label))?;
        let weights = match (weights, format) {
            (ValuesMut::F32(values), WeightFormat::F32) => bytemuck::cast_slice_mut(values),
            (ValuesMut::Bf16(bits), WeightFormat::Bf16 | WeightFormat::Bf16WithMaster)
            | (ValuesMut::F16(bits), WeightFormat::F16WithMaster) => bytemuck::cast_slice_mut(bits),
            _ => {
                let (format, expected) =
                    (format_args!("{format:?}"), "the precision of the weights");
                let value = format_args!("{}", describe(&format.to_string(), label));
                return Err(Error::setting("the weight format", value, expected));
            }
        };
        let mut places = Places { weights: Place::in_place(weights), copy, ..Places::default() };
        let (mut given, mut product) = (columns.into_iter().map(Into::into), None);
        for column in optimizer.columns(len, format) {
            let what = || describe(&format!("column {:?}", column.name()), label);
            let bytes = given.next().map_or(&mut [][..], |ColumnMut(bytes)| bytes);
            require_len(bytes.len(), column.bytes(), || what() + ", counted in bytes,")?;
            // The size is a power of two.
            if bytes.as_ptr().addr() & (column.element_type().bytes() - 1) != 0 && len > 0 {
                let value = format_args!("{}, which is misaligned", what());
                return Err(Error::setting("a column", value, "one aligned for its elements"));
            }
            match places.of(column.role) {
                Some(place) => place.to = bytes,
                None => product = bytemuck::try_from_bytes_mut(bytes).ok(),
            }
            debug_assert!(column.role != Role::Product || product.is_some() || len == 0);
        }
        require(given.next().is_none(), "a column", label, "only those that the rule declares")?;
        Ok(Self {
            label,
            terms: [Term { values: gradient, weight: 1.0 }],
            places,
            formats: Formats::new(optimizer, format),
            formula: Formula::new(optimizer, count.steps, product.as_deref().map_or(1.0, |it| *it)),
            maximize: optimizer.maximize,
            average_share: optimizer.average_share(),
            product,
            count,
        })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.terms[0].values.len()
    }

    #[inline(always)]
    pub(super) fn update(&mut self, recipe: Recipe) -> TensorUpdate<'_> {
        let (gradient, places) = (Gradient::new(&self.terms), self.places.reborrow());
        TensorUpdate { recipe, gradient, origin: 0, places }
    }

    /// Reads the moments, unless their magnitude is known.
    pub(super) fn magnitude(&self) -> Magnitude {
        /// What gradients up to 1e12 leave in a mean, and in a long sum of squares.
        const ORDINARY: [std::ops::RangeInclusive<f32>; 2] = [-1e13..=1e13, 0.0..=1e30];

        if self.count.moments != Magnitude::Unknown {
            return self.count.moments;
        }
        let (Places { moments, scales, .. }, formats) = (&self.places, self.formats);
        let mut stage = [0.0; STAGED];
        for moment in (0..MOMENTS).take(formats.count.into()) {
            let (least, most) =
                ORDINARY[usize::from(formats.is_square[moment])].clone().into_inner();
            for start in (0..self.len()).step_by(STAGED) {
                let values = &mut stage[..STAGED.min(self.len() - start)];
                let (codes, scales) = (moments[moment].old_bytes(), scales[moment].old_bytes());
                dispatch(Decode { formats, moment, codes, scales, start, values });
                if !values.iter().fold(true, |all, &it| all & (it >= least) & (it <= most)) {
                    return Magnitude::Extreme;
                }
            }
        }
        Magnitude::Ordinary
    }
}

/// `gradient for "fc.bias"`, say, or `gradient` for a tensor with no label.
#[cold]
pub(super) fn describe(what: &str, label: &str) -> String {
    if label.is_empty() { what.to_owned() } else { format!("{what} for {label}") }
}
