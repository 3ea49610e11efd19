//! The columns of one tensor in one buffer, as the library keeps them.

use super::column::{Column, Role};
use super::encoding::Dither;
use super::format::{MomentFormat, WeightFormat};
use super::gradient::STAGED;
use super::optimizer::Optimizer;
use super::place::Formats;
use super::recipe::WriteMode;
use super::stage::{Decode, Encode};
use crate::error::Result;
use crate::simd::{Buffer, STAGGERED, dispatch};

const LINE: usize = 64;

/// Where the columns lie in the buffer: in their order, each on a cache line, and staggered as
/// buffers of their own would be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(crate) optimizer: Optimizer,
    pub(crate) len: usize,
    pub(crate) weights: WeightFormat,
}

impl Packing {
    /// That of a store, which keeps the average with the weights for snapshots to share.
    #[inline]
    pub(crate) fn without_average(optimizer: &Optimizer, len: usize) -> Self {
        Self { optimizer: optimizer.with_average_decay(None), len, weights: WeightFormat::F32 }
    }

    /// The bytes that are skipped after a column of `bytes`, for `len` weights.
    #[inline]
    pub(super) fn gap(len: usize, bytes: usize) -> usize {
        bytes.wrapping_neg() % LINE + if len < STAGGERED { 0 } else { 21 * LINE }
    }

    /// Each column, with the bytes that are skipped before it.
    #[inline]
    pub(crate) fn columns(&self) -> impl Iterator<Item = (Column, usize)> + use<> {
        let (len, mut gap) = (self.len, 0);
        self.optimizer.columns(self.len, self.weights).map(move |column| {
            (column, std::mem::replace(&mut gap, Self::gap(len, column.bytes())))
        })
    }

    /// The length of the buffer, or as much as no allocator has.
    pub(crate) fn words(&self) -> usize {
        let sizes = self.columns().map(|(column, gap)| column.bytes().saturating_add(gap));
        sizes.fold(0, usize::saturating_add).div_ceil(size_of::<f32>())
    }

    /// Gives every column of a buffer of zeros its first value.
    pub(crate) fn initialize(&self, zeroed: &mut [f32]) {
        self.split_mut(zeroed).for_each(|(column, bytes)| column.initialize(bytes));
    }

    pub(crate) fn allocate(&self) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(self.words())?;
        self.initialize(&mut buffer);
        Ok(buffer)
    }

    #[inline]
    pub(crate) fn split<'b>(
        &self,
        buffer: &'b [f32],
    ) -> impl Iterator<Item = (Column, &'b [u8])> + use<'b> {
        let mut rest: &[u8] = bytemuck::cast_slice(buffer);
        self.columns().map(move |(column, gap)| {
            let bytes = rest.split_off(..gap + column.bytes()).unwrap_or_default();
            (column, &bytes[gap..])
        })
    }

    #[inline]
    pub(crate) fn split_mut<'b>(
        &self,
        buffer: &'b mut [f32],
    ) -> impl Iterator<Item = (Column, &'b mut [u8])> + use<'b> {
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(buffer);
        self.columns().map(move |(column, gap)| {
            let bytes = rest.split_off_mut(..gap + column.bytes()).unwrap_or_default();
            (column, &mut bytes[gap..])
        })
    }

    /// The words that hold each column. The last of them may end in padding.
    pub(crate) fn split_words<'b>(
        &self,
        mut buffer: &'b mut [f32],
    ) -> impl Iterator<Item = &'b mut [f32]> + use<'b> {
        const WORD: usize = size_of::<f32>();
        self.columns().map(move |(column, gap)| {
            let (gap, words) = (gap / WORD, column.bytes().div_ceil(WORD));
            &mut buffer.split_off_mut(..gap + words).unwrap_or_default()[gap..]
        })
    }

    /// The column of `f32` with this role, if there is one.
    pub(super) fn floats<'b>(&self, buffer: &'b [f32], role: Role) -> Option<&'b [f32]> {
        let (_, bytes) = self.split(buffer).find(|(column, _)| column.role == role)?;
        bytemuck::try_cast_slice(bytes).ok()
    }

    /// Decodes a moment's `values` from `start` on, which is a multiple of 128.
    pub(super) fn read(&self, buffer: &[f32], moment: usize, start: usize, values: &mut [f32]) {
        let (formats, mut columns) = (self.formats(), self.split(buffer));
        let mut next = |role| columns.find(|(it, _)| it.role == role).map_or(&[][..], |it| it.1);
        let (codes, scales) = (next(Role::Moment(moment)), next(Role::Scales(moment)));
        dispatch(Decode { formats, moment, codes, scales, start, values });
    }

    /// The reverse of [`read`](Self::read), rounding to nearest.
    pub(super) fn write(&self, buffer: &mut [f32], moment: usize, start: usize, values: &[f32]) {
        let (formats, mut columns) = (self.formats(), self.split_mut(buffer));
        let mut next = |role| columns.find(|(it, _)| it.role == role).map(|it| it.1);
        let codes = next(Role::Moment(moment)).unwrap_or_default();
        let scales = next(Role::Scales(moment)).unwrap_or_default();
        let (dither, mode) = (Dither::Nearest, WriteMode::InPlace);
        dispatch(Encode { formats, moment, values, start, codes, scales, dither, mode });
    }

    /// Whether a buffer of `other`, whose rule is of the same family, can serve as it is.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.formats().moments == other.formats().moments
            && self.optimizer.average_decay.is_some() == other.optimizer.average_decay.is_some()
    }

    /// Fills `to` with the state in `buffer`, which `from` packs for a rule of the same family.
    /// `to` is [initialized](Self::initialize), and keeps what `from` does not have.
    pub(crate) fn convert(&self, to: &mut [f32], from: &Self, buffer: &[f32]) {
        for (column, bytes) in self.split_mut(to) {
            let alike =
                |(old, _): &(Column, _)| old.role == column.role && old.bytes() == bytes.len();
            if let Some((_, old)) = from.split(buffer).find(alike) {
                bytes.copy_from_slice(old);
            }
        }
        if self.formats().moments == from.formats().moments {
            return;
        }
        let mut stage = [0.0; 16 * STAGED];
        for moment in 0..self.optimizer.moments() {
            for start in (0..self.len).step_by(stage.len()) {
                let values = &mut stage[..(16 * STAGED).min(self.len - start)];
                from.read(buffer, moment, start, values);
                self.write(to, moment, start, values);
            }
        }
    }

    /// Whether the moments are `f32`, or there are none.
    pub(super) fn is_exact(&self) -> bool {
        self.formats().moments == MomentFormat::F32
    }

    fn formats(&self) -> Formats {
        Formats::new(&self.optimizer, self.weights)
    }
}
